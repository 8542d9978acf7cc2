"""Finds the scikit-learn regressor that corresponds to a classifier, so that one YAML serves every kind of label."""

__lazy_modules__ = ["sklearn.base"]

import inspect
from importlib import import_module
from typing import Any

from sklearn.base import is_classifier

from sweeps.core.errors import InputError


def convert_to_regressor(estimator: Any) -> Any:
    """Return `estimator`, or for a classifier its library's regressor, with the shared settings that were set."""
    if not hasattr(estimator, "fit") or not is_classifier(estimator):
        return estimator
    cls = type(estimator)
    name = cls.__name__.replace("Classifier", "Regressor").replace("SVC", "SVR")
    regressor_class = getattr(import_module(cls.__module__), name, cls)
    if regressor_class is cls:
        raise InputError(f"model._target_: {name} takes classes, and the label is a number. Name a regressor.")
    defaults, accepted = inspect.signature(cls).parameters, inspect.signature(regressor_class).parameters
    return regressor_class(
        **{
            key: convert_to_regressor(value)
            for key, value in estimator.get_params(False).items()
            if key in accepted
            and key != "class_weight"
            and (
                key not in defaults or value != defaults[key].default or key == "max_features"
            )  # whose defaults differ
        }
    )
