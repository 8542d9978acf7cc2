"""Calls the operations of `ants_worker.py` in a process that stays alive across scans."""

import atexit
import json
import os
import shutil
import subprocess
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sweeps.cohort.images.volumes import Volume
from sweeps.core.errors import InputError, WorkerRefusedError
from sweeps.core.threads import count_available_threads
from sweeps.sets import Floats

WORKER_SCRIPT = Path(__file__).with_name("ants_worker.py")

_processes: dict[tuple[Path, int], subprocess.Popen[str]] = {}  # by interpreter and calling thread


@dataclass(frozen=True)
class AntsSession:
    """The operations on one scan. They share `directory`, which holds the arrays in transit and the transforms."""

    python: Path
    directory: Path

    def run_operation(self, operation: str, images: Mapping[str, Volume], **options: object) -> Floats:
        """Run `operation` of `ants_worker.py` on `images` with `options`, and return the resulting array."""
        for name, volume in images.items():
            np.savez(self.directory / name, values=volume.values.astype(np.float32), affine=volume.grid.affine)
        request = {"operation": operation, "directory": str(self.directory), "images": list(images), "options": options}
        process, reply = _get_process(self.python), ""
        assert process.stdin
        assert process.stdout
        try:
            with suppress(BrokenPipeError):
                print(json.dumps(request), file=process.stdin, flush=True)
                reply = process.stdout.readline()
        finally:
            if not reply:
                _stop_process(process)
        if not reply:
            raise InputError(
                f"the ANTs process exited during {operation} (status {process.returncode}). Check that enough memory "
                f'is free, and that {self.python} -c "import ants" works'
            )
        if message := json.loads(reply):
            raise InputError(f"ANTs failed in {operation} ({message})")
        return np.load(self.directory / "result.npy")


@contextmanager
def open_session(python: Path, directory: Path) -> Iterator[AntsSession]:
    """Create `directory`, readable by this user only, and remove it afterwards. A stale one is replaced."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(mode=0o700)
    try:
        yield AntsSession(python, directory.absolute())
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _get_process(python: Path) -> subprocess.Popen[str]:
    key = python, threading.get_ident()
    if key not in _processes or _processes[key].poll() is not None:
        if not python.exists():
            raise WorkerRefusedError(
                f"A worker cannot see {python}. Name a Python that all workers have with ants_python="
            )
        _processes[key] = subprocess.Popen(
            [python, WORKER_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": str(count_available_threads())},
        )
        atexit.register(_stop_process, _processes[key])
    return _processes[key]


def _stop_process(process: subprocess.Popen[str]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
