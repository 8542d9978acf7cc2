"""Starts the MLflow UI and the Optuna dashboard, on loopback only."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from sweeps.core.errors import InputError
from sweeps.core.process import hide_credentials
from sweeps.store import Store
from sweeps.tracking.uris import OFFLINE, format_sqlite_uri, get_artifacts_uri, get_remote_uri

HOST = "127.0.0.1"
_STARTUP_TIMEOUT_SECONDS = 180
# Its arguments are the database, then `--host HOST --port PORT`, as for MLflow.
_DASHBOARD_CODE = (
    "import sys, optuna_dashboard; optuna_dashboard.run_server(sys.argv[1], sys.argv[3], int(sys.argv[5]))"
)


def find_free_port(requested_port: int, is_explicit: bool) -> int:
    """Return `requested_port` if it is free, or else the next free port unless the user set it (`is_explicit`)."""
    for port in range(requested_port, min(requested_port + (1 if is_explicit else 200), 65536)):
        with suppress(OSError), socket.create_server((HOST, port)):
            return port
    raise InputError(f"Port {requested_port} is in use. Choose another, or omit the key to get a free one.")


@contextmanager
def run_servers(store: Store, mlflow_port: int, optuna_port: int) -> Iterator[list["subprocess.Popen[bytes]"]]:
    """Yield the server processes once they respond to HTTP requests, and kill them when the block exits."""
    database_uri = format_sqlite_uri(store.root / "optuna.db")
    dashboard = ["-c", _DASHBOARD_CODE, database_uri]
    commands = {optuna_port: dashboard}
    backend_uri = get_remote_uri() or format_sqlite_uri(store.root / "mlflow.db")
    if not backend_uri.startswith("http"):
        # These options select MLflow's Flask app. Its default server has an Assistant that runs commands on the host.
        flask_options = ["--waitress-opts", "--threads=4"] if os.name == "nt" else ["--gunicorn-opts", "--threads 4"]
        artifact_options = ["--default-artifact-root", get_artifacts_uri(store)]
        commands[mlflow_port] = [
            "-m",
            "mlflow",
            "server",
            "--no-serve-artifacts",
            *artifact_options,
            "--workers",
            "1",
            *flask_options,
        ]
    with hide_credentials():
        environments = {optuna_port: dict(os.environ)}
    environments[mlflow_port] = {
        **os.environ,
        **OFFLINE,
        "MLFLOW_BACKEND_STORE_URI": backend_uri,  # not an argument, which every user of the machine could read
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
    }
    log_path = store.cache / "ui.log"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        log_file = stack.enter_context(log_path.open("wb"))
        servers = {}
        for port, command in commands.items():
            arguments = [sys.executable, *command, "--host", HOST, "--port", str(port)]
            servers[port] = subprocess.Popen(arguments, stdout=log_file, stderr=log_file, env=environments[port])
            stack.callback(_kill_process_tree, servers[port])
        for port, server in servers.items():
            _wait_for_server(server, port, log_path)
        yield list(servers.values())


def _wait_for_server(server: "subprocess.Popen[bytes]", port: int, log_path: Path) -> None:
    proxyless_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), proxyless_opener.open(f"http://{HOST}:{port}/", timeout=_STARTUP_TIMEOUT_SECONDS):
            return
        time.sleep(0.2)
    raise InputError(f"The server for port {port} did not start. Its messages are in {log_path}.")


def _kill_process_tree(server: "subprocess.Popen[bytes]") -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    server.wait()
