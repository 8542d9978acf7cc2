"""`model=auto` on a suite of tasks

AUC, or MAE in years, in five folds, with all models at their defaults. The shipped models have three repeats. AutoGluon
runs its default preset without its two networks, tuned for the same metric, on the first repeat's folds, and is
compared with `auto` on those. For maps it gets the pool of 1,000 voxels that `forest` gets. A difference is positive
where `auto` is better, and is followed by its margin: 0.015 AUC or 3% of the MAE, or one paired standard error if that
is larger. Times are CPU seconds a fold. The tasks marked † were set aside until the design was fixed.

- ABIDE I: FreeSurfer measures of 1,035 people (Di Martino et al. 2014). Its subtypes are autism, Asperger's, PDD-NOS.
- RAMP: regional volumes, sex and site of 410 people, from the `brain_anatomy_schizophrenia` challenge (SchizConnect).
- CNP: symptom ratings of 50 people with schizophrenia and 49 with bipolar disorder (OpenNeuro ds000030).
- MCIC: grey-matter maps of 52 people with schizophrenia and 52 controls (Gollub et al. 2013).
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import tasks

from sweeps.core.files import compute_digest
from sweeps.core.threads import limit_threads
from sweeps.evaluation.chunks import fit_and_score
from sweeps.sets import TABLE
from sweeps.stats.comparisons import compare_configurations
from sweeps.stats.intervals import Z95
from sweeps.stats.predictions import Predictions
from sweeps.steps.pool import VoxelPool

BASELINES = ["linear", "svm", "forest", "gradient_boosting"]
PEER = Path(__file__).parents[1] / ".venv-autogluon"  # its `results` hold each fold's outputs, by the fold's content


def assemble_predictions(plan, scores):
    dataset, folds = plan.evaluation.dataset, plan.evaluation.folds
    parts = [(fold.repeat, fold.index, fold.test, values) for fold, values in zip(folds, scores, strict=True)]
    return Predictions.from_folds(parts, dataset.labels, dataset.group_ids, plan.sites, dataset.target)


def evaluate_model(plan):
    """Return the predictions of `plan`, and its CPU seconds a fold."""
    dataset, folds, started = plan.evaluation.dataset, plan.evaluation.folds, time.process_time()
    sets, held_out = [f.select_training_set(dataset) for f in folds], [dataset.subjects.take(f.test) for f in folds]
    scores = [scores for _, scores in fit_and_score(plan.evaluation.pipeline, sets, held_out)]
    return assemble_predictions(plan, scores), (time.process_time() - started) / len(folds)


def tabulate_subjects(subjects):
    frame = pd.DataFrame(subjects.matrix()).add_prefix("x")
    for name, levels in zip(frame, getattr(subjects.features.get(TABLE), "levels", ()), strict=False):
        if levels:
            frame[name] = frame[name].map(dict(enumerate(f"level {level}" for level in levels)))
    return frame


def run_autogluon_fold(dataset, fold, directory):
    training, test = fold.select_training_set(dataset), dataset.subjects.take(fold.test)
    transform = (lambda s: s) if TABLE in test.features else next(VoxelPool(size=1000).fit([training])).transform
    texts = [
        tabulate_subjects(transform(training.subjects)).assign(label=training.labels).to_csv(index=False),
        tabulate_subjects(transform(test)).to_csv(index=False),
    ]
    if not (result_path := PEER / "results" / f"{compute_digest(texts)}.json").exists():
        result_path.parent.mkdir(exist_ok=True)
        paths = [Path(directory, name) for name in ("training.csv", "test.csv")]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        script = Path(__file__).with_name("autogluon_peer.py")
        subprocess.run([PEER / "bin/python", script, dataset.target.kind, *paths, result_path], check=True)
    return json.loads(result_path.read_text())


def evaluate_autogluon(plan, directory):
    if not PEER.exists():
        subprocess.run([sys.executable, "-m", "uv", "venv", "--seed", "--python", "3.12", PEER], check=True)
        subprocess.run([PEER / "bin/pip", "install", "-q", "autogluon.tabular[lightgbm,catboost,xgboost]"], check=True)
    dataset = plan.evaluation.dataset
    results = [run_autogluon_fold(dataset, fold, directory) for fold in plan.evaluation.folds]
    outputs = [np.array(result["outputs"]) for result in results]
    scores = [np.log(values.clip(1e-9)) if dataset.target.classes else values for values in outputs]
    return assemble_predictions(plan, scores), np.mean([result["seconds"] for result in results])


def format_difference(own, other, metric):
    [difference] = compare_configurations([own, other], [(0, 1)], metric)
    tolerance = 0.015 if metric.sign > 0 else 0.03 * other.compute_mean_metrics()[metric.name]
    margin = max(tolerance, (difference.high - difference.low) / 2 / Z95)
    return f"{metric.sign * difference.estimate:+.3f} ({margin:.3f})"


def measure_task(name, overrides, directory):
    plans = {model: tasks.create_plan(overrides, directory, model, 3) for model in [*BASELINES, "auto"]}
    results, metric = {model: evaluate_model(plan) for model, plan in plans.items()}, plans["auto"].metric
    peer, peer_seconds = evaluate_autogluon(plans["auto"].take_repeats(1), directory)
    scores = {model: result[0].compute_mean_metrics()[metric.name] for model, result in results.items()}
    (own, seconds), best = results["auto"], max(BASELINES, key=lambda model: metric.sign * scores[model])
    return [
        f"{name} †" if name in tasks.SET_ASIDE else name,
        *(f"{score:.3f}" for score in scores.values()),
        format_difference(own, results[best][0], metric),
        f"{peer.compute_mean_metrics()[metric.name]:.3f}",
        format_difference(own, peer, metric),
        f"{seconds:.2f} and {peer_seconds:.0f} s: {peer_seconds / seconds:.0f}×",
    ]


def measure_commands(directory):
    table = harness.write_records(directory / "records.csv", 1000, 300)
    seconds = harness.time_sweeps(["train", "model=auto", *table], directory).seconds
    map_seconds = []
    for model in ("auto", "linear"):
        (directory / model).mkdir()
        map_seconds.append(harness.time_sweeps(["train", f"model={model}", *harness.MCIC], directory / model).seconds)
    return (
        f"Whole commands under 10×10 CV, with a cold cache: {seconds:.0f} s on a simulated table of 1,000 × 300 "
        f"(target 40 s), and {map_seconds[0]:.0f} s on MCIC's maps, {map_seconds[0] / map_seconds[1]:.1f}× "
        "`model=linear` (target 3×)."
    )


def measure():
    with harness.create_temporary_directory() as directory:
        commands = measure_commands(Path(directory))
        limit_threads(1)
        rows = [measure_task(*task, directory) for task in tasks.list_tasks(directory).items()]
    header = ["task", *BASELINES, "auto", "against the best", "AutoGluon", "against it", "time (target 50×)"]
    return f"{harness.format_table(header, rows)}\n\n{commands}"
