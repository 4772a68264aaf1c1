"""Input and Output, the path types whose files the runtime transfers between hosts."""

from collections.abc import Mapping
from pathlib import Path, PosixPath
from typing import Any

from spits.errors import UsageError

_path_mapping: dict[Path, Path] = {}
_workspace_root: Path | None = None
_workspace_directory: Path | None = None


class Input(PosixPath):
    """A file or directory that the job reads. On another host it names that host's copy."""

    def __reduce__(self) -> tuple[Any, ...]:
        return locate, (str(self),)


class Output(PosixPath):
    """A file or directory that the Committer writes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return locate_output, (str(self),)

    def make_folder(self) -> None:
        """Create this directory, and raise UsageError if it is not writable.

        Call it in `begin()`, so that the run fails before any work is done.
        """
        import tempfile

        try:
            self.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self).close()
        except OSError as error:
            raise UsageError(f"Cannot write in the directory {self}: {error.strerror}.") from None


def get_url(path: Path) -> str | None:
    """Return the URL, such as s3://bucket/key, that `path` was constructed from, if any."""
    first, *rest = path.parts or ("",)
    return f"{first}//{'/'.join(rest)}" if first in ("s3:", "efs:") else None


def locate(original: str) -> Input:
    """Return this host's path of an input or a file in one. Stored pickles name this function."""
    path = Path(original)
    if _path_mapping:
        for ancestor in (path, *path.parents):
            if ancestor in _path_mapping:
                return Input(_path_mapping[ancestor] / path.relative_to(ancestor))
    return Input(path)


def locate_output(original: str) -> Output:
    """Return this host's path of an output. Stored pickles name this function."""
    return Output(locate(original))


def set_path_mapping(copies: Mapping[str, str]) -> None:
    """Make the inputs and outputs that are unpickled from now on name their copies."""
    _path_mapping.clear()
    _path_mapping.update({Path(original): Path(copy) for original, copy in copies.items()})


def get_relocations() -> dict[str, str]:
    """Return the mapping that was last passed to `set_path_mapping`."""
    return {str(original): str(copy) for original, copy in _path_mapping.items()}


def set_workspace_root(root: Path, working_directory: Path | None) -> None:
    """Set the root of a slot's private file tree, and the launcher's directory that it mirrors."""
    global _workspace_root, _workspace_directory
    _workspace_root, _workspace_directory = root, working_directory


def is_in_workspace(path: Path) -> bool:
    """Return True if what a task writes at `path` is delivered to the Committer."""
    return _workspace_root is not None and path.is_relative_to(_workspace_root)


def locate_working_directory(directory: Path) -> Path:
    """Return where this slot runs a call that was submitted from `directory`."""
    if _workspace_root is None or _workspace_directory is None:
        return directory
    (mirror := _workspace_root / directory.relative_to("/")).mkdir(parents=True, exist_ok=True)
    return mirror
