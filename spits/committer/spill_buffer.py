"""Holds uncommitted results: in memory up to `_MAX_MEMORY_BYTES`, and on disk beyond that."""

import os
import tempfile
import weakref
from collections import deque
from pathlib import Path

from spits.committer.commit_queue import MAX_QUEUED_BYTES, CommitBatch
from spits.serialization import EncodedValue, decode_batch
from spits.wire.messages import FileChange
from spits.wire.sockets import Frames

_MAX_MEMORY_BYTES = 4 * MAX_QUEUED_BYTES
"""It leaves space for the results that are in flight when backpressure starts."""
_SPILL_FILE_BYTES = 256 * 2**20
_SMALL_FRAME_BYTES = 2**16


class _SpillFile:
    """An anonymous file, which is deleted when the last result in it has been committed."""

    def __init__(self, directory: Path | None) -> None:
        self.file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class BufferedBatch:
    def __init__(self, frames: Frames, files: list[FileChange] | None = None) -> None:
        self.files = files
        self.size_bytes = sum(map(len, frames))
        # A small frame would pin the whole buffer that ZeroMQ received it in.
        self._frames: Frames = [
            bytes(frame) if len(frame) < _SMALL_FRAME_BYTES else frame for frame in frames
        ]
        self._spill_location: tuple[_SpillFile, int, list[int]] | None = None

    def read_frames(self) -> Frames:
        # Read `_frames` first: the other thread clears it only after setting `_spill_location`.
        frames = self._frames
        if frames or self._spill_location is None:
            return frames
        spill_file, offset, sizes = self._spill_location
        frames = [bytearray(size) for size in sizes]
        for frame in frames:
            offset += os.preadv(spill_file.file.fileno(), [frame], offset)
        return frames

    def spill_frames(self, spill_file: _SpillFile) -> None:
        offset = spill_file.file.tell()
        spill_file.file.writelines(self._frames)
        spill_file.file.flush()
        self._spill_location = (spill_file, offset, list(map(len, self._frames)))
        self._frames = ()


class SpillBuffer:
    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._memory_bytes = 0
        self._freed_sizes: deque[int] = deque()
        self._spill_file: _SpillFile | None = None

    def add_batch(self, batch: BufferedBatch) -> None:
        while self._freed_sizes:
            self._memory_bytes -= self._freed_sizes.popleft()
        if self._memory_bytes < _MAX_MEMORY_BYTES:
            self._memory_bytes += batch.size_bytes
            weakref.finalize(batch, self._freed_sizes.append, batch.size_bytes)
            return
        if self._spill_file is None or self._spill_file.file.tell() > _SPILL_FILE_BYTES:
            self._spill_file = _SpillFile(self._directory)
        batch.spill_frames(self._spill_file)


def read_batch(commit: CommitBatch) -> tuple[list[EncodedValue], list[EncodedValue]]:
    """Return the encoded tasks and results of `commit`. For `spits.map`, there are no tasks."""
    task_frame, *result_frames = commit.record.content.read_frames()
    first_id = commit.record.id_range[0]
    part = slice(commit.id_range[0] - first_id, commit.id_range[1] - first_id)
    encoded_tasks = decode_batch([task_frame])[part] if len(task_frame) else []
    return encoded_tasks, decode_batch(result_frames)[part]
