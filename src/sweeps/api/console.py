"""Terminal output: notices, progress and prompts. Users' text is never interpreted as markup."""

import html
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sweeps.core.errors import InputError
from sweeps.execution.progress import Progress, format_duration

console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)

MAX_TABLE_WIDTH = 100
_LOG_INTERVAL_SECONDS = 20  # minimum between progress lines in a log file; it grows with elapsed time
_LONG_RUN_SECONDS = 86_400
_LONG_RUN_ADVICE = (
    "That is a long time. What shortens it: fewer repeats (cv.repeats=1; more can be added later), a coarser grid "
    "(data.voxel_mm=3 is 8 times less work for a CNN), fewer epochs (model.epochs=100 model.patience=10), a GPU, or a "
    "cluster (executor=slurm)."
)


def print_message(text: str = "", style: str | None = None) -> None:
    console.print(text, style=style, soft_wrap=True)


def create_table(*headers: str, numeric_from: int | None = None) -> Table:
    """Return an empty table whose columns from index `numeric_from` on are right-aligned."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index, header in enumerate(headers):
        is_numeric = numeric_from is not None and index >= numeric_from
        table.add_column(Text(header), justify="right" if is_numeric else "left", overflow="fold", no_wrap=is_numeric)
    return table


def print_rows(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` as a table whose first row is its header, and whose first column is text."""
    table = create_table(*rows[0], numeric_from=1)
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    console.print(table, width=MAX_TABLE_WIDTH)


def ask_confirmation(question: str, yes: bool) -> bool:
    """Return whether the user confirms `question`. If `yes` is set, return True without prompting."""
    if yes:
        return True
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        raise InputError("Nothing was changed, as there was no answer. To skip the prompt, add yes=true") from None


@contextmanager
def show_progress(progress: Progress, log_lines: bool = True) -> Iterator[None]:
    """Display `progress` during the block: as a bar in a terminal or notebook, and with `log_lines` elsewhere too."""
    stop_event = threading.Event()
    update_notebook = _create_notebook_display() if console.is_jupyter else None
    live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)

    def poll_progress() -> None:
        start_time, next_log_seconds, advice_printed, was_measured = time.monotonic(), 0.0, False, None
        while not stop_event.wait(0.25):
            done, total = progress.get_fold_counts()
            seconds, measured = progress.estimate_remaining_seconds()
            text = f"{progress.activity}…"
            if done < total:
                count_text = f"{done:,} of {total:,}" if progress.share == 1 else f"{done:,}"
                remaining_text = f"{'about' if measured else 'roughly'} {format_duration(seconds)} remaining"
                text = f"{progress.activity}: {count_text} {progress.unit}, {remaining_text}"
            elapsed = time.monotonic() - start_time
            if update_notebook:
                value = f'value="{done * progress.share / total}"' if done < total else ""
                update_notebook(f"<progress {value}></progress> {html.escape(text)}")
            elif console.is_terminal:
                row = Table.grid(padding=(0, 1))
                row.add_row(ProgressBar(total / progress.share if done < total else None, done, width=24), Text(text))
                live.update(row, refresh=True)
            elif log_lines and done < total and (elapsed >= next_log_seconds or measured != was_measured):
                print_message(text)
                next_log_seconds, was_measured = elapsed + max(_LOG_INTERVAL_SECONDS, elapsed / 20), measured
            if measured and seconds > _LONG_RUN_SECONDS and not advice_printed:
                print_message(f"About {format_duration(seconds)} remain. {_LONG_RUN_ADVICE}", "yellow")
                advice_printed = True

    thread = threading.Thread(target=poll_progress, daemon=True)
    if console.is_terminal:
        live.start()
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        live.stop()
        if update_notebook:
            update_notebook("")


def _create_notebook_display() -> Callable[[str], None]:
    """Return a function that replaces the HTML of a new output area. Unlike Rich's, it needs no widgets."""
    from IPython.display import HTML, display

    handle = display(HTML("<progress></progress>"), display_id=True)
    return lambda text: handle.update(HTML(text))
