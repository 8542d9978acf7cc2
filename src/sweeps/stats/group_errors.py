"""Compares the corrected prediction error, such as the brain-age gap, between groups of subjects."""

__lazy_modules__ = ["scipy.stats"]

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import ttest_1samp, ttest_ind

from sweeps.sets import Floats, Ints
from sweeps.stats.comparisons import adjust_by_holm

MIN_GROUP_SIZE = 3


def compare_group_errors(
    errors: Floats, levels: Sequence[str | None], person_ids: Ints, reference: str
) -> dict[str, Any]:
    """Return each level's mean error, and its difference from the `reference` level by Welch's test.

    A person's rows are averaged. Rows without an error or a level, and levels of very few people, are left out.
    """
    values, samples = np.array(levels, object), {}
    for level in sorted(
        {level for level in levels if level is not None}, key=lambda level: (level != reference, level)
    ):
        rows = (values == level) & np.isfinite(errors)
        codes = np.unique(person_ids[rows], return_inverse=True)[1]
        if codes.max(initial=0) + 1 >= MIN_GROUP_SIZE:
            samples[level] = np.bincount(codes, errors[rows]) / np.bincount(codes)
    groups = {
        level: {
            "subjects": len(sample),
            "mean": float(sample.mean()),
            "interval": list(map(float, ttest_1samp(sample, 0).confidence_interval())),
        }
        for level, sample in samples.items()
    }
    first_level = next(iter(samples), reference)
    tests = {level: ttest_ind(samples[level], samples[first_level], equal_var=False) for level in list(samples)[1:]}
    adjusted = adjust_by_holm(np.nan_to_num([test.pvalue for test in tests.values()], nan=1))
    differences = [
        {
            "group": level,
            "reference": first_level,
            "difference": float(samples[level].mean() - samples[first_level].mean()),
            "interval": list(map(float, test.confidence_interval())),
            "p": p,
        }
        for (level, test), p in zip(tests.items(), adjusted.tolist(), strict=True)
    ]
    return {"groups": groups, "group_differences": differences}
