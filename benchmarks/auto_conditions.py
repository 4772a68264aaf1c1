"""Measures the robustness of `auto` in the simulator, under randomly sampled conditions.

python benchmarks/auto_conditions.py DATA [FIRST_SEED [CASES]]

DATA is as for auto_policy.py. Seeds under 2,000 were used to find and fix bugs.
"""

import random
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, quantiles

from auto_policy import (
    HELD_OUT_DATES,
    HELD_OUT_TABLE,
    TUNING_DATES,
    TUNING_TABLES,
    load_markets,
    require_spot_data,
)

import spits
from spits_optimizer.simulator.readers.instance_tables import read_speeds
from spits_optimizer.simulator.run import simulate_run

POLICIES = ("auto", "batch", "cheapest")
MAX_INSTANCE_HOURS = 800
SETTING_CHOICES = {
    "instances": (1, 2, 5, 15, 60, 200),
    "interruptions_per_hour": (0.0, 0.0, 0.05, 0.3, 1.0),
    "noise": (0.03, 0.03, 0.15),
    "drift": (0.0, 0.0, 0.0, 0.1, 0.3),
    "no_capacity": (0.0, 0.0, 0.3),
    "head_price": (0.0, 0.17),
    "surge": (None, None, 0),
    "slots": (1, "vcpus"),
}


def sample_scenario(scenarios, speed_tables, seed):
    """Return a random scenario, and a deadline that its fastest type could meet on demand."""
    choose = random.Random(seed).choice
    settings = {key: choose(values) for key, values in SETTING_CHOICES.items()}
    resolved, speeds, fleet_size = choose(scenarios), choose(speed_tables), settings["instances"]
    seconds = 3600 * choose(
        [hours for hours in (0.5, 3, 12, 48) if hours * fleet_size <= MAX_INSTANCE_HOURS]
    )
    task_seconds = choose([duration for duration in (5, 5, 300, 2400) if 8 * duration <= seconds])
    boot = choose((60, 60, 300))
    capacity = (
        dict.fromkeys(resolved.pools, max(1, fleet_size // 6)) if choose((0, 0, 0, 1)) else {}
    )
    resolved = replace(resolved, phases=[(0.0, speeds)], boot_durations=[boot], capacity=capacity)
    resolved = resolved.with_settings(**settings)
    work = seconds * fleet_size * fmean(speeds[instance_type] for instance_type in resolved.specs)
    task_work = task_seconds * fmean(
        speeds[instance_type] / resolved.get_slot_count(instance_type)
        for instance_type in resolved.specs
    )
    min_seconds = (
        work
        / fleet_size
        / max(speeds[instance_type] for instance_type in resolved.on_demand_prices)
        / (1 - settings["drift"])
    )
    deadline = min_seconds * choose((1.3, 2, 4)) + 600 + 3 * (boot + task_seconds)
    return resolved.with_settings(work=work, tasks=max(1, int(work / task_work))), deadline


def run_case(scenarios, speed_tables, seed):
    resolved, deadline = sample_scenario(scenarios, speed_tables, seed)
    results = {policy: simulate_run(resolved, seed, policy=policy)[0] for policy in POLICIES}
    deadline_result, _ = simulate_run(resolved, seed, deadline=deadline)
    return results, deadline_result.state == "done" and deadline_result.seconds <= deadline


def main(data_directory, first_seed=10_000, case_count=300):
    data_directory, seeds = (
        Path(data_directory).absolute(),
        range(int(first_seed), int(first_seed) + int(case_count)),
    )
    require_spot_data(data_directory)
    scenarios = list(load_markets(data_directory, TUNING_DATES + HELD_OUT_DATES).values())
    speed_tables = [
        read_speeds(data_directory / f"speeds/{name}.csv")
        for name in (*TUNING_TABLES, HELD_OUT_TABLE)
    ]
    cases, deadlines_met = zip(
        *spits.map(partial(run_case, scenarios, speed_tables), seeds), strict=True
    )
    print(f"Excess over {len(cases)} cases, simulated: mean, median, 9 in 10, worst, unfinished")
    for policy in POLICIES:
        excess = [case[policy].excess for case in cases if case[policy].state == "done"]
        deciles = quantiles(excess, n=10)
        columns = "".join(
            f"{value:9.1%}" for value in (fmean(excess), deciles[4], deciles[8], max(excess))
        )
        print(f"{policy:10}{columns}{len(cases) - len(excess):6}")
    costlier_count = sum(
        case["auto"].cost > 1.1 * min(result.cost for result in case.values()) for case in cases
    )
    print(
        f"auto costs over 10% more than another policy in {costlier_count}. "
        f"It meets {sum(deadlines_met)} deadlines."
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 4 else __doc__)
