"""Reads maps as volumes on their full grid, for convolutional networks."""

import numpy as np

from sweeps.sets import Floats, ImageSource, Ints, Source, TrainingSet, get_root_source

MAX_CACHED_BYTES = 1_500_000_000  # of one map's prepared inputs; further subjects are read again each epoch
_ATTRIBUTION_SUBJECT_COUNT = 12


def get_image(source: Source) -> ImageSource:
    image = get_root_source(source)
    assert isinstance(image, ImageSource)
    return image


def read_volume(source: Source, row: int) -> Floats:
    """Return the map in `row` of `source` on the full grid, with 0 outside the mask."""
    image, values = get_image(source), source.read(np.array([row]))[0]
    if image.mask is not None:
        values, masked_values = np.zeros(image.grid.size, np.float32), values
        values[image.mask] = masked_values
    return values.reshape(image.grid.shape)


def compute_mean_and_std(source: Source, rows: Ints) -> tuple[Floats, Floats]:
    """Return the mean and standard deviation of each voxel over `rows`."""
    first = read_volume(source, rows[0])
    total, squares = np.zeros_like(first), np.zeros_like(first)
    for row in rows[1:]:
        values = read_volume(source, row)
        values -= first
        total += values
        squares += np.square(values, out=values)
    return first + total / len(rows), np.sqrt((squares / len(rows) - (total / len(rows)) ** 2).clip(0))


def sample_attribution_rows(training: TrainingSet, count: int = _ATTRIBUTION_SUBJECT_COUNT) -> Ints:
    """Return the indices of about `count` subjects, equally many of each class, whose gradients give the relevance."""
    order, class_count = training.random(0, 3).permutation(len(training)), training.target.output_count
    size = max(1, count // class_count)
    return np.concatenate([order[training.class_indices[order] == label][:size] for label in range(class_count)])
