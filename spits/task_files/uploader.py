"""Streams a task's files from its slot to the Committer, in bounded memory."""

import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from spits.task_files.collector import PendingChange
from spits.wire.credentials import KeyPair
from spits.wire.messages import BlobChunk, BlobChunkStored, FileChange, SocketAddress
from spits.wire.sockets import ClientSocket

_CHUNK_BYTES = 2**20
_MAX_CHUNKS_IN_FLIGHT = 8
_POLL_MILLISECONDS = 100
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 5.0, 60.0


class FileUploader:
    def __init__(
        self, client_key: KeyPair, poll_address: Callable[[], SocketAddress | None]
    ) -> None:
        """`poll_address` returns the Committer's latest address. It is called while uploading."""
        self._client_key = client_key
        self._poll_address = poll_address
        self._connection: ClientSocket | None = None

    def upload_files(self, pending_changes: list[PendingChange]) -> list[FileChange]:
        """Return the changes with their checksums, once the Committer has all their content.

        It keeps trying through an outage. The Worker ends the slot if it gives the run up.
        """
        changes: list[FileChange] = []
        chunks = _iter_chunks(pending_changes, changes)
        in_flight: dict[BlobChunk, bytes] = {}
        retry_seconds = _FIRST_RETRY_SECONDS
        retry_due = time.monotonic() + retry_seconds
        while True:
            is_new_connection = self._connect_socket()
            if not (connection := self._connection):
                time.sleep(_POLL_MILLISECONDS / 1000)
                continue
            if is_new_connection or time.monotonic() > retry_due:
                retry_seconds = min(2 * retry_seconds, _MAX_RETRY_SECONDS)
                retry_due = time.monotonic() + retry_seconds
                for chunk, data in in_flight.items():
                    connection.send_message(chunk, [data])
            while len(in_flight) < _MAX_CHUNKS_IN_FLIGHT and (next_chunk := next(chunks, None)):
                chunk, in_flight[chunk] = next_chunk
                connection.send_message(chunk, [in_flight[chunk]])
            if not in_flight:
                return changes
            connection.socket.poll(_POLL_MILLISECONDS)
            for message, _ in connection.receive_messages():
                if isinstance(message, BlobChunkStored):
                    in_flight.pop(message.chunk, None)
                    retry_due = time.monotonic() + retry_seconds

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _connect_socket(self) -> bool:
        address = self._poll_address()
        if address is None or (self._connection and self._connection.address == address):
            return False
        self.close()
        self._connection = ClientSocket(address, self._client_key)
        return True


def _iter_chunks(
    pending_changes: list[PendingChange], changes: list[FileChange]
) -> Iterator[tuple[BlobChunk, bytes]]:
    """Yield the chunks of each change's blob.

    Also appends each change to `changes` once it is read. Every change has a blob.
    """
    for change, source, source_offset in pending_changes:
        checksum = position = 0
        if not change.size:
            yield BlobChunk(change.blob, 0), b""
        else:
            with open(source, "rb") as file:
                file.seek(source_offset)
                while data := file.read(min(_CHUNK_BYTES, change.size - position)):
                    yield BlobChunk(change.blob, position), data
                    checksum, position = crc32(data, checksum), position + len(data)
        changes.append(replace(change, size=position, checksum=checksum))
