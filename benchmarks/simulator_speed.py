"""Times the simulator on a loaded scenario: the paper's run, and one day of 500 workers."""

import statistics
import time

from benchmark_inputs import scale_count

from spits_optimizer.simulator.run import simulate_run
from spits_optimizer.simulator.scenario_loader import load_scenario

LARGE_FLEET_SETTINGS = {
    "instances": scale_count(500),
    "surge": None,
    "work": 1e17,
    "tasks": 10**12,
    "max_time": 86400,
    "interruptions_per_hour": 0.05,
}

if __name__ == "__main__":
    resolved = load_scenario("paper")
    for name, seed_count, policies, overrides in [
        ("the paper's 15 workers", 21, ("none", "batch", "auto"), {}),
        (
            f"{scale_count(500)} workers, 5% interrupted an hour",
            3,
            ("batch", "auto"),
            LARGE_FLEET_SETTINGS,
        ),
    ]:
        for policy in policies:
            durations_ms, simulated_minutes = [], []
            for seed in range(scale_count(seed_count)):
                start_time = time.perf_counter()
                simulated_minutes.append(
                    simulate_run(resolved, seed, policy=policy, **overrides)[0].seconds / 60
                )
                durations_ms.append(1000 * (time.perf_counter() - start_time))
            print(
                f"{name}, {policy}: median {statistics.median(durations_ms):,.1f} ms, worst "
                f"{max(durations_ms):,.1f} ms, "
                f"for {statistics.median(simulated_minutes):,.0f} simulated minutes"
            )
