"""Error rates of the statistics

Simulated tables of 104 subjects, under 10-fold cross-validation repeated twice. The truth is the mean AUC or accuracy
of the first repeat's fitted models on 2,000 new subjects. Coverage is how often the 95% interval held it, with a weak
and with a strong effect in turn. The paired test compares the same model on two equally informative sets of columns.
The search draws 12 configurations of ridge, each with a penalty and a subset of the columns, and its truth is the
winner's. The permutation test uses 39 permutations of pure noise. Rates are uncertain by 2 to 3 points.
The second table has three classes, or a skewed number, with ridge and with 15 extremely randomised trees in turn.
Its permutation test of a number has 1,000 simulations.
"""

import harness
import numpy as np
from joblib import Parallel, delayed
from sklearn.ensemble import ExtraTreesClassifier

from sweeps.core.targets import TWO_CLASSES, create_target
from sweeps.evaluation.permutations import Permutations
from sweeps.models import Pipeline
from sweeps.models.classifier import Classifier
from sweeps.models.linear import Ridge
from sweeps.models.mlp import Perceptron
from sweeps.models.sae import StackedAutoencoder
from sweeps.results.predictions import summarise_with_selection_correction
from sweeps.sets import Subjects, TableSource, TrainingSet
from sweeps.sets.splits import KFold
from sweeps.stats.comparisons import compare_configurations
from sweeps.stats.metrics import METRICS
from sweeps.stats.predictions import Predictions
from sweeps.stats.scoring import get_scoring
from sweeps.stats.summary import summarise_predictions
from sweeps.store.keys import compute_code_key

SUBJECT_COUNT, TEST_COUNT, COLUMN_COUNT = 104, 2000, 100
MODELS = {
    "ridge": (Ridge(), 300),
    "trees": (Classifier(ExtraTreesClassifier(15)), 100),
    "perceptron": (Perceptron(layers="16", epochs=30, patience=None, learning_rate=0.005), 100),
    "autoencoder": (StackedAutoencoder(layers="8", pretrain_epochs=10, softmax_epochs=10, finetune_epochs=20), 100),
}


def simulate_data(seed, effect):
    rng, labels = np.random.default_rng(seed), np.arange(SUBJECT_COUNT + TEST_COUNT) % 2
    shared = 0.5 * rng.normal(size=(len(labels), 1))
    return (
        shared + rng.normal(size=(len(labels), COLUMN_COUNT)) + effect * np.outer(labels, np.arange(COLUMN_COUNT) < 10)
    ), labels


def simulate_other_data(seed, effect, target):
    rng, size = np.random.default_rng(seed), SUBJECT_COUNT + TEST_COUNT
    values = 0.5 * rng.normal(size=(size, 1)) + rng.normal(size=(size, COLUMN_COUNT))
    labels = np.arange(size) % 3 if target.classes else rng.gamma(4, 0.5, size)
    values[:, : 10 * target.output_count] += effect * np.repeat(target.encode_labels(labels), 10, axis=1)
    return values, labels


def split_dataset(values, labels, seed, target):
    source = TableSource(values.astype(np.float32), ("",) * values.shape[1], (None,) * values.shape[1])
    dataset = TrainingSet(
        Subjects({"table": source}, np.arange(len(labels))), labels, np.arange(len(labels)), seed, target
    )
    return dataset.take(np.arange(SUBJECT_COUNT)), dataset.take(np.arange(SUBJECT_COUNT, len(labels)))


def cross_validate(model, values, labels, seed, target=TWO_CLASSES, repeats=2):
    dataset, test_set = split_dataset(values, labels, seed, target)
    folds, scoring = KFold(repeats=repeats).split(dataset), get_scoring(target)
    scored_folds, truths = [], []
    fits = Pipeline((), model).fit([fold.select_training_set(dataset) for fold in folds])
    for fold, fitted in zip(folds, fits, strict=True):
        scored_folds.append((fold.repeat, fold.index, fold.test, fitted.score(dataset.subjects.take(fold.test))))
        if fold.repeat == 0:
            truths.append(
                scoring.compute_metrics(target.reduce_scores(fitted.score(test_set.subjects)), test_set.labels)
            )
    names = ("auc", "accuracy") if target.classes else ("mae", "r2")
    truth = {name: np.mean([metrics[name] for metrics in truths]) for name in names}
    return Predictions.from_folds(scored_folds, dataset.labels, dataset.group_ids, None, target), truth


