"""A Worker's state machine: events and time in, instructions out, and no I/O."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from spits.error_info import ErrorInfo
from spits.throughput import SlotCounters, ThroughputEstimator
from spits.units import format_duration
from spits.wire import messages as m
from spits.wire.events import (
    HEARTBEAT_INTERVAL_SECONDS,
    MANAGER,
    ExitInstruction,
    LogInstruction,
    MessageReceivedEvent,
    PauseAwareClock,
    SendMessage,
)
from spits.wire.session import SessionClient
from spits.worker.lease_table import LeaseTable, LocalLease, RestartSlot, StartBatch
from spits.worker.outbox import Outbox

_MAX_FAILED_STARTS = 3
_COMMITTER_TIMEOUT_SECONDS = 15.0


class CountersReadEvent(Struct, frozen=True):
    """The Worker's tick. It has every slot's counters, read after the event's time was taken."""

    slots: Sequence[SlotCounters]


class SlotMessageEvent(Struct, frozen=True):
    slot: int
    message: m.SlotReady | m.BatchResult
    payload: Any = ()


class SlotDiedEvent(Struct, frozen=True):
    slot: int
    task_id: int | None
    cause: str
    traceback: str = ""


class DrainEvent(Struct, frozen=True):
    """Finish the running tasks, deliver their results, and exit."""


class ShutdownEvent(Struct, frozen=True):
    error: ErrorInfo | None = None


class LoadJob(Struct, frozen=True):
    """Fetch the job and set up the slots."""


class ConnectToCommitter(Struct, frozen=True):
    committer: m.CommitterAddress


Event = (
    MessageReceivedEvent
    | CountersReadEvent
    | SlotMessageEvent
    | SlotDiedEvent
    | DrainEvent
    | ShutdownEvent
)
Instruction = (
    SendMessage
    | LogInstruction
    | ExitInstruction
    | StartBatch
    | RestartSlot
    | LoadJob
    | ConnectToCommitter
)


