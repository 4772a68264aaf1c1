"""The hourly cost of a fleet, checked against `max_cost` and the account's spot quota."""

import logging
import math
from dataclasses import dataclass

from spits.errors import UsageError
from spits.units import format_count, format_duration
from spits_optimizer.provider import OfferQuery, get_on_demand_price
from spits_optimizer.providers.aws.config import AwsFleetConfig
from spits_optimizer.providers.aws.instance_types import (
    STANDARD_SPOT_QUOTA_CODE,
    counts_toward_quota,
)
from spits_optimizer.providers.aws.registry import RunRegistration
from spits_optimizer.reconcile.budget import (
    HEAD_FLUSH_SECONDS,
    RUN_LEASE_SECONDS,
    SHUTDOWN_GRACE_SECONDS,
)
from spits_optimizer.reconcile.reconciler import Reconciler

_log = logging.getLogger("spits")


@dataclass(frozen=True)
class CostEstimate:
    fleet: AwsFleetConfig
    head_type: str
    head_hourly_usd: float
    hourly_range_usd: tuple[float, float]
    """The head plus the full fleet, with the lowest-priced type and with the highest-priced."""
    spent_usd: float
    """By the run's earlier attempts."""

    def to_json_document(self) -> dict[str, object]:
        return {
            "cost_per_hour": self.hourly_range_usd,
            "max_cost": self.fleet.max_cost,
            "cost": self.spent_usd,
        }

    def __str__(self) -> str:
        fleet = self.fleet
        distinct_prices = dict.fromkeys(f"${price:,.2f}" for price in self.hourly_range_usd)
        spent = f", of which ${self.spent_usd:,.2f} is spent" if self.spent_usd else ""
        time_limit = f"; and {format_duration(fleet.max_time)} at most" if fleet.max_time else ""
        return (
            f"Fleet: {format_count(fleet.instances, 'spot instance')} in {fleet.region} with "
            f"{fleet.disk_gb:,.0f} GB disks, and a {self.head_type} head with "
            f"{fleet.head_disk_gb:,.0f} GB.\n"
            f"Cost: {' to '.join(distinct_prices)} an hour, by the types chosen; the head is "
            f"${self.head_hourly_usd:,.2f} of that.\n"
            f"Cap: ${fleet.max_cost:,.2f}{spent}{time_limit}."
        )


def estimate_cost(registration: RunRegistration, head_type: str) -> CostEstimate:
    """Estimate the cost at current prices.

    Raises UsageError unless `max_cost` pays for the head and one worker through one run lease.
    """
    fleet, reconciler = registration.fleet, registration.create_reconciler()
    assert fleet.max_cost is not None
    on_demand_price = get_on_demand_price(reconciler.provider, head_type)
    if on_demand_price is None:
        raise UsageError(f"head_type: {head_type} is not sold on demand in {fleet.region}.")
    head_price = on_demand_price + fleet.hourly_overhead_usd + fleet.head_surcharge_usd
    worker_prices = _list_worker_prices(reconciler)
    min_price, max_price = min(worker_prices), max(worker_prices)
    spent_usd = reconciler.store.read_state().cost
    lease_seconds = RUN_LEASE_SECONDS + SHUTDOWN_GRACE_SECONDS
    lease_usd = ((head_price + min_price) * lease_seconds + head_price * HEAD_FLUSH_SECONDS) / 3600
    min_budget_usd = spent_usd + lease_usd
    if fleet.max_cost < min_budget_usd:
        ending = f", after the ${spent_usd:.2f} spent. Pass --max-cost." if spent_usd else "."
        raise UsageError(
            f"max_cost = {fleet.max_cost:g} is too low: it must be at least "
            f"{math.ceil(100 * min_budget_usd) / 100:.2f} to pay for the head and one worker "
            f"through one run lease{ending}"
        )
    hourly_range_usd = (
        head_price + fleet.instances * min_price,
        head_price + fleet.instances * max_price,
    )
    return CostEstimate(fleet, head_type, head_price, hourly_range_usd, spent_usd)


def _list_worker_prices(reconciler: Reconciler) -> list[float]:
    """Return the hourly price, in its cheapest zone, of each type that fits in the spot quota."""
    fleet, provider = reconciler.fleet, reconciler.provider
    reconciler.validate_config()
    specs = {
        offer.spec.type: offer.spec
        for offer in provider.list_offers(OfferQuery(fleet.types, include_prices=False))
        if fleet.meets_requirements(offer.spec)
    }
    offers = provider.list_offers(OfferQuery(tuple(specs)))
    prices = {  # a type's cheapest offer comes last, and replaces the others
        offer.pool.type: offer.price + offer.billing.hourly_overhead_usd
        for offer in sorted(offers, key=lambda offer: -(offer.price or 0))
        if offer.price
    }
    if not prices:
        raise UsageError("No type of `types` has a spot price in the fleet's zones.")
    quota_vcpus = provider.get_quotas().get(STANDARD_SPOT_QUOTA_CODE)
    if quota_vcpus is None:
        return list(prices.values())
    counted_vcpus = {name: specs[name].vcpus if counts_toward_quota(name) else 0 for name in prices}
    _check_quota(quota_vcpus, min(counted_vcpus.values()), fleet.instances)
    return [price for name, price in prices.items() if counted_vcpus[name] <= quota_vcpus]


def _check_quota(quota_vcpus: int, min_instance_vcpus: int, instance_count: int) -> None:
    """Raise UsageError if the quota allows no instance, and warn if it allows too few."""
    remedy = f"Ask AWS to raise the quota {STANDARD_SPOT_QUOTA_CODE}."
    if quota_vcpus < min_instance_vcpus:
        raise UsageError(
            f"The account's quota is {format_count(quota_vcpus, 'spot vCPU')}, and the smallest "
            f"of `types` has {min_instance_vcpus}. {remedy}"
        )
    if quota_vcpus < min_instance_vcpus * instance_count:
        max_count = format_count(quota_vcpus // min_instance_vcpus, "instance")
        _log.warning(
            "The spot quota of %d vCPUs allows only %s. %s", quota_vcpus, max_count, remedy
        )
