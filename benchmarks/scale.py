"""Ten times the usual size

Whole commands on simulated data, each beside itself at the usual size, in a separate directory and in this order. Time
that grows with the input alone would give 10×. Training is one repeat of 10 folds, and for the autoencoder and the CNN
one fold with 10% held out. An autoencoder's fine-tuning runs for more epochs on more subjects, and `linear` takes inner
products of all pairs of maps. The stored folds are those of ridge on a table of 104 rows, with MLflow and Optuna on.
"""

import sys
from pathlib import Path

import harness

ONE_REPEAT, ONE_FOLD = ["cv.repeats=1"], ["cv=holdout", "cv.test_size=0.1"]
API_SCRIPT = """
from sweeps.api import Bundle, cross_validate
data = {"table": "t.csv", "label": "diagnosis", "positive": "schizophrenia"}
cross_validate(data=data, model="linear", seed=1)
Bundle.load("bundle").predict("t.csv")
"""


def generate_table_commands(directory, size):
    data = harness.write_records(Path(directory, "t.csv"), size, 38)
    yield "`check`", ["check", *data]
    for model in ("linear", "svm", "mlp", "auto"):
        yield f"`model={model}`", ["train", f"model={model}", *data, *ONE_REPEAT]
    yield "`report`", ["report"]
    yield "`export`", ["export"]
    yield "`predict`", ["predict", data[0]]
    yield "Python: 100 folds of `linear`, and `predict`", API_SCRIPT


def generate_map_commands(directory, size):
    data = ["data.table=simulated/participants.csv", *harness.LABELS]
    yield "`simulate`, three maps each", ["simulate", f"subjects={size}"]
    yield "`check` of one map, cold", ["check", *data, "features=gmd"]
    yield "`model=linear`", ["train", "model=linear", *data, *ONE_REPEAT]
    yield "`export`", ["export"]
    yield "`predict`", ["predict", data[0]]
    yield "`model=sae`", ["train", "model=sae", *data, *ONE_FOLD]
    yield "`model=cnn3d`, 2 epochs", ["train", "model=cnn3d", "model.epochs=2", *data, *ONE_FOLD]
    yield "`report`", ["report"]


def generate_store_commands(directory, size):
    sweep = ["train", "-m", "model=linear", *harness.write_records(Path(directory, "t.csv"), 104, 20)]
    yield "training them", [*sweep, f"model.penalty=range(1,{size // 100 + 1})"]
    yield "the finished sweep again", [*sweep, f"model.penalty=range(1,{size // 100 + 1})"]
    yield "100 folds more", [*sweep, "model.penalty=0.5"]
    yield "`runs`", ["runs", "name=t"]
    yield "`report`", ["report"]
    yield "`remove`", ["remove", "name=t", "yes=true"]
    yield "`clean`", ["clean", "yes=true"]


def time_commands(commands, size):
    with harness.create_temporary_directory() as directory:
        for label, command in commands(directory, size):
            is_script = isinstance(command, str)
            timing = (
                harness.time_command([sys.executable, "-c", command], directory)
                if is_script
                else harness.time_sweeps(command, directory)
            )
            print(size, label, f"{timing.seconds:.1f} s, {timing.gigabytes:.1f} GB", file=sys.stderr)
            yield label, timing


def measure():
    tables = []
    for unit, commands, size in [
        ("records of 38 columns", generate_table_commands, 1200),
        ("subjects' maps", generate_map_commands, 104),
        ("stored folds", generate_store_commands, 1000),
    ]:
        rows = [
            [
                label,
                f"{baseline.seconds:.1f} s",
                f"{large.seconds:.1f} s",
                f"{large.seconds / baseline.seconds:.1f}×",
                large.memory,
            ]
            for (label, baseline), (_, large) in zip(
                list(time_commands(commands, size)), time_commands(commands, 10 * size), strict=True
            )
        ]
        tables.append(harness.format_table([unit, f"{size:,}", f"{10 * size:,}", "ratio", "peak memory"], rows))
    return "\n\n".join(tables)
