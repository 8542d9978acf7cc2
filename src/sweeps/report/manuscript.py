"""Writes a report's sections as a Word manuscript, with real tables and numbered figures."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

import docx
import numpy as np
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from docx.shared import Inches, Mm, Pt, RGBColor

from sweeps.figures.plots import PAGE_WIDTH
from sweeps.report.answer import Answer
from sweeps.report.blocks import FigureBlock, Section, Table, Text
from sweeps.report.context import ReportContext
from sweeps.sets import Floats

_MAX_ROWS = 40
_CHARACTER_WIDTH, _CELL_PADDING = 0.078, 0.17  # in inches
_CONTROL_CHARACTERS = dict.fromkeys([*range(32), 0xFFFE, 0xFFFF], " ")  # which XML cannot hold


def encode_manuscript(
    context: ReportContext, answer: Answer, methods: Section, results: Sequence[Section], appendices: Sequence[Section]
) -> bytes:
    document, numbers = _create_document(), Counter[str]()
    title = f"{context.lead.experiment_title}: {context.target.describe_question()}"
    document.core_properties.title = _clean_text(title)[:255]
    document.add_heading(_clean_text(title), 0)
    if context.cohort_metadata.simulated:
        document.add_paragraph().add_run(
            "This cohort is simulated. Nothing here says anything about real patients."
        ).bold = True
    summary = [
        Text(f"{answer.sentence} {answer.robustness}"),
        *([Text(" ".join(answer.remarks))] if answer.remarks else []),
    ]
    outline = [(1, Section("Summary", [*summary])), (1, methods), (1, Section("Results", []))]
    for level, section in [*outline, *((2, section) for section in results), *((1, section) for section in appendices)]:
        document.add_heading(_clean_text(section.title), level)
        for block in section.blocks[: section.manuscript_block_count]:
            numbers[block.kind] += isinstance(block, FigureBlock) or (
                isinstance(block, Table) and block.visible_row_count > 0
            )
            if isinstance(block, Text):
                document.add_paragraph(_clean_text(block.text))
            elif isinstance(block, FigureBlock):
                document.add_picture(io.BytesIO(block.encodings["png"]), Inches(block.figure.get_figwidth()))
                document.paragraphs[-1].paragraph_format.keep_with_next = True
                _add_caption(document, f"Figure {numbers[block.kind]}.", block.caption)
            elif block.visible_row_count:
                _add_table(document, block, numbers[block.kind])
    document.save(file := io.BytesIO())
    return file.getvalue()


def _create_document() -> Any:
    document = docx.Document()
    document.core_properties.author = document.core_properties.comments = ""
    page = document.sections[0]
    page.page_width, page.page_height = Mm(210), Mm(297)
    page.left_margin = page.right_margin = Inches((Mm(210).inches - PAGE_WIDTH) / 2)
    styles: Any = document.styles
    styles["Normal"].font.name, styles["Normal"].font.size = "Times New Roman", Pt(11)
    for name in ("Title", "Heading 1", "Heading 2", "Caption"):
        styles[name].font.color.rgb = RGBColor(0, 0, 0)
    styles["Title"].font.size, styles["Caption"].font.bold = Pt(18), False
    cell_style = styles.add_style("Table Text", styles["Normal"].type)
    cell_style.base_style, cell_style.font.size = styles["Normal"], Pt(8)
    cell_style.paragraph_format.space_after = cell_style.paragraph_format.space_before = Pt(1)
    return document


def _add_caption(document: Any, label: str, text: str) -> Any:
    paragraph = document.add_paragraph(style="Caption")
    paragraph.add_run(label).bold = True
    paragraph.add_run(f" {_clean_text(text)}")
    return paragraph


def _add_table(document: Any, block: Table, number: int) -> None:
    rows = [
        block.header,
        *block.rows[: _MAX_ROWS if len(block.rows) <= _MAX_ROWS else max(10, block.visible_row_count)],
    ]
    note = (
        f" These are the first {len(rows) - 1}; tables/{block.name}.csv has all."
        if len(rows) <= len(block.rows)
        else ""
    )
    _add_caption(document, f"Table {number}.", block.caption + note).paragraph_format.keep_with_next = True
    table, style = document.add_table(len(rows), len(block.header)), document.styles["Table Text"]
    widths = list(map(Inches, _allot_widths(rows)))
    table.autofit = False
    for column, width in zip(table.columns, widths, strict=True):
        column.width = width
    for row_index, (row, texts) in enumerate(zip(table.rows, rows, strict=True)):
        for index, (cell, text) in enumerate(zip(row.cells, texts, strict=True)):
            [paragraph], cell.width = cell.paragraphs, widths[index]
            paragraph._p.style = style.style_id  # assigning the style itself searches all styles for each cell
            paragraph.add_run(_clean_text(text)).bold = not row_index or None
            paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT if index >= block.first_numeric_column else None
            paragraph.paragraph_format.keep_with_next = row_index < min(len(rows) - 1, 12) or None
            sides = {0: ["top", "bottom"], len(rows) - 1: ["bottom"]}.get(row_index, [])
            if borders := "".join(f'<w:{side} w:val="single" w:sz="6"/>' for side in sides):
                cell._tc.get_or_add_tcPr().append(parse_xml(f"<w:tcBorders {nsdecls('w')}>{borders}</w:tcBorders>"))
    table.rows[0]._tr.get_or_add_trPr().append(parse_xml(f"<w:tblHeader {nsdecls('w')}/>"))
    document.add_paragraph()


def _allot_widths(rows: Sequence[Sequence[str]]) -> Floats:
    """Return each column's inches. Where the page is too narrow, text wraps, but no word is broken if that can be."""
    columns = list(zip(*rows, strict=True))
    word_lengths = [max(map(len, " ".join(column).split()), default=0) for column in columns]
    text_lengths = np.maximum(word_lengths, [min(60, max(map(len, column[1:]), default=0)) for column in columns])
    least, most = (_CELL_PADDING + _CHARACTER_WIDTH * np.array(lengths) for lengths in (word_lengths, text_lengths))
    widths = least + (most - least) * np.clip((PAGE_WIDTH - least.sum()) / max((most - least).sum(), 1e-9), 0, 1)
    return widths * min(1, PAGE_WIDTH / widths.sum())


def _clean_text(text: str) -> str:
    return text.translate(_CONTROL_CHARACTERS)
