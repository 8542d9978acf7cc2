"""Tests for users' own networks."""

import dataclasses
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from kit import create_dataset, create_table_source, read_csv, write_noise_table
from models.user_networks import Dense
from sklearn.metrics import roc_auc_score

from sweeps.config.instantiation import instantiate
from sweeps.config.interpolation import resolve_interpolations
from sweeps.core.errors import InputError
from sweeps.models import history
from sweeps.models.torch_module.inputs import FoldData
from sweeps.models.torch_module.networks import build_module
from sweeps.sets.splits import KFold

SHAPES = {"in_features": "${shape:feature_count}", "out_features": "${shape:output_count}"}
COSINE = {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "T_max": 6}
PLATEAU = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau", "patience": 0, "threshold": 0.5}
YAML = """
defaults: [torch_module, _self_]
module: {_target_: tiny.Net, n: "${shape:feature_count}", k: "${shape:output_count}", width: 8}
epochs: 8
optimizer: {lr: 0.02}
space:
  module.width: { low: 4, high: 32, log: true }
"""
SOURCE = """
from torch import nn
class Net(nn.Sequential):
    def __init__(self, n, k, width):
        super().__init__(nn.Linear(n, width), nn.ReLU(), nn.Linear(width, k))
"""


def build_model(name="Dense", module=(), **keys):
    node = {"_target_": "sweeps.models.torch_module.TorchModule", "_recursive_": False, "epochs": 6, "batch_size": 8}
    node["module"] = {"_target_": f"models.user_networks.{name}", **SHAPES, **dict(module)}
    return instantiate(resolve_interpolations(node | keys), "model.")


def create_table_dataset(kind="binary", size=80):
    labels = np.arange(size) % (3 if kind == "multiclass" else 2)
    values = np.random.default_rng(0).normal(size=(size, 5)) + labels[:, None]
    return create_dataset(
        {"table": create_table_source(values)}, labels * 1.0 if kind == "regression" else labels, kind=kind
    )


