"""Link the rows of one person, so that they stay on one side of every split. No link depends on the label."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath

import numpy as np

from sweeps.cohort.linkage.duplicates import group_duplicates
from sweeps.cohort.linkage.groupings import (
    Grouping,
    group_without_visit_token,
    measure_similarity,
    propose_id_groupings,
)
from sweeps.cohort.linkage.linker import Linker
from sweeps.cohort.linkage.measures import compute_map_coordinates, compute_table_coordinates, select_evenly
from sweeps.cohort.tables.columns import Column, Kind, is_person_id_name, split_words
from sweeps.cohort.tables.labels import Labelling
from sweeps.cohort.tables.records import Records
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import format_list
from sweeps.sets import Floats, Ints

MAX_ID_RATIO = 0.85  # of squared distances within groups to those between them, for a part of an ID
_MAX_COLUMN_RATIO = 0.7  # for a column that does not look like an ID
_MAX_DECIMAL_RATIO = 0.35  # for a measurement, whose equal values often follow from equal values of others
_TOO_FEW_PEOPLE = range(4, 8)
_MAX_FEW_PEOPLE_RATIO = 0.4
_MIN_PURITY = 0.93  # for a column to count as a person ID, and not as a trait such as height
MIN_COLUMNS_BESIDE_MAPS = 8  # with fewer, pairs that are matched in age and sex would look like one person
_MAX_TESTED_CELLS = 4_000_000  # in columns of decimal numbers, which are tested last and are rarely person IDs
_FIXED_NAME = re.compile(r"(pt)?(sex|gender)|dob|yob|(date|year) of birth|birth ?(date|day|year)")


@dataclass(frozen=True)
class Evidence:
    """The inputs of record linkage.

    `columns` are all but the ID and the label, used or not. `selected_keys` are those that the `data.*` keys leave as
    candidates for features. `maps` has a coarse map for each row, and `group` is the column of `cv.group`.
    """

    records: Records
    columns: Sequence[Column]
    selected_keys: Collection[str]
    maps: Floats | None = None
    group: Column | None = None
    site: Column | None = None


@dataclass(frozen=True)
class Linkage:
    """`group_ids` has the lowest row index of each row's person. `person_keys` are columns inferred to be IDs.

    `identifiers` has the cells of every column that may identify people, by key.
    """

    group_ids: Ints
    person_keys: list[str]
    identifiers: dict[str, list[str]]


def link_records(evidence: Evidence, infer: bool, labelling: Labelling | None, diagnostics: Diagnostics) -> Linkage:
    """Link rows by `data.id` and `cv.group`, and if `infer` by all other evidence. Labels affect only messages."""
    records, labels = evidence.records, labelling.labels if labelling else None
    linker = Linker(np.arange(len(records)))
    linker.add_pairs("repeat an ID", Grouping.from_texts([i.lower() for i in records.ids]).list_pairs(), certain=True)
    if evidence.group:
        linker.add_pairs("cv.group", _group_by_values(evidence.group).list_pairs(), certain=True)
    person_keys = _infer_links(evidence, linker, labels, diagnostics) if infer else []
    class_indices = labelling.target.get_class_indices(labelling.labels) if labelling else None
    for description, pairs in linker.links.items():
        if description != "cv.group":
            diagnostics.notices.append(_describe_links(description, pairs, records, class_indices))
    for description in dict.fromkeys(linker.rejected):
        diagnostics.notices.append(
            f"Not linked, as they would join much of the cohort into one person: the rows that {description}. "
            "If a column identifies people, name it in cv.group."
        )
    identifiers = {
        column.key: list_texts(column)
        for column in evidence.columns
        if column.kind is Kind.IDENTIFIER or column.key in person_keys or column is evidence.group
    }
    return Linkage(linker.group_ids, person_keys, identifiers)


def _infer_links(evidence: Evidence, linker: Linker, labels: Ints | None, diagnostics: Diagnostics) -> list[str]:
    """Add links from the strongest evidence to the weakest. Return the keys of the inferred person ID columns."""
    records = evidence.records
    identifiers = [column for column in evidence.columns if column.kind is Kind.IDENTIFIER]
    measures = [column for column in evidence.columns if column.kind in (Kind.NUMBER, Kind.CATEGORY)]
    selected = [column for column in measures if column.key in evidence.selected_keys]
    subsets = [measures, selected] if 0 < len(selected) < len(measures) else [measures]

    sites = _group_by_values(evidence.site).codes + 1 if evidence.site else None
    for column in identifiers:
        if is_person_id_name(column.name):
            linker.add_pairs(_describe_column(column), _list_identifier_pairs(column, sites), certain=True)
    id_texts = {"the ID": records.ids} if records.id_key else {}
    for column in evidence.columns:
        if column.kind in (Kind.IDENTIFIER, Kind.IMAGE):
            texts = list_texts(column)
            id_texts[f'"{column.name}"'] = texts if column.kind is Kind.IDENTIFIER else _strip_suffixes(texts)
    for name, texts in id_texts.items():
        if (pairs := _list_visit_pairs(texts)).size:
            linker.add_pairs(f"differ from another only in the visit within {name}", pairs)
    if evidence.maps is None:  # with maps, two subjects with equal rows are still two subjects
        for columns in subsets:
            linker.add_pairs(
                "duplicate an earlier record",
                group_duplicates(columns, len(records), bool(records.id_key) or columns is selected).list_pairs(),
            )

    table_coordinates = []
    if evidence.maps is None or len(measures) >= MIN_COLUMNS_BESIDE_MAPS:
        values = {column: column.values.astype(np.float32) for column in measures}
        subsets = subsets if 10 * len(selected) < 9 * len(measures) else subsets[:1]
        table_coordinates = [
            m for columns in subsets for m in compute_table_coordinates([values[c] for c in columns], sites)
        ]
    map_coordinates = [] if evidence.maps is None else compute_map_coordinates(evidence.maps, sites)

    id_candidates = [
        (f"share the person's part of {name} with another", grouping)
        for name, texts in id_texts.items()
        for grouping in propose_id_groupings(texts)
    ]
    id_candidates += [(_describe_column(column), _group_by_text(column)) for column in identifiers]
    tested_columns = {
        _describe_column(column): column for column in _select_tested_columns(evidence.columns, len(records))
    }
    fixed_columns = [column for column in evidence.columns if _FIXED_NAME.fullmatch(" ".join(split_words(column.name)))]
    coordinates = [values[:, :: -(-values.shape[1] // 300)] for values in (*table_coordinates, *map_coordinates)]
    accepted = linker.add_confirmed_groupings(
        [
            *id_candidates,
            *((name, _group_by_values(c).without_oversized_groups()) for name, c in tested_columns.items()),
        ],
        {name: _MAX_DECIMAL_RATIO if _has_decimals(c) else _MAX_COLUMN_RATIO for name, c in tested_columns.items()}
        | {name: MAX_ID_RATIO for name, _ in id_candidates},
        coordinates,
        [column.values for column in fixed_columns],
    )
    linker.add_close_rows("have measures so like another's that they seem to be one person", table_coordinates)
    linker.add_close_rows("have a map so like another's that they seem to be one person", map_coordinates)
    for column in identifiers:
        linker.add_pairs(_describe_column(column), _list_identifier_pairs(column, sites))
    if labels is not None:
        small_columns = [c for c in evidence.columns if len(c.texts) in _TOO_FEW_PEOPLE]
        candidates = [*id_candidates, *((_describe_column(c), _group_by_values(c)) for c in small_columns)]
        diagnostics.problems += islice(_list_too_few_people(candidates, linker.group_ids, coordinates, labels), 1)
    return [
        column.key
        for name, column in tested_columns.items()
        if name in accepted and accepted[name].purity >= _MIN_PURITY and _could_be_identifier(column)
    ]


def _list_identifier_pairs(column: Column, sites: Ints | None) -> Ints:
    """Return the pairs that share a value of `column`: within a site only, if the sites reuse each other's values."""
    grouping = _group_by_text(column).without_oversized_groups()
    pairs = grouping.list_pairs()
    if sites is None or 2 * np.count_nonzero(sites[pairs[0]] != sites[pairs[1]]) <= max(pairs.shape[1], len(sites) / 2):
        return pairs
    return Grouping(np.where(grouping.codes < 0, -1, grouping.codes * (sites.max() + 1) + sites)).list_pairs()


