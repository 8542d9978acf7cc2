"""The content blocks of a report. Each block also renders the files that accompany the page."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import ClassVar

from matplotlib.figure import Figure

from sweeps.core.files import format_csv
from sweeps.figures.plots import encode_figure

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "]": "{]}"},
    **{"<": "$<$", ">": "$>$", "|": "$|$", "–": "--", "−": "$-$", "×": r"$\times$", "*": "{*}", "\n": " "},
    **{"↑": r"$\uparrow$", "←": r"$\leftarrow$", "…": r"\ldots{}", "≥": r"$\geq$", "χ": r"$\chi$"},
}
_MAX_LATEX_CHARACTERS = 30  # of a column that does not wrap
_NUMBER_PATTERN = re.compile(r"[-+]?(0|[1-9]\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?(e-\d+)?")


@dataclass
class Text:
    text: str
    is_command: bool = False
    kind: ClassVar[str] = "text"

    def render_files(self) -> dict[str, bytes]:
        return {}


@dataclass
class Table:
    """A table whose columns from `first_numeric_column` on are right-aligned.

    The page shows the first `visible_row_count` rows and collapses the rest.
    """

    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    first_numeric_column: int = 1
    visible_row_count: int = 20
    kind: ClassVar[str] = "table"

    def render_files(self) -> dict[str, bytes]:
        rows = [self.header, *self.rows]
        cells = [
            [*row[: self.first_numeric_column], *map(_parse_number, row[self.first_numeric_column :])]
            for row in self.rows
        ]
        lines = [" & ".join(map(_escape_latex, row)) + r" \\" for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        wrapped_total = sum(width for width in widths[: self.first_numeric_column] if width > _MAX_LATEX_CHARACTERS)
        share = 0.35 if widths[self.first_numeric_column + 1 :] else 0.7
        column_spec = "".join(
            "r"
            if index >= self.first_numeric_column
            else "l"
            if width <= _MAX_LATEX_CHARACTERS
            else f"p{{{share * width / wrapped_total:.2f}\\linewidth}}"
            for index, width in enumerate(widths)
        )
        latex = [
            r"% Needs \usepackage{booktabs,graphicx}",
            r"\begin{table}",
            rf"\caption{{{_escape_latex(self.caption)}}}",
        ]
        latex += [
            r"\small\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{column_spec}}}",
            r"\toprule",
            lines[0],
            r"\midrule",
            *lines[1:],
            r"\bottomrule",
        ]
        latex += [r"\end{tabular}}", r"\end{table}", ""]
        stem = f"tables/{self.name}"
        return {
            f"{stem}.csv": format_csv([self.header, *cells]).encode("utf-8-sig"),
            f"{stem}.tex": "\n".join(latex).encode(),
        }


@dataclass
class FigureBlock:
    name: str
    caption: str
    figure: Figure
    volumes: dict[str, bytes] = field(default_factory=dict)  # NIfTI file contents, by file name suffix
    kind: ClassVar[str] = "figure"

    @cached_property
    def encodings(self) -> dict[str, bytes]:
        return {file_format: encode_figure(self.figure, file_format) for file_format in ("svg", "pdf", "png")}

    @property
    def data_uri(self) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(self.encodings['svg']).decode()}"

    def render_files(self) -> dict[str, bytes]:
        volumes = {f"maps/{self.name}_{suffix}.nii.gz": content for suffix, content in self.volumes.items()}
        return {f"figures/{self.name}.{suffix}": content for suffix, content in self.encodings.items()} | volumes


Block = Text | Table | FigureBlock


@dataclass
class Section:
    """A titled list of blocks. A section without blocks does not apply and is omitted from the page."""

    title: str
    blocks: list[Block]
    manuscript_block_count: int | None = None  # if the manuscript takes only the first ones

    @property
    def anchor(self) -> str:
        return make_slug(self.title)


def make_slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:80]


def _parse_number(cell: str) -> Decimal | str:
    return Decimal(cell.replace(",", "")) if _NUMBER_PATTERN.fullmatch(cell) else cell


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in text)
