"""Collects what a task has written in its slot's workspace, for delivery to the Committer."""

import contextlib
import fcntl
import io
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from spits.errors import JobFailed, UsageError
from spits.task_files.stubs import create_stub, inspect_stub
from spits.task_files.workspace import Workspace
from spits.task_files.write_tracker import OpenedFile, WriteTracker
from spits.wire.messages import FileChange

_SCANNED_TIME_NS = 10**18
"""Set as each directory's time after a scan. Any change replaces it, however coarse the clock."""
_SCAN_TIME_SHARE = 0.05


class PendingChange(NamedTuple):
    change: FileChange
    source: str
    source_offset: int = 0


class FileCollector:
    def __init__(self, workspace: Workspace, tracker: WriteTracker, is_launcher_host: bool) -> None:
        self._workspace = workspace
        self._tracker = tracker
        self._root = str(workspace.root)
        self._is_launcher_host = is_launcher_host
        self._entries: dict[str, dict[str, int]] = {}
        """For each directory that stays, the inode of each entry that was there before."""
        self._kept_files: dict[str, tuple[int, int]] = {}
        """The size and time of files from the set-up, which later tasks may need."""
        self._stream_offsets: dict[str, tuple[bool, int]] = {}
        """For each file that is still open: whether it appends, and how much is delivered."""
        self._stub_paths = set(workspace.stub_sizes)
        self._pending: list[PendingChange] = []
        self._temporary_paths: list[str] = []
        self.has_unscanned_tasks = False
        self._has_found_files = False
        self._scan_due = 0.0
        for directory, _, _ in os.walk(self._root):
            self._keep_directory(directory)

    def collect_if_due(self) -> bool:
        """Collect after a task. Quick tasks that have never written a file share one scan."""
        self.has_unscanned_tasks = True
        is_due = self._has_found_files or self._tracker.opened_paths or self._pending
        return bool((is_due or time.monotonic() >= self._scan_due) and self.collect_changes())

    def collect_changes(self, keep_files: bool = False) -> bool:
        """Queue what was written since the last call, and return True if anything is queued.

        With `keep_files`, as after the set-up, the files also stay in the workspace.
        """
        start, self.has_unscanned_tasks = time.monotonic(), False
        if self._tracker.has_writes:
            self._tracker.flush_files(sync=False)
        opened_paths = self._tracker.take_opened_paths()
        new_paths = [*self._list_changed_stubs(opened_paths), *self._iter_new_paths(keep_files)]
        new_paths += [
            path
            for path, stamp in self._kept_files.items()
            if _read_stamp(path) not in (stamp, None)
        ]
        new_paths += [path for path in opened_paths if self._is_stranded(path)]
        if new_paths or self._stream_offsets:
            self._queue_files(new_paths, opened_paths, keep_files)
            self._has_found_files |= not keep_files
        self._scan_due = start + (time.monotonic() - start) / _SCAN_TIME_SHARE
        return bool(self._pending)

    @property
    def has_changes(self) -> bool:
        return bool(self._pending)

    def take_changes(self) -> list[PendingChange]:
        pending, self._pending = self._pending, []
        return pending

    def discard_task_files(self) -> None:
        """Drop the closed files of a task that has failed."""
        with contextlib.suppress(JobFailed, OSError):  # but a read of a stub explains the failure
            self.collect_changes()
        discarded = set(self._temporary_paths)
        self._pending = [change for change in self._pending if change.source not in discarded]
        self.remove_delivered_files()

    def remove_delivered_files(self) -> None:
        paths, self._temporary_paths = self._temporary_paths, []
        for path in reversed(paths):
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if path in self._stub_paths and stat.S_ISREG(status.st_mode):
                    self._restore_stub(path, status)
                else:
                    (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path)
        for directory in {os.path.dirname(path) for path in paths} & self._entries.keys():
            os.utime(directory, ns=(_SCANNED_TIME_NS, _SCANNED_TIME_NS))

    def _restore_stub(self, path: str, status: os.stat_result) -> None:
        create_stub(path, status.st_size)
        self._workspace.stub_sizes[path] = status.st_size
        self._entries[os.path.dirname(path)][os.path.basename(path)] = status.st_ino

    def _list_changed_stubs(self, opened_paths: dict[str, OpenedFile]) -> list[str]:
        """Return the changed stubs, and record each change in `opened_paths`. Raise if one was
        read.
        """
        stub_sizes, changed_paths = self._workspace.stub_sizes, []
        for path, size_bytes in list(stub_sizes.items()):
            state = inspect_stub(path, size_bytes)
            if state == "read":
                create_stub(path, size_bytes)
                raise UsageError(
                    f"A task read {self._get_launcher_path(path)} on a Worker that does not have "
                    "it. Declare it as a spits.Input (--input for spits exec), or update it in "
                    "commit()."
                )
            if state != "unchanged":
                del stub_sizes[path]
            if state in ("appended", "replaced"):
                is_append = state == "appended" or (
                    path in opened_paths and opened_paths[path].is_append
                )
                opened_paths[path] = OpenedFile(is_append, size_bytes if is_append else 0, 0)
                changed_paths.append(path)
        return changed_paths

    def _keep_directory(self, directory: str) -> None:
        with os.scandir(directory) as entries:
            self._entries[directory] = {entry.name: entry.inode() for entry in entries}
        os.utime(directory, ns=(_SCANNED_TIME_NS, _SCANNED_TIME_NS))

    def _iter_new_paths(self, keep_files: bool) -> Iterator[str]:
        """Yield a directory before its content."""
        for directory, known_inodes in list(self._entries.items()):
            stamp = _read_stamp(directory)
            if stamp is None or stamp[1] == _SCANNED_TIME_NS:
                continue
            os.utime(directory, ns=(_SCANNED_TIME_NS, _SCANNED_TIME_NS))
            with os.scandir(directory) as entries:
                new_entries = [e for e in entries if known_inodes.get(e.name) != e.inode()]
            for entry in new_entries:
                if entry.path in self._entries:  # deleted and made again
                    continue
                yield entry.path
                if not entry.is_dir(follow_symlinks=False):
                    continue
                for parent, subdirectories, files in os.walk(entry.path):
                    yield from (os.path.join(parent, name) for name in (*subdirectories, *files))
                    if keep_files:
                        self._keep_directory(parent)
            if keep_files:
                self._keep_directory(directory)

    def _is_stranded(self, path: str) -> bool:
        """Return True for a file at an absolute path that is the launcher's, but not shared."""
        if self._is_launcher_host or path.startswith(f"{self._root}/") or not os.path.isfile(path):
            return False
        is_internal = "/." in path or "/site-packages/" in path or "/__pycache__/" in path
        return not is_internal and self._workspace.is_private(Path(path))

    def _queue_files(
        self, paths: list[str], opened_paths: dict[str, OpenedFile], keep_files: bool
    ) -> None:
        open_inodes = _list_written_inodes()
        text_streams = [s for s in self._tracker.list_open_files() if _is_plain_text(s)]
        text_inodes = {os.fstat(stream.fileno()).st_ino for stream in text_streams}
        opened_by_inode = {opened.inode: opened for opened in opened_paths.values()}
        for path in dict.fromkeys([*paths, *self._stream_offsets]):
            try:
                status = os.lstat(path)
            except FileNotFoundError:
                self._stream_offsets.pop(path, None)
                continue
            opened = opened_paths.get(path) or opened_by_inode.get(status.st_ino)
            is_open = status.st_ino in open_inodes and stat.S_ISREG(status.st_mode)
            if is_open and status.st_ino not in text_inodes:
                raise JobFailed(
                    f"{self._get_launcher_path(path)} is still open for writing at the end of a "
                    "task, on a Worker that does not share the launcher's directory. Only a text "
                    "file can be delivered while it is open: close it in each task, or write it "
                    "in commit()."
                )
            if is_open or path in self._stream_offsets:
                self._queue_stream(path, status, opened, is_open)
                continue
            self._queue_closed_file(path, status, opened)
            if (keep_files or path in self._kept_files) and stat.S_ISREG(status.st_mode):
                self._kept_files[path] = status.st_size, status.st_mtime_ns
            elif not keep_files and path.startswith(f"{self._root}/"):
                self._temporary_paths.append(path)

    def _queue_stream(
        self, path: str, status: os.stat_result, opened: OpenedFile | None, is_open: bool
    ) -> None:
        is_new = path not in self._stream_offsets or (opened is not None and not opened.is_append)
        if is_new:
            is_append, offset = (opened.is_append, opened.initial_size) if opened else (False, 0)
        else:
            is_append, offset = self._stream_offsets[path]
        if status.st_size > offset or is_new:
            self._queue_change(path, "append" if is_append else "extend", status, offset)
        self._stream_offsets[path] = is_append, status.st_size
        if not is_open:
            del self._stream_offsets[path]
            self._kept_files[path] = status.st_size, status.st_mtime_ns
        if (known_inodes := self._entries.get(os.path.dirname(path))) is not None:
            known_inodes[os.path.basename(path)] = status.st_ino

    def _queue_closed_file(
        self, path: str, status: os.stat_result, opened: OpenedFile | None
    ) -> None:
        if stat.S_ISDIR(status.st_mode):
            self._queue_change(path, "directory", status)
        elif stat.S_ISLNK(status.st_mode):
            self._queue_change(path, "link", status)
        elif opened and opened.is_append:
            self._queue_change(path, "append", status, opened.initial_size)
        elif stat.S_ISREG(status.st_mode):
            self._queue_change(
                path, "replace" if opened or path in self._kept_files else "create", status
            )

    def _queue_change(
        self,
        path: str,
        kind: Literal["append", "create", "directory", "extend", "link", "replace"],
        status: os.stat_result,
        offset: int = 0,
    ) -> None:
        launcher_path = self._get_launcher_path(path)
        link_target = self._get_launcher_path(os.readlink(path)) if kind == "link" else ""
        change = FileChange(
            kind=kind,
            path=os.fsencode(launcher_path),
            blob=os.urandom(12).hex(),
            size=0 if kind in ("directory", "link") else status.st_size - offset,
            offset=offset,
            mode=stat.S_IMODE(status.st_mode),
            link_target=os.fsencode(link_target),
        )
        self._pending.append(PendingChange(change, path, offset))

    def _get_launcher_path(self, path: str) -> str:
        return path.removeprefix(self._root) if path.startswith(f"{self._root}/") else path


def _read_stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _is_plain_text(stream: io.IOBase) -> bool:
    buffer = getattr(stream, "buffer", None)
    return isinstance(getattr(buffer, "raw", None), io.FileIO)


def _list_written_inodes() -> set[int]:
    """Return the regular files that this process has open for writing, also from C code."""
    inodes = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed again
            status = os.fstat(descriptor)
            is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            if is_writable and stat.S_ISREG(status.st_mode) and status.st_nlink:
                inodes.add(status.st_ino)
    return inodes
