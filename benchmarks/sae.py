"""The main job

`train.py -m model=sae pool=1000,5000` on MCIC (200 folds), as a process with a cold cache. The plain version is SciPy's
Mann-Whitney test and PyTorch's autograd on all cores, one fold at a time, with the maps already in memory and denormals
flushed. It is timed on 3 folds of each pool and scaled to 100.
"""

import time
from pathlib import Path

import harness
import numpy as np
import plain
import torch

from sweeps.sets.splits import KFold
from sweeps.steps.pool import VoxelPool

SAMPLED_FOLD_COUNT = 3


def time_baseline_fold(training, size):
    """Return the baseline's seconds for selecting `size` voxels and for training the network."""
    values, labels = training.subjects.matrix(), training.labels
    started = time.perf_counter()
    pooled = torch.from_numpy(values[:, plain.select_voxels(values, labels, size)])
    selected = time.perf_counter()
    pooled = (pooled - pooled.amin(0)) / (pooled.amax(0) - pooled.amin(0))

    def initialise_layer(inputs, outputs):
        return torch.rand(inputs, outputs) * 0.02 - 0.01, torch.rand(outputs) * 0.02 - 0.01

    plain.train_autoencoder(pooled, torch.from_numpy(labels), (500, 50), initialise_layer)
    return selected - started, time.perf_counter() - selected


def measure():
    torch.set_flush_denormal(True)
    with harness.create_temporary_directory() as directory:
        job = harness.time_sweeps(["train", "-m", "model=sae", "pool=1000,5000", *harness.MCIC], directory)
        rerun = harness.time_sweeps(["train", "-m", "model=sae", "pool=1000,5000", *harness.MCIC], directory)
        print(job.output)
        dataset = harness.load_mcic_dataset(Path(directory, "cold"))
        training_sets = [fold.select_training_set(dataset) for fold in KFold().split(dataset)]
        started = time.perf_counter()
        list(VoxelPool(size=5000).fit(training_sets))
        ranking_seconds = time.perf_counter() - started
        baseline_seconds = 100 * np.array(
            [
                np.mean([time_baseline_fold(s, size) for s in training_sets[:SAMPLED_FOLD_COUNT]], axis=0)
                for size in (1000, 5000)
            ]
        )
    rows = [
        harness.format_ratio_row(
            "voxel selection, 100 folds, sorting included", ranking_seconds, baseline_seconds[:, 0].mean()
        ),
        harness.format_ratio_row("the whole command", job.seconds, baseline_seconds.sum()),
    ]
    note = (
        f"Peak memory, workers included: {job.gigabytes:.1f} GB. The finished command reruns in {rerun.seconds:.1f} s."
    )
    return f"{harness.format_table(['', 'sweeps', 'plain', 'ratio'], rows)}\n\n{note}"
