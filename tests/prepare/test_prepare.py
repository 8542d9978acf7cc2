"""Tests for `sweeps prepare` on a coarse grid, with the template as the subject."""

import os
import shutil
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from kit import read_csv
from scipy.ndimage import map_coordinates

from sweeps.cohort.images.geometry import SPM_GRID, coarsen_grid, load_template, resample_volume, smooth_volume
from sweeps.cohort.images.volumes import Volume, read_volume
from sweeps.core.errors import InputError
from sweeps.prepare import anatomy, ants_client, ants_environment, find_scans
from sweeps.prepare.ants_environment import resolve_ants_python
from sweeps.sets import Grid

pytestmark = pytest.mark.usefixtures("untracked")

GRID = coarsen_grid(SPM_GRID, 4)
EXPANSION_CENTRE, RADIUS, STRAIN = np.array([-30.0, -15, 15]), 22.0, 0.22


@pytest.fixture(scope="module")
def ants_python():
    """Return the interpreter that SWEEPS_ANTS_PYTHON names. `.ci/run` creates it as `sweeps prepare` does."""
    if not os.environ.get("SWEEPS_ANTS_PYTHON"):
        pytest.skip("SWEEPS_ANTS_PYTHON does not name a Python that has antspyx")
    return resolve_ants_python(Path(os.environ["SWEEPS_ANTS_PYTHON"]))


def compute_world_coordinates(grid):
    return np.moveaxis(np.indices(grid.shape), 0, -1) @ grid.affine[:3, :3].T + grid.affine[:3, 3]


def map_to_template(points):
    """Map subject `points` to template space. The subject is expanded around EXPANSION_CENTRE (left hemisphere)."""
    offsets = points - EXPANSION_CENTRE
    return points - STRAIN * offsets * np.exp(-(offsets**2).sum(-1, keepdims=True) / (2 * RADIUS**2))


@pytest.fixture(scope="module")
def deformed(ants_python, tmp_path_factory):
    fine = coarsen_grid(SPM_GRID, 3)
    indices = np.moveaxis((map_to_template(compute_world_coordinates(fine)) - fine.affine[:3, 3]) / 3, -1, 0)
    values, mask = (
        map_coordinates(anatomy._load_coarse_template(part, 3).values, indices, order=1)
        for part in ("template", "brain_mask")
    )
    # ANTs parses commas and brackets in its arguments.
    with ants_client.open_session(ants_python, tmp_path_factory.mktemp("ants") / "scans [1], é") as session:
        return anatomy.normalise_scan(Volume(values, fine), (mask > 0.5).astype(np.float32), GRID, 0, session)


def test_known_deformation_is_recovered_in_correct_hemisphere(deformed):
    subject = compute_world_coordinates(GRID)
    for _ in range(20):  # invert the field
        subject += compute_world_coordinates(GRID) - map_to_template(subject)
    expected = np.linalg.det(np.stack(np.gradient(subject, 4, axis=(0, 1, 2)), -1))
    lvc, inside = deformed.maps["lvc"].values, load_template("brain_mask", GRID) > 0
    left, right = (
        np.linalg.norm(compute_world_coordinates(GRID) - EXPANSION_CENTRE * [side, 1, 1], axis=-1) < 12
        for side in (1, -1)
    )
    assert lvc.min() > 0
    near = inside & (np.linalg.norm(compute_world_coordinates(GRID) - EXPANSION_CENTRE, axis=-1) < 35)
    assert np.corrcoef(lvc[near], expected[near])[0, 1] > 0.45
    # Registration is regularised, and recovers about half of so sharp a change.
    assert 1 + (expected[left].mean() - 1) / 3 < lvc[left].mean() < expected[left].mean() * 1.1
    assert lvc[right].mean() == pytest.approx(1, abs=0.1)


def test_modulation_preserves_grey_matter_volume(deformed):
    """The subject has the template's size, so no affine scaling is left out."""
    assert deformed.maps["gmd"].values.sum() * 64 / 1000 == pytest.approx(deformed.measures["gm_ml"], rel=0.06)


def test_oblique_anisotropic_volume_is_resampled_upright():
    rotation = np.array([[0.96, -0.28, 0], [0.28, 0.96, 0], [0, 0, 1]]) * [2, 2.5, 3]
    tilted = Grid((110, 100, 65), np.block([[rotation, np.array([[-70], [-165], [-85]])], [np.eye(1, 4, 3)]]))
    head = anatomy.resample_upright(Volume(load_template("template", tilted), tilted), 2)
    np.testing.assert_allclose(head.grid.affine[:3, :3], 2 * np.eye(3))
    assert np.corrcoef(head.values.ravel(), load_template("template", head.grid).ravel())[0, 1] > 0.98