def _list_too_few_people(
    candidates: Sequence[tuple[str, Grouping]], group_ids: Ints, coordinates: Sequence[Floats], labels: Ints
) -> Iterator[str]:
    """Yield a problem for each unlinked grouping into a few people. Only their constant labels tell them from sites."""
    for description, grouping in candidates:
        if (
            (person_count := np.count_nonzero(grouping.sizes)) in _TOO_FEW_PEOPLE
            and np.equal(*labels[grouping.list_pairs()]).all()
            and measure_similarity(grouping, group_ids, coordinates).ratio < _MAX_FEW_PEOPLE_RATIO
        ):
            yield (
                f"The rows seem to be only {person_count} people, whom a model would recognise: they {description}. "
                "Name a column of people in cv.group or, if they are different people, add cv.infer_groups=false"
            )


def _select_tested_columns(columns: Sequence[Column], row_count: int) -> list[Column]:
    repeating = [c for c in columns if c.kind is not Kind.IDENTIFIER and 8 <= len(c.texts) < (c.codes >= 0).sum() - 4]
    non_decimal, decimal = [c for c in repeating if not _has_decimals(c)], [c for c in repeating if _has_decimals(c)]
    limit = min(500, max(1, _MAX_TESTED_CELLS // row_count))
    return [*sorted(non_decimal, key=lambda column: -len(column.texts))[: 2 * limit], *select_evenly(decimal, limit)]


def _has_decimals(column: Column) -> bool:
    return column.numeric and bool((column.numbers % 1 > 0).any())


def _could_be_identifier(column: Column) -> bool:
    return column.kind is not Kind.DATE and not _has_decimals(column) and "age" not in split_words(column.name)


def _describe_column(column: Column) -> str:
    return f'repeat a value of "{column.name}", a likely ID of people'


def list_texts(column: Column) -> list[str]:
    """Return each row's normalised text, or "" for a missing value."""
    return np.array([*column.texts.to_pylist(), ""], object)[column.codes].tolist()


def _strip_suffixes(paths: Sequence[str]) -> list[str]:
    return [path.removesuffix("".join(PurePath(path).suffixes[-2:])) for path in paths]


def _list_visit_pairs(texts: Sequence[str]) -> Ints:
    """Return the pairs that are equal without their visit token, but not with it."""
    pairs = group_without_visit_token(texts).list_pairs()
    return pairs[:, [texts[a].lower() != texts[b].lower() for a, b in pairs.T.tolist()]] if pairs.size else pairs


def _group_by_text(column: Column) -> Grouping:
    return Grouping.from_texts(list_texts(column))


def _group_by_values(column: Column) -> Grouping:
    values = column.as_category().values if column.non_numeric_mask.any() else column.values
    return Grouping(np.where(np.isnan(values), -1, np.unique(values, return_inverse=True)[1]))


def _describe_links(description: str, pairs: Ints, records: Records, labels: Ints | None) -> str:
    linker = Linker(np.arange(len(records)))
    linker.add_pairs(description, pairs, certain=True)
    rows = np.flatnonzero(linker.group_ids != np.arange(len(records)))
    examples = [
        f"{a} with {b}"
        for a, b in zip(
            records.format_row_ids(rows[:3]), records.format_row_ids(linker.group_ids[rows[:3]]), strict=True
        )
    ]
    share = f"{len(rows) / len(records):.0%}" if 100 * len(rows) >= len(records) else "under 1%"
    subject = f"{len(rows):,} rows ({share})" if rows[1:].size else "1 row is linked, as are all that"
    notice = (
        f"{subject} {description}, such as {format_list(examples)}. Linked rows stay on the same side of every split."
    )
    if labels is not None and len(conflicts := rows[labels[rows] != labels[linker.group_ids[rows]]]):
        notice += f" The labels of linked rows differ for {format_list(records.format_row_ids(conflicts), 5)}."
    return notice
