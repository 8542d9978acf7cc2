"""Tests for reductions, normalisation and late fusion."""

import dataclasses

import nibabel
import numpy as np
import pytest
from kit import create_dataset, create_image_source, create_table_source, read_csv, write_csv
from models.test_models import assert_no_leakage, build_pipeline
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest

from sweeps.cohort.images.atlas import Atlas
from sweeps.cohort.images.volumes import Volume
from sweeps.models.reductions import PrincipalReduction, TransformerReduction
from sweeps.sets import Grid
from sweeps.steps.normalization import Normalization
from sweeps.steps.regions import RegionMeans

pytestmark = pytest.mark.usefixtures("untracked")


def create_slab_atlas(grid):
    """Return an atlas on a grid twice as fine, whose regions 5 and 9 are the x indices 1 to 2, and 3 and above."""
    labels = np.zeros([2 * size for size in grid.shape], np.float32)
    labels[2:6], labels[6:] = 5, 9
    return Atlas(Volume(labels, Grid(labels.shape, grid.affine @ np.diag([0.5, 0.5, 0.5, 1]))), {})


@pytest.fixture
def volumes():
    return np.random.default_rng(0).random((30, 5, 4, 4)).astype(np.float32)


def test_region_means_equal_numpys_on_an_atlas_of_another_grid(volumes, tmp_path):
    dataset = create_dataset({"gmd": (source := create_image_source(volumes, tmp_path))}, np.arange(30) % 2)
    [fitted] = RegionMeans(create_slab_atlas(source.grid)).fit([dataset])
    expected = np.column_stack([volumes[:, 1:3].mean((1, 2, 3)), volumes[:, 3:].mean((1, 2, 3))])
    np.testing.assert_allclose(fitted.transform(dataset.subjects).matrix(), expected, rtol=1e-5)


@pytest.mark.parametrize("feature", ["gmd", "table"])
def test_components_equal_scikit_learns_on_new_subjects(feature, volumes, tmp_path):
    values = volumes.reshape(30, -1)[:, : 80 if feature == "gmd" else 6]
    source = create_image_source(volumes, tmp_path) if feature == "gmd" else create_table_source(values)
    dataset = create_dataset({feature: source}, (np.arange(30) % 4 == 0).astype(int))
    [fitted] = PrincipalReduction(n_components=3).fit([dataset.take(np.arange(24))])
    actual, expected = fitted.transform(dataset.subjects).matrix(), PCA(3).fit(values[:24]).transform(values)
    np.testing.assert_allclose(np.abs(actual) / actual[:24].std(), np.abs(expected) / expected[:24].std(), atol=1e-3)


@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
@pytest.mark.parametrize("name", ["atlas", "pca", "transformer", "global", "late"])
def test_held_out_subjects_do_not_affect_the_step(name, kind, tmp_path):
    pipeline = build_pipeline("linear", "gmd+table", True, extra_overrides=(("fusion", "late"), ("pool", 40)))
    if name != "late":
        grid = create_image_source(np.ones((1, 7, 8, 7)), tmp_path).grid
        steps = {
            "atlas": RegionMeans(create_slab_atlas(grid)),
            "global": Normalization(by_column=False),
            "pca": PrincipalReduction(n_components=3),
            "transformer": TransformerReduction(PCA(3) if kind == "regression" else SelectKBest(k=5)),
        }
        pipeline = dataclasses.replace(
            pipeline := build_pipeline("linear", "gmd+table"), steps=(*pipeline.steps, steps[name])
        )
    assert_no_leakage(pipeline, "gmd+table", kind, tmp_path)


def test_global_normalisation_removes_each_subjects_gain(volumes, tmp_path):
    volumes = (volumes + 1) * (np.arange(5) > 0)[:, None, None]
    source = create_image_source(volumes * np.arange(1, 31)[:, None, None, None], tmp_path)
    dataset = create_dataset({"gmd": source}, np.arange(30) % 2)
    [fitted] = Normalization(by_column=False).fit([dataset])
    expected = volumes / volumes[:, 1:].mean((1, 2, 3), keepdims=True)
    np.testing.assert_allclose(fitted.transform(dataset.subjects).matrix(), expected.reshape(30, -1), rtol=1e-5)


