"""The items of TRIPOD+AI that a report can answer."""

from sweeps.core.errors import format_count, format_list, join_with_and
from sweeps.report.blocks import Section, Table
from sweeps.report.context import ReportContext
from sweeps.report.methods import OUTPUTS, describe_configurations, describe_exclusions, describe_validation
from sweeps.report.pipelines import describe_features, describe_model, describe_steps
from sweeps.results.formatting import format_score
from sweeps.sets import TABLE
from sweeps.stats.metrics import METRICS


def build_tripod_section(context: ReportContext) -> Section:
    best, cohort_metadata = context.lead, context.cohort_metadata
    subgroup_covariates = [name for name, values in cohort_metadata.covariates.items() if len(set(values) - {None}) > 1]
    rows = [
        [
            "6b",
            "Eligibility",
            f"{describe_exclusions(context) or 'No subject in the table was excluded.'} Say how they were recruited.",
        ],
        ["7", "Data preparation", "Files were audited for damage, duplicates and columns that give the label away."],
        [
            "8a",
            "Outcome",
            f"{context.target.describe_question()}. Say how and when it was assessed.",
        ],
        ["9a, 9b", "Predictors", f"{describe_features(best)}. Say how and when they were measured."],
        ["10", "Sample size", f"{cohort_metadata}. Say how that was arrived at."],
        [
            "11",
            "Missing data",
            "Gaps in columns were filled within each fold."
            if TABLE in best.features
            else "Every subject analysed had every map.",
        ],
        ["12a", "Use of the data", f"{describe_validation(context)}."],
        [
            "12b",
            "Handling of predictors",
            f"On training subjects only: "
            f"{'; '.join(describe_steps(best, context.target)) or 'none beyond the model itself'}.",
        ],
        [
            "12c",
            "Model and tuning",
            f"{describe_configurations(context)} The model was {describe_model(best)}.".strip(),
        ],
        [
            "12e",
            "Performance measures",
            f"{format_list(METRICS[name].label for name in context.group.scoring.names)}; see Performance.",
        ],
        *(
            [["13", "Class imbalance", "No resampling. Scores are balanced, as if the classes were equally common."]]
            if cohort_metadata.classes
            else []
        ),
        *(
            [
                [
                    "12d, 14, 23b",
                    "Fairness and clusters",
                    f"Performance by {join_with_and(subgroup_covariates)} is reported.",
                ]
            ]
            if subgroup_covariates
            else []
        ),
        ["15", "Model output", OUTPUTS[context.target.kind]],
        [
            "16",
            "Training and evaluation",
            (
                f"See External validation ({format_count(len(context.validations), 'cohort')}). Say how its setting "
                "differs."
            )
            if context.validations
            else "There was no external validation.",
        ],
        [
            "18c",
            "Protocol",
            "The primary analysis was declared before any other result."
            if context.selected.declaration == "first"
            else "No analysis was declared before other results existed.",
        ],
        ["18f", "Code", "reproduce.sh repeats every analysis, and Methods gives the software's versions."],
        ["20a, 20b", "Participants", "See Participants."],
        ["21", "Numbers analysed", f"{cohort_metadata}."],
        ["22", "Model specification", "`sweeps export` saves the whole model."],
        ["23a", "Performance", f"{format_score(context.headline_metrics, context.metric)}."],
    ]
    caption = (
        "The TRIPOD+AI items (Collins et al. 2024) that this run can answer. The others, such as sources, setting, "
        "ethics, funding and limitations, are yours to add."
    )
    return Section("TRIPOD+AI", [Table("tripod_ai", caption, ["Item", "Topic", "Answer"], rows, 3)])
