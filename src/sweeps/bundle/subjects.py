"""Reads new subjects as a bundle's training subjects were read. Column types and grids come from the bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sweeps.bundle.contents import BundleContents
from sweeps.cohort.images.discovery import ImageDirectory, infer_subject_id, read_listed_paths
from sweeps.cohort.settings import NewData
from sweeps.cohort.tables.audit import describe_ambiguous_decimal
from sweeps.cohort.tables.columns import Column
from sweeps.cohort.tables.labels import match_class, read_numbers
from sweeps.cohort.tables.reading import normalise_text
from sweeps.cohort.tables.records import Records, read_records
from sweeps.cohort.tables.selection import check_divisor, format_drop_advice, select_subjects
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import InputError, format_list, suggest_nearest
from sweeps.sets import DIVISOR, Flags, Floats, TableSource


@dataclass
class NewSubjects:
    """The subjects to score. `labels` are class indices or numbers, and NaN for a subject without one."""

    ids: list[str]
    paths: dict[str, list[Path]]
    records: Records | None = None
    tables: dict[str, TableSource] = field(default_factory=dict)
    labels: Floats | None = None
    set_aside: dict[str, int] = field(default_factory=dict)  # the number of other rows, by reason


def read_subjects(bundle: BundleContents, data: NewData, diagnostics: Diagnostics) -> NewSubjects:
    """Read the subjects' IDs, tables, labels and image paths. Raise one InputError that lists every problem."""
    training_settings = bundle.about["data"]
    data = replace(
        data,
        missing=(*data.missing, *training_settings["missing"]),
        patterns={**training_settings["patterns"], **data.patterns},
    )
    if not data.table:
        if bundle.columns or not data.images:
            required_input = (
                f"data.table=FILE with the columns {format_list(bundle.columns)}"
                if bundle.columns
                else "data.images=FILE or FOLDER"
            )
            raise InputError(f"No subjects to score: this model needs {required_input}.")
        return _read_image_only_subjects(bundle, data, diagnostics)
    single_image = data.images if data.images and data.images.is_file() else None
    all_records = _read_new_records(bundle, replace(data, images=None) if single_image else data, diagnostics)
    selection = select_subjects(all_records, data, diagnostics, labelled=False)
    records = all_records.take(np.sort(selection.rows))
    subjects = NewSubjects(records.ids, {}, records, set_aside=selection.set_aside)
    if not records.id_key and len(records) > 1:
        diagnostics.notices.append(
            f"{records.file} has no participant_id, so subjects are identified by row. data.id names another ID column."
        )
    if missing_columns := [name for name in bundle.columns if not records.find_tables_with(normalise_text(name))]:
        other_names = [name for key, name in records.names.items() if key not in map(normalise_text, bundle.columns)]
        hint = suggest_nearest(missing_columns[0], other_names) if other_names else ""
        diagnostics.problems.append(
            f"{records.file} lacks columns that the model needs: {format_list(missing_columns, 30)}. "
            f"{hint if hint.startswith('Did') else 'Their cells may be empty; see the template.csv in the bundle.'}"
        )
    for name in bundle.maps:
        with diagnostics.collect_problems():
            subjects.paths[name] = _find_image_paths(name, records, all_records, data, bundle, diagnostics)
    diagnostics.raise_problems()
    for role, table in bundle.tables.items():
        columns = [records.get_column(name) for name in table.names]
        diagnostics.problems += [
            describe_ambiguous_decimal(records, column)
            for column, levels in zip(columns, table.levels, strict=True)
            if column.ambiguous and not levels
        ]
        values = np.column_stack(
            [column.encode_with(levels) for column, levels in zip(columns, table.levels, strict=True)]
        )
        if role == DIVISOR:
            check_divisor(table.names[0], values[:, 0], records, data)
        subjects.tables[role] = TableSource(values.astype(np.float32), table.names, table.levels)
    with diagnostics.collect_problems():
        subjects.labels = _read_labels(bundle, records, data, diagnostics)
    diagnostics.raise_problems()
    return subjects


def _read_new_records(bundle: BundleContents, data: NewData, diagnostics: Diagnostics) -> Records:
    """Read the records in `data`. Unless `data.id` is set, use the training table's ID column if it is present."""
    columns = [*bundle.columns, *bundle.maps]
    if not data.id and (training_id_column := bundle.about["data"]["id"]):
        try:
            return read_records(replace(data, id=training_id_column), Diagnostics(notices=diagnostics.notices), columns)
        except InputError:
            pass
    return read_records(data, diagnostics, columns)


