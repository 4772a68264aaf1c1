"""The journal: the Committer's log of results, locked by one Committer at a time."""

import os
from pathlib import Path

import msgspec

from spits.errors import UsageError
from spits.store.documents import JOURNAL_UPGRADES, read_document
from spits.store.file_io import lock_file, replace_file, sync_path
from spits.store.segments import SegmentLog
from spits.wire.messages import CommitterInfo


class _JournalMetadata(msgspec.Struct, rename={"run_id": "run", "epoch": "openings"}):
    """The content of journal.json."""

    format: int
    run_id: str
    id: str
    epoch: int
    """Incremented each time the journal is opened."""


class Journal(SegmentLog):
    def __init__(self, directory: Path, run_id: str) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        sync_path(directory.parent)
        lock = lock_file(directory / "lock")
        if lock is None:
            raise UsageError(f"{directory} is in use by another Committer.")
        self._lock = lock
        path = directory / "journal.json"
        metadata = _JournalMetadata(len(JOURNAL_UPGRADES) + 1, run_id, os.urandom(8).hex(), 0)
        if path.exists():
            metadata = read_document(path, _JournalMetadata, JOURNAL_UPGRADES)
        if metadata.run_id != run_id:
            lock.close()
            raise UsageError(f"{directory} holds the journal of another run. Use another --dir.")
        metadata.epoch += 1
        replace_file(path, msgspec.json.encode(metadata))
        self.committer_info = CommitterInfo(metadata.id, metadata.epoch)
        super().__init__(directory)

    def release(self) -> None:
        """Close the current segment and release the lock."""
        self.close()
        self._lock.close()
