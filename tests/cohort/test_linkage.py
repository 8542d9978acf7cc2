"""Tests that rows are grouped if and only if they belong to the same person. Records are simulated, except ABIDE."""

import shlex

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import create_dataset, create_table_source, read_csv
from scipy.ndimage import gaussian_filter

from sweeps.cohort.linkage import neighbours
from sweeps.cohort.linkage.linker import Linker
from sweeps.cohort.linkage.measures import compute_table_coordinates
from sweeps.cohort.load import Roles, audit_cohort
from sweeps.cohort.settings import DataSettings
from sweeps.evaluation.permutations import permute_labels
from sweeps.sets.splits import Sites

pytestmark = pytest.mark.usefixtures("untracked")

LABELS = ["data.label=group", "data.positive=case"]


def simulate_visits(person_count=40, visit_count=3, column_count=30, noise=0.5, seed=0):
    """Return a table whose label is random by person, and each row's person and visit."""
    rng = np.random.default_rng(seed)
    person_ids, visits = np.divmod(np.arange(person_count * visit_count), visit_count)
    values = rng.normal(size=(person_count, column_count))[person_ids] + noise * rng.normal(
        size=(len(person_ids), column_count)
    )
    table = pd.DataFrame((10 + values).round(3)).add_prefix("m")
    return (
        table.assign(group=np.where(rng.permutation(person_count) % 2, "case", "control")[person_ids]),
        person_ids,
        visits,
    )


@pytest.fixture
def audit(tmp_path):
    def run_audit(table, roles=None, features=("table",), **overrides):
        table.to_csv(tmp_path / "table.csv", index=False)
        data = DataSettings(table=tmp_path / "table.csv", label="group", positive="case", **overrides)
        result = audit_cohort(data, features, tmp_path, roles)
        assert result.cohort, result.diagnostics.problems
        order = table.participant_id.astype(str) if "participant_id" in table else slice(None)
        group_ids = pd.Series(result.cohort.group_ids, result.cohort.subjects)[order].to_numpy()
        return group_ids, "\n".join(result.diagnostics.notices), result.cohort

    return run_audit


def assert_groups_match_persons(group_ids, person_ids):
    assert pd.Series(group_ids).groupby(person_ids).nunique().max() == 1
    assert len(set(group_ids)) >= 0.9 * len(set(person_ids))


def generate_ids(size):
    return [f"s{number}" for number in np.random.default_rng(1).permutation(9000)[:size] + 1000]


@pytest.mark.parametrize(
    "id_format",
    [
        "sub-{p:02}_ses-{v}",
        "P{p:02}-V{v}",
        "rec_S{p:02}_{v}",
        "T{v}-{p:03}",
        "1{p:03}{v}",
        "scan{row}_P{p}",
        "x{p}{letter}",
        "1{p:02}{v}001",
        "{name}{word}",
    ],
)
def test_person_is_inferred_from_id_pattern_when_measures_are_noisy(id_format, audit):
    table, person_ids, visits = simulate_visits(column_count=12, noise=1.0)
    ids = [
        id_format.format(
            p=p,
            v=v + 1,
            row=7 * p + 500 * v,
            letter=["", "b", "c"][v],
            name=f"{chr(65 + p % 26)}{chr(65 + p // 26)}X",
            word=["pre", "post", "fu"][v],
        )
        for p, v in zip(person_ids, visits, strict=True)
    ]
    group_ids, notices, _ = audit(table.assign(participant_id=ids))
    assert_groups_match_persons(group_ids, person_ids)
    assert "the ID" in notices


