"""The `data.*` keys."""

from dataclasses import field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from sweeps.core.settings import Many, settings

UserPath = Annotated[Path, AfterValidator(Path.expanduser)]

MAPS = ("t1", "gmd", "lvc")  # the MRI paper's, in its order
DEFAULT_MAP = "(default)"  # as a feature name, selects gmd, else a cohort's only map, else its table
ALL_MAPS = "(all)"  # as a feature name, selects all maps
MAX_CLASSES = 50
PATH_KEYS = ("table", "images", "mask")
PREPROCESSING_KEYS = ("mask", "voxel_mm", "smooth_mm", "normalize")
FILE_KEYS = (
    "sheet",
    "decimal",
    "id",
    "label",
    "positive",
    "negative",
    "classes",
    "task",
    "images",
    "patterns",
    "missing",
)


@settings
class DataSettings:
    table: Many[UserPath] = ()
    sheet: Many[str] = ()
    decimal: Literal["point", "comma"] | None = None
    id: str | None = None
    label: str | None = None
    positive: Many[str] = ()
    negative: Many[str] = ()
    classes: Many[str] = ()
    task: Literal["classification", "regression"] | None = None
    images: UserPath | None = None
    patterns: dict[str, str | None] = field(default_factory=dict)
    drop: Many[str] = ()
    where: Many[str] = ()
    columns: Many[str] = ()
    exclude: Many[str] = ()
    allow: Many[str] = ()
    missing: Many[str] = ()
    site: str | None = None
    age: str | None = None
    sex: str | None = None
    date: str | None = None
    class_names: Many[str] = ()
    mask: UserPath | None = None
    voxel_mm: Annotated[float, Field(ge=0.5, le=30)] | None = None
    smooth_mm: Annotated[float, Field(ge=0, le=50)] | None = None
    normalize: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "patterns", {name: pattern for name, pattern in self.patterns.items() if pattern})
        if self.classes and (self.positive or self.negative):
            raise ValueError("data.classes replaces data.positive and data.negative. Unset those: data.positive=null")
        if self.task == "regression" and (self.classes or self.positive or self.negative or self.class_names):
            raise ValueError("data.task=regression predicts a number, so it takes no keys that name classes.")
        if self.classes and not 2 <= len(self.classes) <= MAX_CLASSES:
            raise ValueError(f"data.classes takes 2 to {MAX_CLASSES} classes, the reference first.")
        if self.class_names and not len(set(self.class_names)) == len(self.class_names) == (len(self.classes) or 2):
            raise ValueError(
                "data.class_names takes a different name for each class: in the order of data.classes, or the "
                "positive class's and then the other's."
            )
        self._validate()

    @property
    def divisor_column(self) -> str | None:
        return None if self.normalize == "global" else self.normalize

    def _validate(self) -> None:
        if not self.table and (set_keys := [f"data.{key}" for key in FILE_KEYS if getattr(self, key)]):
            raise ValueError(
                f"{', '.join(set_keys)} would describe your own files, but data.table is not set, so the simulated "
                "cohort would be used. Add data.table=FILE."
            )


@settings
class NewData(DataSettings):
    """The `data.*` keys for prediction, where the table is optional. The bundle provides the `PREPROCESSING_KEYS`."""

    def _validate(self) -> None:
        if set_keys := [f"data.{key}" for key in PREPROCESSING_KEYS if getattr(self, key) is not None]:
            raise ValueError(
                f"{', '.join(set_keys)} cannot be set here: new images are treated as the training ones were."
            )


@settings
class MovedData(DataSettings):
    """The current locations of a stored run's input files. Only the `PATH_KEYS` are used."""

    def _validate(self) -> None:
        return

    def get_paths(self) -> dict[str, object]:
        """Return the `PATH_KEYS` that are set, with their paths as strings."""
        paths_by_key = {"table": [str(path) for path in self.table], "images": self.images, "mask": self.mask}
        return {key: value if key == "table" else str(value) for key, value in paths_by_key.items() if value}
