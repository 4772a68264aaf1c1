"""The run directory, which holds everything that a resume needs."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import IO, Self
from weakref import WeakValueDictionary

import msgspec

from spits.bundling.bundle import Bundle
from spits.errors import UsageError
from spits.settings import RunSettings
from spits.store.documents import RUN_UPGRADES, make_corruption_error, read_document
from spits.store.file_io import lock_file, replace_file, sync_path
from spits.store.status import RunStatus, read_status, write_status
from spits.wire.credentials import JoinCredentials, KeyPair, generate_key_pair

_STARTUP_FILE_NAMES = {"lock", "code", "job.msgpack", "keys.json", "join.json", "status.json"}
_locks_by_path: WeakValueDictionary[Path, IO[bytes]] = WeakValueDictionary()


class RunInfo(msgspec.Struct, frozen=True):
    id: str
    cwd: str
    settings: RunSettings
    port: int | None = None
    format: int = len(RUN_UPGRADES) + 1


class RunKeyPairs(msgspec.Struct, frozen=True, rename={"client": "member"}):
    manager: KeyPair
    client: KeyPair


def generate_run_keys() -> RunKeyPairs:
    return RunKeyPairs(generate_key_pair(), generate_key_pair())


def is_run_directory(path: Path) -> bool:
    return (path / "run.json").exists()


class RunDirectory:
    """A run directory, locked until `close`. It holds a run once run.json has been written."""

    def __init__(self, path: Path, lock: IO[bytes], info: RunInfo, keys: RunKeyPairs) -> None:
        self.path = path
        self.info = info
        self.keys = keys
        self._lock = lock

    @classmethod
    def create(cls, path: Path) -> Self:
        path = path.absolute()
        try:
            _raise_if_not_empty(path)
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = _lock_directory(path)
        except OSError as error:
            raise UsageError(f"Cannot use {path} as a run directory: {error.strerror}.") from None
        if is_run_directory(path):  # another launcher created a run first
            lock.close()
            _raise_if_not_empty(path)
        return cls(
            path,
            lock,
            RunInfo(os.urandom(8).hex(), os.getcwd(), RunSettings()),
            generate_run_keys(),
        )

    @classmethod
    def open(cls, path: Path) -> Self:
        path = path.absolute()
        if not is_run_directory(path):
            if (path / "lock").exists():
                _lock_directory(path).close()
                raise UsageError(f"The run in {path} was stopped before it began. Run it again.")
            raise UsageError(f"{path} is not a run directory: it has no run.json.")
        with contextlib.ExitStack() as on_failure:
            lock = on_failure.enter_context(_lock_directory(path))
            info = read_document(path / "run.json", RunInfo, RUN_UPGRADES)
            if (path / "tainted.txt").exists():
                raise UsageError(f"{path} cannot be resumed. {(path / 'tainted.txt').read_text()}")
            try:
                keys = msgspec.json.decode((path / "keys.json").read_bytes(), type=RunKeyPairs)
            except FileNotFoundError:  # omitted from a copy, as secrets should be
                keys = generate_run_keys()
            except msgspec.DecodeError as error:
                raise make_corruption_error(path / "keys.json", error) from None
            on_failure.pop_all()
        return cls(path, lock, info, keys)

    def read_bundle(self) -> Bundle:
        try:
            bundle = msgspec.msgpack.decode((self.path / "job.msgpack").read_bytes(), type=Bundle)
        except msgspec.DecodeError as error:
            raise make_corruption_error(self.path / "job.msgpack", error) from None
        if bundle.format > 1:
            return bundle
        # Format 1 speculated by default, which is not safe for a job that writes files.
        return msgspec.structs.replace(
            bundle,
            speculate=False,
            format1_python=bundle.python,
            working_directory=os.fsencode(self.info.cwd),
        )

    def read_status(self) -> RunStatus | None:
        """Return the stored status, or None if it is unreadable. The journal is authoritative."""
        with contextlib.suppress(UsageError):
            if isinstance(status := read_status(self.path), RunStatus):
                return status
        return None

    def record_start(
        self, bundle: Bundle, settings: RunSettings, credentials: JoinCredentials, status: RunStatus
    ) -> None:
        """Write all files that a resume needs."""
        self.info = msgspec.structs.replace(self.info, settings=settings, port=credentials.port)
        with contextlib.suppress(PermissionError):  # another owner, or no file modes
            self.path.chmod(0o700)
        for root in bundle.sources:
            root.write_files(self.path / "code" / bundle.version)
        replace_file(self.path / "job.msgpack", msgspec.msgpack.encode(bundle))
        replace_file(self.path / "keys.json", _encode_json(self.keys))
        write_status(self.path, status)
        replace_file(self.path / "run.json", _encode_json(self.info))
        replace_file(self.path / "join.json", _encode_json(credentials))
        sync_path(self.path.parent)

    def record_end(self, status: RunStatus, result: bytes | None) -> None:
        if result is not None:
            replace_file(self.path / "result.pickle", result)
        write_status(self.path, status, durable=True)

    def mark_invalid(self, reason: str) -> None:
        """Prevent any resume of this run, which then fails with `reason`."""
        replace_file(self.path / "tainted.txt", reason.encode())

    def read_result(self) -> bytes:
        return (self.path / "result.pickle").read_bytes()

    def close(self) -> None:
        """Release the lock, and remove the directory if no run started in it."""
        if not self._lock.closed and not is_run_directory(self.path):
            with contextlib.suppress(OSError):
                shutil.rmtree(self.path / "code", ignore_errors=True)
                for name in _STARTUP_FILE_NAMES:
                    (self.path / name).unlink(missing_ok=True)
                self.path.rmdir()
        self._lock.close()


def _raise_if_not_empty(path: Path) -> None:
    if is_run_directory(path):
        raise UsageError(
            f"{path} already holds a run. Continue it with `spits resume {path}` (resume=True in "
            "Python), or use another directory."
        )
    if not path.exists():
        return
    names = {name.removesuffix(".partial") for name in os.listdir(path)}
    is_aborted_start = "lock" in names and names <= _STARTUP_FILE_NAMES
    if names and not is_aborted_start:
        raise UsageError(f"{path} is not empty. A run needs a new or empty directory.")


def _lock_directory(path: Path) -> IO[bytes]:
    lock = lock_file(path / "lock")
    if lock is None:
        message = f"{path} is in use by an active run."
        if path in _locks_by_path and not _locks_by_path[path].closed:
            message += " This process started it: close() its spits.map, or shut down its Executor."
        raise UsageError(message)
    _locks_by_path[path] = lock
    return lock


def _encode_json(value: msgspec.Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"
