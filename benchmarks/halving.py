"""Successive halving

A simulated search draws 40 configurations of ridge, each with a penalty and a subset of the columns, for 104 subjects
under 10×10 CV, with a weak and a strong effect in turn. The full search gives every trial all repeats. The truth is
the picked configuration's AUC on 2,000 new subjects. The last row is a whole command on RAMP.
"""

import error_rates
import harness
import numpy as np
from joblib import Parallel, delayed

from sweeps.config.space import Range, Search, Space
from sweeps.evaluation.studies import StudyCallbacks, run_studies, select_best_trial
from sweeps.models.linear import Ridge
from sweeps.results.predictions import summarise_with_selection_correction
from sweeps.stats.metrics import METRICS

TRIAL_COUNT, SIMULATION_COUNT = 40, 100


def simulate_search(seed):
    """Return the true AUC of the pick, and whether its corrected interval covers it, with halving and without."""
    (values, labels), rng = error_rates.simulate_data(seed, [0.3, 0.7][seed % 2]), np.random.default_rng(seed)
    results = [
        error_rates.cross_validate(
            Ridge(penalty=10 ** rng.uniform(-2, 2)),
            values[:, rng.random(values.shape[1]) < 0.3],
            labels,
            seed,
            repeats=10,
        )
        for _ in range(TRIAL_COUNT)
    ]
    callbacks = StudyCallbacks(
        lambda trial, repeats: results[trial.number][0].take_repeats(repeats).compute_mean_metrics
    )
    outcomes = []
    for prune in (True, False):
        search = Search(sampler="random", trials=TRIAL_COUNT, objectives=("auc",), prune=prune)
        [trials] = run_studies(search, Space({"linear": {"x": Range(low=0.0, high=1.0)}}), [seed], 10, callbacks)
        best, truth = results[select_best_trial(trials, METRICS["auc"]).number]
        candidates = [results[trial.number][0].take_repeats(trial.repeats) for trial in trials]
        summary = summarise_with_selection_correction(candidates, best, METRICS["auc"])
        outcomes.append([truth["auc"], summary["auc"], error_rates.check_coverage(summary, truth)[0]])
    return outcomes


def measure():
    means = np.mean(Parallel(-1)(map(delayed(simulate_search), range(SIMULATION_COUNT))), axis=0)
    columns = [[f"{truth:.3f}", f"{estimate:.3f}", f"{coverage:.0%}"] for truth, estimate, coverage in means]
    tables = f"data.table={','.join(map(str, sorted((harness.DATA / 'ramp').glob('*.?sv'))))}"
    for column, prune in zip(columns, ("true", "false"), strict=True):
        with harness.create_temporary_directory() as directory:
            search = ["model=svm", "search=tpe", f"search.trials={TRIAL_COUNT}", f"search.prune={prune}"]
            timing = harness.time_sweeps(["train", *search, tables, *harness.LABELS, "hydra.run.dir=."], directory)
            column.append(f"{harness.read_metrics(directory)['fit_count']:,} fits, {timing.seconds:.0f} s")
    labels = [f"true AUC of the pick, {SIMULATION_COUNT} searches", "corrected estimate", "covered", "`model=svm`"]
    targets = ["within 0.005", "", "at least 92%", "at most 1,000 fits"]
    return harness.format_table(["", "halving", "full search", "target"], zip(labels, *columns, targets, strict=True))