def test_column_divides_the_measures_in_training_and_prediction(work):
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    columns = {"dx": labels, "TIV": rng.uniform(1, 3, 60), "age": rng.uniform(20, 60, 60)}
    columns["volume"] = columns["TIV"] * rng.normal(1 + 0.02 * labels, 0.02)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*(v.tolist() for v in columns.values()), strict=True)]
    write_csv(work.directory / "raw.csv", rows)
    write_csv(work.directory / "divided.csv", [row | {"volume": row["volume"] / row["TIV"]} for row in rows])
    scores = []
    for name, override in [("divided", "data.exclude=TIV"), ("raw", "data.normalize=TIV")]:
        work.train(
            "model=linear", f"data.table={name}.csv", "data.label=dx", "data.positive=1", override, f"name={name}"
        )
        work.run("export", f"out={name}")
        work.run("predict", f"bundle={name}", f"data.table={name}.csv", "out=new.csv")
        scores.append([float(row["score"]) for row in read_csv("new.csv")])
    np.testing.assert_allclose(*scores, atol=1e-3)
    write_csv(work.directory / "raw.csv", [rows[0] | {"TIV": ""}, *rows[1:]])
    assert "not a positive number" in work.run_expecting_error(
        "predict", "bundle=raw", "data.table=raw.csv", "out=b.csv"
    )


def test_auto_takes_reduced_maps(volumes, tmp_path):
    labels = np.arange(30) % 2
    dataset = create_dataset({"gmd": create_image_source(volumes + labels[:, None, None, None], tmp_path)}, labels)
    [fitted] = build_pipeline("auto", extra_overrides=(("reduction", "pca"),)).fit([dataset])
    assert (fitted.score(dataset.subjects).argmax(axis=1) == labels).all()
    assert (fitted.relevance(dataset)["gmd"].values > 0).all()


def test_late_fusion_weights_the_informative_feature_despite_a_pool_of_noise(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(120) % 2
    sources = {
        "gmd": create_image_source(1 + rng.random((120, 10, 10, 10)), tmp_path),
        "table": create_table_source(rng.normal(size=(120, 3)) + 0.8 * labels[:, None]),
    }
    pipeline = build_pipeline("linear", "gmd+table", extra_overrides=(("fusion", "late"), ("pool", 40)))
    weights = next(pipeline.fit([create_dataset(sources, labels)])).model.list_shares()
    assert weights["table"] > 0.6 > 0.15 > weights["gmd"]


def test_reductions_sweep_search_report_and_export(work):
    affine = np.diag([9.0, 9, 9, 1])
    affine[:3, 3] = -90, -126, -72
    labels = 1 + np.indices((20, 24, 20))[0] // 5 + 4 * (np.indices((20, 24, 20))[1] // 6)
    nibabel.save(nibabel.Nifti1Image(labels.astype(np.int16), affine), "atlas.nii.gz")
    (work.directory / "names.csv").write_text("".join(f"{number},Block{number}\n" for number in range(1, 17)))
    atlas = ["reduction.atlas=atlas.nii.gz", "reduction.region_names=names.csv"]
    combined = ["model=linear", "features=gmd+table", "cv.repeats=1"]
    output = work.train("-m", *combined, "reduction=none,atlas,pca", *atlas, "fusion=late")
    assert "3 configurations" in output
    work.run("report", "compare=out/0,out/1,out/2")
    assert "Block7" in (work.directory / "report/index.html").read_text()
    for job in (1, 2):
        work.run("export", f"run=out/{job}", f"out=bundle{job}")
        work.run("predict", f"bundle=bundle{job}", work.data[0], "out=new.csv")
        assert np.mean([row["predicted"] == row["label"] for row in read_csv("new.csv")]) > 0.75
    search = ["search=random", "search.trials=2", "reduction=pca", "reduction.n_components=interval(2,9)"]
    work.train(*combined, *search, "model.penalty=1", "name=search", "hydra.run.dir=search")
    assert "reduction.n_components" in work.metrics("search")["winner"]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["model=cnn3d", "reduction=pca"], "removes the grid"),
        (["model=linear", "reduction=atlas"], "needs a label image"),
        (["model=linear", "reduction=atlas", "reduction.atlas=none.nii"], "there is no file"),
        (["model=linear", "reduction=atlas", "reduction.atlas=a.nii", "features=table"], "has none"),
        (["model=linear", "reduction=atlas", "reduction.atlas=a.nii", "pool=5"], "Use one of them"),
        (["model=linear", "reduction.n_components=3"], "reduction=pca"),
    ],
)
def test_combination_without_sense_is_refused(overrides, expected_message, cold):
    nibabel.save(nibabel.Nifti1Image(np.arange(8, dtype=np.int16).reshape(2, 2, 2), np.eye(4)), "a.nii")
    assert expected_message in cold.run_expecting_error("train", *cold.data, *overrides)