def test_find_scans_handles_bids_and_non_bids_directories(tmp_path):
    def create_and_find_scans(directory, *names):
        for name in names:
            (tmp_path / directory / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / directory / name).touch()
        return list(find_scans(tmp_path / directory, tmp_path / directory / "out"))

    sessions = [f"sub-02/ses-{n}/anat/sub-02_ses-{n}_T1w.nii.gz" for n in (1, 2)]
    others = ["sub-01/anat/sub-01_T2w.nii", "derivatives/x/sub-01_T1w.nii"]
    assert create_and_find_scans("bids", "sub-01/anat/sub-01_T1w.nii", *sessions, *others) == [
        "sub-01",
        "sub-02_ses-1",
        "sub-02_ses-2",
    ]
    assert create_and_find_scans("plain", "Müller 1.nii", "a/t1.mgz", "b/t1.mgz", "out/x_gmd.nii.gz") == [
        "Müller 1",
        "a_t1",
        "b_t1",
    ]
    with pytest.raises(InputError, match="dcm2niix"):
        create_and_find_scans("dicom", "1.dcm")


def test_missing_prepare_extra_error_shows_install_command(cold, monkeypatch):
    monkeypatch.setattr("sweeps.prepare.find_spec", lambda name: None)
    assert "pip install '.[prepare]'" in cold.run_expecting_error("prepare", f"scans={cold.table.parent / 'gmd'}")


def test_ants_python_without_antspyx_is_rejected(cold):
    pytest.importorskip("deepbet")
    for python in (sys.executable, "absent", cold.table):
        message = cold.run_expecting_error("prepare", f"scans={cold.table.parent / 'gmd'}", f"ants_python={python}")
        assert "is not a Python interpreter that has antspyx>=0.6.3" in message


def test_a_failed_installation_names_ants_python_and_is_retried(tmp_path, monkeypatch):
    pytest.importorskip("uv")
    monkeypatch.setattr(ants_environment, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    for _ in range(2):
        with pytest.raises(InputError, match="ants_python=PATH"):
            resolve_ants_python(None)


def test_the_ants_process_survives_errors_and_is_replaced_after_exit(ants_python, tmp_path):
    grid = Grid((12, 12, 12), np.eye(4))
    images = {
        "image": Volume(np.random.default_rng(0).random(grid.shape), grid),
        "mask": Volume(np.ones(grid.shape), grid),
    }
    with ants_client.open_session(ants_python, tmp_path / "scratch") as session:
        process = ants_client._get_process(ants_python)
        with pytest.raises(InputError, match="ANTs failed in warp_image"):
            session.run_operation("warp_image", images)
        expected = session.run_operation("segment_tissues", images)
        assert ants_client._get_process(ants_python) is process
        process.kill()
        process.wait()
        np.testing.assert_allclose(session.run_operation("segment_tissues", images), expected, atol=1e-4)
    assert not (tmp_path / "scratch").exists()


def test_real_scan_is_prepared_once_despite_other_failed_scans(cold, ants_python, real_data, monkeypatch):
    (temporary_directory := cold.directory / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    monkeypatch.setattr(ants_client, "_processes", {})
    (raw := cold.directory / "raw").mkdir()
    shutil.copy(real_data / "aomic/sub-0001_T1w.mgz", raw)
    (raw / "sub-0002_T1w.nii").write_text("not an image")
    nib.save(nib.Nifti1Image(np.ones((9, 9, 9), np.float32), np.eye(4)), raw / "sub-0003_T1w.nii")
    overrides = ["prepare", "scans=raw", "voxel_mm=4", "executor.workers=1", f"ants_python={ants_python}"]
    assert "2 of 3 scans failed" in cold.run_expecting_error(*overrides)
    mask = read_volume(cold.directory / "maps/subjects/sub-0001_mask.nii.gz").values > 0
    reference_mask = read_volume(real_data / "aomic/sub-0001_freesurfer-brain.mgz").values > 0
    assert 2 * (mask & reference_mask).sum() / (mask.sum() + reference_mask.sum()) > 0.95
    gmd = read_volume(path := cold.directory / "maps/sub-0001_gmd.nii.gz")
    fsl = read_volume(real_data / "aomic/sub-0001_space-GM226_label-GM_mod.nii.gz")
    expected = resample_volume(smooth_volume(fsl.values, fsl.grid, 8), fsl.grid, gmd.grid, 1)
    assert np.corrcoef(gmd.values.ravel(), expected.ravel())[0, 1] > 0.8
    assert [row["participant_id"] for row in read_csv("maps/volumes.csv")] == ["sub-0001"]
    assert "sub-0002: failed" in (cold.directory / "maps/quality.html").read_text()
    assert not [*temporary_directory.iterdir(), *cold.directory.glob("maps/subjects/.*")]
    mtime = path.stat().st_mtime_ns
    cold.run_expecting_error(*overrides)
    assert path.stat().st_mtime_ns == mtime
    assert "must not be mixed" in cold.run_expecting_error(*overrides, "smooth_mm=4")