class WorkerStateMachine:
    def __init__(self, peer_info: m.WorkerInfo, reconnect_timeout: float | None) -> None:
        self.lease_table = LeaseTable()
        self.throughput = ThroughputEstimator(peer_info.slots)
        self.session_client = SessionClient(peer_info, reconnect_timeout)
        self.is_draining = False
        self.completed_task_count = 0
        self.completed_units = 0.0
        self._reconnect_timeout = reconnect_timeout
        self._clock = PauseAwareClock()
        self._outbox = Outbox()
        self._committer_address: m.CommitterAddress | None = None
        self._next_heartbeat_at = self._coalescing_delay = 0.0
        self._has_requested_job = False
        self._failed_start_count = 0
        self._has_logged_committer_timeout = False
        self._instructions: list[Instruction] = []

    @property
    def is_connected(self) -> bool:
        return self.session_client.is_connected(self._clock.now)

    @property
    def coalescing_delay(self) -> float:
        """Seconds for which messages may be buffered: zero if a slot could run out of work."""
        return self._coalescing_delay if self.lease_table.queued else 0.0

    def handle_event(self, event: Event, now: float) -> list[Instruction]:
        wall_time, now = now, self._clock.advance_to(now)
        match event:
            case SlotMessageEvent(slot, m.BatchResult() as batch_result, payload):
                self._handle_batch_result(slot, batch_result, payload, now)
            case MessageReceivedEvent(peer, message, payload) if peer == MANAGER:
                self._handle_manager_message(
                    self.session_client.receive_message(message, now), payload, now, wall_time
                )
            case MessageReceivedEvent(_, m.ResultsAck() | m.AckBarrierResponse() as message):
                self._instructions += self._outbox.handle_response(message, now)
            case CountersReadEvent(slot_counters):
                self._handle_tick(slot_counters, now, wall_time)
            case SlotMessageEvent(slot, m.SlotReady(None)):
                self._failed_start_count = 0
                self.lease_table.mark_idle(slot)
                self._send_heartbeat(now)
            case SlotMessageEvent(slot, m.SlotReady(ErrorInfo() as error)):
                self._handle_failed_start(slot, error)
            case SlotDiedEvent():
                self._handle_slot_death(event, now)
            case DrainEvent():
                self.is_draining = True
                self._send_heartbeat(now)
                for lease_id in list(self.lease_table.queued):
                    self._release_lease(lease_id)
            case ShutdownEvent(error):
                reason = "Exited without finishing the running tasks."
                self._exit_worker(ExitInstruction(reason, error, is_interrupted=True))
        instructions = [*self.lease_table.start_batches(wall_time), *self._instructions]
        self._instructions = []
        return instructions

    def _handle_manager_message(
        self,
        received: m.SessionMessage | m.HandshakeAccepted | LogInstruction | ExitInstruction | None,
        payload: Any,
        now: float,
        wall_time: float,
    ) -> None:
        match received:
            case m.AssignLease(lease_id, id_range, seconds):
                self.lease_table.queued[lease_id] = LocalLease(lease_id, id_range, payload, seconds)
                if self.is_draining:
                    self._release_lease(lease_id)
            case m.RevokeLease(lease_id):
                self._release_lease(lease_id)
            case m.CancelLease(lease_id):
                self._release_lease(lease_id)
                self.lease_table.cancel_lease(lease_id, wall_time)
            case m.HeartbeatAck(committer, coalescing_delay):
                self._coalescing_delay = coalescing_delay
                if committer and committer != self._committer_address:
                    self._committer_address = committer
                    self._instructions += [
                        ConnectToCommitter(committer),
                        *self._outbox.resend_all(now),
                    ]
            case m.HandshakeAccepted():
                leases = {
                    lease.lease_id: lease.id_range for lease in self.lease_table.list_leases()
                }
                self._send_message(m.WorkerStateSync(leases, self._outbox.list_ranges()))
                self._send_heartbeat(now)
                if not self._has_requested_job:
                    self._has_requested_job = True
                    self._instructions.append(LoadJob())
            case LogInstruction():
                self._instructions.append(received)
            case ExitInstruction():
                self._send_message(m.WorkerExit())
                self._instructions.append(received)

    def _handle_batch_result(
        self, slot: int, batch_result: m.BatchResult, payload: Any, now: float
    ) -> None:
        lease, completed_count = self.lease_table.running[slot], batch_result.completed_count
        start, stop = lease.id_range
        completed_range = (start, start + completed_count)
        lease.id_range = (start + completed_count, stop)
        if batch_result.is_last:
            self._restart_slot(slot, None, now)
        elif not batch_result.is_partial:
            self.lease_table.mark_idle(slot)
        seconds, size_bytes = batch_result.seconds, batch_result.size_bytes
        self._send_message(
            m.LeaseFinished(
                lease.lease_id,
                completed_count,
                seconds,
                size_bytes,
                batch_result.failure,
                batch_result.is_partial,
            )
        )
        if completed_count and self.session_client.session_config:
            self.completed_task_count += completed_count
            self.completed_units += (
                completed_count if batch_result.units is None else sum(batch_result.units)
            )
            version = self.session_client.session_config.job_version
            results = m.ResultsMessage(
                self.completed_task_count,
                version,
                completed_range,
                batch_result.units,
                batch_result.shared_memory,
                batch_result.files,
            )
            self._instructions.append(self._outbox.send_results(results, payload, now))

    def _handle_slot_death(self, event: SlotDiedEvent, now: float) -> None:
        if lease := self.lease_table.running.get(event.slot):
            message = lease.build_failure_message(
                event.task_id, ErrorInfo(f"Its process {event.cause}", event.traceback)
            )
            self._restart_slot(event.slot, message, now)
        elif event.slot in self.lease_table.idle_slots:
            self._restart_slot(event.slot, None, now)
        else:
            cause = f"While setting up, a slot's process {event.cause}"
            self._handle_failed_start(event.slot, ErrorInfo(cause, event.traceback))

    def _handle_failed_start(self, slot: int, error: ErrorInfo) -> None:
        self._failed_start_count += 1
        if self._failed_start_count < _MAX_FAILED_STARTS and not error.is_usage_error:
            self._instructions.append(RestartSlot(slot))
        else:
            self._exit_worker(ExitInstruction(error=error))

    def _handle_tick(
        self, slot_counters: Sequence[SlotCounters], now: float, wall_time: float
    ) -> None:
        self.throughput.record_counters(slot_counters, now)
        session_config = self.session_client.session_config
        timeout = session_config.task_timeout if session_config else None
        messages = self.lease_table.check_running_leases(
            slot_counters, wall_time, timeout, self._clock.resumed_at
        )
        for slot, message in messages:
            if isinstance(message, m.LeaseFinished):
                self._restart_slot(slot, message, now)
            else:
                self._send_message(message)
        self._instructions += self.session_client.handle_tick(now)
        self._instructions += self._outbox.handle_tick(now)
        if now >= self._next_heartbeat_at:
            self._send_heartbeat(now)
        self._check_committer_timeout(now)
        # While connected, a drained Worker waits for a StopCommand, so that no task runs again.
        is_delivering = (
            self._outbox and self._outbox.get_wait_seconds(now) <= _COMMITTER_TIMEOUT_SECONDS
        )
        if self.is_draining and not (
            self.lease_table.running or is_delivering or self.is_connected
        ):
            self._exit_worker(ExitInstruction("Drained."))

    def _check_committer_timeout(self, now: float) -> None:
        wait_seconds = self._outbox.get_wait_seconds(now)
        if wait_seconds <= _COMMITTER_TIMEOUT_SECONDS:
            self._has_logged_committer_timeout = False
        elif self._reconnect_timeout is not None and self._committer_address and self.is_connected:
            text = (
                f"The Committer has not responded for {format_duration(wait_seconds)}. If it is "
                f"running, check that its port, {self._committer_address.port}, can be reached."
            )
            if wait_seconds > self._reconnect_timeout:
                self._exit_worker(ExitInstruction(error=ErrorInfo(text)))
            elif not self._has_logged_committer_timeout:
                self._has_logged_committer_timeout = True
                self._instructions.append(LogInstruction(text, is_warning=True))

    def _restart_slot(self, slot: int, message: m.LeaseFinished | None, now: float) -> None:
        self.lease_table.remove_slot(slot)
        self.throughput.reset_slot(slot)
        self._instructions.append(RestartSlot(slot))
        self._send_heartbeat(now)  # first, so that the retry is not queued behind the slot's setup
        if message:
            self._send_message(message)

    def _release_lease(self, lease_id: int) -> None:
        if self.lease_table.queued.pop(lease_id, None):
            self._send_message(m.LeaseFinished(lease_id))

    def _exit_worker(self, instruction: ExitInstruction) -> None:
        self._send_message(m.WorkerExit(instruction.error))
        self._instructions.append(instruction)

    def _send_heartbeat(self, now: float) -> None:
        self._next_heartbeat_at = now + HEARTBEAT_INTERVAL_SECONDS
        self._send_message(
            m.Heartbeat(
                self.lease_table.ready_slot_count,
                self.is_draining,
                self.throughput.mean,
                self.throughput.stddev,
            )
        )

    def _send_message(self, body: m.SessionMessage) -> None:
        self._instructions += self.session_client.send_message(body)
