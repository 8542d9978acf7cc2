"""Shared benchmark helpers: real cohort paths, command timing and Markdown tables."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

DATA = Path(os.environ.get("SWEEPS_DATA", Path(__file__).parents[2] / "shared" / "data")).absolute()
ROOT, RELEASE = Path(__file__).parents[1], "7b48ba5"
LABELS = ["data.label=diagnosis", "data.positive=schizophrenia"]
MCIC = [f"data.table={DATA / 'mcic' / 'participants.csv'}", *LABELS]
SWEEPS = [sys.executable, "-c", "from sweeps import cli; getattr(cli, 'run_program', cli.main)()"]  # as in each release


@dataclass
class Timing:
    seconds: float
    gigabytes: float
    output: str

    @property
    def memory(self):
        """The formatted peak memory. Empty for commands of 2 s or less, because it is sampled once a second."""
        return f"{self.gigabytes:.1f} GB" if self.seconds > 2 else ""


def create_temporary_directory():
    return tempfile.TemporaryDirectory(prefix="sweeps-bench-")


def time_command(command, cwd, status=0, **environment):
    """Run `command` and return its Timing. Memory is the peak total proportional set size of the process tree."""
    with tempfile.TemporaryFile("w+") as output:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, cwd=cwd, stdout=output, stderr=output, env={**os.environ, **environment})
        while process.poll() is None:
            with suppress(psutil.Error):
                driver = psutil.Process(process.pid)
                peak = max(peak, sum(member.memory_full_info().pss for member in [driver, *driver.children(True)]))
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        seconds = time.perf_counter() - started
        output.seek(0)
        text = output.read()
    if process.returncode != status:
        raise RuntimeError(f"{command} failed:\n{text}")
    return Timing(seconds, peak / 1e9, text)


def time_sweeps(arguments, cwd, **environment):
    return time_command([*SWEEPS, *arguments], cwd, **environment)


def extract_release(directory):
    """Write the source of the first release to `directory`, and return the variables that run it."""
    archive = subprocess.run(["git", "archive", RELEASE, "src", "conf"], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory)
    Path(directory, "conf").rename(Path(directory, "src/sweeps/conf"))
    return {"PYTHONPATH": str(Path(directory, "src"))}


def load_mcic_dataset(cache):
    return load_mcic_cohort(cache).create_dataset(["gmd"], 0)


def load_mcic_cohort(cache, **settings):
    from sweeps.cohort.load import audit_cohort
    from sweeps.cohort.settings import DataSettings

    data = DataSettings(
        table=DATA / "mcic" / "participants.csv", label="diagnosis", positive="schizophrenia", **settings
    )
    return audit_cohort(data, ["gmd"], Path(cache)).cohort


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def format_ratio_row(label, sweeps_seconds, baseline_seconds):
    ratio = baseline_seconds / sweeps_seconds
    return [
        label,
        f"{sweeps_seconds:,.1f} s",
        f"{baseline_seconds:,.0f} s",
        f"{ratio:,.0f}×" if ratio >= 20 else f"{ratio:.1f}×",
    ]


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def write_records(path, rows, columns):
    """Write a simulated table with a weak effect to `path`, and return the overrides that load it."""
    rng = np.random.default_rng(0)
    is_patient = rng.random(rows) < 0.6
    values = rng.normal(size=(rows, columns)) + 0.5 * np.outer(is_patient, np.arange(columns) < 8)
    frame = pd.DataFrame(values.round(3)).add_prefix("x")
    frame.assign(diagnosis=np.where(is_patient, "schizophrenia", "other")).to_csv(path, index=False)
    return [f"data.table={path}", *LABELS]
