"""Golden scores for shipped steps and models, and stores and bundles that release 0.1.0 wrote."""

import json
import shutil
import tarfile

import numpy as np
import pytest
from kit import ROOT, create_dataset, create_image_source, create_table_source, read_csv
from models.test_models import MODELS, build_pipeline

from sweeps.models.devices import get_device
from sweeps.store.keys import compute_code_key
from sweeps.store.revisions import REVISIONS

pytestmark = pytest.mark.usefixtures("untracked")

GOLDEN_PATH = ROOT / "tests/fixtures/golden_scores.json"
FIRST_EPOCHS = {"pretrain1_loss": 4, "train_loss": 1}
GOLDEN_CASES = [(model, "gmd", False, "robust") for model in MODELS] + [
    ("linear", "gmd", True, "robust"),
    ("linear", "table", False, "standard"),
    ("linear", "table", False, "robust"),
]


def compute_golden_scores(case, directory):
    features = case[1]
    rng, labels = np.random.default_rng(0), (np.arange(54) % 3 == 0).astype(int)
    volumes = 1 + rng.random((54, 7, 8, 7)) + 0.15 * labels[:, None, None, None]
    table = np.column_stack([rng.lognormal(size=(54, 3)) + labels[:, None], rng.integers(0, 3, 54)])
    sources = {"gmd": create_image_source(volumes, directory), "table": create_table_source(table, [3])}
    covariates = {
        "site": create_table_source(np.arange(54) % 2, [0]),
        "confounds": create_table_source(rng.normal(size=54)),
    }
    dataset = create_dataset({features: sources[features]}, labels, covariates=covariates)
    [fitted] = build_pipeline(*case).fit([dataset.take(np.arange(48))])
    curves = {name: fitted.curves[name][:size].tolist() for name, size in FIRST_EPOCHS.items() if name in fitted.curves}
    return {"scores": (fitted.score(dataset.subjects.take(np.arange(48, 54))) @ [-1, 1]).tolist(), **curves}


@pytest.mark.parametrize("case", GOLDEN_CASES, ids=str)
def test_scores_change_only_with_revision(case, tmp_path):
    """After raising a revision, add the new key's scores to golden_scores.json. Never edit an existing entry."""
    model, actual = case[0], compute_golden_scores(case, tmp_path)
    key = " ".join(map(str, [*case, compute_code_key(build_pipeline(*case))]))
    golden = json.loads(GOLDEN_PATH.read_text())
    assert key in golden, json.dumps({key: actual})
    scores, expected = np.array(actual.pop("scores")), np.array(golden[key]["scores"])
    for name, curve in actual.items():
        np.testing.assert_allclose(curve, golden[key][name], rtol=1e-3 if get_device().type == "cpu" else 2e-2)
    if model in ("sae", "cnn3d", "sfcn"):  # their training amplifies rounding
        assert np.corrcoef(scores, expected)[0, 1] > 0.9
    else:
        np.testing.assert_allclose(scores, expected, atol=2e-3 * np.abs(expected).max())


def test_revision_bump_changes_only_affected_pipeline_keys(monkeypatch):
    pipelines = [build_pipeline("forest"), build_pipeline("linear")]
    before = list(map(compute_code_key, pipelines))
    monkeypatch.setitem(REVISIONS, "sweeps.steps.pool.VoxelPool", 99)
    assert [compute_code_key(pipeline) == key for pipeline, key in zip(pipelines, before, strict=True)] == [False, True]


@pytest.fixture
def format1(cold, directory_factory):
    def extract_archive(directory):
        with tarfile.open(ROOT / "tests/fixtures/format1.tar.xz") as archive:
            archive.extractall(directory, filter="data")

    shutil.copytree(directory_factory("format1", extract_archive), cold.directory, dirs_exist_ok=True)
    return {line.split()[0].removeprefix("name="): line.split() for line in (cold.directory / "commands.txt").open()}


def test_format_1_bundles_reproduce_stored_scores(cold, format1):
    for name in sorted(set(format1) - {"search"}):
        cold.run("predict", f"bundle=bundles/{name}", "data.table=cohort/participants.csv", f"out={name}.csv")
        for column in ("score", "probability"):
            actual, expected = ([float(row[column]) for row in read_csv(f"{d}{name}.csv")] for d in ("", "scores/"))
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


def test_format_1_folds_of_unchanged_models_are_reused_and_a_search_resumes(cold, format1):
    chunks = set(cold.list_chunk_files())
    for name in ("sae", "cnn"):
        assert "not trained again" in cold.run("train", *format1[name], "hydra.run.dir=again")
        assert cold.read_predictions("again") == cold.read_predictions(f"outputs/{name}")
    assert {path.parent for path in set(cold.list_chunk_files()) - chunks}.isdisjoint(path.parent for path in chunks)
    trials = {run.id for run in cold.store.runs.list_runs("search") if run.status == "finished"}
    assert "Winner" in cold.run("train", *format1["search"], "search.trials=8")
    assert trials
    assert trials <= {run.id for run in cold.store.runs.list_runs("search") if not run.superseded}
    assert "fitted on 36" in cold.run("export", "name=auto", "out=new")
    assert "index.html" in cold.run("report", "name=sae")


def test_export_of_older_revision_uses_current_code_and_warns(cold, format1):
    assert "older revision" in cold.run("export", "name=bayes", "out=old")
    assert "older revision" not in cold.run("export", "name=cnn", "out=same")
    assert all(name in cold.run("runs") for name in format1)
