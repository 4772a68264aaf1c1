"""The interface of the object storage through which a cloud run exchanges files."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

_MAX_CONCURRENT_TRANSFERS = 8


@dataclass(frozen=True)
class ObjectInfo:
    key: str
    size_bytes: int
    modified_at: float
    """Unix time."""


class ObjectStore(Protocol):
    """One bucket of objects.

    Writes are atomic, and visible to every later read and listing. All methods are thread-safe,
    and raise `ProviderError` if the service fails.
    """

    def get_url(self, key: str) -> str: ...

    def list_objects(self, prefix: str) -> Iterator[ObjectInfo]:
        """Yield the objects whose keys start with `prefix`, sorted by key."""

    def list_relative(self, path: str) -> dict[str, ObjectInfo]:
        """Return the objects in the directory `path`, by their relative paths.

        If `path` is itself the key of an object, return only that, with the relative path "".
        A key that would lead outside the directory is an error.
        """

    def read_if_exists(self, key: str) -> bytes | None: ...

    def read_object(self, key: str) -> bytes:
        """Return the content of `key`. A missing object is an error."""

    def iter_chunks(self, key: str) -> Iterator[bytes]: ...

    def put_object(self, key: str, content: bytes) -> None: ...

    def put_if_absent(self, key: str, content: bytes) -> bool:
        """Create `key` atomically. Return False if it exists with a different content."""

    def delete_objects(self, keys: Iterable[str]) -> None: ...

    def upload_file(self, path: Path, key: str) -> None: ...

    def download_file(self, key: str, path: Path, mtime_ns: int) -> None:
        """Download `key` to `path`, creating its parents. `path` appears only when complete."""


def run_in_threads[Item](transfer: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call `transfer` on all items concurrently. An error cancels the calls not yet started."""
    pool = ThreadPoolExecutor(_MAX_CONCURRENT_TRANSFERS)
    try:
        list(pool.map(transfer, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
