"""Scores new subjects in batches."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from sweeps.bundle.calibration import ResidualCalibration
from sweeps.bundle.contents import BundleContents, compute_record_keys, format_cell
from sweeps.bundle.explanation import ExplanationWriter, explain_subjects
from sweeps.bundle.overlap import find_overlap, read_measures
from sweeps.bundle.scans import NewScan, create_source, read_scan
from sweeps.bundle.subjects import NewSubjects, read_subjects
from sweeps.cohort.linkage.groupings import Grouping
from sweeps.cohort.linkage.linker import Linker
from sweeps.cohort.settings import NewData
from sweeps.cohort.tables.selection import format_drop_advice
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import InputError
from sweeps.core.threads import map_in_threads
from sweeps.sets import SITE, TABLE, Flags, Floats, Ints, Source, Subjects, TableSource
from sweeps.stats.group_errors import compare_group_errors

_MAX_GROUPS = 50
_SUBJECTS_WITH_MAPS_PER_BATCH = 8
_CELLS_PER_BATCH = 500_000


@dataclass(frozen=True, eq=False)
class ScoredSubjects:
    """The scores of new subjects.

    `flags` lists why a score may be unreliable, and `filled` which cells were imputed. Both have one list per subject.
    """

    bundle: BundleContents
    subjects: NewSubjects
    scores: Floats
    prevalence: float | None
    group_ids: Ints
    in_training: Flags
    has_reference: bool  # whether the training cohort was available for matching subjects
    flags: list[list[str]]
    filled: list[list[str]]
    notices: list[str]
    group_comparison: dict[str, Any]
    explanations: list[str]

    @property
    def decision_scores(self) -> Floats:
        """`scores` less any threshold that the bundle has, so that the target's own rule gives the class."""
        return self.scores - getattr(self.bundle.calibration, "threshold", 0)

    def list_rows(self) -> list[dict[str, Any]]:
        """Return one row of the predictions file per subject."""
        about = self.bundle.about | {"prevalence": self.prevalence}
        arrays = self.bundle.calibration.build_columns(self.scores, self.subjects.labels, about)
        columns = {"subject": self.subjects.ids} | {name: values.tolist() for name, values in arrays.items()}
        columns["in_training"] = self.in_training.astype(int).tolist()
        columns |= {"flags": list(map("; ".join, self.flags)), "filled": list(map("; ".join, self.filled))}
        names = sorted(columns, key="probability_threshold".__eq__) + (["top_features"] if self.explanations else [])
        columns["top_features"] = self.explanations
        return [dict(zip(names, row, strict=True)) for row in zip(*map(columns.__getitem__, names), strict=True)]


