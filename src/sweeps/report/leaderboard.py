"""The report sections that compare all runs: rankings, grids and trends."""

from collections.abc import Sequence

from sweeps.core.errors import format_count, format_list
from sweeps.report import figures
from sweeps.report.blocks import Block, FigureBlock, Section, Table, Text, make_slug
from sweeps.report.context import ReportContext
from sweeps.results.formatting import (
    find_distinguishing_keys,
    format_named_title,
    format_param,
    format_score,
    format_title,
    format_with_interval,
    parse_numeric_params,
    tabulate_choices,
)
from sweeps.results.groups import Group
from sweeps.stats.metrics import METRICS
from sweeps.store.runs import Run

_MAX_CURVES = 6
_TREND_KEYS = ("pool", "depth", "first_width", "last_width", "features")


def _build_ranking_table(name: str, caption: str, runs: Sequence[Run], group: Group, context: ReportContext) -> Table:
    keys, rows = find_distinguishing_keys(runs), []
    balanced_names = [name for name in [group.scoring.balanced_name] if any(name in run.metrics for run in runs)]
    names = list(dict.fromkeys([group.main_names[0], *balanced_names, *group.main_names]))
    for rank, run in enumerate(runs, 1):
        title = format_named_title(run, keys)
        if run.status == "pruned":
            title += " (pruned)"
        if run.role != "exploratory":
            title += f" ({run.role})"
        if run.metrics.get("one_class"):
            title += " (nearly all in one class)"
        scores = [format_with_interval(run.metrics, metric) for metric in names]
        rows.append([str(rank), context.format_short_id(run), title, str(run.metrics["repeats"]), *scores])
    header = ["#", "Run", "Configuration", "Repeats", *(METRICS[key].label for key in names)]
    return Table(name, caption, header, rows, first_numeric_column=3, visible_row_count=15)


def build_leaderboard_section(context: ReportContext) -> Section:
    caption = "Every configuration's own held-out scores, with 95% intervals."
    blocks: list[Block] = []
    if context.group.estimate:
        top_runs = context.ranked[:15]
        figure = figures.plot_ranking(
            top_runs,
            list(map(context.format_run_title, top_runs)),
            context.group,
        )
        blocks.append(
            FigureBlock(
                "leaderboard",
                ("Ranked" if len(top_runs) == len(context.ranked) else f"The best {len(top_runs)}")
                + f" by {context.metric.inline_label}.",
                (figure),
            )
        )
        caption += " The top ones are flattered by having come top. Corrected for that, the best has "
        caption += f"{format_score(context.group.estimate, context.metric)}."
    blocks.append(_build_ranking_table("leaderboard", caption, context.ranked, context.group, context))
    unfinished = [run for run in context.group.runs if not run.metrics and run.kind != "search"]
    if unfinished:
        titles = format_list(f"{context.format_run_title(run)} ({run.status})" for run in unfinished)
        blocks.append(Text(f"Without a score: {titles}."))
    if hidden_count := len(context.group.hidden_candidates):
        blocks.append(Text(f"Deleted in MLflow, but counted in the correction: {format_count(hidden_count, 'run')}."))
    for run in context.group.runs:
        blocks += [Text(f"Note on {context.format_short_id(run)}, {format_title(run)}: {note}") for note in run.notes]
    for index, run in enumerate(run for run in context.ranked if run.kind == "nested search"):
        header, *rows = tabulate_choices(run.metrics["choices"])
        caption = f"What each outer fold of the nested search {context.format_short_id(run)} chose."
        blocks.append(Table(f"nested_choices_{index + 1}", caption, header, rows, 0, 10))
    return Section("Leaderboard", blocks)


def build_grids_section(context: ReportContext) -> Section:
    blocks: list[Block] = []
    for model in dict.fromkeys(run.params["model"] for run in context.ranked):
        runs = sorted(
            (run for run in context.ranked if run.params["model"] == model and run.kind == "configuration"),
            key=lambda run: run.created,
        )
        if len(runs) < 2:
            continue
        keys = [key for key in find_distinguishing_keys(runs) if key not in ("model", "features")]
        features = list(dict.fromkeys(run.params["features"] for run in runs))
        cells: dict[tuple[str, ...], dict[str, str]] = {}
        for run in runs:
            row = tuple(format_param(run, key) for key in keys)
            cells.setdefault(row, {})[run.params["features"]] = _format_grid_cell(run, context)
        rows = [[*row, *(row_cells.get(feature, "–") for feature in features)] for row, row_cells in cells.items()]
        header = [*(key.removeprefix("model.").capitalize() for key in keys), *(name.upper() for name in features)]
        caption = f"{model}: {context.metric.inline_label}, with 95% intervals."
        if context.target.kind == "binary":
            caption = f"{model}: accuracy (sensitivity/specificity) in percent, laid out as in Vyškovský et al. (2022)."
        blocks.append(Table(f"grid_{make_slug(model)}", caption, header, rows, len(keys), 30))
    return Section("Grids", blocks)


