"""One point of a sweep: validated settings, built from the raw config that Hydra composes and a run stores."""

__lazy_modules__ = ["sweeps.models.classifier"]

import copy
import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, Field

from sweeps.cohort.settings import DEFAULT_MAP, MAPS, DataSettings
from sweeps.config.instantiation import instantiate
from sweeps.config.interpolation import resolve_interpolations
from sweeps.config.reductions import build_reduction
from sweeps.config.space import Dimension, Search, read_space
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import InputError, suggest_nearest
from sweeps.core.settings import Many, PoolSize, Positive, build_settings, format_setting, settings
from sweeps.core.user_code import add_import_directories
from sweeps.execution import Executor
from sweeps.execution.devices import DeviceChoice
from sweeps.models import Model, Pipeline
from sweeps.models.classifier import Classifier
from sweeps.models.fusion import LateFusion
from sweeps.sets import TABLE
from sweeps.sets.splits import Scheme
from sweeps.steps import Step
from sweeps.steps.adjustment import IMAGE_FOLDS_PER_CHUNK, Adjustment
from sweeps.steps.normalization import Normalization
from sweeps.steps.pool import VoxelPool
from sweeps.steps.regions import RegionMeans
from sweeps.steps.table import ENCODINGS_BY_SCALING, TableEncoding

GROUPS = ("model", "reduction", "cv", "search", "executor", "experiment")
OPTIONAL_GROUPS = ("reduction", "search", "experiment")
COMMAND_KEYS = ("executor", "device", "overwrite", "timeout_seconds")  # how a command runs, which is no part of a run
INTERNAL_KEYS = ("typed", "references", "interpolations", "choices", "config_dir", "optional_features", "families")
_FAMILY_KEYS = ("model", "typed", "references", "interpolations", "choices")
_RESERVED_TAG = re.compile(
    r"kind|status|analysis_role|transfer|command|cohort|group|simulated|superseded|(mlflow|sweeps|version)\..*"
)


def _check_tags(tags: dict[str, str]) -> dict[str, str]:
    for name in tags:
        if _RESERVED_TAG.fullmatch(name):
            raise ValueError(f'sweeps sets the tag "{name}" itself, so choose another name')
        if not re.fullmatch(r"\w[\w. -]{0,199}", name):
            raise ValueError("a tag's name has up to 200 letters, digits, spaces, dots, hyphens and underscores")
    return tags


