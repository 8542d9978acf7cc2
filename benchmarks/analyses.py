"""Checks, tests and predictions

Whole commands, which train `model=linear` on MCIC in 100 folds with the images already in the cache, unless they say
otherwise. The scans to score are links to MCIC's; libdeflate is the fastest library found to decompress them.
"""

import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import deflate
import harness
import pandas as pd

LINEAR = ["train", "model=linear", *harness.MCIC]
NO_COVARIATES = ["data.age=none", "data.sex=none", "data.site=none"]


def time_leaderboard(directory):
    """Return the seconds until a first command on a small table prints its leaderboard, and until it ends."""
    directory.mkdir()
    command = [*harness.SWEEPS, "train", "model=linear", *harness.write_records(directory / "small.csv", 120, 20)]
    start_time = time.perf_counter()
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
        times = [time.perf_counter() - start_time for line in process.stdout if "Predictions and metrics" in line]
    return times[0], time.perf_counter() - start_time


def time_decompression(paths):
    start_time = time.perf_counter()
    with ThreadPoolExecutor() as pool:
        sum(pool.map(lambda path: len(deflate.gzip_decompress(path.read_bytes())), paths))
    return time.perf_counter() - start_time


def measure():
    rows = []
    with harness.create_temporary_directory() as directory:

        def record_timing(label, arguments, reference=None, target="", **options):
            timing = harness.time_sweeps(arguments, directory, **options)
            ratio = f", {timing.seconds / reference:.1f}×" if reference else ""
            rows.append([label, f"{timing.seconds:.1f} s{ratio}", target, timing.memory])
            return timing.seconds

        def clear_results():
            for name in ("store", "cache/grams"):
                shutil.rmtree(Path(directory, "mlruns", name))

        record_timing("`--help`", ["train", "--help"])
        record_timing("a mistyped key", ["train", "model.layer=50"], status=1)
        shown, ended = time_leaderboard(Path(directory, "small"))
        rows.append(["a first run on a small table: leaderboard; exit", f"{shown:.1f} s; {ended:.1f} s", "2 s", ""])
        record_timing("`check` of MCIC, cold", ["check", *harness.MCIC])
        harness.time_sweeps(LINEAR, directory)
        clear_results()
        bare = record_timing("without age, sex and site", [*LINEAR, *NO_COVARIATES, "name=bare"])
        clear_results()
        default = record_timing("with the default checks on them", LINEAR, bare, "1.2×, or 2 s more")
        confounds = [*LINEAR, "confounds=age,sex", "name=adjusted"]
        record_timing("`confounds=age,sex`, against the default", confounds, default, "2×")
        record_timing("with `harmonize=combat` too", [*confounds, "harmonize=combat", "data.site=site"], default, "7×")
        record_timing("1,000 permutations", [*LINEAR, "permutations=1000"])
        record_timing("`export`", ["export", "name=participants"])
        paths = [harness.DATA / "mcic" / path for path in pd.read_csv(harness.DATA / "mcic/participants.csv")["gmd"]]
        record_timing("`predict`, one scan", ["predict", f"data.images={paths[0]}"])
        (scans := Path(directory, "scans")).mkdir()
        for index in range(1000):
            (scans / f"smwp1{index}.nii.gz").symlink_to(paths[index % len(paths)])
        decompression = time_decompression(scans.iterdir())
        record_timing(
            "`predict`, 1,000 scans, against decompressing", ["predict", f"data.images={scans}"], decompression, "1.3×"
        )
        clear_results()
        record_timing(
            "`experiment=standard_analyses`", ["train", "experiment=standard_analyses", *harness.MCIC], None, "240 s"
        )
        record_timing("its `report`", ["report"])
    return harness.format_table(["", "time", "target", "peak memory"], rows)
