"""Resolves OmegaConf's interpolations in a composed config, once every override has been applied."""

from collections.abc import Iterator, Mapping
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweeps.core.blueprints import format_shape_placeholder
from sweeps.core.errors import InputError


def find_interpolations(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each key whose value holds an interpolation or is missing (`???`), with that value."""
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from find_interpolations(value, f"{prefix}{key}.")
        elif value == "???" or "${" in str(value):
            yield f"{prefix}{key}", value


def resolve_interpolations(config: dict[str, Any], hydra_config: DictConfig | None = None) -> dict[str, Any]:
    """Return `config` resolved. `hydra_config` resolves `${hydra:…}`; the caller's Hydra config is then restored."""
    if not any(find_interpolations(config)):
        return config
    OmegaConf.register_new_resolver("shape", format_shape_placeholder, replace=True)
    instance: Any = HydraConfig.instance()
    previous, instance.cfg = instance.cfg, hydra_config or instance.cfg
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(config), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key} cannot be resolved: {str(error).splitlines()[0]}") from None
    finally:
        instance.cfg = previous
    return resolved
