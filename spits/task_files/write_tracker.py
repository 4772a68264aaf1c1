"""Tracks the files that the job's code opens for writing, so that none is left unflushed."""

import builtins
import contextlib
import gc
import io
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from spits.bundling.reconstructors import get_module_attribute
from spits.store.file_io import sync_path
from spits.task_files.import_streams import attach_for_appending, open_null_device

_open = builtins.open


class OpenedFile(NamedTuple):
    is_append: bool
    initial_size: int
    inode: int
    """By which the file is recognized after a rename."""


class WriteTracker:
    """Replaces `open`. An audit hook would also slow `id()` and every other audited call."""

    __name__ = __qualname__ = "open"

    def __init__(self) -> None:
        self.opened_paths: dict[str, OpenedFile] = {}
        """Since the last `take_opened_paths`."""
        self.open_files: weakref.WeakSet[Any] = weakref.WeakSet()
        self.before_open: Callable[[str], None] | None = None
        self.ignored_thread: int | None = None
        """A thread that runs none of the job's code."""
        self._missed_path: str | None = None
        self._shared_paths: set[str] = set()
        self._detached_streams: list[tuple[Any, str]] = []
        self._searched_files: weakref.WeakSet[Any] = weakref.WeakSet()
        self._finalizer_error: OSError | None = None
        self._report_unraisable = sys.unraisablehook

    def install(self) -> None:
        builtins.open = io.open = self
        sys.unraisablehook = self._record_unraisable

    def __reduce__(self) -> tuple[Any, ...]:
        return get_module_attribute, ("builtins", "open")

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode in ("r", "rb", "rt") or threading.get_ident() == self.ignored_thread:
            return _open(file, mode, *args, **kwargs)
        path = None if isinstance(file, int) else os.path.abspath(os.fsdecode(file))
        if path and self.before_open:
            self.before_open(path)
        if path in self._shared_paths and "w" in mode:
            kwargs["opener"] = open_null_device
            stream = _open(file, mode, *args, **kwargs)
            self._detached_streams.append((stream, path))
            return stream
        if path and "r" in mode and not os.path.exists(path):
            self._missed_path = path
        stream = _open(file, mode, *args, **kwargs)
        # As `zipfile` does for mode "a": it meant to update the file, so this is no replacement.
        self._add_stream(
            stream, None if path == self._missed_path and self.before_open else path, "a" in mode
        )
        return stream

    @contextlib.contextmanager
    def protect_files(self, paths: Iterable[str]) -> Iterator[None]:
        """Keep the enclosed imports from truncating `paths`, which the launcher has open."""
        self._shared_paths = set(paths)
        try:
            yield
        finally:
            self._shared_paths = set()
            while self._detached_streams:
                stream, path = self._detached_streams.pop()
                if not stream.closed:
                    attach_for_appending(stream, path)
                    self._add_stream(stream, path, is_append=True)

    def _add_stream(self, stream: Any, path: str | None, is_append: bool) -> None:
        self.open_files.add(stream)
        status = os.fstat(stream.fileno())
        is_known = is_append and path in self.opened_paths
        if path and stat.S_ISREG(status.st_mode) and not is_known:
            self.opened_paths[path] = OpenedFile(is_append, status.st_size, status.st_ino)

    @property
    def has_writes(self) -> bool:
        return bool(self.opened_paths or self._finalizer_error or self.list_open_files())

    def list_open_files(self) -> list[Any]:
        return [stream for stream in self.open_files if _is_writable(stream)]

    def take_opened_paths(self) -> dict[str, OpenedFile]:
        opened_paths, self.opened_paths = self.opened_paths, {}
        return opened_paths

    def flush_files(self, sync: bool) -> None:
        """Flush every open file, and with `sync` make all that was written durable.

        Raises OSError also for a file that failed as the garbage collector closed it.
        """
        if any(stream not in self._searched_files for stream in self.list_open_files()):
            self._find_wrappers()
        streams = self.list_open_files()
        # Text goes through a compressor, and that through a buffer.
        for stream in sorted(streams, key=_get_layer):
            try:
                stream.flush()
                if sync and stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
                    os.fsync(stream.fileno())
            except ValueError:  # it has no descriptor, or another thread has closed it
                continue
            except OSError as error:
                raise OSError(error.errno, error.strerror, getattr(stream, "name", None)) from None
        if error_at_close := self._finalizer_error:
            self._finalizer_error = None
            raise error_at_close
        if sync:
            directories = {os.path.dirname(path) for path in self.opened_paths}
            for path in (*self.opened_paths, *directories):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    sync_path(path)

    def _find_wrappers(self) -> None:
        """Add the streams, such as a GzipFile, that buffer data for an open file."""
        descriptors = {_get_descriptor(stream) for stream in self.list_open_files()} - {None}
        is_stream: dict[type, bool] = {}
        for value in gc.get_objects():
            cls = type(value)
            if cls not in is_stream:
                is_stream[cls] = issubclass(cls, io.IOBase)
            if is_stream[cls] and _is_writable(value) and _get_descriptor(value) in descriptors:
                self.open_files.add(value)
        self._searched_files |= self.open_files

    def _record_unraisable(self, unraisable: Any) -> None:
        is_file = isinstance(unraisable.object, io.IOBase) or "file" in (unraisable.err_msg or "")
        if is_file and isinstance(error := unraisable.exc_value, OSError):
            self._finalizer_error = OSError(error.errno, error.strerror)
        else:
            self._report_unraisable(unraisable)


def _is_writable(stream: Any) -> bool:
    try:
        return not stream.closed and stream.writable()
    except Exception:  # detached, or a subclass that was never initialized
        return False


def _get_descriptor(stream: Any) -> int | None:
    try:
        return int(stream.fileno())
    except Exception:
        return None


def _get_layer(stream: Any) -> tuple[bool, bool, bool]:
    is_buffer = isinstance(stream, io.BufferedWriter | io.BufferedRandom)
    is_plain_buffer = is_buffer and isinstance(stream.raw, io.FileIO)
    return isinstance(stream, io.FileIO), is_plain_buffer, not isinstance(stream, io.TextIOBase)
