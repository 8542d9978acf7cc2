"""Read one image file as float32, with its axes in the standard order."""

__lazy_modules__ = [
    "nibabel",
    "nibabel.arrayproxy",
    "nibabel.filebasedimages",
    "nibabel.spatialimages",
    "nibabel.volumeutils",
]

import gzip
import math
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from deflate import DeflateError, gzip_decompress
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import apply_read_scaling

from sweeps.core.errors import InputError
from sweeps.core.files import compute_digest, open_atomically
from sweeps.core.process import silence_loggers
from sweeps.sets import Flags, Floats, Grid

MAX_VOXELS = 400**3
_SCALED_PLANES = 24  # at a time, so that their float64 products stay in the CPU cache
_MAX_TRAILING_BYTES = 2**20  # after the voxels, such as FreeSurfer's tags
SIMULATED = "simulated by sweeps"  # in the header's description
_MILLIMETRES_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}  # NIfTI's metre and micron
_FETCH_ADVICE = "Its content was never fetched: run `datalad get`, `git annex get` or `git lfs pull`."


@dataclass(frozen=True, eq=False)
class Volume:
    values: Floats
    grid: Grid
    simulated: bool = False


def list_image_parts(path: Path) -> list[Path]:
    """Return the files of an image: `path`, or an .hdr/.img pair and any `.mat` file with SPM's orientation."""
    if not path.is_file():
        raise InputError(f"{path}: {_explain_absence(path)}")
    pair = re.fullmatch(r"(.*)\.(hdr|img)(\.gz)?", path.name, re.IGNORECASE)
    if not pair:
        return [path]
    convert_case = str.upper if pair[2].isupper() else str.lower
    header, data, matrix = (
        path.with_name(f"{pair[1]}.{convert_case(extension)}{pair[3] or ''}") for extension in ("hdr", "img", "mat")
    )
    for part in (header, data):
        if not part.is_file():
            raise InputError(f"{path}: the paired file {part.name} is missing.")
    return [header, data, *([matrix] if matrix.is_file() else [])]


def _explain_absence(path: Path) -> str:
    if path.is_symlink():
        return f"it is a link to {path.readlink()}, which does not exist. {_FETCH_ADVICE}"
    has_drive = (
        any(re.fullmatch(r"[A-Za-z]:", part) for part in path.parts[1:] or path.parts) or path.parts[0][1:] == ":"
    )
    if has_drive or (path.is_absolute() and not path.parent.parent.exists()):
        return (
            "no such file or directory. If the path is from another machine, write it relative to the table, or name "
            "the images' directory with data.images."
        )
    return "no such file."


def _check_content(path: Path) -> None:
    for part in list_image_parts(path):
        if not (size := part.stat().st_size):
            raise InputError(f"{path}: the file is empty.")
        if size < 1000 and re.match(rb"/annex/objects/|version https://git-lfs|[./]*git/annex/", part.read_bytes()):
            raise InputError(f"{path}: it is a pointer file. {_FETCH_ADVICE}")


def _has_orientation(path: Path, image: Any) -> bool:
    """Return whether the file defines an orientation. If it does not, nibabel substitutes a default affine."""
    if isinstance(image.header, nibabel.Nifti1Header):
        return bool(image.header["sform_code"] or image.header["qform_code"])
    return not isinstance(image, nibabel.AnalyzeImage) or len(list_image_parts(path)) == 3


def _read_affine_mm(image: Any) -> Floats:
    """Return the affine in millimetres. A header unit that gives an implausible voxel size is ignored as an error."""
    unit_code = int(image.header["xyzt_units"]) % 8 if isinstance(image.header, nibabel.Nifti1Header) else 0
    converted = np.diag([*[_MILLIMETRES_BY_UNIT_CODE.get(unit_code, 1.0)] * 3, 1.0]) @ image.affine
    return converted if 0.02 < np.linalg.norm(converted[:3, :3], axis=0).max() < 100 else image.affine


@silence_loggers("nibabel.global")  # it prints the header faults that are then raised
def read_volume(path: Path) -> Volume:
    _check_content(path)
    try:
        image = nibabel.load(path, mmap=False)
        shape = _validate_shape(path, image)
        stored, scaling = _read_stored_values(image.dataobj)
    except InputError:
        raise
    except (OSError, EOFError, zlib.error, ImageFileError, HeaderDataError, ValueError, KeyError, TypeError) as error:
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise InputError(f"{path}: truncated, damaged or not an image ({cause}).") from error
    orientation = nibabel.io_orientation(image.affine)
    affine = _read_affine_mm(image) @ nibabel.orientations.inv_ornt_aff(orientation, shape)
    stored = _copy_in_c_order(nibabel.apply_orientation(stored.reshape(shape, order="F"), orientation))
    values = np.empty(stored.shape, np.float32)
    for start in range(0, len(values), _SCALED_PLANES):
        planes = slice(start, start + _SCALED_PLANES)
        values[planes] = apply_read_scaling(stored[planes], *scaling)
    description = image.header["descrip"].tobytes() if isinstance(image, nibabel.AnalyzeImage) else b""
    return Volume(
        values,
        Grid(
            values.shape, affine, "".join(nibabel.orientations.ornt2axcodes(orientation)), _has_orientation(path, image)
        ),
        SIMULATED.encode() in description,
    )


