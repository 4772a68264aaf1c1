"""Moving or uploading a command's output files to their directory or prefix, each atomically."""

import atexit
import contextlib
import os
import shutil
import socket
import time
from collections.abc import Iterable
from pathlib import Path

from spits.adapters.commands.items import RemoteFileStore
from spits.adapters.commands.ownership import OwnerRegistry
from spits.errors import JobFailed, UsageError
from spits.paths import is_in_workspace
from spits.serialization import validate_size
from spits.store.file_io import sync_path

OutputFiles = dict[str, bytes | str | None]
"""The outputs of one command, by name relative to the output location.

The value is None for a published file, a str for the name of a file in the inbox directory, or
bytes for the content of a file from a Worker without access to either directory, as on an engine.
A name that ends in a slash is an empty directory.
"""

_COMMITTER_START_TIMEOUT_SECONDS = 3.0


class OutputWriter:
    """Publishes output files at `location`, a local directory or a URL prefix.

    A Worker that shares the directory with the Committer moves files there, and any other sends
    them to the Committer. A Worker detects sharing by a scratch subdirectory that only the
    Committer creates. Each name has one owner in a run, the first item to publish it, and only that
    item may replace the file.
    """

    def __init__(self, location: Path | str, items: Iterable[str]) -> None:
        self.location = location
        self._input_names = _find_items_under(location, items)
        self._launch_host = socket.gethostname()
        self._run_token = os.urandom(6).hex()

    @property
    def shared_scratch_directory(self) -> Path | None:
        if isinstance(self.location, Path):
            return self.location / f".spits-{self._run_token}"
        return None

    @property
    def _inbox_directory(self) -> Path:
        """Holds the files that were delivered from other hosts, until their items are committed."""
        return Path(self.location, f".spits-{self._run_token}-inbox")

    def open(self, state_directory: Path | None) -> None:
        """Create the shared scratch directory and restore the owners, on the Committer."""
        self._committed_owners: dict[str, str] = {}
        if scratch_directory := self.shared_scratch_directory:
            snapshot_path = state_directory / "output-owners.json" if state_directory else None
            self._registry = OwnerRegistry(scratch_directory, snapshot_path)
            self._registry.open()
            atexit.register(self._close_at_exit)

    def close(self) -> None:
        """Save the owners and remove the shared scratch directory, on the Committer."""
        if scratch_directory := self.shared_scratch_directory:
            atexit.unregister(self._close_at_exit)
            self._registry.close()
            shutil.rmtree(scratch_directory, ignore_errors=True)
            with contextlib.suppress(OSError):  # a resume commits what is left in it
                self._inbox_directory.rmdir()

    def find_scratch_directory(self) -> Path | None:
        """Return the shared scratch directory, or None if this Worker does not share it.

        A Worker on the launching host may have started before the Committer, so it waits.
        """
        scratch_directory = self.shared_scratch_directory
        if scratch_directory is None or is_in_workspace(scratch_directory):
            return None
        registry = OwnerRegistry(scratch_directory)
        deadline = time.monotonic()
        if self._launch_host == socket.gethostname():
            deadline += _COMMITTER_START_TIMEOUT_SECONDS
        while not registry.is_open() and time.monotonic() < deadline:
            time.sleep(0.01)
        return scratch_directory if registry.is_open() else None

    def publish_outputs(
        self, directory: Path, store: RemoteFileStore | None, owner: str
    ) -> OutputFiles:
        """Publish the content of an attempt's output directory, on a Worker."""
        files, empty_directories = _list_outputs(directory)
        if not files:
            raise JobFailed("The command succeeded, but wrote no file at {out}.")
        for name in files:
            self.raise_if_overwrites_input(name)
        output_files: OutputFiles = dict.fromkeys([*files, *empty_directories])
        if isinstance(self.location, Path) and self.shared_scratch_directory in directory.parents:
            self._claim_names(files, owner)
            for name, file in files.items():
                _move_durably(file, self.location / name)
            return output_files
        if isinstance(self.location, Path) and is_in_workspace(self.location):
            self._inbox_directory.mkdir(parents=True, exist_ok=True)
            for name, file in files.items():
                output_files[name] = inbox_name = os.urandom(12).hex()
                shutil.move(file, self._inbox_directory / inbox_name)
            return output_files
        for name, file in files.items():
            if not file.is_file():
                raise JobFailed(
                    f"The output {name} is a symbolic link to {file.readlink()}, which is not a "
                    f"file and cannot be sent to {self.location}. Write a copy instead of the link."
                )
        if isinstance(self.location, Path):
            validate_size(sum(file.stat().st_size for file in files.values()))
            return output_files | {name: file.read_bytes() for name, file in files.items()}
        assert store
        for name, file in files.items():
            actual_owner = store.publish_file(
                file, f"{self.location}/{name}", self._run_token, owner
            )
            self._validate_owner(name, actual_owner, owner)
        return dict.fromkeys(files)

    def raise_if_overwrites_input(self, name: str) -> None:
        if name in self._input_names:
            raise UsageError(
                f"An output would replace {self.location}/{name}, which is an item of the list. "
                "Use another --output, or other output names."
            )

    def commit_outputs(self, owner: str, output_files: OutputFiles) -> None:
        """Publish the files that a Worker sent, and check that the rest exist, on the Committer."""
        file_names = [name for name in output_files if not name.endswith("/")]
        for name in file_names:
            self._validate_owner(name, self._committed_owners.setdefault(name, owner), owner)
        if isinstance(self.location, str) or not self.shared_scratch_directory:
            return
        self._claim_names(file_names, owner)
        for name, content in output_files.items():
            if name.endswith("/"):
                (self.location / name).mkdir(parents=True, exist_ok=True)
            elif isinstance(content, str) and os.path.lexists(self._inbox_directory / content):
                _move_durably(self._inbox_directory / content, self.location / name)
            elif isinstance(content, bytes):
                staging_path = self.shared_scratch_directory / "staged"
                staging_path.write_bytes(content)
                _move_durably(staging_path, self.location / name)
            elif not os.path.lexists(self.location / name):
                raise JobFailed(
                    f"{self.location / name} was published but no longer exists. Restore it and "
                    "resume, or start a new run."
                )

    def _claim_names(self, names: Iterable[str], owner: str) -> None:
        assert self.shared_scratch_directory
        registry = OwnerRegistry(self.shared_scratch_directory)
        for name in names:
            self._validate_owner(name, registry.claim_name(name, owner), owner)

    def _validate_owner(self, name: str, actual_owner: str, owner: str) -> None:
        if actual_owner != owner:
            raise JobFailed(
                f"The items {actual_owner} and {owner} both write {self.location}/{name}. The "
                f"output of {actual_owner} is kept. Start a new run in which each item writes its "
                "own names, for example {out}/{#}-NAME."
            )

    def _close_at_exit(self) -> None:
        # If the claims cannot be saved, a resume reads them from the scratch directory.
        with contextlib.suppress(OSError):
            self.close()


