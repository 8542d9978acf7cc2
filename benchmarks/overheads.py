"""Workers, searches and tracking

Whole commands on MCIC with one-thread workers, the images and voxel order in the cache, and MLflow and Optuna on. The
sweep is `model=sae` (pool 1000). The search is TPE over its default space, with 2 repeats and halving. "Busy" is the
time that the stored folds record, a worker's import of torch included, divided by the workers. The rest is starting
up, dispatch, idle workers, the search itself and the last of the tracking. Tracking also takes some of the two cores
while folds run, which shows in the ratio to one worker.
"""

import shutil
from pathlib import Path

import harness

from sweeps.results.predictions import load_fold_results
from sweeps.store import Store

JOBS = [
    ("40 folds", ["cv.repeats=4"], [1, 2]),
    ("a search of 12 trials", ["search=tpe", "search.trials=12", "cv.repeats=2"], [2]),
]


def sum_fold_seconds(directory):
    store = Store(Path(directory, "mlruns"))
    folds = {fold for run in store.runs.list_runs() for fold in run.folds}
    return sum(result.seconds for result in load_fold_results(list(folds), store).values())


def measure():
    rows = []
    with harness.create_temporary_directory() as directory:
        harness.time_sweeps(["train", "model=linear", "pool=10", *harness.MCIC], directory)  # fills the caches
        for label, overrides, worker_counts in JOBS:
            seconds = {}
            for workers in worker_counts:
                shutil.rmtree(Path(directory, "mlruns/store"))
                shutil.rmtree(Path(directory, "mlruns/cache/stages"), ignore_errors=True)  # pretrained layers
                run_overrides = [f"name={label}, {workers}", f"executor.workers={workers}", "executor.threads=1"]
                seconds[workers] = elapsed = harness.time_sweeps(
                    ["train", "model=sae", *overrides, *harness.MCIC, *run_overrides], directory
                ).seconds
                ratio = f"{seconds[1] / elapsed:.2f}×" if workers > 1 and 1 in seconds else ""
                rows.append(
                    [
                        label,
                        workers,
                        f"{elapsed:.0f} s",
                        f"{sum_fold_seconds(directory) / workers / elapsed:.0%}",
                        ratio,
                    ]
                )
    return harness.format_table(["", "workers", "time", "busy", "against one worker"], rows)
