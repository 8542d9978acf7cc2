"""Shared test helpers: a CLI runner, CSV I/O and dataset factories."""

import csv
import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from sweeps.cli import main
from sweeps.core.files import compute_digest
from sweeps.core.targets import create_target
from sweeps.sets import Grid, ImageSource, Subjects, TableSource, TrainingSet
from sweeps.store import Store
from sweeps.tracking.uris import format_sqlite_uri

ROOT = Path(__file__).parents[1]
SWEEPS = [sys.executable, "-c", "from sweeps.cli import run_program; run_program()"]
LABELS = ["data.label=diagnosis", "data.positive=schizophrenia"]
TARGETS = {target.kind: target for target in (create_target(tuple(names), "y") for names in ("01", "abc", ""))}
QUICK = {
    "sae": {"layers": "12-4", "pretrain_epochs": 20, "softmax_epochs": 40, "finetune_epochs": 40},
    "cnn3d": {"filters": "6-8", "epochs": 12, "learning_rate": 0.003},
    "mlp": {"epochs": 40},
    "sfcn": {"module.channels": "4-8-8-8", "module.dropout": 0.1, "epochs": 14, "optimizer.lr": 0.01},
    "torch_module": {"epochs": 40, "optimizer.lr": 0.01},
    "gradient_boosting": {"n_estimators": 30, "learning_rate": 0.2, "min_samples_leaf": 2},
    "forest": {"n_estimators": 30},
    "subspace": {"n_estimators": 5},
    "auto": {"trees": 20},
}


def list_quick_overrides(model):
    return [f"model={model}", *(f"model.{key}={value}" for key, value in QUICK.get(model, {}).items())]


class CliRunner:
    def __init__(self, directory, capsys, table):
        self.directory, self.capsys, self.table = directory, capsys, table
        self.data = [f"data.table={table}", *LABELS]
        self.store = Store(directory / "mlruns")

    def run(self, *arguments):
        """Run the CLI with `arguments` in this process and return its stdout."""
        self.capsys.readouterr()
        main([str(argument) for argument in arguments])
        return self.capsys.readouterr().out

    def run_expecting_error(self, *arguments):
        with pytest.raises(SystemExit) as exit_info:
            self.run(*arguments)
        assert isinstance(exit_info.value.code, str)
        return exit_info.value.code

    def build_train_arguments(self, *arguments, out="out"):
        """Return `train` arguments that default to the simulated cohort, 3×2 cross-validation and one worker."""
        command_line = " ".join(map(str, arguments))
        data = [] if "data.table=" in command_line or "data=" in command_line else self.data
        scheme = (
            []
            if " cv=" in f" {command_line}" or "experiment=paper_rec" in command_line
            else ["cv.folds=3", "cv.repeats=2"]
        )
        workers = [] if "executor" in command_line else ["executor.workers=1"]
        return ["train", *data, *scheme, *workers, f"hydra.run.dir={out}", *map(str, arguments)]

    def train(self, *arguments, out="out"):
        return self.run(*self.build_train_arguments(*arguments, out=out))

    def start(self, *arguments, **environment):
        """Start the CLI with `arguments` as a subprocess in a new process group."""
        return subprocess.Popen(
            [*SWEEPS, *map(str, arguments)],
            cwd=self.directory,
            env={**os.environ, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def finish(self, process, status=0):
        output = process.communicate(timeout=300)[0]
        assert process.returncode == status, output
        assert "Traceback" not in output, output
        return output

    def metrics(self, out="out"):
        return json.loads((self.directory / out / "metrics.json").read_text())

    def read_predictions(self, out="out"):
        return read_csv(self.directory / out / "predictions.csv")

    def list_chunk_files(self):
        return list(self.directory.glob("mlruns/store/folds/*/*.npz"))

    def create_mlflow_client(self, uri=None):
        from mlflow import MlflowClient

        return MlflowClient(uri or format_sqlite_uri(self.store.root / "mlflow.db"))

    def list_mlflow_runs(self, uri=None):
        """Return the parent runs and the child runs at `uri`."""
        client = self.create_mlflow_client(uri)
        runs = client.search_runs(
            [experiment.experiment_id for experiment in client.search_experiments()], max_results=5000
        )
        children = [run for run in runs if "mlflow.parentRunId" in run.data.tags]
        return [run for run in runs if "mlflow.parentRunId" not in run.data.tags], children

    def assert_recorded_once(self, configuration_count, fold_count, uri=None):
        parents, children = self.list_mlflow_runs(uri)
        assert len(parents) == configuration_count
        child_keys = Counter((c.data.tags["mlflow.parentRunId"], *sorted(c.data.params.items())) for c in children)
        assert (len(child_keys), len(children)) == (fold_count, fold_count)
        assert {run.info.status for run in [*parents, *children] if run.data.tags.get("status") != "pruned"} == {
            "FINISHED"
        }


def wait_until(condition, process=None, timeout=200):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows, encoding="utf-8", **dialect):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def create_image_source(volumes, directory, mask=None):
    """Return an ImageSource for `volumes` of shape (subjects, x, y, z), stored in `directory`."""
    volumes = np.ascontiguousarray(volumes, np.float32)
    key = compute_digest(volumes, mask)
    (directory / key).mkdir(parents=True, exist_ok=True)
    files = tuple(directory / key / str(row) for row in range(len(volumes)))
    for volume, file in zip(volumes, files, strict=True):
        volume.tofile(file)
    return ImageSource(key, files, Grid(volumes.shape[1:], np.eye(4)), mask, directory)


def create_table_source(values, categorical=()):
    values = np.asarray(values, np.float32).reshape(len(values), -1)
    levels = tuple(tuple(map(str, range(200))) if i in categorical else None for i in range(values.shape[1]))
    return TableSource(values, tuple(f"c{i}" for i in range(values.shape[1])), levels)


def create_dataset(features, labels, group_ids=None, covariates=None, seed=0, kind="binary"):
    rows = np.arange(len(labels))
    subjects = Subjects(features, rows, covariates or {})
    return TrainingSet(
        subjects,
        np.asarray(labels, np.int64 if TARGETS[kind].classes else float),
        rows if group_ids is None else np.asarray(group_ids),
        seed,
        TARGETS[kind],
    )


def write_noise_table(path, subjects=80, columns=30, seed=0, signal=0.0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(subjects, columns))
    values[1::2, :3] += signal
    rows = [
        {"participant_id": f"s{i:03}", "diagnosis": ["control", "schizophrenia"][i % 2]}
        | {f"x{j:02}": round(value, 4) for j, value in enumerate(row)}
        for i, row in enumerate(values)
    ]
    return [f"data.table={write_csv(path, rows)}", *LABELS]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
