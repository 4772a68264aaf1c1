from hypothesis import given
from hypothesis import strategies as st

from spits.id_ranges import IdRangeSet

id_ranges = st.tuples(st.integers(0, 30), st.integers(0, 30))


def expand_ranges(ranges):
    return [task_id for part in ranges for task_id in range(*part)]


@given(st.lists(st.tuples(st.booleans(), id_ranges)), id_ranges)
def test_id_range_set_matches_builtin_set(operations, query_range):
    ids, model = IdRangeSet(), set()
    for is_addition, id_range in operations:
        (ids.add_range if is_addition else ids.remove_range)(id_range)
        (model.update if is_addition else model.difference_update)(range(*id_range))
    assert (expand_ranges(ids.list_ranges()), len(ids)) == (sorted(model), len(model))
    assert len(ids.list_ranges()) == sum(task_id - 1 not in model for task_id in model)
    assert expand_ranges(ids.intersect_range(query_range)) == [
        task_id for task_id in range(*query_range) if task_id in model
    ]
    assert expand_ranges(ids.get_missing_ranges(query_range)) == [
        task_id for task_id in range(*query_range) if task_id not in model
    ]
    assert all(
        start < stop
        for start, stop in ids.intersect_range(query_range) + ids.get_missing_ranges(query_range)
    )
    assert ids.contains_range(query_range) == model.issuperset(range(*query_range))
    assert (query_range[0] in ids) == (query_range[0] in model)
