"""Against the first release

Whole commands beside those of commit 7b48ba5 in the same environment, each in a directory of its own whose images are
already in the cache. The main job has 2 of its 10 repeats. Table 2 has its 12 configurations of one map, on the
simulated cohort, in two splits with 10% held out, on one core. With more cores than chunks of one configuration,
stacks that begin alike train at the same time, and share nothing.
"""

from pathlib import Path

import harness

ONE_CORE = ["executor.workers=1", "executor.threads=1"]
JOBS = [
    ("the main job", harness.MCIC, ["model=sae", "pool=1000,5000", "cv.repeats=2"], "1.3×"),
    (
        "`experiment=paper_table2`",
        [],
        ["experiment=paper_table2", "features=gmd", "cv=holdout", "cv.test_size=0.1", "cv.repeats=2", *ONE_CORE],
        "2×",
    ),
]


def time_job(data, overrides, environment):
    with harness.create_temporary_directory() as directory:
        harness.time_sweeps(
            ["train", *data, "model=linear", "pool=10", "cv=holdout", "name=warm"], directory, **environment
        )
        return harness.time_sweeps(["train", "-m", *data, *overrides], directory, **environment).seconds


def measure():
    with harness.create_temporary_directory() as directory:
        environments = [{}, harness.extract_release(Path(directory))]
        rows = [
            [*harness.format_ratio_row(label, *(time_job(data, overrides, entry) for entry in environments)), target]
            for label, data, overrides, target in JOBS
        ]
    return harness.format_table(["", "now", harness.RELEASE, "ratio", "target"], rows)
