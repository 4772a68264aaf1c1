"""Keeps a resume from repeating the side effects of a job that has commit() but no begin().

Such a job cannot start its output afresh. The log records which tasks it has committed, and
whether commit() has changed the job's memory. If it has not, a resume skips those tasks. If it has,
they must be replayed, and the replay is rejected as soon as it would repeat a side effect.
"""

import contextlib
import io
import os
import sys
import threading
import time
import types
from pathlib import Path
from typing import Any

import msgspec

from spits.bundling.digests import describe_definition, is_immutable, measure_value
from spits.bundling.introspection import get_used_globals, is_pickled_by_value, list_imported_names
from spits.errors import UsageError
from spits.id_ranges import IdRange, IdRangeSet
from spits.job import Job
from spits.serialization import Codec, decode_batch, encode_batch
from spits.store.file_io import replace_file
from spits.task_files.write_tracker import WriteTracker

COMMIT_LOG_NAME = "commits.msgpack"

_SAVE_TIME_FRACTION = 0.05
_EXTERNAL_EVENTS = {
    "os.posix_spawn": "starts a program",
    "os.system": "starts a program",
    "socket.connect": "opens a network connection",
    "socket.sendto": "sends on the network",
    "sqlite3.connect": "opens a database",
    "subprocess.Popen": "starts a program",
}
_CONNECTION_METHODS = ("execute", "sendall", "request", "publish", "insert_one")


class _CommitRecord(msgspec.Struct, rename={"id_ranges": "spans"}):
    id_ranges: list[IdRange] = []
    needs_replay: bool = False
    """Whether commit() has changed state that only a replay can rebuild."""
    attributes: bytes = b""
    """For a job without finish(): the attributes that commit() has changed."""
    appended_paths: list[bytes] = []


class RepeatedEffectError(BaseException):
    """Not an Exception, which the job's own handler could catch."""


def needs_commit_log(job: Job) -> bool:
    return _is_defined(job, "commit") and not _is_defined(job, "begin")


def read_appended_paths(directory: Path) -> list[bytes]:
    """Return the files that commit() has appended to, by the log in the run directory."""
    if not (path := directory / COMMIT_LOG_NAME).exists():
        return []
    return msgspec.msgpack.decode(path.read_bytes(), type=_CommitRecord).appended_paths


