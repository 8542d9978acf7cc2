"""Find the covariate columns (age, sex, site and date), which describe the cohort."""

import re

from sweeps.cohort.settings import DataSettings
from sweeps.cohort.tables.columns import Column, Kind, split_words
from sweeps.cohort.tables.dates import convert_to_periods
from sweeps.cohort.tables.reading import normalise_text
from sweeps.cohort.tables.records import Records
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import InputError, format_list, format_override
from sweeps.sets import DATE

_ROLE_WORDS = {"age": {"age"}, "sex": {"sex", "gender"}, "site": {"site", "centre", "center"}}
_NEUTRAL_WORDS = {"at", "in", "of", "the", "years", "year", "yrs", "yr", "y", "months", "id", "code", "name", "m", "f"}
_ASSESSMENT_WORDS = {"interview", "scan", "scanning", "mri", "imaging", "visit", "current", "assessment", "exam"}
_ASSESSMENT_WORDS |= {"study", "baseline", "bl", "enrolment", "enrollment"}
_ASSESSMENT_WORDS |= {"participant", "subject", "patient", "biological"}
_EXCLUDING_WORDS = {"onset", "first", "diagnosis", "dx", "death", "mother", "father", "maternal", "paternal"}
_EXCLUDING_WORDS |= {"parent", "gestational", "brain", "predicted", "gap", "group"}
_EXCLUDING_WORDS |= {"menarche", "partner", "hormone", "tumor"}
_DATE_WORDS = {"date", "datum", "year", "time", "acq", "acquisition", "timestamp", "datetime"}
_UNRELATED_DATE_WORDS = {"dob", "birth", "born", "birthdate", "birthday", "yob", "dod", "died", "export", "modified"}


def find_covariates(
    records: Records, data: DataSettings, reserved_keys: set[str], diagnostics: Diagnostics
) -> dict[str, Column]:
    """Return the column of each role that is found. `reserved_keys` are the keys of the label and the ID."""
    covariates = {}
    for role in _ROLE_WORDS:
        if not getattr(data, role) and _rank_name(role, data.label or "") in (0, 1, 2):  # the label has no other role
            continue
        with diagnostics.collect_problems():
            if column := _find_column(role, records, getattr(data, role), reserved_keys, diagnostics):
                covariates[role] = column if role == "age" else column.as_category()
    with diagnostics.collect_problems():
        if periods := _find_periods(records, data.date, reserved_keys):
            covariates[DATE] = periods
    if covariates:
        roles = (f'{role} from "{column.name}"' for role, column in covariates.items())
        diagnostics.facts.append(
            f"Taken: {format_list(roles)}. data.age, data.sex, data.site and data.date name other columns."
        )
    return covariates


def _find_periods(records: Records, name: str | None, reserved_keys: set[str]) -> Column | None:
    """Return the periods of the column `name`, or by default of the column of dates whose name fits best."""
    if name:
        if normalise_text(name) in reserved_keys or (name.lower() == "none" and not records.find_tables_with("none")):
            return None
        if not (periods := convert_to_periods(records.get_column(name, "data.date"))).levels:
            raise InputError(f'data.date: column "{periods.name}" holds no dates, years or numbers.')
        return periods
    columns = [
        column
        for column in map(records.get_column, records.names)
        if column.kind is Kind.DATE
        and column.key not in reserved_keys
        and not set(split_words(column.name)) & (_UNRELATED_DATE_WORDS | _EXCLUDING_WORDS)
        and (set(split_words(column.name)) & _DATE_WORDS or not column.numeric)
        and not re.fullmatch(r"\d\d?:\d\d.*", column.texts[0].as_py())  # a time of day
    ]
    columns.sort(
        key=lambda column: not set(split_words(column.name)) <= _DATE_WORDS | _NEUTRAL_WORDS | _ASSESSMENT_WORDS
    )
    return next((periods for periods in map(convert_to_periods, columns) if len(periods.levels or ()) > 1), None)


def _find_column(
    role: str, records: Records, name: str | None, reserved_keys: set[str], diagnostics: Diagnostics
) -> Column | None:
    if name:
        if name.lower() == "none" and not records.find_tables_with("none"):
            return None
        column = records.get_column(name, f"data.{role}")
        if role == "age" and not column.numeric:
            raise InputError(f'data.age: column "{column.name}" does not hold numbers.')
        return None if normalise_text(name) in reserved_keys else column
    candidates: dict[int, list[Column]] = {}
    for key, column_name in records.names.items():
        if key not in reserved_keys and (rank := _rank_name(role, column_name)) is not None:
            column = records.get_column(key)
            if column.kind is not Kind.EMPTY and (column.numeric or role != "age"):
                candidates.setdefault(rank, []).append(column)
    best_columns = candidates[min(candidates)] if candidates else []
    if len(best_columns) > 1:
        diagnostics.notices.append(
            f"{format_list((column.name for column in best_columns), 5)} could each be the subject's {role}, "
            f"so none is taken. Say which, e.g. {format_override(f'data.{role}', best_columns[0].name)}"
        )
    return best_columns[0] if len(best_columns) == 1 else None


def _rank_name(role: str, name: str) -> int | None:
    """Return how closely `name` matches `role`, from 0 for the bare word to 3, or None if it does not match."""
    words = split_words(name)
    qualifiers = set(words) - _ROLE_WORDS[role]
    if not set(words) & _ROLE_WORDS[role] or qualifiers & _EXCLUDING_WORDS:
        return None
    if qualifiers <= _NEUTRAL_WORDS | _ASSESSMENT_WORDS:
        if qualifiers & _ASSESSMENT_WORDS:
            return 2
        return 1 if qualifiers else 0
    return 3 if words[0] in _ROLE_WORDS[role] else None
