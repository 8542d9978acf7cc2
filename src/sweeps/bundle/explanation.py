"""Explains a subject's score: how much it changes when a column, or a block of a map, is made typical of training."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sweeps.bundle.contents import BundleContents, MapInput, format_cell
from sweeps.cohort.images.volumes import Volume
from sweeps.core.errors import InputError
from sweeps.models import FittedPipeline
from sweeps.models.relevance import score_replacements
from sweeps.sets import TABLE, Floats, ImageSource, Relevance, Subjects, TableSource, TrainingSet
from sweeps.steps.normalization import FittedNormalization
from sweeps.steps.regions import number_blocks

type ExplanationWriter = Callable[[str, Volume], None]  # takes a file's stem and a map of contributions

_BLOCK_MM = 30
_LISTED_COUNT = 5
_MIN_BLOCK_SHARE = 1e-4  # of a map's squared relevance; a block with less is not scored


def add_references(maps: dict[str, MapInput], pipeline: FittedPipeline, dataset: TrainingSet) -> dict[str, MapInput]:
    """Return `maps` with the mean map and the relevance that explanations need."""
    relevance, subjects = (
        pipeline.relevance(dataset) if maps else {},
        _split_normalization(pipeline, dataset.subjects)[1],
    )
    means = {
        name: sum(subjects.features[name].read(row)[0] for row in subjects.rows[:, None]) / len(subjects)
        for name in maps
    }
    return {
        name: replace(
            item,
            mean=np.asarray(means[name]),
            relevance=Relevance(relevance[name].values.astype(np.float32), relevance[name].columns),
        )
        for name, item in maps.items()
    }


def explain_subjects(
    bundle: BundleContents, subjects: Subjects, outputs: Floats, file_stems: list[str], write_volume: ExplanationWriter
) -> list[str]:
    """Return each subject's largest contributions to the log-odds, the predicted class or the predicted number."""
    table, (pipeline, subjects) = subjects.features.get(TABLE), _split_normalization(bundle.pipeline, subjects)
    directions = np.broadcast_to(bundle.target.contrasts[0], outputs.shape)
    if (class_count := outputs.shape[1]) > 2:
        directions = (class_count * np.eye(class_count)[outputs.argmax(axis=1)] - 1) / (class_count - 1)
    candidates: list[list[tuple[float, str]]] = [[] for _ in range(len(subjects))]
    if isinstance(table, TableSource):
        changes = score_replacements(
            pipeline, subjects, TABLE, np.arange(table.width), lambda *_: np.full(1, np.nan, np.float32)
        )
        for entries, effects, values in zip(
            candidates, np.einsum("gso,so->sg", changes, directions), table.values, strict=True
        ):
            top_columns = [column for column in np.argsort(-np.abs(effects))[:_LISTED_COUNT] if effects[column]]
            entries += [
                (effects[c], f"{table.names[c]} = {format_cell(table.levels[c], values[c])}") for c in top_columns
            ]
    for name, map_input in bundle.maps.items():
        for index, entries in enumerate(candidates):
            volume, peaks = _explain_map(pipeline, subjects.take(np.array([index])), name, map_input, directions[index])
            write_volume(f"{file_stems[index]}_{name}", replace(volume, simulated=bundle.about["simulated"]))
            entries += peaks
    ranked = (sorted(entries, key=lambda entry: -abs(entry[0]))[:_LISTED_COUNT] for entries in candidates)
    return ["; ".join(f"{text} ({effect:+.2g})" for effect, text in entries) for entries in ranked]


def _explain_map(
    pipeline: FittedPipeline, subject: Subjects, name: str, map_input: MapInput, direction: Floats
) -> tuple[Volume, list[tuple[float, str]]]:
    """Return each voxel's contribution, and the blocks' with their peaks' positions.

    A block's voxels share its contribution by relevance × deviation from the mean, which is exact for a linear model.
    """
    source, mean = subject.features[name], map_input.mean
    if mean is None or map_input.relevance is None:
        raise InputError("explain=true needs the training cohort's mean map, which this bundle lacks. Export it again.")
    assert isinstance(source, ImageSource)
    relevance, blocks = map_input.relevance.to_dense(source.width), number_blocks(source, _BLOCK_MM)
    strengths = np.bincount(blocks, np.square(relevance, dtype=np.float64))
    is_used = strengths > _MIN_BLOCK_SHARE * strengths.sum()
    groups = np.where(is_used, np.cumsum(is_used) - 1, -1)[blocks]
    effects = score_replacements(pipeline, subject, name, groups, lambda _, columns: mean[columns])[:, 0] @ direction
    columns = np.flatnonzero((groups >= 0) & (relevance != 0))
    terms, groups = (relevance * (source.read(subject.rows)[0] - mean))[columns], groups[columns]
    sums, sizes = (np.bincount(groups, values, len(effects)) for values in (terms, np.abs(terms)))
    factor = effects @ sums / (sums @ sums or 1)
    contributions = factor * terms + np.abs(terms) * ((effects - factor * sums) / sizes.clip(1e-30))[groups]
    voxels, peaks = columns if source.mask is None else source.mask[columns], []
    for group in np.argsort(-np.abs(effects))[:_LISTED_COUNT]:
        peak = np.argmax(np.where(groups == group, np.sign(effects[group]) * contributions, -np.inf))
        x, y, z = map(round, source.grid.locate_voxels(voxels[[peak]])[0])
        peaks.append((float(effects[group]), f"{name} near {x}, {y}, {z} mm"))
    return Volume(
        Relevance(contributions, voxels).to_dense(source.grid.size).reshape(source.grid.shape), source.grid
    ), peaks


def _split_normalization(pipeline: FittedPipeline, subjects: Subjects) -> tuple[FittedPipeline, Subjects]:
    """Apply a leading normalisation, so that typical values replace normalised ones. Return the rest of `pipeline`."""
    if pipeline.steps and isinstance(step := pipeline.steps[0], FittedNormalization):
        return replace(pipeline, steps=pipeline.steps[1:]), step.transform(subjects)
    return pipeline, subjects
