"""The event loop: pops timers in order of time, and dispatches to the scheduler or a machine."""

import numpy as np

from spits_apps.datacenter.engine import linked_lists, machines, ready_queue, scheduler
from spits_apps.datacenter.engine import state as state_module
from spits_apps.datacenter.engine.state import (
    DISPATCHED,
    FINISHED,
    KILLED,
    NONE,
    QUEUED,
    REQUEUING,
    RETURNING,
    RUNNING,
    STARTING,
    DatacenterState,
    to_int64,
)
from spits_apps.jit import jit_cached, jit_entry_point, jit_inline
from spits_apps.simulation import heap


@jit_cached
def seed_rng(seed: int) -> None:
    """Seed Numba's random number generator, which only compiled code can access."""
    np.random.seed(seed)


@jit_entry_point(heap, linked_lists, machines, ready_queue, scheduler, state_module)
def run_until(state: DatacenterState, end_time: float) -> None:
    """Process all timers that are due at or before `end_time`."""
    timer_ids = state.timer_ids
    while heap.get_next_time(state.heap) <= end_time:
        now = heap.get_next_time(state.heap)
        timer = heap.pop_timer(state.heap)
        reporting_machine = NONE
        if timer == timer_ids.machine_event:
            reporting_machine = _handle_machine_event(state, now)
        elif timer < timer_ids.submission:
            reporting_machine = _handle_task_timer(state, timer - timer_ids.task, now)
        elif timer == timer_ids.submission:
            _submit_due_tasks(state, now)
        elif timer == timer_ids.kill_event:
            reporting_machine = _handle_kill_event(state)
        elif timer < timer_ids.report_arrival:
            reporting_machine = timer - timer_ids.report_due
        elif timer < timer_ids.machine_pass:
            machine_index = timer - timer_ids.report_arrival
            scheduler.receive_report(state, machine_index, now)
            if state.machines[machine_index].has_deferred_report:
                reporting_machine = machine_index
        elif timer_ids.group <= timer < timer_ids.full_pass:
            group = state.groups[timer - timer_ids.group]
            scheduler.schedule_group(state, group, group.untried_count, 1.0, to_int64(NONE), now)
            group.untried_count = 0
        else:
            # Both kinds of pass share one call, as every call site compiles an inlined copy.
            target_machine = (
                NONE if timer == timer_ids.full_pass else timer - timer_ids.machine_pass
            )
            if target_machine == NONE:
                heap.schedule_timer(state.heap, timer, now + state.config.pass_interval)
            else:
                state.machines[target_machine].last_pass_time = now
            scheduler.run_scheduling_pass(state, target_machine, now)
        if reporting_machine != NONE:
            machines.send_report(state, reporting_machine, now)


@jit_inline
def _handle_machine_event(state: DatacenterState, now: float) -> int:
    """Add, remove or resize a machine, and return its index, as it must now report."""
    event = state.machine_events[state.counters.next_machine_event_index]
    state.counters.next_machine_event_index += 1
    next_event = state.machine_events[state.counters.next_machine_event_index]
    heap.schedule_timer(state.heap, state.timer_ids.machine_event, next_event.time)
    machine = state.machines[event.machine_index]
    machine.is_up = machine.has_freed_capacity = event.is_up
    for resource in range(2):
        machine.capacity[resource] = event.capacity[resource]
    machines.evict_until_fits(state, to_int64(event.machine_index), False, now)
    return int(event.machine_index)


@jit_inline
def _handle_task_timer(state: DatacenterState, task_index: int, now: float) -> int:
    """Move a task to its next status. Return the machine that must now report, or NONE."""
    task = state.tasks[task_index]
    machine_index, old_status = to_int64(task.machine_index), task.status
    if old_status in (RETURNING, REQUEUING):
        scheduler.receive_task(state, task_index, old_status == RETURNING, now)
        return NONE
    if old_status == DISPATCHED and not state.machines[machine_index].is_up:
        machines.requeue_task(state, task_index, to_int64(RETURNING), now)
        return NONE
    if old_status == DISPATCHED:
        machines.start_task(state, task_index, now)
    elif old_status == STARTING and now < task.phase_start_time + task.duration:
        machines.apply_actual_usage(state, task_index, now)
    else:
        _release_ended_task(state, task_index)
        task.status = FINISHED
        state.counters.finished_count += 1
        return machine_index
    has_evicted = machines.evict_until_fits(state, machine_index, old_status == STARTING, now)
    return machine_index if has_evicted else NONE


@jit_inline
def _handle_kill_event(state: DatacenterState) -> int:
    """Kill a task unless it has finished. Return the machine that must now report, or NONE."""
    task_index = to_int64(state.kill_events[state.counters.next_kill_event_index].task_index)
    state.counters.next_kill_event_index += 1
    next_event = state.kill_events[state.counters.next_kill_event_index]
    heap.schedule_timer(state.heap, state.timer_ids.kill_event, next_event.time)
    task = state.tasks[task_index]
    if task.status == FINISHED:
        return NONE
    reporting_machine = NONE
    if task.status == QUEUED:
        ready_queue.dequeue_task(state, task_index)
    elif task.status in (DISPATCHED, STARTING, RUNNING):
        _release_ended_task(state, task_index)
        reporting_machine = task.machine_index
    heap.cancel_timer(state.heap, state.timer_ids.task + task_index)
    task.status = KILLED
    state.counters.killed_count += 1
    return reporting_machine


@jit_inline
def _release_ended_task(state: DatacenterState, task_index: int) -> None:
    machines.remove_task(state, task_index)
    state.machines[state.tasks[task_index].machine_index].has_freed_capacity = True


@jit_inline
def _submit_due_tasks(state: DatacenterState, now: float) -> None:
    counters = state.counters
    while state.tasks[counters.submitted_count].submit_time <= now:
        state.tasks[counters.submitted_count].phase_start_time = now
        scheduler.receive_task(state, counters.submitted_count, True, now)
        counters.submitted_count += 1
    next_submit_time = state.tasks[counters.submitted_count].submit_time
    heap.schedule_timer(state.heap, state.timer_ids.submission, next_submit_time)
