"""The Methods text, generated from the runs' settings and results."""

from collections import Counter

from sweeps.core.errors import format_count, format_list, join_with_and
from sweeps.report.blocks import Section, Text
from sweeps.report.context import ReportContext
from sweeps.report.pipelines import describe_features, describe_model, describe_steps
from sweeps.results.formatting import count_trials, find_distinguishing_keys, format_param
from sweeps.results.verdicts import describe_role
from sweeps.sets import TABLE
from sweeps.stats.differences import PERMUTATION_COUNT
from sweeps.stats.metrics import COVARIATE_BALANCED, METRICS

OUTPUTS = {
    "binary": "Scores are class-balanced log-odds, and positive ones count as the positive class.",
    "multiclass": (
        "Scores are class-balanced log-probabilities, and the highest gives the class. The AUC is the mean over "
        "pairs of "
        "classes (Hand and Till 2001)."
    ),
    "regression": "The label was standardised within each fold, and predictions are in its own units.",
}


def describe_exclusions(context: ReportContext) -> str:
    counts = [f"{count:,} ({reason})" for reason, count in context.cohort_metadata.set_aside.items()]
    return f"Set aside before any training: {join_with_and(counts)}." if counts else ""


def _describe_data(context: ReportContext) -> str:
    cohort, data = context.cohort_metadata, context.lead.settings["data"]
    outcome = f'The outcome was the column "{cohort.label_name}".' if cohort.label_name else ""
    sentences = [f"We studied {cohort}.", outcome, describe_exclusions(context)]
    if linked_count := len(cohort.group_ids) - len(set(cohort.group_ids)):
        sentences.append(f"{format_count(linked_count, 'row')} shared a person or group with another, or seemed to.")
    sentences.append(f"The predictors were {describe_features(context.lead)}.")
    if TABLE in context.lead.features:
        sentences.append(f"The columns were {format_list(cohort.columns, 12)}.")
        sentences += (
            [f"Columns matching {format_list(_as_list(data['exclude']), 30)} were left out."]
            if data.get("exclude")
            else []
        )
    if data.get("missing"):
        sentences.append(f"Values of {format_list(_as_list(data['missing']))} were read as missing.")
    return " ".join(filter(None, sentences))


def _as_list(value: str | list[str]) -> list[str]:
    return value if isinstance(value, list) else [value]


def describe_validation(context: ReportContext) -> str:
    stratified = "" if context.lead.params["cv"] in ("sites", "temporal") else "stratified, "
    grouping_note = (
        ", with the rows of one person or group kept on one side"
        if len(set(context.cohort_metadata.group_ids)) < len(context.cohort_metadata.group_ids)
        else ""
    )
    return (
        f"{context.group.describe_scheme()} ({stratified}{format_count(context.lead.metrics['repeats'], 'repeat')}, "
        f"seed {context.lead.params['seed']}){grouping_note}"
    )


def _describe_statistics(context: ReportContext) -> str:
    inflation_note = (
        f", with the repeats' mean standard error multiplied by {context.group.scoring.cross_validation_factor:.3g} to "
        "allow for shared training sets"
        if context.get_predictions(context.lead).cross_validated
        else ""
    )
    text = (
        f"{OUTPUTS[context.target.kind]} Metrics were computed over each "
        "repeat's pooled held-out predictions and then averaged. "
        f"95% intervals come from up to 1,000 bootstrap resamples of subjects{inflation_note}."
    )
    if "pooled_auc" in context.lead.metrics:
        text += " The AUC is the mean of the sites' or periods' own, weighted by their sizes."
    if context.group.estimate:
        text += (
            " The best configuration's scores were corrected for its selection by bootstrap bias correction "
            "(Tsamardinos et al. 2018), each configuration with the repeats that it had."
        )
    if context.differences:
        text += (
            f" Configurations were compared by resampling their paired difference in {context.metric.inline_label}, "
            "with Holm's correction (Holm 1979)."
        )
    if any("permutation_test" in run.metrics for run in context.group.scored_runs):
        strata_note = " within sites" if "site" in context.cohort_metadata.covariates else ""
        text += (
            f" Tests against chance permuted the labels{strata_note} "
            "and repeated every step, the drawing of folds included."
        )
    return text


def describe_configurations(context: ReportContext) -> str:
    model_counts = Counter(run.params["model"] for run in context.ranked)
    text = (
        f"We evaluated {format_count(len(context.ranked), 'configuration')} "
        f"({format_list(f'{count} {name}' for name, count in model_counts.items())})."
    )
    for run in (run for run in context.group.runs if "search" in run.kind and run.metrics and not run.superseded):
        scope = "inside each outer fold" if run.kind == "nested search" else "on these folds"
        sampler = {"tpe": "TPE", "gp": "Gaussian-process", "cmaes": "CMA-ES"}.get(
            name := run.params["search.sampler"], name
        )
        text += (
            f" A {sampler} search of {format_count(count_trials(run), 'trial')} over "
            f"{run.params['model']} optimised {METRICS[run.metric].inline_label} {scope} (Optuna; Akiba et al. 2019)."
        )
        if any(trial["state"] == "pruned" for trial in run.search["trials"]):
            text += (
                " By successive halving (Jamieson and Talwalkar 2016), only the best trials received further repeats."
            )
        for model, space in run.search.get("space", {}).items():
            text += f" For {model} it drew {'; '.join(f'{key} {values}' for key, values in space.items())}."
    grid_runs = [run for run in context.ranked if run.kind == "configuration"]
    for model in dict.fromkeys(run.params["model"] for run in grid_runs):
        runs = [run for run in grid_runs if run.params["model"] == model]
        keys = [*find_distinguishing_keys(runs), *(k for run in runs for k in run.params if k.startswith("reduction."))]
        values_by_key = {
            key: sorted({format_param(r, key) if key in r.params else "none" for r in runs}) for key in keys
        }
        if varied := [f"{key} ({format_list(values, 20)})" for key, values in values_by_key.items() if values[1:]]:
            text += f" For {model} the grid varied {join_with_and(varied)}."
    return text if context.ranked[1:] or "search" in text else ""


