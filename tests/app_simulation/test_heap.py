import math

from hypothesis import given
from hypothesis import strategies as st

from spits_apps.simulation.heap import (
    cancel_timer,
    create_heap,
    get_due_time,
    get_next_time,
    pop_timer,
    schedule_timer,
)

TIMER_COUNT = 12
OPERATIONS = st.tuples(
    st.sampled_from(["schedule", "schedule", "schedule", "cancel", "pop"]),
    st.integers(0, TIMER_COUNT - 1),
    st.integers(0, 6).map(float),
)


@given(st.lists(OPERATIONS, min_size=20, max_size=80))
def test_timers_are_popped_by_time_then_id(operations):
    heap, expected_times = create_heap(TIMER_COUNT), {}
    for action, timer, time in [*operations, *[("pop", 0, 0.0)] * TIMER_COUNT]:
        if action == "schedule":
            schedule_timer(heap, timer, time)
            expected_times[timer] = time
        elif action == "cancel":
            cancel_timer(heap, timer)
            expected_times.pop(timer, None)
        elif expected_times:
            earliest_timer = min(
                expected_times, key=lambda timer_id: (expected_times[timer_id], timer_id)
            )
            assert pop_timer(heap) == earliest_timer
            del expected_times[earliest_timer]
        assert get_next_time(heap) == min(expected_times.values(), default=math.inf)
        assert get_due_time(heap, timer) == expected_times.get(timer, math.inf)
