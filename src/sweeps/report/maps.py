"""The report sections on the inputs: where the groups differ, and what the first repeat's models rely on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sweeps.cohort.images.atlas import Atlas
from sweeps.cohort.images.volumes import Volume, encode_nifti
from sweeps.core.errors import format_list, join_with_and
from sweeps.core.threads import map_in_threads
from sweeps.report import figures
from sweeps.report.blocks import Block, FigureBlock, Section, Table, Text, make_slug
from sweeps.report.brains import Layer, find_peaks, plot_layers
from sweeps.report.context import ReportContext
from sweeps.sets import TABLE, Floats, Grid, Ints, Relevance
from sweeps.stats.differences import PERMUTATION_COUNT, SIGNIFICANCE_LEVEL, GroupDifference
from sweeps.store.runs import Run

_MAX_RUNS = 6
_PLOTTED_COLUMNS = 15
_PLOTTED_FRACTION = 0.05  # the fraction of a dense map's voxels that is plotted
_STD_FLOOR = 0.2  # of the typical standard deviation; it keeps tiny, constant values from dominating
_DIFFERENCE_NAMES = {
    "binary": "the standardised difference between the classes",
    "multiclass": "the standardised difference among the classes (twice Cohen's f)",
    "regression": "the standardised difference for one standard deviation of the label",
}
_NETWORK_DESCRIPTION = "the mean change in the score for one standard deviation of each input"
_RELEVANCE_DESCRIPTIONS = {
    **dict.fromkeys(("sae", "mlp", "cnn3d"), _NETWORK_DESCRIPTION),
    **dict.fromkeys(("linear", "subspace"), "the size of its weights"),
    "svm": "the size of its weights, or with an RBF kernel of its mean gradient",
    "auto": "the blend of its members' weights, mean gradients and split gains",
    "gradient_boosting": "the gain of its splits",
    "forest": "its impurity importance",
}
_OTHER_DESCRIPTION = "the model's own measure, or else the change in the score when a column or a block is permuted"
_OUTDATED_DESCRIPTION = (
    "each input's covariance with the score, as an earlier version stored it. That mostly draws overall intensity; "
    "training this run again gives what the model relies on"
)


@dataclass(frozen=True, eq=False)
class RelevanceSummary:
    """Relevance aggregated over folds, with each fold's values scaled to unit norm."""

    mean: Floats
    stable_mean: Floats  # the mean times its stability: its size over its standard deviation across folds
    agreement: Floats  # the fraction of folds with the mean's sign
    selected: Floats | None  # the fraction of folds whose pool held each voxel
    similarity: float  # the mean cosine similarity between two folds' maps
    overlap: float  # the mean Dice overlap between two folds' pools

    @classmethod
    def create_from_folds(cls, folds: Sequence[Relevance], width: int) -> "RelevanceSummary":
        total, squares, positive_counts, negative_counts, selection_counts = np.zeros((5, width), np.float32)
        for fold in folds:
            values = fold.to_dense(width)
            total += (values := values / (np.linalg.norm(values) or 1))
            squares += np.square(values)
            positive_counts += values > 0
            negative_counts += values < 0
            selection_counts[slice(0) if fold.columns is None else fold.columns] += 1
        fold_count, pair_count = len(folds), max(1, len(folds) * (len(folds) - 1))
        variances = (squares / fold_count - np.square(total / fold_count)).clip(0)
        typical_std = np.sqrt(variances @ np.square(total) / (total @ total or 1))
        is_varying = typical_std > 1e-3 * np.abs(total).max() / fold_count
        stable = total * np.abs(total) / (np.sqrt(variances) + _STD_FLOOR * typical_std) if is_varying else total
        return cls(
            total / (np.abs(total).max() or 1),
            stable / (np.abs(stable).max() or 1),
            np.where(total > 0, positive_counts, negative_counts) / fold_count,
            selection_counts / fold_count if selection_counts.any() else None,
            (float(total @ total) - fold_count) / pair_count,
            float(selection_counts @ (selection_counts - 1))
            / pair_count
            / max(1, float(selection_counts.sum()) / fold_count),
        )


