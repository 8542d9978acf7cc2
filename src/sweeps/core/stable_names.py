"""The names under which shipped classes and their fields are stored: in keys, run records, bundles and YAML files.

A stable name was the class's import path when it was first released, and never changes. To move or rename a class,
change its location here. To rename a field, give it `stored_as` with the former name.
`tests/core/test_stable_names.py` pins both.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

_UNMOVED_CLASSES = (
    "sweeps.bundle.calibration.ClassCalibration",
    "sweeps.bundle.calibration.ResidualCalibration",
    "sweeps.bundle.contents.ColumnsInput",
    "sweeps.bundle.contents.MapInput",
    "sweeps.bundle.fingerprints.Band",
    "sweeps.bundle.fingerprints.Fingerprints",
    "sweeps.bundle.fingerprints.WeakBand",
    "sweeps.config.reductions.AtlasSettings",
    "sweeps.core.blueprints.Blueprint",
    "sweeps.execution.cluster.Dask",
    "sweeps.execution.cluster.Slurm",
    "sweeps.execution.local.Local",
    "sweeps.models.Pipeline",
    "sweeps.models.FittedPipeline",
    "sweeps.models.RescaledModel",
    "sweeps.models.auto.Auto",
    "sweeps.models.boosting.FittedBoosting",
    "sweeps.models.boosting.GradientBoosting",
    "sweeps.models.classifier.Classifier",
    "sweeps.models.classifier.FittedClassifier",
    "sweeps.models.cnn.ConvolutionalNetwork",
    "sweeps.models.cnn.FittedNetwork",
    "sweeps.models.fusion.LateFusion",
    "sweeps.models.kernel.FittedKernelRidge",
    "sweeps.models.linear.Ridge",
    "sweeps.models.mlp.FittedPerceptron",
    "sweeps.models.mlp.Perceptron",
    "sweeps.models.principal.FittedLinear",
    "sweeps.models.reductions.FittedReduction",
    "sweeps.models.reductions.PrincipalProjection",
    "sweeps.models.reductions.PrincipalReduction",
    "sweeps.models.reductions.TransformerProjection",
    "sweeps.models.reductions.TransformerReduction",
    "sweeps.models.sae.FittedAutoencoder",
    "sweeps.models.sae.StackedAutoencoder",
    "sweeps.models.svm.SupportVectorMachine",
    "sweeps.models.torch_module.FittedModule",
    "sweeps.models.torch_module.TorchModule",
    "sweeps.models.torch_module.inputs.InputScaling",
    "sweeps.models.trees.Trees",
    "sweeps.sets.Relevance",
    "sweeps.sets.splits.Temporal",
    "sweeps.steps.adjustment.Adjustment",
    "sweeps.steps.adjustment.Effects",
    "sweeps.steps.adjustment.FittedAdjustment",
    "sweeps.steps.columns.ColumnScaling",
    "sweeps.steps.columns.FeatureSelection",
    "sweeps.steps.normalization.FittedNormalization",
    "sweeps.steps.normalization.Normalization",
    "sweeps.steps.pool.FittedPool",
    "sweeps.steps.pool.VoxelPool",
    "sweeps.steps.regions.FittedRegions",
    "sweeps.steps.regions.RegionMeans",
    "sweeps.steps.table.FittedTable",
    "sweeps.steps.table.RobustTableEncoding",
    "sweeps.steps.table.SmoothClipping",
    "sweeps.steps.table.TableEncoding",
)
LOCATIONS = {
    **{name: name for name in _UNMOVED_CLASSES},
    "sweeps.bundle.contents.Calibration": "sweeps.bundle.calibration.BinaryCalibration",
    "sweeps.bundle.contents.Usual": "sweeps.bundle.contents.FeatureStatistics",
    "sweeps.folds.Holdout": "sweeps.sets.splits.Holdout",
    "sweeps.folds.KFold": "sweeps.sets.splits.KFold",
    "sweeps.folds.Sites": "sweeps.sets.splits.Sites",
    "sweeps.models.auto.FittedBlend": "sweeps.models.ensemble.WeightedEnsemble",
    "sweeps.search.space.Choices": "sweeps.config.space.Choices",
    "sweeps.search.space.Range": "sweeps.config.space.Range",
    "sweeps.search.space.Search": "sweeps.config.space.Search",
    "sweeps.search.space.Stack": "sweeps.config.space.Stack",
}
_STABLE_NAMES = {location: name for name, location in LOCATIONS.items()}


def get_stable_name(target: Any) -> str:
    """Return the stored name of a class or function. For one that is not shipped, that is its import path."""
    location = f"{target.__module__}.{target.__qualname__}"
    return _STABLE_NAMES.get(location, location)


def get_location(name: str) -> str:
    """Return the current import path of the class or function with the stable name `name`."""
    return LOCATIONS.get(name, name)


def stored_as(name: str) -> dict[str, str]:
    """Return the `metadata` of a dataclass field that is stored under another `name` than its attribute's."""
    return {"stored_as": name}


def map_stored_fields(cls: Any) -> dict[str, str]:
    """Return the attribute names of a dataclass by their stored names."""
    return {field.metadata.get("stored_as", field.name): field.name for field in dataclasses.fields(cls)}


def convert_to_record(instance: Any) -> dict[str, Any]:
    """Return a dataclass's values by their stored names."""
    return {name: getattr(instance, attribute) for name, attribute in map_stored_fields(instance).items()}


def build_from_record[T](cls: type[T], record: Mapping[str, Any]) -> T:
    """Invert `convert_to_record`. Fields that an older format lacks take their defaults."""
    attributes = map_stored_fields(cls)
    return cls(**{attributes.get(name, name): value for name, value in record.items()})
