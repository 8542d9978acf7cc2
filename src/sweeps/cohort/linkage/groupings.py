"""Group rows by a column's values or by a part of the ID, and test whether the groups are individual people."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate, chain
from typing import Self

import numpy as np

from sweeps.sets import Floats, Ints

_PLACEHOLDER = re.compile(
    r"0+|-\d|-?(9{2,}|8{3,}|7{3,})|[-?.x]+|(no|not)[-_ ]\D*|none|nil|unk(nown)?|missing|tb[adc]|pending|anon\D*"
    r"|undefined|withheld|redacted"
)
_VISIT_TOKEN = re.compile(
    r"[-_. ](ses(sion)?|visit|run|wave|tp|time(point)?|followup|fu)[-_]?(\d+|(?<=[-_])[a-z]+\d*)(?![a-z\d])"
    r"|[-_. ](baseline|follow-?up|rescan|retest|repeat)$"
)
_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_MAX_TOKENS = 8
_MAX_CHARACTERS = 12
_MIN_PEOPLE = 8
_MAX_PAIRS = 400
_MIN_Z_SCORE = 4.5


@dataclass(frozen=True, eq=False)
class Grouping:
    """`codes` numbers each row's value in sorted order, with -1 for a row that has none."""

    codes: Ints

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> Self:
        """Group equal `texts`, except empty ones and placeholders, such as `unknown`, that are unusually frequent."""
        indices = {text: index for index, text in enumerate(sorted(set(texts)))}
        codes = np.fromiter(map(indices.__getitem__, texts), np.int64, len(texts))
        sizes, values = np.bincount(codes), list(indices)
        frequent = np.flatnonzero(sizes > np.median(sizes)).tolist()
        placeholders = [code for code in frequent if _PLACEHOLDER.fullmatch(values[code])]
        return cls(np.where(np.isin(codes, [*placeholders, indices.get("", -1)]), -1, codes))

    def without_oversized_groups(self) -> Self:
        """Drop values that are placeholders by their frequency alone."""
        if not self.sizes.any():
            return self
        limit = max(20, 10 * float(np.median(self.sizes[self.sizes > 0])))
        return type(self)(np.where(np.append(self.sizes, 0)[self.codes] > limit, -1, self.codes))

    @cached_property
    def sizes(self) -> Ints:
        return np.bincount(self.codes[self.codes >= 0], minlength=1)

    @cached_property
    def _order(self) -> Ints:
        """The rows that have a value, by value, and in random order within one."""
        rows = np.random.default_rng(0).permutation(np.flatnonzero(self.codes >= 0))
        return rows[np.argsort(self.codes[rows], kind="stable")]

    def list_pairs(self, *, same_group: bool = True) -> Ints:
        """Return pairs of rows, (2, pairs), that chain each group; or else the pairs that join adjacent groups."""
        indices = np.flatnonzero((np.diff(self.codes[self._order]) == 0) == same_group)
        return np.stack([self._order[indices], self._order[indices + 1]])

    def list_unrelated_pairs(self) -> Ints:
        """Return pairs of rows from adjacent groups: one for each group, or one for each row if groups are few."""
        if np.count_nonzero(self.sizes) >= _MIN_PEOPLE:
            return self.list_pairs(same_group=False)
        return np.stack([self._order, np.roll(self._order, self.sizes.max())])

    @property
    def could_identify_people(self) -> bool:
        """Whether it has many values, each on a few rows."""
        group_count = np.count_nonzero(self.sizes)
        return bool(group_count >= _MIN_PEOPLE and 1 < self.sizes.max() <= max(2, self.sizes.sum() / 5))


@dataclass(frozen=True)
class Similarity:
    """`ratio` is the mean squared distance within groups over that between adjacent groups.

    `purity` is the fraction of pairs within groups that are closer than three quarters of the unrelated pairs.
    """

    ratio: float = 1.0
    purity: float = 0.0


def measure_similarity(grouping: Grouping, group_ids: Ints, coordinates: Sequence[Floats]) -> Similarity:
    """Compare the pairs that `grouping` would add to `group_ids` with unrelated pairs.

    An insignificant ratio counts as 1. Unrelated pairs come from adjacent groups, which share site, batch and age as
    much as rows with equal values do.
    """
    pairs, unrelated_pairs = _sample_comparison(grouping, group_ids)
    best = Similarity()
    for values in coordinates if pairs.shape[1] and unrelated_pairs.shape[1] >= 7 else ():
        within, between = (np.square(values[a] - values[b]).sum(axis=1) for a, b in (pairs, unrelated_pairs))
        within_logs, between_logs = np.log(within + 1e-9), np.log(between + 1e-9)
        error = between_logs.std(ddof=1) * np.sqrt(1 / len(within) + 1 / len(between))
        ratio = float(within.mean() / between.mean())
        if between_logs.mean() - within_logs.mean() > _MIN_Z_SCORE * error and ratio < best.ratio:
            best = Similarity(ratio, float(np.mean(within < np.quantile(between, 0.25))))
    return best


