"""Run one peer library, in its own environment, on the folds of a sweeps run. Print seconds per fold and mean AUC."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, StratifiedKFold


def compute_nilearn_aucs(images, labels, folds):
    from nilearn.decoding import Decoder

    return Decoder("svc", cv=folds, scoring="roc_auc").fit(images, labels).cv_scores_[1]


def compute_photonai_aucs(images, labels, folds):
    from nilearn.maskers import NiftiMasker
    from photonai import Hyperpipe, OutputSettings, PipelineElement

    values = NiftiMasker(mask_strategy="background").fit_transform(images)
    pipe = Hyperpipe(
        "svc",
        outer_cv=folds,
        inner_cv=StratifiedKFold(3),
        optimizer="grid_search",
        metrics=["balanced_accuracy"],
        best_config_metric="balanced_accuracy",
        project_folder="photonai",
        output_settings=OutputSettings(save_output=False, generate_best_model=False),
        verbosity=-1,
    )
    pipe += PipelineElement("SVC", {"C": [0.01, 1, 100]}, kernel="linear")
    pipe.fit(values, labels)
    c_values = [fold.best_config.config_dict["SVC__C"] for fold in pipe.results.outer_folds]
    return compute_margin_aucs(values, labels, folds, c_values)


def compute_margin_aucs(values, labels, folds, c_values):
    """Yield each fold's margin AUC for PHOTONAI's `c_values`, untimed. PHOTONAI itself scores hard predictions."""
    from sklearn.svm import SVC

    gram = values @ values.T
    for c, (train, test) in zip(c_values, folds.split(), strict=True):
        classifier = SVC(kernel="precomputed", C=c).fit(gram[np.ix_(train, train)], labels[train])
        yield roc_auc_score(labels[test], classifier.decision_function(gram[np.ix_(test, train)]))


def main(peer, table, predictions):
    sweeps_predictions = pd.read_csv(predictions, index_col="subject")
    paths = pd.read_csv(table, index_col="participant_id").loc[sweeps_predictions.index, "gmd"]
    images, folds = [str(Path(table).parent / path) for path in paths], PredefinedSplit(sweeps_predictions["fold"])
    started = time.perf_counter()
    aucs = {"nilearn": compute_nilearn_aucs, "photonai": compute_photonai_aucs}[peer](
        images, sweeps_predictions["label"].to_numpy(), folds
    )
    seconds = (time.perf_counter() - started) / folds.get_n_splits()
    sweeps_aucs = [roc_auc_score(fold["label"], fold["score"]) for _, fold in sweeps_predictions.groupby("fold")]
    print(json.dumps({"seconds": seconds, "auc": np.mean(list(aucs)), "sweeps_auc": np.mean(sweeps_aucs)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
