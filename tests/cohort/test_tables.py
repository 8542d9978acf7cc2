"""Tests for reading and validating user tables. All records are simulated."""

import shlex

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
import xlwt
from hypothesis import given
from hypothesis import strategies as st
from kit import write_csv

from sweeps.cohort.load import Roles, audit_cohort
from sweeps.cohort.settings import DataSettings
from sweeps.cohort.tables.numbers import parse_numbers
from sweeps.cohort.tables.reading import read_table
from sweeps.core.diagnostics import Diagnostics

pytestmark = pytest.mark.usefixtures("untracked")


def simulate_records(size=60, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "participant_id": f"{500 + i:04}",
            "Diagnosis": ["Kontrolle", "Schizophrenie"][i % 2],
            "Age (years)": int(rng.integers(18, 70)),
            "Größe": round(rng.normal(1.7, 0.1), 2),
            "Drugs": str(rng.choice(["None", "NO", "cannabis"])),
            "Score": "" if i % 7 == 0 else round(rng.normal(i % 2, 1), 3),
        }
        for i in range(size)
    ]


def simulate_case_notes(size=300):
    """Return rows with the defects of a real records file: typos, missing values, leakage and duplicates."""
    rng, rows = np.random.default_rng(1), []
    for i in range(size):
        is_patient = rng.random() < 0.7
        rows.append(
            {
                "YEAR": int(rng.integers(2013, 2018) if is_patient else rng.integers(2010, 2015)),
                "AGE": "3o" if i == 5 else int(rng.integers(18, 70)),
                "WEIGHT": round(rng.normal(70, 9), 1),
                "DIAGN": "" if rng.random() < 1 / 3 else "PARANOID SCHIZOPHRENIA" if is_patient else "DÉPRESSION",
                "OCCUP": f"job {int(rng.pareto(0.6)) % 56}",
                "INSIGHT": str(
                    rng.choice(["POOR", "GOOD", ""], p=[0.4, 0.1, 0.5] if is_patient else [0.15, 0.35, 0.5])
                ),
                "SPEECH": str(rng.choice(["REDUCED", "NORMAL"], p=[0.7, 0.3] if is_patient else [0.25, 0.75])),
                "CLASS": ("SHIZ" if i % 50 == 1 else "SHICZ" if i % 70 == 2 else "SCHIZ") if is_patient else "OTHERS",
            }
        )
    return rows + rows[10 : 10 + size * 14 // 100]


def write_workbook(path, sheets):
    if path.suffix == ".xls":
        book = xlwt.Workbook()
        for name, rows in sheets.items():
            sheet = book.add_sheet(name)
            for r, row in enumerate(rows):
                for c, value in enumerate(row):
                    sheet.write(r, c, value)
    else:
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
    book.save(path)
    return path


def convert_to_cells(rows):
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def use_decimal_commas(rows):
    return [{k: str(v).replace(".", ",") if isinstance(v, float) else v for k, v in row.items()} for row in rows]


def write_untidy_csv(path, rows):
    lines = [",".join(f" {str(cell).swapcase()} " for cell in ["", *row, ""]) for row in convert_to_cells(rows)]
    path.write_text("\n".join(["Ward 3 records,,", "", *lines[:9], ",,,", *lines[9:], "", ""]), encoding="utf-8")
    return path


WRITERS = {
    "semicolons": lambda d, rows: write_csv(d / "t.csv", use_decimal_commas(rows), "cp1252", delimiter=";"),
    "quoted commas": lambda d, rows: write_csv(d / "t.csv", use_decimal_commas(rows), "utf-8-sig"),
    "utf-16": lambda d, rows: write_csv(d / "t.txt", rows, "utf-16", delimiter="\t"),
    "unix": lambda d, rows: write_csv(d / "Müller (1) [x].tsv", rows, delimiter="\t", lineterminator="\n"),
    "xlsx": lambda d, rows: write_workbook(d / "t.xlsx", {"data": [["Ward 3"], [], *convert_to_cells(rows)]}),
    "xls": lambda d, rows: write_workbook(d / "t.xls", {"data": convert_to_cells(rows)}),
    "untidy": lambda d, rows: write_untidy_csv(d / "t.csv", rows),
}


@pytest.fixture
def audit(tmp_path):
    def run_audit(table, roles=None, **overrides):
        table = write_csv(tmp_path / "rows.csv", table) if isinstance(table, list) else table
        data = DataSettings(**{"table": table, "label": "diagnosis", "positive": "schizophrenie", **overrides})
        return audit_cohort(data, ["table"], tmp_path, roles)

    return run_audit


def format_diagnostics(audit):
    return "\n".join(audit.diagnostics.problems or audit.diagnostics.notices)


def get_column(audit, name):
    assert audit.cohort, audit.diagnostics.problems
    table = audit.cohort.features["table"]
    return table.values[:, table.names.index(name)], table.levels[table.names.index(name)]


@pytest.mark.parametrize("file_format", [*WRITERS, "reversed"])
def test_all_file_formats_give_same_cohort(file_format, audit, tmp_path):
    expected = audit(simulate_records()).cohort
    actual = audit(
        simulate_records()[::-1] if file_format == "reversed" else WRITERS[file_format](tmp_path, simulate_records())
    ).cohort
    assert actual.subjects == [f"{500 + i:04}" for i in range(60)]
    assert (actual.key, actual.features["table"].key) == (expected.key, expected.features["table"].key)


def test_messy_records_give_same_unbiased_result_in_all_formats(work, tmp_path):
    overrides = ["data.label=CLASS", f"data.table={write_csv(tmp_path / 'notes.csv', simulate_case_notes())}"]
    for _ in range(2):  # each error message suggests the next override
        message = work.run_expecting_error("check", *overrides)
        overrides += shlex.split(next(line[line.index("data.") :] for line in message.splitlines() if "=" in line))
    assert sorted(overrides[2].removeprefix("data.positive=").split(",")) == ["SCHIZ", "SHICZ", "SHIZ"]
    assert overrides[-1] == "data.exclude=DIAGN"
    report = work.run("check", *overrides, "save=notes.yaml")
    assert all(text in report for text in ('"3o" (row 7)', "42 rows (12%) duplicate", '"YEAR" is not used'))
    work.train("data=notes.yaml", "model=linear")
    assert 0.7 < work.metrics()["auc"] < 0.88
    expected = work.read_predictions()
    folds = {row["subject"]: row["fold"] for row in expected if row["repeat"] == "0"}
    assert all(folds[f"row-{11 + i}"] == folds[f"row-{301 + i}"] for i in range(42))
    for write_table in WRITERS.values():
        work.train(
            "data=notes.yaml",
            f"data.table={write_table(tmp_path, simulate_case_notes())}",
            "model=linear",
            "name=notes",
        )
        assert work.read_predictions() == expected


def test_workbook_with_multiple_sheets_requires_sheet_option(audit, tmp_path):
    path = write_workbook(
        tmp_path / "t.xlsx", {"Notes": [["read me"]], "2023 data": convert_to_cells(simulate_records())}
    )
    assert "Notes, 2023 data" in format_diagnostics(audit(path))
    assert len(audit(path, sheet="2023 Data").cohort) == 60


def test_missing_markers_are_distinguished_from_categories_and_numeric_codes(audit):
    rows = simulate_records()
    for row, cell in zip(rows[1:], ["n/a", "NA", 999, "x"], strict=False):
        row["Score"] = cell
    result = audit(rows)
    assert get_column(result, "Drugs")[1] == ("cannabis", "no", "none")
    assert np.isnan(get_column(result, "Score")[0][:5]).tolist() == [True, True, True, False, True]
    assert all(text in format_diagnostics(result) for text in ("data.missing=999", '"x" (0504)'))
    assert np.isnan(get_column(audit(rows, missing="999"), "Score")[0][3])


@pytest.mark.parametrize("label_values", [(0, 1), (2, 1), ("TRUE", "FALSE"), ("z", "a"), ("295.3", "295.30")])
def test_positive_option_selects_positive_class(label_values, audit):
    rows = [{**row, "Diagnosis": label_values[i % 2]} for i, row in enumerate(simulate_records())]
    assert audit(rows, positive=str(label_values[1])).cohort.labels.tolist() == [0, 1] * 30


def test_third_label_requires_assignment_and_missing_label_is_excluded(audit):
    rows = simulate_records()
    rows[1]["Diagnosis"], rows[2]["Diagnosis"] = "Bipolar", ""
    assert "Kontrolle (29), Schizophrenie (29), Bipolar (1)" in format_diagnostics(audit(rows))
    assert sorted(audit(rows, negative="Kontrolle").cohort.set_aside.values()) == [1, 1]


def test_dates_free_text_and_secondary_id_are_not_features(audit):
    rows = [
        {**row, "seen": f"2021-03-{i % 28 + 1:02}", "note": f"came in with friend number {i}", "MRN": 7001 + 37 * i}
        for i, row in enumerate(simulate_records())
    ]
    assert audit(rows).cohort.features["table"].names == ("Age (years)", "Drugs", "Größe", "Score")
    assert audit(rows, columns=["s*e", "Age (years)"]).cohort.features["table"].names == ("Age (years)", "Score")


@pytest.mark.parametrize(
    "create_cell",
    [lambda i: "" if i % 3 == 0 else "fg"[i % 2], lambda i: i % 5 if i % 2 else "", lambda i: i % 2 + i / 100],
)
def test_label_leaking_column_is_rejected_unless_excluded_or_allowed(create_cell, audit):
    rows = [{**row, "tell": create_cell(i)} for i, row in enumerate(simulate_records())]
    assert "data.exclude=tell" in format_diagnostics(audit(rows))
    assert "tell" not in audit(rows, exclude="tell").cohort.features["table"].names
    assert "tell" in audit(rows, allow="tell").cohort.features["table"].names


def test_numeric_site_codes_are_categorical_and_must_not_be_missing(audit):
    rows = [{**row, "centre": i % 3 + 1} for i, row in enumerate(simulate_records())]
    assert audit(rows, site="centre").cohort.adjustment_covariates["site"].levels == (("1", "2", "3"),)
    rows[4]["centre"] = ""
    assert "0504" in format_diagnostics(audit(rows, site="centre"))
    assert "0507" in format_diagnostics(audit(rows, Roles(confounds=("score",))))


def test_rows_with_same_id_form_one_group(audit):
    rows = simulate_records()
    rows[2]["participant_id"] = rows[0]["participant_id"]
    assert len(set(audit(rows).cohort.group_ids)) == 59


def test_where_and_drop_exclude_subjects(audit):
    expected_ids = [
        r["participant_id"] for r in simulate_records()[1:] if r["Age (years)"] <= 40 and r["Drugs"] != "NO"
    ]
    assert audit(simulate_records(), where=["Age (years)<=40", "drugs!=no"], drop="500").cohort.subjects == expected_ids
    assert "not a comparison" in format_diagnostics(audit(simulate_records(), where="__import__('os')"))


def test_join_requires_shared_columns_to_agree(audit, tmp_path):
    first = write_csv(tmp_path / "a.csv", simulate_records())
    second_rows = [
        {"participant_id": f"sub-{500 + i}", "größe": round(r["Größe"], 1), "iq": i % 9}
        for i, r in enumerate(simulate_records())
    ]
    joined = audit((first, write_csv(tmp_path / "b.csv", second_rows[::-1])))
    assert get_column(joined, "iq")[0].tolist() == [i % 9 for i in range(60)]
    second_rows[3]["größe"] = 2.5
    assert "differs between a.csv and b.csv for 0503" in format_diagnostics(
        audit((first, write_csv(tmp_path / "b.csv", second_rows)))
    )
    assert "data.drop=0500" in format_diagnostics(audit((first, write_csv(tmp_path / "b.csv", second_rows[1:]))))


def test_table_exceeding_size_limit_is_rejected(audit, tmp_path):
    (tmp_path / "big.csv").write_text("diagnosis,x\n" + "a,1\n" * 1_100_000)
    assert "past the limit" in format_diagnostics(audit(tmp_path / "big.csv"))


@pytest.mark.parametrize(("name", "create_id"), [("subject_id", lambda i: 1000 + i), ("Patient ID", lambda i: f"P{i}")])
def test_any_id_column_groups_visits_and_is_not_a_feature(name, create_id, audit):
    rows = [{**row, name: create_id(i % 30)} for i, row in enumerate(simulate_records())]
    result = audit([{key: cell for key, cell in row.items() if key != "participant_id"} for row in rows])
    assert result.cohort.group_ids.tolist() == list(range(30)) * 2
    assert name not in result.cohort.features["table"].names


def test_unbalanced_quotes_spanning_rows_are_rejected(audit, tmp_path):
    lines = ["diagnosis,x,note"] + [f"{['a', 'schizophrenie'][i % 2]},{i % 7},ok" for i in range(60)]
    lines[5], lines[35] = (line.replace("ok", '"bad sleep') for line in (lines[5], lines[35]))
    (tmp_path / "t.csv").write_text("\n".join(lines))
    assert "in row 6 takes the next 30 lines" in format_diagnostics(audit(tmp_path / "t.csv"))
    assert len(audit([{**row, "note": "slept badly,\nagain"} for row in simulate_records()]).cohort) == 60


def test_label_copy_is_rejected_in_small_cohort(audit):
    assert "data.exclude=copy" in format_diagnostics(
        audit([{**row, "copy": row["Diagnosis"]} for row in simulate_records(18)])
    )


def test_integer_labels_match_their_decimal_form(audit):
    rows = [{**row, "Diagnosis": ["0", "1", "0.0", "1.0"][i % 4]} for i, row in enumerate(simulate_records())]
    assert audit(rows, positive="1").cohort.labels.tolist() == [0, 1] * 30


def test_measurements_are_not_classified_as_ids_sites_or_dates(audit):
    numbers = np.random.default_rng(0).choice(400, 60, replace=False).tolist()
    names = ["uric acid", "Number of words", "hospital_days", "patient weight"]
    rows = [
        {
            **row,
            **dict.fromkeys(names, n),
            "rt": 1850 + n,
            "crp": "<5" if n < 220 else n / 8,
            "height": f"{n} cm" if n % 3 == 0 else str(n),
        }
        | {"NHS": 4_000_000_000 + 7919 * n, "ScannerSerialNumber": 35343 + n % 2}
        for row, n in zip(simulate_records(), numbers, strict=True)
    ]
    result = audit(rows)
    assert all(get_column(result, name)[0].tolist() == numbers for name in [*names, "height"])
    assert (get_column(result, "crp")[0].min(), get_column(result, "rt")[1]) == (5, None)
    assert get_column(result, "ScannerSerialNumber")[1] == ("35343", "35344")
    assert "NHS" not in result.cohort.features["table"].names


def test_multiple_missing_value_codes_are_detected_in_confound_column(audit):
    rows = simulate_records()
    rows[1]["Age (years)"], rows[2]["Age (years)"] = 999, 9999
    notices = format_diagnostics(audit(rows, Roles(confounds=("Age (years)",))))
    assert all(f"data.missing={code}\n" in f"{notices}\n" for code in (999, 9999))


def test_negative_codes_are_reported_and_stata_codes_are_missing(audit):
    rows = [{**row, "Score": [".", ".a", ".b", i / 4][min(i % 5, 3)]} for i, row in enumerate(simulate_records())]
    rows[1]["Größe"], rows[2]["Größe"] = -1, -3
    result = audit(rows)
    assert np.isnan(get_column(result, "Score")[0]).tolist() == [True, True, True, False, False] * 12
    assert all(f"data.missing={code}" in format_diagnostics(result) for code in (-1, -3))
    assert "count as missing" not in format_diagnostics(result)


def test_outliers_are_reported_and_robust_scaling_preserves_accuracy(work):
    rng, labels = np.random.default_rng(0), np.arange(300) % 2
    heights = (165 + 13 * labels + 7 * rng.normal(size=300)).round(1)
    heights[[4, 9, 20, 31]] *= 10
    rows = [{"participant_id": f"p{i}", "sex": "FM"[labels[i]], "height": heights[i]} for i in range(300)]
    overrides = ["model=linear", f"data.table={write_csv('t.csv', rows)}", "data.label=sex", "data.positive=M"]
    assert f"{heights[4]:g} for p4" in work.train(*overrides)
    assert work.metrics()["balanced_accuracy"] > 0.78
    work.train(*overrides, "table.scaling=standard")
    assert work.metrics()["balanced_accuracy"] < 0.7


def test_class_dependent_missingness_is_reported(audit):
    rows = [
        {**row, "Score": "" if (i % 2 and i < 84) or i == 0 else i % 11} for i, row in enumerate(simulate_records(600))
    ]
    assert '"Score" (42 of 43)' in format_diagnostics(audit(rows))


def test_merged_classes_get_combined_or_custom_name(audit):
    rows = [{**row, "Diagnosis": "aabbc"[i % 5]} for i, row in enumerate(simulate_records())]
    assert audit(rows, positive=["b", "c"]).cohort.target.classes == ("a", "b + c")
    assert audit(rows, positive=["b", "c"], class_names=["ill", "well"]).cohort.target.classes == ("well", "ill")


@pytest.mark.parametrize(
    ("names", "overrides", "expected"),
    [
        (["age_onset", "interview_age"], {}, "interview_age"),
        (["AGE_AT_MPRAGE", "AGE_AT_SCAN"], {}, "AGE_AT_SCAN"),
        (["age_onset", "mother_age"], {}, None),
        (["age_t1", "age_t2"], {}, None),
        (["age_t1", "age_t2"], {"age": "age_t2"}, "age_t2"),
        (["age"], {"age": "none"}, None),
    ],
)
def test_age_column_is_not_inferred_when_ambiguous(names, overrides, expected, audit):
    rows = [
        {"Diagnosis": row["Diagnosis"], **{n: row["Age (years)"] + i for i, n in enumerate(names)}}
        for row in simulate_records()
    ]
    result = audit(rows, **overrides)
    assert getattr(result.cohort.covariates.get("age"), "name", None) == expected
    assert (f'age from "{expected}"' in " ".join(result.diagnostics.facts)) == bool(expected)


def test_freesurfer_tables_join_on_first_column_ignoring_site_prefix(audit, tmp_path):
    rows = [{"SUB_ID": 50000 + i, "Diagnosis": row["Diagnosis"]} for i, row in enumerate(simulate_records())]
    tables = [write_csv(tmp_path / "phenotypes.csv", rows)]
    for name, measure in [("Measure:volume", "CSF"), ("lh.aparc.thickness", "lh_insula")]:
        rows = [{name: f"{['UM_1', 'Pitt'][i % 3 > 0]}_00{50000 + i}", measure: i % 17 + 0.5} for i in range(60)]
        tables.append(write_csv(tmp_path / f"{measure}.tsv", rows[::-1], delimiter="\t"))
    for overrides in ({}, {"id": "SUB_ID"}):
        assert get_column(audit(tuple(tables), **overrides), "lh_insula")[0].tolist() == [
            i % 17 + 0.5 for i in range(60)
        ]


def test_redcap_events_merge_into_one_row_unless_they_overlap(audit):
    def create_event(name, values):
        blank = {"Diagnosis": "", "Größe": ""}
        return [
            {"record_id": i, "redcap_event_name": name, **blank, **values(row)}
            for i, row in enumerate(simulate_records())
        ]

    rows = create_event("enrolment", lambda row: {"Diagnosis": row["Diagnosis"]})
    rows += create_event("baseline", lambda row: {"Größe": row["Größe"]})
    expected = {str(i): row["Größe"] for i, row in enumerate(simulate_records())}
    merged = audit(rows)
    assert dict(zip(merged.cohort.subjects, get_column(merged, "Größe")[0], strict=True)) == pytest.approx(expected)
    rows += create_event("month_6", lambda row: {"Größe": row["Größe"] + 1})
    message = format_diagnostics(audit(rows))
    assert "baseline, month_6" in message
    assert "redcap_event_name=enrolment|baseline" in message
    filtered = audit(rows, where="redcap_event_name=enrolment|baseline").cohort
    assert filtered.features["table"].key == merged.cohort.features["table"].key


def test_workbook_reader_handles_merged_cells_hidden_sheets_stray_cells_and_formulas(audit, tmp_path):
    rows = [{**row, "ward": "north" if i < 30 else "south"} for i, row in enumerate(simulate_records())]
    book = openpyxl.load_workbook(
        path := write_workbook(tmp_path / "t.xlsx", {"data": [["Title"], *convert_to_cells(rows)], "old": [[1]]})
    )
    for cells in ("A1:G1", "G3:G32", "G33:G62"):
        book["data"].merge_cells(cells)
    book["old"].sheet_state, book["data"]["CZ90000"] = "veryHidden", "stray"
    book.save(path)
    assert audit(path).cohort.features["table"].key == audit(rows).cohort.features["table"].key
    book["data"]["D5"] = "=C5/10"
    book.save(path)
    assert "formulas in D5 have no saved value" in format_diagnostics(audit(path))
    book["data"]["XFD1048576"] = "stray"
    book.save(path)
    book["data"]["D5"] = rows[2]["Größe"]
    book["data"]["A70"] = "Note: sizes are in cm"
    book["data"].merge_cells("A70:G70")
    book.save(path)
    assert audit(path).cohort.features["table"].names == audit(rows).cohort.features["table"].names
    assert "unnamed column 16384" in format_diagnostics(audit(path))


def test_two_row_header_with_merged_cells_keeps_every_column(audit, tmp_path):
    cells = convert_to_cells(rows := simulate_records())
    top_row = [cells[0][0], "Measures", *[None] * (len(cells[0]) - 2)]
    book = openpyxl.load_workbook(path := write_workbook(tmp_path / "t.xlsx", {"data": [top_row, *cells]}))
    for cell_range in ("A1:A2", "B1:F1"):
        book["data"].merge_cells(cell_range)
    book.save(path)
    assert audit(path).cohort.features["table"].key == audit(rows).cohort.features["table"].key


def test_redcap_keeps_checkboxes_and_measures_named_like_form_status(audit):
    rows = []
    for index, row in enumerate(simulate_records()):
        blank = {"record_id": index, "Diagnosis": "", "years_complete": "", "sym___1": 0, "form_complete": ""}
        rows.append({**blank, "redcap_event_name": "enrolment", "Diagnosis": row["Diagnosis"], "form_complete": 2})
        rows.append({**blank, "redcap_event_name": "mri", "years_complete": 8 + index % 7, "sym___1": index % 5 % 2})
    result = audit(rows)
    assert result.cohort.features["table"].names == ("sym___1", "years_complete")
    assert get_column(result, "sym___1")[0].tolist() == [int(i) % 5 % 2 for i in result.cohort.subjects]


@pytest.mark.parametrize("id_format", ["{}", "/data/fs/{}", "{0}.long.{0}_base"])
def test_space_delimited_freesurfer_table_joins(id_format, audit, tmp_path):
    rows = simulate_records()
    lines = [f"{id_format.format(row['participant_id'])} {index**1.5:.2f} 2.5" for index, row in enumerate(rows)]
    (tmp_path / "aseg.txt").write_text("\n".join(["Measure:volume Thalamus Pons", *lines]))
    result = audit((write_csv(tmp_path / "t.csv", rows), tmp_path / "aseg.txt"))
    assert np.nanmax(get_column(result, "Thalamus")[0]) == pytest.approx(59**1.5, abs=0.01)


CELLS = st.text(st.sampled_from(list('ab é,;"\t\n=1.')), max_size=6).map(lambda text: f"x{text}x")


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=3, max_size=12),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_csv_cells_round_trip(tmp_path_factory, rows, delimiter, encoding):
    rows = [{"label": a, "b": b, "c": str(i), "d": "1"} for i, (a, b) in enumerate(rows)]
    path = write_csv(tmp_path_factory.getbasetemp() / "property.csv", rows, encoding, delimiter=delimiter)
    table = read_table(path, None, {"label"}, Diagnostics())
    assert {key: cells.to_pylist() for key, cells in table.cells.items()} == {
        key: [r[key] for r in rows] for key in rows[0]
    }


@pytest.mark.parametrize("template", ["−{}", "({})", "{}-"])
def test_negative_numbers_are_read_in_each_notation(template, audit):
    rows, values = simulate_records(), np.linspace(-1.95, 1, 60).round(2)
    rows = [
        {
            "participant_id": row["participant_id"],
            "Diagnosis": row["Diagnosis"],
            "x": template.format(-x) if x < 0 else x,
        }
        for row, x in zip(rows, values, strict=True)
    ]
    np.testing.assert_allclose(audit(rows).cohort.features["table"].values[:, 0], values, atol=1e-6)


def test_fullwidth_digits_are_numbers_and_superscripts_are_not():
    texts = pa.array(["１２．５", "－３", "−４", "7.５", "8", "１0²"])
    np.testing.assert_array_equal(parse_numbers(texts, None).values, [12.5, -3, -4, 7.5, 8, np.nan])
