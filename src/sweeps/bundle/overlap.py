"""Finds which of the subjects to score were in a bundle's training cohort, and which rows are the same person."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sweeps.bundle.contents import BundleContents, MapInput, compute_record_keys
from sweeps.bundle.subjects import NewSubjects
from sweeps.cohort.linkage import MAX_ID_RATIO, MIN_COLUMNS_BESIDE_MAPS, list_texts
from sweeps.cohort.linkage.groupings import Grouping, propose_id_groupings
from sweeps.cohort.linkage.linker import Linker
from sweeps.cohort.linkage.measures import compute_map_coordinates, compute_table_coordinates, remove_gain
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import format_count, format_list
from sweeps.sets import TABLE, Flags, Floats, Ints, Subjects
from sweeps.store import Store
from sweeps.store.references import Reference

_VOXEL_STEP = 10  # stride over the voxels in a bundle's statistics, of which there are up to 20,000


class Overlap(NamedTuple):
    """Arrays with one entry per subject to score. `has_reference` is whether the training cohort was available.

    `held_out_scores` has a training subject's held-out prediction of the same numeric label, and is otherwise NaN.
    """

    in_training: Flags
    group_ids: Ints
    has_reference: bool
    held_out_scores: Floats


def read_measures(maps: Mapping[str, MapInput], subjects: Subjects) -> dict[str, Floats]:
    """Return the values that identify `subjects`: table columns, and sampled voxels of each map with gain removed."""
    measures = {}
    for name, source in subjects.features.items():
        if name == TABLE:
            measures[name] = source.read(subjects.rows)
        else:
            voxels = maps[name].statistics.columns
            measures[name] = remove_gain(
                source.read(subjects.rows, voxels[:: _VOXEL_STEP if len(voxels) > 2000 else 1])
            )
    return measures


def find_overlap(
    bundle: BundleContents,
    subjects: NewSubjects,
    measures: Mapping[str, Floats],
    group_ids: Ints,
    known_matches: Flags,
    diagnostics: Diagnostics,
) -> Overlap:
    """Link the subjects to each other, extending `group_ids`, and to the training cohort if `mlruns/` holds it."""
    reference = Store().references.load(bundle.reference_key)
    empty_reference = Reference([], {name: values[:0] for name, values in measures.items()}, {}, np.empty((0, 2)))
    training_ids, training_measures, identifiers, held_out = reference or empty_reference
    ids, records, offset, coordinates = subjects.ids, subjects.records, len(training_ids), []
    for name, values in measures.items():
        values = np.vstack([training_measures[name], values])
        if name != TABLE:
            coordinates += compute_map_coordinates(values)
        elif not bundle.maps or values.shape[1] >= MIN_COLUMNS_BESIDE_MAPS:
            coordinates += compute_table_coordinates(list(values.T))
    linker = Linker(np.concatenate([np.arange(offset), offset + group_ids]))
    candidates = [("ID", grouping) for grouping in propose_id_groupings([*training_ids, *ids])]
    candidates += [
        ("ID", Grouping.from_texts([*texts, *list_texts(records.get_column(key))]).without_oversized_groups())
        for key, texts in identifiers.items()
        if records and records.find_tables_with(key)
    ]
    if TABLE in measures:  # an equal record under an equal ID, however few its columns
        keys = compute_record_keys(np.vstack([training_measures[TABLE], measures[TABLE]]))
        texts = [f"{subject_id} {key}" for subject_id, key in zip([*training_ids, *ids], keys, strict=True)]
        linker.add_pairs("record", Grouping.from_texts(texts).list_pairs())
    linker.add_confirmed_groupings(candidates, {"ID": MAX_ID_RATIO}, coordinates)
    linker.add_close_rows("measures", coordinates)
    linked = known_matches | (linker.group_ids[offset:] < offset)
    for name, fingerprints in bundle.fingerprints.items():
        linked = fingerprints.match_rows(measures[name], linked)
    in_training = np.isin(linker.group_ids[offset:], linker.group_ids[offset:][linked])
    explicit_training_ids = {identifier for identifier in training_ids if not identifier.startswith("row-")}
    colliding_ids = [
        subject_id
        for subject_id, is_matched in zip(ids, in_training, strict=True)
        if subject_id in explicit_training_ids and not is_matched
    ]
    if colliding_ids:
        diagnostics.notices.append(
            f"{format_count(len(colliding_ids), 'ID')} also occurred in training ({format_list(colliding_ids, 3)}), "
            "but with different data, so they count as other people. "
            "If they are the same people, exclude them with data.drop."
        )
    scores_by_key = {
        (person, label): score
        for row, (label, score) in enumerate(held_out.tolist())
        for person in (training_ids[row], linker.group_ids[row])
    }
    labels = np.full(len(ids), np.nan) if subjects.labels is None else np.where(in_training, subjects.labels, np.nan)
    held_out_scores = [
        scores_by_key.get((person, label), scores_by_key.get((subject_id, label), np.nan))
        for subject_id, person, label in zip(ids, linker.group_ids[offset:], labels.tolist(), strict=True)
    ]
    return Overlap(in_training, linker.group_ids[offset:], reference is not None, np.array(held_out_scores))
