from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spits_optimizer.config import PolicyOptions
from spits_optimizer.model import FleetSnapshot, InstanceSnapshot, InstanceTypeSpec, SpotPrice
from spits_optimizer.policies import build_policy

ALGORITHMS = ["single", "guarded", "batch", "weighted"]


def build_snapshot(*rows, **snapshot_fields):
    """Build from (type, price, mean, stddev) rows. Spot costs 0.2 in zone a and 0.1 in zone b."""
    instances = tuple(
        InstanceSnapshot(f"i-{index:03}", instance_type, "a", *fields)
        for index, (instance_type, *fields) in enumerate(rows)
    )
    types = sorted({instance.type for instance in instances})
    prices = tuple(
        SpotPrice(instance_type, zone, price)
        for instance_type in types
        for zone, price in [("a", 0.2), ("b", 0.1)]
    )
    return FleetSnapshot(instances, prices, **snapshot_fields)


def run_policy(snapshot, policy, state=None, **options):
    return build_policy(PolicyOptions(policy=policy, **options))(snapshot, state or {})


def list_swaps(snapshot, policy, **options):
    return [
        (int(swap.replaced_id[2:]), swap.type)
        for swap in run_policy(snapshot, policy, **options)[0].swaps
    ]


def test_worst_per_dollar_is_swapped_for_best_type_in_cheapest_zone():
    snapshot = build_snapshot(("fast", 4, 200, 4), ("cheap", 1, 100, 2), ("fair", 1, 80, 0))
    [swap] = run_policy(snapshot, "guarded")[0].swaps
    assert (swap.replaced_id, swap.type, swap.zone, swap.gain) == ("i-000", "cheap", "b", 2)
    assert all(part in swap.reason for part in ("180k +/- 3.6k", "360k +/- 7.2k", "$0.1/h"))


def test_single_swaps_although_intervals_overlap():
    snapshot = build_snapshot(("x", 1, 99, 50), ("y", 1, 100, 50))
    assert (list_swaps(snapshot, "single"), list_swaps(snapshot, "guarded")) == ([(0, "y")], [])


@pytest.mark.parametrize("policy", ALGORITHMS[1:])
@pytest.mark.parametrize("price", [1, 0.1, 0.3, 0.55, 0.83])
def test_touching_intervals_are_not_significant(policy, price):
    assert list_swaps(build_snapshot(("x", price, 0.7, 0.1), ("y", price, 1.1, 0.3)), policy) == []
    assert list_swaps(
        build_snapshot(("x", price, 0.7, 0.1), ("y", price, 1.1, 0.2999)), policy
    ) == [(0, "y")]


def test_ties_are_broken_by_id():
    snapshot = build_snapshot(
        ("x", 0.3, 3, 0), ("w", 0.1, 1, 0), ("y", 0.1, 2, 0), ("z", 0.3, 6, 0)
    )
    assert list_swaps(snapshot, "guarded") == [(0, "z")]


@pytest.mark.parametrize("policy", [*ALGORITHMS, "none"])
@pytest.mark.parametrize(
    "rows",
    [
        [],
        [("x", 1, 5, 0)],
        [("x", 1, None, None), ("y", 1, None, None)],
        [("x", 1, None, None), ("y", 1, 9, 0)],
        [("x", 1, 1, 0), ("y", 1, 5, 0), ("x", 1, 9, 0)][::2],
    ],
    ids=["empty", "one", "none reporting", "one reporting", "same type as the best"],
)
def test_no_swap_without_comparable_instances(policy, rows):
    assert list_swaps(build_snapshot(*rows), policy) == []


def test_instance_of_best_type_is_skipped_and_counts_toward_batch():
    snapshot = build_snapshot(("y", 1, 1, 0), ("x", 1, 2, 0), ("x", 1, 3, 0), ("y", 1, 9, 0))
    assert list_swaps(snapshot, "guarded") == []
    assert list_swaps(snapshot, "batch", batch=0.5) == [(1, "y")]


@pytest.mark.parametrize(
    ("reporting_count", "batch_fraction", "count"),
    [(100, 0.29, 29), (15, 0.2, 3), (15, 0.5, 7), (3, 0.1, 1), (15, 1.0, 14)],
)
def test_batch_size_is_floor_of_fraction_of_reporting_instances_and_at_least_one(
    reporting_count, batch_fraction, count
):
    rows = (
        [("x", 1, rate, 0) for rate in range(1, reporting_count)]
        + [("y", 1, 999, 0)]
        + [("x", 1, None, None)] * 9
    )
    assert list_swaps(build_snapshot(*rows), "batch", batch=batch_fraction) == [
        (i, "y") for i in range(count)
    ]


def test_growing_batch_doubles_until_best_type_changes():
    rows, state, sizes = [("x", 1, rate, 0) for rate in range(1, 10)], {}, []
    for best in "yyyyyzz":
        plan, state = run_policy(
            build_snapshot(*rows, (best, 1, 99, 0)), "batch", state, batch="grow"
        )
        sizes.append(len(plan.swaps))
    assert sizes == [1, 2, 4, 8, 9, 1, 2]


