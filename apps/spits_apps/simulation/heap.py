"""The event queue of a Numba event loop: an indexed binary min-heap of timers.

A timer is an integer id with at most one due time, so the heap never outgrows its arrays and holds
no stale entry. Timers that are due at the same time are popped in order of id.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spits_apps.jit import jit_cached

_UNSCHEDULED = -1


class TimerHeap(NamedTuple):
    times: NDArray[np.float64]
    """The due time at each heap position."""
    timers: NDArray[np.int64]
    """The timer id at each heap position."""
    positions: NDArray[np.int64]
    """The heap position of each timer id, or `_UNSCHEDULED`."""
    size: NDArray[np.int64]
    """One element: the number of scheduled timers."""


def create_heap(timer_count: int) -> TimerHeap:
    """Allocate a heap for the ids in `range(timer_count)`. Compiled code cannot call this."""
    return TimerHeap(
        times=np.empty(timer_count),
        timers=np.empty(timer_count, np.int64),
        positions=np.full(timer_count, _UNSCHEDULED, np.int64),
        size=np.zeros(1, np.int64),
    )


@jit_cached
def get_next_time(heap: TimerHeap) -> float:
    """Return the earliest due time, or infinity if the heap is empty."""
    return float(heap.times[0]) if heap.size[0] else np.inf


@jit_cached
def get_due_time(heap: TimerHeap, timer: int) -> float:
    """Return the due time of `timer`, or infinity if it is not scheduled."""
    position = heap.positions[timer]
    return np.inf if position == _UNSCHEDULED else float(heap.times[position])


@jit_cached
def schedule_timer(heap: TimerHeap, timer: int, time: float) -> None:
    """Make `timer` due at `time`, replacing its previous due time if it has one."""
    position = int(heap.positions[timer])
    if position == _UNSCHEDULED:
        position = heap.size[0]
        heap.size[0] += 1
    _sift_timer(heap, position, int(timer), float(time))


@jit_cached
def cancel_timer(heap: TimerHeap, timer: int) -> None:
    """Remove `timer` from the heap if it is scheduled."""
    position = int(heap.positions[timer])
    if position != _UNSCHEDULED:
        heap.positions[timer] = _UNSCHEDULED
        heap.size[0] -= 1
        last_position = heap.size[0]
        if position != last_position:
            _sift_timer(heap, position, int(heap.timers[last_position]), heap.times[last_position])


@jit_cached
def pop_timer(heap: TimerHeap) -> int:
    """Remove the earliest timer and return its id. The heap must not be empty."""
    timer = int(heap.timers[0])
    cancel_timer(heap, timer)
    return timer


@jit_cached
def _sift_timer(heap: TimerHeap, position: int, timer: int, time: float) -> None:
    """Sift the vacant `position` up or down to where `timer` belongs, and store `timer` there."""
    times, timers, positions, size = heap.times, heap.timers, heap.positions, heap.size[0]
    while position:
        parent = (position - 1) >> 1
        if (times[parent], timers[parent]) < (time, timer):
            break
        times[position], timers[position] = times[parent], timers[parent]
        positions[timers[position]] = position
        position = parent
    while 2 * position + 1 < size:
        child, sibling = 2 * position + 1, 2 * position + 2
        if sibling < size and (times[sibling], timers[sibling]) < (times[child], timers[child]):
            child = sibling
        if (time, timer) < (times[child], timers[child]):
            break
        times[position], timers[position] = times[child], timers[child]
        positions[timers[position]] = position
        position = child
    times[position], timers[position] = time, timer
    positions[timer] = position