def _format_grid_cell(run: Run, context: ReportContext) -> str:
    if context.target.kind != "binary":
        return format_with_interval(run.metrics, context.metric.name)
    return "{:.2f} ({:.2f}/{:.2f})".format(*(100 * run.metrics[n] for n in ("accuracy", "sensitivity", "specificity")))


def build_trends_section(context: ReportContext) -> Section:
    runs = [run for run in context.ranked if run.kind != "nested search" and context.metric.name in run.metrics]
    numeric_params = [parse_numeric_params(run.params) for run in runs]

    def has_multiple_values(key: str) -> bool:
        pairs = {
            (run.params["model"], params[key])
            for run, params in zip(runs, numeric_params, strict=True)
            if key in params
        }
        return len(pairs) > len({model for model, _ in pairs})

    keys = [key for key in _TREND_KEYS if has_multiple_values(key)]
    keys += [key for key in context.title_keys if key.startswith("model.") and has_multiple_values(key)][
        : max(0, 5 - len(keys))
    ]
    if not keys or len(runs) < 3:
        return Section("Trends", [])
    caption = (
        "Each point is a configuration, with its 95% interval. Lines join a model's means, over whatever else was "
        "varied."
    )
    return Section(
        "Trends",
        [
            FigureBlock(
                "trends",
                caption,
                (figures.plot_trends(runs, numeric_params, keys, context.metric, context.cohort_metadata.simulated)),
            )
        ],
    )


def build_splits_section(context: ReportContext) -> Section:
    runs = [run for group in context.splits for run in sorted(group.ranked_runs, key=lambda run: run.created)]
    if not runs:
        return Section("Training size", [])
    keys = [key for key in find_distinguishing_keys(runs) if key != "cv.test_size"]
    lines: dict[str, list[tuple[float, Run]]] = {}
    rows = []
    names = (
        ["accuracy", "sensitivity", "specificity", "auc"]
        if context.target.kind == "binary"
        else context.group.main_names
    )
    for run in runs:
        train_fraction = 1 - float(run.params["cv.test_size"])
        lines.setdefault(format_title(run, keys), []).append(
            (train_fraction * len(context.cohort_metadata.labels), run)
        )
        scores = [format_with_interval(run.metrics, name) for name in names]
        rows.append([f"{100 * train_fraction:.0f}/{100 - 100 * train_fraction:.0f}", format_title(run, keys), *scores])
    header = ["Training/test", "Configuration", *(METRICS[name].label for name in names)]
    return Section(
        "Training size",
        [
            Text(
                "Each split has other test subjects. Picking one by its score would pick a lucky test set, "
                "so none wins."
            ),
            FigureBlock(
                "splits",
                "Score against training size.",
                (figures.plot_splits(lines, [names[0], names[-1]], context.cohort_metadata.simulated)),
            ),
            Table("splits", "Every split, with 95% intervals.", header, rows, 2),
        ],
    )


def build_learning_curves_section(context: ReportContext) -> Section:
    curves = context.learning_curves[:_MAX_CURVES]
    if not curves:
        return Section("Learning curve", [])
    keys = [key for key in find_distinguishing_keys([c.points[-1][1] for c in curves]) if key != "cv.train_fraction"]
    titles, names = [format_title(curve.points[-1][1], keys) for curve in curves], context.group.main_names
    lines = {
        title: [(size, run) for size, (_, run) in zip(curve.training_sizes, curve.points, strict=True)]
        for title, curve in zip(titles, curves, strict=True)
    }
    rows = [
        [title, f"{size:,}", *(format_with_interval(run.metrics, name) for name in names)]
        for title, points in lines.items()
        for size, run in points
    ]
    caption = "The same test folds, with nested parts of each training set, and 95% intervals. No point competes."
    plot = figures.plot_splits(lines, names[:2], context.cohort_metadata.simulated)
    header = ["Configuration", "Training subjects", *(METRICS[name].label for name in names)]
    trends = [Text(f"{title}. {curve.describe_trend()}") for title, curve in zip(titles, curves, strict=True)]
    figure, table = FigureBlock("learning_curve", caption, plot), Table("learning_curve", "Every point.", header, rows)
    return Section("Learning curve", [*trends, figure, table])


def build_other_groups_section(context: ReportContext) -> Section:
    blocks: list[Block] = []
    for number, group in enumerate(context.unreported_groups, 1):
        differences = format_list(group.list_differences(context.group))
        caption = f"Not comparable with the runs above: {differences}. {group.cohort_metadata}."
        if group.estimate:
            caption += f" The best, corrected for selection: {format_score(group.estimate, group.metric)}."
        blocks.append(_build_ranking_table(f"other_group_{number}", caption, group.ranked_runs, group, context))
    return Section("Other runs", blocks)
