"""The Job Manager's state machine: events and time in, instructions out, and no I/O."""

from itertools import count
from typing import Any

from msgspec import Struct

from spits.error_info import ErrorInfo
from spits.id_ranges import IdRangeSet
from spits.manager.peer_registry import PeerRegistry
from spits.manager.run_throughput import RunThroughput
from spits.manager.scheduler import FailTask, Scheduler
from spits.units import format_count, format_duration
from spits.wire import messages as m
from spits.wire.events import (
    HEARTBEAT_TIMEOUT_SECONDS,
    LogInstruction,
    MessageReceivedEvent,
    PauseAwareClock,
    SendMessage,
    TickEvent,
)

_ABORT_FAILURE_COUNT = 32
_SLOW_ABORT_FAILURE_COUNT = 8
"""The threshold once `_SLOW_ABORT_SECONDS` have passed since the first failure."""
_SLOW_ABORT_SECONDS = 30.0
_ABORT_WORKER_ERROR_COUNT = 3


class TasksReadEvent(Struct, frozen=True):
    tasks: list[Any]
    remaining_count: int | None = None
    """The estimated number of tasks in the source after these, if it is known."""


class SourceExhaustedEvent(Struct, frozen=True):
    error: ErrorInfo | None = None


class WorkerDiedEvent(Struct, frozen=True):
    """A Worker's process is known to have exited, so there is no need to wait for a timeout."""

    name: str


class ClearTaskFailure(Struct, frozen=True):
    """A task that was marked as permanently failed has a durable result after all."""

    task_id: int


class EndRun(Struct, frozen=True):
    state: m.EndState
    error: ErrorInfo | None = None
    result_fields: bytes = b"{}"
    payload: Any = ()


Event = MessageReceivedEvent | TickEvent | TasksReadEvent | SourceExhaustedEvent | WorkerDiedEvent
Instruction = SendMessage | LogInstruction | FailTask | ClearTaskFailure | EndRun | m.LogRecords


