"""An append-only log in numbered, checksummed segment files.

A record is a prefix (magic, the header's length, the header's CRC-32), a MessagePack header, and
the frames that the header lists. Each `SegmentLog` instance writes to a new segment, so a closed
segment never changes, and a record torn by a crash is read as the end of its segment.
"""

import contextlib
import logging
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec
from zlib_ng.zlib_ng import crc32

from spits.id_ranges import IdRange
from spits.store.file_io import open_private, sync_path
from spits.wire.messages import FileChange

_PREFIX = struct.Struct("<4sII")
_MAGIC = b"SPJ1"
_SEGMENT_BYTES = 256 * 2**20
_LARGE_RECORD_BYTES = 2**20
_log = logging.getLogger("spits")


class _RecordHeader(msgspec.Struct, array_like=True, omit_defaults=True):
    id_range: IdRange
    units: list[float] | None
    sizes: list[int]
    crc: int
    files: list[FileChange] | None = None


class SegmentRecord(msgspec.Struct, frozen=True):
    id_range: IdRange
    units: list[float] | None
    frames: Sequence[Any]
    files: list[FileChange] | None = None


class SegmentLog:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._existing_segments = sorted(directory.glob("[0-9]" * 8 + ".seg"))
        self._segment_number = (
            int(self._existing_segments[-1].stem) if self._existing_segments else 0
        )
        self._file: IO[bytes] | None = None

    def iter_records(self) -> Iterator[SegmentRecord]:
        """Yield the intact records of the segments that existed when this log was opened.

        Each segment is synced first, so every yielded record is durable.
        """
        for path in self._existing_segments:
            sync_path(path)
            with path.open("rb") as file:
                yield from _read_segment(file)

    def append_record(self, record: SegmentRecord) -> None:
        if self._file is None or self._file.tell() > _SEGMENT_BYTES:
            self._file = self._open_next_segment()
        sizes = [len(frame) for frame in record.frames]
        header = msgspec.msgpack.encode(
            _RecordHeader(
                record.id_range, record.units, sizes, _compute_crc(record.frames), record.files
            )
        )
        prefix = _PREFIX.pack(_MAGIC, len(header), crc32(header))
        self._file.writelines([prefix, header, *record.frames])
        self._file.flush()
        if sum(sizes) > _LARGE_RECORD_BYTES and sys.platform == "linux":
            # This starts writeback while the next record arrives, and limits page cache use.
            os.posix_fadvise(self._file.fileno(), 0, self._file.tell(), os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # only unsynced data can be lost
                self._file.close()
            self._file = None

    def _open_next_segment(self) -> IO[bytes]:
        self.sync()
        self.close()
        self._segment_number += 1
        self.directory.mkdir(mode=0o700, exist_ok=True)
        path = self.directory / f"{self._segment_number:08}.seg"
        file = open(path, "xb", opener=open_private)  # noqa: SIM115
        sync_path(self.directory)
        sync_path(self.directory.parent)
        return file


def sync_last_segment(directory: Path) -> None:
    """Sync what another process has appended to the log in `directory`, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        sync_path(directory / max(os.listdir(directory), default=""))


def _read_segment(file: IO[bytes]) -> Iterator[SegmentRecord]:
    file_size = os.fstat(file.fileno()).st_size
    while len(prefix := file.read(_PREFIX.size)) == _PREFIX.size:
        magic, header_size, crc = _PREFIX.unpack(prefix)
        if magic == _MAGIC and header_size > file_size - file.tell():
            return
        encoded_header = file.read(header_size) if magic == _MAGIC else b""
        if not encoded_header or crc32(encoded_header) != crc:
            _log.warning("%s is damaged. The tasks of its remaining records run again.", file.name)
            return
        header = msgspec.msgpack.decode(encoded_header, type=_RecordHeader)
        if sum(header.sizes) > file_size - file.tell():
            return
        # Writable, so that a replayed array is mutable, like one received from a Worker.
        frames = [bytearray(size) for size in header.sizes]
        for frame in frames:
            file.readinto(frame)  # type: ignore[attr-defined]
        if _compute_crc(frames) == header.crc:
            yield SegmentRecord(header.id_range, header.units, frames, header.files)
        else:
            _log.warning("%s has a damaged record. Its tasks run again.", file.name)


def _compute_crc(frames: Sequence[Any]) -> int:
    crc = 0
    for frame in frames:
        crc = crc32(frame, crc)
    return crc
