from collections import Counter

import numpy as np
import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import list_quick_overrides, write_noise_table

from sweeps.config.space import Range, Search, Space, Stack
from sweeps.evaluation.studies import StudyCallbacks, count_repeats, list_rungs, run_studies, select_best_trial
from sweeps.evaluation.trial_analysis import compute_importances, find_pareto_front
from sweeps.execution import TaskCancelledError
from sweeps.experiment.recording import Recorder
from sweeps.models.linear import Ridge
from sweeps.stats.metrics import METRICS

SEARCH = ["model=linear", "search=tpe", "features=table"]


def load_study(work):
    storage = f"sqlite:///{work.store.root}/optuna.db"
    [name] = optuna.get_all_study_names(storage)
    return optuna.load_study(study_name=name, storage=storage)


def load_trials(work):
    return load_study(work).trials


def test_study_is_reproducible_from_seed_and_extends_with_more_trials():
    def run_study(trial_count):
        def start_trial(trial, repeats):
            return lambda: {} if trial.values["x"] > 0.9 else {"auc": -abs(trial.values["x"] - 0.3)}

        [study] = run_studies(
            Search(trials=trial_count, objectives=["auc"]),
            Space({"model": {"x": Range(low=0.0, high=1.0)}}),
            [7],
            2,
            StudyCallbacks(start_trial),
        )
        return study

    short, long = run_study(18), run_study(40)
    assert [trial.values for trial in short] == [trial.values for trial in long[:18]]
    assert {trial.state for trial in long} == {"complete", "pruned", "failed"}
    assert select_best_trial(long, METRICS["auc"]).values["x"] == pytest.approx(0.3, abs=0.03)


def run_halving(trial_count, repeats, cancel_at=None, **keys):
    """Return the trials of a study whose score is x, and whose evaluations of `cancel_at` repeats are cancelled."""
    started = []

    def start_trial(trial, budget):
        def wait_for_metrics():
            if budget == cancel_at:
                raise TaskCancelledError
            return {"auc": trial.values["x"], "parameter_count": 1}

        started.append(budget)
        return wait_for_metrics

    search = Search(**{"sampler": "random", "trials": trial_count, "objectives": ["auc"], **keys})
    callbacks = StudyCallbacks(start_trial, is_cancelled=lambda: cancel_at in started)
    return run_studies(search, Space({"model": {"x": Range(low=0.0, high=1.0)}}), [0], repeats, callbacks)[0]


@settings(max_examples=15)
@given(st.integers(1, 30), st.integers(1, 12))
def test_halving_gives_better_trials_no_fewer_repeats_and_the_winner_all(trial_count, repeats):
    trials = sorted(run_halving(trial_count, repeats), key=lambda trial: trial.score)
    assert [trial.repeats for trial in trials] == sorted(trial.repeats for trial in trials)
    assert [trial.state == "complete" for trial in trials] == [trial.repeats == repeats for trial in trials]
    assert select_best_trial(trials, METRICS["auc"]) is trials[-1]
    rungs = list_rungs(Search(), trial_count, repeats)
    assert sum(trial.repeats for trial in trials) == count_repeats(rungs)


def test_halving_budget_and_its_exceptions():
    assert Counter(trial.repeats for trial in run_halving(40, 10)) == {1: 27, 3: 9, 10: 4}
    assert {trial.repeats for trial in run_halving(9, 10, prune=False)} == {10}
    assert {trial.repeats for trial in run_halving(9, 10, objectives=["auc", "parameter_count"])} == {10}
    interrupted = run_halving(40, 10, cancel_at=10)
    best = select_best_trial(interrupted, METRICS["auc"])
    assert (best.score, best.repeats, best.was_interrupted) == (max(trial.score for trial in interrupted), 3, True)


@pytest.mark.parametrize("shape", ["narrowing", "widening"])
def test_sampled_layer_widths_respect_shape_and_bounds(shape):
    stack = Stack(shape=shape, min_depth=1, max_depth=5, min_width=10, max_width=500)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(100):
        widths = [int(width) for width in stack.draw(study.ask(), "layers").split("-")]
        assert widths == sorted(widths, reverse=shape == "narrowing")
        assert 10 <= min(widths) <= max(widths) <= 500


