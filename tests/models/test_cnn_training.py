import dataclasses
import gc

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from sweeps.models.cnn import ConvolutionalNetwork, training
from sweeps.models.cnn.inputs import InputLoader
from sweeps.sets.splits import KFold

SMALL_SETTINGS = {"filters": "6-8", "learning_rate": 0.003}


def create_curves(epochs=100, previous=0.9, current=0.8, train=0.95):
    return {
        "validation_accuracy": [previous] * (epochs - 1) + [current],
        "validation_loss": [1.0] * epochs,
        "train_accuracy": [train] * epochs,
    }


@pytest.mark.parametrize("unmet_condition", [{"epochs": 99}, {"current": 0.9}, {"train": 0.9}, {"current": 0.75}])
def test_paper_stopping_rule_requires_all_four_conditions(unmet_condition):
    assert ConvolutionalNetwork().should_stop(create_curves())
    assert not ConvolutionalNetwork().should_stop(create_curves(**unmet_condition))
    assert not ConvolutionalNetwork(paper_stop=False).should_stop(create_curves())


def test_early_stopping_restores_best_weights(cohort):
    dataset = dataclasses.replace(cohort.create_dataset(["t1"], 0), labels=np.arange(60) // 2 % 2)
    [stopped] = ConvolutionalNetwork(**SMALL_SETTINGS, epochs=50, patience=2).fit([dataset])
    best_epoch = int(stopped.curves["validation_loss"].argmin())
    assert len(stopped.curves["validation_loss"]) == best_epoch + 3
    [shorter] = ConvolutionalNetwork(**SMALL_SETTINGS, epochs=best_epoch + 1).fit([dataset])
    np.testing.assert_array_equal(stopped.score(dataset.subjects), shorter.score(dataset.subjects))


def test_validation_rows_come_from_training_fold_and_are_excluded_from_batches(cohort):
    dataset = cohort.create_dataset(["gmd"], 0)
    for fold in KFold(folds=5, repeats=1).split(dataset):
        module = training.FoldTraining(
            ConvolutionalNetwork(**SMALL_SETTINGS, epochs=2), fold.select_training_set(dataset)
        )
        rows = module.training_set.subjects.rows
        trained_rows = {row for step in module.iterate_steps() for row in rows[step.indices]}
        assert 4 <= len(module.validation_indices) <= 6
        assert sorted([*trained_rows, *rows[module.validation_indices], *fold.test]) == list(range(60))


@pytest.mark.parametrize("augment", [False, True])
def test_fold_resumed_from_checkpoint_equals_uninterrupted_fold(augment, cohort, tmp_path, monkeypatch):
    model = ConvolutionalNetwork(**SMALL_SETTINGS, epochs=5, patience=9, augment=augment)
    dataset = cohort.create_dataset(["gmd"], 0)
    [uninterrupted] = model.fit([dataset])
    original_step, step_epochs = training.FoldTraining.training_step, []

    def fail_on_step_21(module, batch):
        step_epochs.append(module.epoch)
        if len(step_epochs) == 21:
            raise MemoryError
        original_step(module, batch)

    monkeypatch.setattr("sweeps.models.history.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(training.FoldTraining, "training_step", fail_on_step_21)
    with pytest.raises(MemoryError):
        list(model.fit([dataclasses.replace(dataset, scratch=tmp_path)]))
    [resumed] = model.fit([dataclasses.replace(dataset, scratch=tmp_path)])
    assert step_epochs[21] == step_epochs[20] == 3
    np.testing.assert_array_equal(resumed.score(dataset.subjects), uninterrupted.score(dataset.subjects))
    np.testing.assert_array_equal(resumed.curves["train_loss"], uninterrupted.curves["train_loss"])


@pytest.mark.parametrize(("features", "strides"), [(["t1", "gmd", "lvc"], (3, 1)), (["gmd"], (2, 2))])
def test_multiple_branches_and_other_strides_learn_simulated_effect(features, strides, cohort):
    dataset = cohort.create_dataset(features, 0)
    model = ConvolutionalNetwork(**SMALL_SETTINGS, epochs=20, conv_stride=strides[0], pool_stride=strides[1])
    [fitted] = model.fit([dataset.take(np.arange(40))])
    assert roc_auc_score(dataset.labels[40:], fitted.score(dataset.subjects)[40:] @ [-1, 1]) > 0.7


def test_finished_fold_releases_input_loader(cohort):
    gc.collect()
    gc.disable()
    try:
        next(ConvolutionalNetwork(filters="2", epochs=1).fit([cohort.create_dataset(["gmd"], 0)]))
        assert not [instance for instance in gc.get_objects() if type(instance) is InputLoader]
    finally:
        gc.enable()
