"""Relays the job's log records from the head to the client's handlers, through the bucket.

The head's launcher appends length-prefixed records to a file. The agent uploads that file in
consecutively numbered chunks, which may end inside a record.
"""

import logging
import threading
from pathlib import Path

from spits.log_forwarding import forward_records, handle_record
from spits_infra.object_store import ObjectStore
from spits_infra.run_spec import ObjectKeys

_LENGTH_BYTES = 4
_CHUNK_BYTES = 8 * 2**20


def capture_records(path: Path) -> None:
    """Append to `path` the records of this process, and those that other roles forward to it."""
    file = path.open("ab", buffering=0)

    def append_record(record: bytes) -> None:
        file.write(len(record).to_bytes(_LENGTH_BYTES) + record)

    # Without a handler here, a forwarded record that its own process has handled would be dropped.
    logging.root.addHandler(logging.NullHandler())
    forward_records(append_record)


class RecordUploader:
    def __init__(self, bucket: ObjectStore, keys: ObjectKeys, path: Path) -> None:
        self._bucket = bucket
        self._keys = keys
        self._path = path
        self._chunk_index = 0
        self._offset = 0
        self._pending_chunk = b""
        """A retry must send the same bytes, as the client may have read the first upload."""
        self._lock = threading.Lock()

    def upload_records(self) -> None:
        if not self._path.exists():
            return
        with self._lock, self._path.open("rb") as file:
            while True:
                file.seek(self._offset)
                self._pending_chunk = self._pending_chunk or file.read(_CHUNK_BYTES)
                if not self._pending_chunk:
                    return
                self._bucket.put_object(
                    self._keys.get_log_records_key(self._chunk_index), self._pending_chunk
                )
                self._chunk_index += 1
                self._offset += len(self._pending_chunk)
                self._pending_chunk = b""


class RecordReader:
    def __init__(self, bucket: ObjectStore, keys: ObjectKeys) -> None:
        self._bucket = bucket
        self._keys = keys
        self._chunk_index = 0
        self._buffer = bytearray()

    def handle_new_records(self) -> None:
        """Pass the records that were uploaded since the last call to this process's loggers."""
        while chunk := self._bucket.read_if_exists(
            self._keys.get_log_records_key(self._chunk_index)
        ):
            self._chunk_index += 1
            self._buffer += chunk
            while record := self._pop_record():
                handle_record(record)

    def _pop_record(self) -> bytes | None:
        end = _LENGTH_BYTES + int.from_bytes(self._buffer[:_LENGTH_BYTES])
        if len(self._buffer) < end:
            return None
        record = bytes(self._buffer[_LENGTH_BYTES:end])
        del self._buffer[:end]
        return record
