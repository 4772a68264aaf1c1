"""Manifests of a job's input files and directories."""

import hashlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import Struct

from spits.errors import UsageError

RUNS_DIRECTORY_NAME = "spits-runs"
"""The default parent of the run directories that commands create."""

_EXCLUDED_NAMES = {"__pycache__", RUNS_DIRECTORY_NAME}


class InputFile(Struct, frozen=True):
    name: bytes
    """The path relative to the input. It is empty if the input is this file."""
    size: int
    mtime_ns: int
    digest: str
    identity: tuple[int, int] = (0, 0)
    """The inode and change time. Unlike size and modification time, no copy has the same."""

    def resolve_path(self, root: Path) -> Path:
        return root / os.fsdecode(self.name)

    def matches_file(self, path: Path, is_verified: bool = False) -> bool:
        """Return True if the file at `path` has this content.

        It is not read if it is the very file that was fingerprinted, or if `is_verified` says that
        it was checked before, and it still has the same size and time.
        """
        try:
            stat = path.stat()
            is_same_file = is_verified or (stat.st_ino, stat.st_ctime_ns) == self.identity
            is_unchanged = is_same_file and stat.st_mtime_ns == self.mtime_ns
            return stat.st_size == self.size and (
                (is_unchanged and os.access(path, os.R_OK))
                or compute_file_digest(path) == self.digest
            )
        except OSError:
            return False


class InputManifest(Struct, frozen=True):
    path: str
    files: list[InputFile]

    def list_missing_files(self, root: Path, is_verified: bool = False) -> list[InputFile]:
        return [
            file
            for file in self.files
            if not file.matches_file(file.resolve_path(root), is_verified)
        ]

    def exists_unchanged(
        self, working_directory: bytes, ignore: Collection[Path] | None = None
    ) -> bool:
        """Return True if this host has the input, with the same content.

        If `ignore` is given, a directory must also have no extra files outside those paths.
        """
        root = Path(os.fsdecode(working_directory), self.path)
        if not os.path.exists(root) or self.list_missing_files(root):
            return False
        if ignore is None or not root.is_dir() or not self.files:
            return True
        first_file = self.files[0].resolve_path(root).stat()
        if (first_file.st_ino, first_file.st_ctime_ns) == self.files[0].identity:
            return True  # the launcher's own directory
        return sum(1 for _ in _iter_files(root, {path.resolve() for path in ignore})) == len(
            self.files
        )

    def describe_first_change(self, current: InputManifest) -> str | None:
        old, new = self._map_digests(), current._map_digests()
        for path in sorted(old.keys() | new.keys()):
            if path not in old:
                return f"{path} is new"
            if path not in new:
                return f"{path} is gone"
            if old[path] != new[path]:
                return f"{path} has changed"
        return None

    def _map_digests(self) -> dict[Path, str]:
        return {file.resolve_path(Path(self.path)): file.digest for file in self.files}


def build_input_manifest(path: Path, ignore: Collection[Path]) -> InputManifest:
    """Hash the files of an input. `ignore` lists the paths in it that the run itself writes."""
    if str(path) != (printable_name := os.fsencode(path).decode(errors="backslashreplace")):
        raise UsageError(f"The name of the input {printable_name} is not UTF-8. Rename it.")
    try:
        if path.is_dir():
            excluded_paths = {ignored_path.resolve() for ignored_path in ignore}
            files = [
                describe_file(file, path) for file in sorted(_iter_files(path, excluded_paths))
            ]
        elif path.is_file() or not path.exists():
            files = [describe_file(path, path)]
        else:
            raise UsageError(f"The input {path} is neither a plain file nor a directory.")
    except OSError as error:
        raise UsageError(f"Cannot read the input {error.filename}: {error.strerror}.") from None
    return InputManifest(str(path), files)


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_file(file: Path, root: Path) -> InputFile:
    stat = file.stat()
    name = b"" if file == root else os.fsencode(file.relative_to(root))
    identity = stat.st_ino, stat.st_ctime_ns
    return InputFile(name, stat.st_size, stat.st_mtime_ns, compute_file_digest(file), identity)


def _iter_files(directory: Path, excluded_paths: set[Path]) -> Iterator[Path]:
    excluded_paths = excluded_paths | {directory.resolve()}  # guards against link cycles
    for path in directory.iterdir():
        if path.name not in _EXCLUDED_NAMES and path.resolve() not in excluded_paths:
            if path.is_dir():
                yield from _iter_files(path, excluded_paths)
            elif path.is_file():
                yield path
