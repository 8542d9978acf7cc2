"""The summary at the top of the report page, generated from the runs' results."""

from dataclasses import dataclass

from sweeps.core.errors import format_count, join_with_and
from sweeps.report.context import ReportContext
from sweeps.results.formatting import (
    describe_covariates_baseline,
    format_interval,
    format_metric,
    format_permutation_test,
)
from sweeps.results.verdicts import (
    describe_adjustment,
    describe_balance,
    describe_blend,
    describe_role,
    describe_transfer,
    format_estimate,
    list_transfer_commands,
)
from sweeps.stats.metrics import METRICS
from sweeps.store.runs import Run


@dataclass(frozen=True)
class Answer:
    sentence: str
    robustness: str  # on covariate balancing, transfer and external validation
    commands: list[str]
    scores: list[tuple[str, str, str]]  # name, estimate, interval
    remarks: list[str]


def build_answer(context: ReportContext) -> Answer:
    """Return the report's opening sentence, main scores and remarks."""
    metrics, metric, classes = context.headline_metrics, context.group.scoring.default_metric, context.target.classes
    title, estimate = context.format_run_title(context.lead), context.estimate
    sentence_subject = f"The model, {title},"
    if context.selected.role != "exploratory":
        sentence_subject = f"The {context.selected.role} analysis, {title},"
    elif estimate.is_best:
        sentence_subject = f"The best of {format_count(estimate.candidate_count, 'configuration')}, {title},"
    if len(classes) == 2:
        action = f"told {classes[1]} from {classes[0]}"
    else:
        action = f"told {join_with_and(classes)} apart" if classes else f"predicted {context.target.name}"
    chance = context.group.scoring.get_chance(metrics)
    chance_text = "chance" if classes else "guessing the mean"
    chance_value = f"{chance:g}" if classes else format_metric(metrics, metric.name, 2, chance)
    worst, best = sorted(metric.sign * (bound - chance) for bound in metrics["intervals"][metric.name])
    if worst <= 0 <= best:
        verdict = f"The interval includes {chance_text}, {chance_value}."
    else:
        verdict = (
            f"That is {'better' if worst > 0 else 'worse'} than {chance_text}{'' if classes else f', {chance_value}'}."
        )
    sentence = (
        f"{sentence_subject} {action} with an {metric.label} of {format_metric(metrics, metric.name, 2)} (95% "
        f"interval {format_interval(metrics, metric.name)}). {verdict}"
    )
    scores = [
        (METRICS[name].label, format_metric(metrics, name, 2), format_interval(metrics, name))
        for name in dict.fromkeys([context.metric.name, context.group.scoring.balanced_name, *context.group.main_names])
        if name in metrics
    ]
    checks = context.group.find_transfer_checks(context.selected)
    robustness = [describe_balance(metrics, context.group.scoring), describe_transfer(checks)]
    commands = list_transfer_commands(checks, context.lead, context.format_short_id(context.lead))
    if own_results := _describe_own_transfer(context):
        robustness, commands = (
            robustness + list(own_results.values()),
            [c for c in commands if not any(f"cv={cv} " in c for cv in own_results)],
        )
    robustness += [
        f"In external validation on {format_count(validation.metrics['subjects'], 'subject')}, "
        f"its {metric.label} was {format_estimate(validation.metrics, metric.name)}."
        for run, validation in context.validations[:2]
        if run.id in (context.selected.id, context.lead.id) and metric.name in validation.metrics
    ]
    return Answer(sentence, " ".join(filter(None, robustness)), commands, scores, _build_remarks(context))


def _describe_own_transfer(context: ReportContext) -> dict[str, str]:
    """Return a sentence for each scheme, of sites or of time, under which the leading model was evaluated too."""

    def strip_scheme(run: Run) -> dict[str, str]:
        return {
            k: v for k, v in run.params.items() if k not in ("data.site", "data.date") and k.partition(".")[0] != "cv"
        }

    metric, phrases = (
        context.group.scoring.default_metric,
        {"sites": "With sites left out", "temporal": "Forward in time"},
    )
    return {
        scheme: f"{phrases[scheme]}, this model's own is {format_estimate(run.metrics, metric.name)}."
        for group in context.study_groups[1:]
        for run in group.scored_runs
        if (scheme := run.params["cv"]) in phrases
        and group.train_fraction == 1
        and strip_scheme(run) == strip_scheme(context.lead)
    }


def _build_remarks(context: ReportContext) -> list[str]:
    remarks, metrics = [], context.headline_metrics
    remarks.append(describe_role(context.selected, context.estimate))
    if candidate_count := context.estimate.candidate_count:
        caveat = ", which here is approximate" if context.group.is_correction_approximate else ""
        scope = (
            ""
            if context.estimate.is_best
            else f" of {candidate_count}, and stand in for this run's own, which are better"
        )
        remarks.append(
            f"These figures are corrected for picking the best{scope}{caveat}. "
            f"Its raw {context.metric.inline_label} was {format_metric(context.lead.metrics, context.metric.name, 2)}."
        )
    if context.selected.declaration != "first" and (removed_count := context.group.removed):
        remarks.append(
            f"The correction leaves out {format_count(removed_count, 'run')} removed from the experiment, "
            "so it is too small."
        )
    if unfinished_notice := context.group.describe_unfinished_runs():
        remarks.append(unfinished_notice)
    if context.splits:
        remarks.append(
            f"They are for the split with {context.group.describe_scheme()}, which was not chosen by its score."
        )
    if differences := [
        difference for difference in context.differences if difference.first == 0 and not context.requested_runs
    ]:
        significant_count = sum(
            difference.adjusted_p < 0.05 and context.metric.sign * difference.estimate > 0 for difference in differences
        )
        better_count = sum(d.adjusted_p < 0.05 and context.metric.sign * d.estimate < 0 for d in differences)
        others = (
            context.format_run_title(context.compared_runs[1])
            if len(differences) == 1
            else f"the {len(differences)} other models and feature types, each at its best"
        )
        if better_count:
            verdict = "is clearly worse than" + (f" {better_count} of" if differences[1:] else "")
        elif not significant_count:
            verdict = "cannot be told apart from"
        elif significant_count < len(differences):
            verdict = f"is clearly better than {significant_count} of"
        else:
            verdict = "is clearly better than"
        remarks.append(f"It {verdict} {others}.")
    remarks += [describe_adjustment(context.group, context.lead), describe_blend(context.lead)]
    if baseline := context.group.covariates_only:
        remarks.append(describe_covariates_baseline(metrics, baseline))
    remarks += [curve.describe_trend() for curve in context.learning_curves[:1]]
    if "pooled_auc" in context.lead.metrics:
        remarks.append(
            "The AUC is the mean within the sites or periods left out. "
            f"Pooled over them it is {context.lead.metrics['pooled_auc']:.2f}."
        )
    tested_runs = [run for run in (context.lead, *context.ranked) if "permutation_test" in run.metrics]
    for run in tested_runs[:1]:
        subject = "" if run is context.lead else f" {context.format_run_title(run)} has"
        remarks.append(f"Against chance,{subject} {format_permutation_test(run.metrics['permutation_test'])}.")
    if context.lead.metrics.get("one_class"):
        remarks.append("This model puts nearly everyone in one class, so its accuracy means little.")
    return list(filter(None, remarks))
