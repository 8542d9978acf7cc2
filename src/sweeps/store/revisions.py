"""The revisions of shipped steps and models, which stand for their code in the keys of stored folds.

Increment a revision whenever its results change by more than rounding, and those of the models that are built on it.
`tests/store/test_revisions.py` holds golden scores for each.
"""

REVISIONS = {
    "sweeps.models.auto.Auto": 3,
    "sweeps.models.boosting.GradientBoosting": 2,
    "sweeps.models.classifier.Classifier": 2,
    "sweeps.models.cnn.ConvolutionalNetwork": 1,
    "sweeps.models.fusion.LateFusion": 2,
    "sweeps.models.linear.Ridge": 1,
    "sweeps.models.mlp.Perceptron": 2,
    "sweeps.models.reductions.PrincipalReduction": 1,
    "sweeps.models.reductions.TransformerReduction": 1,
    "sweeps.models.sae.StackedAutoencoder": 1,
    "sweeps.models.sfcn.SFCN": 1,
    "sweeps.models.svm.SupportVectorMachine": 2,
    "sweeps.models.torch_module.TorchModule": 1,
    "sweeps.steps.adjustment.Adjustment": 1,
    "sweeps.steps.normalization.Normalization": 1,
    "sweeps.steps.pool.VoxelPool": 1,
    "sweeps.steps.regions.RegionMeans": 1,
    "sweeps.steps.table.RobustTableEncoding": 1,
    "sweeps.steps.table.TableEncoding": 1,
}
