"""Describes a run's features, steps and model in words."""

from pathlib import PureWindowsPath

from sweeps.core.errors import format_count, format_list
from sweeps.core.targets import Target
from sweeps.sets import TABLE, Grid
from sweeps.store.runs import Run

_MODEL_TEMPLATES = {
    "sae": (
        "a stacked sparse autoencoder as in Vyškovský et al. 2022 (layers {layers}; L2 {l2}, sparsity weight "
        "{sparsity_weight}, target activation "
        "{sparsity}), trained by scaled conjugate gradient (Møller 1993): {pretrain_epochs} epochs for each layer, "
        "up to "
        "{softmax_epochs} for the output layer, and up to {finetune_epochs} of fine-tuning"
    ),
    "cnn3d": (
        "a 3D convolutional network as in Vyškovský et al. 2022 "
        "(blocks of 3×3×3 convolution at stride {conv_stride}, batch normalisation, "
        "ReLU and "
        "max-pooling at stride {pool_stride}, with {filters} filters; a dense layer of {dense}; dropout {dropout}), "
        "trained by Adam at {learning_rate} in batches of {batch_size} for up to {epochs} epochs"
    ),
    "mlp": (
        "a multilayer perceptron (ReLU layers {layers}; dropout {dropout}; weight decay {weight_decay}), "
        "trained by Adam "
        "at {learning_rate} in batches of {batch_size} for up to {epochs} epochs"
    ),
    "linear": "a ridge model (penalty {penalty})",
    "svm": "a support vector machine ({kernel} kernel; C {c})",
    "forest": "a random forest of {n_estimators} trees (Breiman 2001)",
    "gradient_boosting": (
        "the average of four LightGBM models (Ke et al. 2017; {n_estimators} trees of {num_leaves} leaves; learning "
        "rate "
        "{learning_rate}), each trained on three quarters of the training set"
    ),
    "subspace": "a random-subspace ensemble of {n_estimators} linear support vector machines",
    "auto": (
        "a blend of a ridge model, a Gaussian kernel ridge model and four LightGBM models of {trees} trees (Ke et al. "
        "2017); for maps, a second ridge model and the last two used means of 6 mm blocks. Penalties and blend "
        "weights were fitted to held-out predictions within each training set"
    ),
}


_OPTIMISER_KEYS = ("optimizer", "scheduler")
_RANK_TESTS = {"binary": "Mann-Whitney", "multiclass": "Kruskal-Wallis", "regression": "Spearman"}


def _describe_object(params: dict[str, str], name: str) -> str:
    """Return the class and arguments of the nested object `name`, or ""."""
    values = {key.removeprefix(f"{name}."): value for key, value in params.items() if key.startswith(f"{name}.")}
    target = values.pop("_target_", "")
    return f"{target} ({format_list((f'{k} = {v}' for k, v in values.items()), 20)})" if values else target


def describe_model(run: Run) -> str:
    params = {key.removeprefix("model."): value for key, value in run.params.items() if key.startswith("model.")}
    if len(names := run.params["model"].split(",")) > 1:
        return f"chosen, with its settings, among {format_list(names)} within each training set"
    template = _MODEL_TEMPLATES.get(run.params["model"])
    if "input_type" in params:
        template = "{network}, trained by {optimiser} in batches of {batch_size} for up to {epochs} epochs"
        params |= {"network": _describe_object(params, "module") or "one linear layer"}
        params["network"] += " (Peng et al. 2021)" if run.params["model"] == "sfcn" else ""
        params |= {"optimiser": " with ".join(filter(None, (_describe_object(params, key) for key in _OPTIMISER_KEYS)))}
    if template is None:
        arguments = format_list((f"{key} = {value}" for key, value in params.items()), 20)
        return f"{run.settings['model']['_target_']} ({arguments or 'defaults'})"
    text = template.format_map(
        {key: "tuned within each training set" if value == "null" else value for key, value in params.items()}
    )
    if (
        params.get("paper_stop") == "true"
        and "accuracy" in run.metrics
        and ("searched" in params.values() or int(params["min_epochs"]) < int(params["epochs"]))
    ):
        text += (
            f", stopping after at least {params['min_epochs']} epochs once validation accuracy fell while "
            "above 75% with training accuracy above 90%"
        )
    if params.get("patience", "null") != "null":
        text += (
            f", stopping after {params['patience']} epochs without a lower validation loss and keeping the best weights"
        )
    if float(params.get("validation", 0) if params.get("validation") != "searched" else 0):
        text += f", with {float(params['validation']):.0%} of each training set kept for validation"
    if params.get("augment") == "true":
        text += ", with inputs shifted and scaled at random"
    return text


def describe_features(run: Run) -> str:
    parts = [
        format_count(record["columns"], "table column")
        if name == TABLE
        else f"{name.upper()} maps ({Grid.from_record(record)}"
        + (
            f", of which {record['voxels']:,} in the mask {PureWindowsPath(run.params.get('data.mask', '')).name}"
            if record["voxels"] < Grid.from_record(record).size
            else ""
        )
        + (f", smoothed at {float(run.params['data.smooth_mm']):g} mm FWHM" if "data.smooth_mm" in run.params else "")
        + (", to which they were averaged down" if "data.voxel_mm" in run.params else "")
        + ")"
        for name, record in run.features.items()
    ]
    return " and ".join(parts)


def describe_steps(run: Run, target: Target) -> list[str]:
    params, steps = run.params, []
    if divisor := params.get("data.normalize"):
        steps.append(
            "each map was divided by its mean" if divisor == "global" else f"measures were divided by {divisor}"
        )
    if TABLE in run.features:
        imputation = (
            "the median (categories: the most frequent value)"
            if params["table.impute"] == "median"
            else "the most frequent value"
        )
        encoding = "one-hot" if params["table.encoding"] == "onehot" else "label"
        robust_scaling = (
            "centred by their median, scaled by their interquartile range and smoothly clipped (Holzmüller et al. 2024)"
        )
        scaling = robust_scaling if params.get("table.scaling") == "robust" else "standardised"
        steps.append(f"gaps were filled with {imputation}, categories were {encoding} encoded, and numbers {scaling}")
        if params["table.max_correlation"] != "null":
            steps.append(
                f"columns correlating above {params['table.max_correlation']} with an earlier one were dropped"
            )
    if "reduction.atlas" in params:
        steps.append(f"each map was averaged within the regions of {params['reduction.atlas']}")
    if "harmonize" in params:
        steps.append(
            "site effects were removed by ComBat (Johnson et al. 2007) without the labels, leaving any unseen site "
            "unadjusted"
        )
    if "confounds" in params:
        steps.append(f"{params['confounds'].strip('[]').replace(',', ', ')} were regressed out by least squares")
    if params.get("pool", "all") != "all":
        size = "a searched number of" if params["pool"] == "searched" else f"the {int(params['pool']):,}"
        steps.append(f"{size} voxels of each map with the smallest {_RANK_TESTS[target.kind]} p-values were kept")
    if params.get("reduction") == "pca":
        steps.append(f"up to {params['reduction.n_components']} principal components were kept")
    elif "reduction" in params and "reduction.atlas" not in params:
        steps.append(f"the features were transformed by {run.settings['reduction']['_target_']}")
    if "fusion" in params:
        steps.append("a model was fitted for each feature, and their scores were blended with weights from inner folds")
    return steps