def measure_agreement(grouping: Grouping, group_ids: Ints, fixed_columns: Sequence[Floats]) -> int:
    """Return -1 if rows of a group often differ in columns that cannot change, such as sex, and 0 for no evidence.

    Return 1 if they agree in all of them far more often than unrelated rows do.
    """
    pairs, unrelated_pairs = _sample_comparison(grouping, group_ids)
    if not fixed_columns or not pairs.shape[1] or unrelated_pairs.shape[1] < 7:
        return 0
    within, between = (
        ~np.any([np.abs(column[a] - column[b]) > 0 for column in fixed_columns], axis=0)
        for a, b in (pairs, unrelated_pairs)
    )
    if within.mean() < between.mean() / 2:  # less than chance, so the visits differ in how they write the values
        return 0
    if 1 - within.mean() > max(0.05, (1 - between.mean()) / 3):
        return -1
    chance = (between.sum() + 2) / (len(between) + 4)
    return int(within.mean() >= 0.97 and chance < 0.75 and chance ** within.sum() < 1e-6)


def group_without_visit_token(ids: Sequence[str]) -> Grouping:
    """Group `ids` after removing a visit token such as `_ses-2`."""
    return Grouping.from_texts([_VISIT_TOKEN.sub("", identifier.lower()) for identifier in ids])


def propose_id_groupings(ids: Sequence[str]) -> Iterator[Grouping]:
    """Yield the groupings by each part of the IDs that could be the person.

    The parts are the leading tokens, the trailing ones, one token, all tokens but one, the ID less a digit or two,
    and its leading or trailing characters.
    """
    tokens = [_TOKEN.findall(identifier.lower()) for identifier in ids]
    token_count = min(_MAX_TOKENS, max(map(len, tokens)))
    # Each column holds one token's number in sorted order, counted from the start or from the end.
    leading = [_encode_tokens([row[i] if i < len(row) else "" for row in tokens]) for i in range(token_count)]
    trailing = leading[::-1]
    if any(len(row) != token_count for row in tokens):
        trailing = [_encode_tokens([row[~i] if i < len(row) else "" for row in tokens]) for i in range(token_count)]
    leading, trailing = ([codes for codes in columns if codes.any()] for columns in (leading, trailing))
    parts = [columns[:size] for columns in (leading, trailing) for size in range(1, len(columns) + 1)]
    parts += [[codes] for codes in (*leading[1:], *trailing[1:])]
    parts += [leading[:index] + leading[index + 1 :] for index in range(1, len(leading) - 1)]
    for cut in (slice(-1), slice(-2), slice(1, None)):
        parts.append([_encode_tokens([identifier[cut].lower() for identifier in ids])])
    seen = set()
    for codes in chain(
        (reduce(_refine_codes, part, np.zeros(len(ids), np.int64)) for part in parts),
        _encode_prefixes(ids),
        _encode_prefixes([identifier[::-1] for identifier in ids]),
    ):
        if (content := codes.tobytes()) not in seen:
            seen.add(content)
            yield Grouping(codes).without_oversized_groups()


def _refine_codes(codes: Ints, column: Ints) -> Ints:
    return np.unique(codes * (column.max() + 1) + column, return_inverse=True)[1]


def _encode_prefixes(ids: Sequence[str]) -> Iterator[Ints]:
    """Yield the codes of ever longer prefixes of `ids`."""
    characters = np.array([identifier.lower() for identifier in ids], "U64").view(np.uint32).reshape(len(ids), -1)
    varying = np.flatnonzero((characters != characters[0]).any(axis=0))[:_MAX_CHARACTERS]
    return accumulate(characters.T[varying].astype(np.int64), _refine_codes, initial=np.zeros(len(ids), np.int64))


def _encode_tokens(tokens: Sequence[str]) -> Ints:
    """Number `tokens` in natural order. Leading zeros do not count."""
    keys = {token: token.lstrip("0").rjust(20) if token.isdigit() else token for token in set(tokens)}
    indices = {key: index for index, key in enumerate(sorted(set(keys.values())))}
    return np.array([indices[keys[token]] for token in tokens])


def _sample_comparison(grouping: Grouping, group_ids: Ints) -> tuple[Ints, Ints]:
    return _sample_pairs(grouping.list_pairs(), group_ids), _sample_pairs(grouping.list_unrelated_pairs(), group_ids)


def _sample_pairs(pairs: Ints, group_ids: Ints) -> Ints:
    pairs = pairs[:, group_ids[pairs[0]] != group_ids[pairs[1]]]
    return pairs[:, :: max(1, -(-pairs.shape[1] // _MAX_PAIRS))]
