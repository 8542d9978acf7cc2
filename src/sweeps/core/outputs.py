"""Writes output files. A command replaces or removes only files that it wrote and that are unmodified since."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from sweeps.core.errors import InputError, format_list
from sweeps.core.files import compute_digest, open_atomically, replace_file, write_text


@dataclass(frozen=True)
class Output:
    """The files that one command writes to `directory`. A hidden manifest there records their hashes.

    `owner` distinguishes outputs in the same directory. `names` are the relative paths that are known in advance;
    the final output may have more or fewer files.
    """

    directory: Path
    owner: str
    names: Collection[str]
    overwrite: bool = False

    def check(self, more_names: Collection[str] = ()) -> None:
        """Raise `InputError` if an existing file is modified or not part of this output. Call it before any work."""
        manifest = self._read_manifest()
        paths = {name: self.directory / name for name in sorted({*self.names, *more_names, *manifest})}
        parents = {parent for path in paths.values() for parent in path.parents}
        conflicts = [path for path in paths.values() if path.is_dir()] + [path for path in parents if path.is_file()]
        if conflicts:
            raise InputError(f"{conflicts[0]} is in the way of the output. Move it, or choose another location.")
        existing = {} if self.overwrite else {name: path for name, path in paths.items() if os.path.lexists(path)}
        modified = [
            path for name, path in existing.items() if name in manifest and _hash_file(path) not in manifest[name]
        ]
        foreign = [path for name, path in existing.items() if name not in manifest]
        reasons = {"Changed since this command wrote them": modified, "Not written by this command": foreign}
        if modified or foreign:
            lines = [f"{reason}: {format_list(files, 20)}." for reason, files in reasons.items() if files]
            advice = "Nothing was replaced. Choose another location, or add overwrite=true to replace these files."
            raise InputError("\n".join([*lines, advice]))

    def write(self, files: Mapping[str, str | bytes]) -> None:
        """Replace the whole output with `files`, by relative name."""
        with self.stage() as staging_directory:
            for name, content in files.items():
                with open_atomically(staging_directory / name, durable=False) as file:
                    file.write(content.encode() if isinstance(content, str) else content)

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """Yield an empty directory, whose files replace the whole output if the block ends without an error."""
        prefix = f"{self._manifest_path.stem}.partial-"
        for stale in self.directory.glob(f"{prefix}*"):
            if not psutil.pid_exists(pid := int(stale.name.removeprefix(prefix))) or pid == os.getpid():
                shutil.rmtree(stale, ignore_errors=True)
        (staging_directory := self.directory / f"{prefix}{os.getpid()}").mkdir(parents=True)
        try:
            yield staging_directory
            self._commit(staging_directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def _commit(self, staging_directory: Path) -> None:
        """Move the staged files into `directory`. All writes that need disk space precede the renames."""
        staged = [path for path in staging_directory.rglob("*") if path.is_file()]
        hashes = {path.relative_to(staging_directory).as_posix(): [_hash_file(path)] for path in staged}
        self.check(hashes)
        previous, final_manifest = self._read_manifest(), staging_directory / self._manifest_path.name
        write_text(final_manifest, json.dumps(hashes))
        for name in hashes:
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        # The manifest lists both versions' hashes, so a command that is killed between renames can be rerun.
        merged_manifest = {name: previous.get(name, []) + hashes.get(name, []) for name in previous | hashes}
        write_text(self._manifest_path, json.dumps(merged_manifest))
        for name in hashes:
            replace_file(staging_directory / name, self.directory / name)
        for name in {*previous, *self.names} - set(hashes):
            (self.directory / name).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.directory / parent).rmdir()
        final_manifest.replace(self._manifest_path)

    @property
    def _manifest_path(self) -> Path:
        return self.directory / f".sweeps-{compute_digest(self.owner)[:12]}.json"

    def _read_manifest(self) -> dict[str, list[str]]:
        """Return the accepted hashes of each file. A corrupt manifest is treated as empty."""
        try:
            manifest = dict(json.loads(self._manifest_path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}
        return {
            name: hashes for name, hashes in manifest.items() if not Path(name).anchor and ".." not in Path(name).parts
        }


def _hash_file(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
