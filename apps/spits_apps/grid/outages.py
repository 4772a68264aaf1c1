"""Sampling of a cluster's node failures and repairs.

They are independent of the jobs, so they are sampled before the jobs are simulated.

A cluster has `node_count` *node slots*, each filled by a working node. When that node fails, a
spare fills the slot immediately. Without a spare, the slot is empty until a repair ends.
"""

import numpy as np

from spits.errors import UsageError
from spits_apps.grid.model import MAX_FAILURES, FloatArray, IntArray, RecordArray, ReliabilityConfig
from spits_apps.jit import jit_entry_point, jit_inline
from spits_apps.simulation import heap
from spits_apps.simulation.distributions import create_rng
from spits_apps.simulation.heap import TimerHeap

NODE_EVENT_DTYPE = np.dtype([("time", "f8"), ("node_slot", "i4"), ("node_delta", "i4")])
NODE_LOST, NODE_REPLACED, NODE_RESTORED = -1, 0, 1
"""The values of `node_delta`, the change in the number of filled node slots."""

_SAMPLES_EXHAUSTED = -1
_NO_INDEX = -1
_FAILURE_STREAM, _REPAIR_STREAM, _INITIAL_AGE_STREAM = range(3)


def sample_node_events(
    config: ReliabilityConfig, horizon: float, rng_key: tuple[int, ...]
) -> RecordArray:
    """Return the node events before time `horizon`, sorted by time.

    With the same `rng_key`, a later `horizon` only appends events.
    """
    total_node_count = config.total_node_count
    line_count = min(config.repair_line_count, total_node_count)
    initial_lifetimes = _sample_residual_lifetimes(
        config, create_rng(*rng_key, _INITIAL_AGE_STREAM)
    )
    sample_count = int(1.2 * config.max_failure_rate * horizon) + total_node_count + 64
    while True:
        lifetimes = _sample_lifetimes(config, create_rng(*rng_key, _FAILURE_STREAM), sample_count)
        repair_rng = create_rng(*rng_key, _REPAIR_STREAM)
        repair_times = config.time_to_repair.draw_samples(repair_rng, sample_count)
        events = np.empty(2 * sample_count + total_node_count, NODE_EVENT_DTYPE)
        empty_slots = np.empty(config.node_count, np.int64)
        timers = heap.create_heap(total_node_count + line_count)
        event_count = _simulate_failures(
            timers,
            empty_slots,
            initial_lifetimes,
            lifetimes,
            repair_times,
            line_count,
            config.is_cold_standby,
            horizon,
            events,
        )
        if event_count != _SAMPLES_EXHAUSTED:
            return events[:event_count]
        if sample_count > 2 * MAX_FAILURES:
            raise UsageError(
                f"Nodes fail more than {MAX_FAILURES:,} times in one replication. "
                f"Check mtbf, whose mean is {config.mtbf:g}s."
            )
        sample_count *= 2


def _sample_lifetimes(
    config: ReliabilityConfig, rng: np.random.Generator, count: int
) -> FloatArray:
    return config.time_to_failure.draw_samples(rng, count) * config.reliability_factor


def _sample_residual_lifetimes(config: ReliabilityConfig, rng: np.random.Generator) -> FloatArray:
    """Sample each node's remaining time to failure at a random instant (length-biased sampling).

    If all nodes started new, they would fail together, or too often with a Weibull distribution.
    """
    node_count = config.total_node_count
    lifetimes = _sample_lifetimes(config, rng, max(node_count, 4096)) + 1e-9
    current_lifetimes: FloatArray = rng.choice(lifetimes, node_count, p=lifetimes / lifetimes.sum())
    return current_lifetimes * rng.random(node_count)


@jit_inline
def _move_timer(timers: TimerHeap, source: int, target: int) -> None:
    due_time = heap.get_due_time(timers, source)
    heap.cancel_timer(timers, source)
    if source != target:
        heap.schedule_timer(timers, target, due_time)


@jit_entry_point(heap)
def _simulate_failures(
    timers: TimerHeap,
    empty_slots: IntArray,
    initial_lifetimes: FloatArray,
    lifetimes: FloatArray,
    repair_times: FloatArray,
    line_count: int,
    is_cold_standby: bool,
    horizon: float,
    events: RecordArray,
) -> int:
    """Fill `events` and return their count, or `_SAMPLES_EXHAUSTED` if more samples are needed.

    Timer ids cover the node slots, then the spares, then the repair lines. The spares and the lines
    in use occupy the lowest ids of their ranges, without gaps. `empty_slots` is a scratch stack.
    """
    first_spare_timer, first_line_timer = len(empty_slots), len(initial_lifetimes)
    spare_count = first_line_timer - first_spare_timer
    empty_slot_count = failed_count = 0
    lifetime_index = repair_index = event_count = 0
    for node in range(first_spare_timer if is_cold_standby else first_line_timer):
        heap.schedule_timer(timers, node, initial_lifetimes[node])
    while heap.get_next_time(timers) < horizon:
        if lifetime_index == len(lifetimes) or repair_index == len(repair_times):
            return _SAMPLES_EXHAUSTED
        now = heap.get_next_time(timers)
        timer = heap.pop_timer(timers)
        node_slot, node_delta = _NO_INDEX, NODE_REPLACED
        new_failure_timer, new_repair_timer = _NO_INDEX, _NO_INDEX
        if timer >= first_line_timer:  # a repair ended
            failed_count -= 1
            if failed_count >= line_count:
                new_repair_timer = timer
            else:
                _move_timer(timers, first_line_timer + failed_count, timer)
            if empty_slot_count:
                empty_slot_count -= 1
                node_slot, node_delta = empty_slots[empty_slot_count], NODE_RESTORED
                new_failure_timer = node_slot
            else:
                if not is_cold_standby:
                    new_failure_timer = first_spare_timer + spare_count
                spare_count += 1
        else:  # a node or a hot spare failed
            if failed_count < line_count:
                new_repair_timer = first_line_timer + failed_count
            failed_count += 1
            if timer < first_spare_timer:
                node_slot = timer
            if not spare_count:
                node_delta = NODE_LOST
                empty_slots[empty_slot_count] = timer
                empty_slot_count += 1
            elif is_cold_standby:
                spare_count -= 1
                new_failure_timer = timer
            else:
                spare_count -= 1
                _move_timer(timers, first_spare_timer + spare_count, timer)
        if new_failure_timer >= 0:
            heap.schedule_timer(timers, new_failure_timer, now + lifetimes[lifetime_index])
            lifetime_index += 1
        if new_repair_timer >= 0:
            heap.schedule_timer(timers, new_repair_timer, now + repair_times[repair_index])
            repair_index += 1
        if node_slot >= 0:
            event = events[event_count]
            event["time"], event["node_slot"], event["node_delta"] = now, node_slot, node_delta
            event_count += 1
    return event_count
