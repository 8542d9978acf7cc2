"""Tests that failed or incomplete results are not reported as valid, and that run records stay accurate."""

import json

import numpy as np
import pytest
from kit import LABELS, read_csv, write_csv, write_noise_table
from stats.test_stats import create_predictions

from sweeps.config.overrides import parse_alternatives
from sweeps.models.linear import Ridge
from sweeps.stats.comparisons import compare_configurations
from sweeps.stats.metrics import METRICS

pytestmark = pytest.mark.usefixtures("untracked")


def test_permutations_with_nan_scores_give_no_p_value(work, monkeypatch):
    fit = Ridge.fit

    def fit_with_nan_when_permuted(model, training_sets):
        for training, fitted in zip(training_sets, fit(model, training_sets), strict=True):
            is_permuted = (training.labels != training.subjects.rows % 2).any()
            yield type(fitted)(fitted.weights, np.nan) if is_permuted else fitted

    monkeypatch.setattr(Ridge, "fit", fit_with_nan_when_permuted)
    work.run_expecting_error(
        *work.build_train_arguments("model=linear", *write_noise_table(work.directory / "t.csv"), "permutations=20")
    )
    assert "permutation_test" not in work.metrics()


def test_an_undefined_difference_is_not_significant():
    labels = np.arange(40) % 2
    [difference] = compare_configurations(
        [create_predictions(labels * 1.0, labels), create_predictions(np.full(40, np.nan), labels)],
        [(0, 1)],
        METRICS["auc"],
    )
    assert difference.p == difference.adjusted_p == 1


@pytest.mark.parametrize("text", ["interval(1E-5,1E-1)", "interval(1e-5,1e-1)", "interval(0.00001,0.1)"])
def test_interval_bounds_are_parsed_in_any_notation(text):
    [interval] = parse_alternatives("model.penalty", text, False)
    assert (interval.low, interval.high) == (1e-5, 0.1)


@pytest.mark.parametrize(
    "overrides",
    [
        "search=tpe search.inner_repeats=1e8",
        "search=tpe search.inner_folds=1e8",
        "model=mlp model.epochs=1e9",
        "model=sae model.finetune_epochs=1e9",
        "model=cnn3d model.batch_size=1e12",
        "model=auto model.trees=1e9",
        "model=forest model.n_estimators=1000000000",
        "model=linear model.penalty=1e300",
        "pool=1e30",
        "executor.workers=1e6",
    ],
)
def test_out_of_range_number_error_names_key(overrides, cold):
    assert overrides.split()[-1].partition("=")[0] in cold.run_expecting_error("train", *overrides.split())


def test_covariate_baseline_matches_auc_of_sex_alone(work):
    rng = np.random.default_rng(0)
    males = np.r_[np.arange(52) < 43, np.arange(52) < 25]
    rows = [
        {"diagnosis": ["schizophrenia", "control"][i // 52], "sex": "FM"[male], "site": "ABC"[rng.integers(3)]}
        | {"age": rng.integers(18, 60), "x": rng.normal()}
        for i, male in enumerate(males.tolist())
    ]
    work.train("model=linear", f"data.table={write_csv('t.csv', rows)}", *LABELS, "cv.folds=10", "cv.repeats=3")
    assert work.metrics()["covariates_only"]["auc"] == pytest.approx(0.673, abs=0.02)


def test_a_rerun_keeps_recorded_versions_and_old_metrics_are_refreshed(work):
    overrides = ["model=linear", *write_noise_table(work.directory / "t.csv", signal=1)]
    work.train(*overrides)
    [path] = work.directory.glob("mlruns/store/runs/*/*.json")
    for command in (work.build_train_arguments(*overrides), ["runs", "name=t"]):
        record = json.loads(path.read_text())
        expected = record["metrics"]["intervals"]
        record["versions"]["numpy"], record["metrics"]["intervals"] = "1.0", {name: [0, 1] for name in expected}
        del record["statistics_revision"]
        path.write_text(json.dumps(record))
        work.run(*command)
        [run] = work.store.runs.list_runs()
        assert (run.versions["numpy"], run.metrics["intervals"]) == ("1.0", expected)
    work.train(*overrides, "cv.repeats=3")
    assert work.store.runs.list_runs()[0].versions["numpy"] == f"1.0, {np.__version__}"


def test_corrupt_relevance_gives_no_map_until_recomputed(work):
    work.train("model=linear")
    for path in list(work.directory.glob("mlruns/store/folds/*/*.relevance"))[1:]:
        path.write_bytes(path.read_bytes()[:100])
    work.run("report")
    assert "relevance of 2 of 3 folds is damaged" in (work.directory / "report/index.html").read_text()
    assert not list(work.directory.glob("report/**/*relevance*.nii.gz"))
    work.train("model=linear")
    work.run("report")
    assert list(work.directory.glob("report/**/*relevance*.nii.gz"))


def test_missing_folds_block_correction_report_and_export(work):
    overrides = ["-m", "model=linear", "model.penalty=1,10,100", *write_noise_table(work.directory / "t.csv", signal=1)]
    work.train(*overrides)
    for path in (work.store.folds.directory / work.store.runs.list_runs()[0].folds[0].evaluation_key).glob("*.npz"):
        path.unlink()
    assert "best of" not in work.run("runs", "name=t")
    assert all(
        "damaged or missing" in work.run_expecting_error(*command) for command in (["report"], ["export", "run=out/1"])
    )
    assert "best of 3" in work.train(*overrides)


def test_predict_prints_threshold_and_accepts_escaped_template(work):
    overrides = write_noise_table(work.directory / "t.csv", signal=1)
    (work.directory / "t.csv").write_text((work.directory / "t.csv").read_text().replace("x00", "=cmd()"))
    work.train("model=linear", *overrides)
    work.run("export")
    header = (work.directory / "bundle/template.csv").read_text()
    assert "'=cmd()" in header
    (work.directory / "new.csv").write_text(header + "new," + ",".join(["0.9"] * 30))
    output = work.run("predict", "data.table=new.csv", "prevalence=0.05")
    [row] = read_csv("predictions.csv")
    assert float(row["probability_threshold"]) < float(row["probability"]) < 0.5
    assert (
        f"schizophrenia: {float(row['probability']):.0%} (cut-off {float(row['probability_threshold']):.0%})" in output
    )
