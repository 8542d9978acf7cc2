import numpy as np
import pytest
from kit import TARGETS
from scipy.special import log_softmax
from sklearn import metrics as reference

from sweeps.stats import selection
from sweeps.stats.metrics import METRICS
from sweeps.stats.predictions import Predictions
from sweeps.stats.summary import summarise_predictions


def create_predictions(scores, labels, group_ids=None, folds=2, sites=None):
    scores, rows = np.atleast_2d(scores).astype(float), np.arange(len(labels))
    return Predictions(
        scores,
        np.where(np.isnan(scores), -1, rows % folds),
        np.asarray(labels),
        rows if group_ids is None else group_ids,
        sites,
    )


def test_weighted_metrics_match_sklearn_with_ties_and_missing_scores():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        labels, weights = rng.integers(0, 2, 60), rng.integers(0, 4, 60).astype(float)
        scores = np.where(rng.random(60) < 0.2, np.nan, (labels + rng.normal(size=60) - 0.5).round(seed % 3))
        actual = create_predictions(scores, labels).compute_weighted(weights[:, None])
        y, s, w = (array[np.isfinite(scores)] for array in (labels, scores, weights))
        expected = {
            "accuracy": reference.accuracy_score(y, s > 0, sample_weight=w),
            "balanced_accuracy": reference.balanced_accuracy_score(y, s > 0, sample_weight=w),
            "sensitivity": reference.recall_score(y, s > 0, sample_weight=w),
            "specificity": reference.recall_score(y, s > 0, sample_weight=w, pos_label=0),
            "precision": reference.precision_score(y, s > 0, sample_weight=w),
            "auc": reference.roc_auc_score(y, s, sample_weight=w),
            "pr_auc": reference.average_precision_score(y, s, sample_weight=w),
            "f1": reference.f1_score(y, s > 0, sample_weight=w),
            "mcc": reference.matthews_corrcoef(y, s > 0, sample_weight=w),
        }
        assert {name: values.item() for name, values in actual.items()} == pytest.approx(expected)


def test_site_auc_is_size_weighted_mean_over_sites():
    sites, labels = np.repeat([0, 1, 2], [4, 8, 3]), np.array([0, 0, 1, 1] * 3 + [1, 1, 1])
    scores = [0, 1, 2, 3] + [9] * 8 + [-5] * 3
    assert create_predictions(scores, labels, sites=sites).compute_mean_metrics()["auc"] == pytest.approx(
        (4 * 1 + 8 * 0.5) / 12
    )


def compute_interval_width(summary, name="accuracy"):
    return np.ptp(summary["intervals"][name])