@pytest.mark.parametrize("id_format", ["{site}_{p:07}", "{initial}{p:03}"])
def test_site_prefix_in_id_links_no_rows(id_format, audit):
    table, rows, _ = simulate_visits(120, 1)
    sites = np.array(["Pitt", "NYU", "Yale"])[rows % 3]
    table.iloc[:, :30] += np.random.default_rng(5).normal(size=(3, 30))[rows % 3]
    ids = [id_format.format(site=site, initial=site[0], p=row // 3) for row, site in zip(rows, sites, strict=True)]
    assert len(set(audit(table.assign(participant_id=ids))[0])) == 120


@pytest.mark.parametrize("name", ["RID", "PATNO", "eid", "subjectkey", "USUBJID", "Fallnummer", "v1"])
@pytest.mark.parametrize("excluded", [False, True])
def test_person_column_with_any_name_links_rows_and_is_not_a_feature(name, excluded, audit):
    table, person_ids, _ = simulate_visits(column_count=20, noise=0.6)
    table[name] = (np.random.default_rng(2).permutation(4000)[:40] + 3000)[person_ids]
    group_ids, notices, cohort = audit(table, exclude=[name] if excluded else [])
    assert_groups_match_persons(group_ids, person_ids)
    assert name not in cohort.features["table"].names
    assert "data.allow" not in notices


def test_person_column_is_confirmed_by_invariant_attributes_when_measures_are_noise(audit):
    table, person_ids, _ = simulate_visits(noise=30)
    rng = np.random.default_rng(3)
    table = table.assign(
        Akte=(rng.permutation(900)[:40] + 3000)[person_ids], sex=rng.choice(["F", "M"], 40)[person_ids]
    )
    assert_groups_match_persons(audit(table)[0], person_ids)


@pytest.mark.parametrize("second_spelling", [{"F": "Female", "M": "Male"}, {"F": 2, "M": 1}, {"F": -9, "M": "M"}])
def test_inconsistent_sex_coding_does_not_cancel_links(second_spelling, audit):
    table, person_ids, visits = simulate_visits(100, 2, 8)
    sex = pd.Series(np.random.default_rng(3).choice(["F", "M"], 100)[person_ids])
    table["sex"] = sex.where(visits == 0, sex.map(second_spelling))
    table["participant_id"] = [f"P{p:03}-V{v}" for p, v in zip(person_ids, visits, strict=True)]
    assert_groups_match_persons(audit(table)[0], person_ids)


def test_id_pattern_is_confirmed_by_two_measures(audit):
    table, person_ids, visits = simulate_visits(100, 2, 2, 0.2)
    table["participant_id"] = [f"P{p:03}-V{v}" for p, v in zip(person_ids, visits, strict=True)]
    assert_groups_match_persons(audit(table)[0], person_ids)


def test_six_persons_are_refused_unless_grouped(work):
    table, person_ids, _ = simulate_visits(6, 20, 8, 0.4)
    table.assign(speaker=[f"k{p}" for p in person_ids]).to_csv("t.csv", index=False)
    overrides = ["model=linear", "data.table=t.csv", *LABELS, "data.exclude=speaker", "cv.folds=3"]
    assert "only 6 people" in work.run_expecting_error(*work.build_train_arguments(*overrides))
    work.train(*overrides, "cv.group=speaker", "cv.repeats=1")
    assert len({(row["fold"], p) for row, p in zip(work.read_predictions(), person_ids, strict=True)}) == 6


def test_measures_named_like_ids_or_dates_are_features_and_link_no_rows(audit):
    table, rng = simulate_visits(200, 1, 5)[0], np.random.default_rng(1)
    ranges = {"child_number": (1, 7), "pat1": (0, 40), "S100": (10, 900), "admission_weight_g": (2500, 4500)}
    group_ids, _, cohort = audit(table.assign(**{name: rng.integers(*bounds, 200) for name, bounds in ranges.items()}))
    assert len(set(group_ids)) == 200
    assert set(ranges) < set(cohort.features["table"].names)


def test_person_numbers_that_restart_at_each_site_link_no_rows(audit):
    table, rows, _ = simulate_visits(200, 1, 5)
    assert len(set(audit(table.assign(subject_id=rows % 20 + 1, site=rows // 20))[0])) == 200


def test_few_persons_with_many_rows_are_linked_and_suggested_folds_do_not_leak(work):
    table, person_ids, _ = simulate_visits(14, 10, 20, noise=0.7)
    table.assign(subject_id=person_ids + 1).to_csv("t.csv", index=False)
    overrides = ["model=linear", "data.table=t.csv", *LABELS]
    assert "cv.folds=7" in work.run_expecting_error(*work.build_train_arguments(*overrides, "cv.folds=10"))
    work.train(*overrides, "cv.folds=7", "cv.repeats=1")
    assert_groups_match_persons(
        [row["fold"] + str(p) for row, p in zip(work.read_predictions(), person_ids, strict=True)], person_ids
    )


@pytest.mark.parametrize(("person_count", "visit_count"), [(60, 2), (15, 12)])
@pytest.mark.parametrize("seed", range(3))
def test_rescans_with_unrelated_ids_are_linked_by_measures(person_count, visit_count, seed, audit):
    table, person_ids, _ = simulate_visits(person_count, visit_count, 100, 0.4, seed)
    assert_groups_match_persons(audit(table.assign(participant_id=generate_ids(len(table))))[0], person_ids)


def test_rescans_with_scanner_offset_are_linked(audit):
    table, person_ids, visits = simulate_visits(80, 2, 100, 0.3)
    table.iloc[:, :100] += np.outer(visits, np.random.default_rng(4).normal(size=100)) * 1.5
    assert_groups_match_persons(audit(table.assign(participant_id=generate_ids(160)))[0], person_ids)


def test_rescans_are_linked_despite_many_excluded_columns(audit):
    table, person_ids, _ = simulate_visits(60, 2, 40, 0.3)
    noise = pd.DataFrame(np.random.default_rng(4).normal(size=(120, 400)).round(3)).add_prefix("qc")
    assert_groups_match_persons(audit(pd.concat([table, noise], axis=1), exclude="qc*")[0], person_ids)


def test_copies_that_differ_in_an_unused_column_are_linked(audit):
    table, person_ids, visits = simulate_visits(60, 3, 4, 0)
    assert_groups_match_persons(audit(table.assign(exported=[f"202{visit}-03-01" for visit in visits]))[0], person_ids)


@pytest.mark.parametrize("name", ["FILE_ID", "subject_id"])
@pytest.mark.parametrize("placeholder", ["no_filename", "unknown", "0", "entfaellt"])
def test_placeholder_id_links_no_rows(placeholder, name, audit):
    table, rows, _ = simulate_visits(120, 1, 5)
    table[name] = np.where(rows % 4, generate_ids(120), placeholder)
    assert len(set(audit(table)[0])) == 120


def test_identical_short_questionnaire_answers_link_no_rows(audit):
    rng = np.random.default_rng(0)
    answers = (rng.normal(size=(400, 1)) + rng.normal(size=(400, 9))).round().clip(0, 3).astype(int)
    table = (
        pd.DataFrame(answers).add_prefix("q").assign(participant_id=generate_ids(400), group=["case", "control"] * 200)
    )
    group_ids, notices, _ = audit(table)
    assert table.iloc[:, :9].duplicated().sum() > 50
    assert len(set(group_ids)) == 400
    assert "duplicate" not in notices


def test_identical_answers_with_a_total_link_no_rows(audit):
    rng = np.random.default_rng(1)
    answers = (3 + 1.3 * rng.normal(size=(300, 1)) + 0.6 * rng.normal(size=(300, 10))).round().clip(1, 7)
    table = pd.DataFrame(answers).add_prefix("q").assign(total=answers.sum(axis=1), participant_id=generate_ids(300))
    assert "duplicate" not in audit(table.assign(group=["case", "control"] * 150))[1]


def test_link_that_would_merge_entire_cohort_is_skipped(audit):
    table, person_ids, visits = simulate_visits(30, 4, noise=0.3)
    group_ids, notices, _ = audit(table.assign(subject_id=person_ids, visit_id=(person_ids + visits) % 30))
    assert_groups_match_persons(group_ids, person_ids)
    assert "Not linked" in notices


def test_infer_groups_false_keeps_only_repeated_ids(audit):
    table, _, _ = simulate_visits(noise=0.1)
    ids = generate_ids(119)
    assert len(set(audit(table.assign(participant_id=[ids[0], *ids]), Roles(infer_groups=False))[0])) == 119


def test_rescanned_maps_are_linked_regardless_of_selected_features(audit, tmp_path):
    table, person_ids, _ = simulate_visits(20, 2, 1, noise=9)
    rng = np.random.default_rng(0)
    anatomy = gaussian_filter(rng.normal(size=(20, 14, 14, 14)), (0, 0.7, 0.7, 0.7))
    for row, person in enumerate(person_ids):
        values = (3 + anatomy[person] + 0.1 * rng.normal(size=(14, 14, 14))) * rng.uniform(0.7, 1.4)
        nib.save(
            nib.Nifti1Image(values.astype("f4"), np.diag([8.0, 8, 8, 1])), tmp_path / f"{generate_ids(40)[row]}.nii"
        )
    table = table.assign(participant_id=generate_ids(40), gmd=[f"{name}.nii" for name in generate_ids(40)])
    group_ids, notices, _ = audit(table, features=["gmd"], voxel_mm=16)
    assert_groups_match_persons(group_ids, person_ids)
    assert "a map so like" in notices
    assert audit(table)[0].tolist() == group_ids.tolist()


def test_the_approximate_search_finds_rescans(monkeypatch):
    monkeypatch.setattr(neighbours, "_MAX_EXACT_SEARCH_ROWS", 100)
    table, person_ids, _ = simulate_visits(2000, 2, 100, 0.4)
    linker = Linker(np.arange(4000))
    linker.add_close_rows("measures", compute_table_coordinates(list(table.iloc[:, :100].to_numpy().T)))
    assert np.mean(linker.group_ids[::2] == linker.group_ids[1::2]) > 0.97
    assert len(set(linker.group_ids)) > 0.99 * len(set(person_ids))


def test_person_at_two_sites_is_never_in_both_training_and_test_set():
    group_ids, sites = np.r_[np.arange(40), np.arange(6)], np.r_[np.arange(40) // 20, np.ones(6, int)]
    dataset = create_dataset({}, group_ids % 2, group_ids, {"site": create_table_source(sites, [0])})
    folds = Sites().split(dataset)
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(46))
    assert [len(fold.select_training_set(dataset)) for fold in folds] == [20, 14]


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), min_size=1, max_size=25))
def test_groups_are_connected_components_regardless_of_pair_order(pairs):
    expected = list(range(20))
    for a, b in pairs:
        low, high = sorted((expected[a], expected[b]))
        expected = [low if group_id == high else group_id for group_id in expected]
    linker = Linker(np.arange(20))
    for pair in reversed(pairs):
        linker.add_pairs("test", np.array(pair)[:, None], certain=True)
    assert linker.group_ids.tolist() == expected


@given(st.lists(st.integers(1, 4), min_size=6, max_size=30), st.integers(0, 99))
def test_permutations_keep_one_label_for_each_person(sizes, seed):
    group_ids = np.repeat(np.arange(len(sizes)), sizes)
    labels = permute_labels(
        create_dataset({}, group_ids % 2, group_ids), np.zeros(len(group_ids), int), np.random.default_rng(seed)
    ).labels
    assert pd.Series(labels).groupby(group_ids).nunique().max() == 1
    assert labels.sum() == (group_ids % 2).sum()


EDITS = {
    "one column edited": lambda table, rng: table.assign(m3=table.m3 + 1),
    "rounded": lambda table, rng: table.round(1),
    "five columns replaced": lambda table, rng: table.assign(
        **{f"m{i}": rng.normal(10, 1, len(table)) for i in range(0, 40, 8)}
    ),
}


@pytest.mark.parametrize("store_exists", [True, False])
def test_edited_training_rows_are_not_counted_as_external(store_exists, work):
    table, person_ids, visits = simulate_visits(120, 2, 40, 0.2)
    table["participant_id"] = generate_ids(240)
    training, external_rows = table[(visits == 0) & (person_ids < 80)], table[(visits == 0) & (person_ids >= 80)]
    training.to_csv("t.csv", index=False)
    work.train("model=linear", "data.table=t.csv", *LABELS)
    work.run("export")
    assert training.participant_id.iloc[0] not in (work.directory / "bundle/bundle.json").read_text()
    cases = {name: edit(training, np.random.default_rng(0)) for name, edit in EDITS.items()}
    if store_exists:
        cases["second visit"] = table[(visits == 1) & (person_ids < 80)]
    else:
        (work.directory / "mlruns").rename(work.directory / "elsewhere")
    for name, rows in cases.items():
        pd.concat([rows, external_rows]).assign(participant_id=range(120)).to_csv("new.csv", index=False)
        output = work.run("predict", "data.table=new.csv")
        flags = np.array([int(row["in_training"]) for row in read_csv("predictions.csv")])
        assert flags[:80].mean() >= 0.97, name
        assert not flags[80:].any(), name
        assert f"validation on {120 - flags.sum()} subjects" in output


def simulate_clinical_records(seed):
    rng = np.random.default_rng(seed)
    ranges = {"age": (18, 70), "sex": (0, 2), "education": (8, 20), "smoker": (0, 2), "panss": (30, 100)}
    table = pd.DataFrame({name: rng.integers(*bounds, 200) for name, bounds in ranges.items()})
    return table.assign(bmi=rng.normal(25, 4, 200).round(1), group=["case", "control"] * 100)


def predict_in_training(work, table):
    table.to_csv("new.csv", index=False)
    work.run("predict", "data.table=new.csv")
    return np.mean([int(row["in_training"]) for row in read_csv("predictions.csv")])


def test_narrow_training_table_is_recognised_by_person_column_or_after_edits(work):
    table, rng = simulate_clinical_records(0), np.random.default_rng(5)
    identified = table.assign(participant_id=range(200), subject_id=generate_ids(200))
    identified.to_csv("t.csv", index=False)
    work.train("model=linear", "data.table=t.csv", *LABELS)
    work.run("export")
    second_visits = identified.assign(
        age=table.age + 1, panss=table.panss + rng.integers(-9, 9, 200), bmi=table.bmi + 1
    )
    assert predict_in_training(work, second_visits.assign(participant_id=5000 + rng.permutation(200))) == 1
    assert predict_in_training(work, simulate_clinical_records(1).assign(subject_id=generate_ids(200))) <= 0.01
    (work.directory / "mlruns").rename(work.directory / "elsewhere")
    assert predict_in_training(work, table.assign(age=table.age + 1)) == 1
    assert predict_in_training(work, table.assign(bmi=table.bmi.round())) == 1


def test_strangers_with_equal_short_records_are_external(work):
    table, strangers = (simulate_clinical_records(seed).drop(columns=["bmi", "panss"]) for seed in (0, 1))
    table.assign(participant_id=generate_ids(200)).to_csv("t.csv", index=False)
    work.train("model=linear", "data.table=t.csv", *LABELS)
    work.run("export")
    assert len(strangers.merge(table)) > 3
    assert predict_in_training(work, strangers) == 0
    assert predict_in_training(work, table) == 1


def test_abide_trains_unmodified_with_leave_one_site_out(real_data, work):
    names = ["phenotypes.csv", "aseg_table.tsv", "lh.aparc_table_thickness.tsv", "rh.aparc_table_thickness.tsv"]
    overrides = [f"data.table={','.join(str(real_data / 'abide' / name) for name in names)}", "data.label=DX_GROUP"]
    overrides += ["data.positive=1", "data.columns=*_thickness", "data.site=SITE_ID", "model=linear", "cv=sites"]
    overrides += shlex.split(
        work.run_expecting_error(*work.build_train_arguments(*overrides)).partition("add ")[2].splitlines()[0]
    )
    work.train(*overrides)
    [run] = work.store.runs.list_runs()
    group_ids = work.store.cohorts.load(run.cohort_key).group_ids
    assert len(group_ids) == 1035
    assert (np.bincount(group_ids)[group_ids] > 1).mean() <= 0.01
    assert 0.5 < work.metrics()["auc"] < 0.7
