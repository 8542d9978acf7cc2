"""Bootstrap bias correction of the best candidate's metrics for its selection (Tsamardinos et al. 2018)."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from sweeps.core.files import compute_digest
from sweeps.core.threads import map_in_threads
from sweeps.sets import Floats
from sweeps.stats.intervals import draw_bootstrap_weights
from sweeps.stats.metrics import METRICS, Metric
from sweeps.stats.predictions import Predictions


def correct_for_selection(candidates: Sequence[Predictions], best: Predictions, metric: Metric) -> dict[str, float]:
    """Return the metrics of `best`, which was picked from `candidates`, corrected for selection bias.

    Each bootstrap draw selects the candidate with the best `metric` on the drawn subjects and scores it on the
    out-of-bag subjects; the draws are averaged. The candidates share subjects and folds, and each uses the repeats that
    it has. Each draw is measured against `best` on the same subjects, whose mean is known, which
    removes the draws' sampling noise from the average.
    """
    candidates = sorted(candidates, key=lambda candidate: compute_digest(candidate.scores))  # ties ignore the order
    losses: dict[str, list[float]] = {name: [] for name in best.compute_mean_metrics()}
    random = np.random.default_rng(0)
    for weights in draw_bootstrap_weights(best):
        in_bag_scores = list(map_in_threads(partial(_compute_mean_score, metric, weights), candidates))
        selected_indices = np.argmax(in_bag_scores + 1e-12 * random.random(np.shape(in_bag_scores)), axis=0)
        for index in np.unique(selected_indices):
            out_of_bag = (weights[:, selected_indices == index] == 0).astype(np.float64)
            selected_metrics = candidates[index].compute_weighted(out_of_bag)
            best_metrics = best.compute_weighted(out_of_bag)
            for name, values in losses.items():
                loss = _average_repeats(best_metrics[name]) - _average_repeats(selected_metrics[name])
                values += loss[np.isfinite(loss)].tolist()
    return {
        name: float(np.clip(value - np.mean(losses[name] or 0), METRICS[name].low, METRICS[name].high))
        for name, value in best.compute_mean_metrics().items()
    }


@np.errstate(invalid="ignore")
def _average_repeats(values: Floats) -> Floats:
    return np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0)


def _compute_mean_score(metric: Metric, weights: Floats, candidate: Predictions) -> Floats:
    return metric.sign * np.nan_to_num(candidate.compute_weighted(weights, metric.name)[metric.name]).mean(axis=0)
