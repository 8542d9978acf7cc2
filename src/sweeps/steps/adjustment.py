"""Removes confounds and site effects from every feature, by one linear model fitted on the training subjects.

A column is modelled as its site's mean plus the confounds' effects plus a residual. The confounds' effects are taken
out. With ComBat (Johnson et al. 2007), each site's mean and spread, shrunk by empirical Bayes, are too. Labels play no
part. A subject from a site that training did not see twice gets no site adjustment; other sites move to the mean.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sweeps.core.settings import settings
from sweeps.core.threads import map_in_threads
from sweeps.sets import (
    ALL,
    CONFOUNDS,
    MAX_PREFETCHED_VALUES,
    Columns,
    Floats,
    ImageSource,
    Ints,
    Relevance,
    Source,
    Subjects,
    TrainingSet,
    split_column_blocks,
    take_columns,
)
from sweeps.steps import StepCost
from sweeps.steps.residuals import ResidualSource
from sweeps.steps.table import FittedTable, TableEncoding

IMAGE_FOLDS_PER_CHUNK = 5  # limited where a fitted adjustment holds several values per voxel
_TOLERANCE = 1e-4
_CACHE_VALUES, _READ_VALUES = 2**17, 2**20


@dataclass(frozen=True, eq=False)
class Effects:
    """The effects on one feature. A value becomes (value − design @ `slopes`) × `stretch[site]` + `mean`."""

    slopes: Floats
    stretch: Floats | None
    mean: Floats


@dataclass(frozen=True, eq=False)
class DeferredEffects:
    """The confounds' effects on a cohort's maps, which are computed only to adjust the maps of another."""

    source: ImageSource
    rows: Ints
    model: "_LinearModel"

    def portable(self) -> Effects:
        return self._effects

    @cached_property
    def _effects(self) -> Effects:
        return self.model.fit(self.source, self.rows)


@dataclass(frozen=True, eq=False)
class FittedAdjustment:
    """The design has a column for each of `sites`, one for any other site, and then the encoded confounds."""

    sites: Ints
    confounds: FittedTable | None
    effects: dict[str, Effects | DeferredEffects]

    stores_training_data = False

    @property
    def fill_values(self) -> Mapping[str, Floats]:
        return {CONFOUNDS: self.confounds.fill} if self.confounds else {}

    def build_design(self, subjects: Subjects) -> tuple[Floats, Ints]:
        """Return the design matrix of `subjects`, and each subject's index in `sites`."""
        codes = subjects.get_site_codes() if len(self.sites) > 1 else np.full(len(subjects), self.sites[0])
        site_indices = np.where(np.isin(codes, self.sites), np.searchsorted(self.sites, codes), len(self.sites))
        parts = [np.eye(len(self.sites) + 1, dtype=np.float32)[site_indices]]
        if self.confounds:
            parts.append(self.confounds.encode(subjects.covariates[CONFOUNDS].read(subjects.rows)))
        return np.hstack(parts), site_indices

    def transform(self, subjects: Subjects) -> Subjects:
        return subjects.with_features({name: self._adjust_feature(subjects, name) for name in self.effects})

    def _adjust_feature(self, subjects: Subjects, name: str) -> Source:
        source, effects = subjects.features[name], self.effects[name]
        if isinstance(effects, DeferredEffects):
            if source is effects.source:
                design = self.build_design(replace(subjects, rows=np.arange(len(effects.source))))[0][:, 2:]
                return ResidualSource(source, design.astype(np.float64), effects.model.confound_solve, effects.rows)
            effects = effects.portable()
        return AdjustedSource(source, subjects, self, effects)

    def map_relevance_back(self, relevance: Mapping[str, Relevance]) -> Mapping[str, Relevance]:
        return relevance


