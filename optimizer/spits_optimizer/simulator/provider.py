"""A discrete-event simulation of a spot market: prices, capacity, instances and their metrics."""

import heapq
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal

from spits_optimizer.model import JobProgress
from spits_optimizer.provider import (
    InstanceHeartbeat,
    InsufficientCapacityError,
    LaunchRequest,
    ProviderInstance,
)
from spits_optimizer.providers.aws.config import build_billing_terms
from spits_optimizer.providers.aws.instance_types import get_spot_quota_group
from spits_optimizer.providers.in_memory import InMemoryProvider
from spits_optimizer.simulator.random_streams import MarketRandomStreams, build_constant_price_path
from spits_optimizer.simulator.resolved_scenario import AvailabilityTrace, Pool, ResolvedScenario
from spits_optimizer.simulator.workload import SimulatedWorker, SimulatedWorkload

SPEED_INTERVAL_SECONDS = 60.0
"""Speeds are resampled at this interval, and are constant in between."""

_HEAD_TYPE = "head"
_TIME_RESOLUTION_SECONDS = 1e-3


@dataclass(slots=True, eq=False)
class _SimulatedInstance:
    instance: ProviderInstance
    rng: random.Random
    speed_factor: float
    """This instance's speed over its type's."""
    worker: SimulatedWorker | None = None
    """None until the instance has booted."""
    has_preemption_notice: bool = False