@settings
class General:
    """The top-level keys, which belong to no config group."""

    name: Annotated[str, Field(pattern=r"\S", max_length=200)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    features: str | None = None
    pool: PoolSize | Literal["all"] | None = None
    fusion: Literal["early", "late"] = "early"
    confounds: Many[str] = ()
    harmonize: Literal["combat"] | None = None
    permutations: Annotated[int, Field(ge=0, le=100_000)] = 0
    metric: str | None = None
    analysis_role: Literal["exploratory", "primary", "sensitivity"] = "exploratory"
    tags: Annotated[dict[str, str], AfterValidator(_check_tags)] = field(default_factory=dict)
    save_fold_models: bool = False
    device: DeviceChoice = "auto"
    timeout_seconds: Positive | None = None
    overwrite: bool = False


@dataclass(frozen=True, eq=False)
class Configuration:
    """Validated settings. `plain` is the raw config; its "typed" entry is a flat mapping of the user's overrides.

    A search across models has a configuration of each in `families`, and is otherwise like the first of them.
    """

    raw_config: dict[str, Any] = field(repr=False)
    general: General
    data: DataSettings
    table: TableEncoding
    model: Model
    cv: Scheme
    search: Search | None
    space: dict[str, Dimension]
    reduction: Step | None
    families: tuple["Configuration", ...] = ()

    @classmethod
    def from_config(cls, raw_config: dict[str, Any]) -> Self:
        """Build a configuration from `raw_config`, or raise one `InputError` that lists every problem."""
        add_import_directories(raw_config.get("config_dir"))
        general = {key.name: raw_config[key.name] for key in dataclasses.fields(General) if key.name in raw_config}
        builders = {
            "general": lambda: build_settings(General, general),
            "data": lambda: build_settings(DataSettings, raw_config["data"], "data."),
            "table": lambda: _build_table_encoding(raw_config["table"]),
            "model": lambda: _build_model(raw_config["model"]),
            "reduction": lambda: build_reduction(raw_config["reduction"]) if raw_config.get("reduction") else None,
            "cv": lambda: instantiate(raw_config["cv"], "cv."),
            "search": lambda: (
                build_settings(Search, raw_config["search"], "search.") if raw_config.get("search") else None
            ),
            "space": lambda: _read_search_space(raw_config) if raw_config.get("search") else {},
        }
        diagnostics, parts = Diagnostics(), {}
        for name, builder in builders.items():
            with diagnostics.collect_problems():
                parts[name] = builder()
        diagnostics.raise_problems()
        if raw_config.get("families"):
            return cls(raw_config, **parts, families=tuple(map(cls.from_config, split_families(raw_config))))
        configuration = cls(raw_config, **parts)
        configuration._check_steps()
        for key, dimension in configuration.space.items():
            for value in dimension.list_extremes():
                with diagnostics.collect_problems():
                    configuration.create_trial({key: value})
        diagnostics.raise_problems()
        return configuration

    def _check_steps(self) -> None:
        name = self.raw_config["choices"].get("reduction")
        if self.data.normalize == "global" and self.features == (TABLE,):
            raise InputError("data.normalize=global divides maps, and features=table has none. Name a column instead.")
        if self.reduction and self._takes_volumes:
            raise InputError(f"reduction={name} removes the grid of voxels that model={self.model_name} convolves.")
        if isinstance(self.reduction, RegionMeans) and self.features == (TABLE,):
            raise InputError(f"reduction={name} averages the voxels of maps, and features=table has none.")
        if isinstance(self.reduction, RegionMeans) and isinstance(self.general.pool, int):
            raise InputError(f"pool= selects voxels, and reduction={name} replaces them with regions. Use one of them.")

    @property
    def _takes_volumes(self) -> bool:
        return getattr(self.model, "input_type", None) == "volume"

    @property
    def _works_on_inner_products(self) -> bool:
        return getattr(self.model, "uses_inner_products", False) and not isinstance(self.pool, int)

    @property
    def fuses_late(self) -> bool:
        return self.general.fusion == "late" and len(self.features) > 1

    def apply_overrides(self, values: Mapping[str, Any], *, as_overrides: bool = True) -> Self:
        """Return a copy with `values` applied.

        With `as_overrides=False` they are omitted from the command, for values that the command already implies.
        """
        raw_config = copy.deepcopy(self.raw_config)
        overrides = raw_config.pop("typed") | (dict(values) if as_overrides else {})
        references = {key: text for key, text in raw_config.pop("references").items() if key not in values}
        for key, value in {**references, **values}.items():
            set_nested_value(raw_config, key, value)
        raw_config.pop("interpolations", None)
        raw_config = (resolve_interpolations(raw_config) if references else raw_config) | {
            "typed": overrides,
            "references": references,
        }
        return self.from_config(raw_config)

    def create_trial(self, values: Mapping[str, Any]) -> Self:
        """Return the configuration, without a search, at the point `values` of the search space."""
        overrides = {
            k: v
            for k, v in self.raw_config["typed"].items()
            if not k.startswith(("search", "model.space.", "permut", "analysis_role"))
        }
        if self.raw_config["choices"]["experiment"]:  # which may turn the search on
            overrides["search"] = None
        references = {k: v for k, v in self.raw_config["references"].items() if not k.startswith(("search.", "permut"))}
        raw_config = {
            **self.raw_config,
            "search": None,
            "permutations": 0,
            "typed": overrides,
            "references": references,
        }
        return dataclasses.replace(self, raw_config=raw_config).apply_overrides(values)

    @property
    def model_name(self) -> str:
        return self.raw_config["choices"]["model"]

    @property
    def experiment(self) -> str:
        return self.general.name or (self.data.table[0].stem if self.data.table else "simulated")

    @property
    def features(self) -> tuple[str, ...]:
        return split_features(self.general.features or self.raw_config["model"].get("default_features") or DEFAULT_MAP)

    @property
    def pool(self) -> int | Literal["all"] | None:
        """The voxel pool size, or None if a pool does not apply."""
        default = self.raw_config["model"].get("default_pool", 1000)
        if default is None or self.features == (TABLE,) or self._takes_volumes:
            return None
        return self.general.pool or (None if self.reduction else default)

    def build_executor(self) -> Executor:
        """Build the executor. This is deferred because a stored run may name one that is not installed here."""
        return instantiate(self.raw_config["executor"], "executor.")

    def build_input_steps(self) -> tuple[Step, ...]:
        """Return the steps that turn the features into a model's inputs, before any adjustment or selection."""
        steps: list[Step] = [Normalization(bool(self.data.divisor_column))] if self.data.normalize else []
        return (*steps, self.table) if TABLE in self.features else tuple(steps)

    def build_pipeline(self) -> Pipeline:
        steps = list(self.build_input_steps())
        is_atlas = isinstance(self.reduction, RegionMeans)
        if self.reduction and is_atlas:  # first, so that the adjustment applies to the regions
            steps.append(self.reduction)
        if adjusted := bool(self.general.harmonize or self.general.confounds):
            steps.append(Adjustment(combat=bool(self.general.harmonize), confounds=bool(self.general.confounds)))
        model_steps: list[Step] = [VoxelPool(size=self.pool)] if isinstance(self.pool, int) else []
        if self.reduction and not is_atlas:
            model_steps.append(self.reduction)
        needs_voxel_effects = self.general.harmonize or (adjusted and not self._works_on_inner_products)
        is_limited = needs_voxel_effects and self.features != (TABLE,) and not is_atlas
        most_folds = IMAGE_FOLDS_PER_CHUNK if is_limited else None
        if self.fuses_late:
            return Pipeline(tuple(steps), LateFusion(Pipeline(tuple(model_steps), self.model)), most_folds)
        return Pipeline((*steps, *model_steps), self.model, most_folds)


def select_public_config(raw_config: Mapping[str, Any], *, resolve: bool = True) -> dict[str, Any]:
    """Return the keys of `raw_config` that users set. Unless `resolve`, interpolations are as they were written."""
    config = copy.deepcopy({key: value for key, value in raw_config.items() if key not in INTERNAL_KEYS})
    for key, text in {} if resolve else raw_config["interpolations"].items():
        set_nested_value(config, key, text)
    if families := raw_config.get("families"):
        config["model"] = {family["choices"]["model"]: family["model"] for family in families}
    return config


def format_config(raw_config: Mapping[str, Any]) -> str:
    return yaml.safe_dump(select_public_config(raw_config), sort_keys=False, allow_unicode=True)


def split_families(raw_config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the raw config of each model of a search across models, or else `raw_config` alone."""
    shared = {key: value for key, value in raw_config.items() if key != "families"}
    return [shared | family for family in raw_config.get("families", [{}])]


def combine_families(configurations: Sequence[Configuration]) -> list[Configuration]:
    """Return `configurations`, with the searches across models that differ only in their model made into one."""
    combined: dict[object, list[Configuration]] = {}
    for configuration in configurations:
        shared = {key: value for key, value in configuration.raw_config.items() if key not in _FAMILY_KEYS}
        is_family = configuration.search and configuration.search.across_models
        combined.setdefault(json.dumps(shared) if is_family else configuration, []).append(configuration)
    for first, *others in combined.values():
        if len({member.model_name for member in (first, *others)}) <= len(others):
            raise InputError("search.across_models=true takes each model once.")
    return [
        Configuration.from_config(
            members[0].raw_config
            | {"families": [{key: member.raw_config[key] for key in _FAMILY_KEYS} for member in members]}
        )
        if members[1:]
        else members[0]
        for members in combined.values()
    ]


def split_features(text: str) -> tuple[str, ...]:
    """Split `text` at `+` into feature names in canonical order: the paper's maps, other maps, the table."""
    names = {" ".join(name.lower().split()) for name in text.split("+")}
    return tuple(sorted(names, key=lambda n: (MAPS.index(n) if n in MAPS else 3 + (n == TABLE), n)))


def set_nested_value(raw_config: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".", 1 if key.startswith("tags.") else -1)
    for parent in parents:
        if not isinstance(raw_config.get(parent), dict):
            raw_config[parent] = {}
        raw_config = raw_config[parent]
    raw_config[last] = value


def _read_search_space(raw_config: Mapping[str, Any]) -> dict[str, Dimension]:
    """Return the model's space. With a reduction, a pool is searched only if the user gives its range."""
    space = read_space(raw_config["model"].get("space") or {})
    if raw_config.get("reduction") and not any(key.startswith("model.space.pool") for key in raw_config["typed"]):
        space.pop("pool", None)
    return space


def _build_table_encoding(node: Mapping[str, Any]) -> TableEncoding:
    values = dict(node)
    scaling = format_setting(values.pop("scaling", "robust"))
    if scaling not in ENCODINGS_BY_SCALING:
        raise InputError(f"table.scaling={scaling} is not valid. {suggest_nearest(scaling, ENCODINGS_BY_SCALING)}")
    return build_settings(ENCODINGS_BY_SCALING[scaling], values, "table.")


def _build_model(node: Mapping[str, Any]) -> Model:
    model = instantiate(node, "model.")
    if hasattr(model, "get_params"):
        return Classifier(model)
    if not isinstance(model, Model) or not dataclasses.is_dataclass(model):
        raise InputError(
            f"model._target_: {node['_target_']} is neither a scikit-learn classifier nor a dataclass with "
            "folds_per_chunk and fit(sets)."
        )
    return model