def _read_image_only_subjects(bundle: BundleContents, data: NewData, diagnostics: Diagnostics) -> NewSubjects:
    assert data.images
    if data.images.is_file():
        return NewSubjects([infer_subject_id(Path(data.images.name))], {_get_single_map_name(bundle): [data.images]})
    directory, paths_by_map = ImageDirectory(data.images, data.patterns), {}
    for name in bundle.maps:
        files = directory.match_files(name)[1] or (
            directory.files if len(bundle.maps) == 1 and not directory.list_features() else []
        )
        if not files:
            raise InputError(directory.explain_missing_feature(name))
        ids = [infer_subject_id(file) for file in files]
        ids = ids if len(set(ids)) == len(ids) else [file.as_posix() for file in files]
        paths_by_map[name] = {
            subject_id: directory.root / file
            for subject_id, file in zip(ids, files, strict=True)
            if subject_id not in data.drop
        }
    ids = list(dict.fromkeys(subject_id for path_by_id in paths_by_map.values() for subject_id in path_by_id))
    for name, path_by_id in paths_by_map.items():
        if missing_ids := [subject_id for subject_id in ids if subject_id not in path_by_id]:
            diagnostics.problems.append(
                f"No {name} image for {format_list(missing_ids)}. {format_drop_advice(data, missing_ids)}"
            )
    diagnostics.raise_problems()
    return NewSubjects(
        ids, {name: [path_by_id[subject_id] for subject_id in ids] for name, path_by_id in paths_by_map.items()}
    )


def _get_single_map_name(bundle: BundleContents) -> str:
    if len(bundle.maps) != 1:
        required_maps = format_list(bundle.maps) or "no images"
        raise InputError(
            f"data.images is one file, but this model needs {required_maps}. Give a directory or a table of paths."
        )
    return next(iter(bundle.maps))


def _find_image_paths(
    name: str, records: Records, all_records: Records, data: NewData, bundle: BundleContents, diagnostics: Diagnostics
) -> list[Path]:
    paths: Sequence[Path | None]
    if data.images and data.images.is_file():
        if len(records) > 1 or name != _get_single_map_name(bundle):
            raise InputError(f"data.images is one file, but {records.file} has {len(records):,} subjects.")
        paths = [data.images]
    elif data.images and (directory := ImageDirectory(data.images, data.patterns)).match_files(name)[1]:
        paths = directory.find_paths(name, records.ids, all_records.ids, True, diagnostics)
    elif records.find_tables_with(name):
        paths = read_listed_paths(records.get_column(name), records.find_tables_with(name)[0].table.path)
    else:
        raise InputError(
            directory.explain_missing_feature(name)
            if data.images
            else f'This model needs {name} maps: give data.images, or a column "{name}" of paths.'
        )
    if missing_ids := [subject_id for subject_id, path in zip(records.ids, paths, strict=True) if path is None]:
        raise InputError(f"No {name} image for {format_list(missing_ids)}. {format_drop_advice(data, missing_ids)}")
    return [path for path in paths if path]


def _read_labels(bundle: BundleContents, records: Records, data: NewData, diagnostics: Diagnostics) -> Floats | None:
    training_settings = bundle.about["data"]
    if not data.label and not records.find_tables_with(normalise_text(training_settings["label"])):
        return None
    column = records.get_column(data.label or training_settings["label"], "data.label")
    if not bundle.target.classes:
        return read_numbers(records, column, column.codes >= 0, data)
    if data.classes and len(data.classes) != len(bundle.target.classes):
        raise InputError(f"data.classes takes the values of {format_list(bundle.target.classes)}, in that order.")
    if class_values := data.classes or (not data.positive and training_settings.get("classes")):
        class_rows = [match_class(column, text) for text in class_values]
    elif bundle.target.classes[2:]:
        raise InputError("This model has several classes, so data.classes names their values, not data.positive.")
    else:
        class_rows = _match_two_classes(column, data, training_settings)
    labels = np.select(class_rows, range(len(class_rows)), np.nan)
    if len(unassigned_rows := np.flatnonzero(np.isnan(labels) & (column.codes >= 0))):
        values = format_list(dict.fromkeys(column.get_cell_text(row) for row in unassigned_rows))
        diagnostics.notices.append(
            f'Scored but not validated, as "{column.name}" puts them in no class of the model ({values}): '
            f"{len(unassigned_rows):,}. "
            f"{'data.classes' if class_values else 'data.positive and data.negative'} can assign them."
        )
    return labels


def _match_two_classes(column: Column, data: NewData, training_settings: Mapping[str, Any]) -> list[Flags]:
    """Return the masks of the negative and the positive class."""
    positive = _match_values(column, data.positive or training_settings["positive"])
    if data.positive and not positive.any():
        raise InputError(f'data.positive: column "{column.name}" never holds {format_list(data.positive)}.')
    not_positive = (column.codes >= 0) & ~positive
    has_one_other_value = data.positive and not data.negative and len(set(column.codes[not_positive])) == 1
    negative = not_positive & (
        not_positive if has_one_other_value else _match_values(column, data.negative or training_settings["negative"])
    )
    return [negative, positive]


def _match_values(column: Column, values: Sequence[str]) -> Flags:
    """Return a mask of the rows in which `column` equals one of `values`, or all of them joined by commas."""
    return np.any([column.match_value(value) for value in [*values, ", ".join(values)]], axis=0)
