"""A simulated cohort: the MNI template's anatomy, smooth noise, and an effect planted in known regions."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from filelock import FileLock
from pydantic import Field

from sweeps.cohort.images.geometry import (
    SPM_GRID,
    coarsen_grid,
    downsample_volume,
    load_template,
    multiply_along_axes,
    smooth_volume,
)
from sweeps.cohort.images.volumes import Volume, write_volume
from sweeps.cohort.settings import MAPS, DataSettings
from sweeps.core.files import compute_digest, format_csv, write_text
from sweeps.core.settings import NonNegative, settings
from sweeps.core.threads import map_in_threads
from sweeps.sets import Floats, Grid

# Centres in MNI mm, and radii. The regions are asymmetric, so that a left-right flip is detectable.
REGIONS = {
    "left insula": ((-40, 8, 0), 14),
    "left superior temporal gyrus": ((-56, -22, 4), 13),
    "left hippocampus": ((-26, -20, -16), 10),
    "right anterior cingulate": ((8, 38, 16), 12),
}
REGIONS_FILE = "simulated_regions.nii.gz"
TABLE_FILE = "participants.csv"
SITES = ("A", "B", "C")
DATA_SETTINGS = {"label": "diagnosis", "positive": ("schizophrenia",), "negative": ("control",), "site": "site"}
_EFFECTS = {"t1": -0.045, "gmd": -0.11, "lvc": -0.055}  # relative change at a region's centre
_DIAGNOSES = ("control", "schizophrenia", "bipolar")
_LABEL_OVERRIDES = {
    "binary": "data.label=diagnosis data.positive=schizophrenia",
    "multiclass": f"data.label=diagnosis data.classes={','.join(_DIAGNOSES)}",
    "regression": "data.label=age data.where=diagnosis=control",
}
_YEARS_PER_SEVERITY = 6  # with task=regression, the regions shrink with age, and a patient's look older
_NOISE = 0.09  # relative, like the between-subject variation in smoothed grey-matter maps
_NOISE_MM = 7.0


@settings
class Simulation:
    subjects: Annotated[int, Field(ge=8, le=20_000)] = 104
    voxel_mm: Annotated[float, Field(ge=1.5, le=30)] = 1.5
    effect: Annotated[NonNegative, Field(le=8)] = 1.0
    site_effect: Annotated[NonNegative, Field(le=20)] = 1.0
    seed: Annotated[int, Field(ge=0)] = 0
    task: Literal["binary", "multiclass", "regression"] = "binary"

    @property
    def label_overrides(self) -> str:
        """The overrides that select the label of `task`."""
        return _LABEL_OVERRIDES[self.task]

    def list_files(self) -> list[str]:
        """Return the relative paths of the files that `write` creates."""
        return [
            TABLE_FILE,
            REGIONS_FILE,
            *(_format_map_path(index, name) for index in range(self.subjects) for name in MAPS),
        ]

    def write(self, directory: Path) -> Path:
        """Write the cohort to `directory` and return the path of its table, which is written last."""
        for name in MAPS:
            (directory / name).mkdir(parents=True, exist_ok=True)
        anatomy = _Anatomy.create(coarsen_grid(SPM_GRID, self.voxel_mm), self.seed)
        write_volume(directory / REGIONS_FILE, Volume(anatomy.effect_weights, anatomy.grid, simulated=True))
        rows = list(map_in_threads(lambda index: self._write_subject(index, anatomy, directory), range(self.subjects)))
        write_text(directory / TABLE_FILE, format_csv([rows[0], *(row.values() for row in rows)]))
        return directory / TABLE_FILE

    def _write_subject(self, index: int, anatomy: "_Anatomy", directory: Path) -> dict[str, object]:
        rng = np.random.default_rng([self.seed, 1, index])
        class_count = 3 if self.task == "multiclass" else 2
        subject, label, site = _format_subject_id(index), index % class_count, index // class_count % len(SITES)
        age, is_male = int(18 + 42 * rng.beta(2, 3)), rng.random() < 0.6
        severity = self.effect * (label > 0) * rng.gamma(4, 0.25)
        loss = severity + (self.effect * (age - 35) / _YEARS_PER_SEVERITY if self.task == "regression" else 0)
        effect_weights = anatomy.effect_weights[::-1] if label == 2 else anatomy.effect_weights  # the other hemisphere
        subject_gain = 1 - 0.002 * (age - 35) + 0.03 * (is_male - 0.6) + 0.025 * rng.normal()
        total_gain = subject_gain + 0.015 * self.site_effect * anatomy.sites[site]
        row: dict[str, object] = {
            "participant_id": subject,
            "diagnosis": _DIAGNOSES[label],
            "age": age,
            "sex": "M" if is_male else "F",
            "site": SITES[site],
            "education_years": int(np.clip(rng.normal(14 - 1.2 * severity, 2.5), 6, 22)),
            "memory_score": round(rng.normal(50 - 6 * severity, 10), 1) if rng.random() > 0.08 else "n/a",
            "smoker": "yes" if rng.random() < 0.25 + 0.2 * min(severity, 2) else "no",
            "family_history": rng.choice(
                ["None", "second degree", "first degree"], p=_compute_history_probabilities(severity)
            ),
        }
        for name in MAPS:
            change = _NOISE * _generate_noise(anatomy.grid, rng) + float(loss * _EFFECTS[name]) * effect_weights
            values = anatomy.means[name] * np.exp(change * anatomy.brain if name == "lvc" else change)
            values *= 1 if name == "lvc" else total_gain
            row[name] = _format_map_path(index, name)
            write_volume(directory / str(row[name]), Volume(values, anatomy.grid, simulated=True), "uint8")
        return row


def _format_subject_id(index: int) -> str:
    return f"sub-simulated{index + 1:03}"


def _format_map_path(index: int, map_name: str) -> str:
    return f"{map_name}/{_format_subject_id(index)}_{map_name}.nii.gz"


def get_default_cohort(data: DataSettings, cache: Path) -> DataSettings:
    """Return `data` with the simulated cohort in `cache` as its table. The cohort is written on first use."""
    directory = cache / f"simulated-{compute_digest(Path(__file__).read_text(encoding='utf-8'))[:8]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "simulated.lock"):
        if len(list(directory.glob("*/*.nii.gz"))) < len(MAPS) * Simulation().subjects:
            shutil.rmtree(directory, ignore_errors=True)
        if not (directory / TABLE_FILE).exists():
            Simulation().write(directory)
    overrides = {**DATA_SETTINGS, "site": data.site or DATA_SETTINGS["site"]}
    return replace(data, table=(directory / TABLE_FILE,), **overrides)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class _Anatomy:
    grid: Grid
    means: dict[str, Floats]
    brain: Floats
    effect_weights: Floats  # 1 at a region's centre, 0 outside all
    sites: list[Floats]

    @classmethod
    def create(cls, grid: Grid, seed: int) -> "_Anatomy":
        grey = downsample_volume(smooth_volume(load_template("gm_template", SPM_GRID), SPM_GRID, 8), SPM_GRID, grid)
        t1 = downsample_volume(load_template("template", SPM_GRID), SPM_GRID, grid)
        coordinates_mm = np.moveaxis(np.indices(grid.shape), 0, -1) @ grid.affine[:3, :3].T + grid.affine[:3, 3]
        region_weights = [
            1 - (np.linalg.norm(coordinates_mm - centre, axis=-1) / radius) ** 4 for centre, radius in REGIONS.values()
        ]
        rng = np.random.default_rng([seed, 0])
        return cls(
            grid,
            means={"t1": 100 * t1, "gmd": 0.8 * grey, "lvc": np.ones_like(grey)},
            brain=np.minimum(1, 10 * np.maximum(grey, t1)),
            effect_weights=np.max(region_weights, axis=0).clip(0).astype(np.float32),
            sites=[_generate_noise(grid, rng, 4 * _NOISE_MM) for _ in SITES],
        )


def _generate_noise(grid: Grid, rng: np.random.Generator, spacing_mm: float = _NOISE_MM) -> Floats:
    """Return a smooth field of unit variance: white noise on a coarse lattice, interpolated by Gaussian kernels."""
    kernels = []
    for length, voxel_mm in zip(grid.shape, grid.voxel_mm, strict=True):
        positions = np.arange(length) * voxel_mm / spacing_mm
        weights = np.exp(-((positions[:, None] - np.arange(-1, positions[-1] + 2)) ** 2))
        kernels.append((weights / np.linalg.norm(weights, axis=1, keepdims=True)).round(7))
    return multiply_along_axes(rng.standard_normal([len(kernel.T) for kernel in kernels], np.float32), kernels)


def _compute_history_probabilities(severity: float) -> list[float]:
    increase = 0.08 * min(severity, 2)
    return [0.82 - 2 * increase, 0.12 + increase, 0.06 + increase]
