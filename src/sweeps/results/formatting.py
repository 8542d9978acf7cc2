"""Formats run titles and scores for the terminal, MLflow, Optuna and reports."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sweeps.core.errors import format_count, join_with_and
from sweeps.core.targets import Target
from sweeps.stats.metrics import METRICS, Metric
from sweeps.store.runs import Run

STACK_KEYS = ("model.layers", "model.filters")
STACK_PARAMS = ("depth", "first_width", "last_width")
_MAIN_KEYS = ("model", "features", "pool", "model.layers", "model.filters")
_TEXT_KEY = re.compile(r"data\.(?!voxel_mm|smooth_mm).*|model|features|confounds|cv\.group|search\.space")
_TITLE_OVERRIDE_KEYS = (
    "confounds",
    "harmonize",
    "cv",
    "seed",
    "data.voxel_mm",
    "data.smooth_mm",
    "data.columns",
    "data.exclude",
    "cv.train_fraction",
)


def find_distinguishing_keys(runs: Sequence[Run]) -> list[str]:
    """Return the keys that distinguish `runs`: the main keys, and any whose value differs within a model."""
    keys = list(dict.fromkeys(key for run in runs for key in run.params))
    models = {run.params["model"] for run in runs}

    def has_multiple_values(key: str) -> bool:
        scopes = models if key.startswith("model.") else [None]
        value_sets = [{run.params.get(key) for run in runs if model in (None, run.params["model"])} for model in scopes]
        return any(
            len(values - {None} if key.startswith(("table.", "reduction.")) else values) > 1 for values in value_sets
        )

    ignored_prefixes: tuple[str, ...] = (
        "data.table",
        "data.images",
        "data.drop",
        "data.where",
        "data.id",
        "data.sheet",
        "search.",
    )
    ignored_prefixes += ("data.site", "data.age", "data.sex", "data.date")
    return [key for key in _MAIN_KEYS if key in keys] + [
        key
        for key in keys
        if key not in _MAIN_KEYS and not key.startswith(ignored_prefixes) and has_multiple_values(key)
    ]


def format_title(run: Run, keys: Sequence[str] | None = None) -> str:
    """Return a title such as `sae gmd pool=1000 layers=500-50` from the run's values of `keys`.

    `keys` defaults to the main keys and the overrides in the run's command.
    """
    if keys is None:
        override_keys = [
            key for key in run.settings["typed"] if key in _TITLE_OVERRIDE_KEYS or key.startswith(("model.", "table."))
        ]
        keys = list(dict.fromkeys([*_MAIN_KEYS, *override_keys]))
    params = [(key, format_param(run, key)) for key in keys if run.params.get(key, "searched") != "searched"]
    words = [
        value if key in ("model", "features") else f"{key.removeprefix('model.')}={value}" for key, value in params
    ]
    if "search" in run.kind:
        words.append(run.kind)
    return " ".join(words)


def format_named_title(run: Run, keys: Sequence[str] | None = None) -> str:
    """Return `format_title`, after the name that a user gave the run in MLflow, if any."""
    return ": ".join(filter(None, [run.edits.get("name"), format_title(run, keys)]))


def format_param(run: Run, key: str) -> str:
    """Return the run's value of `key`, with a file as its name alone."""
    value = run.params.get(key, "–")
    return re.split(r"[/\\]", value)[-1] if key == "data.mask" else value


def format_number(value: float, decimals: int = 3, scale: float = 1.0) -> str:
    """Return `value` with `decimals` for a `scale` from 0.1 to 10, and as many significant digits for another."""
    exponent = math.floor(math.log10(abs(scale))) if scale and math.isfinite(scale) else 0
    return f"{value:z.{max(0, decimals - exponent - (exponent < 0))}f}"


def format_metric(metrics: Mapping[str, Any], name: str, decimals: int = 3, value: float | None = None) -> str:
    """Return `value`, by default `metrics[name]`, at the precision of that metric."""
    has_units = name not in METRICS or METRICS[name].high > 1
    return format_number(metrics[name] if value is None else value, decimals, metrics[name] if has_units else 1)


def format_interval(metrics: Mapping[str, Any], name: str, separator: str = " to ") -> str:
    return separator.join(format_metric(metrics, name, 2, bound) for bound in metrics["intervals"][name])


def format_with_interval(metrics: Mapping[str, Any], name: str) -> str:
    if name not in metrics or name not in metrics.get("intervals", ()):
        return format_metric(metrics, name) if name in metrics else "–"
    separator = " to " if metrics["intervals"][name][0] < 0 else "–"
    return f"{format_metric(metrics, name)} ({format_interval(metrics, name, separator)})"


def format_score(metrics: Mapping[str, Any], metric: Metric) -> str:
    return f"{metric.inline_label} {format_with_interval(metrics, metric.name)}"


