"""Text files that a module opens for writing on import, and each import would truncate.

The launcher's stream is flushed and switched to appending. In the other processes, what the import
itself writes is dropped, and the stream then appends to the same file.
"""

import fcntl
import io
import os
from collections.abc import Iterable
from typing import Any


def share_open_streams(values: Iterable[Any]) -> list[bytes]:
    """In the launcher: prepare the open text files among `values`, and return their paths."""
    paths = []
    for value in values:
        if type(value) is not io.TextIOWrapper or value.closed:
            continue
        if isinstance(value.name, str) and "w" in getattr(value, "mode", "") and value.fileno() > 2:
            value.flush()
            fcntl.fcntl(value, fcntl.F_SETFL, fcntl.fcntl(value, fcntl.F_GETFL) | os.O_APPEND)
            paths.append(os.fsencode(os.path.abspath(value.name)))
    return paths


def open_null_device(path: str, flags: int) -> int:
    """Open the null device. As an `opener`, it gives a stream that keeps the name `path`."""
    return os.open(os.devnull, os.O_RDWR)


def attach_for_appending(stream: Any, path: str) -> None:
    """Point a stream from `open_null_device` at the end of `path`."""
    stream.flush()
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    os.dup2(descriptor, stream.fileno(), inheritable=False)
    os.close(descriptor)