class ManagerStateMachine:
    def __init__(
        self,
        session_config: m.SessionConfig,
        retries: int = 2,
        speculate: bool = True,
        local_worker_prefix: str | None = None,
        local_committer_name: str | None = None,
        retries_exceptions: bool = True,
    ) -> None:
        """`local_worker_prefix` and `local_committer_name` identify the launcher's processes."""
        # Attempt ids are times in nanoseconds, so no token or lease id is ever reused.
        unique_ids = count(session_config.attempt_id)
        self.peer_registry = PeerRegistry(session_config, unique_ids, local_committer_name)
        self.scheduler = Scheduler(unique_ids, retries, speculate, retries_exceptions)
        self.throughput = RunThroughput()
        self.durable_ids = IdRangeSet()
        self.failed_ids = IdRangeSet()
        self.heartbeats: dict[str, m.Heartbeat] = {}
        self.committer_heartbeat: m.CommitterHeartbeat | None = None
        self.task_count: m.TaskCount | None = None
        self._session_config = session_config
        self._failure_outputs: dict[int, bytes] = {}
        self._local_worker_prefix = local_worker_prefix
        self._clock = PauseAwareClock()
        self._committer_name: str | None = None
        self._committer_ready_at: float | None = None
        self._source_error: ErrorInfo | None = None
        self._first_failure: tuple[float, FailTask] | None = None
        self._worker_error_count = 0
        self._has_seen_ready_slot = False
        self._instructions: list[Instruction] = []

    @property
    def needs_tasks(self) -> bool:
        queue = self.scheduler.queue
        if self.task_count or queue.pending_ids:
            return False
        heartbeat = self.committer_heartbeat
        if not (heartbeat and heartbeat.is_replayed):
            return False
        return heartbeat.task_id_limit is None or queue.task_count < heartbeat.task_id_limit

    @property
    def has_committer(self) -> bool:
        return self._committer_name is not None

    def handle_event(self, event: Event, now: float) -> list[Instruction]:
        now = self._clock.advance_to(now)
        match event:
            case MessageReceivedEvent(peer, m.SequencedMessage() as message, payload):
                self._handle_sequenced_message(peer, message, payload, now)
            case MessageReceivedEvent(peer, m.HandshakeRequest() as request):
                self._handle_handshake(peer, request, now)
            case TasksReadEvent(tasks, remaining_count):
                self.scheduler.add_tasks(tasks, remaining_count)
            case SourceExhaustedEvent(error):
                self._source_error = error
                self.task_count = m.TaskCount(
                    self.scheduler.queue.task_count, is_complete=error is None
                )
                self._send_message(self._committer_name, self.task_count)
            case WorkerDiedEvent(name):
                self._remove_peer(name, "was killed")
            case TickEvent(lag_seconds):
                self._handle_tick(now, lag_seconds)
        self.scheduler.assign_leases(now)
        self._emit_scheduler_decisions(now)
        instructions, self._instructions = self._instructions, []
        return instructions

    def _handle_handshake(self, name: str, request: m.HandshakeRequest, now: float) -> None:
        response = self.peer_registry.handle_handshake(name, request, now)
        if isinstance(response, m.HandshakeRejected):
            action = "Requested a job reload from" if response.is_job_stale else "Rejected"
            text = f"{action} {name}. {response.reason}"
            self._instructions.append(LogInstruction(text, is_warning=not response.is_job_stale))
        if response:
            self._instructions.append(SendMessage(name, response))

    def _handle_sequenced_message(
        self, name: str, message: m.SequencedMessage, payload: Any, now: float
    ) -> None:
        peer = self.peer_registry.peers.get(name)
        body = peer.session.unwrap_message(message) if peer else None
        if peer is None or peer.session.is_broken or peer.session.token != message.token:
            self._instructions.append(SendMessage(name, m.SessionReset(message.token)))
        elif body is not None:
            peer.last_seen = now
            if isinstance(peer.info, m.WorkerInfo):
                self._handle_worker_message(name, peer.info, body, now)
            elif not self.peer_registry.is_superseded(peer.info):
                self._handle_committer_message(name, body, payload, now)

    def _handle_worker_message(
        self, name: str, peer_info: m.WorkerInfo, body: m.SessionMessage, now: float
    ) -> None:
        match body:
            case m.LeaseFinished():
                self.scheduler.finish_lease(name, body, now)
            case m.LeaseTruncated():
                self.scheduler.truncate_lease(name, body)
            case m.Heartbeat():
                self.heartbeats[name] = body
                self._has_seen_ready_slot |= body.ready_slot_count > 0
                self.scheduler.handle_heartbeat(name, body, now, self._committer_ready_at)
                self._send_message(name, self._build_heartbeat_ack())
                self._stop_worker_if_drained(name)
            case m.WorkerStateSync():
                if name not in self.scheduler.workers and not self._is_local_worker(name):
                    text = f"{name} joined with {format_count(peer_info.slots, 'slot')}."
                    self._instructions.append(LogInstruction(text))
                self.scheduler.sync_worker(name, body, now)
                self._send_message(name, self._build_heartbeat_ack())
            case m.WorkerExit(error):
                self._remove_peer(name, None)
                if error:
                    self._handle_worker_error(name, error)

    def _handle_committer_message(
        self, name: str, body: m.SessionMessage, payload: Any, now: float
    ) -> None:
        match body:
            case m.ResultsDurable(id_ranges):
                self.throughput.record_durable_results(self._clock.wall_time)
                for id_range in id_ranges:
                    self.durable_ids.add_range(id_range)
                    self.scheduler.mark_terminal(id_range)
                    for part in self.failed_ids.intersect_range(id_range):
                        self.failed_ids.remove_range(part)
                        self._instructions += map(ClearTaskFailure, range(*part))
                self.scheduler.unblock_workers()
                if not self.peer_registry.peers[name].session.sent_count:
                    self._send_state_to_committer(name)
            case m.CommitterHeartbeat():
                self._handle_committer_heartbeat(name, body, now)
            case m.LogRecords():
                self._instructions.append(body)
            case m.JobEnded():
                self._instructions.append(self._build_end_instruction(body, payload))

    def _send_state_to_committer(self, name: str) -> None:
        """Send the state that the Committer may have missed before this session."""
        self._committer_name = name
        for task_id, output in self._failure_outputs.items():
            if task_id in self.failed_ids:
                self._send_message(name, m.TasksFailed([task_id], output))
        failed_ranges = self.failed_ids.list_ranges()
        task_ids = [task_id for id_range in failed_ranges for task_id in range(*id_range)]
        self._send_message(name, m.TasksFailed(task_ids))
        if self.task_count:
            self._send_message(name, self.task_count)

    def _handle_committer_heartbeat(
        self, name: str, heartbeat: m.CommitterHeartbeat, now: float
    ) -> None:
        has_new_address = (
            self.committer_heartbeat is None
            or self.committer_heartbeat.address != heartbeat.address
        )
        self.committer_heartbeat = heartbeat
        self.throughput.record_heartbeat(heartbeat)
        if self._committer_ready_at is None or has_new_address or not heartbeat.is_replayed:
            self._committer_ready_at = now
        if has_new_address:
            for worker_name in self.scheduler.workers:
                self._send_message(worker_name, self._build_heartbeat_ack())
        self._send_message(name, self._build_heartbeat_ack())
        if heartbeat.is_replayed and heartbeat.durable_count < len(self.durable_ids):
            lost_results = format_count(len(self.durable_ids) - heartbeat.durable_count, "result")
            cause = (
                f"The Committer's journal has lost {lost_results}. A resume computes them again."
            )
            self._instructions.append(EndRun("interrupted", ErrorInfo(cause)))

    def _handle_tick(self, now: float, lag_seconds: float) -> None:
        for name, peer in list(self.peer_registry.peers.items()):
            if now - lag_seconds - peer.last_seen > HEARTBEAT_TIMEOUT_SECONDS:
                self._remove_peer(
                    name, f"sent no heartbeat for {format_duration(HEARTBEAT_TIMEOUT_SECONDS)}"
                )
            elif name in self.heartbeats:
                self._stop_worker_if_drained(name)
        has_backpressure = (
            self.committer_heartbeat is not None
            and self.committer_heartbeat.task_id_limit is not None
        )
        self.scheduler.rebalance_leases(
            now, may_speculate=self.task_count is not None or has_backpressure
        )
        self._abort_if_initial_tasks_failed(now)

    def _remove_peer(self, name: str, loss_reason: str | None) -> None:
        """Remove a peer. `loss_reason` is None if it exited in an orderly way."""
        self.peer_registry.peers.pop(name, None)
        self.heartbeats.pop(name, None)
        if name in self.scheduler.workers:
            self.scheduler.remove_worker(name, is_lost=loss_reason is not None)
            if loss_reason:
                text = f"{name} {loss_reason}. Its tasks are reassigned."
                self._instructions.append(LogInstruction(text, is_warning=True))
            elif not self._is_local_worker(name):
                self._instructions.append(LogInstruction(f"{name} left."))
        elif name == self._committer_name:
            self._committer_name = self._committer_ready_at = None
            self._instructions.append(
                LogInstruction(f"The Committer {loss_reason}. Waiting for it.")
            )

    def _stop_worker_if_drained(self, name: str) -> None:
        worker = self.scheduler.workers[name]
        if worker.is_draining and not worker.leases:
            worker.prune_delivered(self.scheduler.queue.terminal_ids)
            if not worker.undelivered:
                self._instructions.append(SendMessage(name, m.StopCommand("done", "Drained.")))

    def _handle_worker_error(self, name: str, error: ErrorInfo) -> None:
        self._worker_error_count += 1
        if self._is_local_worker(name):
            is_fatal = not any(worker.slot_count for worker in self.scheduler.workers.values())
        else:
            is_fatal = (
                self._worker_error_count >= _ABORT_WORKER_ERROR_COUNT
                and not self._has_seen_ready_slot
            )
        if is_fatal or error.invalidates_journal:
            self._instructions.append(EndRun("failed", error))
        else:
            self._instructions.append(
                LogInstruction(f"{name} cannot run the job. {error}", is_warning=True)
            )

    def _abort_if_initial_tasks_failed(self, now: float) -> None:
        """End the run if its first tasks have all failed and no task has succeeded.

        Only consecutive failures from task 0 on count. Failures often finish sooner than successes,
        so any other sample could abort a job whose tasks mostly succeed.
        """
        if self._first_failure is None or self.durable_ids or 0 not in self.failed_ids:
            return
        first_failed_at, first_failure = self._first_failure
        failure_count = self.failed_ids.get_first_range()[1]
        threshold = (
            _SLOW_ABORT_FAILURE_COUNT
            if now - first_failed_at > _SLOW_ABORT_SECONDS
            else _ABORT_FAILURE_COUNT
        )
        if failure_count >= threshold and failure_count > self._session_config.allow_failures:
            cause = (
                f"The first {failure_count:,} tasks all failed, so the job was stopped. If that "
                f"many are expected to fail, set --allow-failures. Task {first_failure.id}: "
            )
            error = first_failure.failure.error
            self._instructions.append(
                EndRun("failed", ErrorInfo(cause + error.summary, error.traceback))
            )

    def _build_end_instruction(self, message: m.JobEnded, payload: Any) -> EndRun:
        if message.is_finished:
            return EndRun("done", None, message.result_fields, payload)
        state: m.EndState = "interrupted" if message.is_machine_fault else "failed"
        return EndRun(state, message.error or self._source_error)

    def _emit_scheduler_decisions(self, now: float) -> None:
        decisions, self.scheduler.decisions = self.scheduler.decisions, []
        for decision in decisions:
            if isinstance(decision, FailTask):
                self.failed_ids.add_range((decision.id, decision.id + 1))
                self._first_failure = self._first_failure or (now, decision)
                self._instructions.append(decision)
                if output := decision.failure.output:
                    self._failure_outputs[decision.id] = output
                self._send_message(self._committer_name, m.TasksFailed([decision.id], output))
                self._abort_if_initial_tasks_failed(now)
            else:
                self.throughput.record_assignment(self._clock.wall_time, len(self.durable_ids))
                self._send_message(decision.worker, decision.body, decision.tasks)

    def _build_heartbeat_ack(self) -> m.HeartbeatAck:
        return m.HeartbeatAck(
            self.committer_heartbeat.address if self.committer_heartbeat else None,
            self.scheduler.coalescing_delay,
        )

    def _send_message(self, name: str | None, body: m.SessionMessage, payload: Any = None) -> None:
        if (
            name is not None
            and (peer := self.peer_registry.peers.get(name))
            and peer.session.is_open
        ):
            self._instructions.append(
                SendMessage(name, peer.session.wrap_message(body), payload or ())
            )

    def _is_local_worker(self, name: str) -> bool:
        return self._local_worker_prefix is not None and name.startswith(self._local_worker_prefix)
