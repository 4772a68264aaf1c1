"""Times a policy's plan and a whole reconcile iteration, for 1,000 in-memory workers."""

import random
import statistics
import time
from dataclasses import replace
from typing import get_args

from benchmark_inputs import scale_count

from spits_optimizer.config import FleetConfig, PolicyName
from spits_optimizer.model import FleetSnapshot, InstanceTypeSpec, PolicyState, ScalingPlan
from spits_optimizer.policies import build_policy
from spits_optimizer.provider import InstanceHeartbeat
from spits_optimizer.providers.aws.config import build_billing_terms
from spits_optimizer.providers.in_memory import InMemoryProvider, InMemoryStateStore
from spits_optimizer.reconcile.reconciler import Reconciler

WORKER_COUNT = scale_count(1000)
TYPE_COUNT = 55
ZONES = "abcdef"
REPETITIONS = scale_count(15)


def time_iteration(policy_name: PolicyName, seed: int) -> tuple[float, float]:
    """Return the seconds of the plan and of an iteration that may swap the whole fleet."""
    rng, now = random.Random(seed), 1e9
    specs = [
        InstanceTypeSpec(f"c{index}.large", rng.choice([8, 16, 48, 96]))
        for index in range(TYPE_COUNT)
    ]
    prices = {
        (spec.type, zone): spec.vcpus * rng.uniform(0.01, 0.03) for spec in specs for zone in ZONES
    }
    fleet = FleetConfig(
        instances=WORKER_COUNT,
        surge=WORKER_COUNT,
        types=("*",),
        max_cost_per_day=1e6,
        policy=policy_name,
        batch=1,
    )
    provider = InMemoryProvider(lambda: now, specs, prices, billing=build_billing_terms(fleet))
    store = InMemoryStateStore()
    policy, plan_seconds = build_policy(fleet), []

    def run_timed_policy(
        snapshot: FleetSnapshot, policy_state: PolicyState
    ) -> tuple[ScalingPlan, PolicyState]:
        started_at = time.perf_counter()
        result = policy(snapshot, policy_state)
        plan_seconds.append(time.perf_counter() - started_at)
        return result

    initial_fleet = replace(fleet, policy="none")
    Reconciler(initial_fleet, provider, provider, store, lambda: now).reconcile_once()
    reconciler = Reconciler(fleet, provider, provider, store, lambda: now, run_timed_policy)
    now += 60
    for instance in provider.list_running_instances():
        rate = prices[instance.type, instance.zone] * rng.uniform(1e9, 3e9)
        heartbeat = InstanceHeartbeat(now, rate_mean=rate, rate_stddev=rate / 50)
        provider.reported_heartbeats[instance.id] = heartbeat
    started_at = time.perf_counter()
    reconciler.reconcile_once()
    return plan_seconds[-1], time.perf_counter() - started_at


if __name__ == "__main__":
    print(f"{'policy':10}{'plan, ms':>15}{'iteration, ms':>15}   (medians of {REPETITIONS})")
    for name in get_args(PolicyName):
        samples = [time_iteration(name, seed) for seed in range(REPETITIONS)]
        medians = map(statistics.median, zip(*samples, strict=True))
        print(f"{name:10}" + "".join(f"{1000 * seconds:15.1f}" for seconds in medians))
