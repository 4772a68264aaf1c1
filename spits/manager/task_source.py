"""Prefetches the job's tasks in a thread, so that a slow tasks() never blocks the event loop."""

import contextlib
import operator
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol

from spits.error_info import ErrorInfo, capture_error
from spits.errors import JobFailed
from spits.job import StagedTasks
from spits.manager.state_machine import SourceExhaustedEvent, TasksReadEvent
from spits.serialization import IMMUTABLE_SCALAR_TYPES, MAX_BATCH_BYTES, Codec, EncodedValue
from spits.store.task_log import TaskLog

CHUNK_DELAY_SECONDS = 0.002
"""How long a buffered task waits for more tasks to fill its chunk."""

_MAX_PREFETCH_BYTES = 4 * MAX_BATCH_BYTES


class TaskSource(Protocol):
    """The Job Manager's supply of tasks. Only its thread calls `take_tasks`."""

    expected_count: int | None

    @property
    def has_buffered_tasks(self) -> bool:
        """Whether to call `take_tasks` again soon, without waiting for a wake-up."""

    def take_tasks(self, prefetch_count: int) -> TasksReadEvent | SourceExhaustedEvent | None: ...

    def close(self) -> None: ...


class TaskPrefetcher:
    def __init__(
        self,
        get_tasks: Callable[[], Iterable[Any]],
        codec: Codec,
        task_log: TaskLog | None,
        wake: Callable[[], None],
    ) -> None:
        self.expected_count: int | None = None
        """The number of tasks by the source's length hint."""
        self.verification: Future[None] = Future()
        """Resolved once the source is known to start with the logged tasks."""
        self.error: BaseException | None = None
        self._codec = codec
        self._task_log = task_log
        self._wake = wake
        self._logged_chunks: Iterator[list[EncodedValue]] = (
            task_log.iter_chunks() if task_log else iter(())
        )
        self._is_end_logged = False
        self._next_task_id = 0
        self._buffer: list[EncodedValue] = []
        self._buffered_bytes = 0
        self._prefetch_count = 1
        self._buffered_since: float | None = None
        self._space_available = threading.Event()
        self._is_full = False
        self._is_closed = False
        self._barrier: tuple[int, Future[None]] | None = None
        self._end_event: SourceExhaustedEvent | None = None
        threading.Thread(
            target=self._read_source, args=(get_tasks,), name="spits tasks", daemon=True
        ).start()

    @property
    def has_buffered_tasks(self) -> bool:
        return bool(self._buffer)

    def take_tasks(self, prefetch_count: int) -> TasksReadEvent | SourceExhaustedEvent | None:
        """Return the next chunk if one is ready, and then read up to `prefetch_count` ahead."""
        chunk = next(self._logged_chunks, None)
        self._is_end_logged |= chunk == []
        if chunk:
            return self._build_tasks_event(chunk)
        self._prefetch_count = prefetch_count
        # Read in this order, or the last tasks could be lost.
        end_event, task_count = self._end_event, len(self._buffer)
        if not task_count:
            if end_event and self._task_log and not end_event.error and not self._is_end_logged:
                self._task_log.append_chunk(self._next_task_id, [])
            return end_event
        self._buffered_since = self._buffered_since or time.monotonic()
        if not (
            end_event
            or self._is_full
            or time.monotonic() - self._buffered_since >= CHUNK_DELAY_SECONDS
        ):
            return None
        chunk = self._buffer[:task_count]
        del self._buffer[:task_count]
        self._buffered_bytes, self._buffered_since, self._is_full = 0, None, False
        self._space_available.set()
        if self._task_log:
            self._task_log.append_chunk(self._next_task_id, chunk)
        return self._build_tasks_event(chunk)

    @property
    def is_at_barrier(self) -> bool:
        return self._barrier is not None

    def release_barrier(
        self, handled_count: int, terminal_count: int, failure: JobFailed | None
    ) -> None:
        """Let the next stage start if all tasks before the barrier have been handled.

        `handled_count` tasks have been committed or skipped. `failure` means that no more will be,
        and is raised in the source once all tasks before the barrier are terminal.
        """
        if barrier := self._barrier:
            task_count, released = barrier
            if failure and terminal_count >= task_count:
                self._barrier = None
                released.set_exception(failure)
            elif handled_count >= task_count:
                self._barrier = None
                released.set_result(None)

    def close(self) -> None:
        self.release_barrier(0, sys.maxsize, JobFailed("The run has ended."))
        self._is_closed = True
        self._prefetch_count = 0
        self._space_available.set()

    def _build_tasks_event(self, chunk: list[EncodedValue]) -> TasksReadEvent:
        self._next_task_id += len(chunk)
        remaining_count = (self.expected_count or 0) - self._next_task_id
        return TasksReadEvent(chunk, remaining_count if remaining_count >= 0 else None)

    def _read_source(self, get_tasks: Callable[[], Iterable[Any]]) -> None:
        is_resumed = (
            self._task_log is not None and next(self._task_log.iter_chunks(), None) is not None
        )
        if not is_resumed:
            self.verification.set_result(None)
        error_info: ErrorInfo | None = None
        try:
            iterable = get_tasks()
            source = iter(iterable)
            if isinstance(iterable, StagedTasks):
                source = self._iter_staged_tasks(source)
            with contextlib.suppress(OverflowError):
                self.expected_count = operator.length_hint(iterable) or None
            if is_resumed and self._task_log:
                self._task_log.verify_source(source, self._codec)
                self._mark_verified()
            self._fill_buffer(source)
        except BaseException as error:
            self.error, error_info = error, capture_error(error, "tasks() failed")
            if not self.verification.done():
                self.verification.set_exception(error_info.to_exception())
        self._end_event = SourceExhaustedEvent(error_info)
        self._wake()

    def _mark_verified(self) -> None:
        if not self.verification.done():
            self.verification.set_result(None)

    def _iter_staged_tasks(self, stages: Iterator[Iterable[Any]]) -> Iterator[Any]:
        task_count = 0
        for stage in stages:
            for task in stage:
                task_count += 1
                yield task
            self._mark_verified()  # later stages can be verified only during the run
            released = Future[None]()
            self._barrier = task_count, released
            released.result()

    def _fill_buffer(self, source: Iterator[Any]) -> None:
        buffer, encode_value = self._buffer, self._codec.encode_value
        for task in source:
            if type(task) not in IMMUTABLE_SCALAR_TYPES:
                try:
                    task, size_bytes = encode_value(task)
                except Exception as error:
                    cause = capture_error(error).summary
                    raise JobFailed(f"A task, {type(task)}, cannot be pickled. {cause}") from None
                self._buffered_bytes += size_bytes
            buffer.append(task)
            task_count = len(buffer)
            if task_count >= self._prefetch_count or self._buffered_bytes > _MAX_PREFETCH_BYTES:
                self._space_available.clear()
                self._is_full = True
                self._wake()
                if buffer and not self._is_closed:
                    self._space_available.wait()
                if self._is_closed:
                    return
            elif task_count == 1:
                self._wake()
