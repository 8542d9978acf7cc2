"""Infer each column's type from its name and its values. Labels are not used."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sweeps.cohort.tables.numbers import MAX_DISCRETE_VALUES, Decimal, match_pattern, parse_number, parse_numbers
from sweeps.cohort.tables.reading import UNNAMED, Cells, normalise_text
from sweeps.sets import Flags, Floats, Ints

MISSING_TOKENS = (
    "",
    "n/a",
    "na",
    "n.a.",
    "nan",
    "null",
    "<na>",
    "#n/a",
    "#null!",
    "#value!",
    "#div/0!",
    "#ref!",
    "#num!",
)
_NUMERIC_MISSING_PATTERN = r"^(-+|–|—|\.|\?+)$"  # in a text column these may be categories
_STATA_MISSING_PATTERN = r"^\.[a-z_]?$"
IMAGE_SUFFIX = r"\.(nii|nii\.gz|hdr|img|hdr\.gz|img\.gz|mgz|mgh|mnc)$"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    rf"^(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?(\d\d|\d{{4}})|\d{{4}}-\d\d|\d\d?/\d{{4}}"
    rf"|\d\d?(st|nd|rd|th|\.)?[- /]?{_MONTH}[-, /.]*\d{{2,4}}|{_MONTH}[-. /]+(\d\d?,? )?\d{{2,4}}"
    r"|(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d|\d\d?:\d\d(:\d\d)?)([ t]\d\d?:\d\d.*)?$"
)
_PERSON_WORDS = {"participant", "subject", "subj", "sub", "patient", "pat", "pt", "person", "case", "record", "family"}
_NUMBERING_WORDS = {"id", "no", "nr", "num", "number", "code", "serial", "#"}
_ID_WORDS = _PERSON_WORDS | _NUMBERING_WORDS
_ID_WORDS |= {"index", "s", "n", "sn", "hospital", "file", "folder", "chart", "study", "phone"}
_DATE_WORDS = {"date", "dob", "datum", "timestamp"}
_EVENT_WORDS = {"admitted", "admission", "discharged", "discharge", "visit"}
_SITE_WORDS = {"site", "centre", "center", "scanner", "hospital"}
_PERSON_ID_NAME = re.compile(
    rf"(src|u)?({'|'.join(sorted(_PERSON_WORDS))}|individual)(id|no|nr|num|number|key|code)"
    r"|(child|twin)(id|key|code)|[erp]id|guid|mrn"
)
_MAX_VISITS = 20  # rows per value in a column of person IDs


class Kind(StrEnum):
    NUMBER = "number"
    CATEGORY = "category"
    DATE = "date"
    TEXT = "free text"
    IDENTIFIER = "identifier"
    IMAGE = "image path"
    EMPTY = "empty"


@dataclass(frozen=True, eq=False)
class Column:
    """A dictionary-encoded column.

    `codes` indexes `texts` (distinct, normalised) and `numbers` (NaN for text), and is -1 for a missing value.
    """

    name: str
    kind: Kind
    cells: Cells
    codes: Ints
    texts: Cells
    numbers: Floats
    numeric: bool
    ambiguous: str | None

    @property
    def key(self) -> str:
        return normalise_text(self.name)

    @cached_property
    def levels(self) -> tuple[str, ...] | None:
        """The categories in order, or None for a numeric column."""
        return None if self.numeric else tuple(sorted(set(self._canonical_texts)))

    @property
    def values(self) -> Floats:
        """Each row's number, or its index in `levels`; NaN for a missing value."""
        return self.encode_with(self.levels)

    def encode_with(self, levels: Sequence[str] | None) -> Floats:
        """Return `values` encoded with another cohort's `levels` (None if numeric).

        An unseen category is encoded as `len(levels)`.
        """
        level_indices = {level: index for index, level in enumerate(levels or ())}
        lookup = (
            self.numbers
            if levels is None
            else [level_indices.get(text, len(level_indices)) for text in self._canonical_texts]
        )
        return np.append(lookup, np.nan)[self.codes]

    @property
    def non_numeric_mask(self) -> Flags:
        """A mask of the non-numeric cells of a numeric column."""
        return np.append(np.isnan(self.numbers) & self.numeric, False)[self.codes]

    def match_value(self, value: str) -> Flags:
        """Return a mask of the rows equal to `value` as text, or else as a number: Excel stores 295.30 as 295.3."""
        matches = pc.equal(self.texts, normalise_text(value)).to_numpy(zero_copy_only=False)
        if not matches.any() and (number := parse_number(value)) is not None:
            matches = self.numbers == number
        return np.append(matches, False)[self.codes]

    def as_category(self) -> "Column":
        return replace(self, kind=Kind.CATEGORY, numeric=False)

    def get_cell_text(self, row: int | np.integer) -> str:
        return self.cells[row].as_py()

    def list_written_values(self) -> list[float | str | None]:
        """Return each row's number, or the first spelling of its category; None for a missing value."""
        values = self.values
        if self.numeric:
            return [None if np.isnan(value) else value for value in values.tolist()]
        level_indices, first_rows = np.unique(values, return_index=True)
        spellings = {
            index: self.get_cell_text(row)
            for index, row in zip(level_indices.tolist(), first_rows.tolist(), strict=True)
        }
        return [spellings.get(value) if value >= 0 else None for value in values.tolist()]

    @cached_property
    def _canonical_texts(self) -> list[str]:
        pairs = zip(self.texts.to_pylist(), self.numbers, strict=True)
        return [text if np.isnan(number) else f"{number:.15g}" for text, number in pairs]


