"""Builds a run's status from the Job Manager's state."""

import time
from collections import deque

import msgspec

from spits.manager.state_machine import ManagerStateMachine
from spits.store.status import LAST_COMMITS, RunStatus, WorkerSummary
from spits.throughput import compute_units_per_dollar
from spits.wire.messages import Heartbeat, WorkerInfo

_MAX_PROGRESS_SAMPLES = 60


class StatusBuilder:
    def __init__(self, initial_status: RunStatus, state_machine: ManagerStateMachine) -> None:
        """`initial_status` has the job's name and unit, and the seconds of earlier attempts."""
        self._initial_status = initial_status
        self._state = state_machine
        self._started_at = time.monotonic()
        self._progress_samples: deque[tuple[float, int]] = deque(maxlen=_MAX_PROGRESS_SAMPLES)
        """Pairs of a time and the number of tasks that had succeeded or failed by then."""

    def build_status(self, expected_count: int | None) -> RunStatus:
        state, now = self._state, time.monotonic()
        committer = state.committer_heartbeat
        computed_count, failed_count = len(state.durable_ids), len(state.failed_ids)
        total_count = expected_count
        if state.task_count and state.task_count.is_complete:
            total_count = state.task_count.task_count
        return msgspec.structs.replace(
            self._initial_status,
            total=total_count,
            computed=computed_count,
            committed=committer.committed_count if committer else 0,
            failed=failed_count,
            seconds=round(self._initial_status.seconds + now - self._started_at, 3),
            seconds_left=self._estimate_seconds_left(
                computed_count + failed_count, total_count, now
            ),
            units=committer.units if committer else 0.0,
            units_per_second=state.throughput.units_per_second,
            waiting_for=self._get_wait_reason(),
            workers=[self._summarize_worker(*item) for item in state.heartbeats.items()],
        )

    def _estimate_seconds_left(
        self, finished_count: int, total_count: int | None, now: float
    ) -> float | None:
        """Extrapolate from recent samples only, because Workers join and leave."""
        first_sample, samples = self._state.throughput.first_assignment, self._progress_samples
        if first_sample is None:
            return None
        if not samples:
            samples.append(first_sample)
        last_time, last_count = samples[-1]
        if finished_count > last_count and now - last_time >= 1:
            samples.append((now, finished_count))
        start_time, start_count = samples[0]
        if total_count is None or finished_count <= start_count:
            return None
        remaining_count = max(0, total_count - finished_count)
        return round(remaining_count * (now - start_time) / (finished_count - start_count), 1)

    def _get_wait_reason(self) -> str | None:
        state = self._state
        if not state.has_committer:
            return "the Committer"
        if not (state.committer_heartbeat and state.committer_heartbeat.is_replayed):
            return "the journal's replay"
        finished_count = len(state.scheduler.queue.terminal_ids)
        if state.task_count and finished_count >= state.task_count.task_count:
            return LAST_COMMITS
        if not state.heartbeats:
            return "Workers to join"
        if not any(heartbeat.ready_slot_count for heartbeat in state.heartbeats.values()):
            return "Workers to set up"
        return "commit() to catch up" if state.committer_heartbeat.task_id_limit == 0 else None

    def _summarize_worker(self, name: str, heartbeat: Heartbeat) -> WorkerSummary:
        info = self._state.peer_registry.peers[name].info
        assert isinstance(info, WorkerInfo)
        lease_count = len(self._state.scheduler.workers[name].leases)
        summary = WorkerSummary(
            name=name,
            **msgspec.structs.asdict(info),
            busy=min(heartbeat.ready_slot_count, lease_count),
            rate_mean=heartbeat.rate_mean,
            rate_stddev=heartbeat.rate_stddev,
            units_per_dollar=compute_units_per_dollar(heartbeat.rate_mean, info.price),
        )
        if heartbeat.is_draining:
            summary.state = "draining"
        elif heartbeat.ready_slot_count:
            summary.state = "working"
        return summary
