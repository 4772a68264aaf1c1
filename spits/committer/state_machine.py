"""The Committer's state machine: events and time in, instructions out, and no I/O."""

import math
from typing import Any

from msgspec import Struct

from spits.committer.commit_queue import (
    CommitBatch,
    CommitFailure,
    CommitQueue,
    ResultRecord,
    StopOrderedCommits,
)
from spits.id_ranges import IdRange, IdRangeSet
from spits.wire import messages as m
from spits.wire.events import (
    HEARTBEAT_INTERVAL_SECONDS,
    MANAGER,
    ExitInstruction,
    LogInstruction,
    MessageReceivedEvent,
    PauseAwareClock,
    SendMessage,
    TickEvent,
)
from spits.wire.session import SessionClient

_PROGRESS_INTERVAL_SECONDS = 0.25


class ResultsReceivedEvent(Struct, frozen=True):
    worker_name: str
    key: int
    job_version: str
    record: ResultRecord


class RecordReplayedEvent(Struct, frozen=True):
    """The journal's next record, or None after the last."""

    record: ResultRecord | None


class JournalSyncedEvent(Struct, frozen=True):
    """Every record appended so far is durable."""


class BatchCommittedEvent(Struct, frozen=True):
    commit: CommitBatch


class JobEndedEvent(Struct, frozen=True):
    """The job's callbacks have ended, with finish() or with an error."""

    message: m.JobEnded
    payload: Any = ()


class BeginJob(Struct, frozen=True):
    """Load the job, call begin(), and replay the journal."""


class AppendRecord(Struct, frozen=True):
    record: ResultRecord


class CloseJob(Struct, frozen=True):
    """No further commit follows. Call finish() if `should_finish`."""

    should_finish: bool


Event = (
    MessageReceivedEvent
    | TickEvent
    | ResultsReceivedEvent
    | RecordReplayedEvent
    | JournalSyncedEvent
    | BatchCommittedEvent
    | JobEndedEvent
    | m.LogRecords
)
Instruction = (
    SendMessage
    | LogInstruction
    | ExitInstruction
    | BeginJob
    | AppendRecord
    | CommitBatch
    | CommitFailure
    | StopOrderedCommits
    | CloseJob
)