def check_coverage(summary, truth):
    return [summary["intervals"][name][0] <= value <= summary["intervals"][name][1] for name, value in truth.items()]


def simulate_model_comparison(model, seed):
    pair = [cross_validate(model, *simulate_data([seed, side], [0.3, 0.7][seed % 2]), seed) for side in (0, 1)]
    coverage = np.mean(
        [check_coverage(summarise_predictions(predictions), truth) for predictions, truth in pair], axis=0
    )
    return [
        *coverage,
        compare_configurations([predictions for predictions, _ in pair], [(0, 1)], METRICS["auc"])[0].p < 0.05,
    ]


def simulate_search(seed):
    (values, labels), rng = simulate_data(seed, [0.3, 0.7][seed % 2]), np.random.default_rng(seed)
    candidates = [(Ridge(penalty=10 ** rng.uniform(-2, 2)), rng.random(COLUMN_COUNT) < 0.3) for _ in range(12)]
    trials = [cross_validate(model, values[:, columns], labels, seed) for model, columns in candidates]
    best, truth = max(trials, key=lambda trial: trial[0].compute_mean_metrics()["auc"])
    return check_coverage(
        summarise_with_selection_correction([predictions for predictions, _ in trials], best, METRICS["auc"]), truth
    )


def simulate_coverage(target, seed):
    values, labels = simulate_other_data(seed, [0.3, 0.7][seed % 2], target)
    predictions, truth = cross_validate(MODELS[["ridge", "trees"][seed // 2 % 2]][0], values, labels, seed, target)
    return check_coverage(summarise_predictions(predictions), truth)


def simulate_permutation_test(target, seed):
    values, labels = simulate_data(seed, 0) if target is TWO_CLASSES else simulate_other_data(seed, 0, target)
    dataset, pipeline = split_dataset(values[:, :20], labels, seed, target)[0], Pipeline((), Ridge())
    metric, sites = get_scoring(target).default_metric, np.zeros(SUBJECT_COUNT, int)
    predictions = cross_validate(Ridge(), values[:, :20], labels, seed, target)[0]
    observed = predictions.take_repeats(1).compute_mean_metrics()[metric.name]
    null = Permutations(
        pipeline, dataset, KFold(repeats=1), sites, range(39), compute_code_key(pipeline), metric.name
    )()
    return [(1 + sum(metric.sign * score >= metric.sign * observed for score in null.values())) / 40 <= 0.05]


def estimate_rates(function, count, *arguments):
    outcomes = Parallel(-1)(delayed(function)(*arguments, seed) for seed in range(count))
    return [f"{rate:.1%}" for rate in np.mean(outcomes, axis=0)]


def measure():
    rows = [
        [name, count, *estimate_rates(simulate_model_comparison, count, model)]
        for name, (model, count) in MODELS.items()
    ]
    rows.append(["best of a search, corrected", 150, *estimate_rates(simulate_search, 150), ""])
    rows.append(
        ["permutation test of ridge", 200, "", "", *estimate_rates(simulate_permutation_test, 200, TWO_CLASSES)]
    )
    header = ["", "simulations", "AUC covered", "accuracy covered", "true nulls rejected"]
    return f"{harness.format_table(header, rows)}\n\n{measure_other_labels()}"


def measure_other_labels():
    targets = {"three classes: AUC; accuracy": create_target(("a", "b", "c")), "a number: MAE; R²": create_target(())}
    rows = [
        [
            name,
            500,
            "; ".join(estimate_rates(simulate_coverage, 500, target)),
            *estimate_rates(simulate_permutation_test, 500 if target.classes else 1000, target),
        ]
        for name, target in targets.items()
    ]
    rows.append(["target", "", "92% to 98%", "at most 7%"])
    return harness.format_table(["", "simulations", "covered", "shuffled labels rejected"], rows)
