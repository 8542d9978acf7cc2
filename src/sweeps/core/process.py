"""Context managers that change process-wide state and restore it on exit."""

import logging
import os
import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_CREDENTIAL_NAME = re.compile(r"(MLFLOW|DATABRICKS)_\w*(USERNAME|PASSWORD|TOKEN|SECRET)")
_SECRET_PARAMETER = re.compile(r"(?<=[?&;])(password|pwd|token|secret)=[^&;\s]*", re.IGNORECASE)
_lock = threading.Lock()
_depths: Counter[str] = Counter()
_previous_levels: dict[str, int] = {}


@contextmanager
def silence_loggers(*names: str) -> Iterator[None]:
    """Silence the loggers `names` within the block. Blocks may overlap in several threads."""
    with _lock:
        for name in names:
            if not _depths[name]:
                _previous_levels[name] = logging.getLogger(name).level
                logging.getLogger(name).setLevel(logging.CRITICAL + 1)
            _depths[name] += 1
    try:
        yield
    finally:
        with _lock:
            for name in names:
                _depths[name] -= 1
                if not _depths[name]:
                    logging.getLogger(name).setLevel(_previous_levels[name])


@contextmanager
def default_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set those of `variables` that are not set, within the block."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def remove_credentials(text: str) -> str:
    """Return `text` without the user names, passwords and tokens of the URIs in it."""
    return re.sub(r"(?<=://)\S*@", "", _SECRET_PARAMETER.sub("", text))


@contextmanager
def hide_credentials() -> Iterator[None]:
    """Unset the variables that hold a tracking server's credentials, so that the block's subprocesses lack them."""
    hidden = {
        name: os.environ.pop(name)
        for name, value in list(os.environ.items())
        if _CREDENTIAL_NAME.fullmatch(name) or (name.startswith("MLFLOW_") and remove_credentials(value) != value)
    }
    try:
        yield
    finally:
        os.environ.update(hidden)
