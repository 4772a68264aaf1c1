"""The ready queues: for each priority class, the task groups with queued tasks, oldest first.

An entry is a group, not a task, so a job that does not fit costs one check. The entries' requests
are contiguous in memory, so those that do not fit a machine are skipped a block at a time.
"""

from typing import Any

import numpy as np

from spits_apps.datacenter.engine import linked_lists
from spits_apps.datacenter.engine.state import (
    BLOCK_SIZE,
    CPU,
    GROUP_INDEX,
    MEMORY,
    QUEUED,
    DatacenterState,
)
from spits_apps.jit import jit_inline

TOMBSTONE = 2**31 - 1
"""The CPU request of an entry whose group has left the queue. It fits no machine."""
UNLIMITED_CAPACITY = TOMBSTONE - 1
"""Every entry except a tombstone fits in this capacity."""


@jit_inline
def enqueue_task(state: DatacenterState, task_index: int) -> None:
    task = state.tasks[task_index]
    group = state.groups[task.group_index]
    task.status = QUEUED
    linked_lists.append_node(group, state.tasks, task_index)
    group.queued_count += 1
    if group.queued_count == 1:
        queue = state.ready_queues[group.priority_class]
        if queue.length >= 2 * queue.group_count + BLOCK_SIZE:
            _compact_queue(state, group.priority_class)
        _append_group(state, task.group_index)
        queue.group_count += 1


@jit_inline
def dequeue_task(state: DatacenterState, task_index: int) -> None:
    group = state.groups[state.tasks[task_index].group_index]
    linked_lists.remove_node(group, state.tasks, task_index)
    group.queued_count -= 1
    if group.queued_count == 0:
        state.queue_entries[group.priority_class, CPU, group.queue_position] = TOMBSTONE
        state.ready_queues[group.priority_class].group_count -= 1


@jit_inline
def find_fitting_entry(
    state: DatacenterState, priority_class: int, start_position: int, cpu: int, memory: int
) -> int:
    """Return the first position from `start_position` whose request fits in `cpu` and `memory`.

    If there is none, the result is at least the length of the queue.
    """
    entries = state.queue_entries[priority_class]
    length = state.ready_queues[priority_class].length
    position = start_position
    while position < length:
        if position % BLOCK_SIZE == 0 and not _has_fitting_entry(
            entries, position, np.int32(cpu), np.int32(memory)
        ):
            position += BLOCK_SIZE
        elif entries[CPU, position] <= cpu and entries[MEMORY, position] <= memory:
            break
        else:
            position += 1
    return position


@jit_inline
def _has_fitting_entry(entries: Any, block_start: int, cpu: np.int32, memory: np.int32) -> bool:
    has_match = False
    for offset in range(BLOCK_SIZE):  # unsigned indices and no branch, so that LLVM vectorizes it
        position = np.uint64(block_start + offset)
        has_match |= (entries[CPU, position] <= cpu) & (entries[MEMORY, position] <= memory)
    return has_match


@jit_inline
def _compact_queue(state: DatacenterState, priority_class: int) -> None:
    """Remove the tombstones, and keep the order of the other entries."""
    old_length = state.ready_queues[priority_class].length
    state.ready_queues[priority_class].length = 0
    for position in range(old_length):
        if state.queue_entries[priority_class, CPU, position] != TOMBSTONE:
            _append_group(state, state.queue_entries[priority_class, GROUP_INDEX, position])


@jit_inline
def _append_group(state: DatacenterState, group_index: int) -> None:
    group = state.groups[group_index]
    priority_class = group.priority_class
    position = state.ready_queues[priority_class].length
    state.ready_queues[priority_class].length += 1
    group.queue_position = position
    for resource in range(2):
        state.queue_entries[priority_class, resource, position] = group.request[resource]
    state.queue_entries[priority_class, GROUP_INDEX, position] = group_index
