"""A slot pool that runs each batch as a future of a `concurrent.futures.Executor`."""

import contextlib
import functools
import os
import time
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future

from spits.adapters.engines.remote_slot import (
    BatchRequest,
    BatchResponse,
    JobPayload,
    local_attempt_ids,
    read_output_inodes,
    run_batch_request,
)
from spits.bundling.file_transfer import FetchedJob
from spits.error_info import ErrorInfo, capture_error
from spits.throughput import SlotCounters
from spits.wire import messages
from spits.wire.credentials import JoinCredentials
from spits.wire.sockets import Frames, Poller
from spits.worker.state_machine import ShutdownEvent, SlotDiedEvent, SlotMessageEvent


class ExecutorSlotPool:
    def __init__(
        self, executor: Executor, slot_count: int, credentials: JoinCredentials | None
    ) -> None:
        """With `credentials`, the engine's hosts can fetch inputs that they lack."""
        self._executor = executor
        self._credentials = credentials
        self._attempt_id = os.urandom(8).hex()
        local_attempt_ids.add(self._attempt_id)
        self._payload: JobPayload | None = None
        self._awaiting_setup = list(range(slot_count))
        self._pending_requests: dict[int, tuple[Future[BatchResponse | None], BatchRequest]] = {}
        self._completed_futures: deque[tuple[int, Future[BatchResponse | None]]] = deque()
        self._counters = [SlotCounters()] * slot_count

    def start(self, waiter: Poller) -> None:
        self._wake_supervisor = waiter.wake

    def receive_events(
        self, job: FetchedJob | None
    ) -> Iterator[SlotMessageEvent | SlotDiedEvent | ShutdownEvent]:
        while self._completed_futures:
            slot, future = self._completed_futures.popleft()
            is_current = (
                slot in self._pending_requests and self._pending_requests[slot][0] is future
            )
            if is_current and (
                event := self._convert_response(slot, *self._pending_requests.pop(slot))
            ):
                yield event
        while job and self._awaiting_setup:
            self._payload = self._payload or self._create_payload(job)
            self._submit_request(
                self._awaiting_setup.pop(), BatchRequest(self._attempt_id, payload=self._payload)
            )

    def take_log_records(self) -> list[bytes]:
        return []

    def set_committer(self, address: messages.SocketAddress) -> None:
        """An engine's slots upload no files."""

    def run_batch(self, slot: int, batch: messages.RunBatch, tasks: Frames) -> None:
        seconds = batch.deadline - time.monotonic()
        self._submit_request(
            slot, BatchRequest(self._attempt_id, batch.id_range, seconds, bytes(tasks[0]))
        )

    def restart_slot(self, slot: int) -> None:
        if pending := self._pending_requests.pop(slot, None):
            pending[0].cancel()
        self._counters[slot] = SlotCounters()
        self._awaiting_setup.append(slot)

    def poll_exited_slots(self) -> Iterator[SlotDiedEvent]:
        return iter(())

    def read_counters(self) -> list[SlotCounters]:
        return list(self._counters)

    def close(self, idle: Collection[int]) -> None:
        for future, _ in self._pending_requests.values():
            future.cancel()

    def _create_payload(self, job: FetchedJob) -> JobPayload:
        for output in job.bundle.outputs:
            with contextlib.suppress(OSError):  # the Committer reports it
                os.makedirs(os.path.dirname(output), exist_ok=True)
        # A job that delivers its own files through the journal needs no check.
        outputs = [] if job.bundle.commits_past_failures else job.bundle.outputs
        return JobPayload(bytes(job.encoded), self._credentials, read_output_inodes(outputs))

    def _submit_request(self, slot: int, request: BatchRequest) -> None:
        try:
            future = self._executor.submit(run_batch_request, request)
        except Exception as error:
            (future := Future()).set_exception(BrokenExecutor(capture_error(error).summary))
        self._pending_requests[slot] = future, request
        future.add_done_callback(functools.partial(self._handle_completion, slot))

    def _handle_completion(self, slot: int, future: Future[BatchResponse | None]) -> None:
        self._completed_futures.append((slot, future))
        self._wake_supervisor()

    def _convert_response(
        self, slot: int, future: Future[BatchResponse | None], request: BatchRequest
    ) -> SlotMessageEvent | SlotDiedEvent | ShutdownEvent | None:
        try:
            response = future.result()
        except BrokenExecutor as error:
            return ShutdownEvent(ErrorInfo(f"The engine has broken down: {error}"))
        except Exception as error:
            cause = capture_error(error).summary
            if request.id_range is None:
                remedy = "Its workers need this SPITS, on this version of Python"
                return SlotMessageEvent(
                    slot, messages.SlotReady(ErrorInfo(f"The engine fails. {remedy}. {cause}"))
                )
            return SlotDiedEvent(slot, None, f"was lost by the engine. {cause}")
        if response is None:  # The request reached a thread that has not loaded the job.
            self._submit_request(slot, request._replace(payload=self._payload))
            return None
        message, frames = response
        if isinstance(message, messages.BatchResult):
            units = message.completed_count if message.units is None else sum(message.units)
            previous = self._counters[slot]
            self._counters[slot] = SlotCounters(
                None, 0, previous.units + units, previous.busy_seconds + message.seconds
            )
        elif request.id_range is not None and message.error:
            return ShutdownEvent(message.error)
        return SlotMessageEvent(slot, message, frames)