def test_intervals_are_binomial_for_holdout_and_wider_for_cross_validation():
    labels = np.arange(400) % 2
    scores = np.where(np.arange(400) // 2 % 4, 1, -1) * (2 * labels - 1)
    holdout = summarise_predictions(create_predictions(scores, labels, folds=1))
    assert compute_interval_width(holdout) == pytest.approx(2 * 1.96 * np.sqrt(0.75 * 0.25 / 400), rel=0.1)
    assert compute_interval_width(summarise_predictions(create_predictions(scores, labels))) == pytest.approx(
        compute_interval_width(holdout) * 2**0.5, rel=0.1
    )
    copies = create_predictions(np.repeat(scores, 3), np.repeat(labels, 3), np.repeat(np.arange(400), 3), folds=1)
    assert compute_interval_width(summarise_predictions(copies)) == pytest.approx(
        compute_interval_width(holdout), rel=0.1
    )


def test_perfect_score_on_small_sample_has_wilson_interval():
    low, high = summarise_predictions(create_predictions([-1, 1] * 8, [0, 1] * 8))["intervals"]["sensitivity"]
    assert (low, high) == pytest.approx((0.676, 1), abs=0.001)  # Wilson interval for 8 of 8


def test_one_class_predictions_are_flagged_unless_labels_are_equally_imbalanced():
    scores = np.r_[np.ones(3), -np.ones(97)]
    assert summarise_predictions(create_predictions(scores, np.arange(100) % 2))["one_class"]
    assert not summarise_predictions(create_predictions(scores, (np.arange(100) < 4).astype(int)))["one_class"]


def test_selection_correction_gives_chance_on_noise_and_preserves_real_effect():
    labels, uncorrected_aucs, corrected_aucs = np.arange(100) % 2, [], []
    for seed in range(8):
        candidates = [
            create_predictions(scores, labels) for scores in np.random.default_rng(seed).normal(size=(30, 100))
        ]
        uncorrected_aucs.append(max(candidate.compute_mean_metrics()["auc"] for candidate in candidates))
        corrected_aucs.append(correct_best(candidates, METRICS["auc"])["auc"])
    assert np.mean(uncorrected_aucs) > 0.6
    assert np.mean(corrected_aucs) == pytest.approx(0.5, abs=0.035)
    informative = create_predictions(candidates[0].scores + 2 * labels, labels)
    assert correct_best([*candidates, informative], METRICS["auc"])["auc"] == pytest.approx(
        informative.compute_mean_metrics()["auc"], abs=0.005
    )


def test_selection_correction_is_independent_of_tied_candidate_order():
    labels = np.arange(8) % 2
    candidates = [create_predictions(scores, labels) for scores in np.random.default_rng(0).normal(size=(9, 8))]
    assert correct_best(candidates, METRICS["auc"]) == correct_best(candidates[::-1], METRICS["auc"])


@pytest.mark.parametrize("seed", range(5))
def test_weighted_metrics_of_several_classes_and_numbers_match_sklearn(seed):
    rng, folds = np.random.default_rng(seed), np.zeros((1, 60), int)
    counts, classes, numbers = rng.integers(0, 3, 60), np.arange(60) % 3, rng.normal(1e4, 5, 60)
    rows = np.repeat(np.arange(60), counts)

    def compute_metrics(scores, labels, kind):
        predictions = Predictions(scores[None], folds, labels, np.arange(60), None, TARGETS[kind])
        return {name: values[0, 0] for name, values in predictions.compute_weighted(counts[:, None] * 1.0).items()}

    scores = log_softmax(np.eye(3)[classes] + rng.normal(size=(60, 3)), axis=1)
    true, predicted = classes[rows], scores[rows].argmax(axis=1)
    assert compute_metrics(scores, classes, "multiclass") == pytest.approx(
        {
            "auc": reference.roc_auc_score(true, np.exp(scores[rows]), multi_class="ovo"),
            "balanced_accuracy": reference.balanced_accuracy_score(true, predicted),
            "accuracy": reference.accuracy_score(true, predicted),
        }
    )
    scores = numbers + rng.normal(1, 4, 60)
    pair = numbers[rows], scores[rows]
    assert compute_metrics(scores, numbers, "regression") == pytest.approx(
        {
            "mae": reference.mean_absolute_error(*pair),
            "rmse": reference.root_mean_squared_error(*pair),
            "r2": reference.r2_score(*pair),
            "pearson_r": np.corrcoef(*pair)[0, 1],
        }
    )


def test_selection_correction_raises_the_error_of_the_best_of_equal_candidates():
    rng = np.random.default_rng(3)
    labels, folds = rng.normal(size=100), np.arange(100)[None] % 5
    candidates = [
        Predictions(labels + rng.normal(size=(1, 100)), folds, labels, np.arange(100), None, TARGETS["regression"])
        for _ in range(40)
    ]
    assert min(candidate.compute_mean_metrics()["mae"] for candidate in candidates) < 0.7
    assert correct_best(candidates, METRICS["mae"])["mae"] == pytest.approx((2 / np.pi) ** 0.5, abs=0.06)


def correct_best(candidates, metric):
    best = max(candidates, key=lambda candidate: metric.sign * candidate.compute_mean_metrics()[metric.name])
    return selection.correct_for_selection(candidates, best, metric)
