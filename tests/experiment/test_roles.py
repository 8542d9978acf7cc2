"""Tests of analysis roles, the transfer check, and a whole study with its manuscript."""

import json
import shlex
import shutil

import docx
import numpy as np
import pyarrow as pa
import pytest
from kit import LABELS, read_csv, write_csv, write_noise_table

from sweeps.cohort.tables.columns import read_column
from sweeps.cohort.tables.dates import read_dates

pytestmark = pytest.mark.usefixtures("untracked")


def test_first_primary_is_uncorrected_and_leads_and_losers_cannot_be_relabelled(work):
    linear = ["model=linear", *write_noise_table(work.directory / "t.csv", signal=0.5)]
    work.train(*linear, "model.penalty=1", "analysis_role=primary")
    expected = work.metrics()["auc"]
    assert "needs no correction" in work.train("-m", *linear, "model.penalty=0.01,100", out="grid")
    assert "stays exploratory" in work.train(*linear, "model.penalty=100", "analysis_role=sensitivity")
    assert "The best of 3" in work.train(*linear, "model.penalty=7", "analysis_role=sensitivity")
    second = work.build_train_arguments(*linear, "model.penalty=100", "analysis_role=primary")
    assert "has a primary analysis already" in work.run_expecting_error(*second)
    assert f"AUC {expected:.3f}" in work.run("export")


def test_promoted_run_keeps_the_correction(work):
    linear = ["model=linear", *write_noise_table(work.directory / "t.csv", signal=0.3)]
    work.train("-m", *linear, "model.penalty=0.01,1,100")
    best = json.loads(work.run("runs", "format=json"))[0]
    output = work.train(*linear, f"model.penalty={best['settings']['model.penalty']}", "analysis_role=primary")
    assert "promoted to primary after its score was known, so it keeps the correction" in output
    assert "corrected for picking the best of 3" in work.run("export")
    work.run("report")
    lines = [
        line for line in (work.directory / "report/reproduce.sh").read_text().splitlines() if "sweeps train" in line
    ]
    assert ["analysis_role=primary" in line for line in lines] == [False, False, False, True]


def test_another_name_or_a_removal_does_not_hide_that_the_primary_was_picked(work):
    linear = ["model=linear", *write_noise_table(work.directory / "t.csv", signal=0.3)]
    work.train("-m", *linear, "model.penalty=0.01,1,100")
    penalty = json.loads(work.run("runs", "format=json"))[0]["settings"]["model.penalty"]
    work.train(*linear, f"model.penalty={penalty}", "analysis_role=primary", "name=fresh", out="fresh")
    assert "corrected for picking the best of 3" in work.run("export", "name=fresh")
    work.run("remove", "name=t", "yes=true")
    assert "may be optimistic" in work.run("export", "name=fresh")


@pytest.mark.parametrize("has_batch_effect", [True, False])
def test_transfer_check_tells_whether_the_link_differs_by_year(has_batch_effect, work):
    rng, labels, years = np.random.default_rng(0), np.arange(240) % 2, np.arange(240) // 80
    values = rng.normal(size=(240, 6))
    values[np.arange(240), years * has_batch_effect] += 1.6 * labels - 0.8
    rows = [
        {"diagnosis": ["control", "schizophrenia"][label], "scan_date": f"{2019 + year}-03-{1 + index % 28:02}"}
        | {f"x{column}": round(value, 3) for column, value in enumerate(row)}
        for index, (label, year, row) in enumerate(zip(labels, years, values, strict=True))
    ]
    output = work.train("model=linear", f"data.table={write_csv('t.csv', rows)}", *LABELS)
    check = work.metrics()["leave_group_out"]["scan_date"]
    assert list(check["group_scores"]) == ["2019", "2020", "2021"]
    assert (check["score"] < check["reference_score"] - 0.1) == ("falls in a new period" in output) == has_batch_effect
    assert len(work.store.runs.list_runs()) == 1
    if has_batch_effect:
        work.run(*shlex.split(output.partition("that way: sweeps ")[2].splitlines()[0]), "hydra.run.dir=forward")
        assert list(work.metrics("forward")["periods"]) == ["2020", "2021"]
        assert work.metrics("forward")["auc"] < 0.6


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["2020-07-01", "2021-01-01T10:00:00Z"], [2020.5, 2021]),
        (["01/07/2020", "13/01/2021"], [2020.5, 2021.03]),
        (["07/01/2020", "01/13/2021"], [2020.5, 2021.03]),
        (["1.7.2020", "1.1.2021"], [2020.5, 2021]),
        (["07/01/2020", "02/03/2021"], [2020, 2021]),
        (["20200701", "20210101"], [2020.5, 2021]),
    ],
)
def test_dates_are_read_as_users_write_them(texts, expected):
    np.testing.assert_allclose(read_dates(read_column("date", pa.array(texts), (), None)), expected, atol=0.01)


def test_temporal_evaluation_names_the_subjects_without_a_date(work):
    data = write_noise_table(work.directory / "t.csv")
    rows = [row | {"scan_date": f"{2019 + index // 20}-03-14"} for index, row in enumerate(read_csv("t.csv"))]
    rows[7]["scan_date"] = ""
    write_csv("t.csv", rows)
    message = work.run_expecting_error(*work.build_train_arguments("model=linear", "cv=temporal", *data))
    assert message.endswith("no readable date for 1 subject. To go on without it, add data.drop=s007")


@pytest.mark.all_figures
def test_study_gives_one_report_whose_script_repeats_it_from_a_copy(work, monkeypatch):
    monkeypatch.setattr("sweeps.experiment.standard_analyses.BASELINES", ("linear", "svm"))
    monkeypatch.setattr("sweeps.experiment.standard_analyses.TRAIN_FRACTIONS", (0.5,))
    study = ["experiment=standard_analyses", "model=linear", "features=table", "permutations=3", "cv.repeats=1"]
    work.train(*study, "data.where=site!=C", "name=study")
    roles = [(run.role, run.params["cv"], "confounds" in run.params) for run in work.store.runs.list_runs()]
    assert {("primary", "kfold", False), ("sensitivity", "kfold", True), ("sensitivity", "sites", False)} < set(roles)
    work.run("export", "threshold=sensitivity:0.9")
    work.run("predict", f"data.table={work.table}", "data.where=site=C", "explain=true", "prevalence=0.05")
    assert all(row["top_features"] for row in read_csv("predictions.csv"))
    work.run("report")
    manuscript = docx.Document("report/manuscript.docx")
    text = "\n".join(paragraph.text for paragraph in manuscript.paragraphs)
    for expected in ("External validation", "a prevalence of 5.0%", "regressing out age and sex took", "Collins GS"):
        assert expected in text
    assert len(manuscript.tables) > 5 < len(manuscript.inline_shapes) + 2
    assert {path.suffix for path in work.directory.glob("report/figures/*")} == {".svg", ".pdf", ".png"}

    script = (work.directory / "report/reproduce.sh").read_text()
    assert str(work.table.parent) not in script
    expected_tables = {name: read_csv(f"report/tables/{name}.csv") for name in ("external_1", "predictive_values")}
    (work.directory / "copy").mkdir()
    shutil.copy(work.table, "copy")
    monkeypatch.chdir(work.directory / "copy")
    for line in script.splitlines():
        if line.lstrip().startswith("sweeps "):
            workers = ["executor.workers=1"] if " train " in line else []
            work.run(*shlex.split(line.replace("$DATA", "."))[1:], *workers)
    assert {name: read_csv(f"reproduced/tables/{name}.csv") for name in expected_tables} == expected_tables
