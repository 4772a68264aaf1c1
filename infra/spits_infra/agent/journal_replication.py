"""Replicates the head's run directory to the bucket, and restores it for a resume.

Segments are append-only, so each upload stores a segment's new bytes as an object named by their
offset. The blobs of the files that tasks wrote are immutable, and are uploaded once. The key pairs
are not replicated, as a resume generates new ones. Neither is the commit log: a new head has no
outputs, and must replay every commit.
"""

import threading
from collections import defaultdict
from pathlib import Path
from time import time_ns

from spits.task_files.receiver import BLOB_DIRECTORY_NAME
from spits_infra.object_store import ObjectInfo, ObjectStore, run_in_threads

# In upload order: run.json marks a valid run directory, so it follows the bundle that it requires
# and precedes every segment.
_METADATA_FILE_NAMES = ("job.msgpack", "run.json", "journal/journal.json", "tainted.txt")
_CHUNK_BYTES = 64 * 2**20


class RunDirectoryReplicator:
    def __init__(self, bucket: ObjectStore, key_prefix: str, run_directory: Path) -> None:
        self._bucket = bucket
        self._key_prefix = key_prefix
        self._run_directory = run_directory
        self._uploaded_mtimes_ns: dict[Path, int] = {}
        self._uploaded_segment_bytes: dict[Path, int] = {}
        self._uploaded_blobs: set[Path] = set()
        self._is_restored = False
        self._lock = threading.Lock()

    def restore_directory(self) -> None:
        """Download the run directory of the earlier attempts, if there is one."""
        chunks_by_name: dict[str, list[ObjectInfo]] = defaultdict(list)
        blob_paths = []
        for info in self._bucket.list_objects(self._key_prefix):
            name = info.key.removeprefix(self._key_prefix)
            if name.startswith(f"{BLOB_DIRECTORY_NAME}/"):
                blob_paths.append(self._run_directory / name)
            elif name in _METADATA_FILE_NAMES:
                chunks_by_name[name].append(info)
            else:
                segment_name = name.rpartition("/")[0]
                chunks_by_name[segment_name].append(info)
        if "run.json" in chunks_by_name:
            run_in_threads(
                lambda name: self._download_chunks(name, chunks_by_name[name]), chunks_by_name
            )
            run_in_threads(self._download_blob, blob_paths)
        self._is_restored = True

    def upload_changes(self) -> None:
        """Upload what has changed since the last call.

        It does nothing until the restore has succeeded, so that a partial directory never
        overwrites the complete replica.
        """
        with self._lock:
            if not (self._is_restored and (self._run_directory / "run.json").exists()):
                return
            for name in _METADATA_FILE_NAMES:
                self._upload_if_modified(self._run_directory / name)
            # The journal is measured first and uploaded last, so every result has its task.
            journal_sizes = self._get_segment_sizes("journal")
            task_log_sizes = self._get_segment_sizes("tasks")
            # A blob is written before the journal refers to it, so none that it needs is missed.
            blob_paths = set(self._run_directory.glob(f"{BLOB_DIRECTORY_NAME}/*"))
            run_in_threads(self._upload_blob, blob_paths - self._uploaded_blobs)
            for path, size_bytes in (task_log_sizes | journal_sizes).items():
                self._upload_segment_tail(path, size_bytes)

    def _get_segment_sizes(self, log_name: str) -> dict[Path, int]:
        paths = sorted(self._run_directory.glob(f"{log_name}/*.seg"))
        return {path: path.stat().st_size for path in paths}

    def _upload_if_modified(self, path: Path) -> None:
        if not path.exists():
            return
        mtime_ns = path.stat().st_mtime_ns
        if mtime_ns != self._uploaded_mtimes_ns.get(path):
            self._bucket.put_object(self._get_key(path), path.read_bytes())
            self._uploaded_mtimes_ns[path] = mtime_ns

    def _upload_blob(self, path: Path) -> None:
        self._bucket.upload_file(path, self._get_key(path))
        self._uploaded_blobs.add(path)

    def _download_blob(self, path: Path) -> None:
        self._bucket.download_file(self._get_key(path), path, time_ns())
        self._uploaded_blobs.add(path)

    def _upload_segment_tail(self, path: Path, size_bytes: int) -> None:
        while (offset := self._uploaded_segment_bytes.get(path, 0)) < size_bytes:
            with path.open("rb") as file:
                file.seek(offset)
                chunk = file.read(min(_CHUNK_BYTES, size_bytes - offset))
            self._bucket.put_object(f"{self._get_key(path)}/{offset:012}", chunk)
            self._uploaded_segment_bytes[path] = offset + len(chunk)

    def _download_chunks(self, name: str, chunks: list[ObjectInfo]) -> None:
        path = self._run_directory / name
        is_segment = path.suffix == ".seg"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for chunk in chunks:
                if is_segment:
                    file.seek(int(chunk.key.rpartition("/")[2]))
                file.write(self._bucket.read_object(chunk.key))
        if is_segment:
            self._uploaded_segment_bytes[path] = path.stat().st_size

    def _get_key(self, path: Path) -> str:
        return self._key_prefix + path.relative_to(self._run_directory).as_posix()
