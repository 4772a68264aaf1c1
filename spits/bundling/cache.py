"""The cache of inputs and code that were transferred to this host."""

import contextlib
import fcntl
import functools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_RETENTION_SECONDS = 7 * 86400
_SCRATCH_PREFIX = "workspaces-"


def get_cache_root() -> Path:
    if directory := os.environ.get("SPITS_CACHE"):
        return Path(directory).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "spits")


@contextlib.contextmanager
def lock_cache_entry(name: str) -> Iterator[Path]:
    """Yield an entry's directory under an exclusive lock. It is not evicted while this process
    lives.
    """
    root = get_cache_root()
    (root / "entries").mkdir(mode=0o700, parents=True, exist_ok=True)
    entry = root / "entries" / name
    with (root / "lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if entry.exists():
            os.utime(entry)
        print(name, file=_open_claims_file(root), flush=True)
        (entry / "data").mkdir(parents=True, exist_ok=True)
    with (entry / "filling").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield entry / "data"


def create_scratch_directory() -> Path:
    """Return a new entry's directory. If this process leaves it behind, the next one removes it."""
    with lock_cache_entry(f"{_SCRATCH_PREFIX}{os.urandom(8).hex()}") as directory:
        return directory.resolve()


@functools.cache
def _open_claims_file(root: Path) -> IO[str]:
    """Open the locked file that lists this process's entries.

    A lock on each entry would need thousands of descriptors for some jobs.
    """
    (root / "claims").mkdir(mode=0o700, exist_ok=True)
    _evict_unused_entries(root)
    claims = (root / "claims" / os.urandom(8).hex()).open("x")
    fcntl.flock(claims, fcntl.LOCK_SH)
    return claims


def _evict_unused_entries(root: Path) -> None:
    claimed_names = set()
    for path in (root / "claims").iterdir():
        with path.open("r+") as claims:
            try:
                fcntl.flock(claims, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                claimed_names.update(claims.read().split())
    for entry in (root / "entries").iterdir():
        if entry.name in claimed_names:
            continue
        is_scratch = entry.name.startswith(_SCRATCH_PREFIX)
        if is_scratch or time.time() - entry.stat().st_mtime > _RETENTION_SECONDS:
            shutil.rmtree(entry, ignore_errors=True)
