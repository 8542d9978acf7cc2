"""Helpers for multiprocess tests: a model that logs the PID of each fit, and subprocesses that are killed on exit."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import numpy as np
from kit import write_noise_table

SLOW_MODEL = """
import os, time
from pathlib import Path
from sweeps.models.linear import Ridge
from sweeps.core.settings import settings

@settings
class Slow:
    seconds: float = 0.1
    folds_per_chunk = 2
    def fit(self, sets):
        for fitted in Ridge().fit(sets):
            with Path(__file__).with_name("fits.log").open("a") as log:
                print(os.getpid(), file=log)
            time.sleep(self.seconds)
            yield fitted
"""


def write_slow_model(tmp_path):
    """Write a model that logs the PID of each fit, and return the arguments that train it on 30 folds."""
    (tmp_path / "mine/model").mkdir(parents=True)
    (tmp_path / "mine/slow.py").write_text(SLOW_MODEL)
    (tmp_path / "mine/model/slow.yaml").write_text("_target_: slow.Slow\ndefault_features: table\n")
    return ["--config-dir", "mine", "model=slow", *write_noise_table(tmp_path / "t.csv", signal=1), "cv.repeats=10"]


def list_fitting_pids(work):
    log = work.directory / "mine/fits.log"
    return [int(pid) for pid in log.read_text().split()] if log.exists() else []


def assert_equal_to_uninterrupted(work, uri=None):
    work.assert_recorded_once(1, 30, uri)
    scores = [float(row["score"]) for row in work.read_predictions()]
    work.train("model=linear", "data.table=t.csv", *work.data[1:], "cv.repeats=10", "name=reference", out="reference")
    np.testing.assert_allclose(scores, [float(row["score"]) for row in work.read_predictions("reference")], rtol=1e-9)


@contextmanager
def run_process(*command, **options):
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True, **options
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