class CommitLog:
    def __init__(self, directory: Path, job: Job, codec: Codec, tracker: WriteTracker) -> None:
        self._path = directory / COMMIT_LOG_NAME
        self._job, self._codec, self._tracker = job, codec, tracker
        self._initial_digests = self._compute_digests()
        self._has_hidden_state = self._may_have_hidden_state()
        self._databases: list[Any] = []
        self._read_paths: set[str] = set()
        self._next_save_at = 0.0
        self._is_dirty = False
        self._guarded_thread: int | None = None
        self._replay_paths: set[str] = set()
        has_record = self._path.exists()
        self._record = _CommitRecord()
        if has_record:
            self._record = msgspec.msgpack.decode(self._path.read_bytes(), type=_CommitRecord)
        has_outputs = all(map(os.path.exists, self._record.appended_paths))
        self._skips_committed = has_record and has_outputs and not self._record.needs_replay
        self._committed = IdRangeSet(self._record.id_ranges)
        """Committed by this or an earlier attempt. Without a record, any replayed task may be."""
        self._earlier_commits = IdRangeSet(self._record.id_ranges) if has_record else None
        if self._skips_committed and self._record.attributes:
            vars(job).update(codec.decode_value(decode_batch([self._record.attributes])[0]))
        self._has_hook = False

    def commit_task(self, task_index: int, task: Any, result: Any, is_replayed: bool) -> None:
        if self._skips_committed and task_index in self._committed:
            return
        if self._skips_committed and self._job.ordered and task_index < self._committed.end:
            raise self._make_resume_error(
                f"task {task_index} belongs before those that it has written"
            )
        earlier_commits = self._earlier_commits
        may_be_repeat = is_replayed if earlier_commits is None else task_index in earlier_commits
        if may_be_repeat:
            self._commit_guarded(task, result)
        else:
            self._job.commit(task, result)
        self._committed.add_range((task_index, task_index + 1))
        self._is_dirty = True
        # The end of a transaction is recorded at once, as the next one may be open for long.
        has_ended_transaction = self._databases and not self._is_in_transaction()
        if has_ended_transaction or time.monotonic() >= self._next_save_at:
            self.save()

    def get_save_timeout(self) -> float | None:
        """Return how long the Committer may wait for work before it must call `save`."""
        return max(0.0, self._next_save_at - time.monotonic()) if self._is_dirty else None

    def save(self) -> None:
        """Make the effects of the commits so far durable, and then record them."""
        if not self._is_dirty:
            return
        start, record = time.monotonic(), self._record
        if not self._databases:
            values = self._list_state().values()
            self._databases = [value for value in values if _has_open_transaction(value)]
        if self._is_in_transaction():  # a stop rolls these commits back
            self._write_record(start)
            return
        self._databases = []
        self._tracker.flush_files(sync=True)
        sys.stdout.flush()
        opened_paths = self._tracker.take_opened_paths().items()
        appended = {os.fsencode(path) for path, opened in opened_paths if opened.is_append}
        record.appended_paths = sorted(appended.union(record.appended_paths))
        if not record.needs_replay:
            self._record_state_changes()
        record.id_ranges = self._committed.list_ranges()
        self._write_record(start)

    def _write_record(self, start: float) -> None:
        replace_file(self._path, msgspec.msgpack.encode(self._record))
        self._tracker.opened_paths.pop(f"{self._path}.partial", None)
        self._is_dirty = False
        self._next_save_at = start + (time.monotonic() - start) / _SAVE_TIME_FRACTION

    def _is_in_transaction(self) -> bool:
        return any(map(_has_open_transaction, self._databases))

    def _may_have_hidden_state(self) -> bool:
        """Return True if finish() may need something of commit() that no digest shows.

        That is a file which the import has truncated, the state of a library that both use, such
        as a Matplotlib figure, or the open transaction of a database other than SQLite.
        """
        job_class = type(self._job)
        if any(map(self._is_truncating_file, self._list_state().values())):
            return True
        if not _is_defined(self._job, "finish"):
            return False
        commit_names, finish_names = (
            _list_library_names(method, job_class)
            for method in (job_class.commit, job_class.finish)
        )
        ends_transaction = "commit" in job_class.finish.__code__.co_names
        return bool(commit_names & finish_names) or (
            ends_transaction and "sqlite3" not in sys.modules
        )

    def _record_state_changes(self) -> None:
        if self._has_hidden_state:
            self._record.needs_replay = True
            return
        digests, initial = self._compute_digests(), self._initial_digests
        changed_keys = {key for key, _ in digests.items() ^ initial.items()}
        if not changed_keys:
            return
        self._record.needs_replay = True
        attributes = vars(self._job)
        if not _is_defined(self._job, "finish") and changed_keys <= attributes.keys():
            changed = {name: attributes[name] for name in changed_keys}
            if not measure_value(changed).error:
                self._record.attributes = encode_batch([self._codec.encode_value(changed)[0]])
                self._record.needs_replay = False

    def _list_state(self) -> dict[Any, Any]:
        state: dict[Any, Any] = self._codec.registry.list_bindings() | vars(self._job)
        if restorer := self._codec.restorer:
            state |= restorer.list_data_bindings()
        return state

    def _compute_digests(self) -> dict[Any, Any]:
        """Compute a digest of each value that commit() could change.

        A connection, or a file that is appended to, is no state: commit() can open it again.
        """
        digests: dict[Any, Any] = {}
        for key, value in self._list_state().items():
            if value is None or _is_dunder(key) or _describe_handle(value):
                continue
            if is_immutable(value) and not is_pickled_by_value(value):
                digests[key] = id(value) if callable(value) else repr(value)
            elif not (measurement := measure_value(value, _describe_closure)).error:
                digests[key] = measurement.digest
            elif isinstance(value, dict | list | set) or self._is_truncating_file(value):
                digests[key] = id(value), len(value) if hasattr(value, "__len__") else 0
        return digests

    @staticmethod
    def _is_truncating_file(value: Any) -> bool:
        is_file = isinstance(value, io.IOBase) and value not in (sys.stdout, sys.stderr)
        return is_file and "w" in str(getattr(value, "mode", ""))

    def _commit_guarded(self, task: Any, result: Any) -> None:
        if not self._has_hook:
            self._has_hook = True
            for value in self._list_state().values():
                if handle := _describe_handle(value):
                    raise self._make_resume_error(f"the job holds {handle}")
            sys.addaudithook(self._reject_effects)
        self._guarded_thread = threading.get_ident()
        try:
            self._job.commit(task, result)
        except RepeatedEffectError as effect:
            raise self._make_resume_error(f"its commit() {effect}") from None
        finally:
            self._guarded_thread = None

    def _reject_effects(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._guarded_thread != threading.get_ident():
            return
        if event == "open" and not isinstance(arguments[0], int):
            path, flags = os.path.abspath(os.fsdecode(arguments[0])), arguments[2]
            if flags & os.O_ACCMODE == os.O_RDONLY:
                self._read_paths.add(path)
            else:
                self._reject_update(path, replaces_content=bool(flags & os.O_TRUNC))
        elif event == "os.rename":
            self._reject_update(os.path.abspath(os.fsdecode(arguments[1])), replaces_content=True)
        elif event in _EXTERNAL_EVENTS:
            raise RepeatedEffectError(_EXTERNAL_EVENTS[event])

    def _reject_update(self, path: str, replaces_content: bool) -> None:
        keeps_content = path in self._read_paths or not replaces_content
        has_earlier_content = path not in self._replay_paths and os.path.isfile(path)
        if keeps_content and has_earlier_content and os.path.getsize(path):
            raise RepeatedEffectError(f"adds to {path}")
        self._replay_paths.add(path)  # the replay writes it from its start

    def _make_resume_error(self, cause: str) -> UsageError:
        name = type(self._job).__name__
        return UsageError(
            f"{name} cannot be resumed safely. Its stored results must be passed to commit() "
            f"again, which would repeat what was written: {cause}. Define {name}.begin() to "
            "start the output afresh, and resume with --accept-changed-code "
            "(accept_changed_code=True in Python). No result is lost."
        )


def _is_defined(job: Job, method_name: str) -> bool:
    return getattr(type(job), method_name) is not getattr(Job, method_name)


def _has_open_transaction(value: Any) -> bool:
    """Return True if `value` is an SQLite connection or cursor with an open transaction."""
    if type(value).__module__ != "sqlite3":
        return False
    with contextlib.suppress(Exception):  # closed
        return bool(getattr(value, "connection", value).in_transaction)
    return False


def _describe_closure(definition: Any) -> Any:
    """Return a function's state, or the identity of a class.

    A class's attributes are listed as bindings of their own.
    """
    return id(definition) if isinstance(definition, type) else describe_definition(definition)


def _list_library_names(method: Any, job_class: type) -> set[str]:
    """Return the installed packages that `method` uses, also through the job's other functions."""
    names, pending, visited = set[str](), [method], set[Any]()
    while pending:
        function = pending.pop()
        if not isinstance(function, types.FunctionType) or function in visited:
            continue
        visited.add(function)
        pending += [getattr(job_class, name, None) for name in function.__code__.co_names]
        modules = list(list_imported_names(function.__code__))
        for value in get_used_globals(function).values():
            if getattr(value, "__globals__", None) is function.__globals__:
                pending.append(value)
            elif isinstance(value, types.ModuleType | types.FunctionType):
                modules.append(getattr(value, "__module__", value.__name__))
        names.update(name.partition(".")[0] for name in modules)
    return _list_installed_packages(names - sys.stdlib_module_names - {"spits"})


def _list_installed_packages(names: set[str]) -> set[str]:
    """Return the names that are installed packages, whether or not they are imported."""
    files = {name: getattr(sys.modules.get(name), "__file__", "-packages") for name in names}
    return {name for name, file in files.items() if "-packages" in str(file)}


def _is_dunder(key: Any) -> bool:
    return (key if isinstance(key, str) else str(key[-1])).startswith("__")


def _describe_handle(value: Any) -> str | None:
    """Describe `value` if it is something through which commit() may add to an outside record."""
    if is_immutable(value):
        return None
    if isinstance(value, io.IOBase):
        is_append = "a" in str(getattr(value, "mode", ""))
        return f"the open file {getattr(value, 'name', '')}" if is_append else None
    if any(hasattr(type(value), name) for name in _CONNECTION_METHODS):
        return f"a {type(value).__name__}" if measure_value(value, id).error else None
    return None