def split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def read_column(name: str, cells: Cells, missing: Sequence[str], decimal: Decimal | None) -> Column:
    codes, texts = _encode_cells(cells)
    is_missing = pc.is_in(texts, pa.array([*MISSING_TOKENS, *map(normalise_text, missing)])).to_numpy(
        zero_copy_only=False
    )
    codes, texts = _remove_codes(codes, is_missing), texts.filter(~is_missing)
    parsed = parse_numbers(texts, decimal)
    numbers = parsed.values
    is_missing = np.isin(numbers, [number for code in missing if (number := parse_number(code)) is not None])
    if np.isnan(numbers).any() and np.isfinite(numbers).any():
        is_stata_missing = match_pattern(texts, _STATA_MISSING_PATTERN)
        is_missing |= is_stata_missing & (
            match_pattern(texts, r"^\..") | (is_stata_missing | np.isfinite(numbers)).all()
        )
    if 0 < np.isnan(numbers).sum() < len(numbers) - 1:
        is_missing |= match_pattern(texts, _NUMERIC_MISSING_PATTERN) & (
            np.isnan(numbers).sum() <= np.isfinite(numbers).sum()
        )
    if is_missing.any():
        codes, texts, numbers = _remove_codes(codes, is_missing), texts.filter(~is_missing), numbers[~is_missing]
    counts = np.bincount(codes + 1, minlength=len(texts) + 1)[1:]
    numeric = _is_numeric(texts, numbers, counts)
    kind = _infer_numeric_kind(name, texts, numbers, counts) if numeric else _infer_text_kind(name, texts, counts)
    column = Column(name, kind, cells, codes, texts, numbers, numeric, parsed.ambiguous)
    return column.as_category() if kind is Kind.CATEGORY else column


def _encode_cells(cells: Cells) -> tuple[Ints, Cells]:
    encoded = cells.dictionary_encode()
    codes, texts = encoded.indices.to_numpy(), encoded.dictionary
    lower = pc.utf8_lower(texts)
    if len(texts) and b" " in memoryview(lower.buffers()[2]).tobytes():
        lower = pc.replace_substring_regex(lower, r"\s+", " ")
    if len(texts) <= 1000:  # where they may be labels or categories, 1.0 is 1
        lower = pc.replace_substring_regex(lower, r"^(-?\d+)\.0{1,2}$", r"\1")
    if lower.equals(texts):
        return codes, texts
    reencoded = pc.utf8_normalize(lower, "NFC").dictionary_encode()
    return reencoded.indices.to_numpy()[codes], reencoded.dictionary


def _remove_codes(codes: Ints, is_removed: Flags) -> Ints:
    return np.append(np.where(is_removed, -1, np.cumsum(~is_removed) - 1), -1).astype(np.int32)[codes]


def _is_numeric(texts: Cells, numbers: Floats, counts: Ints) -> bool:
    """Return whether a column is numeric, tolerating a few typos. `0, 1, 2, None` is categorical."""
    is_text = np.isnan(numbers)
    text_count, filled_count = counts[is_text].sum(), counts.sum()
    if not text_count or 2 * text_count >= filled_count:
        return bool(filled_count and not text_count)
    if (~is_text).sum() > MAX_DISCRETE_VALUES:
        return True
    return bool(text_count <= max(2, 0.05 * filled_count)) and not match_pattern(texts, "^(none|no|nil)$").any()


