"""The report sections on the participants and on the correlations of their table's columns."""

import numpy as np

from sweeps.report import figures
from sweeps.report.blocks import FigureBlock, Section, Table
from sweeps.report.context import ReportContext
from sweeps.sets import TABLE
from sweeps.stats.description import tabulate_participants

_TEST_CAPTIONS = {
    True: (
        " SMD is the absolute standardised mean difference, the largest over pairs of classes. p is from Welch's test "
        "for age, Fisher's exact test for a 2 × 2 table, and otherwise the χ² test."
    ),
    False: (
        " Each characteristic's association with the label is Spearman's r for age, and for categories the "
        "correlation ratio η with the p of a one-way ANOVA."
    ),
}


def build_participants_section(context: ReportContext) -> Section:
    cohort_metadata = context.cohort_metadata
    flow = [("In the table", len(cohort_metadata.labels) + sum(cohort_metadata.set_aside.values()))]
    flow += [(f"Set aside: {reason}", count) for reason, count in cohort_metadata.set_aside.items()]
    flow += [("Analysed", len(cohort_metadata.labels))]
    if (group_count := len(set(cohort_metadata.group_ids))) < len(cohort_metadata.labels):
        flow += [("Independent units (a person's rows and groups count once)", group_count)]
    header, *rows = tabulate_participants(np.array(cohort_metadata.labels), context.target, cohort_metadata.covariates)
    caption = "The subjects."
    if cohort_metadata.covariates:
        caption += _TEST_CAPTIONS[bool(context.target.classes)]
    return Section(
        "Participants",
        [
            Table("table1", caption, header, rows, visible_row_count=40),
            Table(
                "participant_flow",
                "Participant flow.",
                ["", "Subjects"],
                [[stage, f"{count:,}"] for stage, count in flow],
            ),
        ],
    )


def build_columns_section(context: ReportContext) -> Section:
    runs = [run for run in context.best_per_model if TABLE in run.features]
    if not runs or not (cohort_metadata := context.store.cohorts.load(runs[0].cohort_key)).correlations.get("names"):
        return Section("The table", [])
    caption = (
        "The numeric and two-valued columns that follow the label most closely, over all subjects. This only describes "
        "the cohort: no model was given this choice of columns."
    )
    return Section(
        "The table",
        [FigureBlock("table_overview", caption, (figures.plot_table_overview(cohort_metadata)))],
    )
