"""Parse numbers in spreadsheet formats: decimal commas, digit grouping and unit suffixes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sweeps.cohort.tables.reading import Cells
from sweeps.sets import Flags, Floats

type Decimal = Literal["point", "comma"]

_NUMBER_PATTERNS = {
    "point": r"^[-+]?((\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+)([eE][-+]?\d+)?$",
    "comma": r"^[-+]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)([eE][-+]?\d+)?$",
}
_WITH_UNIT = r"^(?P<number>[-+]?[\d.,]*\d) ?(?P<unit>%|[^\d\s.,+\-]{1,8})$"
_FULLWIDTH_TEXT = "^[ -~！-～−]*[！-～][ -~！-～]*$"  # no other symbols, as NFKC would turn 10² into 102
BOUND_PREFIX = r"^([<>]=?|[≤≥]) ?"  # `<5` among measurements is 5, the detection limit
MAX_DISCRETE_VALUES = 12  # distinct numbers; up to this count, a column may be categorical
_SAMPLE_SIZE = 200


@dataclass(frozen=True, eq=False)
class Numbers:
    """`values` is NaN for non-numeric text. `ambiguous` is a text such as 1,234 whose decimal sign is unknown."""

    values: Floats
    ambiguous: str | None = None


def match_pattern(texts: Cells, pattern: str) -> Flags:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def infer_decimal_sign(columns: Iterable[Cells]) -> Decimal | None:
    """Return the decimal sign of the majority of the unambiguous numbers in `columns`, or None on a tie."""
    sample = pa.concat_arrays([cells[:_SAMPLE_SIZE] for cells in columns])
    return _select_majority_sign(*_match_number_formats(sample[: 500 * _SAMPLE_SIZE]))


def parse_numbers(texts: Cells, decimal: Decimal | None) -> Numbers:
    """Parse one column's distinct `texts`. A decimal sign inferred from them overrides the file's, `decimal`."""
    if decimal != "comma":
        try:
            return Numbers(_mask_non_finite(pc.cast(texts, pa.float64())))
        except pa.ArrowInvalid:
            pass
    if (is_fullwidth := match_pattern(texts, _FULLWIDTH_TEXT)).any():
        texts = pc.if_else(is_fullwidth, pc.utf8_normalize(texts, "NFKC"), texts)
    texts = pc.replace_substring_regex(texts, "^'", "")
    texts = pc.replace_substring_regex(texts, "^[−–]", "-")
    texts = pc.replace_substring_regex(texts, r"^\(([\d.,]+)\)$|^(\d+[.,]\d+)-$", r"-\1\2")  # as accountants write
    texts = pc.replace_substring_regex(texts, r"(\d)[ \x{a0}\x{202f}'’](\d{3})", r"\1\2")
    texts = _strip_unit(texts)
    if np.logical_or(*_match_number_formats(texts)).sum() > MAX_DISCRETE_VALUES:
        texts = pc.replace_substring_regex(texts, BOUND_PREFIX, "")
    matches_point, matches_comma = _match_number_formats(texts)
    sign = _select_majority_sign(matches_point, matches_comma) or decimal
    matches_both = matches_point & matches_comma & match_pattern(texts, ",")
    ambiguous = texts[int(matches_both.argmax())].as_py() if sign is None and matches_both.any() else None
    uses_comma = matches_comma & (~matches_point | (sign == "comma"))
    swapped = pc.replace_substring(pc.replace_substring(texts, ".", ""), ",", ".")
    normalised = pc.if_else(uses_comma, swapped, pc.replace_substring(texts, ",", ""))
    return Numbers(
        _mask_non_finite(pc.cast(pc.if_else(matches_point | matches_comma, normalised, "nan"), pa.float64())), ambiguous
    )


def parse_number(text: str) -> float | None:
    """Parse the `text` of a setting as a finite number, or return None."""
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        return None
    return value if np.isfinite(value) and "_" not in text else None


def _mask_non_finite(numbers: Cells) -> Floats:
    values = numbers.to_numpy()
    return np.where(np.abs(values) < 1e30, values, np.nan)


def _match_number_formats(texts: Cells) -> tuple[Flags, Flags]:
    return match_pattern(texts, _NUMBER_PATTERNS["point"]), match_pattern(texts, _NUMBER_PATTERNS["comma"])


def _select_majority_sign(matches_point: Flags, matches_comma: Flags) -> Decimal | None:
    point_count, comma_count = (matches_point & ~matches_comma).sum(), (matches_comma & ~matches_point).sum()
    return None if point_count == comma_count else "point" if point_count > comma_count else "comma"


def _strip_unit(texts: Cells) -> Cells:
    """Strip a unit that is the column's only one and occurs in several values (`70 kg`), but not a typo (`7o`)."""
    parts = pc.extract_regex(texts, _WITH_UNIT)
    units = pc.utf8_lower(pc.struct_field(parts, "unit")).drop_null()
    min_count = 3 if len(units) and len(units[0].as_py()) > 1 else max(3, len(texts) / 2)
    if len(units.unique()) != 1 or (len(units) < min_count and units[0].as_py() != "%"):
        return texts
    return pc.coalesce(pc.struct_field(parts, "number"), texts)
