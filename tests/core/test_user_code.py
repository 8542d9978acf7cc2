"""Tests that custom models are keyed by their loaded code, and that the API preserves the caller's process state."""

import importlib
import os
import shutil
import subprocess
import sys

import pytest
from kit import ROOT, write_noise_table

from sweeps.api import cross_validate
from sweeps.config.composition import compose_configurations
from sweeps.store.keys import compute_code_key

MODEL = '''
"""Scores by one column."""
from dataclasses import dataclass, field
import numpy as np
from own_helper import SIGN

@dataclass(frozen=True)
class Fitted:
    rows: np.ndarray
    curves: dict = field(default_factory=dict)
    def score(self, subjects):
        return np.outer(SIGN * subjects.matrix()[:, 0], [0, 1])

@dataclass(frozen=True)
class Own:
    folds_per_chunk = 10
    def fit(self, sets):
        return (Fitted(training.subjects.matrix()) for training in sets)
'''


def write_model(directory, sign, code_directory=None, comment=""):
    code_directory = code_directory or directory
    for path in (directory / "model", code_directory):
        path.mkdir(parents=True, exist_ok=True)
    (directory / "model/own.yaml").write_text("_target_: own_model.Own")
    (code_directory / "own_model.py").write_text(MODEL.replace("one column", comment) + f"# {comment}")
    (code_directory / "own_helper.py").write_text(f"SIGN = {sign:+}")
    return str(directory)


def compute_key(config_dir):
    return compute_code_key(compose_configurations({"model": ["own"]}, config_dir)[0].build_pipeline())


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_model_edited_in_one_process_is_trained_again(reloaded, work, monkeypatch):
    write_noise_table(work.directory / "t.csv", signal=2)
    overrides = {"data": {"table": "t.csv", "label": "diagnosis", "positive": "schizophrenia"}, "model": "own"}
    overrides |= {"cv": {"repeats": 1}, "executor": {"workers": 1}}
    first = cross_validate(write_model(work.directory / "mine", 1), **overrides).metrics["auc"]
    config_dir = write_model(work.directory / "mine", -1)
    if reloaded:
        with monkeypatch.context() as patch:
            patch.syspath_prepend(config_dir)
            importlib.reload(sys.modules["own_model"])
    assert first > 0.8
    assert cross_validate(config_dir, **overrides).metrics["auc"] == pytest.approx(1 - first)
    assert cross_validate(write_model(work.directory / "other", 1), **overrides).metrics["auc"] == first


def test_code_key_ignores_comments_and_docstrings(cold):
    assert compute_key(write_model(cold.directory / "a", 1)) == compute_key(
        write_model(cold.directory / "a", 1, comment="x")
    )


def test_an_installed_model_is_keyed_by_its_content(cold, monkeypatch):
    config_dir = write_model(cold.directory / "a", 1, site_packages := cold.directory / "site-packages")
    monkeypatch.syspath_prepend(site_packages)
    before = compute_key(config_dir)
    (site_packages / "own_model.py").write_text(MODEL.replace("[:, 0]", "[:, 1]"))
    assert compute_key(config_dir) != before


def test_a_comment_in_every_source_file_retrains_nothing(work):
    overrides = work.build_train_arguments("model=linear", "pool=20", "features=gmd+table", "confounds=age")
    work.run(*overrides)
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, work.directory / "copy" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (work.directory / "copy").rglob("*.py"):
        path.write_text(path.read_text() + "\n# a comment\n")
    assert "not trained again" in work.finish(work.start(*overrides, PYTHONPATH=str(work.directory / "copy/src")))


def test_export_warns_when_model_does_not_declare_training_data_use(work):
    config_dir = write_model(work.directory / "mine", 1)
    work.train("--config-dir", config_dir, "model=own", *write_noise_table(work.directory / "t.csv"))
    assert "embeds training subjects" in work.run("export", "trust=own_model.Fitted")


CALLER = """
import logging, os, sys, warnings
import lightning, matplotlib, mlflow, nibabel, optuna, torch
from sweeps.api import cross_validate

def capture_state():
    names = ["", "sweeps", "mlflow", "optuna", "lightning.pytorch", "matplotlib", "alembic", "urllib3"]
    names.append("nibabel.global")
    variables = {name: value for name, value in os.environ.items() if name.startswith(("MLFLOW", "OMP", "CUDA"))}
    levels = [(logging.getLogger(name).level, logging.getLogger(name).disabled) for name in names]
    return variables, levels, list(sys.path), torch.get_num_threads()

before = capture_state()
data = {"table": sys.argv[1], "label": "diagnosis", "positive": "schizophrenia"}
cross_validate(data=data, model={"name": "mlp", "epochs": 2}, cv={"folds": 2, "repeats": 1}, executor={"workers": 1})
assert capture_state() == before, (capture_state(), before)
os._exit(0)  # finalising these libraries takes seconds
"""


def test_python_api_preserves_process_state(work):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW")}
    environment["MLFLOW_DISABLE_TELEMETRY"] = "true"
    result = subprocess.run([sys.executable, "-c", CALLER, work.table], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
