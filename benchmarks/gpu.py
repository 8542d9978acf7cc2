"""On a GPU

Whole commands, MLflow included. The main job is on MCIC at 3 mm, with a cold cache. The tables are
`experiment=paper_table2,paper_table3` on the simulated cohort, with its images in the cache. A CNN epoch is as in the
section on CNNs, on the simulated cohort; the plain network has bfloat16 autocast and cuDNN's autotuning, with the maps
already on the GPU. "In the loop" is the mean of 50 epochs of the training loop. "Through `sweeps train`" is the
recorded time of a fold of 1,000 epochs divided by 1,000, so it includes reading maps, scoring and relevance. The small
network is that of the section on your own network.
"""

import os
import sys
from pathlib import Path

import cnn
import harness
import networks
import torch

from sweeps.cohort.load import audit_cohort
from sweeps.cohort.settings import DataSettings
from sweeps.models.cnn.hyperparameters import PAPER_STACKS
from sweeps.results.predictions import load_fold_results
from sweeps.sets.splits import KFold
from sweeps.store import Store

MAIN_JOB = ["train", "-m", "model=sae", "pool=1000,5000", *harness.MCIC, "data.voxel_mm=3"]
EPOCHS = 1000


def measure_main_job(directory):
    rows, timings = [], []
    for index, overrides in enumerate([[], ["executor.workers=8"], ["executor.workers=1"]]):
        (job_directory := directory / f"main{index}").mkdir()
        timings.append(harness.time_sweeps([*MAIN_JOB, *overrides, "hydra.sweep.dir=out"], job_directory).seconds)
        aucs = " and ".join(f"{harness.read_metrics(job_directory / 'out' / job)['auc']:.3f}" for job in "01")
        target = "within 20% of the default" if overrides else "25 s"
        rows.append([" ".join(["The main job, 200 folds", *overrides]), f"{timings[-1]:.1f} s; AUC {aucs}", target])
    return rows


def measure_tables(directory):
    harness.time_sweeps(["check"], directory)
    job = harness.time_sweeps(["train", "-m", "experiment=paper_table2,paper_table3"], directory)
    return [["Tables 2 and 3, 8,400 fits", f"{job.seconds:.0f} s", "300 s"]]


def measure_cnns(directory):
    dataset = audit_cohort(DataSettings(), ["gmd"], directory / "mlruns/cache").cohort.create_dataset(["gmd"], 0)
    training, rows = KFold().split(dataset)[-1].select_training_set(dataset), []
    for number, filters in PAPER_STACKS.items():
        seconds, module = cnn.time_sweeps_epoch(training, filters, epochs=50)
        baseline_seconds = cnn.time_baseline_epoch(training, filters, module.train_indices, module.validation_indices)
        timings = {"in the loop": seconds}
        if number in (2, 6):
            timings["through `sweeps train`"] = time_cnn_fold(number, directory) / EPOCHS
        for method, epoch_seconds in timings.items():
            figure = f"{1000 * epoch_seconds:.1f} ms against {1000 * baseline_seconds:.0f} ms: "
            target = "6×" if number in (2, 6) else "4×"
            rows.append([f"A CNN-{number} epoch, {method}", f"{figure}{baseline_seconds / epoch_seconds:.1f}×", target])
    return rows


def time_cnn_fold(number, directory):
    overrides = ["model=cnn3d", f"model.filters=cnn{number}", f"model.epochs={EPOCHS}", "model.paper_stop=false"]
    harness.time_sweeps(["train", *overrides, "cv=holdout", "cv.test_size=0.1", f"name=cnn{number}"], directory)
    store = Store(directory / "mlruns")
    [result] = load_fold_results(store.runs.list_runs(f"cnn{number}")[0].folds, store).values()
    return result.seconds


def measure_module(directory):
    label, seconds, bare_seconds, ratio, target = networks.measure_small_network(directory, "cuda", "30×")
    return [[label.capitalize(), f"{seconds} against {bare_seconds}: {ratio}", target]]


def measure():
    """Run the parts that SWEEPS_BENCH_GPU names, such as `main,cnn` (default: all), and return their table."""
    parts = {"main": measure_main_job, "tables": measure_tables, "cnn": measure_cnns, "module": measure_module}
    rows = []
    with harness.create_temporary_directory() as directory:
        for name in os.environ.get("SWEEPS_BENCH_GPU", ",".join(parts)).split(","):
            rows += parts[name](Path(directory))
            print(rows, file=sys.stderr)
    return harness.format_table([torch.cuda.get_device_name(), "measured", "target"], rows)
