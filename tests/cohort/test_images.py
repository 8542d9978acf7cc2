"""Tests for reading and validating user images."""

import gzip
import os
import shutil
import time

import nibabel as nib
import numpy as np
import pytest
from kit import write_csv
from nilearn.image import smooth_img

from sweeps.cohort.images.volumes import read_volume
from sweeps.cohort.load import audit_cohort
from sweeps.cohort.settings import DataSettings
from sweeps.core.errors import InputError

pytestmark = pytest.mark.usefixtures("untracked")

AFFINE = np.array([[-4.0, 0, 0, 40], [0, 4, 0, -50], [0, 0, 4, -30], [0, 0, 0, 1]])
SHAPE = (20, 22, 18)
BRAIN = np.linalg.norm(np.moveaxis(np.indices(SHAPE), 0, -1) - (9, 11, 8), axis=-1) < 8


def simulate_brain(seed):
    anatomy = np.random.default_rng(999).integers(40, 200, SHAPE)
    return (BRAIN * (anatomy + np.random.default_rng(seed).integers(0, 30, SHAPE))).astype(np.float32) / 4


class Scans:
    def __init__(self, directory):
        self.directory = directory
        self.rows = [{"participant_id": f"sub-{i}", "dx": "ab"[i % 2], "gmd": f"{i}.nii"} for i in range(1, 13)]
        for i in range(1, 13):
            nib.save(nib.Nifti1Image(simulate_brain(i), AFFINE), directory / f"{i}.nii")

    def replace_first_image(self, image, name="1.nii"):
        nib.save(image if hasattr(image, "affine") else nib.Nifti1Image(image, AFFINE), self.directory / name)
        self.rows[0]["gmd"] = name

    def copy_to_directory(self, format_path):
        """Copy image `i` to `maps/<format_path(i)>`, remove the table's path column and return `maps/`."""
        for i, row in enumerate(self.rows, 1):
            row.pop("gmd", None)
            (target := self.directory / "maps" / format_path(i)).parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.load(self.directory / f"{i}.nii"), target)
        return self.directory / "maps"

    def run_audit(self, **overrides):
        table = write_csv(self.directory / "t.csv", self.rows)
        return audit_cohort(
            DataSettings(table=table, label="dx", positive="a", **overrides), ["gmd"], self.directory / "cache"
        )

    def load_matrix(self, **overrides):
        audit = self.run_audit(**overrides)
        audit.diagnostics.raise_problems()
        return audit.cohort.create_dataset(["gmd"], 0).subjects.matrix()

    def format_problems(self, **overrides):
        return "\n".join(self.run_audit(**overrides).diagnostics.problems)

    def format_notices(self, **overrides):
        audit = self.run_audit(**overrides)
        assert audit.cohort, audit.diagnostics.problems
        return "\n".join(audit.diagnostics.notices)


@pytest.fixture
def scans(tmp_path):
    return Scans(tmp_path)


def create_scaled_image():
    image = nib.Nifti1Image((simulate_brain(1) * 4).astype(np.uint8), AFFINE)
    image.header.set_slope_inter(0.25, 0)
    return image


IMAGE_FACTORIES = {
    "a.nii.gz": lambda: nib.Nifti1Image(simulate_brain(1), AFFINE),
    "two.nii": lambda: nib.Nifti2Image(simulate_brain(1).astype(np.float64), AFFINE),
    "pair.img": lambda: nib.Nifti1Pair(simulate_brain(1), AFFINE),
    "pair.hdr": lambda: nib.Nifti1Pair(simulate_brain(1), AFFINE),
    "a.mgz": lambda: nib.MGHImage(simulate_brain(1), AFFINE),
    "big-endian.nii": lambda: nib.Nifti1Image(simulate_brain(1), AFFINE, nib.Nifti1Header(endianness=">")),
    "slope.nii": create_scaled_image,
    "one frame.nii": lambda: nib.Nifti1Image(simulate_brain(1)[..., None], AFFINE),
    "flipped (é) [1].nii": lambda: nib.Nifti1Image(simulate_brain(1), AFFINE).as_reoriented([[0, -1], [1, 1], [2, 1]]),
    "axes.nii": lambda: nib.Nifti1Image(simulate_brain(1), AFFINE).as_reoriented([[2, 1], [0, -1], [1, 1]]),
    "rounded.nii": lambda: nib.Nifti1Image(simulate_brain(1), AFFINE + np.r_[np.full((3, 4), 2e-5), np.zeros((1, 4))]),
    "nan outside.nii": lambda: nib.Nifti1Image(np.where(BRAIN, simulate_brain(1), np.nan), AFFINE),
}


