"""Balanced scores, the transfer check and the maps

Seeded simulations with ridge. For balancing, age and sex differ between the classes and show in all 100 columns; the
truth is the fitted models' AUC on 2,000 new subjects whose age and sex do not differ. For transfer, 600 subjects come
from four sites. A batch effect gives each site a pattern of its own for the label; without one, the sites still differ
in their means and have case rates of 25% to 75%. The lesion is a Gaussian loss (σ = 12 mm) planted in MCIC's maps
under shuffled labels, with a peak of 8%, 11% and 15% at three places; the share is that of the 200 most relevant
voxels that lie within 24 mm and are negative. The max-T threshold is tried on MCIC at 6 mm with shuffled labels.
The last rows compare how confounds are regressed out: by least squares, which `confounds=` uses, or with overlap
weights, which keep a little more of a real effect but leave much of the confounding in the score.
"""

from dataclasses import replace
from pathlib import Path

import error_rates
import harness
import nibabel as nib
import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.linear_model import RidgeClassifierCV
from sklearn.metrics import roc_auc_score

from sweeps.core.targets import TWO_CLASSES
from sweeps.evaluation import Evaluator
from sweeps.execution.dispatch import Dispatcher
from sweeps.execution.inline import Inline
from sweeps.execution.progress import Progress
from sweeps.experiment.transfer import start_transfer_check
from sweeps.models.linear import Ridge
from sweeps.sets import Subjects, TableSource, TrainingSet
from sweeps.stats.covariates import Covariates, compute_overlap_weights
from sweeps.stats.differences import compute_map_difference
from sweeps.stats.summary import summarise_predictions
from sweeps.store import Store

LESIONS = [((-42, 4, -2), 0.08), ((6, 44, 10), 0.11), ((28, -22, -16), 0.15)]  # MNI position and peak
SIZE = error_rates.SUBJECT_COUNT


def simulate_confounding(seed, effect):
    """Return values, labels, and age and sex. Only the first `SIZE` subjects are confounded."""
    values, labels = error_rates.simulate_data(seed, effect)
    rng, signs = np.random.default_rng([seed, 1]), np.where(np.arange(len(labels)) < SIZE, 2 * labels - 1, 0)
    covariates = np.c_[rng.normal(size=len(labels)) + 0.45 * signs, rng.random(len(labels)) < 0.5 + 0.2 * signs]
    return values + covariates @ rng.normal(0, 0.5, (2, values.shape[1])), labels, covariates


def simulate_balancing(effect, seed):
    values, labels, covariates = simulate_confounding(seed, effect)
    predictions, truth = error_rates.cross_validate(Ridge(), values, labels, seed)
    design = Covariates.create({"age": covariates[:SIZE, 0].tolist(), "sex": covariates[:SIZE, 1].tolist()})
    summary = summarise_predictions(replace(predictions, covariates=design))
    low, high = summary["covariate_balanced"]["interval"]
    return [summary["intervals"]["auc"][0] > 0.5, low > 0.5, low <= truth["auc"] <= high]


def simulate_adjustment(effect, is_weighted, seed):
    """Return the AUC on new subjects who are confounded like the training set, and on ones who are not."""
    values, labels, covariates = simulate_confounding(seed, effect)
    design = np.c_[np.ones(len(labels)), covariates]
    training, test = slice(SIZE * 3 // 4), slice(SIZE * 3 // 4, SIZE)
    weights = np.ones((training.stop, 1))
    weights = np.sqrt(compute_overlap_weights(design[training], labels[training], weights)) if is_weighted else weights
    values -= design @ np.linalg.lstsq(design[training] * weights, values[training] * weights)[0]
    model = RidgeClassifierCV(np.logspace(1, 4, 7)).fit(values[training], labels[training], weights[:, 0] ** 2)
    return [roc_auc_score(labels[rows], model.decision_function(values[rows])) for rows in (test, slice(SIZE, None))]


def simulate_transfer(batch_effect, seed):
    rng, sites = np.random.default_rng(seed), np.arange(600) % 4
    labels = (rng.random(600) < np.array([0.25, 0.4, 0.6, 0.75])[sites]).astype(int)
    patterns = 0.22 * (np.arange(40) < 10) + batch_effect * rng.normal(size=(4, 40))
    values = rng.normal(size=(600, 40)) + rng.normal(0, 0.3, (4, 40))[sites] + (labels - 0.5)[:, None] * patterns[sites]
    source = TableSource(values.astype(np.float32), ("",) * 40, (None,) * 40)
    dataset = TrainingSet(Subjects({"table": source}, np.arange(600)), labels, np.arange(600), seed, TWO_CLASSES)
    with harness.create_temporary_directory() as directory:
        store = Store(Path(directory))
        with Dispatcher(Inline(), store.locks, Progress()) as dispatcher:
            check = start_transfer_check(dataset, (), sites.astype(str), Evaluator(store, dispatcher))()
    return [check["falls"], check["reference_score"] - check["score"]]


def average_outcomes(function, count, *arguments):
    return np.mean(Parallel(-1)(delayed(function)(*arguments, seed) for seed in range(count)), axis=0)


def plant_lesion(directory, position, peak, seed):
    """Write MCIC with shuffled labels and a loss in the cases' maps, and return the overrides that load it."""
    table = pd.read_csv(harness.DATA / "mcic/participants.csv")
    table["diagnosis"] = np.random.default_rng(seed).permutation(table["diagnosis"])
    images = [nib.load(harness.DATA / "mcic" / path) for path in table["gmd"]]
    loss = peak * np.exp(-(measure_distances(images[0], position) ** 2) / (2 * 12**2))
    table["gmd"] = table["gmd"].str.removesuffix(".gz")
    for row, image in zip(table.itertuples(), images, strict=True):
        values = image.get_fdata(caching="unchanged") * (1 - loss * (row.diagnosis == "schizophrenia"))
        (directory / row.gmd).parent.mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(values.astype(np.float32), image.affine), directory / row.gmd)
    table.to_csv(directory / "participants.csv", index=False)
    return ["data.table=participants.csv", *harness.LABELS]


