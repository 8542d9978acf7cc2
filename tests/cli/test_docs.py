"""Tests for documented commands. `sh` blocks run at reduced sizes; `console` blocks are only parsed."""

import re
import shlex
import shutil

import pytest
from config.test_composition import compose_line
from config.test_presets import compose_preset
from kit import QUICK, ROOT

pytestmark = pytest.mark.usefixtures("untracked")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL_OVERRIDES = {"pool=1000,5000": "pool=20,40", "pool=500,1000": "pool=20,40", "permutations=1000": "permutations=5"}


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def shrink_command(arguments):
    line = " ".join(arguments)
    if arguments[0] != "train":
        return arguments
    arguments = [SMALL_OVERRIDES.get(argument, argument) for argument in arguments] + [
        "cv.repeats=1",
        "executor.workers=1",
    ]
    if "search=" in line:
        arguments.append("search.trials=2")
    if "nested" in line:
        arguments.append("search.inner_folds=2")
    if "cv=sites" not in line and "paper_records" not in line:
        arguments.append("cv.folds=2")
    for model, pattern in [
        ("sae", "=sae|table2"),
        ("cnn3d", "cnn3d"),
        ("mlp", "mlp|records"),
        ("forest", "forest"),
        ("auto", "auto|standard"),
    ]:
        sizes = {key: value for key, value in QUICK[model].items() if key not in ("layers", "filters")}
        arguments += [f"model.{key}={value}" for key, value in sizes.items() if re.search(pattern, line)]
    if "standard_analyses" in line:
        arguments += ["permutations=3", "features=table"]
    if "forest" in line:
        arguments.append("pool=30")
    return arguments


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "sh")], ids=lambda page: page.name
)
def test_documented_commands_run(page, work):
    shutil.copytree(work.table.parent, work.directory, dirs_exist_ok=True)
    work.run("check", "data.table=participants.csv", *work.data[1:], "save=study.yaml")
    if page.name == "results.md":
        work.run(*shrink_command(["train", "data=study.yaml", "-m", "model=sae,linear", "pool=20"]))
    if page.name == "architecture.md":
        (work.directory / "mine/model").mkdir(parents=True)
        (work.directory / "mine/model/bayes.yaml").write_text(extract_code_blocks(page, "yaml")[0])
        (work.directory / "mine/model/centroid.yaml").write_text("_target_: centroid.Centroid")
        (work.directory / "mine/centroid.py").write_text(extract_code_blocks(page, "python")[0])
    for line in "".join(extract_code_blocks(page, "sh")).splitlines():
        assert work.run(*shrink_command(shlex.split(line, comments=True)[1:])), line


def test_documented_python_runs(work):
    shutil.copytree(work.table.parent, work.directory, dirs_exist_ok=True)
    code, namespace = extract_code_blocks(ROOT / "docs/python.md", "python")[0], {}
    exec(code.replace('"repeats": 1}', '"repeats": 1, "folds": 2}, executor={"workers": 1}'), namespace)
    assert len(namespace["scores"]) == len(namespace["runs"].best_run.predictions) == 60


def test_documented_network_is_the_shipped_one():
    assert (
        (ROOT / "conf/model/sfcn.yaml").read_text().endswith(extract_code_blocks(ROOT / "docs/networks.md", "yaml")[0])
    )


def test_console_and_inline_train_commands_compose(cold):
    pytest.importorskip("dask_jobqueue")
    (cold.directory / "study.yaml").write_text("table: participants.csv")
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    lines = re.findall(r"`sweeps train ([^`…]*=[^`…]*)`", text)
    lines += re.findall(
        r"^sweeps train (.*)",
        "".join(block for page in PAGES for block in extract_code_blocks(page, "console")),
        re.MULTILINE,
    )
    lines = [line for line in lines if not re.search("rerun=|experiment=NAME|reduction.atlas=", line)]
    assert len(lines) > 8
    assert all(compose_line(line.replace("--cfg job", "")) for line in lines)


def test_documented_presets_compose(tmp_path):
    presets = extract_code_blocks(ROOT / "docs/sweeps.md", "yaml")
    assert [len(compose_preset(tmp_path, text)) for text in presets] == [3, 6]


def test_links_between_pages_resolve():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text(
                "utf-8"
            ).lower().replace(",", "").replace("?", "").replace("-", " ")