def test_search_prunes_extends_and_links_optuna_trials_to_mlflow_runs(work):
    work.train(*SEARCH, "search.trials=6")
    first = [trial.params for trial in load_trials(work)]
    assert "Corrected for the search" in work.train(*SEARCH, "search.trials=16")
    trials, (parents, children) = load_trials(work), work.list_mlflow_runs()
    assert [trial.params for trial in trials][:6] == first
    assert len(trials) == 16
    by_id = {run.info.run_id: run for run in parents}
    for trial in trials:
        run = by_id[trial.user_attrs["mlflow_run_id"]]
        folds = [child for child in children if child.data.tags["mlflow.parentRunId"] == run.info.run_id]
        assert len(folds) == (3 if trial.state.name == "PRUNED" else 6)
        assert (run.info.status == "KILLED") == ("pruned" in run.info.run_name) == (len(folds) == 3)
        assert "optuna_study" in run.data.tags
    assert Counter(trial.state.name for trial in trials) == {"PRUNED": 11, "COMPLETE": 5}
    assert all(trial.value == trial.intermediate_values[trial.last_step] for trial in trials)
    best = load_study(work).best_value
    assert work.metrics()["best_seen"]["auc"] == pytest.approx(best)


@pytest.mark.parametrize(("error", "retried"), [(FloatingPointError, False), (MemoryError, True)])
def test_diverged_trial_is_not_retried_but_transient_failure_is(error, retried, work, monkeypatch):
    fit = Ridge.fit

    def fail_above_three(model, training_sets):
        if (model.penalty or 0) > 3:
            raise error
        return fit(model, training_sets)

    monkeypatch.setattr(Ridge, "fit", fail_above_three)
    work.train(*SEARCH, "search.trials=6")
    trials = load_trials(work)
    assert {trial.state.name == "FAIL" for trial in trials} == {True, False}
    assert all((trial.state.name == "FAIL") == (trial.params["model.penalty"] > 3) for trial in trials)
    monkeypatch.setattr(Ridge, "fit", fit)
    work.train(*SEARCH, "search.trials=6")
    assert ("FAIL" in {trial.state.name for trial in load_trials(work)}) != retried


def test_search_samples_features_pool_and_architecture(work):
    work.train(
        *list_quick_overrides("sae")[:1],
        *list_quick_overrides("sae")[2:],
        "search=random",
        "search.trials=3",
        "model.space.layers.max_width=20",
        "cv.repeats=1",
    )
    assert {"depth", "first_width", "last_width", "pool", "features"} <= set(load_trials(work)[0].params)


@pytest.mark.usefixtures("untracked")
def test_corrected_and_nested_estimates_are_at_chance_on_noise_unlike_best_trial(work):
    (work.directory / "mine/model").mkdir(parents=True)
    (work.directory / "mine/model/guess.yaml").write_text(
        "_target_: sklearn.tree.ExtraTreeClassifier\nspace: {random_state: {low: 0, high: 99999}}\nmax_depth: 3"
    )
    overrides = [
        "--config-dir",
        "mine",
        "model=guess",
        "search=random",
        "search.trials=12",
        "cv.repeats=1",
        "cv.folds=2",
    ]
    flat, nested = [], []
    for seed in range(4):
        data = write_noise_table(work.directory / f"t{seed}.csv", subjects=100, seed=seed)
        for aucs, extra_overrides in [(flat, []), (nested, ["search.nested=true", "search.inner_folds=2"])]:
            work.train(*overrides, *data, *extra_overrides)
            aucs.append([work.metrics()["auc"], work.metrics()["best_seen"]["auc"]])
    for corrected_auc, uncorrected_auc in (np.mean(flat, axis=0), np.mean(nested, axis=0)):
        assert corrected_auc == pytest.approx(0.5, abs=0.05)
        assert uncorrected_auc > 0.56


def test_nested_search_is_one_run_and_records_choice_per_fold(work):
    overrides = [*SEARCH, "search.nested=true", "search.inner_folds=2", "cv.repeats=1"]
    for trials in (2, 5):
        assert "Nested estimate" in work.train(*overrides, f"search.trials={trials}")
        work.assert_recorded_once(1, 3)
    assert [choice["fold"] for choice in work.metrics()["choices"]] == [0, 1, 2]
    assert len(load_trials(work)) == 15


@pytest.mark.parametrize(
    "sampler", ["gp", "cmaes", {"_target_": "optuna.samplers.QMCSampler", "scramble": True}], ids=str
)
def test_every_sampler_is_seeded_by_the_command(sampler):
    def draw_trials(seed):
        callbacks = StudyCallbacks(lambda trial, _: lambda: {"auc": trial.values["x"] - trial.values["y"]})
        space = Space({"model": dict.fromkeys("xy", Range(low=0.0, high=1.0))})
        [trials] = run_studies(
            Search(sampler=sampler, trials=8, max_concurrent_trials=2, objectives=["auc"]), space, [seed], 1, callbacks
        )
        return [trial.values for trial in trials]

    assert draw_trials(1) == draw_trials(1) != draw_trials(2)


