"""Machine behavior: running tasks, evicting on overload, and reporting free capacity."""

import math
from typing import Any

import numpy as np

from spits_apps.datacenter.engine import linked_lists
from spits_apps.datacenter.engine.state import (
    CPU,
    DISPATCHED,
    MEMORY,
    NONE,
    PRIORITY_CLASS_COUNT,
    REQUEUING,
    RETURNING,
    RUNNING,
    STARTING,
    DatacenterState,
    to_int64,
)
from spits_apps.jit import jit_inline
from spits_apps.simulation.heap import get_due_time, schedule_timer


@jit_inline
def update_allocation(state: DatacenterState, task: Any, sign: int) -> None:
    """Allocate (`sign` 1) or release (`sign` -1) what `task` occupies in its current status."""
    group, machine = state.groups[task.group_index], state.machines[task.machine_index]
    allocations = machine.reserved if task.status == DISPATCHED else machine.used
    amount = task.usage if task.status == RUNNING else group.request
    allocations[group.priority_class, CPU] += sign * amount[CPU]
    allocations[group.priority_class, MEMORY] += sign * amount[MEMORY]
    if task.status != DISPATCHED:
        state.counters.running_count += sign


@jit_inline
def remove_task(state: DatacenterState, task_index: int) -> None:
    """Release a task's allocation, and unlink the task from its machine."""
    task = state.tasks[task_index]
    update_allocation(state, task, -1)
    linked_lists.remove_node(state.machines[task.machine_index], state.tasks, task_index)


@jit_inline
def requeue_task(state: DatacenterState, task_index: int, new_status: int, now: float) -> None:
    """Send a task back to the scheduler. If it had started, this counts as an eviction."""
    task = state.tasks[task_index]
    remove_task(state, task_index)
    if task.status != DISPATCHED:
        state.counters.eviction_count += 1
        task.phase_start_time = now
    task.status = new_status
    schedule_timer(state.heap, state.timer_ids.task + task_index, now + state.config.latency)


@jit_inline
def start_task(state: DatacenterState, task_index: int, now: float) -> None:
    """Record a task's wait, and schedule its finish or its usage update, whichever is earlier."""
    task = state.tasks[task_index]
    group = state.groups[task.group_index]
    is_constrained = int(group.anti_affinity or group.constraint != NONE)
    wait_seconds = _exclude_preload(now) - _exclude_preload(task.phase_start_time)
    state.counters.start_counts[is_constrained] += 1
    state.counters.wait_seconds[is_constrained] += wait_seconds
    task.phase_start_time = _exclude_preload(now)
    _change_status(state, task, to_int64(STARTING))
    next_event_time = min(task.phase_start_time + task.duration, now + state.config.usage_delay)
    schedule_timer(state.heap, state.timer_ids.task + task_index, next_event_time)


@jit_inline
def _exclude_preload(time: float) -> float:
    """Clamp `time` to 0. While the cluster is preloaded, tasks accrue no run time or wait time."""
    return max(time, 0.0)


@jit_inline
def apply_actual_usage(state: DatacenterState, task_index: int, now: float) -> None:
    """Replace a task's request by its usage. The scheduler sees this in the next report."""
    task, interval = state.tasks[task_index], state.config.report_interval
    _change_status(state, task, to_int64(RUNNING))
    if task.duration < np.inf:
        finish_time = task.phase_start_time + task.duration
        schedule_timer(state.heap, state.timer_ids.task + task_index, finish_time)
    report_time = max(now, math.ceil(now / interval) * interval) if interval else now
    schedule_timer(state.heap, state.timer_ids.report_due + task.machine_index, report_time)


@jit_inline
def _change_status(state: DatacenterState, task: Any, new_status: int) -> None:
    update_allocation(state, task, -1)
    task.status = new_status
    update_allocation(state, task, to_int64(1))


@jit_inline
def evict_until_fits(
    state: DatacenterState, machine_index: int, has_usage_grown: bool, now: float
) -> bool:
    """Evict tasks until a machine is not overloaded. Return True if any task was evicted.

    If `has_usage_grown`, evicted tasks wait for a scheduling pass: their requests still fit, so an
    immediate retry could loop forever at one instant.
    """
    has_evicted = False
    while True:
        victim_index = _select_victim(state, state.machines[machine_index])
        if victim_index == NONE:
            return has_evicted
        requeue_task(state, victim_index, REQUEUING if has_usage_grown else RETURNING, now)
        has_evicted = True


@jit_inline
def _select_victim(state: DatacenterState, machine: Any) -> int:
    """Return the newest task of the lowest class that uses an overloaded resource, or NONE.

    If `machine` is down, every started task is a candidate.
    """
    lacks_cpu = _sum_over_classes(machine.used, CPU) > machine.capacity[CPU]
    lacks_memory = _sum_over_classes(machine.used, MEMORY) > machine.capacity[MEMORY]
    if machine.is_up and not (lacks_cpu or lacks_memory):
        return NONE
    victim_index, victim_class = NONE, PRIORITY_CLASS_COUNT
    task_index = machine.tail
    while task_index != NONE:
        task = state.tasks[task_index]
        group = state.groups[task.group_index]
        amount = task.usage if task.status == RUNNING else group.request
        reduces_overload = (lacks_cpu and amount[CPU] > 0) or (lacks_memory and amount[MEMORY] > 0)
        if (
            task.status != DISPATCHED
            and group.priority_class < victim_class
            and (reduces_overload or not machine.is_up)
        ):
            victim_index, victim_class = task_index, group.priority_class
        task_index = task.previous
    return victim_index


@jit_inline
def _sum_over_classes(allocations: Any, resource: int) -> int:
    total: int = allocations[0, resource] + allocations[1, resource] + allocations[2, resource]
    return total


@jit_inline
def send_report(state: DatacenterState, machine_index: int, now: float) -> None:
    """Report a machine's free capacity, or defer the report if another is in transit.

    A class's free capacity is what is unallocated, plus `lower_share` of what lower classes have.
    """
    machine = state.machines[machine_index]
    arrival_timer = state.timer_ids.report_arrival + machine_index
    machine.has_deferred_report = get_due_time(state.heap, arrival_timer) < np.inf
    if machine.has_deferred_report:
        return
    for resource in range(2):
        used = _sum_over_classes(machine.used, resource)
        reserved = _sum_over_classes(machine.reserved, resource)
        unallocated = machine.capacity[resource] - (used + reserved)
        preemptible = 0
        for priority_class in range(PRIORITY_CLASS_COUNT):
            free = max(unallocated + round(state.config.lower_share * preemptible), NONE)
            machine.reported_capacity[priority_class, resource] = free if machine.is_up else NONE
            preemptible += machine.used[priority_class, resource]
            preemptible += machine.reserved[priority_class, resource]
    machine.report_triggers_pass = machine.has_freed_capacity
    machine.has_freed_capacity = False
    schedule_timer(state.heap, arrival_timer, now + state.config.latency)
