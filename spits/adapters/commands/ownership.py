"""Which item of a run owns each file name in a local output directory."""

import contextlib
import fcntl
import json
import os
from pathlib import Path

from spits.store.file_io import replace_file


class OwnerRegistry:
    """A tree of claim files with the names of the outputs, each of which holds its owner.

    The tree is in the scratch directory that the Committer shares with Workers. Between launches
    its content is in `snapshot_path`, so that the output directory holds only outputs.
    """

    def __init__(self, scratch_directory: Path, snapshot_path: Path | None = None) -> None:
        self._open_directory = scratch_directory / "owners"
        self._closed_directory = scratch_directory / "owners.closed"
        self._snapshot_path = snapshot_path

    def is_open(self) -> bool:
        return self._open_directory.is_dir()

    def open(self) -> None:
        """Restore the claims of earlier launches, and then accept new ones."""
        if self.is_open():  # the previous Committer was killed
            return
        self._closed_directory.mkdir(parents=True, exist_ok=True)
        if self._snapshot_path and self._snapshot_path.exists():
            for name, owner in json.loads(self._snapshot_path.read_bytes()).items():
                claim_path = self._closed_directory / name
                claim_path.parent.mkdir(parents=True, exist_ok=True)
                claim_path.write_bytes(os.fsencode(owner))
        self._closed_directory.rename(self._open_directory)

    def close(self) -> None:
        """Reject new claims, and save the existing ones."""
        if not self.is_open():
            return
        self._open_directory.rename(self._closed_directory)
        if self._snapshot_path:
            owners = {
                str(path.relative_to(self._closed_directory)): os.fsdecode(path.read_bytes())
                for path in self._closed_directory.rglob("*")
                if path.is_file()
            }
            replace_file(self._snapshot_path, json.dumps(owners).encode())

    def claim_name(self, name: str, owner: str) -> str:
        """Make `owner` the owner of `name` unless it has one, and return the actual owner."""
        # One level at a time: parents=True would recreate a registry that has been closed.
        for parent in reversed(Path(name).parents[:-1]):
            try:
                (self._open_directory / parent).mkdir()
            except FileExistsError:
                if (claim_path := self._open_directory / parent).is_file():
                    return os.fsdecode(claim_path.read_bytes())
        claim_path = self._open_directory / name
        with contextlib.suppress(IsADirectoryError), claim_path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            if existing_owner := file.read():
                return os.fsdecode(existing_owner)
            file.write(os.fsencode(owner))
            file.flush()
            os.fsync(file.fileno())
            return owner
        owners = (
            os.fsdecode(path.read_bytes()) for path in claim_path.rglob("*") if path.is_file()
        )
        return next((other_owner for other_owner in owners if other_owner != owner), owner)
