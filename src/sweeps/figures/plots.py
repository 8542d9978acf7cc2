"""The style of all figures."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from sweeps.core.process import silence_loggers

COLOURS = ["#1f6fb2", "#d9662b", "#2e9470", "#a2509b", "#b8960c", "#5b6673", "#56b4e9", "#8c2d2d"]
GREY = "#9aa3ad"
PAGE_WIDTH, COLUMN_WIDTH = 7.0, 3.45  # in inches: two columns of a journal, and one
_METADATA: dict[str, Any] = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}, "png": None}
_STYLE: Any = {
    "text.parse_math": False,  # users' names are not parsed as mathtext
    "font.size": 7,
    "axes.titlesize": 7.5,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.1,
    "pdf.fonttype": 42,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={[colour[1:] for colour in COLOURS]})",
    "legend.frameon": False,
    "svg.hashsalt": "sweeps",
}


def use_plot_style() -> Any:
    """Return a decorator that applies the project's Matplotlib style while a plotting function runs."""
    return mpl.rc_context(_STYLE)


class _DisplayedFigure(Figure):
    """Jupyter draws a plain `Figure` only after pyplot has been used."""

    def _repr_svg_(self) -> str:
        return encode_figure(self, "svg").decode()


def create_figure(height: float, simulated: bool, width: float = PAGE_WIDTH, constrained_layout: bool = True) -> Figure:
    figure = _DisplayedFigure((width, height), layout="constrained" if constrained_layout else None)
    if simulated:
        figure.suptitle("Simulated data", x=0.995, ha="right", color="#b3541e", size=6.5)
    return figure


@use_plot_style()
def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as "svg", "pdf" or "png". Its layout is computed once."""
    file = io.BytesIO()
    with warnings.catch_warnings(), silence_loggers("matplotlib"):
        warnings.simplefilter("ignore", UserWarning)  # warnings about glyphs missing from the font
        figure.savefig(file, format=file_format, dpi=300, metadata=_METADATA[file_format])
    figure.set_layout_engine(None)
    return file.getvalue()


def truncate_text(text: str, limit: int = 40) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[len(text) - (limit - 1) // 2 :]}"


def abbreviate_labels(labels: Sequence[str], limit: int) -> list[str]:
    """Return `labels` in about `limit` characters. Those that would look alike show the part in which they differ."""
    shortened = {label: truncate_text(label, limit) for label in labels}
    for text in set(shortened.values()):
        if len(alike := [label for label in labels if truncate_text(label, limit) == text]) > 1:
            start = max(
                0,
                next(
                    (i for i, column in enumerate(zip(*alike, strict=False)) if len(set(column)) > 1),
                    min(map(len, alike)),
                )
                - 3,
            )
            parts = {label: truncate_text(f"…{label[start:]}" if start else label, limit) for label in alike}
            are_distinct = len(set(parts.values())) == len(parts)
            shortened |= {
                label: part if are_distinct else f"{part} [{n}]" for n, (label, part) in enumerate(parts.items(), 1)
            }
    return [shortened[label] for label in labels]


def wrap_labels(labels: Sequence[str], width: int, line_count: int = 3) -> list[str]:
    return [textwrap.fill(label, width) for label in abbreviate_labels(labels, width * line_count)]


def measure_rows(labels: Sequence[str]) -> float:
    """Return the height in inches of equal rows that hold these wrapped `labels`."""
    return len(labels) * (0.08 + 0.11 * (1 + max(label.count("\n") for label in labels)))
