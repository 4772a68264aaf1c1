"""Atomic file replacement, `fsync` and lock files."""

import fcntl
import os
from pathlib import Path
from typing import IO

from spits.file_lock import acquire_exclusive_lock
from spits.processes import close_in_forked_children


def open_private(path: str, flags: int) -> int:
    """Create a file that only its owner can read. Use it as the `opener` of `open`."""
    return os.open(path, flags, 0o600)


def replace_file(path: Path, content: bytes, durable: bool = True) -> None:
    """Atomically replace `path` with a file that only its owner can read.

    If `durable`, the file and its directory are synced.
    """
    partial_path = path.with_name(f"{path.name}.partial")
    try:
        with open(partial_path, "wb", opener=open_private) as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
    if durable:
        sync_path(path.parent)


def sync_path(path: Path | str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def lock_file(path: Path, timeout_seconds: float = 1.5) -> IO[bytes] | None:
    """Lock `path` until the returned file is closed or this process exits.

    Returns None if it is still locked after `timeout_seconds`. The wait covers a holder that has
    just been killed, and a concurrent `is_locked`.
    """
    file = open(path, "ab", opener=open_private)  # noqa: SIM115
    close_in_forked_children(file)
    if acquire_exclusive_lock(file.fileno(), timeout_seconds):
        return file
    file.close()
    return None


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