def test_weights_trade_cost_against_speed():
    # Per dollar 1, 0.5 and 0.9 of the best; in speed 0.25, 1 and 0.9.
    snapshot = build_snapshot(("cheap", 1, 100, 0), ("fast", 8, 400, 8), ("both", 4, 360, 0))
    assert list_swaps(snapshot, "weighted", weight_speed=0) == [(1, "cheap")]
    assert list_swaps(snapshot, "weighted", weight_cost=0) == [(0, "fast")]
    assert list_swaps(snapshot, "weighted", batch=1.0) == [(0, "both"), (1, "both")]
    assert "0.75 +/- 0.015" in run_policy(snapshot, "weighted", batch=1.0)[0].swaps[1].reason


def test_cheapest_ignores_speed():
    snapshot = build_snapshot(
        ("c5.9xlarge", 0.2, 1e9, 0), ("c5.18xlarge", 0.2, 1, 0), ("m5.large", 0.2, None, None)
    )
    assert list_swaps(snapshot, "cheapest") == [(n, "c5.18xlarge") for n in (2, 0, 1)]
    converged = replace(snapshot, instances=(InstanceSnapshot("i-0", "c5.18xlarge", "b", 0.1),))
    assert list_swaps(converged, "cheapest") == []
    specs = (
        InstanceTypeSpec("c5.9xlarge", 36),
        InstanceTypeSpec("c5.18xlarge", 1),
        InstanceTypeSpec("m5.large", 2),
    )
    assert {
        instance_type for _, instance_type in list_swaps(replace(snapshot, specs=specs), "cheapest")
    } == {"c5.9xlarge"}


def test_pool_in_backoff_falls_back_to_next_zone_then_next_type():
    snapshot = build_snapshot(("x", 1, 1, 0), ("y", 1, 5, 0), ("z", 1, 9, 0))
    for pools_in_backoff, pool in [({"z@b"}, ("z", "a")), ({"z@a", "z@b"}, ("y", "b"))]:
        [swap] = run_policy(
            replace(snapshot, pools_in_backoff=frozenset(pools_in_backoff)), "batch", batch=1.0
        )[0].swaps[:1]
        assert (swap.replaced_id, swap.type, swap.zone) == ("i-000", *pool)


def test_missing_instances_use_initial_types_under_none_and_best_type_otherwise():
    snapshot = build_snapshot(
        ("x", 1, 1, 0), ("y", 1, 5, 0), missing_instance_count=2, initial_types=("x", "y", "x", "y")
    )
    assert [launch.type for launch in run_policy(snapshot, "none")[0].launches] == ["x", "y"]
    assert [launch.type for launch in run_policy(snapshot, "guarded")[0].launches] == ["y", "y"]


rates = st.sampled_from([0, 1, 2, 3, 0.1, 0.7]) | st.floats(1e-3, 1e12)
rows = st.tuples(
    st.sampled_from("wxyz"), st.sampled_from([0.1, 0.3, 0.55, 1, 3]), st.none() | rates, rates
)
snapshots = st.lists(rows, max_size=12).map(lambda instance_rows: build_snapshot(*instance_rows))
batch_fractions = st.sampled_from([0.01, 0.2, 0.5, 1.0])


@given(snapshots, batch_fractions, st.floats(0.01, 100))
def test_weighted_with_zero_weight_speed_equals_batch(snapshot, batch_fraction, weight):
    weighted = list_swaps(
        snapshot, "weighted", batch=batch_fraction, weight_cost=weight, weight_speed=0
    )
    assert weighted == list_swaps(snapshot, "batch", batch=batch_fraction)


@given(snapshots, batch_fractions)
def test_weighted_with_zero_weight_cost_ignores_prices(snapshot, batch_fraction):
    equal_prices = replace(
        snapshot, instances=tuple(replace(i, price=1) for i in snapshot.instances)
    )
    assert list_swaps(snapshot, "weighted", batch=batch_fraction, weight_cost=0) == list_swaps(
        equal_prices, "batch", batch=batch_fraction
    )


@given(snapshots, batch_fractions, st.sampled_from(ALGORITHMS), st.randoms())
def test_plan_is_independent_of_order_and_non_reporting_instances(
    snapshot, batch_fraction, policy, random
):
    reporting = [instance for instance in snapshot.instances if instance.rate_mean is not None]
    random.shuffle(reporting)
    other = replace(snapshot, instances=tuple(reporting), prices=snapshot.prices[::-1])
    assert run_policy(snapshot, policy, batch=batch_fraction) == run_policy(
        other, policy, batch=batch_fraction
    )


@given(snapshots, batch_fractions)
def test_each_algorithm_refines_the_previous_one(snapshot, batch_fraction):
    single, guarded = list_swaps(snapshot, "single"), list_swaps(snapshot, "guarded")
    batch = run_policy(snapshot, "batch", batch=batch_fraction)[0].swaps
    assert set(guarded) <= set(single) and set(guarded) <= set(
        list_swaps(snapshot, "batch", batch=batch_fraction)
    )
    assert guarded == list_swaps(snapshot, "batch", batch=0.01)
    instances_by_id = {instance.id: instance for instance in snapshot.instances}
    for swap in batch:
        replaced = instances_by_id[swap.replaced_id]
        assert replaced.type != swap.type and swap.zone == "b" and swap.gain > 1
        assert any(
            (instance.rate_mean - instance.rate_stddev) / instance.price
            > (replaced.rate_mean + replaced.rate_stddev) / replaced.price
            for instance in snapshot.instances
            if instance.type == swap.type and instance.rate_mean is not None
        )
