"""The suite of tasks on the real cohorts: each one's overrides, and its dataset and folds."""

from pathlib import Path

import harness
import pandas as pd

from sweeps.config.composition import compose_configurations
from sweeps.experiment.planning import create_plans
from sweeps.store import Store

SET_ASIDE = ("ABIDE subtypes", "ABIDE sex", "RAMP age", "MCIC age")  # not looked at until the design was fixed


def write_abide_table(directory):
    """Write ABIDE's FreeSurfer measures and basic phenotypes as one table, and return its path and the measures."""
    tables = [pd.read_table(path, index_col=0) for path in sorted((harness.DATA / "abide").glob("*.tsv"))]
    measures = pd.concat(tables, axis=1).T.groupby(level=0, sort=False).first().T
    measures.index = [int(name.rpartition("_")[2]) for name in measures.index]
    phenotypes = pd.read_csv(harness.DATA / "abide/phenotypes.csv", index_col="SUB_ID", na_values=[-9999])
    phenotypes = phenotypes[["SITE_ID", "DX_GROUP", "DSM_IV_TR", "AGE_AT_SCAN", "SEX"]].convert_dtypes()
    phenotypes.join(measures, how="inner").to_csv(path := Path(directory, "abide.csv"), index_label="SUB_ID")
    return path, list(measures)


def list_tasks(directory):
    """Return each task's overrides, by name."""
    path, measures = write_abide_table(directory)
    abide = {"data.table": str(path), "data.id": "SUB_ID", "data.columns": measures}
    ramp, cnp = ({"data.table": sorted(map(str, (harness.DATA / name).glob("*.?sv")))} for name in ("ramp", "cnp"))
    mcic = {"data.table": str(harness.DATA / "mcic/participants.csv"), "features": "gmd"}
    diagnosis = {"data.label": "diagnosis", "data.positive": "schizophrenia"}
    return {
        "ABIDE diagnosis": abide | {"data.label": "DX_GROUP", "data.positive": "1"},
        "ABIDE subtypes": abide | {"data.label": "DSM_IV_TR", "data.classes": ["1", "2", "3"]},
        "ABIDE sex": abide | {"data.label": "SEX", "data.positive": "2"},
        "ABIDE age": abide | {"data.label": "AGE_AT_SCAN"},
        "RAMP diagnosis": ramp | diagnosis,
        "RAMP age": ramp | {"data.label": "age", "data.exclude": ["diagnosis"]},
        "CNP diagnosis": cnp | {"data.label": "diagnosis", "data.positive": "SCHZ", "data.negative": "BIPOLAR"},
        "MCIC diagnosis": mcic | diagnosis,
        "MCIC age": mcic | {"data.label": "age"},
        "MCIC sites left out": mcic | diagnosis | {"cv": "sites", "data.site": "site"},
    }


def create_plan(overrides, directory, model, repeats=1):
    """Return the plan of `model` on a task, in five folds unless the task has its own."""
    folds = {} if "cv" in overrides else {"cv.folds": 5, "cv.repeats": repeats}
    grid = {key: [value] for key, value in (overrides | folds | {"model": model}).items()}
    return create_plans(compose_configurations(grid), Store(Path(directory, "mlruns")))[0]
