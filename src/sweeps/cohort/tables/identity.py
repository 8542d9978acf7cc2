"""Match different spellings of a subject ID."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

_SITE_PREFIXED = re.compile(r"[^\W\d][\w-]*[-_]0*([1-9]\d{2,})")  # a shorter number may be a visit
_FREESURFER_AFFIXES = re.compile(r"^.*/(?=.)|\.long\..+")  # the subjects directory, and a longitudinal run's base


def normalise_id(identifier: str) -> str:
    """Return the canonical ID: equal for `sub-0050772`, `Sub_50772` and `50772`, but not for `sub-1` and `sub-10`."""
    text = re.sub(r"^sub(?:[-_ ]|(?=\d))", "", identifier.lower())
    text = re.sub(r"^(\d+)\.0$", r"\1", text)
    parts = re.findall(r"\d+|[^\W\d_]+", text)
    return "/".join(part.lstrip("0") or "0" for part in parts)


class Identifiers:
    """An index of IDs that supports lookup by alternative spellings."""

    def __init__(self, identifiers: Iterable[str]) -> None:
        self._by_lowercase_id = {identifier.lower(): identifier for identifier in identifiers}

    @cached_property
    def _by_normalised_id(self) -> dict[str, list[str]]:
        spellings = defaultdict(list)
        for identifier in self._by_lowercase_id.values():
            spellings[normalise_id(identifier)].append(identifier)
        return dict(spellings)

    def find(self, spelling: str) -> list[str]:
        """Return the IDs that match `spelling`: none, one, or several if it is ambiguous."""
        text = spelling.lower()
        for candidate in (text, text.removeprefix("sub-"), f"sub-{text}"):
            if candidate in self._by_lowercase_id:
                return [self._by_lowercase_id[candidate]]
        return self._by_normalised_id.get(normalise_id(text), []) if normalise_id(text) else []

    def find_across_sites(self, spelling: str) -> list[str]:
        """Return `find(spelling)`, or else the IDs with the same number after a site prefix is added or removed."""
        if ids := self.find(spelling) or self.find(spelling := _FREESURFER_AFFIXES.sub("", spelling)):
            return ids
        if prefixed := _SITE_PREFIXED.fullmatch(spelling):
            return self._by_normalised_id.get(prefixed[1], [])
        return self._by_number.get(normalise_id(spelling), [])

    @cached_property
    def _by_number(self) -> dict[str, list[str]]:
        spellings = defaultdict(list)
        for identifier in self._by_lowercase_id.values():
            if prefixed := _SITE_PREFIXED.fullmatch(identifier):
                spellings[prefixed[1]].append(identifier)
        return dict(spellings)
