"""A fitted pipeline on disk, with everything needed to score new subjects. Loading one runs no embedded code."""

__lazy_modules__ = [
    "pandas",
    "sweeps.bundle.prediction",
    "sweeps.bundle.validation",
    "sweeps.cohort.settings",
    "sweeps.cohort.tables.frames",
]

import hashlib
import json
import tempfile
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import pandas as pd
from safetensors import SafetensorError
from safetensors.numpy import load, save

from sweeps import __version__
from sweeps.bundle.contents import BundleContents
from sweeps.bundle.prediction import predict_subjects
from sweeps.bundle.validation import record_validation, validate_subjects
from sweeps.cohort.settings import NewData
from sweeps.cohort.tables.frames import save_frame
from sweeps.core.errors import InputError
from sweeps.core.files import open_atomically, write_text
from sweeps.core.settings import build_settings
from sweeps.core.stable_names import build_from_record, convert_to_record
from sweeps.store import Store, serialization
from sweeps.store.version import check_format

FORMAT = 2
MANIFEST, WEIGHTS = "bundle.json", "weights.safetensors"


class Bundle(BundleContents):
    """A bundle's contents, with methods to save, load and apply them."""

    def save(self, directory: Path, trust: Collection[str] = ()) -> None:
        """Write the manifest and weights to `directory`. `trust` names additional classes that they may contain."""
        arrays: dict[str, Any] = {}
        parts = {
            name: serialization.encode_tree(value, arrays)
            for name, value in convert_to_record(self).items()
            if name != "about"
        }
        serialization.check_trust(list(parts.values()), arrays, trust)
        with open_atomically(directory / WEIGHTS) as file:
            file.write(weights := save(arrays))
        header = {"format": FORMAT, "sweeps": __version__, "sha256": hashlib.sha256(weights).hexdigest()}
        write_text(directory / MANIFEST, json.dumps({**header, "about": self.about, "parts": parts}, indent=1))

    @classmethod
    def load(cls, directory: str | Path, trust: Collection[str] = ()) -> Self:
        """Load the bundle in `directory`. `trust` names additional classes that it may instantiate."""
        directory = Path(directory)
        if not (directory / MANIFEST).is_file():
            raise InputError(
                f"There is no {directory / MANIFEST}. bundle= names a directory that `sweeps export` wrote."
            )
        try:
            manifest = json.loads((directory / MANIFEST).read_bytes())
            check_format(manifest["format"], directory, FORMAT)
            if hashlib.sha256(weights := (directory / WEIGHTS).read_bytes()).hexdigest() != manifest["sha256"]:
                raise ValueError(f"{WEIGHTS} is not the file that was exported")
            parts = serialization.decode_tree({"list": list(manifest["parts"].values())}, load(weights), trust)
            return build_from_record(cls, dict(zip(manifest["parts"], parts, strict=True), about=manifest["about"]))
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            raise InputError(f"The bundle {directory} is damaged ({error}). Copy or export it again.") from error

    def predict(
        self,
        table: "pd.DataFrame | str | Path | None" = None,
        prevalence: float | None = None,
        group_column: str | None = None,
        explain: bool = False,
        **data: Any,
    ) -> "pd.DataFrame":
        """Return one row per subject, as `sweeps predict` does. Keywords are `data.*` settings, such as `images=`.

        The frame's `attrs` hold any `validation`, and with `group_column` the comparison of its groups.
        """
        with tempfile.TemporaryDirectory() as directory:
            path = save_frame(table, Path(directory))
            data = {"table": path, **({} if path is table else {"decimal": "point"}), **data}
            settings = build_settings(NewData, data)
            scored = predict_subjects(self, settings, prevalence, group_column, (lambda *_: None) if explain else None)
        if validation := validate_subjects(scored, settings, []):
            record_validation(validation, self.about, Store())
        frame = pd.DataFrame(scored.list_rows())
        frame.attrs.update(scored.group_comparison, **({"validation": validation.metrics} if validation else {}))
        return frame


def _load_pyfunc(path: str) -> Any:
    """Load the bundle at `path` as a pyfunc model. MLflow calls this function by name."""
    bundle = Bundle.load(path)

    def predict(model_input: Any, params: dict[str, Any] | None = None) -> "pd.DataFrame":
        return bundle.predict(model_input, **{name: value for name, value in (params or {}).items() if value})

    return SimpleNamespace(predict=predict)
