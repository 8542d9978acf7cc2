"""Estimates of `--dry-run`

Each job runs as a whole command in an empty directory, after its `--dry-run`, which has put any maps in the cache.
The target is a ratio between 0.5 and 2.
"""

import re
from pathlib import Path

import harness

RAMP = [f"data.table={harness.DATA / 'ramp/participants.csv'},{harness.DATA / 'ramp/rois.csv'}", *harness.LABELS]
JOBS = [
    ("MCIC", "model=linear search=tpe search.trials=120"),
    ("RAMP", "model=svm cv.repeats=20"),
    ("MCIC", "model=forest cv.repeats=6"),
    ("MCIC", "model=subspace cv.repeats=8"),
    ("RAMP", "model=auto cv.repeats=14"),
    ("MCIC", "model=sae pool=2000 model.layers=200-20 cv.repeats=4"),
    ("RAMP", "model=mlp model.layers=256-64"),
    ("MCIC", "model=cnn3d data.voxel_mm=6 model.epochs=50 cv.repeats=1"),
]


def measure_job(cohort, overrides):
    arguments = ["train", *{"MCIC": harness.MCIC, "RAMP": RAMP}[cohort], *overrides.split()]
    with harness.create_temporary_directory() as directory:
        output = harness.time_sweeps([*arguments, "--dry-run"], Path(directory)).output
        job = harness.time_sweeps(arguments, Path(directory))
    seconds, megabytes = map(int, re.findall(r"about (\d+) s, (\d+) MB", output)[-1])
    time_range = "".join(f" ({low}–{high})" for low, high in re.findall(r"range is (\d+) s to (\d+) s", output))
    times = [f"{seconds} s{time_range}", f"{job.seconds:.0f} s", f"{seconds / job.seconds:.2f}"]
    return [f"{cohort}, `{overrides}`", *times, f"{megabytes / 1000:.1f} GB", job.memory]


def measure():
    header = ["job", "estimated", "measured", "ratio", "estimated memory", "measured"]
    return harness.format_table(header, [measure_job(*job) for job in JOBS])