def build_differences_section(context: ReportContext, atlas: Atlas | None) -> Section:
    blocks: list[Block] = []
    runs_by_map = {name: run for run in _list_shown_runs(context)[::-1] for name in run.features if name != TABLE}
    for feature, run in runs_by_map.items():
        if not (difference := _load_difference(context, run, feature)) or difference.threshold is None:
            continue
        grid, threshold = Grid.from_record(run.features[feature]), difference.threshold
        values = Relevance(difference.values, difference.voxels).to_dense(grid.size)
        is_significant, limit = np.abs(values) > threshold, float(np.abs(values).max()) or 1
        adjustment = f", given {join_with_and(difference.covariates)}" if difference.covariates else ""
        caption = (
            f"{feature.upper()}: {_DIFFERENCE_NAMES[context.target.kind]}{adjustment}, over all subjects. "
            f"{_describe_signs(context)} The strongest {_PLOTTED_FRACTION:.0%} of voxels are shown. Outlined are the "
            f"{is_significant.sum():,} of {len(difference.values):,} voxels beyond ±{threshold:.2f}, the max-T "
            "threshold for a "
            f"family-wise error of {SIGNIFICANCE_LEVEL:.0%} from {PERMUTATION_COUNT} permutations."
        )
        layer = Layer(
            "difference",
            _keep_strongest(values, threshold),
            "RdBu_r",
            (-limit, limit),
            is_significant.astype(np.float32),
        )
        name, simulated = f"group_{make_slug(feature)}", context.cohort_metadata.simulated
        files = _encode_volumes({"difference": values, "significant": values * is_significant}, grid, simulated)
        blocks.append(FigureBlock(name, caption, plot_layers([layer], grid, simulated), files))
        columns = {"Difference": values, "Beyond threshold": np.where(is_significant, "yes", "no")}
        regions = _locate_regions(atlas or _find_study_atlas(context), grid)
        blocks.append(
            _build_peaks_table(f"peaks_{name}", f"{feature.upper()}: peaks of the difference.", columns, grid, regions)
        )
    return Section("Where the groups differ" if context.target.classes else "What goes with the label", blocks)


def build_relevance_section(context: ReportContext, atlas: Atlas | None) -> Section:
    blocks: list[Block] = []
    lead_block_count = 0
    for run in sorted(_list_shown_runs(context), key=lambda run: run.id != context.lead.id):
        lead_block_count = lead_block_count or len(blocks)
        folds = [context.store.folds.load_relevance(fold) for fold in run.folds if fold.repeat == 0]
        if 0 < (missing_count := folds.count({})) < len(folds) or any(
            map(context.store.folds.has_damaged_relevance, run.folds)
        ):
            blocks.append(
                Text(
                    f"{context.format_run_title(run)}: the relevance of {missing_count or 'some'} "
                    f"of {len(folds)} folds is damaged or missing, so no map is shown. "
                    "The command that trained this run computes it again."
                )
            )
            continue
        for feature in dict.fromkeys(name for fold in folds for name in fold):
            feature_folds = [fold[feature] for fold in folds if feature in fold]
            name = make_slug(f"{run.params['model']} {feature} {context.format_short_id(run)}")
            blocks += (
                _build_column_blocks(context, run, feature_folds, name)
                if feature == TABLE
                else _build_map_blocks(
                    context,
                    run,
                    feature,
                    feature_folds,
                    name,
                    atlas or _read_run_atlas(run) or _find_study_atlas(context),
                )
            )
    introduction = (
        f"The size is the model's, and the sign is the cohort's. {_describe_signs(context)} This shows what a model "
        "uses, which means little if it is no better than chance, and it is no test of significance. Folds share most "
        "of their subjects, so their agreement overstates how well a map would replicate."
    )
    return Section(
        "What the models rely on",
        [Text(introduction), *blocks] if blocks else [],
        1 + (lead_block_count or len(blocks)),
    )


def _list_shown_runs(context: ReportContext) -> list[Run]:
    return (context.requested_runs or context.best_per_model)[:_MAX_RUNS]


def _describe_signs(context: ReportContext) -> str:
    classes = context.target.classes
    direction = f"in {classes[1]}" if classes else f"with higher {context.target.name}"
    direction = f"in the other classes than in {classes[0]}" if classes[2:] else direction
    return f"Positive values (warm) are higher {direction}, and negative ones (cool) lower."


def _load_difference(context: ReportContext, run: Run, feature: str) -> GroupDifference | None:
    keys = (other.difference_keys.get(feature) for other in context.group.list_checked_runs(run))
    return next(filter(None, map(context.store.differences.load, filter(None, keys))), None)


