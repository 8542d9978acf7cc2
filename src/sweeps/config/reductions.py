"""Builds the step that the group `reduction` names."""

__lazy_modules__ = ["sweeps.cohort.images.atlas"]

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from sweeps.cohort.images.atlas import Atlas
from sweeps.cohort.settings import UserPath
from sweeps.config.instantiation import instantiate
from sweeps.core.errors import InputError
from sweeps.core.settings import settings
from sweeps.models.reductions import PrincipalReduction, TransformerReduction
from sweeps.steps import Step
from sweeps.steps.regions import RegionMeans


@settings
class AtlasSettings:
    atlas: UserPath | None = None
    region_names: UserPath | None = None


def build_reduction(node: Mapping[str, Any]) -> Step:
    reduction = instantiate(node, "reduction.")
    if isinstance(reduction, AtlasSettings):
        if not reduction.atlas:
            raise InputError("reduction=atlas needs a label image: reduction.atlas=FILE.nii.gz")
        for key, path in {"atlas": reduction.atlas, "region_names": reduction.region_names}.items():
            if path and not path.is_file():
                raise InputError(f"reduction.{key}: there is no file {path}.")
        path = reduction.atlas.absolute()
        return RegionMeans(_read_atlas(path, reduction.region_names, path.stat().st_mtime_ns))
    if isinstance(reduction, PrincipalReduction):
        return reduction
    if not all(hasattr(reduction, name) for name in ("fit", "transform", "get_params")):
        raise InputError(f"reduction._target_: {node['_target_']} is not a scikit-learn transformer.")
    return TransformerReduction(reduction)


@lru_cache(maxsize=4)
def _read_atlas(path: Path, names_path: Path | None, modification_time: int) -> "Atlas":
    """Read the atlas once for all configurations and trials."""
    return Atlas.read(path, names_path)