def tabulate_levels(
    levels: Mapping[str, Mapping[str, Any]], target: Target, names: Sequence[str], heading: str
) -> list[list[str]]:
    """Return a table, with its header row, of the subjects and the metrics `names` in each of `levels`."""
    classes = [target.classes[label] for label in target.display_order] if target.classes else ["Subjects"]
    rows = [[heading, *classes, *(METRICS[name].label for name in names)]]
    for level, metrics in levels.items():
        counts = metrics.get("class_counts") or [metrics["controls"], metrics["cases"]]
        scores = (format_with_interval(metrics, name) for name in names)
        rows.append([level, *(f"{counts[label]:,}" for label in target.display_order), *scores])
    return rows


def format_permutation_test(test: Mapping[str, Any]) -> str:
    suffix = ", the least that so few can give" if test["p"] * (1 + test["permutations"]) < 1.5 else ""
    return f"p = {test['p']:.3g} from {format_count(test['permutations'], 'permutation')}{suffix}"


def is_explained_by_covariates(metrics: Mapping[str, Any], covariates_only: Mapping[str, Any]) -> bool:
    """Return whether age, sex and site alone score well enough to explain the score in `metrics`."""
    if "mae" in metrics:
        return covariates_only["mae"] <= min(0.97 * metrics["dummy_mae"], metrics["intervals"]["mae"][1])
    best_auc = max([covariates_only["auc"], *covariates_only.get("singly", {}).values()])
    return best_auc >= max(0.6, metrics["intervals"]["auc"][0])


def describe_covariates_baseline(metrics: Mapping[str, Any], covariates_only: Mapping[str, Any]) -> str:
    """Return a sentence on the baseline. In matched groups its AUC falls below 0.5, which is no more than chance."""
    names, name = join_with_and(covariates_only["covariates"]), "mae" if "mae" in metrics else "auc"
    score = covariates_only[name]
    beats_chance = score < metrics["dummy_mae"] if name == "mae" else score >= 0.5
    outcome = f"reached an {METRICS[name].label} of {format_metric(covariates_only, name, 2)}"
    outcome = outcome if beats_chance else "did no better than chance"
    if (best := covariates_only.get("best_covariates")) and beats_chance and best != covariates_only["covariates"]:
        outcome += f" (by {join_with_and(best)} only)"
    covariate_notes = [
        f" By itself, {covariate} has an AUC of {covariate_auc:.2f} in this cohort."
        for covariate, covariate_auc in covariates_only.get("singly", {}).items()
        if covariate_auc >= max(0.6, score + 0.02)
    ]
    caveat = " The features may add nothing to that." if is_explained_by_covariates(metrics, covariates_only) else ""
    return f"A model of {names} alone {outcome} on the same folds.{''.join(covariate_notes)}{caveat}"


def parse_numeric_params(params: Mapping[str, str]) -> dict[str, int | float | str]:
    """Return `params` with numeric values parsed, so that plots show trends.

    A list of layer widths becomes `depth`, `first_width` and `last_width`.
    """
    values: dict[str, int | float | str] = {}
    for key, text in params.items():
        if key in STACK_KEYS and re.fullmatch(r"\d+(-\d+)*", text):
            widths = [int(width) for width in text.split("-")]
            values |= dict(zip(STACK_PARAMS, (len(widths), widths[0], widths[-1]), strict=True))
        else:
            values[key] = _parse_number(text)
    return values


def parse_params(params: Mapping[str, str]) -> dict[str, int | float | str | None]:
    """Return `params` as JSON values. Names, labels and layer widths stay text."""
    constants = {"null": None, "true": True, "false": False}
    return {
        key: text if _TEXT_KEY.fullmatch(key) or key in STACK_KEYS else constants.get(text, _parse_number(text))
        for key, text in params.items()
    }


def _parse_number(text: str) -> int | float | str:
    if not re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", text):
        return text
    return int(text) if text.lstrip("-").isdigit() else float(text)


def format_settings(settings: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def format_importances(fractions: Mapping[str, float]) -> str:
    return ", ".join(f"{key} {fraction:.0%}" for key, fraction in fractions.items())


def format_objective(name: str, value: float) -> str:
    return f"{value:,.0f}" if name == "parameter_count" else format_metric({name: value}, name)


def count_trials(search_run: Run) -> int:
    """Return the number of trials of a search, or of each study of a nested one."""
    return search_run.search["asked"][0] if search_run.kind == "nested search" else len(search_run.search["trials"])


def tabulate_choices(choices: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Return a header and a row for each outer fold of a nested search. Its models may have different keys."""
    keys = list(dict.fromkeys(key for choice in choices for key in choice))
    rows = [[choice.get(key, "") for key in keys] for choice in choices]
    return [keys, *([f"{value:.3f}" if isinstance(value, float) else str(value) for value in row] for row in rows)]
