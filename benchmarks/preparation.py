"""From a raw scan to maps

`sweeps prepare` on the AOMIC scan as a whole process, beside antspyx's default chain (N4, Atropos with three classes,
SyN to the 1 mm template) after the same skull stripping. Correlations are of the GMD map within the template's brain:
with the mean MCIC map, and with FSL-VBM's map of this scan smoothed at 8 mm.
"""

import time
from pathlib import Path

import harness
import numpy as np

from sweeps.cohort.images.geometry import SPM_GRID, load_template, resample_volume, smooth_volume
from sweeps.cohort.images.volumes import Volume, read_volume
from sweeps.prepare.anatomy import resample_upright
from sweeps.prepare.ants_environment import resolve_ants_python
from sweeps.prepare.skull_stripping import compute_brain_mask
from sweeps.sets import Grid

AOMIC = harness.DATA / "aomic"


def run_default_chain(ants_python):
    head = resample_upright(read_volume(AOMIC / "sub-0001_T1w.mgz"), 1)
    brain_mask = compute_brain_mask(head)
    grid = Grid((197, 233, 189), np.array([[1.0, 0, 0, -98], [0, 1, 0, -134], [0, 0, 1, -72], [0, 0, 0, 1]]))
    volumes = {
        "mask": Volume(brain_mask, head.grid),
        "brain": Volume(head.values * brain_mask, head.grid),
        "template": Volume(load_template("template", grid), grid),
    }
    with harness.create_temporary_directory() as directory:
        for name, volume in volumes.items():
            np.savez(Path(directory, name), values=volume.values, affine=volume.grid.affine)
        harness.time_command(
            [ants_python, Path(__file__).with_name("ants_default_chain.py")], directory, TMPDIR=directory
        )
        modulated = np.load(Path(directory, "modulated.npy"))
    return resample_volume(smooth_volume(modulated, grid, 8), grid, SPM_GRID, order=1)


def measure():
    ants_python = resolve_ants_python(None)
    started = time.perf_counter()
    baseline_gmd = run_default_chain(ants_python)
    seconds = time.perf_counter() - started
    with harness.create_temporary_directory() as directory:
        job = harness.time_sweeps(["prepare", f"scans={AOMIC}"], directory)
        sweeps_gmd = read_volume(Path(directory, "maps/sub-0001_gmd.nii.gz")).values
        mask = read_volume(Path(directory, "maps/subjects/sub-0001_mask.nii.gz")).values > 0
        mean = harness.load_mcic_dataset(directory).subjects.matrix().mean(axis=0).reshape(SPM_GRID.shape)
    fsl, brain = (
        read_volume(AOMIC / "sub-0001_space-GM226_label-GM_mod.nii.gz"),
        load_template("brain_mask", SPM_GRID) > 0,
    )
    references = [mean, smooth_volume(resample_volume(fsl.values, fsl.grid, SPM_GRID, order=1), SPM_GRID, 8)]
    rows = [
        [
            name,
            f"{elapsed:.0f} s",
            *(f"{np.corrcoef(gmd[brain], reference[brain])[0, 1]:.3f}" for reference in references),
        ]
        for name, elapsed, gmd in [("sweeps", job.seconds, sweeps_gmd), ("default chain", seconds, baseline_gmd)]
    ]
    freesurfer = read_volume(AOMIC / "sub-0001_freesurfer-brain.mgz").values > 0
    dice = 2 * (mask & freesurfer).sum() / (mask.sum() + freesurfer.sum())
    note = (
        f"Ratio: {seconds / job.seconds:.1f}×. Peak memory: {job.gigabytes:.1f} GB. Dice with FreeSurfer's brain: "
        f"{dice:.3f}."
    )
    return f"{harness.format_table(['', 'time', 'r with MCIC', 'r with FSL'], rows)}\n\n{note}"
