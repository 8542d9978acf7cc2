"""Tests that imitate the behaviour of Windows."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from kit import wait_until

from sweeps.core.errors import format_override, join_arguments
from sweeps.core.files import write_text


def test_commands_are_quoted_for_windows_shells(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    arguments = ["data.table=C:\\data\\a.csv", "data.images=C:\\my maps\\", "data.classes=HC,A|B", 'x="y"']
    expected = r'data.table=C:\data\a.csv "data.images=C:\my maps\\" "data.classes=HC,A|B" "x=\"y\""'
    assert join_arguments(arguments) == expected
    assert format_override("data.positive", "O'Brien") == '"data.positive=O\'Brien"'


def test_replacing_a_file_waits_for_its_reader(tmp_path, monkeypatch):
    replace, refusals = Path.replace, [PermissionError, PermissionError]

    def replace_once_closed(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_once_closed)
    write_text(tmp_path / "a.json", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


def test_training_works_where_an_open_file_cannot_be_removed(work, monkeypatch):
    unlink = Path.unlink

    def unlink_if_closed(path, missing_ok=False):
        if path.suffix in (".task", ".owner"):
            raise PermissionError(path)
        unlink(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", unlink_if_closed)
    work.train("model=linear", "features=table")
    assert "Removed" in work.run("remove", "name=participants", "yes=true")


def test_worker_exits_with_its_parent_although_getppid_does_not_change():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as parent:
        code = (
            f"import os, time; os.getppid = lambda: {parent.pid}; from sweeps.execution import local; "
            f"local._initialize_worker(1, None, False, {parent.pid}); print(flush=True); time.sleep(60)"
        )
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as worker:
            worker.stdout.readline()
            parent.kill()
            assert worker.wait(10) == 1


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="there is no /proc")
def test_sync_worker_blocks_no_thread_on_its_standard_input(tmp_path):
    code = f"from sweeps.tracking.sync_worker import run_sync_loop; run_sync_loop({str(tmp_path)!r})"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as process:
        wait_until(lambda: Path(f"/proc/{process.pid}/fd/0").readlink() == Path(os.devnull), process, 30)
        process.stdin.close()
        assert process.wait(10) == 1