def _find_study_atlas(context: ReportContext) -> Atlas | None:
    return next(filter(None, map(_read_run_atlas, context.best_per_model)), None)


def _locate_regions(atlas: Atlas | None, grid: Grid) -> tuple[Ints, list[str]] | None:
    return atlas.resample_regions(grid) if atlas and grid.oriented else None


def _keep_strongest(values: Floats, max_threshold: float = np.inf) -> Floats:
    magnitudes = np.abs(values)
    threshold = np.quantile(magnitudes[magnitudes > 0], 1 - _PLOTTED_FRACTION) if values.any() else 0
    return values * (magnitudes >= min(threshold, max_threshold))


def _encode_volumes(volumes: Mapping[str, Floats], grid: Grid, simulated: bool) -> dict[str, bytes]:
    encoded = map_in_threads(
        lambda values: encode_nifti(Volume(values.reshape(grid.shape), grid, simulated)), volumes.values()
    )
    return dict(zip(volumes, encoded, strict=True))


def _build_peaks_table(
    name: str, caption: str, columns: Mapping[str, Any], grid: Grid, regions: tuple[Ints, list[str]] | None
) -> Table:
    """Return the peaks of the first of `columns`, with their regions if there are any."""
    rows = []
    for voxel, position in find_peaks(next(iter(columns.values())), grid):
        cells = [
            values[voxel] if isinstance(values[voxel], str) else f"{values[voxel]:.2f}" for values in columns.values()
        ]
        rows.append(
            [*([regions[1][regions[0][voxel]]] if regions else []), *(f"{round(mm)}" for mm in position), *cells]
        )
    caption += " Positions are in mm." + (
        "" if regions or not grid.oriented else " The report's atlas= names their regions."
    )
    return Table(
        name, caption, [*(["Region"] if regions else []), "x", "y", "z", *columns], rows, int(bool(regions)), 5
    )


def _read_run_atlas(run: Run) -> Atlas | None:
    """Return the atlas of the run's reduction, if its files are still there."""
    reduction = run.settings.get("reduction") or {}
    atlas, names = (
        Path(run.working_directory, Path(text).expanduser()) if (text := reduction.get(key)) else None
        for key in ("atlas", "region_names")
    )
    return Atlas.read(atlas, names) if atlas and all(path.is_file() for path in filter(None, (atlas, names))) else None


def _describe_relevance(run: Run, context: ReportContext) -> str:
    if context.store.folds.has_outdated_relevance(*run.folds[0][2:], run.settings["model"]["_target_"]):
        return _OUTDATED_DESCRIPTION
    if "model.input_type" in run.params:
        return _NETWORK_DESCRIPTION
    return _RELEVANCE_DESCRIPTIONS.get(run.params["model"], _OTHER_DESCRIPTION)