def predict_subjects(
    bundle: BundleContents,
    data: NewData,
    prevalence: float | None = None,
    group_column: str | None = None,
    write_explanation: ExplanationWriter | None = None,
) -> ScoredSubjects:
    """Score the subjects in `data`. `prevalence` defaults to that of the bundle's training cohort.

    With `group_column`, its groups' prediction errors are compared, and training subjects get held-out predictions.
    With `write_explanation`, scores are explained, and it gets the name and contributions of each subject's maps.
    """
    if prevalence is not None and len(bundle.target.classes) != 2:
        raise InputError("prevalence= applies only to a model of two classes.")
    if group_column and bundle.target.classes:
        raise InputError("group_column= compares the errors of a predicted number, and this model predicts classes.")
    if prevalence is not None and not 0 < prevalence < 1:
        raise InputError(f"prevalence={prevalence} must lie between 0 and 1.")
    diagnostics = Diagnostics()
    subjects = read_subjects(bundle, data, diagnostics)
    subject_count, training_keys = len(subjects.ids), set(bundle.training_keys)
    levels = _read_group_levels(subjects, group_column) if group_column else []
    outputs, in_training = np.zeros((subject_count, bundle.target.output_count)), np.zeros(subject_count, bool)
    keys = [f"row {row}" for row in range(subject_count)]
    flags, filled = _check_table_cells(bundle, subjects)
    if not bundle.maps and training_keys:
        keys = compute_record_keys(subjects.tables[TABLE].values)
        in_training = np.array([key in training_keys for key in keys])
    unusable_ids: list[str] = []
    measures: list[dict[str, Floats]] = []
    explanations: list[str] = []
    file_stems = _name_files(subjects.ids)
    for rows, scans_by_map in _iterate_batches(bundle, subjects, diagnostics, unusable_ids):
        maps = {name: create_source(bundle, name, scans) for name, scans in scans_by_map.items()}
        tables = {role: replace(table, values=table.values[rows]) for role, table in subjects.tables.items()}
        features: dict[str, Source] = {**maps, **({TABLE: tables.pop(TABLE)} if TABLE in tables else {})}
        batch = Subjects(features, np.arange(len(rows)), tables)
        outputs[rows] = bundle.pipeline.score(batch)
        if write_explanation:
            explanations += explain_subjects(
                bundle, batch, outputs[rows], [file_stems[row] for row in rows], write_explanation
            )
        measures.append(read_measures(bundle.maps, batch))
        for name, scans in scans_by_map.items():
            outliers, _ = bundle.maps[name].statistics.find_outliers(np.array([scan.sample for scan in scans]))
            for row, scan, is_outlier in zip(rows, scans, outliers, strict=True):
                keys[row], in_training[row] = scan.key, in_training[row] or scan.key in training_keys
                if is_outlier:
                    flags[row].append(f"the {name} map is far from the training maps")
    if unusable_ids and subject_count > 1:
        diagnostics.problems.append(format_drop_advice(data, list(dict.fromkeys(unusable_ids))))
    diagnostics.raise_problems()
    prevalence = prevalence or bundle.about.get("prevalence")
    linker = Linker(np.arange(subject_count))
    for evidence, texts in {"ID": subjects.ids, "content": keys}.items():
        linker.add_pairs(evidence, Grouping.from_texts(texts).list_pairs(), certain=True)
    stacked_measures = {name: np.vstack([batch_measures[name] for batch_measures in measures]) for name in measures[0]}
    in_training, group_ids, has_reference, held_out_scores = find_overlap(
        bundle, subjects, stacked_measures, linker.group_ids, in_training, diagnostics
    )
    scores, comparison = bundle.target.reduce_scores(outputs), {}
    if isinstance(calibration := bundle.calibration, ResidualCalibration) and (labels := subjects.labels) is not None:
        low, high = calibration.label_range
        for row in np.flatnonzero((labels < low) | (labels > high)):
            flags[row].append(f"the label is outside the training range, {low:g} to {high:g}")
        if levels:
            has_held_out_score = np.isfinite(held_out_scores)
            scores = np.where(has_held_out_score, held_out_scores, scores)
            is_excluded = in_training & ~has_held_out_score
            errors = np.where(is_excluded, np.nan, calibration.correct_errors(scores, labels))
            level_counts = Counter(
                (bool(trained), level) for trained, level in zip(in_training, levels, strict=True) if level
            )
            reference = max(level_counts, key=lambda key: (key[0], level_counts[key]))[1]
            comparison = compare_group_errors(errors, levels, group_ids, reference) | {
                "held_out_training_subjects": int(has_held_out_score.sum()),
                "excluded_training_subjects": int(is_excluded.sum()),
            }
    return ScoredSubjects(
        bundle,
        subjects,
        scores,
        prevalence,
        group_ids,
        in_training,
        has_reference,
        flags,
        filled,
        diagnostics.notices,
        comparison,
        explanations,
    )


def _name_files(subject_ids: Sequence[str]) -> list[str]:
    """Return a part of a file name for each subject, which is unique where case is ignored too."""
    stems = [re.sub(r"[^\w.-]+", "_", subject_id)[:80] for subject_id in subject_ids]
    are_unique = len({stem.lower() for stem in stems}) == len(stems)
    return stems if are_unique else [f"{row}_{stem}" for row, stem in enumerate(stems, 1)]


