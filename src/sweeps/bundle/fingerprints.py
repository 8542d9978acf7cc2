"""Salted hashes by which a bundle recognises its training subjects, even after edits to some of their columns.

A band is a random set of columns, with enough information to identify a subject. Bands are hashed with exact values,
and with values coarsened to half a standard deviation, one decimal and none, which survives rounding. The hashes of all
subjects and bands are pooled and truncated to 40 bits, so they reveal no subject's record.

A narrow table has too little information for that. Its weak bands, of all columns but one, match some strangers too, so
they count only where far more rows match than chance allows. Their hashes are so short that one in 256 of all
possible records matches.
"""

__lazy_modules__ = ["scipy.special"]

import hashlib
import secrets
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtrc

from sweeps.sets import Flags, Floats, Ints

_BAND_COUNT = 12  # for each precision
_MARGIN_BITS = 20  # beyond log2(subject count), to allow for chance matches and correlated columns
_MAX_COLUMNS = 400
_NARROW = range(2, 16)  # column counts
_WEAK_HASHES_PER_SUBJECT = 256
_MAX_CHANCE = 0.3
_MAX_P_VALUE = 1e-6
_MAX_SHARED_FRACTION = 0.01  # a band is dropped if more of its hashes are shared by different groups


@dataclass(frozen=True, eq=False)
class Band:
    """A set of `columns` that are hashed together. `steps` has their bin widths, or is None for exact values."""

    columns: Ints
    steps: Floats | None

    def compute_hashes(self, values: Floats, salt: str) -> Ints:
        state = hashlib.blake2b(f"{salt} {self.columns.tolist()} {self.steps is None}".encode(), digest_size=5)
        hashes = []
        for row in np.ascontiguousarray(_quantise(values[:, self.columns], self.steps)):
            (row_state := state.copy()).update(row)
            hashes.append(int.from_bytes(row_state.digest()))
        return np.array(hashes, np.int64)


@dataclass(frozen=True, eq=False)
class WeakBand:
    """The training subjects' `hashes` in a `band`, modulo `modulus`, and the `chance` that a stranger matches one."""

    band: Band
    hashes: Ints
    modulus: int
    chance: float

    @classmethod
    def compute(cls, columns: Ints, values: Floats, group_ids: Ints, salt: str) -> Self:
        band, modulus = Band(columns, None), _WEAK_HASHES_PER_SUBJECT * len(values)
        hashes = band.compute_hashes(values, salt) % modulus
        chance = compute_shared_fraction(hashes, group_ids) + 1 / _WEAK_HASHES_PER_SUBJECT + 2 / len(values)
        return cls(band, np.unique(hashes), modulus, chance)

    def match_rows(self, values: Floats, salt: str) -> Flags:
        """Return which rows of `values` match, or none if as many could match by chance."""
        hashes, indices = np.unique(self.band.compute_hashes(values, salt), return_inverse=True)
        matches = np.isin(hashes % self.modulus, self.hashes)
        # Another cohort may be more concentrated on common records, hence twice the chance.
        is_significant = matches.any() and bdtrc(matches.sum() - 1, len(matches), 2 * self.chance) < _MAX_P_VALUE
        return matches[indices] & is_significant


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """The bands and the pooled, sorted hashes of one feature's training values."""

    salt: str
    bands: list[Band]
    hashes: Ints
    weak_bands: list[WeakBand]

    @classmethod
    def compute(cls, values: Floats, group_ids: Ints) -> Self:
        """Compute fingerprints from the training subjects' `values`, of shape (subjects, columns)."""
        salt, rng = secrets.token_hex(16), np.random.default_rng(0)
        candidates = rng.permutation(values.shape[1])[:_MAX_COLUMNS]
        spreads = np.ma.masked_invalid(values[:, candidates]).std(axis=0).filled(0)
        required_bits, bands, hashes = np.log2(len(values)) + _MARGIN_BITS, [], [np.zeros(0, np.int64)]
        coarse_steps = np.where(spreads > 0, spreads / 2, 1).astype(np.float32)
        for steps in (None, coarse_steps, *(np.full_like(coarse_steps, step) for step in (0.1, 1))):
            bits = _compute_surprisal(_quantise(values[:, candidates], steps), group_ids)
            typical_bits = np.median(bits, axis=0)
            for _ in range(_BAND_COUNT):
                order = rng.permutation(np.flatnonzero(typical_bits > 0.5))
                selected = np.sort(order[: np.searchsorted(np.cumsum(typical_bits[order]), 1.1 * required_bits) + 1])
                band = Band(candidates[selected], None if steps is None else steps[selected])
                rows = np.flatnonzero(bits[:, selected].sum(axis=1) >= required_bits)
                hash_group_pairs = np.unique(
                    np.column_stack([band.compute_hashes(values[rows], salt), group_ids[rows]]), axis=0
                )
                unique_hashes, counts = np.unique(hash_group_pairs[:, 0], return_counts=True)
                if len(rows) and np.mean(counts > 1) <= _MAX_SHARED_FRACTION:
                    bands.append(band)
                    hashes.append(unique_hashes[counts == 1])
        all_columns = np.arange(values.shape[1])
        subsets = (
            [all_columns, *(np.delete(all_columns, i) for i in all_columns)] if len(all_columns) in _NARROW else []
        )
        weak_bands = [WeakBand.compute(columns, values, group_ids, salt) for columns in subsets]
        weak_bands = sorted((b for b in weak_bands if b.chance < _MAX_CHANCE), key=lambda band: band.chance)
        return cls(salt, bands, np.unique(np.concatenate(hashes)), weak_bands)

    def match_rows(self, values: Floats, known_matches: Flags) -> Flags:
        """Return `known_matches`, and the other rows of `values` that agree with a training subject in any band."""
        matches = known_matches.copy()
        for band in self.bands if len(self.hashes) else ():
            hashes = band.compute_hashes(values[~matches], self.salt)
            matches[~matches] = self.hashes.take(np.searchsorted(self.hashes, hashes), mode="clip") == hashes
        for weak_band in self.weak_bands:
            matches[~matches] = weak_band.match_rows(values[~matches], self.salt)
        return matches


def compute_shared_fraction(keys: ArrayLike, group_ids: Ints) -> float:
    """Return the fraction of rows whose entry in `keys` also occurs in another group."""
    codes = np.unique(keys, return_inverse=True)[1]
    group_counts = np.bincount(np.unique(np.column_stack([codes, group_ids]), axis=0)[:, 0])
    return float(np.mean(group_counts[codes] > 1))


def _quantise(values: Floats, steps: Floats | None) -> Floats:
    """Return `values` binned by `steps`, with equal bytes for equal values: NaN becomes infinity, −0 becomes 0."""
    values = values.astype("<f4") if steps is None else np.round(values / steps).astype("<f4")
    return np.where(np.isnan(values), np.inf, values + 0).astype("<f4")


def _compute_surprisal(values: Floats, group_ids: Ints) -> Floats:
    """Return the bits of information in each cell, from how rarely other groups have its value (0 if missing)."""
    first_rows = np.unique(group_ids, return_index=True)[1]
    bits = np.empty(values.shape, np.float32)
    for index, column in enumerate(values.T):
        codes = np.unique(column, return_inverse=True)[1]
        other_counts = (np.bincount(codes[first_rows], minlength=codes.max() + 1)[codes] - 1).clip(0)
        bits[:, index] = -np.log2((other_counts + 0.1) / len(first_rows)) * np.isfinite(column)
    return bits
