"""Prints the results of a cohort's audit."""

from collections import Counter

import numpy as np
from rich.text import Text

from sweeps.api.console import console, create_table, print_message
from sweeps.cohort.load import Audit
from sweeps.cohort.tables.columns import Column, Kind
from sweeps.core.errors import format_count, format_list
from sweeps.stats.description import describe_groups

_MAX_COLUMNS = 60


def show_audit(audit: Audit) -> None:
    if audit.records:
        simulated = "simulated " if audit.cohort and audit.cohort.simulated else ""
        print_message(f"{audit.records.file}: {format_count(len(audit.records), f'{simulated}subject')} taken", "bold")
        if audit.labelling:
            covariates = {name: column.list_written_values() for name, column in audit.covariates.items()}
            header, *rows = describe_groups(*audit.labelling, covariates)
            table = create_table(*header, numeric_from=1)
            for row in rows:
                table.add_row(*map(Text, row))
            console.print(table)
        _show_columns(audit)
    if audit.diagnostics.facts or audit.diagnostics.notices:
        print_message()
    for fact in audit.diagnostics.facts:
        print_message(fact)
    for notice in audit.diagnostics.notices:
        print_message(f"Note: {notice}", "yellow")


def _show_columns(audit: Audit) -> None:
    assert audit.records
    columns = [audit.records.get_column(key) for key in audit.records.names if key != audit.records.id_key]
    summarised: list[Column] = []
    if len(columns) > _MAX_COLUMNS:  # numeric columns with no special role are summarised in one line
        summarised = [
            column
            for column in columns
            if column.kind is Kind.NUMBER and audit.roles.get(column.key, "feature") == "feature"
        ]
        covariate_keys = {covariate.key for covariate in audit.covariates.values()}
        summarised = [column for column in summarised if column.key not in covariate_keys]
        columns = sorted(
            set(columns) - set(summarised), key={column: i for i, column in enumerate(columns)}.__getitem__
        )
    table = create_table("column", "type", "used as", "missing", "values")
    for column in columns[: 4 * _MAX_COLUMNS]:
        missing_count = int(((column.codes < 0) | column.non_numeric_mask).sum())
        missing_text = f"{missing_count:,} ({missing_count / len(column.codes):.0%})" if missing_count else ""
        cells = column.name, column.kind, audit.roles.get(column.key, "–"), missing_text, _summarise_values(column)
        table.add_row(*(Text(cell if len(cell) <= 60 else f"{cell[:59]}…") for cell in cells))
    print_message()
    console.print(table)
    if omitted := columns[4 * _MAX_COLUMNS :]:
        kind_counts = Counter(column.kind for column in omitted)
        print_message(f"…and {format_list(f'{count:,} of type {kind}' for kind, count in kind_counts.items())}.")
    if summarised:
        incomplete_names = [column.name for column in summarised if (column.codes < 0).any()]
        used_count = sum(column.key in audit.roles for column in summarised)
        example_names = format_list((column.name for column in summarised), 3)
        print_message(
            f"…and {format_count(len(summarised), 'column')} of numbers ({example_names}), "
            f"{used_count:,} of them used. With missing values: {format_list(incomplete_names, 5) or 'none'}."
        )


def _summarise_values(column: Column) -> str:
    if column.numeric:
        return f"{np.nanmin(column.numbers):g} to {np.nanmax(column.numbers):g}"
    if column.kind is Kind.CATEGORY:
        value_counts = Counter(value for value in column.list_written_values() if value is not None)
        return format_list((f"{value} ({count:,})" for value, count in value_counts.most_common()), 3)
    return f"{len(column.texts):,} distinct" if len(column.texts) else ""
