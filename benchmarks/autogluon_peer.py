"""Fit AutoGluon's default preset, in its own environment, on one fold's CSV files. Write its scores and CPU time."""

import json
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from autogluon.tabular import TabularPredictor


def main(kind, training_path, test_path, output_path):
    training, test = pd.read_csv(training_path), pd.read_csv(test_path)
    metric = {"binary": "roc_auc", "multiclass": "roc_auc_ovo", "regression": "mean_absolute_error"}[kind]
    with tempfile.TemporaryDirectory() as directory:
        started = time.process_time()
        predictor = TabularPredictor("label", kind, metric, directory, verbosity=0)
        predictor.fit(training, num_cpus=1, excluded_model_types=["FASTAI", "NN_TORCH"])
        outputs = predictor.predict(test).to_frame() if kind == "regression" else predictor.predict_proba(test)
        seconds = time.process_time() - started
    outputs = outputs.sort_index(axis=1).to_numpy().tolist()
    Path(output_path).write_text(json.dumps({"seconds": seconds, "outputs": outputs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
