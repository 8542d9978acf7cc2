"""Sentences on whether a result holds, which the terminal, MLflow and the report share."""

from collections.abc import Mapping, Sequence
from typing import Any

from sweeps.core.errors import format_list, format_override, join_with_and
from sweeps.results.formatting import format_interval, format_metric, format_number
from sweeps.results.groups import Estimate, Group
from sweeps.stats.comparisons import compare_configurations
from sweeps.stats.metrics import COVARIATE_BALANCED, METRICS, Metric
from sweeps.stats.scoring import Scoring
from sweeps.store.runs import Run

_PART_NOUNS = {"site": "site", "date": "period"}
_DECLARATIONS = {
    "late": "It was declared primary after other results for this cohort existed",
    "search": "It is a search",
    "promoted": "It was promoted to primary after its score was known",
    "promoted sensitivity": "It was promoted from a sensitivity analysis after its score was known",
}
_ADJUSTMENT_KEYS = {"confounds", "harmonize"}


def format_estimate(metrics: Mapping[str, Any], name: str) -> str:
    return f"{format_metric(metrics, name, 2)} ({format_interval(metrics, name)})"


def format_difference(difference: float, interval: Sequence[float], metrics: Mapping[str, Any], name: str) -> str:
    estimate, low, high = (
        format_metric(metrics, name, decimals, value)
        for value, decimals in [(difference, 3), (interval[0], 2), (interval[1], 2)]
    )
    return f"{'+' if difference >= 0 else ''}{estimate} ({low} to {high})"


def beats_chance(metrics: Mapping[str, Any], metric: Metric, chance: float) -> bool:
    return min(metric.sign * (bound - chance) for bound in metrics["intervals"][metric.name]) > 0


def describe_balance(metrics: Mapping[str, Any], scoring: Scoring) -> str:
    """Return what balancing the covariates shows, or "" if there are none."""
    if not (balanced := metrics.get(COVARIATE_BALANCED)):
        return ""
    names, metric = join_with_and(balanced["covariates"]), METRICS[scoring.balanced_name]
    if balanced["score"] is None:
        cause = f"The classes hardly overlap in {names}" if "auc" in metrics else f"The label follows from {names}"
        return f"{cause}, so there is no balanced score: the result cannot be separated from that."
    estimate = format_estimate(metrics, metric.name)
    finding = f"with {names} balanced, the AUC is {estimate}"
    if "auc" not in metrics:
        finding = f"given {names}, predictions and label correlate {estimate}"
    if beats_chance(metrics, metric, scoring.balanced_chance):
        return f"It survives covariate balancing: {finding}."
    if beats_chance(metrics, scoring.default_metric, scoring.get_chance(metrics)):
        return f"It does not clearly survive covariate balancing: {finding}, which is within chance."
    return f"{finding[0].upper()}{finding[1:]}, which is not clearly above chance."


def list_transfer_falls(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {column: check for column, check in metrics.get("leave_group_out", {}).items() if check["falls"]}


def describe_transfer(checks: Mapping[str, Mapping[str, Any]]) -> str:
    """Return a sentence for each of the transfer `checks`, which are by column."""
    sentences = []
    for column, check in checks.items():
        noun = _PART_NOUNS[check["role"]]
        if check["score"] is None:
            sentences.append(f"Transfer to a new {noun} cannot be checked, as too few {noun}s can be scored alone.")
            continue
        metric = METRICS[check["metric"]]
        scale = check["score"] if metric.high > 1 else 1
        reference, score, low, high = (
            format_number(v, 2, scale) for v in (check["reference_score"], check["score"], *check["interval"])
        )
        verdict = f"Performance falls in a new {noun}" if check["falls"] else f"There is no clear fall in a new {noun}"
        source = "" if column.lower() == noun else f' of "{column}"'
        sentences.append(
            f"{verdict}: a linear model's {metric.label} within {noun}s is {reference} in ordinary folds, and {score} "
            f"({low} to {high}) with each {noun}{source} left out."
        )
    return " ".join(sentences)


def list_transfer_commands(checks: Mapping[str, Mapping[str, Any]], run: Run, run_id: str) -> list[str]:
    """Return the commands that evaluate `run` as each of the `checks` that fell did, unless it was already."""
    schemes = {"site": "sites", "date": "temporal"}
    grouping = [format_override("cv.group", run.params["cv.group"])] if "cv.group" in run.params else []
    return [
        " ".join(
            [
                f"sweeps train rerun={run_id} cv={scheme}",
                format_override(f"data.{check['role']}", column),
                *grouping,
                "analysis_role=sensitivity",
            ]
        )
        for column, check in checks.items()
        if check["falls"] and (scheme := schemes[check["role"]]) != run.params["cv"]
    ]


def describe_role(run: Run, estimate: Estimate) -> str:
    """Return why a primary analysis is or is not corrected for selection, or "" for another."""
    if run.role != "primary":
        return ""
    if run.declaration == "first":
        return "It was declared primary before any other result for this cohort existed, so it needs no correction."
    has_effect = estimate.candidate_count or "search" in run.kind
    outcome = (
        "so it keeps the correction for selection"
        if has_effect
        else (
            "and may be optimistic: no stored run on these folds lowers it, but earlier runs that were removed, or "
            "had other folds, cannot be corrected for"
        )
    )
    return f"{_DECLARATIONS[run.declaration]}, {outcome}."


def describe_blend(run: Run) -> str:
    """Return the members of an ensemble with their mean weights, or ""."""
    members = sorted(run.metrics.get("blend", {}).items(), key=lambda item: -item[1]["weight"])
    shares = [f"{name} ({entry['weight']:.0%})" for name, entry in members]
    return f"{run.params['model']} blended {join_with_and(shares)}, on average over the folds." if shares else ""


def describe_adjustment(group: Group, lead: Run) -> str:
    """Return what `confounds=` or `harmonize=` changed, for `lead` or else the best run with such a twin, or ""."""

    def strip_adjustment(run: Run) -> dict[str, str]:
        return {key: value for key, value in run.params.items() if key not in _ADJUSTMENT_KEYS and key != "data.site"}

    runs = [
        run for run in (lead, *group.scored_runs) if run.id in group.predictions and group.metric.name in run.metrics
    ]
    for run in runs:
        twins = {other.id: other for other in runs if strip_adjustment(other) == strip_adjustment(run)}.values()
        unadjusted = next((twin for twin in twins if not _ADJUSTMENT_KEYS & twin.params.keys()), None)
        if unadjusted and (adjusted := [twin for twin in twins if twin is not unadjusted]):
            return " ".join(_compare_twins(unadjusted, twin, group) for twin in adjusted[:3])
    return ""


def _compare_twins(unadjusted: Run, adjusted: Run, group: Group) -> str:
    metric, confounds = group.metric, adjusted.params.get("confounds", "").strip("[]").split(",")
    actions = [f"regressing out {join_with_and(confounds)}"] if any(confounds) else []
    actions += ["removing site effects by ComBat"] if "harmonize" in adjusted.params else []
    [difference] = compare_configurations(
        [group.predictions[adjusted.id], group.predictions[unadjusted.id]], [(0, 1)], metric
    )
    before, after = (format_metric(run.metrics, metric.name, 2) for run in (unadjusted, adjusted))
    return (
        f"For {adjusted.params['model']}, {format_list(actions)} took the {metric.inline_label} from {before} to "
        f"{after}: "
        f"{format_difference(difference.estimate, difference.interval, adjusted.metrics, metric.name)}, which is "
        f"{'beyond' if difference.p < 0.05 else 'within'} noise."
    )