def _read_group_levels(subjects: NewSubjects, name: str) -> list[Any]:
    if not subjects.records or subjects.labels is None:
        raise InputError("group_column= needs a table that has the label too. data.label names its column.")
    column = subjects.records.get_column(name, "group_column").as_category()
    if not 2 <= len(column.texts) <= _MAX_GROUPS:
        raise InputError(
            f'group_column: "{column.name}" has {len(column.texts):,} values, and needs 2 to {_MAX_GROUPS}.'
        )
    return column.list_written_values()


def _iterate_batches(
    bundle: BundleContents, subjects: NewSubjects, diagnostics: Diagnostics, unusable_ids: list[str]
) -> Iterator[tuple[Ints, dict[str, list[NewScan]]]]:
    """Yield the row indices and maps of each batch, adding the IDs of subjects with bad files to `unusable_ids`.

    After the first unusable file, the remaining files are checked but no batch is yielded.
    """
    subject_count, paths = len(subjects.ids), subjects.paths
    batch_size = _SUBJECTS_WITH_MAPS_PER_BATCH if paths else max(1, _CELLS_PER_BATCH // max(len(bundle.columns), 200))
    batches = np.split(np.arange(subject_count), range(batch_size, subject_count, batch_size))
    files = [(name, paths[name][row]) for rows in batches for name in paths for row in rows]
    with closing(map_in_threads(lambda file: read_scan(bundle, *file), files)) as results:
        for rows in batches:
            scans_by_map: dict[str, list[NewScan]] = {name: [] for name in paths}
            for name, row in product(paths, rows):
                if isinstance(result := next(results), str):
                    diagnostics.problems.append(result)
                    unusable_ids.append(subjects.ids[row])
                else:
                    scans_by_map[name].append(result)
            if not unusable_ids:
                yield rows, scans_by_map


def _check_table_cells(bundle: BundleContents, subjects: NewSubjects) -> tuple[list[list[str]], list[list[str]]]:
    """Return each subject's flags and imputed cells. Missing sites are recoded in place as an unseen level."""
    flags: list[list[str]] = [[] for _ in subjects.ids]
    filled: list[list[str]] = [[] for _ in subjects.ids]
    for role, table in subjects.tables.items():
        assert subjects.records
        for index, (name, levels) in enumerate(zip(table.names, table.levels, strict=True)):
            column, values = subjects.records.get_column(name), table.values[:, index]
            is_unseen = values == len(levels) if levels else np.zeros(len(values), bool)
            for row in np.flatnonzero(is_unseen | np.isnan(values)).tolist():
                if role == SITE:
                    flags[row].append("its site was not in training, so it is not harmonised")
                elif is_unseen[row]:
                    flags[row].append(f'{name} "{column.get_cell_text(row)}" was not seen in training')
                else:
                    original_note = f' (for "{column.get_cell_text(row)}")' if column.codes[row] >= 0 else ""
                    fill_text = format_cell(table.levels[index], bundle.about["fills"][role][index])
                    filled[row].append(f"{name} = {fill_text}{original_note}")
            if role == SITE:
                values[np.isnan(values)] = len(levels or ())
    if bundle.record_statistics:
        _flag_outlier_records(bundle, subjects.tables[TABLE], flags)
    return flags, filled


def _flag_outlier_records(bundle: BundleContents, table: TableSource, flags: Sequence[list[str]]) -> None:
    """Append to `flags` for the rows of `table` that are outliers or mostly missing."""
    assert bundle.record_statistics
    columns = bundle.record_statistics.columns
    outlier_rows, outlier_cells = bundle.record_statistics.find_outliers(table.values[:, columns])
    for row in np.flatnonzero(outlier_cells.any(axis=1) | outlier_rows).tolist():
        descriptions = [
            f"{table.names[column]} = {table.values[row, column]:g}" for column in columns[outlier_cells[row]][:3]
        ]
        flags[row].append(f"{', '.join(descriptions) or 'the record'} is far from the training data")
    for row in np.flatnonzero(np.isnan(table.values).mean(axis=1) > 0.5).tolist():
        flags[row].append("most cells are empty")
