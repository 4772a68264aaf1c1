"""The scheduler: randomized first fit, on a possibly stale view of the machines' free capacity."""

import math
from typing import Any

import numpy as np

from spits_apps.datacenter.engine import linked_lists, ready_queue
from spits_apps.datacenter.engine.machines import update_allocation
from spits_apps.datacenter.engine.state import (
    BLOCK_SIZE,
    CPU,
    DISPATCHED,
    GROUP_INDEX,
    MEMORY,
    NONE,
    PRIORITY_CLASS_COUNT,
    DatacenterState,
    to_int64,
)
from spits_apps.jit import jit_inline
from spits_apps.simulation.heap import get_due_time, schedule_timer

_RANDOM_PROBE_COUNT = 16


@jit_inline
def receive_task(
    state: DatacenterState, task_index: int, try_immediately: bool, now: float
) -> None:
    ready_queue.enqueue_task(state, task_index)
    if try_immediately:
        group_index = state.tasks[task_index].group_index
        state.groups[group_index].untried_count += 1
        schedule_timer(state.heap, state.timer_ids.group + group_index, now)


@jit_inline
def receive_report(state: DatacenterState, machine_index: int, now: float) -> None:
    """Update the view of a machine. After a task's end or new capacity, schedule a pass over it."""
    machine = state.machines[machine_index]
    for priority_class in range(PRIORITY_CLASS_COUNT):
        for resource in range(2):
            reported = machine.reported_capacity[priority_class, resource]
            state.free_capacity[priority_class, resource, machine_index] = reported
    state.counters.report_count += 1
    pass_timer = state.timer_ids.machine_pass + machine_index
    if machine.report_triggers_pass and get_due_time(state.heap, pass_timer) == np.inf:
        pass_time = max(now, machine.last_pass_time + state.config.machine_pass_gap)
        schedule_timer(state.heap, pass_timer, pass_time)


@jit_inline
def run_scheduling_pass(state: DatacenterState, target_machine: int, now: float) -> None:
    """Try the queued groups, highest class and oldest first, on `target_machine` (all if NONE)."""
    for priority_class in range(PRIORITY_CLASS_COUNT - 1, -1, -1):
        probability = state.config.low_priority_chance if priority_class == 0 else 1.0
        position = -1
        while True:
            if target_machine == NONE:
                cpu = memory = ready_queue.UNLIMITED_CAPACITY
            else:
                cpu = state.free_capacity[priority_class, CPU, target_machine]
                memory = state.free_capacity[priority_class, MEMORY, target_machine]
            position = ready_queue.find_fitting_entry(
                state, priority_class, position + 1, cpu, memory
            )
            if position >= state.ready_queues[priority_class].length:
                break
            group = state.groups[state.queue_entries[priority_class, GROUP_INDEX, position]]
            schedule_group(state, group, group.queued_count, probability, target_machine, now)


@jit_inline
def schedule_group(
    state: DatacenterState,
    group: Any,
    task_count: int,
    attempt_probability: float,
    target_machine: int,
    now: float,
) -> None:
    """Attempt to place each of `task_count` tasks with `attempt_probability`, until one fails.

    Every successful attempt dispatches the oldest task of `group`. If `target_machine` is NONE, all
    machines are candidates.
    """
    remaining_count = int(task_count)
    while group.queued_count:
        remaining_count -= 1
        if attempt_probability != 1:
            # The number of tasks skipped before the next attempt has a geometric distribution.
            log_uniform = math.log1p(-np.random.random())
            remaining_count -= int(log_uniform / math.log1p(-attempt_probability))
        if remaining_count < 0:
            return
        if target_machine == NONE:
            machine_index = _select_machine(state, group)
        elif _is_feasible(state, group, to_int64(group.priority_class), target_machine):
            machine_index = target_machine
        else:
            machine_index = NONE
        if machine_index == NONE:
            return
        _dispatch_task(state, to_int64(group.head), machine_index, now)