class SimulatedProvider(InMemoryProvider):
    def __init__(
        self, resolved: ResolvedScenario, seed: int, on_preemption_notice: Callable[[str], None]
    ) -> None:
        scenario = resolved.scenario
        self.now = resolved.start_time
        self.random_streams = MarketRandomStreams(resolved, seed)
        self.workload = SimulatedWorkload(scenario.work, scenario.tasks, resolved.start_time)
        self.cost_usd = 0.0
        """The cost of the instances that have ended."""
        self.interruption_count = 0
        self._resolved = resolved
        self._on_preemption_notice = on_preemption_notice
        self._event_queue: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._sequence_numbers = count()
        self._simulated_instances: dict[str, _SimulatedInstance] = {}
        self._launch_counts_by_type: Counter[str] = Counter()
        self._phase_index = 0
        super().__init__(
            clock=lambda: self.now,
            specs=resolved.specs.values(),
            prices={},
            on_demand_prices=resolved.on_demand_prices | {_HEAD_TYPE: scenario.head_price},
            quota=scenario.quota,
            # The simulated cost covers only the instances, as in the paper.
            billing=replace(build_billing_terms(scenario), hourly_overhead_usd=0.0),
            get_quota_group=get_spot_quota_group,
        )
        self.capacity = dict(resolved.capacity)
        self._head_id = self.add_head(_HEAD_TYPE, zone=resolved.pools[0][1]).id
        for pool in resolved.pools:
            self._update_price(pool)
        for pool, trace in resolved.traces.items():
            sample_index = int(self.random_streams.trace_offset_seconds // trace.gap_seconds)
            self._update_capacity(pool, trace, sample_index)
        # Offset so that the delayed metrics are published at multiples of the interval.
        first_report_delay = (
            -scenario.metric_delay % SPEED_INTERVAL_SECONDS or SPEED_INTERVAL_SECONDS
        )
        self.schedule_event(self.now + first_report_delay, self._report_metrics)

    def schedule_event(self, time: float, callback: Callable[..., None], *arguments: Any) -> None:
        """Schedule `callback(*arguments)`. Events at the same `time` run in scheduling order."""
        if time < math.inf:
            event = time, next(self._sequence_numbers), callback, arguments
            heapq.heappush(self._event_queue, event)

    def process_next_event(self) -> None:
        """Advance to the next event and run it, unless the job finishes first."""
        time, _, callback, arguments = heapq.heappop(self._event_queue)
        self.workload.advance_to(time)
        self.now = self.workload.now
        if not self.workload.is_finished:
            callback(*arguments)

    def drain_instance(self, instance_id: str) -> None:
        simulated = self._simulated_instances.get(instance_id)
        if simulated and simulated.worker and not simulated.worker.is_draining:
            simulated.worker.is_draining = True
            self._shut_down_when_drained(instance_id)

    def add_instance(
        self, instance_type: str, zone: str, spot: bool, token: str | None = None
    ) -> ProviderInstance:
        instance = super().add_instance(instance_type, zone, spot, token)
        if instance_type == _HEAD_TYPE:
            return instance
        self._launch_counts_by_type[instance_type] += 1
        launch_number = self._launch_counts_by_type[instance_type]
        rng = self.random_streams.create_rng("instance", instance_type, launch_number)
        speed_factor = self._sample_noise_factor(rng)
        self._simulated_instances[instance.id] = _SimulatedInstance(instance, rng, speed_factor)
        boot_seconds = rng.choice(self._resolved.boot_durations)
        self.schedule_event(self.now + boot_seconds, self._start_worker, instance.id)
        # Drawn for every instance, so that the later draws do not depend on the settings.
        normalized_lifetime = rng.expovariate(1)
        interruption_rate = self._resolved.get_interruption_rate(instance_type)
        if spot and interruption_rate:
            notice_time = self.now + 3600 * normalized_lifetime / interruption_rate
            self.schedule_event(notice_time, self._send_preemption_notice, instance.id)
        return instance

    def end_instance(
        self, instance_id: str, state: Literal["stopped", "ended", "interrupted"] = "ended"
    ) -> None:
        instance = self.actual_instances[instance_id]
        if instance.state != "up":
            return
        super().end_instance(instance_id, state)
        self.reported_heartbeats.pop(instance_id, None)
        simulated = self._simulated_instances.pop(instance_id, None)
        if simulated and simulated.worker:
            self.workload.remove_worker(simulated.worker)
        if state == "interrupted":
            self.interruption_count += 1
            if self.now - instance.launched_at < self.billing.free_interruption_seconds:
                return
        if instance.spot:
            price_path = self.random_streams.price_paths[instance.type, instance.zone]
        else:
            price_path = build_constant_price_path(self.on_demand_prices[instance.type])
        self.cost_usd += price_path.compute_cost(instance.launched_at, self.now)

    def _get_launchable_count(self, request: LaunchRequest) -> int:
        pool = request.type, request.zone
        if request.spot and self.random_streams.is_out_of_capacity(pool, self.now):
            raise InsufficientCapacityError(
                f"There is no capacity for {request.type} in {request.zone}."
            )
        return super()._get_launchable_count(request)

    def _update_price(self, pool: Pool) -> None:
        price_path = self.random_streams.price_paths[pool]
        if (price := price_path.get_price(self.now)) is not None:
            self.prices[pool] = price
        self.schedule_event(price_path.get_next_change_time(self.now), self._update_price, pool)

    def _update_capacity(self, pool: Pool, trace: AvailabilityTrace, sample_index: int) -> None:
        """Apply one sample of `trace`, preempt any excess instances, and schedule the next change.

        A binary trace was recorded with a single instance, so 1 means unlimited capacity.
        """
        counts = trace.counts
        available_count = counts[sample_index % len(counts)]
        limit = math.inf if available_count == 1 and trace.is_binary else available_count
        self.capacity[pool] = int(min(limit, self._resolved.capacity.get(pool, 10**9)))
        instances = (simulated.instance for simulated in self._simulated_instances.values())
        pool_instances = [
            instance
            for instance in instances
            if instance.spot and (instance.type, instance.zone) == pool
        ]
        for instance in pool_instances[self.capacity[pool] :]:
            self.schedule_event(self.now, self._send_preemption_notice, instance.id)
        for next_index in range(sample_index + 1, sample_index + len(counts)):
            if counts[next_index % len(counts)] != available_count:
                time = self._resolved.start_time + next_index * trace.gap_seconds
                time -= self.random_streams.trace_offset_seconds
                self.schedule_event(time, self._update_capacity, pool, trace, next_index)
                break

    def _start_worker(self, instance_id: str) -> None:
        simulated = self._simulated_instances.get(instance_id)
        if simulated and not simulated.has_preemption_notice:
            instance_type = simulated.instance.type
            speed = self._get_type_speed(instance_type) * simulated.speed_factor
            simulated.worker = SimulatedWorker(self._resolved.get_slot_count(instance_type), speed)
            self.workload.add_worker(simulated.worker)
            self._advance_phase_when_due()

    def _send_preemption_notice(self, instance_id: str) -> None:
        simulated = self._simulated_instances.get(instance_id)
        if simulated and not simulated.has_preemption_notice:
            simulated.has_preemption_notice = True
            self.drain_instance(instance_id)
            end_time = self.now + self.billing.preemption_notice_seconds
            self.schedule_event(end_time, self.end_instance, instance_id, "interrupted")
            self._on_preemption_notice(instance_id)

    def _shut_down_when_drained(self, instance_id: str) -> None:
        simulated = self._simulated_instances.get(instance_id)
        if not simulated or not simulated.worker or simulated.has_preemption_notice:
            return
        if simulated.worker.running_count:
            wave_seconds = self.workload.get_remaining_wave_seconds(simulated.worker)
            retry_time = self.now + max(wave_seconds, _TIME_RESOLUTION_SECONDS)
            self.schedule_event(retry_time, self._shut_down_when_drained, instance_id)
        else:
            self.end_instance(instance_id)

    def _report_metrics(self) -> None:
        """Report the speeds of the past interval, and sample those of the next."""
        now, scenario = self.now, self._resolved.scenario
        heartbeats = {}
        for instance_id, simulated in self._simulated_instances.items():
            worker = simulated.worker
            if worker is None:
                continue
            busy_fraction = worker.running_count / worker.slot_count
            if worker.has_completed_task:
                rate_stddev = worker.speed * scenario.noise
                heartbeat = InstanceHeartbeat(now, False, worker.speed, rate_stddev, busy_fraction)
            else:
                heartbeat = InstanceHeartbeat(now, busy_fraction=busy_fraction)
            heartbeats[instance_id] = heartbeat
        progress = self._build_progress()
        self.schedule_event(
            now + scenario.metric_delay, self._publish_metrics, heartbeats, progress
        )
        self.schedule_event(now + SPEED_INTERVAL_SECONDS, self._report_metrics)
        self._sample_speeds()

    def _build_progress(self) -> JobProgress:
        workload = self.workload
        remaining_count = workload.task_count - workload.completed_count
        running_count = remaining_count - workload.queued_count
        task_rate = workload.get_task_rate()
        has_estimates = task_rate and workload.completed_count
        return JobProgress(
            state="running",
            completed_tasks=workload.completed_count,
            total_tasks=workload.task_count,
            units=workload.completed_count * workload.work_per_task,
            seconds_left=remaining_count / task_rate if has_estimates else None,
            task_seconds=running_count / task_rate if has_estimates else None,
            time=self.now,
            running_tasks=running_count,
        )

    def _publish_metrics(
        self, heartbeats: dict[str, InstanceHeartbeat], progress: JobProgress
    ) -> None:
        self.reported_heartbeats |= heartbeats
        self.reported_progress[self._head_id] = progress

    def _sample_speeds(self) -> None:
        speeds_by_type = {
            instance_type: self._get_type_speed(instance_type)
            for instance_type in self._launch_counts_by_type
        }
        for simulated in self._simulated_instances.values():
            if simulated.worker:
                mean_speed = speeds_by_type[simulated.instance.type] * simulated.speed_factor
                simulated.worker.speed = mean_speed * self._sample_noise_factor(simulated.rng)
        self._advance_phase_when_due()

    def _advance_phase_when_due(self) -> None:
        """Enter the next phase if its start is reached, or schedule a check for when it will be."""
        workload, phases = self.workload, self._resolved.phases
        if self._phase_index + 1 >= len(phases) or not (task_rate := workload.get_task_rate()):
            return
        start_fraction, _ = phases[self._phase_index + 1]
        partial_tasks = sum(
            worker.running_count * worker.wave_progress for worker in workload.workers
        )
        tasks_until_phase = (
            start_fraction * workload.task_count - workload.completed_count - partial_tasks
        )
        delay_seconds = tasks_until_phase / task_rate
        if delay_seconds < _TIME_RESOLUTION_SECONDS:
            self._phase_index += 1
            self._sample_speeds()
        elif delay_seconds < SPEED_INTERVAL_SECONDS:
            self.schedule_event(self.now + delay_seconds, self._advance_phase_when_due)

    def _get_type_speed(self, instance_type: str) -> float:
        _, speeds = self._resolved.phases[self._phase_index]
        return speeds[instance_type] * self.random_streams.get_drift_factor(instance_type, self.now)

    def _sample_noise_factor(self, rng: random.Random) -> float:
        noise = self._resolved.scenario.noise
        return max(0.05, rng.gauss(1, noise)) if noise else 1.0