@pytest.mark.parametrize("batch_folds", [True, False])
def test_training_equals_a_plain_pytorch_loop(batch_folds):
    optimizer_config = {"_target_": "torch.optim.SGD", "lr": 0.05, "momentum": 0.9}
    keys = {"optimizer": optimizer_config, "scheduler": COSINE, "validation": 0, "batch_folds": batch_folds}
    model, dataset = build_model(module={"dropout": 0, "norm": True}, **keys), create_table_dataset()
    training_sets = [dataset.take(np.arange(start, start + 48), seed=start) for start in (0, 10, 20)]
    fitted, training = list(model.fit(training_sets))[1], training_sets[1]
    reference = Dense(5, 2, dropout=0, norm=True)
    reference.load_state_dict(build_module(model.module, FoldData.create(training, "vector", 0)).state_dict())
    inputs, labels = torch.tensor(training.subjects.matrix()), torch.tensor(training.labels)
    inputs -= inputs.mean(0)
    optimizer = torch.optim.SGD(reference.parameters(), 0.05, 0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    for epoch in range(6):
        for rows in training.random(1, epoch).permutation(48).reshape(-1, 8):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(reference(inputs[rows]), labels[rows]).backward()
            optimizer.step()
        scheduler.step()
    np.testing.assert_allclose(fitted.score(training.subjects), reference.eval()(inputs).detach(), atol=1e-3)


def test_batched_fold_has_its_own_dropout_and_stop():
    model = build_model(epochs=60, patience=2, validation=0.2, optimizer={"_target_": "torch.optim.Adam", "lr": 0.02})
    dataset = create_table_dataset()
    training_sets = [fold.select_training_set(dataset) for fold in KFold(folds=5, repeats=1).split(dataset)]
    together = list(model.fit(training_sets))
    assert len({len(fitted.curves["train_loss"]) for fitted in together}) > 1
    for fitted, training in zip(together, training_sets, strict=True):
        [alone] = model.fit([training])
        np.testing.assert_allclose(fitted.score(dataset.subjects), alone.score(dataset.subjects), atol=1e-4)
        assert np.argmin(fitted.curves["validation_loss"]) == len(fitted.curves["validation_loss"]) - 3


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("Dense", {"scheduler": COSINE}),
        ("Dense", {"scheduler": COSINE, "batch_folds": False}),
        ("Dense", {"scheduler": PLATEAU}),
        ("OwnSteps", {}),
    ],
)
def test_interrupted_fit_resumes_to_the_same_weights(name, keys, tmp_path, monkeypatch):
    model, training = build_model(name, **keys), dataclasses.replace(create_table_dataset(), scratch=tmp_path)
    [expected], epochs = model.fit([training]), []

    def count_epoch(losses, patience):
        epochs.append(len(losses))
        if epochs == [1, 2, 3, 4]:
            raise KeyboardInterrupt
        return True

    monkeypatch.setattr("sweeps.models.history.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(history, "is_best_epoch", count_epoch)
    with pytest.raises(KeyboardInterrupt):
        list(model.fit([training]))
    [resumed] = model.fit([training])
    assert epochs == [1, 2, 3, 4, 4, 5, 6]
    for curve, values in expected.curves.items():
        np.testing.assert_array_equal(resumed.curves[curve], values)


def test_lightning_module_keeps_its_steps_and_its_scores_are_balanced():
    dataset = create_table_dataset(size=600)
    training = dataset.take(np.flatnonzero((dataset.labels == 1) | (np.arange(600) % 10 == 0)))
    [fitted] = build_model("OwnSteps", batch_size=32).fit([training])
    log_odds = fitted.score(dataset.subjects) @ [-1, 1]
    assert len(fitted.curves["own_loss"]) == 6
    assert roc_auc_score(dataset.labels, log_odds) > 0.9
    assert np.mean(log_odds > 0) == pytest.approx(0.5, abs=0.08)


def test_callbacks_and_trainer_options_apply():
    stopper = {"_target_": "lightning.pytorch.callbacks.EarlyStopping", "monitor": "validation_loss", "min_delta": 9}
    callbacks = {
        "stop": stopper | {"patience": 1},
        "lr": {"_target_": "lightning.pytorch.callbacks.LearningRateMonitor"},
    }
    [fitted] = build_model(callbacks=callbacks).fit([create_table_dataset()])
    assert fitted.curves["lr-AdamW"].tolist() == pytest.approx([0.001] * 2)
    [fitted] = build_model(trainer={"max_steps": 20}).fit([create_table_dataset()])
    assert len(fitted.curves["train_loss"]) == 3


@pytest.mark.parametrize(
    ("arguments", "kind", "expected_message"),
    [
        ({"module": {"in_features": 7}}, "binary", r"shape \(8, 5\).*7x16"),
        ({"module": {"out_features": 2}}, "multiclass", r"returns \(8, 2\), and this label needs \(8, 3\)"),
        ({"module": {"widht": 2}}, "binary", "cannot be built.*widht"),
        ({"module": {"width": "${shape:channel_count}"}}, "binary", "needs model.input_type=volume"),
        ({"module": {"width": "${shape:features}"}}, "binary", "Did you mean feature_count"),
        ({"optimizer": {"_target_": "torch.optim.SGD", "betas": 1}}, "binary", "betas"),
        ({"module": {"_target_": "__main__.Net"}}, "binary", "Move it to a module's file"),
        ({"trainer": {"max_epochs": 3}}, "binary", "use model.epochs"),
        ({"name": "OwnSteps", "scheduler": COSINE}, "binary", "configures its own optimiser"),
        ({"name": "OwnSteps"}, "regression", "target size"),
    ],
)
def test_mistake_is_caught_by_the_trial_batch(arguments, kind, expected_message):
    with pytest.raises(InputError, match=expected_message):
        build_model(**arguments).check_fold(create_table_dataset(kind))


def test_random_values_outside_the_state_dict_are_restored():
    model = build_model("RandomFeatures", validation=0, optimizer={"_target_": "torch.optim.Adam", "lr": 0.02})
    dataset = create_table_dataset()
    for fitted in model.fit([dataset.take(np.arange(80), seed) for seed in range(3)]):
        assert roc_auc_score(dataset.labels, fitted.score(dataset.subjects) @ [-1, 1]) > 0.85


def test_weight_averaging_sets_the_final_weights():
    dataset, averaging = create_table_dataset(), {"_target_": "lightning.pytorch.callbacks.WeightAveraging"}
    [plain], [averaged] = (build_model(callbacks=c, batch_folds=False).fit([dataset]) for c in ([], [averaging]))
    assert not np.allclose(plain.score(dataset.subjects), averaged.score(dataset.subjects), atol=1e-3)


def test_module_that_vmap_cannot_trace_trains_one_fold_at_a_time():
    model, dataset = build_model("Branching"), create_table_dataset()
    assert "vmap cannot trace" in model.check_fold(dataset)
    assert build_model().check_fold(dataset) is None
    assert roc_auc_score(dataset.labels, next(model.fit([dataset])).score(dataset.subjects) @ [-1, 1]) > 0.7


@pytest.mark.usefixtures("untracked")
def test_own_module_is_searched_keyed_by_its_code_and_exported(work):
    (work.directory / "configs/model").mkdir(parents=True)
    (work.directory / "configs/model/tiny.yaml").write_text(YAML)
    (source := work.directory / "configs/tiny.py").write_text(SOURCE)
    data = write_noise_table(work.directory / "t.csv", signal=1)
    arguments = ["--config-dir", "configs", "model=tiny", *data, "cv.repeats=1"]
    work.train(*arguments, "search=random", "search.trials=2", "name=search")
    assert set(work.metrics()["winner"]) == {"model.module.width"}
    work.train(*arguments)
    source.write_text(f"# A comment.{SOURCE}")
    assert "not trained again" in work.train(*arguments)
    source.write_text(SOURCE.replace("ReLU", "Tanh"))
    assert "code has changed" in work.train(*arguments)
    assert "trust=tiny.Net" in work.run_expecting_error("export")
    work.run("export", "trust=tiny.Net")
    assert "trust=tiny.Net" in work.run_expecting_error("predict", data[0])
    work.run("predict", "--config-dir", "configs", "trust=tiny.Net", data[0], "out=new.csv")
    rows = read_csv("new.csv")
    assert roc_auc_score([row["label"] for row in rows], [float(row["score"]) for row in rows]) > 0.7


@pytest.mark.parametrize(
    "module",
    [
        {"_target_": "monai.networks.nets.DenseNet", "in_channels": "${shape:channel_count}", "block_config": [1, 1]}
        | {"out_channels": "${shape:output_count}", "init_features": 4, "growth_rate": 2},
        {"_target_": "monai.networks.nets.ResNet", "n_input_channels": "${shape:channel_count}", "block": "basic"}
        | {"num_classes": "${shape:output_count}", "layers": [1] * 4, "block_inplanes": [2] * 4},
    ],
    ids=["DenseNet", "ResNet"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_monai_network_works_unchanged(module, cohort):
    if not find_spec("monai"):
        pytest.skip("MONAI is not installed")
    node = {"_target_": "sweeps.models.torch_module.TorchModule", "_recursive_": False, "input_type": "volume"}
    model = instantiate(resolve_interpolations(node | {"module": module | {"spatial_dims": 3}, "epochs": 1}), "model.")
    training = cohort.create_dataset(["gmd", "lvc"], 0).take(np.arange(24))
    model.check_fold(training)
    [fitted] = model.fit([training])
    assert np.ptp(fitted.score(training.subjects) @ [-1, 1]) > 0
    assert all(item.values.any() for item in fitted.relevance(training).values())