@pytest.mark.parametrize("name", IMAGE_FACTORIES)
def test_all_image_formats_give_same_features(name, scans):
    expected = scans.load_matrix()
    np.testing.assert_array_equal(expected[0], simulate_brain(1)[::-1].ravel())
    scans.replace_first_image(IMAGE_FACTORIES[name](), name)
    np.testing.assert_array_equal(scans.load_matrix(), expected)


def create_volume_with_hole():
    values = simulate_brain(1)
    values[8:11, 10:13, 7:10] = np.inf
    return values


@pytest.mark.parametrize(
    ("create_image", "expected_message"),
    [
        (lambda: np.stack([simulate_brain(1)] * 2, -1), "4D series"),
        (lambda: simulate_brain(1)[1:], "19×22×18"),
        (lambda: nib.Nifti1Image(simulate_brain(1), AFFINE + np.eye(4, k=3) * 3), "3 mm off"),
        (create_volume_with_hole, "27 voxels"),
        (lambda: np.ones(SHAPE, np.float32), "constant"),
    ],
)
def test_invalid_image_error_names_file_and_drop_override(create_image, expected_message, scans):
    scans.replace_first_image(create_image())
    assert all(part in scans.format_problems() for part in ("1.nii", expected_message, "data.drop=sub-1"))
    assert len(scans.load_matrix(drop="sub-1")) == 11


def test_all_corrupt_files_are_reported_together(scans):
    scans.replace_first_image(IMAGE_FACTORIES["pair.hdr"](), "pair.hdr")
    (scans.directory / "pair.img").unlink()
    (scans.directory / "2.nii").unlink()
    (scans.directory / "3.nii").write_bytes(b"")
    os.truncate(scans.directory / "4.nii", 5000)
    shutil.copy(scans.directory / "5.nii", scans.directory / "6.nii")
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (scans.directory / "7.nii").write_bytes(header.binaryblock + bytes(100))
    problems = scans.format_problems()
    for expected_text in ["pair.img is missing", "2.nii: no such", "3.nii: the file is empty", "4.nii: truncated"]:
        assert expected_text in problems
    assert "sub-5 and sub-6 have the same image" in problems
    assert "past the limit" in problems


def test_nan_voxels_at_brain_edge_become_background_and_are_counted(scans):
    values = simulate_brain(1)
    values[2, 11, 7:10] = np.nan
    scans.replace_first_image(values)
    assert "3 voxels at the rim" in scans.format_notices()
    np.testing.assert_array_equal(scans.load_matrix()[0], np.nan_to_num(values)[::-1].ravel())


def test_outlier_map_is_reported(scans):
    scans.replace_first_image(np.roll(simulate_brain(1), 2, 0))
    assert "sub-1 (r = " in scans.format_notices()


@pytest.mark.parametrize(
    "format_path",
    [
        lambda i: f"mri/smwp1sub-{i}_T1w.nii",
        lambda i: f"smwc1{i:07}.img",
        lambda i: f"sub-{i:03}/ses-1/anat/sub-{i:03}_ses-1_space-MNI_label-GM_probseg.nii.gz",
        lambda i: f"sub-{i}/mri/smwp1T1.nii",
        lambda i: f"sub-{i}_gmd.nii.gz",
    ],
)
def test_image_directory_is_matched_to_table_by_id(format_path, scans):
    expected = scans.load_matrix()
    np.testing.assert_array_equal(scans.load_matrix(images=scans.copy_to_directory(format_path)), expected)


