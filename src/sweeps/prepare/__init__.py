"""Converts a directory of raw T1 scans to maps, with one task per subject. It is independent of training."""

import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from sweeps.cohort.images.discovery import ImageDirectory, infer_subject_id
from sweeps.cohort.images.geometry import SPM_GRID, coarsen_grid, resample_volume
from sweeps.cohort.images.volumes import Volume, list_image_parts, read_volume, write_volume
from sweeps.cohort.settings import MAPS, UserPath
from sweeps.cohort.tables.columns import IMAGE_SUFFIX
from sweeps.core.diagnostics import Diagnostics
from sweeps.core.errors import InputError, WorkerRefusedError
from sweeps.core.files import compute_digest, read_cached, write_text
from sweeps.core.outputs import Output
from sweeps.core.settings import settings
from sweeps.execution import Executor, ResourceRequirements
from sweeps.execution.dispatch import Dispatcher, Task
from sweeps.execution.progress import Progress
from sweeps.prepare.ants_client import open_session
from sweeps.prepare.ants_environment import resolve_ants_python
lazy from sweeps.prepare.anatomy import normalise_scan, resample_upright
lazy from sweeps.prepare.quality import PAGE, TABLE, draw_quality_figure, write_summary
lazy from sweeps.prepare.skull_stripping import compute_brain_mask

log = logging.getLogger(__name__)

DETAILS_DIRECTORY = "subjects"  # holds each subject's mask, quality figure and measures
_METHOD_REVISION = 1  # increment when maps from before and after a change must not be mixed
_TASK_MEMORY_BYTES = 4_000_000_000
_ESTIMATED_TASK_SECONDS = 40


@settings
class Preparation:
    voxel_mm: Annotated[float, Field(ge=1.5, le=6)] = 1.5
    smooth_mm: Annotated[float, Field(ge=0, le=30)] = 8.0
    ants_python: UserPath | None = None
    overwrite: bool = False

    @property
    def parameters(self) -> dict[str, float]:
        return {"voxel_mm": self.voxel_mm, "smooth_mm": self.smooth_mm, "method": _METHOD_REVISION}


@dataclass(frozen=True, eq=False)
class Scan:
    """The task that a worker runs to prepare one subject's scan."""

    subject: str
    path: Path
    output_directory: Path
    preparation: Preparation
    ants_python: Path = Path()

    @property
    def record_path(self) -> Path:
        return self.output_directory / DETAILS_DIRECTORY / f"{self.subject}.json"

    @property
    def map_paths(self) -> list[Path]:
        return [self.output_directory / f"{self.subject}_{name}.nii.gz" for name in MAPS]

    @property
    def output(self) -> Output:
        details = [f"{DETAILS_DIRECTORY}/{self.subject}{suffix}" for suffix in (".json", ".png", "_mask.nii.gz")]
        names = [*(file.name for file in self.map_paths), *details]
        return Output(self.output_directory, f"prepare {self.subject}", names, self.preparation.overwrite)

    def compute_content_digest(self) -> str:
        return compute_digest([hashlib.sha256(part.read_bytes()).hexdigest() for part in list_image_parts(self.path)])

    def is_finished(self) -> bool:
        """Return whether the stored record matches the scan's content and the sizes of the map files."""
        record = read_cached(self.record_path) or {}
        sizes = [file.stat().st_size for file in self.map_paths if file.exists()]
        try:
            return record.get("sizes") == sizes and record["scan"] == self.compute_content_digest()
        except InputError, OSError:
            return False

    def __call__(self) -> None:
        if not self.output_directory.is_dir():
            raise WorkerRefusedError(
                f"A worker cannot see {self.output_directory}. Use directories that have the same path on every worker."
            )
        grid = coarsen_grid(SPM_GRID, self.preparation.voxel_mm)
        self.output.write({})  # removes an earlier scan's maps, so that none remain after a failure
        content_digest, scan = self.compute_content_digest(), read_volume(self.path)
        head = resample_upright(scan, max(1.0, self.preparation.voxel_mm / 1.5))
        mask = compute_brain_mask(head)
        with open_session(
            self.ants_python, self.output_directory / DETAILS_DIRECTORY / f".{self.subject}.scratch"
        ) as ants:
            prepared = normalise_scan(head, mask, grid, self.preparation.smooth_mm, ants)
        native_mask = Volume(resample_volume(mask.astype("uint8"), head.grid, scan.grid), scan.grid)
        with self.output.stage() as directory:
            staged = replace(self, output_directory=directory)
            write_volume(staged.record_path.with_name(f"{self.subject}_mask.nii.gz"), native_mask, "uint8", "scanner")
            draw_quality_figure(prepared.maps, staged.record_path.with_suffix(".png"))
            for name, file in zip(MAPS, staged.map_paths, strict=True):
                write_volume(file, prepared.maps[name])
            sizes = [file.stat().st_size for file in staged.map_paths]
            record = {
                "recipe": self.preparation.parameters,
                "scan": content_digest,
                "sizes": sizes,
                "measures": prepared.measures,
            }
            write_text(staged.record_path, json.dumps(record))


