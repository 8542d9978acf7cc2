"""Retries the requests that a busy tracking server refuses, and describes failures without credentials."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from sweeps.core.process import remove_credentials
from sweeps.tracking.uris import get_remote_uri

_RETRY_DELAYS = (0.25, 0.5, 1, 2, 4)
_STATUS_PATTERN = re.compile(r"(?:too many|error code) (\d{3})\b|\b(\d{3}) (?:Client|Server) Error")
_STATUS_BY_CODE = {"UNAUTHENTICATED": 401, "CUSTOMER_UNAUTHORIZED": 401, "PERMISSION_DENIED": 403}
_EXPLANATIONS = {
    401: "did not accept the credentials (HTTP 401); set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or "
    "MLFLOW_TRACKING_TOKEN",
    403: "denied permission (HTTP 403); ask for write access to the experiment, or choose another name=",
    429: "limits the rate of requests (HTTP 429)",
    503: "is temporarily unavailable (HTTP 503)",
}


class RetryingClient:
    """Wraps an MLflow client. MLflow's own retries would also repeat timeouts, and so block a command for minutes."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._client, name)
        return partial(_call_with_retries, attribute) if callable(attribute) else attribute


def describe_failure(error: Exception) -> str:
    server = remove_credentials(get_remote_uri() or "")
    if server and (status := _find_status(error)):
        return f"{server} {_EXPLANATIONS.get(status, f'answered with HTTP {status}')}"
    if server and "API request" in str(error):
        return f"{server} does not respond"
    return remove_credentials(str(error)).partition("\n")[0]


def _call_with_retries(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    for seconds in _RETRY_DELAYS:
        try:
            return method(*arguments, **keywords)
        except Exception as error:
            if _find_status(error) not in (429, 503):
                raise
        time.sleep(seconds)
    return method(*arguments, **keywords)


def _find_status(error: Exception) -> int | None:
    """Return the HTTP status of `error`. Most of MLflow's exceptions have it only in their text."""
    match = _STATUS_PATTERN.search(str(error))
    return int(match[1] or match[2]) if match else _STATUS_BY_CODE.get(getattr(error, "error_code", ""))
