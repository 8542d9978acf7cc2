"""`mlruns/store` is the primary store: folds by content key, one record per run. MLflow and Optuna mirror it."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from sweeps.core.files import compute_digest
from sweeps.store.cohorts import CohortStore
from sweeps.store.differences import DifferenceStore
from sweeps.store.folds import FoldStore
from sweeps.store.permutations import PermutationStore
from sweeps.store.references import ReferenceStore
from sweeps.store.runs import RunStore
from sweeps.store.validations import ValidationStore


class Store:
    def __init__(self, root: Path = Path("mlruns")) -> None:
        self.root = root.absolute()
        self.is_read_only = self.root.exists() and not os.access(self.root, os.W_OK)
        self._temporary_directory = TemporaryDirectory(prefix="sweeps-") if self.is_read_only else None
        working_directory = Path(self._temporary_directory.name) if self._temporary_directory else self.root
        self.cache, self.locks = working_directory / "cache", working_directory / "locks"
        self.tables = self.root / "store" / "tables"  # DataFrames that were trained on
        self.folds = FoldStore(self.root / "store" / "folds")
        self.permutations = PermutationStore(self.root / "store" / "permutations")
        self.runs = RunStore(self.root / "store", self.locks)
        self.references = ReferenceStore(self.root / "store" / "references")
        self.cohorts = CohortStore(self.root / "store" / "cohorts")
        self.differences = DifferenceStore(self.root / "store" / "differences")
        self.validations = ValidationStore(self.root / "store" / "validations")

    def get_scratch_directory(self, evaluation_key: str, fold_key: str) -> Path:
        """Return where a fold keeps its checkpoint and live progress while it trains."""
        return self.cache / "scratch" / compute_digest(evaluation_key, fold_key)
