"""No command replaces or removes a file that it did not write, or that has been changed since."""

import errno
import json
from pathlib import Path

import pytest
from kit import write_noise_table

from sweeps.core import outputs
from sweeps.core.errors import InputError
from sweeps.core.outputs import Output

pytestmark = pytest.mark.usefixtures("untracked")


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def commands(work):
    data = write_noise_table(work.directory / "t.csv", signal=1)
    work.train("model=linear", *data)
    work.run("export")
    return {
        "check": (["check", *data, "save=o/study.yaml"], "study.yaml"),
        "train": (work.build_train_arguments("model=linear", *data, out="o"), "predictions.csv"),
        "report": (["report", "out=o"], "index.html"),
        "export": (["export", "out=o"], "template.csv"),
        "predict": (["predict", data[0], "out=o/res.csv"], "res.csv"),
        "simulate": (["simulate", "out=o", "subjects=8", "voxel_mm=30"], "participants.csv"),
    }


@pytest.mark.parametrize("command", ["check", "train", "report", "export", "predict", "simulate"])
def test_command_overwrites_only_unmodified_files_it_wrote(command, commands, work):
    arguments, name = commands[command]
    Path("o").mkdir()
    Path("o", name).write_text("mine")
    Path("o/notes.txt").write_text("mine")
    assert name in work.run_expecting_error(*arguments)
    assert set(read_tree("o").values()) == {b"mine"}
    work.run(*arguments, "overwrite=true")
    work.run(*arguments)
    with Path("o", name).open("a") as file:
        file.write("# annotated")
    before = read_tree("o")
    message = work.run_expecting_error(*arguments)
    assert all(text in message for text in (name, "overwrite=true"))
    assert read_tree("o") == before
    assert Path("o/notes.txt").read_text() == "mine"


def test_failed_check_and_user_metrics_file_leave_directory_unchanged(commands, work):
    work.run(*commands["check"][0])
    Path("o/res.metrics.json").write_text("mine")
    before = read_tree("o")
    work.run_expecting_error(*commands["check"][0], "data.positive=absent")
    assert "res.metrics.json" in work.run_expecting_error(*commands["predict"][0])
    assert read_tree("o") == before


@pytest.mark.parametrize("command", ["export", "report"])
def test_full_disk_leaves_previous_output_intact(command, commands, work, monkeypatch):
    work.run(*commands[command][0])
    work.train("model=svm", *write_noise_table(work.directory / "u.csv", seed=1), out="other")
    before, replace, written = read_tree("o"), Path.replace, []

    def replace_until_full(path, target):
        if "o" in path.parts and path.suffix == ".partial":
            written.append(path)
        if len(written) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_until_full)
    assert "disk is full" in work.run_expecting_error(*commands[command][0])
    assert read_tree("o") == before


def test_a_smaller_simulation_leaves_no_stale_maps(cold):
    for subject_count in (10, 8):
        cold.run("simulate", f"subjects={subject_count}", "voxel_mm=30")
    assert len(list(Path("simulated/gmd").iterdir())) == 8


def test_write_interrupted_between_renames_can_be_repeated(tmp_path, monkeypatch):
    output, write_text = Output(tmp_path, "test", ["a", "b"]), outputs.write_text
    output.write({"a": "1", "b": "1"})

    def write_and_delete_staged_file(path, text):
        write_text(path, text)
        next(tmp_path.glob("*.partial-*/b"), tmp_path / "absent").unlink(missing_ok=True)

    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write_text", write_and_delete_staged_file)
        with pytest.raises(FileNotFoundError):
            output.write({"a": "2", "b": "2"})
    output.write({"a": "3"})
    assert [path.read_text() for path in tmp_path.glob("[ab]")] == ["3"]


def test_a_manifest_cannot_name_files_outside_its_directory(tmp_path):
    output = Output(tmp_path / "o", "test", ["a"])
    output.write({"a": "1"})
    (tmp_path / "outside").write_text("1")
    manifest = json.loads(output._manifest_path.read_text())
    output._manifest_path.write_text(json.dumps(manifest | {"../outside": manifest["a"]}))
    output.write({"a": "2"})
    assert (tmp_path / "outside").exists()
    with pytest.raises(InputError, match="in the way"):
        Output(tmp_path, "test", ["o"], overwrite=True).check()
