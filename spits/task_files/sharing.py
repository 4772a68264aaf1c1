"""Finds out which of a run's directories a Worker shares with the launcher.

The Worker creates a marker file in each, and the Job Manager says which markers it sees.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import msgspec
from msgspec import Struct

from spits.bundling.bundle import Bundle
from spits.bundling.inputs import RUNS_DIRECTORY_NAME
from spits.wire.messages import DirectoryProbe, WorkspacePlan

_MAX_MIRRORED_DIRECTORIES = 1000
_MAX_STUBS = 2000
_UNMIRRORED_NAMES = {RUNS_DIRECTORY_NAME, "__pycache__", "node_modules"}
_UNMIRRORED_MARKERS = ("pyvenv.cfg", "run.json", "conda-meta")


class ProbeAnswer(Struct, frozen=True):
    unshared_paths: list[bytes]
    directories: list[bytes]
    """Those that exist at and below the unshared paths, for tasks that write into them."""
    file_sizes: dict[bytes, int]
    """Of the files in those directories."""


def plan_workspace(
    bundle: Bundle, ask_manager: Callable[[tuple[DirectoryProbe, ...]], bytes]
) -> WorkspacePlan:
    """Determine which of the launcher's directories this Worker does not share.

    `ask_manager` returns what `answer_probes` does on the Job Manager.
    """
    import psutil

    working_directory = os.fsdecode(bundle.working_directory)
    mount_points = [
        partition.mountpoint
        for partition in psutil.disk_partitions(all=True)
        if working_directory != "/" and partition.mountpoint.startswith(f"{working_directory}/")
    ]
    with contextlib.ExitStack() as cleanup:
        paths = dict.fromkeys([working_directory, *bundle.outputs, *mount_points])
        probes = tuple(_create_probe(Path(path), cleanup) for path in paths)
        answer = msgspec.msgpack.decode(ask_manager(probes), type=ProbeAnswer)
    has_private_mount = any(os.fsencode(path) in answer.unshared_paths for path in mount_points)
    return WorkspacePlan(
        answer.unshared_paths, answer.directories, answer.file_sizes, has_private_mount
    )


def answer_probes(probes: Iterable[DirectoryProbe], foreign_paths: Iterable[str]) -> bytes:
    """Report which of a Worker's probe files the Job Manager can see.

    `foreign_paths` are outputs that belong on another host than this.
    """
    foreign = set(map(os.fsencode, foreign_paths))
    unshared = [p.path for p in probes if p.path in foreign or not _is_shared(p)]
    directories = list_directories(unshared)
    own_paths = [p for p in (*unshared, *directories) if not any(map(p.startswith, foreign))]
    file_sizes = dict(islice(_iter_file_sizes(own_paths), _MAX_STUBS))
    return msgspec.msgpack.encode(ProbeAnswer(unshared, directories, file_sizes))


def _create_probe(path: Path, cleanup: contextlib.ExitStack) -> DirectoryProbe:
    directory = _find_directory(path)
    if directory is None:
        return DirectoryProbe(os.fsencode(path))
    marker = directory / f".spits-probe-{os.urandom(8).hex()}"
    try:
        marker.touch(exist_ok=False)
    except OSError:  # tasks cannot write here, but must still read what is shared
        return DirectoryProbe(os.fsencode(path), inode=directory.stat().st_ino)
    cleanup.callback(marker.unlink, missing_ok=True)
    return DirectoryProbe(os.fsencode(path), marker=os.fsencode(marker.name))


def _is_shared(probe: DirectoryProbe) -> bool:
    directory = _find_directory(Path(os.fsdecode(probe.path)))
    if directory is None:
        return False
    if probe.marker:
        return os.path.exists(directory / os.fsdecode(probe.marker))
    return directory.stat().st_ino == probe.inode


def _find_directory(path: Path) -> Path | None:
    """Return the directory that `path` is, or that it is or will be in."""
    return next((candidate for candidate in (path, path.parent) if os.path.isdir(candidate)), None)


def list_directories(roots: list[bytes]) -> list[bytes]:
    """Breadth first, since the working directory may be a large tree."""
    directories: list[bytes] = []
    pending = deque(root for root in roots if os.path.isdir(root))
    while pending and len(directories) < _MAX_MIRRORED_DIRECTORIES:
        directories.append(directory := pending.popleft())
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            pending += [entry.path for entry in entries if _is_mirrored(entry)]
    return directories


def _iter_file_sizes(paths: list[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield the files among `paths`, and those directly in the directories among them."""
    for path in paths:
        with contextlib.suppress(OSError):
            if os.path.isfile(path):
                yield path, os.path.getsize(path)
                continue
            with os.scandir(path) as entries:
                for entry in entries:
                    if entry.is_file() and not entry.name.startswith(b"."):
                        yield entry.path, entry.stat().st_size


def _is_mirrored(entry: os.DirEntry[bytes]) -> bool:
    name = os.fsdecode(entry.name)
    if not entry.is_dir() or name.startswith(".") or name in _UNMIRRORED_NAMES:
        return False
    path = os.fsdecode(entry.path)
    return not any(os.path.exists(os.path.join(path, marker)) for marker in _UNMIRRORED_MARKERS)
