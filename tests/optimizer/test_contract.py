"""The contract suite for all implementations of Provider, MetricsSource and StateStore."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from spits_optimizer.model import InstanceTypeSpec, JobProgress, PoolKey
from spits_optimizer.provider import (
    InstanceHeartbeat,
    InsufficientCapacityError,
    LaunchRequest,
    OfferQuery,
    QuotaExceededError,
    get_on_demand_price,
)
from spits_optimizer.providers.aws.config import AwsFleetConfig, build_billing_terms
from spits_optimizer.providers.aws.metrics import CloudWatchMetrics
from spits_optimizer.providers.aws.provider import AwsProvider
from spits_optimizer.providers.aws.store import DynamoStateStore
from spits_optimizer.providers.in_memory import InMemoryProvider, InMemoryStateStore
from spits_optimizer.state import FleetState, InstanceDirectives, LockLostError
from tests.optimizer.aws_mock import ON_DEMAND_PRICES, REGION, SPOT_PRICES, ZONE_PRICE_FACTORS
from tests.optimizer.harness import FleetHarness

SPECS = [
    InstanceTypeSpec("c5.4xlarge", 16, 32),
    InstanceTypeSpec("c5.9xlarge", 36, 72),
    InstanceTypeSpec("c6g.4xlarge", 16, 32, "arm64"),
]
REQUEST = LaunchRequest("token", "c5.4xlarge", "us-east-1b", spot=True, count=2)
FLEET = AwsFleetConfig(
    instances=2,
    types=("c5.*", "c6g.*"),
    max_cost=1,
    region=REGION,
    run="ours",
    launch_template="workers",
    arm_launch_template="arm-workers",
)
BILLING = build_billing_terms(FLEET)


def create_in_memory_backend():
    provider = InMemoryProvider(
        time.time, SPECS, SPOT_PRICES, ON_DEMAND_PRICES, quota=10_000, billing=BILLING
    )
    return SimpleNamespace(
        provider=provider,
        metrics=provider,
        publish_heartbeat=provider.reported_heartbeats.__setitem__,
        publish_progress=provider.reported_progress.__setitem__,
        add_head=lambda: provider.add_head("c5.4xlarge", "us-east-1a").id,
        exhaust_capacity=lambda: provider.capacity.update({(REQUEST.type, REQUEST.zone): 0}),
        exhaust_quota=lambda: setattr(provider, "external_vcpus", 10_000),
    )


def create_moto_backend(aws):
    metrics = CloudWatchMetrics(aws.create_client("cloudwatch"), "ours")
    aws.start_instance({"spits:run": "ours-too"})
    return SimpleNamespace(
        provider=AwsProvider(FLEET),
        metrics=metrics,
        publish_heartbeat=lambda *arguments: metrics.publish_heartbeat(*arguments, None),
        publish_progress=metrics.publish_progress,
        add_head=lambda: aws.start_instance({"spits:run": "ours", "spits:role": "head"}),
        exhaust_capacity=lambda: aws.inject_error(
            "RunInstances", "InsufficientInstanceCapacity", status=500
        ),
        exhaust_quota=lambda: aws.inject_error("RunInstances", "MaxSpotInstanceCountExceeded"),
    )


@pytest.fixture(params=["memory", "moto"])
def backend(request):
    """A provider and a metrics source, with functions that set up their state."""
    if request.param == "memory":
        return create_in_memory_backend()
    return create_moto_backend(request.getfixturevalue("aws"))


@pytest.fixture(params=["memory", "moto"])
def store(request):
    if request.param == "memory":
        return InMemoryStateStore()
    dynamodb = request.getfixturevalue("aws").create_client("dynamodb")
    return DynamoStateStore(dynamodb, "spits", "ours")


@pytest.mark.parametrize("overrides", [{}, {"spot": False}, {"type": "c6g.4xlarge"}])
def test_launched_instances_are_listed_before_and_after_termination(backend, overrides):
    provider, request = backend.provider, replace(REQUEST, **overrides)
    assert provider.list_instances() == []
    launched = provider.launch_instances(request)
    assert set(provider.list_instances()) == set(launched)
    assert len(launched) == 2
    for instance in launched:
        assert (instance.type, instance.zone) == (request.type, request.zone)
        assert (instance.spot, instance.billing) == (request.spot, BILLING)
        assert (instance.token, instance.state, instance.is_head) == ("token", "up", False)
        assert instance.launched_at == pytest.approx(time.time(), abs=60)
    first_id = launched[0].id
    for _ in range(2):
        assert list(provider.terminate_instances(["i-0123456789abcdef0", first_id])) == [first_id]
    listed = {instance.id: instance for instance in provider.list_instances()}
    assert [listed[instance.id].state for instance in launched] == ["ended", "up"]
    assert listed[first_id].ended_at == pytest.approx(time.time(), abs=60)


def test_launch_errors_distinguish_capacity_from_quota(backend):
    backend.exhaust_capacity()
    with pytest.raises(InsufficientCapacityError):
        backend.provider.launch_instances(REQUEST)
    backend.exhaust_quota()
    with pytest.raises(QuotaExceededError):
        backend.provider.launch_instances(REQUEST)
    assert backend.provider.list_instances() == []


def test_offers_without_prices_list_matching_types(backend):
    def list_specs(*patterns):
        offers = backend.provider.list_offers(OfferQuery(patterns, include_prices=False))
        assert all(offer.price is None for offer in offers)
        return [offer.spec for offer in offers]

    assert set(list_specs("c5.?xlarge", "c6g.4xlarge")) >= set(SPECS)
    assert list_specs("c5.9xlarge", "nonsense") == [SPECS[1]]


def test_spot_offers_price_every_pool_of_named_types(backend):
    instance_types = tuple(ON_DEMAND_PRICES)[1:]  # Most are outside the fleet's `types`.
    offers = backend.provider.list_offers(OfferQuery(instance_types))
    assert {offer.pool: offer.price for offer in offers} == {
        PoolKey(instance_type, zone): SPOT_PRICES[instance_type, zone]
        for instance_type in instance_types
        for zone in ZONE_PRICE_FACTORS
    }
    assert list(backend.provider.list_offers(OfferQuery(()))) == []


@pytest.mark.parametrize("pattern", ["c5.9xlarge", "c5.9x*"])
def test_spot_offers_have_spec_billing_terms_and_quota_group(backend, pattern):
    offers = backend.provider.list_offers(OfferQuery((pattern,)))
    assert [(offer.spec, offer.billing) for offer in offers] == [(SPECS[1], BILLING)] * 3
    assert backend.provider.get_quotas() == {offers[0].quota_group: 10_000}


def test_on_demand_offers_are_priced_and_outside_spot_quota(backend):
    [offer] = backend.provider.list_offers(OfferQuery(("c5.9xlarge",), preemptible=False))
    assert (offer.spec, offer.price, offer.quota_group) == (SPECS[1], 1.53, None)
    assert not offer.pool.preemptible
    assert get_on_demand_price(backend.provider, "c5.9xlarge") == 1.53
    assert get_on_demand_price(backend.provider, "x9.huge") is None


def test_metrics_source_returns_latest_reports(backend):
    minute, head_id = time.time() // 60 * 60, backend.add_head()
    assert [instance.is_head for instance in backend.provider.list_instances()] == [True]
    assert backend.metrics.get_progress(head_id, minute) is None
    backend.publish_heartbeat("i-1", InstanceHeartbeat(minute - 240, False, 1.0, 1.0))
    backend.publish_heartbeat("i-2", InstanceHeartbeat(minute - 240, False, 1.0, 1.0))
    latest = {
        "i-1": InstanceHeartbeat(minute, False, 5e9, 1e8),
        "i-2": InstanceHeartbeat(minute, stopped=True),
    }
    for instance_id, heartbeat in latest.items():
        backend.publish_heartbeat(instance_id, heartbeat)
    assert backend.metrics.get_heartbeats(["i-1", "i-2", "i-3"], minute + 30) == latest
    progress = JobProgress("saving", 7, None, 70, 12.5, 3, minute)
    backend.publish_progress(head_id, progress)
    assert backend.metrics.get_progress(head_id, minute + 30) == progress


def test_launch_token_is_idempotent_within_zone():
    provider = create_in_memory_backend().provider  # moto ignores tokens.
    assert provider.launch_instances(REQUEST) == provider.launch_instances(REQUEST)
    assert len(provider.list_instances()) == 2
    provider.launch_instances(replace(REQUEST, zone="us-east-1a"))
    assert len(provider.list_instances()) == 4


def test_state_lock_is_exclusive_until_released_or_expired(store):
    assert store.acquire_lock("a", 100, 60) == store.read_state() == FleetState()
    assert store.acquire_lock("b", 159, 60) is None
    assert store.acquire_lock("b", 161, 60) == FleetState()
    with pytest.raises(LockLostError):
        store.save_state("a", FleetState(cost=1.0))
    store.release_lock("a")
    assert store.acquire_lock("c", 162, 60) is None
    assert store.read_directives() is None
    store.save_state("b", FleetState(cost=2.0))
    store.release_lock("b")
    assert store.acquire_lock("c", 163, 60).cost == 2


def test_state_directives_and_history_round_trip(store):
    harness = FleetHarness(batch="grow")
    harness.provider.capacity["m.fair", "a"] = 0
    harness.run_minutes(2)
    harness.reconcile_once((harness.list_workers()[0].id, "interruption"))
    state, history = harness.store.read_state(), harness.store.read_history()
    store.acquire_lock("a", 0, 60)
    for entry in history:
        store.save_state("a", state, entry)
    saved = state.copy()
    state.instances.clear()
    assert store.read_state() == saved
    assert store.read_directives() == saved.build_directives() != InstanceDirectives(0, ())
    assert store.read_history() == history
    assert store.read_history(2) == history[1:]