def read_finite_volume(path: Path) -> tuple[Volume, Flags | None]:
    """Return the image with its non-finite voxels set to 0, and their mask if there are any. Refuse a constant one."""
    values, non_finite = (volume := read_volume(path)).values, None
    if not np.isfinite(limits := (values.min(), values.max())).all():
        values[non_finite := ~np.isfinite(values)] = 0
        limits = values.min(), values.max()
    if limits[0] == limits[1]:
        raise InputError(
            f"{path}: the image is constant (every voxel is {limits[0] if non_finite is None else 'NaN'})."
        )
    return volume, non_finite


def compute_content_digest(values: Floats) -> str:
    return compute_digest(values + 0)  # the sum turns -0.0 into 0.0


def _read_stored_values(proxy: Any) -> tuple[Floats, tuple[float, ...]]:
    """Return the voxels in the file's type, which is the cheapest to transpose, and their slope and intercept."""
    if type(proxy) is not ArrayProxy:
        return np.asarray(proxy, np.float32), ()
    if not (path := Path(str(proxy.file_like))).suffix.lower().endswith("gz"):
        return proxy.get_unscaled(), (proxy.slope, proxy.inter)
    content = _decompress_file(path, proxy.offset + math.prod(map(int, proxy.shape)) * proxy.dtype.itemsize)
    return np.ndarray(proxy.shape, proxy.dtype, content, proxy.offset, order="F"), (proxy.slope, proxy.inter)


def _decompress_file(path: Path, min_size: int) -> bytes | bytearray:
    """Decompress to the end of the stream, whose checksum nibabel does not reach, so that corruption is an error."""
    content: bytes | bytearray
    with suppress(DeflateError):  # libdeflate is three times as fast as zlib, but reads only the first gzip member
        if len(content := gzip_decompress(path.read_bytes(), min_size + _MAX_TRAILING_BYTES)) >= min_size:
            return content
    with gzip.open(path) as file:
        if len(content := file.read(min_size + _MAX_TRAILING_BYTES)) < min_size:
            raise EOFError(f"expected {min_size:,} bytes, got {len(content):,}")
    return content


def _copy_in_c_order(values: Floats) -> Floats:
    """Copy plane by plane, as each then stays in the CPU cache while it is transposed."""
    copy = np.empty(values.shape, values.dtype)
    for y in range(values.shape[1]):
        copy[:, y] = values[:, y]
    return copy


def _validate_shape(path: Path, image: Any) -> tuple[int, ...]:
    shape = tuple(int(length) for length in getattr(image, "shape", ()))
    shape_text = "×".join(map(str, shape))
    if len(shape) < 3 or min(shape) < 1 or not hasattr(image, "affine"):
        raise InputError(f"{path}: this is not a 3D image ({shape_text or 'no voxels'}).")
    if max(shape[3:], default=1) > 1:
        raise InputError(f"{path}: this is a 4D series ({shape_text}). Give one 3D map per subject.")
    if shape[0] * shape[1] * shape[2] > MAX_VOXELS:
        raise InputError(f"{path}: its header claims {shape_text} voxels, past the limit of {MAX_VOXELS:,}.")
    if image.get_data_dtype().kind not in "iuf":
        raise InputError(f"{path}: its voxels are not real numbers ({image.get_data_dtype()}).")
    if not np.isfinite(image.affine).all() or abs(np.linalg.det(_read_affine_mm(image))) < 1e-12:
        raise InputError(f"{path}: its header does not define the voxel coordinates (the affine is singular).")
    return shape[:3]


def encode_nifti(volume: Volume, dtype: str = "float32", space: str = "mni") -> bytes:
    """Return `volume` as `.nii.gz` bytes, in the orientation in which its grid was stored."""

    image = nibabel.Nifti1Image(volume.values, volume.grid.affine)
    axes = nibabel.orientations.axcodes2ornt
    image = image.as_reoriented(nibabel.orientations.ornt_transform(axes("RAS"), axes(volume.grid.stored)))
    image.set_data_dtype(dtype)
    image.set_sform(image.affine, space if volume.grid.oriented else "unknown")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = SIMULATED if volume.simulated else ""
    return gzip.compress(image.to_bytes(), 1, mtime=0)


def write_volume(path: Path, volume: Volume, dtype: str = "float32", space: str = "mni") -> None:
    with open_atomically(path, durable=False) as file:
        file.write(encode_nifti(volume, dtype, space))
