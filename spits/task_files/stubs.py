"""Stubs in a workspace for the launcher's files that were not declared as inputs.

A stub has the file's name and size, and none of its content. So a task sees that the file exists,
and the slot sees whether the task has replaced it, appended to it, or read it, which is an error.
"""

import os
from pathlib import Path
from typing import Literal

_MARKER = b"\xf5\xc0SPITS: this file was not declared as an input\xf5\xc0"
_STUB_MTIME_NS = 10**18
"""A stub's mtime. Its access time is earlier, so that `relatime` records a read."""

type StubState = Literal["appended", "deleted", "read", "replaced", "unchanged"]


def create_stub(path: Path | str, size_bytes: int) -> None:
    """Create a stub as a sparse file, which takes one block."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        os.write(descriptor, _MARKER[:size_bytes])
        os.ftruncate(descriptor, size_bytes)
        os.utime(descriptor, ns=(0, _STUB_MTIME_NS))
    finally:
        os.close(descriptor)


def inspect_stub(path: str, size_bytes: int) -> StubState:
    try:
        status = os.stat(path)
    except OSError:
        return "deleted"
    if status.st_mtime_ns == _STUB_MTIME_NS:
        return "read" if status.st_atime_ns and size_bytes else "unchanged"
    with open(path, "rb") as file:
        head = file.read(min(size_bytes, len(_MARKER)))
    if not size_bytes or head != _MARKER[:size_bytes] or status.st_size < size_bytes:
        return "replaced"
    return "read" if status.st_atime_ns else "appended"


def supports_access_times(directory: Path) -> bool:
    """Return False on a file system without access times, where a stub could be read unnoticed."""
    create_stub(path := directory / ".spits-access-probe", 1)
    path.read_bytes()
    has_access_time = path.stat().st_atime_ns != 0
    path.unlink()
    return has_access_time