def test_smoothed_and_unsmoothed_maps_are_never_mixed(scans):
    directory = scans.copy_to_directory(lambda i: f"mwp1sub-{i}.nii")
    assert "match mwp1*" in scans.format_notices(images=directory)
    assert "unsmoothed" in scans.format_notices(images=directory)
    shutil.copy(directory / "mwp1sub-1.nii", directory / "smwp1sub-1.nii")
    assert "No gmd image for sub-10" in scans.format_problems(images=directory)
    assert len(scans.load_matrix(images=directory, patterns={"gmd": "mwp1*"})) == 12


def test_unmatched_ids_and_ambiguous_matches_are_reported(scans):
    directory = scans.copy_to_directory(lambda i: f"smwp1sub-{i}.nii")
    nib.save(nib.Nifti1Image(simulate_brain(77), AFFINE), directory / "smwp1sub-77.nii")
    assert "smwp1sub-77.nii" in scans.format_notices(images=directory)
    (directory / "smwp1sub-2.nii").rename(directory / "smwp1sub-3_run-2.nii")
    problems = scans.format_problems(images=directory)
    assert all(text in problems for text in ("No gmd image for sub-2", "sub-77", "Several gmd images"))


def test_path_column_accepts_windows_separators(scans):
    (scans.directory / "a b").mkdir()
    scans.replace_first_image(simulate_brain(1), "a b/1.nii")
    scans.rows[0]["gmd"] = "a b\\1.nii"
    assert len(scans.load_matrix()) == 12


