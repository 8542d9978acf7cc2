"""Content keys. A result is reused only when its data, settings, seed and code are all the same."""

import sys
from collections.abc import Iterator
from typing import Any

from sweeps.core.files import compute_digest
from sweeps.core.settings import describe_settings
from sweeps.core.stable_names import get_location, get_stable_name
from sweeps.core.user_code import get_loaded_code
from sweeps.models import Pipeline
from sweeps.sets import DATE, SITE, TrainingSet
from sweeps.sets.splits import Fold
from sweeps.store.migration import REVISION_1_KEYS
from sweeps.store.revisions import REVISIONS


def compute_data_key(dataset: TrainingSet, includes_site: bool = True) -> str:
    """Return a digest of what a fit may read. Dates only decide the folds, and so do sites unless `includes_site`."""
    subjects, unread_names = dataset.subjects, [DATE] if includes_site else [DATE, SITE]
    covariates = [(name, source) for name, source in subjects.covariates.items() if name not in unread_names]
    sources = [(name, source.key) for name, source in [*subjects.features.items(), *covariates]]  # type: ignore[attr-defined]
    return compute_digest(sources, subjects.rows, dataset.labels, dataset.group_ids)


def compute_data_digests(dataset: TrainingSet) -> dict[str, str]:
    """Return a digest of each part of `dataset`, by a name for messages."""
    sources = {**dataset.subjects.features, **dataset.subjects.covariates}
    digests = {f"the values of {name}": source.key for name, source in sources.items()}  # type: ignore[attr-defined]
    return digests | {
        "the labels": compute_digest(dataset.labels),
        "the linked rows": compute_digest(dataset.group_ids),
    }


def compute_evaluation_key(pipeline: Pipeline, data_key: str) -> str:
    """Return a digest of the data, settings and code: everything that determines a result except the fold."""
    return compute_digest(data_key, describe_settings(pipeline), compute_code_key(pipeline))


def may_read_site(pipeline: Pipeline) -> bool:
    """Return whether `pipeline` has ComBat, or a user's own model, which gets the subjects' covariates."""
    model = getattr(pipeline.model, "pipeline", pipeline).model
    return get_stable_name(type(model)) not in REVISIONS or any(getattr(s, "combat", False) for s in pipeline.steps)


def compute_fold_key(fold: Fold) -> str:
    return compute_digest(fold.test, fold.seed, *([] if fold.train is None else [fold.train]))


def compute_code_key(pipeline: Pipeline) -> str:
    """Return a digest of the revisions of the shipped classes in `pipeline`, and of its loaded user code."""
    description = describe_settings(pipeline)
    targets = set(_list_targets(description))
    texts, imported_names = get_loaded_code(_find_module(target) for target in targets)
    revisions = {
        name: revision
        for name, revision in REVISIONS.items()
        if name in targets or get_location(name).rpartition(".")[0] in imported_names
    }
    model_name = description["model"]["_target_"]
    if not texts and set(revisions.values()) == {1} and model_name in REVISION_1_KEYS:
        return REVISION_1_KEYS[model_name]
    return compute_digest(revisions, texts)


def _find_module(target: str) -> str:
    """Return the loaded module that holds `target`, which may be a method of a class."""
    while (target := target.rpartition(".")[0]) and target not in sys.modules:
        continue
    return target or "__main__"


def _list_targets(description: Any) -> Iterator[str]:
    if isinstance(description, dict):
        if "_target_" in description:
            yield description["_target_"]
        description = list(description.values())
    for item in description if isinstance(description, list) else ():
        yield from _list_targets(item)
