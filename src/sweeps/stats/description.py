"""Descriptive statistics: the classes by age, sex and site (a paper's Table 1), and column correlations."""

__lazy_modules__ = ["scipy.stats"]

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from scipy.stats import chi2_contingency, f_oneway, fisher_exact, spearmanr

from sweeps.core.targets import Labels, Target
from sweeps.sets import Floats, TableSource

_MAX_LEVELS = 20
_MAX_COLUMNS = 20


def describe_groups(labels: Labels, target: Target, covariates: Mapping[str, Sequence[Any]]) -> list[list[str]]:
    """Return a table with a header row: each characteristic, and its value in each class."""
    classes = target.get_class_indices(labels)
    class_indices = [np.flatnonzero(classes == label).tolist() for label in target.display_order]
    class_sizes = [len(indices) for indices in class_indices]
    rows = [["", *([target.classes[label] for label in target.display_order] if target.classes else ["all"])]]
    rows.append(["subjects", *(f"{size:,}" for size in class_sizes)])
    if not target.classes:
        rows.append([f"{target.name}, mean (SD)", _format_mean_and_sd(labels.tolist())])
    for name, values in covariates.items():
        groups = [[values[index] for index in indices if values[index] is not None] for indices in class_indices]
        if name == "age":
            rows.append(["age, mean (SD)", *(_format_mean_and_sd(group) for group in groups)])
        else:
            counters = [Counter(group) for group in groups]
            for level in sorted(level for level, _ in sum(counters, Counter[Any]()).most_common(_MAX_LEVELS)):
                cells = [
                    f"{counter[level]:,} ({counter[level] / size:.0%})"
                    for counter, size in zip(counters, class_sizes, strict=True)
                ]
                rows.append([f"{name} {level}", *cells])
        if sum(map(len, groups)) < len(labels):
            cells = [f"{size - len(group):,}" for size, group in zip(class_sizes, groups, strict=True)]
            rows.append([f"{name} missing", *cells])
    return rows


def tabulate_participants(labels: Labels, target: Target, covariates: Mapping[str, Sequence[Any]]) -> list[list[str]]:
    """Return `describe_groups` with each covariate's effect size and p-value on its first row."""
    header, *rows = describe_groups(labels, target, covariates)
    cells = {name: _test_covariate(values, labels, target) for name, values in covariates.items()}
    for row in rows[1 if target.classes else 2 :]:
        row += cells.pop(row[0].replace(",", "").partition(" ")[0], [])
    header += ["SMD" if target.classes else "r or η", "p"] if covariates else []
    return [header, *(row + [""] * (len(header) - len(row)) for row in rows)]


def format_p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


@np.errstate(invalid="ignore", divide="ignore")
def _test_covariate(values: Sequence[Any], labels: Labels, target: Target) -> list[str]:
    is_known = np.array([value is not None for value in values])
    known, labels = np.array([value for value in values if value is not None]), labels[is_known]
    levels, codes = np.unique(known, return_inverse=True)
    is_numeric = known.dtype.kind == "f"
    if len(levels) < 2 or len(set(labels)) < 2:
        return ["–", "–"]
    if not target.classes and is_numeric:
        size, p = spearmanr(known, labels)
    elif not target.classes:
        samples = [labels[codes == code] for code in range(len(levels))]
        size, p = (
            np.sqrt(1 - sum(len(s) * s.var() for s in samples) / (len(labels) * labels.var())),
            f_oneway(*samples).pvalue,
        )
    else:
        encoded = known[:, None] if is_numeric else (codes[:, None] == np.arange(len(levels))) * 1.0
        samples = [encoded[labels == label] for label in np.unique(labels)]
        size = max(_compute_smd(first, second, is_numeric) for first, second in combinations(samples, 2))
        counts = np.array([sample.sum(axis=0) for sample in samples])
        if is_numeric:
            p = f_oneway(*(sample[:, 0] for sample in samples), equal_var=False).pvalue
        else:
            p = fisher_exact(counts).pvalue if counts.shape == (2, 2) else chi2_contingency(counts).pvalue
    return [f"{size:.2f}" if np.isfinite(size) else "–", format_p_value(p) if np.isfinite(p) else "–"]


def _compute_smd(first: Floats, second: Floats, is_numeric: bool) -> float:
    """Return the absolute standardised mean difference, which for categories is that of Yang and Dalton (2012)."""
    if is_numeric and min(len(first), len(second)) < 2:
        return np.nan
    covariance = sum(np.atleast_2d(np.cov(sample.T, ddof=int(is_numeric))) for sample in (first, second)) / 2
    difference = first.mean(axis=0) - second.mean(axis=0)
    solution = np.linalg.pinv(covariance, 1e-10) @ difference
    return float(np.sqrt(difference @ solution)) if np.allclose(covariance @ solution, difference) else np.inf


def compute_correlations(table: TableSource, labels: Labels, target: Target) -> dict[str, Any]:
    """Return the correlation matrix of the label and the numeric or binary columns most correlated with it.

    Missing values are imputed with the column's mean. Classes count as the first against the others.
    """
    rows = np.linspace(0, len(labels) - 1, min(len(labels), 20_000_000 // table.width)).astype(int)
    eligible_columns = np.array([index for index, levels in enumerate(table.levels) if len(levels or ()) <= 2], int)
    labels = labels.clip(max=1) if target.classes else labels
    values = np.column_stack([labels[rows].astype(np.float32), table.read(rows, eligible_columns)])
    values = np.nan_to_num(values - np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0).clip(1))
    varying = np.flatnonzero(np.ptp(values, axis=0) > 0)
    values = values[:, varying] / np.linalg.norm(values[:, varying], axis=0)
    top_indices = 1 + np.argsort(-np.abs(values[:, 0] @ values[:, 1:]), kind="stable")[:_MAX_COLUMNS]
    top_values, columns = values[:, [0, *top_indices]].astype(np.float64), eligible_columns[varying[top_indices] - 1]
    names = [
        table.names[column] + (f" = {levels[-1]}" if (levels := table.levels[column]) else "") for column in columns
    ]
    return {"names": names, "matrix": (top_values.T @ top_values).round(3).tolist()}


def _format_mean_and_sd(values: Sequence[float]) -> str:
    return f"{np.mean(values):.1f} ({np.std(values, ddof=1):.1f})" if len(values) > 1 else "–"
