import re

import nibabel as nib
import numpy as np
import pytest
from kit import list_quick_overrides, read_csv, write_csv, write_noise_table
from scipy.stats import norm
from stats.test_stats import create_predictions

from sweeps.cohort.images.atlas import read_region_names
from sweeps.cohort.simulation import REGIONS
from sweeps.core.errors import InputError
from sweeps.report.maps import RelevanceSummary
from sweeps.sets import Relevance
from sweeps.stats.comparisons import adjust_by_holm, compare_configurations
from sweeps.stats.metrics import METRICS


def read_headings(work):
    return re.findall(r"<h2[^>]*>(.*?)</h2>", (work.directory / "report/index.html").read_text())


def test_holm_correction_matches_known_values():
    assert adjust_by_holm(np.array([0.04, 0.01, 0.03, 0.5])).tolist() == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_paired_difference_matches_delong_standard_error_on_holdout():
    rng, labels = np.random.default_rng(0), np.arange(300) % 2
    first = labels + rng.normal(size=300)
    second = first + rng.normal(size=300)
    [difference] = compare_configurations(
        [create_predictions(scores, labels, folds=1) for scores in (first, second)], [(0, 1)], METRICS["auc"]
    )
    wins = np.subtract(*((scores[labels == 1, None] > scores[labels == 0]) * 1.0 for scores in (first, second)))
    error = np.sqrt((wins.mean(0).var(ddof=1) + wins.mean(1).var(ddof=1)) / 150)
    assert difference.estimate == pytest.approx(wins.mean())
    assert norm.isf(difference.p / 2) == pytest.approx(wins.mean() / error, rel=0.08)


@pytest.mark.parametrize("model", ["linear", "sae", "cnn3d", "forest"])
@pytest.mark.usefixtures("untracked")
def test_relevance_maps_locate_simulated_regions_in_correct_hemisphere(model, work):
    work.train(*list_quick_overrides(model), *(["pool=20"] if model in ("sae", "forest") else []), "cv.repeats=1")
    work.run("report", "name=participants")
    [path] = work.directory.glob("report/maps/*_relevance.nii.gz")
    image, input_image = nib.load(path), nib.load(work.table.parent / "gmd/sub-simulated001_gmd.nii.gz")
    np.testing.assert_allclose(image.affine, input_image.affine, atol=1e-4)
    values = image.get_fdata()
    coordinates = nib.affines.apply_affine(image.affine, np.moveaxis(np.indices(values.shape), 0, -1))
    effect_mask, mirrored_mask = (
        np.any(
            [
                np.linalg.norm(coordinates * flip - centre, axis=-1) < radius
                for centre, radius in list(REGIONS.values())[:3]
            ],
            axis=0,
        )
        for flip in ([1, 1, 1], [-1, 1, 1])
    )
    assert values[effect_mask].mean() < 0  # patients have less grey matter
    assert np.abs(values[effect_mask]).mean() > 2 * np.abs(values[mirrored_mask]).mean()


@pytest.mark.usefixtures("untracked")
def test_grid_report_renders_in_browser(work, page):
    work.train(*list_quick_overrides("sae"), "-m", "pool=20,50", "features=gmd,t1")
    work.train("model=linear", "permutations=19")
    regions = nib.load(work.table.parent / "simulated_regions.nii.gz")
    nib.save(nib.Nifti1Image(1 + (regions.get_fdata() > 0.3).astype(np.int16), regions.affine), "atlas.nii")
    (work.directory / "atlas.csv").write_text("index,name\n1,Elsewhere\n2,Planted\n")
    work.run("report", "atlas=atlas.nii")
    expected = ["Participants", "Leaderboard", "Grids", "Trends", "Performance", "Does it hold?", "Comparisons"]
    assert {*expected, "From score to decision", "What the models rely on", "Methods"} <= set(read_headings(work))
    assert all(
        read_csv(path)[0]["Region"] == "Planted" for path in work.directory.glob("report/tables/regions_*gmd*.csv")
    )
    assert read_csv("report/tables/permutation_tests.csv")[0]["p"] == "0.05"
    assert len(read_csv("report/tables/comparisons.csv")) == 3
    assert len(read_csv("report/tables/paper_mann_whitney.csv")) == 2
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((work.directory / "report/index.html").as_uri())
    assert "simulated" in page.inner_text(".banner")
    assert "corrected for picking the best" in page.inner_text("ul")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 300)")
    assert len([url for url in requests if not url.startswith("data:")]) == 1
    links = page.evaluate("[...document.querySelectorAll('figcaption a')].map(link => link.getAttribute('href'))")
    assert all((work.directory / "report" / link).exists() for link in links)
    work.run("report", "compare=sae,linear")
    assert len(read_csv("report/tables/comparisons.csv")) == 1
    assert not list(work.directory.glob("report/tables/regions_*"))


