"""Several classes and numbers

Times of four folds on MCIC at 6 mm on one core, with rankings and inner products already cached, relative to the same
model on two classes. The three classes are the terciles of age, and the number is age. The CNN trains 5 epochs, and
the dense networks 100. SFCN, which differs only in its last layer, is left out. Boosting grows a tree for each class.
The voxel test ranks the full maps for 100 folds, sorting included; SciPy's time is that of one fold's tests on the same
eligible voxels, times 100. Its `spearmanr` is timed as `rankdata` and `pearsonr`, its fast form for many voxels.
"""

import shutil
import time
from dataclasses import replace
from pathlib import Path

import harness
import numpy as np
from scipy import stats

from sweeps.config.composition import compose_configurations
from sweeps.config.files import list_group_options
from sweeps.core.targets import create_target
from sweeps.core.threads import limit_threads
from sweeps.sets.splits import KFold
from sweeps.steps.columns import ELIGIBLE_FRACTION
from sweeps.steps.pool import VoxelPool

FIXED_SETTINGS = {
    "cnn3d": {"model.epochs": [5]},
    "subspace": {"pool": [1000]},  # its default exceeds the voxels at 6 mm
    **{name: {"model.epochs": [100], "model.patience": [None]} for name in ("mlp", "torch_module")},
}


def load_datasets(cache, **settings):
    cohort = harness.load_mcic_cohort(cache, **settings)
    dataset, ages = cohort.create_dataset(["gmd"], 0), cohort.covariates["age"].values
    terciles = np.argsort(np.argsort(ages)) * 3 // len(ages)
    several = replace(dataset, labels=terciles, target=create_target(("a", "b", "c")))
    return dataset, several, replace(dataset, labels=ages, target=create_target(()))


def list_training_sets(dataset, repeats):
    return [fold.select_training_set(dataset) for fold in KFold(repeats=repeats).split(dataset)]


def time_call(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def time_fits(model, dataset):
    overrides = {"model": [model], "features": ["gmd"], **FIXED_SETTINGS.get(model, {})}
    pipeline, training_sets = compose_configurations(overrides)[0].build_pipeline(), list_training_sets(dataset, 1)[:4]
    list(VoxelPool(size=1000).fit(training_sets))
    next(pipeline.fit(training_sets[:1]))
    return time_call(list, pipeline.fit(training_sets))


def run_scipy_test(values, training):
    if training.target.classes:
        return stats.kruskal(*(values[training.labels == label] for label in range(3)))
    return stats.pearsonr(stats.rankdata(values, axis=0), stats.rankdata(training.labels)[:, None], axis=0)


def measure_voxel_test(dataset):
    training_sets = list_training_sets(dataset, 10)
    shutil.rmtree(dataset.subjects.features["gmd"].cache / "rankings", ignore_errors=True)
    seconds = time_call(list, VoxelPool(size=5000).fit(training_sets))
    values = training_sets[0].subjects.matrix()
    magnitudes = np.abs(values).mean(axis=0)
    eligible_values = values[:, magnitudes > ELIGIBLE_FRACTION * magnitudes.max()]
    return f"{100 * time_call(run_scipy_test, eligible_values, training_sets[0]) / seconds:.0f}× SciPy"


def measure():
    limit_threads(1)
    rows = []
    with harness.create_temporary_directory() as directory:
        datasets = load_datasets(Path(directory), voxel_mm=6)
        for model in sorted(set(list_group_options("model")) - {"sfcn"}):
            baseline, *others = (time_fits(model, dataset) for dataset in datasets)
            rows.append(
                [model, f"{baseline:.2f} s", *(f"{seconds / baseline:.2f}×" for seconds in others), "at most 1.3×"]
            )
        rows.append(
            ["the voxel test", "", *map(measure_voxel_test, load_datasets(Path(directory))[1:]), "at least 100×"]
        )
    return harness.format_table(["", "two classes", "three classes", "a number", "target"], rows)
