"""The policy `cheapest`, which ignores measured speeds."""

from spits_optimizer.model import FleetSnapshot, PolicyState, ScalingPlan, SwapAction
from spits_optimizer.policies.pool_selector import PoolSelector


def plan_cheapest(snapshot: FleetSnapshot, state: PolicyState) -> tuple[ScalingPlan, PolicyState]:
    """Move every instance to the pool with the lowest spot price per vCPU."""
    selector = PoolSelector(snapshot)
    vcpu_prices = sorted(
        (pool.price / selector.get_vcpus(instance_type), instance_type)
        for instance_type, pool in selector.cheapest_pools.items()
    )
    if not vcpu_prices:
        return ScalingPlan(), state
    min_vcpu_price, cheapest_type = vcpu_prices[0]
    pool = selector.cheapest_pools[cheapest_type]
    swaps = []
    for instance in snapshot.instances:
        vcpu_price = instance.price / selector.get_vcpus(instance.type)
        is_in_pool = instance.spot and (instance.type, instance.zone) == (pool.type, pool.zone)
        if vcpu_price > min_vcpu_price * (1 + 1e-11) and not is_in_pool:
            reason = (
                f"{instance.id} ({instance.type}) costs ${vcpu_price:.4g} per vCPU-hour, and "
                f"{pool.type} in {pool.zone} ${min_vcpu_price:.4g}."
            )
            gain = vcpu_price / min_vcpu_price
            swaps.append(SwapAction(instance.id, pool.type, pool.zone, reason, gain))
    swaps.sort(key=lambda swap: (-(swap.gain or 0), swap.replaced_id))
    preferred_types = [
        (instance_type, f"{instance_type} costs ${vcpu_price:.4g} per vCPU-hour.")
        for vcpu_price, instance_type in vcpu_prices
    ]
    return ScalingPlan(tuple(swaps), selector.plan_launches(preferred_types)), state