def _build_map_blocks(
    context: ReportContext, run: Run, feature: str, folds: Sequence[Relevance], name: str, atlas: Atlas | None
) -> list[Block]:
    grid, simulated = Grid.from_record(run.features[feature]), context.cohort_metadata.simulated
    summary = RelevanceSummary.create_from_folds(folds, grid.size)
    relevance = summary.stable_mean
    if difference := _load_difference(context, run, feature):
        signs = np.sign(Relevance(difference.values, difference.voxels).to_dense(grid.size))
        if "reduction.atlas" not in run.params:
            relevance = np.where(signs, signs * np.abs(relevance), relevance)
        else:  # a region has one value, and gets one sign
            indices = np.unique(relevance, return_inverse=True)[1]
            relevance = np.sign(np.bincount(indices, signs)).astype(np.float32)[indices] * np.abs(relevance)
    volumes = {"relevance": relevance, "stability": summary.agreement}
    if summary.selected is not None:
        volumes["selection"] = summary.selected
    title = context.format_run_title(run)
    caption = f"{title}: {feature.upper()}. Relevance is {_describe_relevance(run, context)}"
    caption += ", weighted by its stability across folds" if folds[1:] else ""
    shows_all = summary.selected is not None or "reduction.atlas" in run.params
    caption += "." if shows_all else f"; the strongest {_PLOTTED_FRACTION:.0%} of voxels are shown."
    caption += "" if summary.selected is None else " Below is the share of folds whose pool held each voxel."
    if not grid.oriented:
        caption += " The images have no orientation, so left and right are unknown."
    if folds[1:]:
        caption += f" Two folds' maps have a mean cosine similarity of {summary.similarity:.2f}"
        caption += (
            "." if summary.selected is None else f", and their pools a mean Dice overlap of {summary.overlap:.2f}."
        )
    limit = float(np.quantile(np.abs(relevance[relevance != 0]), 0.995)) if relevance.any() else 1
    layers = [Layer("relevance", relevance if shows_all else _keep_strongest(relevance), "RdBu_r", (-limit, limit))]
    if summary.selected is not None:
        layers.append(Layer("share of folds", summary.selected, "YlGn", (0, 1)))
    blocks: list[Block] = [
        FigureBlock(name, caption, plot_layers(layers, grid, simulated), _encode_volumes(volumes, grid, simulated))
    ]
    regions = _locate_regions(atlas, grid)
    if "reduction.atlas" not in run.params:
        peak_columns = {"Relevance": relevance, "Folds that agree": summary.agreement}
        blocks.append(
            _build_peaks_table(f"peaks_{name}", f"{title}: peaks of the relevance.", peak_columns, grid, regions)
        )
    if regions:
        region_indices, names = regions
        voxel_counts, magnitudes = (
            np.bincount(region_indices).clip(1),
            np.bincount(region_indices, np.abs(relevance)),
        )
        columns = {
            "Relevance": np.bincount(region_indices, relevance) / voxel_counts,
            "Share of all relevance": magnitudes / (magnitudes.sum() or 1),
        }
        if summary.selected is not None:
            columns["Share of voxels selected"] = np.bincount(region_indices, summary.selected) / voxel_counts
        order = [index for index in np.argsort(-magnitudes / voxel_counts) if magnitudes[index]]
        rows = [
            [names[index], f"{voxel_counts[index]:,}", *(f"{column[index]:.3g}" for column in columns.values())]
            for index in order
        ]
        caption = f"{title}: regions, by the mean size of their voxels' relevance in {feature.upper()}."
        caption += f" Of all relevance, {columns['Share of all relevance'][0]:.0%} lies outside the atlas."
        blocks.append(Table(f"regions_{name}", caption, ["Region", "Voxels", *columns], rows, visible_row_count=8))
    return blocks


def _build_column_blocks(context: ReportContext, run: Run, folds: Sequence[Relevance], name: str) -> list[Block]:
    names = context.store.cohorts.load(run.cohort_key).columns
    summary, values = (
        RelevanceSummary.create_from_folds(folds, len(names)),
        np.array([fold.to_dense(len(names)) for fold in folds]),
    )
    values /= np.linalg.norm(values, axis=1, keepdims=True).clip(1e-12)
    values /= np.abs(values.mean(axis=0)).max() or 1
    signs, has_direction = np.sign(summary.mean), [True] * len(names)
    if difference := _load_difference(context, run, TABLE):
        names = [_name_column(name, levels) for name, levels in zip(names, difference.levels, strict=True)]
        signs, has_direction = np.where(difference.values < 0, -1, 1), (difference.values != 0).tolist()
    values *= signs * np.sign(summary.mean)
    order = np.argsort(-np.abs(summary.mean), kind="stable")
    top, title = order[:_PLOTTED_COLUMNS], context.format_run_title(run)
    figure = figures.plot_importances(
        [names[i] for i in top], values[:, top], [has_direction[i] for i in top], context.cohort_metadata.simulated
    )
    caption = (
        f"{title}: the most relevant columns. Relevance is {_describe_relevance(run, context)}. "
        "A column of more than two categories has a size but no direction, and is grey."
    )
    rows = [[names[i], f"{signs[i] * abs(summary.mean[i]):.3f}", f"{summary.agreement[i]:.0%}"] for i in order]
    header = ["Column", "Relevance", "Folds that agree"]
    return [
        FigureBlock(name, caption, figure),
        Table(f"columns_{name}", f"{title}: every column.", header, rows, visible_row_count=0),
    ]


def _name_column(name: str, levels: Sequence[str] | None) -> str:
    if not levels:
        return name
    return f"{name} ({levels[1]} against {levels[0]})" if len(levels) == 2 else f"{name} ({format_list(levels, 6)})"