def _list_outputs(directory: Path) -> tuple[dict[str, Path], list[str]]:
    """Return the files and symbolic links by name, and the names of the empty directories."""
    files, empty_directories = {}, []
    for path in sorted(directory.rglob("*")):
        name = str(path.relative_to(directory))
        if path.is_symlink():
            _make_link_relocatable(path, directory)
            files[name] = path
        elif path.is_file():
            files[name] = path
        elif path.is_dir() and not any(path.iterdir()):
            empty_directories.append(f"{name}/")
    return files, empty_directories


def _make_link_relocatable(link: Path, directory: Path) -> None:
    """Rewrite a link into the attempt's scratch directory, which is about to be deleted."""
    target = link.readlink()
    if target.is_relative_to(directory):
        link.unlink()
        link.symlink_to(os.path.relpath(target, link.parent))
    elif target.is_relative_to(directory.parent) and target.is_file():  # a downloaded {in}
        link.unlink()
        shutil.copy(target, link)


def _find_items_under(location: Path | str, items: Iterable[str]) -> set[str]:
    """Return the relative names of the items that are files under a directory or URL prefix."""
    if isinstance(location, Path):
        if not location.is_dir():
            return set()
        location = os.path.realpath(location)
        items = (os.path.realpath(item) for item in items if os.path.isfile(item))
    prefix = f"{location}/"
    return {item.removeprefix(prefix) for item in items if item.startswith(prefix)}


def _move_durably(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if not file.is_symlink():
        sync_path(file)
    file.replace(target)
    sync_path(target.parent)