def is_person_id_name(name: str) -> bool:
    """Return whether the column `name` denotes a person's ID, as `subject_id`, `PATNO` and `RID` do."""
    words = set(split_words(name))
    return not _is_numbered_item(name) and bool(
        _PERSON_ID_NAME.fullmatch("".join(split_words(name)))
        or (words & _PERSON_WORDS and words <= _PERSON_WORDS | _NUMBERING_WORDS)
    )


def _is_numbered_item(name: str) -> bool:
    """Return whether `name` is an abbreviation and a number, such as the item `pat1` or the protein `S100`."""
    return bool(re.fullmatch(r"[a-z]{1,4}(?<!id)[-_. ]?\d+[a-z]?", name.lower()))


def _is_id_name(name: str) -> bool:
    if is_person_id_name(name) or _is_numbered_item(name):
        return is_person_id_name(name)
    words = set(split_words(name))
    has_id_suffix = any(
        word.removesuffix("id") in {*_PERSON_WORDS, "p", "s", "u", "scan", "study"}
        for word in words
        if word.endswith("id")
    )
    return bool(words & {"id", "mrn"} or has_id_suffix or (words and words <= _ID_WORDS and words - _SITE_WORDS))


def _has_repeated_ids(name: str, distinct_count: int, filled_count: int) -> bool:
    """Return whether a column such as `subject_id` contains IDs that repeat over several visits."""
    words = set(split_words(name))
    if is_person_id_name(name) and not words <= {"pt", "sub", "case", "family", "record"}:  # ambiguous with measures
        return distinct_count >= 5
    min_distinct_count = 100 if words & _SITE_WORDS else 15
    return (
        _is_id_name(name) and words != {"n"} and distinct_count >= max(min_distinct_count, filled_count / _MAX_VISITS)
    )


def _infer_numeric_kind(name: str, texts: Cells, numbers: Floats, counts: Ints) -> Kind:
    words, values, filled_count = set(split_words(name)), numbers[~np.isnan(numbers)], int(counts.sum())
    first_day = 1000 if words & _DATE_WORDS else 30_000 if words & _EVENT_WORDS else np.inf
    if first_day < values.min() <= values.max() < 60_000:  # Excel's day numbers
        return Kind.DATE
    if (values != np.round(values)).any():
        return Kind.NUMBER
    mostly_unique = len(values) >= max(10, 0.7 * filled_count)
    if _has_repeated_ids(name, len(values), filled_count) or (
        mostly_unique and (_is_id_name(name) or name.startswith(UNNAMED))
    ):
        return Kind.IDENTIFIER
    year_count = counts[(numbers >= 1900) & (numbers <= 2040)].sum()
    if year_count >= 0.9 * filled_count or (values.min() > 19e6 and match_pattern(texts, _DATE).all()):
        return Kind.DATE
    # A measure with so narrow a range would repeat values several times as often.
    expected_repeats = filled_count**2 / (2 * np.ptp(values) + 2)
    consecutive = 30 <= len(values) > np.ptp(values) / 2.5 and 3 * (filled_count - len(values)) <= expected_repeats - 6
    if mostly_unique and (consecutive or values.min() >= 1e8 or match_pattern(texts, r"^0\d").any()):
        return Kind.IDENTIFIER
    is_site_name = words & _SITE_WORDS and words <= _SITE_WORDS | _NUMBERING_WORDS | {"study", "scan", "mri", "imaging"}
    return Kind.CATEGORY if is_site_name and len(values) <= 100 else Kind.NUMBER


def _infer_text_kind(name: str, texts: Cells, counts: Ints) -> Kind:
    filled_count = int(counts.sum())
    if not filled_count:
        return Kind.EMPTY
    if 2 * counts[match_pattern(texts, IMAGE_SUFFIX)].sum() > filled_count:
        return Kind.IMAGE
    if 2 * counts[match_pattern(texts, _DATE)].sum() > filled_count:
        return Kind.DATE
    if _has_repeated_ids(name, len(texts), filled_count):
        return Kind.IDENTIFIER
    mean_space_count = np.average(pc.count_substring(texts, " ").to_numpy(), weights=counts)
    if mean_space_count >= 3 and len(texts) > max(10, 0.25 * filled_count):
        return Kind.TEXT
    if len(texts) > max(10, 0.7 * filled_count):
        return Kind.TEXT if mean_space_count >= 1 or match_pattern(texts, r"^\d+/\d+$").all() else Kind.IDENTIFIER
    return Kind.CATEGORY