def test_cache_detects_modified_source_and_rebuilds_truncated_entry(scans):
    original, before = scans.load_matrix(), (scans.directory / "1.nii").stat()
    time.sleep(0.02)
    scans.replace_first_image(simulate_brain(50))
    os.utime(scans.directory / "1.nii", ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = scans.load_matrix()
    assert (changed != original).any(axis=1).tolist() == [True] + [False] * 11
    for file in (scans.directory / "cache").rglob("*.f32"):
        os.truncate(file, 100)
    np.testing.assert_array_equal(scans.load_matrix(), changed)


def test_smoothing_matches_nilearn_and_downsampling_averages_blocks(scans):
    expected = smooth_img(scans.directory / "1.nii", 8).get_fdata()[::-1]
    np.testing.assert_allclose(scans.load_matrix(smooth_mm=8)[0], expected.ravel(), atol=1e-3)
    blocks = simulate_brain(1)[::-1].reshape(10, 2, 11, 2, 9, 2).mean(axis=(1, 3, 5))
    np.testing.assert_allclose(scans.load_matrix(voxel_mm=8)[0], blocks.ravel(), atol=1e-4)


def test_mask_selects_only_its_voxels(scans):
    nib.save(nib.Nifti1Image(BRAIN.astype(np.uint8), AFFINE), scans.directory / "mask.nii")
    np.testing.assert_array_equal(
        scans.load_matrix(mask=scans.directory / "mask.nii")[0], simulate_brain(1)[::-1][BRAIN[::-1]]
    )


def remove_orientation(values):
    image = nib.Nifti1Image(values, None)
    image.header.set_zooms((4, 4, 4))
    return image


def test_map_with_different_intensity_scale_is_rejected_by_name(scans):
    scans.replace_first_image(simulate_brain(1) * 255)
    assert all(text in scans.format_problems() for text in ("1.nii is on another scale", "data.drop=sub-1"))


@pytest.mark.parametrize("name", ["a.nii", "a.img"])
def test_missing_orientation_is_error_in_mixed_cohort_and_notice_otherwise(name, scans, work):
    scans.replace_first_image(
        remove_orientation(simulate_brain(1)) if name == "a.nii" else nib.AnalyzeImage(simulate_brain(1), AFFINE), name
    )
    assert "has no orientation" in scans.format_problems()
    for i in range(2, 13):
        nib.save(remove_orientation(simulate_brain(i)), scans.directory / f"{i}.nii")
    assert "left and right are unknown" in scans.format_notices()
    work.train("model=linear", "data.table=t.csv", "data.label=dx", "data.positive=a")
    work.run("report")
    assert "left and right are unknown" in (work.directory / "report/index.html").read_text()
    header = nib.load(next((work.directory / "report").rglob("*relevance*.nii.gz"))).header
    assert header["sform_code"] == header["qform_code"] == 0


@pytest.mark.parametrize(("unit", "factor"), [("meter", 1e-3), ("micron", 1e3), ("meter", 1)])
def test_voxel_sizes_in_other_units_are_converted(unit, factor, scans):
    expected, image = scans.load_matrix(), nib.Nifti1Image(simulate_brain(1), np.diag([factor] * 3 + [1]) @ AFFINE)
    image.header.set_xyzt_units(unit)
    scans.replace_first_image(image)
    np.testing.assert_array_equal(scans.load_matrix(), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
@pytest.mark.parametrize("level", [1, 255])
def test_binary_mask_accepts_any_foreground_value(level, dtype, scans):
    nib.save(nib.Nifti1Image(BRAIN * float(level), AFFINE, dtype=dtype), scans.directory / "mask.nii")
    assert scans.load_matrix(mask=scans.directory / "mask.nii").shape[1] == BRAIN.sum()


def test_fsl_vbm_file_names_are_matched(scans):
    expected = scans.load_matrix()
    directory = scans.copy_to_directory(lambda i: f"sub-{i}_struc_GM_to_template_GM_mod.nii.gz")
    np.testing.assert_array_equal(scans.load_matrix(images=directory), expected)


def test_unfetched_annex_files_and_paths_from_other_machines_report_cause(scans):
    (scans.directory / "link.nii").symlink_to("../.git/annex/objects/absent")
    (scans.directory / "pointer.nii").write_text("/annex/objects/MD5E-s1--0.nii")
    for path, cause in [
        ("link.nii", "never fetched"),
        ("pointer.nii", "never fetched"),
        ("C:\\study\\1.nii", "another machine"),
        ("/absent/study/maps/1.nii", "another machine"),
    ]:
        scans.rows[0]["gmd"] = path
        assert cause in scans.format_problems()


@pytest.mark.parametrize("dtype", ["u1", "i2", ">i2", "i4", "f4", "f8"])
@pytest.mark.parametrize("layout", ["one member", "two members", "trailing bytes"])
def test_compressed_values_equal_nibabels_bit_for_bit(dtype, layout, tmp_path):
    header = nib.Nifti1Header(endianness=">" if dtype[0] == ">" else "<")
    image = nib.Nifti1Image(np.random.default_rng(0).normal(3, 1, (30, 7, 5)), AFFINE, header, dtype=dtype)
    content = image.to_bytes()
    parts = {"one member": [content], "two members": [content[:900], content[900:]]}.get(layout, [content + bytes(9)])
    (path := tmp_path / "a.nii.gz").write_bytes(b"".join(map(gzip.compress, parts)))
    np.testing.assert_array_equal(read_volume(path).values, nib.load(path).get_fdata(dtype=np.float32)[::-1])


@pytest.mark.parametrize("name", ["a.nii.gz", "a.mgz", "a.img.gz"])
def test_corrupt_compressed_voxels_are_an_error(name, tmp_path):
    values = np.random.default_rng(0).random((40, 40, 40), np.float32)
    nib.save(nib.Nifti1Image(values, AFFINE), path := tmp_path / name)
    np.testing.assert_array_equal(read_volume(path).values, values[::-1])
    content = bytearray(gzip.compress(gzip.decompress(path.read_bytes()), 0))  # stored blocks decode after any change
    content[150_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="CRC check failed"):
        read_volume(path)