@jit_inline
def _select_machine(state: DatacenterState, group: Any) -> int:
    """Return a machine that fits `group`, or NONE. A failure is cached until the next report."""
    if group.report_count_at_failure != state.counters.report_count:
        # Class 0's free capacity is unallocated. Each higher class's needs more evictions.
        first_class = 0 if state.config.prefer_free else group.priority_class
        for priority_class in range(first_class, group.priority_class + 1):
            machine_index = _find_first_fit(state, group, priority_class)
            if machine_index != NONE:
                return machine_index
    group.report_count_at_failure = state.counters.report_count
    return NONE


@jit_inline
def _find_first_fit(state: DatacenterState, group: Any, priority_class: int) -> int:
    """Probe random machines, then scan all from the last probe. Return the first fit, or NONE."""
    machine_count = state.free_capacity.shape[2]
    probe_index = 0
    for _ in range(_RANDOM_PROBE_COUNT):
        probe_index = int(np.random.random() * machine_count)
        if _is_feasible(state, group, priority_class, probe_index):
            return probe_index

    free_cpu = state.free_capacity[priority_class, CPU]
    free_memory = state.free_capacity[priority_class, MEMORY]
    min_cpu, min_memory = group.request[CPU], group.request[MEMORY]
    block_start = probe_index - probe_index % BLOCK_SIZE
    for _ in range(machine_count // BLOCK_SIZE):
        has_capacity = False
        for offset in range(BLOCK_SIZE):  # unsigned indices and no branch, so LLVM vectorizes it
            index = np.uint64(block_start + offset)
            has_capacity |= (free_cpu[index] >= min_cpu) & (free_memory[index] >= min_memory)
        if has_capacity:
            for offset in range(BLOCK_SIZE):
                machine_index = block_start + (probe_index + offset) % BLOCK_SIZE
                if _is_feasible(state, group, priority_class, machine_index):
                    return machine_index
        block_start = block_start + BLOCK_SIZE if block_start + BLOCK_SIZE < machine_count else 0
    return NONE


@jit_inline
def _is_feasible(
    state: DatacenterState, group: Any, priority_class: int, machine_index: int
) -> bool:
    """Check the free capacity of `priority_class`, and the group's constraint and anti-affinity."""
    for resource in range(2):
        if state.free_capacity[priority_class, resource, machine_index] < group.request[resource]:
            return False
    if group.constraint != NONE:
        bits = state.eligible_machines[group.constraint, machine_index // 8]
        if not (bits >> (machine_index % 8)) & 1:
            return False
    task_index = state.machines[machine_index].head if group.anti_affinity else NONE
    while task_index != NONE:
        if state.groups[state.tasks[task_index].group_index].job == group.job:
            return False
        task_index = state.tasks[task_index].next
    return True


@jit_inline
def _dispatch_task(state: DatacenterState, task_index: int, machine_index: int, now: float) -> None:
    """Send a task to a machine, and deduct its request from the scheduler's view.

    The request is also deducted from a report in transit, which would otherwise undo the deduction.
    """
    task, machine = state.tasks[task_index], state.machines[machine_index]
    group = state.groups[task.group_index]
    ready_queue.dequeue_task(state, task_index)
    task.status, task.machine_index = DISPATCHED, machine_index
    linked_lists.append_node(machine, state.tasks, task_index)
    update_allocation(state, task, to_int64(1))
    for priority_class in range(PRIORITY_CLASS_COUNT):
        share = 1 - state.config.lower_share if priority_class > group.priority_class else 1.0
        for resource in range(2):
            deduction = round(share * group.request[resource])
            free = state.free_capacity[priority_class, resource, machine_index]
            state.free_capacity[priority_class, resource, machine_index] = max(
                free - deduction, NONE
            )
            reported = machine.reported_capacity[priority_class, resource]
            machine.reported_capacity[priority_class, resource] = max(reported - deduction, NONE)
    schedule_timer(state.heap, state.timer_ids.task + task_index, now + state.config.latency)
