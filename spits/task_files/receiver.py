"""In the Committer: stores the files that remote tasks wrote, and publishes accepted ones.

A blob is uploaded to `incoming/`, moves to `files/` when its task's result is journalled, and
leaves there when it is published. So a resume publishes exactly those that remain.
"""

import logging
import os
import shutil
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from spits.errors import JobFailed
from spits.store.file_io import sync_path
from spits.wire.messages import BlobChunk, FileChange

BLOB_DIRECTORY_NAME = "files"

_READ_CHUNK_BYTES = 2**20
_SYNC_INTERVAL_BYTES = 64 * 2**20
_log = logging.getLogger("spits")


class FileReceiver:
    def __init__(self, run_directory: Path, run_id: str, retains_blobs: bool) -> None:
        """With `retains_blobs`, published blobs stay, for a resume on a host with an empty disk."""
        self._incoming_directory = run_directory / "incoming"
        self._accepted_directory = run_directory / BLOB_DIRECTORY_NAME
        self._run_id = run_id
        self._retains_blobs = retains_blobs
        self._unpublished: list[FileChange] = []
        self._creators: dict[bytes, tuple[int, int, int]] = {}
        """The task, size and checksum of each file that was not written through `open`."""
        self._umask = _read_umask()

    def store_chunk(self, chunk: BlobChunk, data: bytes | memoryview) -> None:
        self._incoming_directory.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(self._incoming_directory / chunk.blob, os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as file:
            file.seek(chunk.offset)
            file.write(data)
            if chunk.offset and chunk.offset % _SYNC_INTERVAL_BYTES == 0:
                os.fsync(descriptor)  # so that the last sync delays no heartbeat

    def accept_changes(self, changes: list[FileChange], task_index: int) -> bool:
        """Make an accepted attempt's blobs durable. Return False if one is missing or damaged."""
        if not all(map(self._is_complete, changes)):
            return False
        self._check_conflicts(changes, task_index)
        self._accepted_directory.mkdir(mode=0o700, exist_ok=True)
        for change in changes:
            if change.size:
                sync_path(self._incoming_directory / change.blob)
            (self._incoming_directory / change.blob).replace(self._accepted_directory / change.blob)
        sync_path(self._accepted_directory)
        self._unpublished += changes
        return True

    def discard_changes(self, changes: list[FileChange]) -> None:
        """Delete a rejected attempt's blobs.

        An `extend` change is still applied, because the offsets of later ones depend on it.
        """
        for change in changes:
            if change.kind == "extend" and self._is_complete(change):
                self._publish_change(change, self._incoming_directory / change.blob)
            (self._incoming_directory / change.blob).unlink(missing_ok=True)

    def replay_changes(self, changes: list[FileChange], task_index: int) -> None:
        self._check_conflicts(changes, task_index)
        self._unpublished += [
            change for change in changes if (self._accepted_directory / change.blob).exists()
        ]
        self.publish_changes()

    def publish_changes(self) -> None:
        """Publish what was accepted, now that the journal holds its results."""
        changes, self._unpublished = self._unpublished, []
        for change in changes:
            self._publish_change(change, self._accepted_directory / change.blob)
        for directory in {os.path.dirname(change.path) for change in changes}:
            sync_path(os.fsdecode(directory))
        for change in () if self._retains_blobs else changes:
            (self._accepted_directory / change.blob).unlink(missing_ok=True)

    def remove_incoming(self) -> None:
        shutil.rmtree(self._incoming_directory, ignore_errors=True)

    def _is_complete(self, change: FileChange) -> bool:
        return (
            _read_checksum(self._incoming_directory / change.blob, change.size) == change.checksum
        )

    def _check_conflicts(self, changes: list[FileChange], task_index: int) -> None:
        """Raise JobFailed if two tasks created one path with different content.

        A subprocess or library may have appended to the file, or updated it like a database.
        """
        for change in (change for change in changes if change.kind == "create"):
            creator = task_index, change.size, change.checksum
            first_creator = self._creators.setdefault(change.path, creator)
            if first_creator[0] != task_index and first_creator[1:] != creator[1:]:
                raise JobFailed(
                    f"Tasks {first_creator[0]} and {task_index} both wrote "
                    f"{os.fsdecode(change.path)} on Workers that do not share its directory, and "
                    "the two versions cannot be merged. Give each task its own file, or write it "
                    "in commit()."
                )

    def _publish_change(self, change: FileChange, blob: Path) -> None:
        target = Path(os.fsdecode(change.path))
        target.parent.mkdir(parents=True, exist_ok=True)
        if change.kind == "directory":
            target.mkdir(exist_ok=True)
        elif change.kind in ("append", "extend"):
            self._append_or_extend_file(change, blob, target)
        else:
            self._replace_file(change, blob, target)

    def _append_or_extend_file(self, change: FileChange, blob: Path, target: Path) -> None:
        mode = "ab" if change.kind == "append" else "r+b" if change.offset else "wb"
        target.touch()
        with blob.open("rb") as source, target.open(mode) as file:
            if change.kind == "extend":
                file.seek(change.offset)
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
        if not self._retains_blobs:
            blob.unlink()  # at once, as a resume would append it again

    def _replace_file(self, change: FileChange, blob: Path, target: Path) -> None:
        if change.kind == "create":
            self._back_up_existing_file(change, target)
        partial = target.with_name(f".spits-{change.blob}")
        partial.unlink(missing_ok=True)
        try:
            if change.kind == "link":
                partial.symlink_to(os.fsdecode(change.link_target))
            else:
                self._copy_blob(blob, partial)
                partial.chmod(change.mode & ~self._umask)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def _copy_blob(self, blob: Path, path: Path) -> None:
        """Hard-link or copy `blob` to `path`.

        A retained blob is not linked, since a later change to the file would change it too.
        """
        if not self._retains_blobs:
            try:
                path.hardlink_to(blob)
            except OSError:  # another file system
                pass
            else:
                return
        shutil.copyfile(blob, path)
        sync_path(path)

    def _back_up_existing_file(self, change: FileChange, target: Path) -> None:
        """Rename `target` to NAME.before-RUN_ID if its content differs from `change`.

        The task could not see that file, and may have meant to add to it.
        """
        if not target.is_file() or _read_checksum(target, change.size) == change.checksum:
            return
        backup = target.with_name(f"{target.name}.before-{self._run_id}")
        if not backup.exists():
            target.rename(backup)
            _log.warning(
                "A remote task overwrote %s. The previous file was renamed to %s.", target, backup
            )


def _read_checksum(path: Path, expected_size: int) -> int | None:
    """Return None if the file is missing or has another size."""
    if not path.is_file() or path.stat().st_size != expected_size:
        return None
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(_READ_CHUNK_BYTES):
            checksum = crc32(data, checksum)
    return checksum


def _read_umask() -> int:
    os.umask(umask := os.umask(0o077))
    return umask
