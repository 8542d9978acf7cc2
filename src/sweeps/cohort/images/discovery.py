"""Find each subject's file for a map: in a column of paths, or in a directory by pattern and ID."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from sweeps.cohort.tables.columns import IMAGE_SUFFIX, Column
from sweeps.cohort.tables.identity import Identifiers
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import InputError, format_count, format_list, format_override

# In order of preference. The first that matches any file is used for all, so that maps are never mixed.
PATTERNS = {
    "t1": ("*_t1.*", "*space-*desc-preproc*_t1w.*", "*space-*_t1w.*", "wm[!c]*", "wm*"),
    "gmd": (
        *(
            "smwp1*",
            "s[0-9]*mwp1*",
            "sm0wp1*",
            "smwc1*",
            "s[0-9]*mwc1*",
            "*_gmd.*",
            "swp1*",
            "swc1*",
            "*_gm_mod_s[0-9]*",
        ),
        *("mwp1*", "m0wp1*", "mwc1*", "*_gm_mod.*", "*space-*label-gm*mod*", "*space-*label-gm*", "wp1*", "wc1*"),
    ),
    "lvc": ("*_lvc.*", "swj_*", "wj_*", "jy_*", "*jacobian*"),
}
_UNSMOOTHED = re.compile(r"m0?w[cp]1|w[cp]1|.*label-gm|.*_gm_mod\.")
_TOOL_PREFIX = re.compile(r"^(s\d*)?(m0?w[cp]\d|w[cp]\d|wj_|jy_|wm)")
_BIDS_SUBJECT = re.compile(r"sub[-_]?[a-z0-9]")
_OTHER_ENTITY = re.compile(r"(?<![a-z0-9])(ses|run|res|acq|space|desc|label|rec)-[a-z0-9]+")


def read_listed_paths(column: Column, table: Path) -> list[Path | None]:
    """Return the paths in `column`, resolved against the directory of `table`. Both separator styles are accepted."""
    cells = zip(column.cells.to_pylist(), column.codes, strict=True)
    return [None if code < 0 else table.parent / Path(text.replace("\\", "/")).expanduser() for text, code in cells]


def infer_subject_id(file: Path) -> str:
    """Return an ID for a `file` that no table lists: its BIDS subject, or its name without tool affixes."""
    if bids := re.search(r"sub-[A-Za-z0-9]+", file.name) or re.search(r"sub-[A-Za-z0-9]+", file.as_posix()):
        return bids[0]
    stem = re.sub(IMAGE_SUFFIX, "", file.name, flags=re.IGNORECASE)
    return re.sub(r"_(t1w?|gmd|lvc)$", "", _TOOL_PREFIX.sub("", stem), flags=re.IGNORECASE) or stem


class ImageDirectory:
    def __init__(self, root: Path, patterns: dict[str, str | None]) -> None:
        if not root.is_dir():
            raise InputError(f"data.images: {root} is not a directory.")
        self.root = root
        self.patterns = {**PATTERNS, **{name.lower(): (text,) for name, text in patterns.items() if text}}
        self.custom_features = {name.lower() for name in patterns}
        self.files = sorted(self._walk_images())

    def _walk_images(self) -> Iterator[Path]:
        visited = set()
        for directory, directories, names in os.walk(self.root, followlinks=True):
            real_path = os.path.realpath(directory)
            directories[:] = [] if real_path in visited else [name for name in directories if not name.startswith(".")]
            lowercase_names = {name.lower() for name in names}
            for name in () if real_path in visited else names:
                # An .hdr/.img pair is listed once, as the header.
                has_header = ".img" in name.lower() and name.lower().replace(".img", ".hdr") in lowercase_names
                if re.search(IMAGE_SUFFIX, name.lower()) and not name.startswith(".") and not has_header:
                    yield Path(directory, name).relative_to(self.root)
            visited.add(real_path)

    def match_files(self, feature: str) -> tuple[str, list[Path]]:
        """Return the first pattern of `feature` that matches any file, and its files relative to `root`."""
        for pattern in self.patterns.get(feature, ()):
            if files := [file for file in self.files if _matches_pattern(file, pattern.lower())]:
                return pattern, files
        return "", []

    def list_features(self) -> list[str]:
        return [feature for feature in self.patterns if self.match_files(feature)[1]]

    def explain_missing_feature(self, feature: str) -> str:
        tried_patterns = format_list(self.patterns.get(feature, ["nothing"]), 5)
        contents = f"It holds {format_list(self.files, 3)}." if self.files else "It holds no images."
        example = format_override(f"data.patterns.{feature}", "PREFIX*")
        return (
            f"{self.root} has no {feature} maps (looked for {tried_patterns}). "
            f"{contents} Say which they are with {example}"
        )

    def find_paths(
        self, feature: str, ids: Sequence[str], all_ids: Sequence[str], smoothed: bool, diagnostics: Diagnostics
    ) -> list[Path | None]:
        """Return the file of `feature` for each of `ids`, or None where there is none.

        `all_ids` includes the excluded subjects, whose files are not reported as unmatched.
        """
        pattern, files = self.match_files(feature)
        diagnostics.notices.append(f"{feature}: {format_count(len(files), 'file')} in {self.root} match {pattern}")
        if feature == "gmd" and not smoothed and _UNSMOOTHED.match(files[0].name.lower()):
            diagnostics.notices.append(
                "These gmd maps look unsmoothed. To smooth them as the paper did: data.smooth_mm=8"
            )
        identifiers, requested_ids = Identifiers(all_ids), set(ids)
        files_by_id, unmatched_files = defaultdict(list), []
        for file in files:
            matched_ids = _match_subject_ids(file, pattern, identifiers)
            if len(matched_ids) > 1 and requested_ids & matched_ids:
                diagnostics.problems.append(
                    f"{file} could be the image of {format_list(sorted(matched_ids))}. Rename one."
                )
            for matched_id in matched_ids:
                files_by_id[matched_id].append(file)
            if not matched_ids:
                unmatched_files.append(file)
        if unmatched_files:
            # If subjects also lack an image, the unmatched files are probably theirs, under a different ID.
            messages = (
                diagnostics.notices if all(files_by_id[identifier] for identifier in ids) else diagnostics.problems
            )
            messages.append(
                f"{format_count(len(unmatched_files), f'{feature} image')} with no row in the table: "
                f"{format_list(unmatched_files)}."
            )
        if ambiguous_subjects := [
            f"{i} ({format_list(files_by_id[i], 3)})" for i in dict.fromkeys(ids) if len(files_by_id[i]) > 1
        ]:
            diagnostics.problems.append(
                f"Several {feature} images match {pattern} for {format_list(ambiguous_subjects, 5)}. "
                f"Narrow it with data.patterns.{feature}, or list each row's file in a column of the table."
            )
        return [self.root / files_by_id[identifier][0] if files_by_id[identifier] else None for identifier in ids]


def _matches_pattern(file: Path, pattern: str) -> bool:
    text = (file.as_posix() if "/" in pattern else file.name).lower()
    return any(fnmatchcase(name, pattern) for name in (text, text.replace(".hdr", ".img")))


def _match_subject_ids(file: Path, pattern: str, identifiers: Identifiers) -> set[str]:
    """Return the IDs that occur as complete words in the name of `file`, or else of its nearest parent directory."""
    stem = re.sub(IMAGE_SUFFIX, "", file.name.lower())
    prefix = re.split(r"[*?[]", pattern.lower().rpartition("/")[2])[0]
    for name in (_TOOL_PREFIX.sub("", stem), stem.removeprefix(prefix), stem, *reversed(file.parent.parts)):
        if matched_ids := _find_ids_in_name(name.lower(), identifiers):
            return matched_ids
    return set()


def _find_ids_in_name(name: str, identifiers: Identifiers) -> set[str]:
    subject = _BIDS_SUBJECT.search(name) if "subj" not in name else None
    words = list(re.finditer(r"[^-_. ]+", name))
    entity_spans = [entity.span() for entity in _OTHER_ENTITY.finditer(name)]
    starts = [word.start() for word in words if not any(a <= word.start() < b for a, b in entity_spans)]
    matched_ids: set[str] = set()
    matched_end = 0
    for start in [subject.start()] if subject else starts:
        for end in reversed([word.end() for word in words if word.end() > max(start, matched_end)]):
            if matches := identifiers.find(name[start:end]):
                matched_ids.update(matches)
                matched_end = end
                break
    return matched_ids
