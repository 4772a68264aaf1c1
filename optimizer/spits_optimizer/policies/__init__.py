"""Scaling policies: pure functions from a snapshot and a policy state to a plan and a new state."""

from functools import partial

from spits_optimizer.config import PolicyName, PolicyOptions
from spits_optimizer.model import Policy
from spits_optimizer.policies import published
from spits_optimizer.policies.auto import plan_auto
from spits_optimizer.policies.auto.candidates import DEFAULT_SPEED_WEIGHT
from spits_optimizer.policies.cheapest import plan_cheapest


def build_policy(options: PolicyOptions) -> Policy:
    weight_cost, weight_speed = options.weights
    if options.weight_cost is None and options.weight_speed is None:
        auto_speed_weight = DEFAULT_SPEED_WEIGHT
    else:
        auto_speed_weight = weight_speed / (weight_cost + weight_speed)
    policies: dict[PolicyName, Policy] = {
        "auto": partial(
            plan_auto, speed_weight=auto_speed_weight, prior_speeds=dict(options.prior_speeds)
        ),
        "none": published.plan_baseline,
        "single": published.plan_single,
        "guarded": published.plan_guarded,
        "batch": partial(published.plan_batch, batch_fraction=options.batch),
        "weighted": partial(
            published.plan_weighted,
            batch_fraction=options.batch,
            weight_cost=weight_cost,
            weight_speed=weight_speed,
        ),
        "cheapest": plan_cheapest,
    }
    return policies[options.policy]
