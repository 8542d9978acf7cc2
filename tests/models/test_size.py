import numpy as np
import pytest
import torch
from kit import create_dataset, create_table_source
from sklearn.ensemble import RandomForestClassifier

from sweeps.models.classifier import Classifier
from sweeps.models.linear import Ridge
from sweeps.models.mlp import Perceptron
from sweeps.models.size import count_parameters


@pytest.fixture
def fit_model():
    dataset = create_dataset(
        {"table": create_table_source(np.random.default_rng(0).random((40, 6)))}, np.arange(40) % 2
    )
    return lambda model: next(model.fit([dataset]))


def test_network_has_as_many_parameters_as_its_torch_equivalent(fit_model):
    reference = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Linear(5, 2))
    expected = sum(parameter.numel() for parameter in reference.parameters())
    assert count_parameters(fit_model(Perceptron(layers=(5,), epochs=1))) == count_parameters(reference) == expected


def test_linear_model_counts_weights_and_bias_and_forest_counts_nodes(fit_model):
    assert count_parameters(fit_model(Ridge())) == 7
    forest = fit_model(Classifier(RandomForestClassifier(3, max_depth=1)))
    assert count_parameters(forest) == 9
