"""The Job Manager's event loop, which does the I/O for its state machine."""

import time
from collections.abc import Callable

from spits.bundling.file_transfer import FileServer
from spits.log_forwarding import handle_record
from spits.manager.scheduler import FailTask
from spits.manager.state_machine import ClearTaskFailure, EndRun, Event, ManagerStateMachine
from spits.manager.task_repr import format_encoded_task
from spits.manager.task_source import CHUNK_DELAY_SECONDS, TaskSource
from spits.serialization import encode_batch
from spits.store.failures import FailedTask, FailureLog
from spits.wire.events import (
    TICK_SECONDS,
    LogInstruction,
    MessageReceivedEvent,
    SendMessage,
    TickEvent,
    write_log,
)
from spits.wire.messages import FetchRequest, LogRecords, StopCommand
from spits.wire.sockets import Poller, ServerSocket


class ManagerServer:
    def __init__(
        self,
        state_machine: ManagerStateMachine,
        socket: ServerSocket,
        poller: Poller,
        task_source: TaskSource,
        file_server: FileServer,
        failures: FailureLog,
    ) -> None:
        self.state_machine = state_machine
        self.end: EndRun | None = None
        self._socket = socket
        self._poller = poller
        self._task_source = task_source
        self._file_server = file_server
        self._failures = failures
        self._fetch_requests: list[tuple[str, FetchRequest]] = []
        self._read_up_to = self._round_started_at = time.monotonic()
        self._round_end_count = 0

    def run(self, on_tick: Callable[[], None]) -> None:
        """Run the event loop until `end` is set, by the state machine or by another caller."""
        next_tick_at = wake_at = 0.0
        while self.end is None:
            self._poller.wait(wake_at - time.monotonic())
            deadline = time.monotonic() + TICK_SECONDS
            for peer, message, payload in self._socket.receive_messages(deadline):
                if isinstance(message, FetchRequest):
                    self._fetch_requests.append((peer, message))
                else:
                    self.handle_event(MessageReceivedEvent(peer, message, payload))
            if self._fetch_requests:
                self._answer_fetch_requests()
            now = time.monotonic()
            lag_seconds = self._measure_receive_lag(now)
            if now >= next_tick_at:
                next_tick_at = now + TICK_SECONDS
                self.handle_event(TickEvent(lag_seconds))
                on_tick()
            wake_at = self._read_tasks(next_tick_at)
            self._socket.flush()

    def handle_event(self, event: Event) -> None:
        for instruction in self.state_machine.handle_event(event, time.monotonic()):
            match instruction:
                case SendMessage(peer, message, tasks):
                    self._socket.send_message(
                        peer, message, [encode_batch(tasks)] if tasks else (), buffered=True
                    )
                case FailTask(task_id, encoded_task, attempts, worker, failure):
                    task_repr = failure.task_repr or format_encoded_task(encoded_task)
                    failed_task = FailedTask(
                        task_id, task_repr, attempts, worker, failure.error, failure.exception
                    )
                    self._failures.add_failure(failed_task)
                case LogRecords(records):
                    for record in records:
                        handle_record(record)
                case ClearTaskFailure(task_id):
                    self._failures.remove_failure(task_id)
                case LogInstruction():
                    write_log(instruction)
                case EndRun():
                    self.end = self.end or instruction

    def stop_peers(self, command: StopCommand) -> None:
        for peer in self.state_machine.peer_registry.peers:
            self._socket.send_message(peer, command)

    def _answer_fetch_requests(self) -> None:
        """Answer the pending requests.

        A probe is deferred until begin() has returned, which may create the probed directories.
        """
        heartbeat = self.state_machine.committer_heartbeat
        has_begun = self._file_server.has_remote_committer or (heartbeat and heartbeat.is_replayed)
        requests, self._fetch_requests = self._fetch_requests, []
        for peer, request in requests:
            if has_begun or not request.probes:
                self._socket.send_message(peer, *self._file_server.answer_request(request))
            else:
                self._fetch_requests.append((peer, request))

    def _measure_receive_lag(self, now: float) -> float:
        """Return an upper bound on how long a peer's message may have waited unread.

        ZeroMQ reads its peers round-robin, so after one round it has read from every peer that had
        a message waiting when the round started.
        """
        socket = self._socket
        if socket.is_drained or socket.received_count >= self._round_end_count:
            self._read_up_to = now if socket.is_drained else self._round_started_at
            self._round_started_at = now
            # Each peer may have a second connection, on which it fetches the job.
            connection_count = 2 * len(self.state_machine.peer_registry.peers)
            self._round_end_count = socket.received_count + connection_count
        return now - self._read_up_to

    def _read_tasks(self, deadline: float) -> float:
        """Pass tasks to the state machine while it needs them. Return the next wake-up time."""
        while self.state_machine.needs_tasks and (now := time.monotonic()) < deadline:
            event = self._task_source.take_tasks(self.state_machine.scheduler.prefetch_count)
            if event is None:
                if self._task_source.has_buffered_tasks:
                    return now + CHUNK_DELAY_SECONDS
                break
            self.handle_event(event)
        return deadline
