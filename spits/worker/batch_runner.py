"""Runs a batch of tasks. This is the only caller of work()."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from msgspec.structs import replace

from spits.bundling.bundle import Bundle
from spits.bundling.path_rewriting import PathRewriter
from spits.bundling.random_streams import find_generators, hash_state
from spits.error_info import capture_error, format_task
from spits.errors import FailureWithOutputError, UsageError
from spits.job import Job
from spits.serialization import (
    IMMUTABLE_SCALAR_TYPES,
    MAX_BATCH_BYTES,
    Codec,
    EncodedValue,
    decode_batch,
    encode_batch,
    encode_batch_zero_copy,
)
from spits.wire import messages as m
from spits.wire.shared_memory import SharedMemoryArena
from spits.wire.sockets import Frames
from spits.worker.slot_counters import NO_TASK, STARTED_AT, TASK_ID, UnitCounter
from spits.worker.slot_files import SlotFiles

_FLUSH_INTERVAL_SECONDS = 0.1
_MAX_EXCEPTION_BYTES = 64 * 2**20


@dataclass(slots=True)
class _RunningBatch:
    batch: m.RunBatch
    encoded_tasks: bytes | memoryview
    tasks: list[EncodedValue]
    results: list[EncodedValue]
    sent_count: int = 0


class BatchRunner:
    def __init__(
        self,
        job: Job,
        codec: Codec,
        bundle: Bundle,
        counters: memoryview[float],
        send_result: Callable[[m.BatchResult, Frames], None],
        arena: SharedMemoryArena | None = None,
        files: SlotFiles | None = None,
    ) -> None:
        self.job, self._codec = job, codec
        self.unit_counter = UnitCounter(counters, units_are_tasks=bundle.unit == "tasks")
        self._send_result, self._arena, self._files = send_result, arena, files
        self._echoes_tasks = not bundle.is_map
        self._sends_exceptions = bundle.is_map or job._sends_exceptions
        self._remaining_task_count = bundle.max_tasks_per_slot
        self._counters = counters
        self._streams = codec.registry.random_streams
        self._remaining_generator_checks = 2
        self._task_generators: list[tuple[Any, bytes]] = []
        self._running: _RunningBatch | None = None
        self._send_lock = threading.Lock()
        self._closed = threading.Event()

    def set_up_job(self) -> None:
        """Call setup_worker(), and give each task a stream of the generators that it seeds."""
        codec, streams = self._codec, self._streams
        generator_states = streams.read_global_states()
        self.job._set_up_slot(codec)
        streams.add_seeded_globals(generator_states, replace=True)
        if type(self.job).setup_worker is not Job.setup_worker:
            streams.add_generators(find_generators(self._list_persistent_values()))
        if self._files:
            self._files.finish_setup()

    def run_batch(self, batch: m.RunBatch, encoded_tasks: bytes | memoryview) -> None:
        self.unit_counter.start_batch()
        self._running = running = _RunningBatch(
            batch, encoded_tasks, decode_batch([encoded_tasks]), []
        )
        size_bytes, failure = self._run_tasks(running)
        self._counters[TASK_ID] = NO_TASK
        with self._send_lock:
            self._running = None
            is_last = self._count_attempts(len(running.results) + (failure is not None))
            changes = None
            try:
                if self._files:
                    changes = self._files.finish_batch(bool(running.results), failure is not None)
                if is_last:
                    self.close()
            except Exception as error:
                # Any unreported task's output may be lost, so all of them run again.
                del running.results[running.sent_count :]
                failure = self._describe_failure(running, error, "Its files cannot be written")
            completed_count, first_id = len(running.results), batch.id_range[0]
            seconds = self.unit_counter.finish_batch(range(first_id, first_id + completed_count))
            size_bytes += len(encoded_tasks) * completed_count // len(running.tasks)
            batch_result = m.BatchResult(
                0, seconds, size_bytes, failure=failure, files=changes, is_last=is_last
            )
            self._send_completed(running, completed_count, batch_result)

    def flush_partial_results(self) -> None:
        """Until `close`, send the completed results of any batch that has passed its deadline.

        This runs in its own thread, so that a slow task does not delay the results before it.
        """
        while not self._closed.wait(_FLUSH_INTERVAL_SECONDS):
            with self._send_lock:
                running = self._running
                if running and not running.sent_count and monotonic() > running.batch.deadline:
                    completed_count = int(self._counters[TASK_ID]) - running.batch.id_range[0]
                    if completed_count > 0 and not (self._files and self._files.may_hold_data):
                        self._send_completed(
                            running, completed_count, m.BatchResult(0, is_partial=True)
                        )

    def close(self) -> None:
        """Release the job, which closes the files that it holds."""
        if not self._closed.is_set():
            self._closed.set()
            del self.job
            if self._files:
                self._files.close()

    def _run_tasks(self, running: _RunningBatch) -> tuple[int, m.AttemptFailure | None]:
        """Return the size of the results, and the failure that ended the batch, if one did."""
        counters, work, deadline = self._counters, self.job.work, running.batch.deadline
        encode_value, decode_value = self._codec.encode_value, self._codec.decode_value
        streams, generators = self._streams, self._streams.generators
        workspace = self._files.workspace if self._files else None
        collector = self._files.collector if self._files else None
        first_id, results, size_bytes = running.batch.id_range[0], running.results, 0
        tasks = running.tasks
        if self._remaining_task_count:
            tasks = tasks[: self._remaining_task_count]
        for task_id, task in enumerate(tasks, first_id):
            # Write in this order, so that a reader of TASK_ID after the deadline knows that no
            # later task starts.
            counters[TASK_ID] = streams.task_index = task_id
            counters[STARTED_AT] = now = monotonic()
            if now > deadline and task_id > first_id:
                break
            error_context = "The task cannot be unpickled"
            try:
                if generators:
                    streams.start_task(task_id)
                if type(task) not in IMMUTABLE_SCALAR_TYPES:
                    task = decode_value(
                        _rewrite_paths(task, workspace.to_workspace) if workspace else task
                    )
                error_context = ""
                result = work(task)
                if self._remaining_generator_checks:
                    self._reject_reused_generator()
                if type(result) not in IMMUTABLE_SCALAR_TYPES:
                    error_context = "Its result cannot be pickled"
                    result, result_bytes = encode_value(result, True)
                    if workspace:
                        result = _rewrite_paths(result, workspace.to_launcher)
                    size_bytes += result_bytes
                if collector:
                    error_context = "Its files cannot be delivered"
                    if collector.collect_if_due():
                        results.append(result)
                        break  # files belong to the last task of their batch
            except BaseException as error:
                return size_bytes, self._describe_failure(running, error, error_context)
            results.append(result)
            if size_bytes >= MAX_BATCH_BYTES:
                break
        return size_bytes, None

    def _list_persistent_values(self) -> list[Any]:
        values = [*vars(self.job).values(), *self._codec.registry.list_bindings().values()]
        if restorer := self._codec.restorer:
            values += restorer.list_data_bindings().values()
        return values

    def _reject_reused_generator(self) -> None:
        """Raise if the second task drew from a seeded generator that the first one created."""
        if any(hash_state(generator) != state for generator, state in self._task_generators):
            raise UsageError(
                "A task created a seeded random generator and later tasks reuse it, so every slot "
                "would repeat the same draws. Create it in setup_worker() or at the top level of "
                "the file, or seed a new one in each task."
            )
        self._remaining_generator_checks -= 1
        if self._remaining_generator_checks and "numpy.random" in sys.modules:
            generators = self._streams.list_unregistered_seeded(self._list_persistent_values())
            self._task_generators = [(generator, hash_state(generator)) for generator in generators]

    def _count_attempts(self, attempt_count: int) -> bool:
        """Return True if this slot has now run its limit of tasks."""
        if self._remaining_task_count is None:
            return False
        self._remaining_task_count -= attempt_count
        return self._remaining_task_count <= 0

    def _describe_failure(
        self, running: _RunningBatch, error: BaseException, error_context: str
    ) -> m.AttemptFailure:
        """Describe the failure of the first task that has no result."""
        index = len(running.results)
        task_repr = None
        if error_context != "The task cannot be unpickled":
            task_repr = format_task(lambda: self._codec.decode_value(running.tasks[index]))
        return m.AttemptFailure(
            running.batch.id_range[0] + index,
            capture_error(error, error_context),
            self._serialize_exception(error),
            is_exception=True,
            output=error.output if isinstance(error, FailureWithOutputError) else b"",
            task_repr=task_repr,
        )

    def _send_completed(
        self, running: _RunningBatch, completed_count: int, batch_result: m.BatchResult
    ) -> None:
        """Send the results that have not been sent yet, among the first `completed_count`."""
        unsent_slice = slice(running.sent_count, completed_count)
        running.sent_count = completed_count
        task_ids = range(*running.batch.id_range)[unsent_slice]
        echoed_tasks: bytes | memoryview = b""
        if self._echoes_tasks:
            if len(task_ids) == len(running.tasks):
                echoed_tasks = running.encoded_tasks
            else:
                echoed_tasks = encode_batch(running.tasks[unsent_slice])
        encoded_results, *buffers = encode_batch_zero_copy(running.results[unsent_slice])
        block_index = running.batch.block_index
        shared_memory = None
        if buffers and self._arena and block_index is not None:
            shared_memory = self._arena.write_buffers(block_index, buffers)
        batch_result = replace(
            batch_result,
            completed_count=len(task_ids),
            units=self.unit_counter.list_task_units(task_ids),
            shared_memory=shared_memory,
        )
        self._send_result(
            batch_result, [echoed_tasks, encoded_results, *(() if shared_memory else buffers)]
        )

    def _serialize_exception(self, error: BaseException) -> bytes | None:
        """Encode `error` for the caller to raise, or return None. Its text is sent regardless."""
        if not self._sends_exceptions:
            return None
        try:
            encoded, size_bytes = self._codec.encode_value(error)
        except BaseException:
            return None
        return encode_batch([encoded]) if size_bytes < _MAX_EXCEPTION_BYTES else None


def _rewrite_paths(encoded: EncodedValue, rewriter: PathRewriter) -> EncodedValue:
    if not rewriter:
        return encoded
    if type(encoded) is bytes:
        return rewriter.rewrite_pickles(encoded)
    if type(encoded) is list:
        return [encoded[0], _rewrite_paths(encoded[1], rewriter), encoded[2]]
    return rewriter.rewrite_pickles(bytes(encoded[0])), *encoded[1:]
