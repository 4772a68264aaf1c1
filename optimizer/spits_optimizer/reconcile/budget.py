"""Cost accrual, the remaining budget, and the run lease that enforces the budget."""

import math

from spits_optimizer.model import LaunchAction, SwapAction, format_pool_name
from spits_optimizer.provider import OfferQuery, Provider, get_on_demand_price
from spits_optimizer.reconcile.context import SECONDS_PER_DAY, ReconcileContext
from spits_optimizer.state import InstanceRecord

RUN_LEASE_SECONDS = 600.0
RECONCILE_INTERVAL_SECONDS = 60.0
"""The maximum time between reconcile iterations."""
SHUTDOWN_GRACE_SECONDS = 2 * RECONCILE_INTERVAL_SECONDS
"""Reserved in the budget for the Workers to drain and shut down after the run lease expires."""
HEAD_FLUSH_SECONDS = 300.0
"""Reserved in the budget for the head to save the results."""

# Hourly prices for an instance whose price is unknown. They overestimate, to keep the budget safe.
_ESTIMATED_PRICE_PER_VCPU = 0.1
_ESTIMATED_PRICE_PER_GIB = 0.01
_ESTIMATED_PRICE_WITHOUT_SPEC = 10.0


def get_remaining_budget(context: ReconcileContext) -> float:
    """Return the USD left under the tighter cost limit, less the reserve for the head's flush."""
    fleet, state = context.fleet, context.state
    remaining_usd = min(
        math.inf if fleet.max_cost is None else fleet.max_cost - state.cost,
        math.inf if fleet.max_cost_per_day is None else fleet.max_cost_per_day - state.cost_today,
    )
    if head := context.get_head():
        hourly_cost = head.price + context.billing.hourly_overhead_usd
        remaining_usd -= hourly_cost * HEAD_FLUSH_SECONDS / 3600
    return remaining_usd


def get_funded_seconds(context: ReconcileContext) -> float:
    """Return how long the current fleet can run before it must start to shut down."""
    remaining_usd, hourly_cost = get_remaining_budget(context), context.get_hourly_cost()
    if not hourly_cost:
        return math.inf if remaining_usd > 0 else 0.0
    return 3600 * remaining_usd / hourly_cost - SHUTDOWN_GRACE_SECONDS


def get_remaining_seconds(context: ReconcileContext) -> float:
    """Return the time until `max_time` is reached."""
    if context.fleet.max_time is None or context.state.started_at is None:
        return math.inf
    return context.state.started_at + context.fleet.max_time - context.now


def get_spare_hourly_budget(context: ReconcileContext) -> float:
    """Return the hourly cost that can be added while the budget still covers a full run lease."""
    funded_seconds = RUN_LEASE_SECONDS + SHUTDOWN_GRACE_SECONDS
    return 3600 * get_remaining_budget(context) / funded_seconds - context.get_hourly_cost()


def renew_run_lease(context: ReconcileContext) -> None:
    state = context.state
    if state.phase in ("running", "saving"):
        ttl = min(RUN_LEASE_SECONDS, get_funded_seconds(context), get_remaining_seconds(context))
        state.lease_expires_at = context.now + ttl
    elif state.phase == "waiting":  # A new head may be running, but not listed yet.
        state.lease_expires_at = context.now + RUN_LEASE_SECONDS
    else:
        state.lease_expires_at = min(state.lease_expires_at, context.now)


def accrue_cost(context: ReconcileContext, provider: Provider) -> None:
    """Charge all instances for the time since the last iteration, and update their prices.

    The time of a price change is unknown, so the higher of the old and new prices applies.
    """
    state, total_price = context.state, 0.0
    if state.reconciled_at is None:
        return
    if state.reconciled_at // SECONDS_PER_DAY != context.now // SECONDS_PER_DAY:
        state.cost_today = 0.0
    for instance in list(state.instances.values()):
        if instance.price_estimated_since is not None:
            resolve_estimated_price(context, provider, instance)
        elif instance.spot:
            current = context.spot_prices.get(format_pool_name(instance.type, instance.zone))
            if current and current.price != instance.price:
                context.update_instance(instance, price=current.price)
                total_price += max(0.0, current.price - instance.price)
        total_price += instance.price
    context.add_cost(total_price, state.reconciled_at, context.now, len(state.instances))


def resolve_estimated_price(
    context: ReconcileContext, provider: Provider, instance: InstanceRecord
) -> InstanceRecord:
    """Look up or estimate the price of an adopted instance, and correct its accrued cost."""
    estimated_since = instance.price_estimated_since
    assert estimated_since is not None
    price = get_price(context, provider, instance)
    is_estimate = price is None
    if price is None:
        price = instance.price or _estimate_price(context, provider, instance.type)
        context.add_warning(
            f"The price of {instance.id} is unknown, so it is counted at ${price:.2f}/h."
        )
    elif instance.is_head:
        price += context.billing.head_surcharge_usd
    context.add_cost(price - instance.price, estimated_since, context.now, instance_count=0)
    return context.update_instance(
        instance, price=price, price_estimated_since=estimated_since if is_estimate else None
    )


def get_price(
    context: ReconcileContext,
    provider: Provider,
    instance: InstanceRecord | LaunchAction | SwapAction,
) -> float | None:
    """Return the current hourly price of an existing or planned instance, or None if unknown."""
    if instance.spot:
        spot_price = context.spot_prices.get(format_pool_name(instance.type, instance.zone))
        return spot_price.price if spot_price else None
    with context.suppress_provider_errors():
        return get_on_demand_price(provider, instance.type)
    return None


def _estimate_price(context: ReconcileContext, provider: Provider, instance_type: str) -> float:
    with context.suppress_provider_errors():
        if offers := provider.list_offers(OfferQuery((instance_type,), include_prices=False)):
            spec = offers[0].spec
            return (
                spec.vcpus * _ESTIMATED_PRICE_PER_VCPU + spec.memory_gib * _ESTIMATED_PRICE_PER_GIB
            )
    return _ESTIMATED_PRICE_WITHOUT_SPEC
