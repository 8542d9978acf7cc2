"""Writes an experiment's report: an offline page, a manuscript and a script, with tables, figures and maps as files."""

import time
from pathlib import Path

from sweeps.cohort.images.atlas import Atlas
from sweeps.core.outputs import Output
from sweeps.figures.pages import render_page
from sweeps.report import comparisons, decisions, leaderboard, maps, participants, performance, robustness, searches
from sweeps.report.answer import build_answer
from sweeps.report.blocks import Section
from sweeps.report.context import ReportContext
from sweeps.report.manuscript import encode_manuscript
from sweeps.report.methods import build_methods_section
from sweeps.report.references import build_references_section
from sweeps.report.reproduction import SCRIPT, build_reproduction_files
from sweeps.report.tripod import build_tripod_section

PAGE, MANUSCRIPT = "index.html", "manuscript.docx"


def write_report_files(context: ReportContext, output: Output, atlas: Atlas | None = None) -> Path:
    """Write the report's page and files to `output`, and return the page's path."""
    results: list[Section] = [
        participants.build_participants_section(context),
        leaderboard.build_leaderboard_section(context),
        leaderboard.build_grids_section(context),
        leaderboard.build_trends_section(context),
        searches.build_searches_section(context),
        leaderboard.build_splits_section(context),
        leaderboard.build_learning_curves_section(context),
        performance.build_performance_section(context),
        performance.build_blends_section(context),
        robustness.build_robustness_section(context),
        robustness.build_sensitivity_section(context),
        decisions.build_external_section(context),
        decisions.build_decisions_section(context),
        participants.build_columns_section(context),
        comparisons.build_comparisons_section(context),
        maps.build_differences_section(context, atlas),
        maps.build_relevance_section(context, atlas),
        leaderboard.build_other_groups_section(context),
    ]
    results = [section for section in results if section.blocks]
    methods, tripod, answer = build_methods_section(context), build_tripod_section(context), build_answer(context)
    references = build_references_section([*results, methods, tripod])
    sections = [*results, methods, references, tripod]
    files = {
        name: content
        for section in sections
        for block in section.blocks
        for name, content in block.render_files().items()
    }
    date = time.strftime("%d %B %Y").lstrip("0")
    html = render_page("report/page.html", context=context, answer=answer, sections=sections, date=date)
    manuscript = encode_manuscript(context, answer, methods, results, [references, tripod])
    output.write({**files, **build_reproduction_files(context), MANUSCRIPT: manuscript, PAGE: html})
    script_path = output.directory / SCRIPT
    script_path.chmod(script_path.stat().st_mode | 0o111)
    return output.directory / PAGE