@pytest.mark.usefixtures("untracked")
def test_table_report_escapes_user_text_and_omits_ids(work):
    write_noise_table("t.csv", signal=2)
    unsafe_names = {"x00": "<script>alert(1)</script>", "x01": "=cmd() $\\frac{$"}
    rows = [{unsafe_names.get(key, key): value for key, value in row.items()} for row in read_csv("t.csv")]
    rows = [{**row, "diagnosis": row["diagnosis"].replace("control", "<b>well")} for row in rows]
    overrides = [
        "data.label=diagnosis",
        "data.positive=schizophrenia",
        "data.allow=*",
        "data.drop=s007",
        "data.where=participant_id!=s008",
    ]
    work.train(*list_quick_overrides("mlp"), f"data.table={write_csv('t.csv', rows)}", *overrides)
    work.run("report")
    assert read_headings(work) == [
        "Participants",
        "Leaderboard",
        "Performance",
        "From score to decision",
        "The table",
        "What the models rely on",
        "Methods",
        "References",
        "TRIPOD+AI",
    ]
    text = re.sub(r'src="data:[^"]*"', "", (work.directory / "report/index.html").read_text())
    assert not re.search(r"<script|<b>well|s0\d\d", text)
    [columns] = work.directory.glob("report/tables/columns_*.csv")
    assert {row["Column"] for row in read_csv(columns)[:3]} == {unsafe_names["x00"], "'" + unsafe_names["x01"], "x02"}
    assert "\\frac" not in columns.with_suffix(".tex").read_text()


@pytest.mark.usefixtures("untracked")
def test_paper_records_splits_report_lists_all_splits(work):
    work.train("experiment=paper_records_splits", "model.epochs=3", *write_noise_table("t.csv"))
    assert "Training size" in (work.run("report"), read_headings(work))[1]
    assert [row["Training/test"] for row in read_csv("report/tables/splits.csv")] == [
        "35/65",
        "40/60",
        "50/50",
        "60/40",
        "65/35",
    ]


@pytest.mark.usefixtures("untracked")
def test_preset_uses_only_available_maps(work):
    rows = [{**row, "gmd": work.table.parent / row["gmd"], "t1": "", "lvc": ""} for row in read_csv(work.table)]
    overrides = [
        f"data.table={write_csv('t.csv', rows)}",
        *work.data[1:],
        *list_quick_overrides("sae")[1:],
        "pool=20",
        "cv.repeats=1",
    ]
    assert "1 configuration, 3 fits" in work.train("experiment=paper_table2", *overrides)
    assert "lacks" in work.run_expecting_error(*work.build_train_arguments("experiment=paper_table3", *overrides))


def test_permutations_resume_without_new_runs_and_are_not_significant_on_noise(work):
    overrides = ["model=linear", *write_noise_table("t.csv")]
    work.train(*overrides, "permutations=40")
    stored = set(work.directory.glob("mlruns/store/permutations/*/*"))
    mtimes = {path: path.stat().st_mtime_ns for path in stored}
    work.train(*overrides, "permutations=100")
    test = work.metrics()["permutation_test"]
    assert test["p"] > 0.05
    assert test["null_mean"] == pytest.approx(0.5, abs=0.05)
    assert mtimes == {path: path.stat().st_mtime_ns for path in stored}
    work.assert_recorded_once(1, 6)


@pytest.mark.parametrize(
    "text",
    [
        'index,name\n1,Insula\n2,"Frontal, left"\n',
        ',index,name\n0,1.0,Insula\n1,2.0,"Frontal, left"\n',
        "name;number\r\nInsula;1,0\r\n\r\nFrontal, left;2,0\r\n",
        "1  Insula  2 0 0\n2\tFrontal, left\t1\t0\t0\n",
    ],
)
def test_atlas_names_are_parsed_from_all_formats(text, tmp_path):
    (path := tmp_path / "labels.csv").write_bytes(text.encode())
    assert read_region_names(path, {1, 2}) == {1: "Insula", 2: "Frontal, left"}
    with pytest.raises(InputError, match="2001"):
        read_region_names(path, {2001})


def test_relevance_map_ranks_a_stable_voxel_above_a_larger_unstable_one():
    folds = [Relevance(np.array([1, 1.3 + sign, 1.3 - sign, -0.01, 0])) for sign in (1, -1, 0)]
    summary = RelevanceSummary.create_from_folds(folds, 5)
    assert (summary.mean.argmax(), summary.stable_mean.argmax()) == (1, 0)
    assert -0.01 < summary.stable_mean[3] < summary.stable_mean[4] == 0
    equal_folds = RelevanceSummary.create_from_folds(folds[:1] * 3, 5)
    np.testing.assert_allclose(equal_folds.stable_mean, equal_folds.mean)