def _describe_checks(context: ReportContext) -> str:
    metrics, lead, sentences = context.headline_metrics, context.lead, []
    if balanced := metrics.get(COVARIATE_BALANCED):
        names, citation = (
            join_with_and(balanced["covariates"]),
            "Li and Li 2019" if context.target.classes[2:] else "Li et al. 2018",
        )
        sentences.append(
            f"To balance {names}, held-out predictions were weighted by overlap weights from a logistic propensity "
            f"model ({citation}), refitted in each resample."
            if context.target.classes
            else (
                f"To allow for {names}, we computed the partial correlation of held-out predictions and label given "
                "them."
            )
        )
    if baseline := context.group.covariates_only:
        sentences.append(
            f"The demographic baseline was the best ridge model of {join_with_and(baseline['covariates'])}, singly or "
            "together, on the same folds."
        )
    if checks := context.group.find_transfer_checks(context.selected):
        sentences.append(
            f"To check transfer, a ridge model was tested on each part of {join_with_and(list(checks))} after "
            "training on "
            "the others, and on random folds of the same sizes. Both were scored within each part and compared by "
            "their paired difference."
        )
    if set(context.cohort_metadata.covariates):
        sentences.append(
            "Subgroup scores use the same held-out predictions, with age divided into thirds of the cohort."
            if "age" in context.cohort_metadata.covariates
            else "Subgroup scores use the same held-out predictions."
        )
    if sensitivity_count := sum(len(group.sensitivity_runs) for group in context.study_groups):
        sentences.append(f"Sensitivity analyses ({sensitivity_count}) were not candidates for the reported model.")
    if context.learning_curves:
        sentences.append("Learning curves kept the test folds, and used nested, stratified parts of each training set.")
    if context.target.kind == "binary":
        sentences.append(
            "Probabilities were calibrated by logistic regression on the held-out scores, and their use was assessed "
            "by decision curves (Vickers and Elkin 2006)."
        )
    if context.validations:
        sentences.append(
            "For external validation the model was refitted on all subjects and applied unchanged; subjects "
            "recognised from training were left out, and intervals come from resampling the others."
        )
        for threshold in dict.fromkeys(entry.threshold for _, entry in context.validations if entry.threshold):
            name, _, minimum = threshold.partition(":")
            sentences.append(
                f"Its threshold was fixed beforehand, where the held-out scores had a {name} of {minimum}."
            )
    if set(lead.features) - {TABLE}:
        sentences.append(
            f"Voxelwise differences were thresholded by the maximum statistic over {PERMUTATION_COUNT} permutations, "
            "within sites where known (Nichols and Holmes 2002)."
        )
    sentences.append(
        "Relevance was averaged over the first repeat's folds, each at unit norm, and signed by the cohort's "
        "difference."
    )
    return " ".join(sentences)


def _describe_models(context: ReportContext) -> str:
    lead, role = context.lead, context.selected.role
    steps = "; ".join(describe_steps(lead, context.target))
    subject = (
        f"The {role} analysis"
        if role != "exploratory"
        else "The best"
        if context.estimate.is_best
        else "The reported model"
    )
    other_runs = {
        run.params["model"]: run
        for run in reversed(context.best_per_model)
        if run.params["model"] != lead.params["model"]
    }
    sentences = [
        describe_configurations(context),
        f"{subject} was {describe_model(lead)}.",
        f"Before that model, within each fold and from its training subjects only, {steps}." if steps else "",
        describe_role(context.selected, context.estimate),
    ]
    for run in reversed(other_runs.values()):
        own_steps = [
            step for step in describe_steps(run, context.target) if step not in describe_steps(lead, context.target)
        ]
        sentences.append(
            f"For comparison we fitted {describe_model(run)}"
            + (f", for which {'; '.join(own_steps)}." if own_steps else ".")
        )
    return " ".join(filter(None, sentences))


def build_methods_section(context: ReportContext) -> Section:
    versions = dict(context.lead.versions)
    software = f"Analyses ran in sweeps {versions.pop('sweeps', '')}, with "
    software += join_with_and([f"{name} {version}" for name, version in versions.items()])
    paragraphs = [
        _describe_data(context),
        _describe_models(context),
        f"Performance was estimated by {describe_validation(context)}. {_describe_statistics(context)}",
        _describe_checks(context),
        f"{software}. The script reproduce.sh repeats them.",
    ]
    return Section("Methods", [Text(paragraph) for paragraph in paragraphs])
