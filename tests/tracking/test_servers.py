"""Tests against a mock tracking server on loopback that refuses requests."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sweeps.core.process import hide_credentials, remove_credentials
from sweeps.tracking import server_errors

TABLE = ["model=linear", "features=table", "cv.repeats=1"]
PASSWORD = "s3cr3t-w0rd"


@pytest.fixture
def statuses(monkeypatch):
    """Start a server that answers with these statuses in turn, and then repeats the last."""
    statuses = []

    class Handler(BaseHTTPRequestHandler):
        def answer_request(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(statuses.pop(0) if statuses[1:] else statuses[0])
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_POST = answer_request  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ana:{PASSWORD}@127.0.0.1:{server.server_port}")
        monkeypatch.setattr(server_errors, "_RETRY_DELAYS", (0, 0))
        yield statuses
        server.shutdown()


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([401], "did not accept the credentials"),
        ([403], "denied permission"),
        ([503], "temporarily unavailable"),
        ([429, 503, 403], "denied permission"),
    ],
)
def test_refusal_is_named_without_the_password_and_a_busy_server_is_retried(answers, expected, statuses, cold):
    statuses += answers
    output = cold.train(*TABLE)
    assert expected in output
    assert cold.metrics()["auc"] > 0.5
    assert PASSWORD not in output
    assert not [path for path in cold.directory.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]


def test_models_never_see_credentials(statuses, cold, monkeypatch):
    from sweeps.models.linear import Ridge

    statuses.append(401)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", PASSWORD)
    fit, environments = Ridge.fit, []
    monkeypatch.setattr(Ridge, "fit", lambda *arguments: environments.append(str(os.environ)) or fit(*arguments))
    cold.train(*TABLE)
    assert {PASSWORD in environment for environment in environments} == {False}
    assert os.environ["MLFLOW_TRACKING_TOKEN"] == PASSWORD


@pytest.mark.parametrize(
    "uri", ["postgresql://a:p@s/s@host/db", "mysql://host/db?password=p@s/s", "https://p@s/s@host"]
)
def test_credentials_are_removed_from_any_uri(uri, monkeypatch):
    assert "p@" not in remove_credentials(f"cannot reach {uri} now")
    assert "host" in remove_credentials(uri)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with hide_credentials():
        assert "MLFLOW_TRACKING_URI" not in os.environ