def measure_distances(image, position):
    return np.linalg.norm(
        nib.affines.apply_affine(image.affine, np.stack(np.indices(image.shape), -1)) - position, axis=-1
    )


def measure_lesions(directory):
    shares = {model: [] for model in ("linear", "auto", "sae")}
    for seed, (position, peak) in enumerate(LESIONS):
        data = plant_lesion(cohort_directory := directory / str(seed), position, peak, seed)
        harness.time_sweeps(["train", "-m", f"model={','.join(shares)}", "cv.repeats=1", *data], cohort_directory)
        harness.time_sweeps(["report"], cohort_directory)
        for model, model_shares in shares.items():
            [path] = cohort_directory.glob(f"report/maps/{model}_*relevance.nii.gz")
            values = (image := nib.load(path)).get_fdata().ravel()
            top = np.argsort(-np.abs(values))[:200]
            model_shares.append(np.mean((measure_distances(image, position).ravel()[top] <= 24) & (values[top] < 0)))
    return [[f"the lesion's share, `{m}`", ", ".join(f"{s:.0%}" for s in v), "at least 80%"] for m, v in shares.items()]


def measure_max_t(directory, count=300):
    dataset, passes = harness.load_mcic_cohort(directory, voxel_mm=6).create_dataset(["gmd"], 0), []
    for seed in range(count):
        shuffled = replace(dataset, labels=np.random.default_rng(seed).permutation(dataset.labels))
        source, design = dataset.subjects.features["gmd"], np.ones((len(dataset), 1))
        difference = compute_map_difference(shuffled, source, design, np.zeros(len(dataset), int))
        passes.append(np.abs(difference.values).max() > difference.threshold)
    return [f"max-T passes a voxel, {count} null cohorts", f"{np.mean(passes):.1%}", "at most 7%"]


def measure():
    null, real = (average_outcomes(simulate_balancing, 200, effect) for effect in (0, 0.5))
    unaffected, affected = (average_outcomes(simulate_transfer, 200, effect) for effect in (0, 0.27))
    rows = [
        ["confounding only, 200 cohorts: plain AUC above chance", f"{null[0]:.1%}", ""],
        ["balanced AUC above chance", f"{null[1]:.1%}", "at most 5%"],
        ["a real effect: balanced interval covers the truth", f"{real[2]:.1%}", "at least 92%"],
        [f"transfer notice, batch effect that costs {affected[1]:.2f} AUC", f"{affected[0]:.1%}", "at least 90%"],
        ["transfer notice, no batch effect", f"{unaffected[0]:.1%}", "at most 5%"],
    ]
    print(rows)
    with harness.create_temporary_directory() as directory:
        rows += [*measure_lesions(Path(directory)), measure_max_t(directory)]
    for name, is_weighted in [("least squares", False), ("overlap weights", True)]:
        null, real = (average_outcomes(simulate_adjustment, 200, effect, is_weighted) for effect in (0, 0.5))
        rows.append(
            [f"{name}: AUC from confounding only; true AUC of a real effect", f"{null[0]:.3f}; {real[1]:.3f}", ""]
        )
    return harness.format_table(["", "measured", "target"], rows)
