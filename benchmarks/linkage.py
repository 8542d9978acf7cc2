"""Linking rows of one person

Rescans are simulated from real rows or maps: a copy under an unrelated ID, with noise of 0.3 standard deviations in
every measure, or for a map smooth noise of that size and a gain of up to 20%. A third of the subjects get one.
Strangers are the cohorts as published, and count as linked if they share a group with anyone. Times are those of the
linkage alone, on simulated tables in which every person has two rows, with noise of 0.4.
"""

import time
from pathlib import Path
from unittest.mock import patch

import harness
import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

from sweeps.cohort import load
from sweeps.cohort.images.cache import ImageCache
from sweeps.cohort.images.maps import read_coarse_maps
from sweeps.cohort.linkage.linker import Linker
from sweeps.cohort.linkage.measures import compute_map_coordinates, compute_table_coordinates
from sweeps.cohort.settings import DataSettings

NOISE = 0.3
COHORTS = {
    "MCIC": ("mcic", ["participants.csv"], {"label": "diagnosis", "positive": "schizophrenia"}),
    "RAMP": ("ramp", ["participants.csv", "rois.csv"], {"label": "diagnosis", "positive": "schizophrenia"}),
    "CNP": (
        "cnp",
        ["participants.tsv", "bprs.tsv", "sans.tsv", "saps.tsv"],
        {"label": "diagnosis", "positive": "SCHZ", "negative": ["BIPOLAR", "ADHD", "CONTROL"]},
    ),
    "ABIDE": (
        "abide",
        ["phenotypes.csv", "aseg_table.tsv", "lh.aparc_table_thickness.tsv", "rh.aparc_table_thickness.tsv"],
        {"label": "DX_GROUP", "positive": "1", "where": "FILE_ID!=no_filename"},
    ),
}


def run_linkage(data, cache):
    """Return the evidence, the group IDs and the seconds of one audit's linkage."""
    link_records, calls = load.link_records, []

    def link_and_time(evidence, *arguments):
        started, linkage = time.perf_counter(), link_records(evidence, *arguments)
        calls.append((evidence, linkage.group_ids, time.perf_counter() - started))
        return linkage

    with patch.object(load, "link_records", link_and_time):
        load.audit_cohort(data, [], cache)
    return calls[0]


def link_rescans(values, noise, compute_coordinates):
    """Return the fraction of rescans that are linked to their first scan."""
    rescanned = np.arange(0, len(values), 3)
    linker = Linker(np.arange(len(values) + len(rescanned)))
    linker.add_close_rows("measures", compute_coordinates(np.vstack([values, (values + noise)[rescanned]])))
    return np.mean(linker.group_ids[rescanned] == linker.group_ids[len(values) :])


def measure_cohort(name, cache):
    directory, files, overrides = COHORTS[name]
    evidence, group_ids, _ = run_linkage(
        DataSettings(table=[harness.DATA / directory / f for f in files], **overrides), cache
    )
    rng, linked_count = np.random.default_rng(0), int((np.bincount(group_ids)[group_ids] > 1).sum())
    if name == "MCIC":
        paths = sorted((harness.DATA / "mcic").rglob("*.nii.gz"))
        values = read_coarse_maps(paths, ImageCache(cache / "images"))
        noise = gaussian_filter(rng.normal(size=values.shape), (0, 1))
        noise = NOISE * values.std(axis=0) * noise / noise.std() + values * rng.uniform(-0.2, 0.2, (len(values), 1))
        recall = f"{link_rescans(values, noise, compute_map_coordinates):.1%}"
    elif name == "CNP":
        recall = "no continuous measures"
    else:
        values = np.column_stack(
            [column.values for column in evidence.columns if column.numeric and len(column.texts) > 300]
        )
        quartiles = np.nanquantile(values, [0.25, 0.75], axis=0)
        noise = NOISE * (quartiles[1] - quartiles[0]) / 1.349 * rng.normal(size=values.shape)
        recall = f"{link_rescans(values, noise, lambda rows: compute_table_coordinates(list(rows.T))):.1%}"
    return [name, f"{len(group_ids):,}", recall, f"{linked_count} ({linked_count / len(group_ids):.1%})", ""]


def measure_size(row_count, column_count, directory):
    rng, person_ids = np.random.default_rng(0), np.arange(row_count) // 2
    values = rng.normal(size=(row_count // 2, column_count))[person_ids] + 0.4 * rng.normal(
        size=(row_count, column_count)
    )
    ids = np.char.add("s", rng.permutation(row_count).astype(str))
    table = pd.DataFrame(values.round(3)).add_prefix("m").assign(participant_id=ids, group=person_ids % 2)
    table.to_csv(directory / "table.csv", index=False)
    evidence, group_ids, seconds = run_linkage(
        DataSettings(table=directory / "table.csv", label="group", positive="1"), directory
    )
    group_ids = pd.Series(group_ids, evidence.records.ids)[ids].to_numpy()
    recall, merged = np.mean(group_ids[::2] == group_ids[1::2]), np.mean(np.bincount(group_ids)[group_ids] > 2)
    return [
        f"simulated, {column_count} columns",
        f"{row_count:,}",
        f"{recall:.1%}",
        f"{merged:.1%}",
        f"{seconds:.1f} s",
    ]


def measure():
    with harness.create_temporary_directory() as directory:
        rows = [measure_cohort(name, Path(directory)) for name in COHORTS]
        rows += [measure_size(*size, Path(directory)) for size in [(1000, 300), (100_000, 200)]]
    targets = ["target", "", "at least 97%", "at most 1%", "2 s; 10 s"]
    return harness.format_table(["cohort", "rows", "rescans linked", "strangers linked", "time"], [*rows, targets])