def find_scans(directory: Path, output_directory: Path) -> dict[str, Path]:
    """Return scan paths by subject ID: the BIDS `*_T1w` files if there are any, and otherwise every image."""
    if not directory.exists():
        raise InputError(
            f"scans={directory} does not exist. It takes a BIDS data set, a directory of T1 scans, or one scan."
        )
    root, files = (
        (directory.parent, [Path(directory.name)])
        if directory.is_file()
        else (directory, ImageDirectory(directory, {}).files)
    )
    if output_directory.resolve() == root.resolve():
        raise InputError("out= must differ from the directory that holds the scans.")
    files = [
        file
        for file in files
        if not {"derivatives", "sourcedata"} & set(file.parts)
        and output_directory.resolve() not in (root.resolve() / file).parents
    ]
    files = [file for file in files if re.search(r"(^|_)t1w\.", file.name.lower())] or files
    if not files:
        raise InputError(
            f"{directory} holds no NIfTI, Analyze or MGZ images. DICOM must be converted first, as by dcm2niix."
        )
    stems = [re.sub(f"(_t1w)?{IMAGE_SUFFIX}", "", file.name, flags=re.IGNORECASE) for file in files]
    ids = [
        infer_subject_id(file) if "sub-" in file.as_posix() else stem for file, stem in zip(files, stems, strict=True)
    ]
    for fallback_ids in (
        stems,
        ["_".join([*file.parent.parts, stem]) for file, stem in zip(files, stems, strict=True)],
    ):
        id_counts = Counter(ids)
        ids = [
            subject if id_counts[subject] == 1 else fallback_id
            for subject, fallback_id in zip(ids, fallback_ids, strict=True)
        ]
    if duplicates := [str(file) for subject, file in zip(ids, files, strict=True) if ids.count(subject) > 1]:
        raise InputError(f"These scans would get the same name: {', '.join(duplicates)}. Keep one of each.")
    return {subject: (root / file).absolute() for subject, file in zip(ids, files, strict=True)}


def prepare_scans(
    scans: Mapping[str, Path], output_directory: Path, preparation: Preparation, executor: Executor, progress: Progress
) -> dict[str, str]:
    """Prepare the unfinished `scans`, write the summary, and return the error message of each failed subject."""
    if not all(map(find_spec, ("deepbet", "platformdirs", "uv"))):
        raise InputError("`sweeps prepare` needs the extra `prepare`. In the clone, run: pip install '.[prepare]'")
    stored_parameters = (record["recipe"] for record in _read_records(output_directory).values())
    if other := next((stored for stored in stored_parameters if stored != preparation.parameters), None):
        raise InputError(
            f"{output_directory} holds maps prepared with other settings (voxel_mm={other['voxel_mm']:g} "
            f"smooth_mm={other['smooth_mm']:g}, method {other['method']}), and maps must not be mixed. "
            "Choose another out="
        )
    (output_directory / DETAILS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    all_scans = [Scan(subject, path, output_directory.absolute(), preparation) for subject, path in scans.items()]
    failures: dict[str, str] = {}

    def create_task(scan: Scan) -> Task[None]:
        def record_failure(error: Exception) -> None:
            failures[scan.subject] = str(error).rstrip(".") or type(error).__name__
            log.warning("%s failed: %s.", scan.subject, failures[scan.subject])

        return Task(
            name=compute_digest(scan.subject),
            run=scan,
            is_needed=lambda: not scan.is_finished(),
            on_result=lambda _: None,  # its worker has written its files
            on_error=record_failure,
            work="scans",
            size=1,
            estimated_seconds=_ESTIMATED_TASK_SECONDS,
        )

    unfinished = [scan for scan in all_scans if not scan.is_finished()]
    summary_output, diagnostics = (
        Output(output_directory, "prepare", [TABLE, PAGE], preparation.overwrite),
        Diagnostics(),
    )
    for output in (summary_output, *(scan.output for scan in unfinished)):
        with diagnostics.collect_problems():
            output.check()
    diagnostics.raise_problems()
    ants_python = resolve_ants_python(preparation.ants_python) if unfinished else Path()
    tasks = [create_task(replace(scan, ants_python=ants_python)) for scan in unfinished]
    log.info("Scans: %d, of which finished already: %d.", len(all_scans), len(all_scans) - len(tasks))
    with (
        executor.start(ResourceRequirements(len(tasks), _TASK_MEMORY_BYTES)) as workers,
        Dispatcher(workers, output_directory / DETAILS_DIRECTORY, progress) as dispatcher,
    ):
        dispatcher.add(tasks)
        dispatcher.finish(tasks)
    measures = {subject: record["measures"] for subject, record in _read_records(output_directory).items()}
    write_summary(summary_output, output_directory / DETAILS_DIRECTORY, measures, failures)
    return failures


def _read_records(output_directory: Path) -> dict[str, Any]:
    return {
        path.stem: record
        for path in sorted((output_directory / DETAILS_DIRECTORY).glob("*.json"))
        if (record := read_cached(path))
    }
