"""The public Python API, for notebooks and scripts. It shares `mlruns/` and its functions with the CLI."""

from importlib import import_module
from typing import Any

_MODULES_BY_NAME = {
    "Bundle": "sweeps.bundle",
    "InputError": "sweeps.core.errors",
    **dict.fromkeys(("CrossValidation", "cross_validate", "train_models"), "sweeps.api.training"),
    **dict.fromkeys(("Runs", "TrainedRun", "load_runs"), "sweeps.api.runs"),
    **dict.fromkeys(("DataCheck", "check_data"), "sweeps.api.checking"),
    "write_report": "sweeps.api.reporting",
    "export_model": "sweeps.api.exporting",
}
__all__ = sorted(_MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that a command loads only its own module of this package."""
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'sweeps.api' has no attribute {name!r}")
    return getattr(import_module(_MODULES_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