@dataclass(frozen=True, eq=False)
class AdjustedSource:
    source: Source
    subjects: Subjects
    fitted: FittedAdjustment
    effects: Effects

    @property
    def width(self) -> int:
        return self.source.width

    @cached_property
    def varying(self) -> Ints:
        """Columns that include all that were not constant in training."""
        return _list_used_columns(self.source)

    def read(self, rows: Ints, columns: Columns = ALL) -> Floats:
        design, site_indices = self.fitted.build_design(Subjects({}, rows, self.subjects.covariates))
        values, mean = self.source.read(rows, columns), self.effects.mean[columns]
        slopes = take_columns(self.effects.slopes, columns)
        stretch = None if self.effects.stretch is None else take_columns(self.effects.stretch, columns)
        step = max(256, _CACHE_VALUES // max(len(rows), 1))
        for part in (slice(start, start + step) for start in range(0, len(mean), step)):
            block = design @ slopes[:, part]
            np.subtract(values[:, part], block, out=block)
            if stretch is not None:
                block *= stretch[:, part][site_indices]
            np.add(block, mean[part], out=values[:, part])
        return values

    def combine_rows(self, rows: Ints, coefficients: Floats, columns: Columns) -> Floats:
        """Return `coefficients @ read(rows, columns)`, if they sum to 0. Only each site's sum of rows is adjusted."""
        design, site_indices = self.fitted.build_design(Subjects({}, rows, self.subjects.covariates))
        site_count, effects = len(self.fitted.sites) + 1, self.effects
        by_site = coefficients[..., None, :] * (site_indices == np.arange(site_count)[:, None])
        flat = by_site.reshape(-1, len(rows)).astype(np.float32)
        sums = flat @ self.source.read(rows, columns) - (flat @ design) @ take_columns(effects.slopes, columns)
        stretch = 1 if effects.stretch is None else take_columns(effects.stretch, columns)
        return (sums.reshape(*by_site.shape[:-1], -1) * stretch).sum(axis=-2)


@settings
class Adjustment:
    combat: bool = False
    confounds: bool = False

    def estimate_cost(self, subject_count: int, widths: Mapping[str, int]) -> StepCost:
        width = sum(widths.values()) * self.combat
        prefetched_bytes = 4 * min(MAX_PREFETCHED_VALUES, subject_count * width // 2)
        return StepCost(
            widths,
            bytes_per_fold=60 * width + prefetched_bytes // IMAGE_FOLDS_PER_CHUNK,
            seconds_per_fold=1e-8 * subject_count * width,
        )

    def fit(self, sets: Sequence[TrainingSet]) -> Iterator[FittedAdjustment]:
        for training in sets:
            subjects = training.subjects
            codes = subjects.get_site_codes() if self.combat else np.zeros(len(training), np.int64)
            sites, sizes = np.unique(codes, return_counts=True)
            if len(sites := sites[sizes > 1]) > 1:
                subjects = subjects.take(np.flatnonzero(np.isin(codes, sites)))
            confounds = (
                TableEncoding().fit_table(subjects.covariates[CONFOUNDS], subjects.rows) if self.confounds else None
            )
            fitted = FittedAdjustment(sites if len(sites) > 1 else np.zeros(1, np.int64), confounds, {})
            model = _LinearModel(*fitted.build_design(subjects))
            for name, source in subjects.features.items():
                if isinstance(source, ImageSource) and not self.combat:
                    fitted.effects[name] = DeferredEffects(source, subjects.rows, model)
                else:
                    fitted.effects[name] = model.fit(source, subjects.rows)
            yield fitted


def _list_used_columns(source: Source) -> Ints:
    return source.foreground if isinstance(source, ImageSource) else np.arange(source.width)


class _LinearModel:
    def __init__(self, design: Floats, site_indices: Ints) -> None:
        self.sizes = np.bincount(site_indices)
        site_count = len(self.sizes)
        self.members, self.design = design[:, :site_count].T.copy(), np.delete(design, site_count, axis=1)
        means = self.members.astype(np.float64) / self.sizes[:, None]
        confounds = design[:, site_count + 1 :].astype(np.float64)
        # From within sites only, so that a confound that is constant per site does not alter the site means.
        within = confounds - (means @ confounds)[site_indices]
        solve = np.linalg.pinv(within * (np.abs(within).max(axis=0, initial=0) > 1e-5), rcond=1e-5)
        self.confound_solve = solve
        self.solve = np.vstack([means - means @ confounds @ solve, solve]).astype(np.float32)

    def fit(self, source: Source, rows: Ints) -> Effects:
        site_count = len(self.sizes)
        slopes, squares = (
            np.zeros((len(self.solve), source.width), np.float32),
            np.zeros((site_count, source.width), np.float32),
        )

        def fit_columns(columns: Ints) -> None:
            values, step = source.read(rows, columns), max(256, _CACHE_VALUES // len(rows))
            for start in range(0, len(columns), step):
                part, first_row = columns[start : start + step], values[0, start : start + step]
                block = values[:, start : start + step] - first_row  # so that a large mean costs no precision
                coefficients = self.solve @ block
                block -= self.design @ coefficients
                coefficients[:site_count] += first_row
                slopes[:, part], squares[:, part] = coefficients, self.members @ np.square(block, out=block)

        used_columns = _list_used_columns(source)
        if isinstance(source, ImageSource):
            source.prefetch_columns(used_columns)
        blocks = (used_columns[block] for block in split_column_blocks(source, len(rows), _READ_VALUES))
        list(map_in_threads(fit_columns, filter(len, blocks)))
        mean = (self.sizes / len(rows)).astype(np.float32) @ slopes[:site_count]
        stretch = self._shrink_site_effects(slopes[:site_count], squares, mean) if site_count > 1 else None
        return Effects(np.insert(slopes, site_count, mean, axis=0), stretch, mean)

    def _shrink_site_effects(self, means: Floats, squares: Floats, mean: Floats) -> Floats:
        """Shrink the sites' `means` in place to their posterior values, and return factors that equalise variances."""
        stretch = np.ones((len(means) + 1, len(mean)), np.float32)
        pooled_std = np.sqrt(squares.sum(axis=0) / int(self.sizes.sum()))
        varying = np.flatnonzero(pooled_std > 1e-6 * np.abs(means).max(axis=0))
        pooled_std, centre = pooled_std[varying], mean[varying]
        for site, size in enumerate(self.sizes.tolist() if len(varying) else []):
            shift, scatter = (means[site, varying] - centre) / pooled_std, squares[site, varying] / pooled_std**2
            shift, variance = _estimate_posterior(shift, scatter, size)
            means[site, varying], stretch[site, varying] = centre + shift * pooled_std, variance**-0.5
        return stretch


def _estimate_posterior(shift: Floats, scatter: Floats, size: int) -> tuple[Floats, Floats]:
    """Return a site's posterior shift and variance per standardised column, under normal and inverse-gamma priors."""
    variance = np.where(scatter > 1e-8, scatter / (size - 1), 1)
    if len(shift) < 2 or not np.ptp(variance):
        return shift, variance
    centre, tau2 = float(shift.mean(dtype=np.float64)), float(shift.var(ddof=1, dtype=np.float64))
    m, s2 = float(variance.mean(dtype=np.float64)), float(variance.var(ddof=1, dtype=np.float64))
    a, b = (2 * s2 + m**2) / s2, (m * s2 + m**3) / s2
    for _ in range(100):
        shrinkage = (shift - centre) * variance / (size * tau2 + variance)
        variance, previous_variance = (b + (scatter + size * shrinkage**2) / 2) / (size / 2 + a - 1), variance
        if np.abs(variance / previous_variance - 1).max() < _TOLERANCE:
            break
    return shift - shrinkage, variance
