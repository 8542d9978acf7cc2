"""Load and audit a cohort. Training and `sweeps check` both call `audit_cohort`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from sweeps.cohort.images.cache import ImageCache
from sweeps.cohort.images.discovery import ImageDirectory, read_listed_paths
from sweeps.cohort.images.maps import LoadedMap, load_map, read_coarse_maps
from sweeps.cohort.linkage import Evidence, link_records
from sweeps.cohort.settings import ALL_MAPS, DEFAULT_MAP, DataSettings
from sweeps.cohort.simulation import get_default_cohort
from sweeps.cohort.tables.association import LEAKAGE_STRENGTH, measure_association
from sweeps.cohort.tables.audit import check_cells, choose_columns, select_keys
from sweeps.cohort.tables.columns import Column, Kind
from sweeps.cohort.tables.dates import read_dates
from sweeps.cohort.tables.labels import Labelling
from sweeps.cohort.tables.numbers import MAX_DISCRETE_VALUES
from sweeps.cohort.tables.reading import normalise_text
from sweeps.cohort.tables.records import Records, read_records
from sweeps.cohort.tables.roles import find_covariates
from sweeps.cohort.tables.selection import check_divisor, format_drop_advice, select_subjects
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import InputError, format_count, format_list, suggest_nearest
from sweeps.core.files import compute_digest
from sweeps.core.targets import Labels, Target
from sweeps.sets import CONFOUNDS, DATE, DIVISOR, SITE, TABLE, ImageSource, Ints, Subjects, TableSource, TrainingSet


@dataclass(frozen=True, eq=False)
class Cohort:
    """An immutable cohort. `subjects`, `labels` and `group_ids` do not depend on which features were loaded."""

    subjects: list[str]
    labels: Labels
    group_ids: Ints
    target: Target
    label_values: tuple[str, ...]  # the class values in the table, regardless of data.class_names
    features: Mapping[str, ImageSource | TableSource]
    default_feature: str
    eligible_voxels: Mapping[str, int]
    covariates: Mapping[str, Column]
    set_aside: Mapping[str, int]
    simulated: bool
    adjustment_covariates: Mapping[str, TableSource]  # SITE if data.site is set, DATE, and any CONFOUNDS
    identifiers: Mapping[str, list[str]]  # the cells of other columns that may identify people

    def __len__(self) -> int:
        return len(self.subjects)

    @cached_property
    def key(self) -> str:
        """The digest of the subject IDs, labels and group IDs."""
        return compute_digest([subject.lower() for subject in self.subjects], self.labels, self.group_ids)

    @property
    def maps(self) -> list[str]:
        return [name for name in self.features if name != TABLE]

    def create_dataset(self, features: Sequence[str], seed: int) -> TrainingSet:
        sources = {name: self.features[name] for name in features}
        return TrainingSet(
            Subjects(sources, np.arange(len(self)), self.adjustment_covariates),
            self.labels,
            self.group_ids,
            seed,
            self.target,
        )


@dataclass
class Audit:
    """The possibly partial result of an audit. `cohort` is None if `diagnostics` has problems."""

    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    cohort: Cohort | None = None
    records: Records | None = None
    labelling: Labelling | None = None
    covariates: dict[str, Column] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)  # by normalised column name


@dataclass(frozen=True)
class Roles:
    """The columns named by keys outside `data.*`. Rows with equal values in `group` share a group ID."""

    group: str | None = None
    confounds: tuple[str, ...] = ()
    infer_groups: bool = True


def audit_cohort(data: DataSettings, features: Collection[str], cache: Path, roles: Roles | None = None) -> Audit:
    """Load `features` of the cohort that `data` describes, and collect all diagnostics."""
    audit = Audit()
    with audit.diagnostics.collect_problems():
        _load_cohort(
            data if data.table else get_default_cohort(data, cache), set(features), cache, roles or Roles(), audit
        )
    audit.diagnostics.problems = list(dict.fromkeys(audit.diagnostics.problems))
    return audit


def _load_cohort(
    data: DataSettings, requested_features: set[str], cache_directory: Path, roles: Roles, audit: Audit
) -> None:
    diagnostics = audit.diagnostics
    all_records = read_records(data, diagnostics)
    selection = select_subjects(all_records, data, diagnostics)
    if not len(selection.rows):
        return
    audit.records = records = all_records.take(selection.rows)
    audit.labelling = labelling = selection.labelling
    if labelling and data.class_names:
        if not labelling.target.classes:
            raise InputError(f'data.class_names does not apply: the label "{labelling.target.name}" is a number.')
        names = data.class_names if data.classes else data.class_names[::-1]
        audit.labelling = labelling = labelling._replace(target=replace(labelling.target, classes=names))
    if normalise_text(joined_name := ", ".join(roles.confounds)) in records.names:  # one name with a comma
        roles = replace(roles, confounds=(joined_name,))
    _assign_roles(records, data, roles, audit)
    columns = {key: records.get_column(key) for key in records.names if key != records.id_key}
    path_columns = {key: column for key, column in columns.items() if column.kind is Kind.IMAGE}
    audit.roles |= dict.fromkeys(path_columns, "map")
    directory = ImageDirectory(data.images, data.patterns) if data.images else None
    map_names = list(dict.fromkeys([*path_columns, *(directory.list_features() if directory else [])]))
    default_feature = (
        "gmd"
        if "gmd" in map_names or len(map_names) > 1 or (directory and not map_names)
        else next(iter(map_names), TABLE)
    )
    if ALL_MAPS in requested_features:
        requested_features = (requested_features - {ALL_MAPS}) | (set(map_names) or {default_feature})
    requested_features = {default_feature if name == DEFAULT_MAP else name for name in requested_features}

    sources: dict[str, ImageSource | TableSource] = {}
    loaded_maps: dict[str, LoadedMap] = {}
    image_cache = ImageCache(cache_directory / "images", data.smooth_mm, data.voxel_mm)

    def find_paths(name: str, diagnostics: Diagnostics) -> list[Path | None]:
        if name in path_columns and not (directory and name in directory.custom_features):
            return read_listed_paths(path_columns[name], records.find_tables_with(name)[0].table.path)
        if directory and name in map_names:
            return directory.find_paths(name, records.ids, all_records.ids, bool(data.smooth_mm), diagnostics)
        if directory and name in directory.patterns:
            raise InputError(directory.explain_missing_feature(name))
        hint = (
            suggest_nearest(name, [*map_names, TABLE]) if map_names else "Give data.images, or a column of image paths."
        )
        raise InputError(f'features: the cohort has no "{name}". {hint}')

    for name in sorted(requested_features - {TABLE}):
        with diagnostics.collect_problems():
            paths = find_paths(name, diagnostics)
            loaded_maps[name] = load_map(name, records.ids, paths, data.mask, image_cache, diagnostics)
            if source := loaded_maps[name].source:
                sources[name] = source
    unusable_subjects = sorted({subject for loaded_map in loaded_maps.values() for subject in loaded_map.unusable})
    if 0 < len(unusable_subjects) < len(set(records.ids)):
        diagnostics.problems.append(
            f"That is {format_count(len(unusable_subjects), 'subject')}. {format_drop_advice(data, unusable_subjects)}"
        )
    # Linkage uses the same map regardless of `requested_features`, so that all runs on a cohort share their folds.
    linking_map = default_feature if default_feature in map_names else next(iter(map_names), None)
    evidence = Evidence(
        records,
        [column for key, column in columns.items() if audit.roles.get(key) != "label"],
        select_keys(records, data, Diagnostics()),
        read_coarse_maps(find_paths(linking_map, Diagnostics()), image_cache)
        if linking_map and roles.infer_groups
        else None,
        columns.get(normalise_text(roles.group or "")),
        audit.covariates.get(SITE),
    )
    linkage = link_records(evidence, roles.infer_groups, labelling, diagnostics)
    allowed_keys = {normalise_text(name) for name in (*data.allow, *data.columns)}
    for key in linkage.person_keys:
        if (
            key not in allowed_keys
            and audit.roles.setdefault(key, "person") == "person"
            and TABLE in requested_features
        ):
            diagnostics.notices.append(f'Column "{columns[key].name}" is not used, as it seems to number the people.')
    if TABLE in requested_features and (
        feature_columns := choose_columns(records, data, audit.roles, labelling, diagnostics)
    ):
        audit.roles |= {column.key: "feature" for column in feature_columns}
        sources[TABLE] = create_table_source(feature_columns)
    elif TABLE not in requested_features and (data.columns or data.allow):
        diagnostics.notices.append("Table columns are not among the features. To use them: features=gmd+table")

    covariate_columns = {key: column for key, column in columns.items() if audit.roles.get(key) == "confound"}
    covariate_columns |= {c.key: c for role, c in audit.covariates.items() if c.key not in audit.roles and role != DATE}
    check_cells(records, list(covariate_columns.values()), data, diagnostics)
    if diagnostics.problems or not labelling or not selection.labelling:
        return
    simulated = any(loaded_map.simulated for loaded_map in loaded_maps.values())
    simulated = simulated or records.ids[0].startswith("sub-simulated")
    audit.cohort = Cohort(
        subjects=records.ids,
        labels=labelling.labels,
        group_ids=linkage.group_ids,
        target=labelling.target,
        label_values=selection.labelling.target.classes,
        features=sources,
        default_feature=default_feature,
        eligible_voxels={name: loaded_map.eligible_voxel_count for name, loaded_map in loaded_maps.items()},
        covariates=audit.covariates,
        set_aside=selection.set_aside,
        simulated=simulated,
        adjustment_covariates=_build_adjustment_covariates(records, roles, audit)
        | _build_divisor(records, data, audit),
        identifiers=linkage.identifiers,
    )


def _build_adjustment_covariates(records: Records, roles: Roles, audit: Audit) -> dict[str, TableSource]:
    site = audit.covariates.get(SITE)
    sources = {SITE: create_table_source([site])} if site and audit.roles.get(site.key) == SITE else {}
    if periods := audit.covariates.get(DATE):
        sources[DATE] = TableSource(read_dates(records.get_column(periods.key))[:, None], (periods.name,), (None,))
    if columns := [records.get_column(name) for name in sorted({normalise_text(name) for name in roles.confounds})]:
        sources[CONFOUNDS] = create_table_source(
            [site if site and column.key == site.key else column for column in columns]
        )
    return sources


def _build_divisor(records: Records, data: DataSettings, audit: Audit) -> dict[str, TableSource]:
    """Return the column of `data.normalize`. It divides the features that are measures: not age, and not a scale."""
    if not data.divisor_column:
        return {}
    covariate_keys = {column.key for column in audit.covariates.values()}
    columns = [records.get_column(key) for key, role in audit.roles.items() if role == "feature"]
    measures = [
        c for c in columns if not c.levels and c.key not in covariate_keys and len(c.texts) > MAX_DISCRETE_VALUES
    ]
    source = create_table_source([records.get_column(data.divisor_column)])
    return {DIVISOR: replace(source, divides=tuple(column.name for column in measures))}


def _assign_roles(records: Records, data: DataSettings, roles: Roles, audit: Audit) -> None:
    """Record in `audit` the columns that are never features, and the covariates."""
    diagnostics = audit.diagnostics
    audit.roles = {
        key: role for key, role in [(records.id_key, "ID"), (normalise_text(data.label or ""), "label")] if key
    }
    has_no_site = (data.site or "").lower() == "none" and not records.find_tables_with("none")
    role_settings = [(SITE, "data.site", None if has_no_site else data.site), ("group", "cv.group", roles.group)]
    role_settings.append((DIVISOR, "data.normalize", data.divisor_column))
    for role, setting, name in [*role_settings, *(("confound", "confounds", name) for name in roles.confounds)]:
        with diagnostics.collect_problems():
            if name and normalise_text(name) != records.id_key:
                column = records.get_column(name, setting)
                if audit.roles.setdefault(column.key, role) == "label":
                    raise InputError(f'{setting} cannot be the label column, "{column.name}".')
                if role == "confound" and column.kind not in (Kind.NUMBER, Kind.CATEGORY) and not column.numeric:
                    raise InputError(f'confounds: "{column.name}" is of type {column.kind}, and cannot be used.')
                association = measure_association(column, *audit.labelling) if audit.labelling else None
                if role == "confound" and association and association.strength >= LEAKAGE_STRENGTH:
                    raise InputError(
                        f'confounds: "{column.name}" is nearly the label itself ({association}), so regressing it out '
                        "would remove what is to be predicted."
                    )
                if role == DIVISOR:
                    check_divisor(
                        column.name, column.values if column.numeric else np.zeros(len(records)), records, data
                    )
                if len(
                    missing_rows := np.flatnonzero(
                        (column.codes < 0) | (column.non_numeric_mask & (role == "confound"))
                    )
                ):
                    advice = format_drop_advice(data, [records.ids[row] for row in missing_rows])
                    row_ids = format_list(records.format_row_ids(missing_rows))
                    raise InputError(f'There is no {role} ("{column.name}") for {row_ids}. {advice}')
    for key, role in audit.roles.items():
        if role != "ID" and records.find_tables_with(key):
            diagnostics.problems += [f"{conflict} Correct the tables." for conflict in records.list_disagreements(key)]
    reserved_keys = {key for key, role in audit.roles.items() if role in ("label", "ID")}
    audit.covariates = find_covariates(records, data, reserved_keys, diagnostics)
    for covariate, column in list(audit.covariates.items()):
        if not audit.labelling or not (association := measure_association(column, *audit.labelling)).is_confounding:
            continue
        if covariate == "age" and not audit.labelling.target.classes and association.strength >= LEAKAGE_STRENGTH:
            del audit.covariates[covariate]  # another column of the age that is to be predicted
        else:
            opening = "The classes differ in" if audit.labelling.target.classes else "The label goes with"
            diagnostics.notices.append(
                f'{opening} {covariate}: "{column.name}" alone reaches {association}, '
                f"so a model may be learning {covariate}."
            )


def create_table_source(columns: Sequence[Column]) -> TableSource:
    values = np.empty((len(columns), len(columns[0].codes)), np.float32)
    for target, column in zip(values, columns, strict=True):
        target[:] = column.values
    names, levels = tuple(column.name for column in columns), tuple(column.levels for column in columns)
    return TableSource(np.ascontiguousarray(values.T), names, levels)