class CommitterStateMachine:
    def __init__(
        self,
        peer_info: m.CommitterInfo,
        address: m.CommitterAddress,
        reconnect_timeout: float | None,
    ) -> None:
        self.session_client = SessionClient(peer_info, reconnect_timeout)
        self.commit_queue = CommitQueue()
        self.is_replayed = False
        self._address = address
        self._clock = PauseAwareClock()
        self._session_config: m.SessionConfig | None = None
        self._accepted_ids = IdRangeSet()
        """Tasks that have an accepted result, synced or not, or have failed permanently."""
        self._durable_ids = IdRangeSet()
        self._unreported_ranges: list[IdRange] = []
        self._failed_count = 0
        self._unsynced_records: list[tuple[ResultRecord, list[IdRange]]] = []
        self._pending_acks: dict[str, list[int]] = {}
        self._pending_barriers: dict[str, m.AckBarrierResponse] = {}
        self._deferred_failures: list[m.TasksFailed] = []
        self._task_count: m.TaskCount | None = None
        self._units = 0.0
        self._committed_count = 0
        self._is_closed = False
        self._job_ended_event: JobEndedEvent | None = None
        self._last_heartbeat: m.CommitterHeartbeat | None = None
        self._last_heartbeat_at = 0.0
        self._instructions: list[Instruction] = []

    @property
    def needs_sync(self) -> bool:
        return bool(self._unsynced_records or self._pending_acks or self._pending_barriers)

    @property
    def needs_replay(self) -> bool:
        return (
            self._session_config is not None
            and not self.is_replayed
            and not self.commit_queue.is_commit_queue_full
        )

    def accepts_results(self, job_version: str) -> bool:
        return bool(
            self.is_replayed
            and self._session_config
            and self._session_config.job_version == job_version
        )

    def is_task_accepted(self, task_id: int) -> bool:
        return task_id in self._accepted_ids

    def handle_event(self, event: Event, now: float) -> list[Instruction]:
        now = self._clock.advance_to(now)
        match event:
            case ResultsReceivedEvent():
                self._handle_results(event)
            case JournalSyncedEvent():
                self._handle_sync()
            case BatchCommittedEvent(commit):
                self._committed_count += commit.id_range[1] - commit.id_range[0]
                self.commit_queue.mark_committed(commit)
            case RecordReplayedEvent(ResultRecord() as record):
                self._enqueue_durable(record, self._accept_range(record.id_range))
            case RecordReplayedEvent(None):
                self.is_replayed = True
                for message in self._deferred_failures:
                    self._handle_failed_tasks(message)
                self._send_heartbeat(now)
            case MessageReceivedEvent(peer, message) if peer == MANAGER:
                self._handle_manager_message(self.session_client.receive_message(message, now), now)
            case m.LogRecords():
                self._instructions += self.session_client.send_message(event)
            case MessageReceivedEvent(worker_name, m.AckBarrierRequest(barrier_id)) if (
                self.is_replayed
            ):
                self._pending_barriers[worker_name] = m.AckBarrierResponse(barrier_id)
            case JobEndedEvent():
                self._job_ended_event = self._job_ended_event or event
                self._send_heartbeat(now)
                self._send_job_ended()
            case TickEvent():
                self._instructions += self.session_client.handle_tick(now)
                has_changed = self._build_heartbeat() != self._last_heartbeat
                interval_seconds = (
                    _PROGRESS_INTERVAL_SECONDS if has_changed else HEARTBEAT_INTERVAL_SECONDS
                )
                if now - self._last_heartbeat_at >= interval_seconds:
                    self._send_heartbeat(now)
        self._update_progress(now)
        instructions, self._instructions = self._instructions, []
        return instructions

    def _handle_manager_message(
        self,
        received: m.SessionMessage | m.HandshakeAccepted | LogInstruction | ExitInstruction | None,
        now: float,
    ) -> None:
        match received:
            case m.HandshakeAccepted(session_config=session_config) if (
                self._session_config is not None and self._session_config != session_config
            ):
                # A resume retries the failed tasks, which ordered commits may have skipped.
                reason = "The run was resumed. Replaying the journal."
                self._instructions.append(ExitInstruction(reason, should_restart=True))
            case m.HandshakeAccepted(session_config=session_config):
                if self._session_config is None:
                    self._session_config = session_config
                    allowed_failures = (
                        math.inf
                        if session_config.commits_past_failures
                        else session_config.allow_failures
                    )
                    self.commit_queue = CommitQueue(session_config.ordered, allowed_failures)
                    self._instructions.append(BeginJob())
                self._unreported_ranges = []
                self._instructions += self.session_client.send_message(
                    m.ResultsDurable(self._durable_ids.list_ranges())
                )
                self._send_heartbeat(now)
                self._send_job_ended()
            case m.TasksFailed() if self.is_replayed:
                self._handle_failed_tasks(received)
            case m.TasksFailed():
                self._deferred_failures.append(received)  # the journal may still have a result
            case m.TaskCount():
                self._task_count = received
            case LogInstruction() | ExitInstruction():
                self._instructions.append(received)

    def _handle_results(self, event: ResultsReceivedEvent) -> None:
        if not self.accepts_results(event.job_version):
            return
        if new_ranges := self._accept_range(event.record.id_range):
            self._unsynced_records.append((event.record, new_ranges))
            self._instructions.append(AppendRecord(event.record))
        self._pending_acks.setdefault(event.worker_name, []).append(event.key)

    def _handle_sync(self) -> None:
        for record, new_ranges in self._unsynced_records:
            self._enqueue_durable(record, new_ranges)
        self._send_durable_ranges()
        self._instructions += [
            SendMessage(worker_name, m.ResultsAck(keys))
            for worker_name, keys in self._pending_acks.items()
        ]
        self._instructions += [
            SendMessage(worker_name, response)
            for worker_name, response in self._pending_barriers.items()
        ]
        self._unsynced_records, self._pending_acks, self._pending_barriers = [], {}, {}

    def _handle_failed_tasks(self, message: m.TasksFailed) -> None:
        for task_id in message.task_ids:
            if self._accept_range((task_id, task_id + 1)):
                self._failed_count += 1
                self._instructions += self.commit_queue.skip_task(task_id, message.output)

    def _accept_range(self, id_range: IdRange) -> list[IdRange]:
        """Accept `id_range`, and return the parts that are new. A task's first result wins."""
        new_ranges = self._accepted_ids.get_missing_ranges(id_range)
        self._accepted_ids.add_range(id_range)
        return new_ranges

    def _enqueue_durable(self, record: ResultRecord, new_ranges: list[IdRange]) -> None:
        for id_range in new_ranges:
            self._durable_ids.add_range(id_range)
            self._unreported_ranges.append(id_range)
            self._units += record.sum_units(id_range)
            self._instructions += self.commit_queue.add_batch(CommitBatch(record, id_range))

    def _update_progress(self, now: float) -> None:
        """Report a change in backpressure, and close the job once every task is accepted."""
        if self._last_heartbeat:
            has_backpressure = self._get_task_id_limit() is not None
            had_backpressure = self._last_heartbeat.task_id_limit is not None
            if has_backpressure != had_backpressure:
                self._send_heartbeat(now)
        task_count, session_config = self._task_count, self._session_config
        if (
            self._is_closed
            or self._unsynced_records
            or not (task_count and session_config and self.is_replayed)
        ):
            return
        if self._accepted_ids.contains_range((0, task_count.task_count)):
            self._is_closed = True
            should_finish = (
                task_count.is_complete and self._failed_count <= session_config.allow_failures
            )
            self._instructions.append(CloseJob(should_finish))

    def _get_task_id_limit(self) -> int | None:
        if self.commit_queue.is_commit_queue_full:
            return 0
        # The tasks that the reorder buffer waits for have lower ids, and must still be assigned.
        return self._durable_ids.end if self.commit_queue.is_reorder_buffer_full else None

    def _build_heartbeat(self) -> m.CommitterHeartbeat:
        durable_count, task_id_limit = len(self._durable_ids), self._get_task_id_limit()
        return m.CommitterHeartbeat(
            self._address,
            self.is_replayed,
            durable_count,
            self._committed_count,
            self._units,
            task_id_limit,
        )

    def _send_heartbeat(self, now: float) -> None:
        self._send_durable_ranges()
        self._last_heartbeat, self._last_heartbeat_at = self._build_heartbeat(), now
        self._instructions += self.session_client.send_message(self._last_heartbeat)

    def _send_job_ended(self) -> None:
        if self._job_ended_event:
            self._instructions += self.session_client.send_message(
                self._job_ended_event.message, self._job_ended_event.payload
            )

    def _send_durable_ranges(self) -> None:
        if self._unreported_ranges:
            self._instructions += self.session_client.send_message(
                m.ResultsDurable(IdRangeSet(self._unreported_ranges).list_ranges())
            )
            self._unreported_ranges = []
