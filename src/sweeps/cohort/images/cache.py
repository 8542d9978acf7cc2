"""Cache each image as a raw float32 file, so that it is read and decompressed only once."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from sweeps.cohort.images.geometry import preprocess_volume
from sweeps.cohort.images.volumes import compute_content_digest, list_image_parts, read_finite_volume
from sweeps.core.files import cache_array, compute_digest, open_atomically, read_cached, warn_damaged_cache, write_text
from sweeps.sets import Flags, Floats, Grid

_VERSION = 2  # of the cached file format. It is part of the keys of stored folds
_ENTRY_VERSION = 2  # of the JSON metadata format
_COARSE_MM = 8


@dataclass(frozen=True)
class CachedImage:
    """A cached image's metadata. `content` is a digest of the original values, with non-finite ones set to 0."""

    content: str
    shape: list[int]
    affine: list[list[float]]
    stored: str
    oriented: bool
    size: int
    non_finite_bytes: int
    simulated: bool

    @property
    def grid(self) -> Grid:
        return Grid.from_record(vars(self))


@dataclass(frozen=True)
class ImageCache:
    """Each cache file contains the smoothed and coarsened values, then a compressed mask of non-finite voxels."""

    directory: Path
    smooth_mm: float | None = None
    voxel_mm: float | None = None

    @property
    def preprocessing_key(self) -> tuple[int, float | None, float | None]:
        return _VERSION, self.smooth_mm or None, self.voxel_mm

    def get_path(self, image: CachedImage) -> Path:
        """Return the path of the cache file of `image`."""
        key = compute_digest(
            image.content, self.preprocessing_key, image.grid.voxel_mm.round(3), image.non_finite_bytes
        )
        return self.directory / f"{key}.f32"

    def read_non_finite_mask(self, image: CachedImage) -> Flags:
        """Return the mask of non-finite voxels, on the original grid of `image`."""
        packed = np.fromfile(self.get_path(image), np.uint8, offset=4 * image.size)
        bits = np.unpackbits(np.frombuffer(zlib.decompress(packed.data), np.uint8), count=image.grid.size)
        return bits.view(bool).reshape(image.shape)

    def read_coarse(self, path: Path) -> Floats:
        """Return the image averaged onto 8 mm voxels, regardless of `smooth_mm` and `voxel_mm`."""
        if (cached := read_cached(self._get_coarse_path(self.add_image(path).content))) is not None:
            return cached
        return np.load(self._get_coarse_path(self._read_and_store(path).content))

    def _get_coarse_path(self, content: str) -> Path:
        return self.directory / f"{content}.coarse.npy"

    def add_image(self, path: Path) -> CachedImage:
        """Return the metadata of `path`. Cache the image unless an entry has the same size, inode and timestamps."""
        stats = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in map(Path.stat, list_image_parts(path))]
        entry_path = (
            self.directory
            / f"{compute_digest(str(path.resolve()), stats, self.preprocessing_key, _ENTRY_VERSION)}.json"
        )
        if cached := read_cached(entry_path):
            image = CachedImage(**cached)
            file = self.get_path(image)
            if file.exists() and file.stat().st_size == 4 * image.size + image.non_finite_bytes:
                return image
            if file.exists():
                warn_damaged_cache(self.directory)
        image = self._read_and_store(path)
        write_text(entry_path, json.dumps(asdict(image)), durable=False)
        return image

    def _read_and_store(self, path: Path) -> CachedImage:
        volume, non_finite = read_finite_volume(path)
        grid, content = volume.grid, compute_content_digest(volume.values)
        packed = b"" if non_finite is None else zlib.compress(np.packbits(non_finite).data, 1)
        cache_array(self._get_coarse_path(content), preprocess_volume(volume.values, grid, None, _COARSE_MM))
        values = preprocess_volume(volume.values, grid, self.smooth_mm, self.voxel_mm)
        image = CachedImage(
            content, **grid.to_record(), size=values.size, non_finite_bytes=len(packed), simulated=volume.simulated
        )
        with open_atomically(self.get_path(image), durable=False) as file:
            file.write(values.data)
            file.write(packed)
        return image
