"""Writes each job's output directory, in Hydra's layout."""

import logging
import re
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from io import StringIO
from pathlib import Path

import yaml

from sweeps.config.commands import list_overrides
from sweeps.config.configuration import Configuration, format_config, select_public_config
from sweeps.config.interpolation import resolve_interpolations
from sweeps.core.errors import InputError
from sweeps.core.files import write_text
from sweeps.core.outputs import Output
from sweeps.experiment.recording import RunResult
from sweeps.results.formatting import format_score, format_title
from sweeps.results.prediction_files import format_result_files
from sweeps.stats.metrics import METRICS
from sweeps.store import Store
from sweeps.store.runs import Run
from sweeps.tracking.uris import RECORD_FILE, RUN_FILE

_RECORD_FILES = (".hydra/config.yaml", RUN_FILE, RECORD_FILE)
_JOB_FILES = (
    *("predictions.csv", "metrics.json", "error.log", "train.log", ".hydra/overrides.yaml"),
    *(prefix + name for prefix in ("", "winner/") for name in _RECORD_FILES),
)


@contextmanager
def capture_log() -> Iterator[StringIO]:
    """Yield a buffer that collects the messages of the block, with their times."""
    handler = logging.StreamHandler(buffer := StringIO())
    handler.setFormatter(logging.Formatter("[%(asctime)s][%(levelname)s] %(message)s"))
    logging.getLogger("sweeps").addHandler(handler)
    try:
        yield buffer
    finally:
        logging.getLogger("sweeps").removeHandler(handler)


def create_output_root(hydra: Mapping[str, str], multirun: bool, configuration: Configuration) -> Path:
    """Create and return the root of the jobs' output directories.

    It is created up front, so that an unwritable directory fails the command before training starts.
    """
    if path_template := hydra.get("hydra.sweep.dir" if multirun else "hydra.run.dir") or next(
        iter(hydra.values()), None
    ):
        config = select_public_config(configuration.raw_config) | {"name": configuration.experiment}
        root = Path(resolve_interpolations(config | {"dir": _interpolate_time(path_template)})["dir"]).expanduser()
        root.mkdir(parents=True, exist_ok=True)
        return root
    base_path = Path("multirun" if multirun else "outputs", time.strftime("%Y-%m-%d"), time.strftime("%H-%M-%S"))
    base_path.parent.mkdir(parents=True, exist_ok=True)
    number = 1
    while True:
        try:
            (root := base_path if number == 1 else base_path.with_name(f"{base_path.name}-{number}")).mkdir()
        except FileExistsError:
            number += 1
        else:
            return root


def check_job_output(root: Path, multirun: bool, configurations: Sequence[Configuration]) -> Output:
    """Return the `Output` of these jobs in `root`, after checking that it would overwrite no user's file."""
    prefixes = [f"{number}/" for number in range(len(configurations))] if multirun else [""]
    names = [prefix + name for prefix in prefixes for name in _JOB_FILES]
    output = Output(root, "train", names, any(configuration.general.overwrite for configuration in configurations))
    output.check()
    return output


def write_jobs(
    output: Output,
    multirun: bool,
    configurations: Sequence[Configuration],
    results: Sequence[RunResult | None],
    log_text: str,
    store: Store,
) -> None:
    jobs = [(configuration, result) for configuration, result in zip(configurations, results, strict=True) if result]
    with output.stage() as directory:
        for number, (configuration, result) in enumerate(jobs):
            files = _format_job_files(configuration, result) | {"train.log": _format_log(result, log_text)}
            if winner := store.runs.get(result.run.experiment, result.run.search.get("winner", "")):
                files |= {f"winner/{name}": text for name, text in _format_record_files(winner).items()}
            for name, text in files.items():
                write_text(directory / (str(number) if multirun else "") / name, text, durable=False)


def _format_record_files(run: Run) -> dict[str, str]:
    return dict(zip(_RECORD_FILES, (format_config(run.settings), run.id, run.format_record()), strict=True))


def _format_log(result: RunResult, log_text: str) -> str:
    outcome = f", {format_score(result.metrics, METRICS[result.run.metric])}" if result.metrics else ""
    return f"{result.run.command}\n{log_text}{format_title(result.run)}: {result.run.status}{outcome}\n"


def _format_job_files(configuration: Configuration, result: RunResult) -> dict[str, str]:
    # The stored run may have more repeats than this job, or come from an equal configuration.
    files = _format_record_files(replace(result.run, settings=configuration.raw_config))
    files[".hydra/overrides.yaml"] = yaml.safe_dump(
        list_overrides(configuration.raw_config), allow_unicode=True, width=10**6
    )
    if result.predictions:
        files |= format_result_files(result.predictions, result.metrics, result.cohort_metadata)
    if result.error:
        is_input_error = isinstance(result.error, InputError)
        files["error.log"] = (
            f"{result.error}\n" if is_input_error else "".join(traceback.format_exception(result.error))
        )
    return files


def _interpolate_time(text: str) -> str:
    return re.sub(r"\$\{now:([^}]*)\}", lambda match: time.strftime(match[1]), text)