def test_initial_and_enqueued_trials_run_once_with_exact_values(work):
    overrides = [*SEARCH, "search.trials=3", "search.initial_trials=[{penalty:0.12345}]", "cv.repeats=1"]
    work.train(*overrides)
    load_study(work).enqueue_trial({"model.penalty": 7.6543}, {"memo": "mine"})
    load_study(work).enqueue_trial({"model.penalti": 1})
    for _ in range(2):
        assert "left waiting" in work.train(*overrides)
        trials = load_trials(work)
        assert [trial.state.name for trial in trials] == ["COMPLETE"] * 4 + ["WAITING"]
        assert [trials[index].params["model.penalty"] for index in (0, 3)] == [0.12345, 7.6543]
    assert trials[0].datetime_start < trials[0].datetime_complete < trials[3].datetime_start
    assert trials[3].user_attrs["memo"] == "mine"
    work.run("train", "rerun=out", "name=again", "executor.workers=1")
    [original], [repeated] = ([r for r in work.store.runs.list_runs() if r.kind == "search"][i::2] for i in (0, 1))
    assert [t["params"] for t in repeated.search["trials"]] == [t["params"] for t in original.search["trials"]]


def test_sampler_that_cannot_draw_from_the_space_is_refused_before_training(work):
    sampler = "search.sampler._target_=optuna.samplers.BruteForceSampler"
    assert "cannot draw from this space" in work.run_expecting_error("train", *work.data, *SEARCH, sampler)
    assert not work.store.runs.list_runs()


def test_trial_enqueued_in_a_grid_study_is_trained(work):
    overrides = ["-m", "model=linear", "features=table", "model.penalty=1,2", "cv.repeats=1"]
    work.train(*overrides)
    load_study(work).enqueue_trial({"model.penalty": 30})
    assert "3 configurations" in work.train(*overrides, "--dry-run")
    work.train(*overrides)
    assert [(t.params["model.penalty"], t.state.name) for t in load_trials(work)] == [
        (p, "COMPLETE") for p in (1, 2, 30)
    ]


@pytest.mark.usefixtures("untracked")
def test_stopped_trial_stays_stopped_and_stopped_search_resumes_to_the_same_trials(work, monkeypatch):
    begin = Recorder.begin

    def begin_and_stop(recorder, plans, kind):
        started = begin(recorder, plans, kind)
        if len(runs := work.store.runs.list_runs()) in (3, 9):
            work.store.runs.request_stop(runs[2] if len(runs) == 3 else runs[0])
        return started

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "begin", begin_and_stop)
        assert "unfinished" in work.train(*SEARCH, "search.trials=12")
    first = work.store.runs.list_runs()[0]
    assert (first.status, len(first.search["trials"])) == ("stopped", 8)
    work.train(*SEARCH, "search.trials=12")
    search = work.store.runs.list_runs()[0]
    assert search.status == "finished"
    assert [trial["run"] for trial in search.search["trials"][:8]] == [trial["run"] for trial in first.search["trials"]]
    assert [n for n, trial in enumerate(search.search["trials"]) if trial["state"] == "stopped"] == [1]


def test_search_across_models_shares_one_budget_and_finds_the_pareto_front(work):
    overrides = ["model=linear,forest", "model.n_estimators=5", "features=table", "cv.repeats=1", "search=tpe"]
    overrides += ["search.across_models=true", "search.trials=8", "search.objectives=auc,parameter_count"]
    output = work.train(*overrides)
    study, metrics = load_study(work), work.metrics()
    assert study.metric_names == ["auc", "parameter_count"]
    assert len(study.trials) == metrics["candidates"] == 8
    assert {(t.params["model"], "model.penalty" in t.params) for t in study.trials} == {
        ("linear", True),
        ("forest", False),
    }
    assert {(p["auc"], p["parameter_count"]) for p in metrics["pareto_front"]} == {
        tuple(t.values) for t in study.best_trials
    }
    assert all(text in output for text in ("Smallest within noise", "importance, all models: model"))
    work.run("train", "rerun=out/winner", "hydra.run.dir=again", "executor.workers=1")
    assert work.read_predictions("again") == work.read_predictions()
    work.run("train", "rerun=out", "search.trials=9", "executor.workers=1")
    assert sum(run.kind == "search" for run in work.store.runs.list_runs()) == 1
    work.run("report", "out=report")
    assert {"importances_1.csv", "pareto_front_1.csv"} <= {p.name for p in (work.directory / "report/tables").iterdir()}


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=12))
def test_pareto_front_holds_each_undominated_point_once(points):
    front = find_pareto_front([{"auc": auc, "size": size} for auc, size in points], ["auc", "size"])
    expected = {p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)}
    assert [points[index] for index in front] == sorted(expected, reverse=True)


def test_importance_goes_to_the_hyperparameter_that_decides_the_score():
    values = np.random.default_rng(0).random((30, 2)).tolist()
    importances = compute_importances([{"a": a, "b": b} for a, b in values], [b for _, b in values], "linear")
    assert importances["linear"]["b"] > 0.9
