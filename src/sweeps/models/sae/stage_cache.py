"""Caches pretrained layers, so that stacks that begin alike, such as `500` and `500-50`, train them once."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from sweeps.core.files import open_atomically

_MAX_BYTES = 10**9


def load_or_compute(path: Path | None, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Return the tensors cached at `path`, on the CPU, or else compute and cache them."""
    if path is None:
        return compute()
    with suppress(OSError, SafetensorError):
        return load(path.read_bytes())
    tensors = compute()
    with open_atomically(path, durable=False) as file:
        file.write(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}))
    return tensors


def evict_oldest(directory: Path) -> None:
    """Remove the oldest files of `directory` that exceed `_MAX_BYTES`."""
    with suppress(OSError):  # another worker is evicting too
        total_bytes, entries = 0, [(path.stat(), path) for path in directory.glob("*.safetensors")]
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            if (total_bytes := total_bytes + status.st_size) > _MAX_BYTES:
                path.unlink()
