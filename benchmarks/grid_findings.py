"""Print the tables of docs/benchmarks/grid-findings.md, which depend only on the seeds.

python benchmarks/grid_findings.py LCG-2005.swf.gz LA-UR-05-7318-failure-data-1996-2005.csv.xz
"""

from dataclasses import replace
from pathlib import Path

import cyclopts
import numpy as np
from benchmark_inputs import require_data
from scipy import stats

import spits
from spits_apps.grid.availability_job import GridAvailability
from spits_apps.grid.duration_distributions import read_csv_column
from spits_apps.grid.grid_loader import load_grid
from spits_apps.grid.jobs import GridComparison
from spits_apps.grid.markov_availability import solve_markov_chain
from spits_apps.grid.model import SECONDS_PER_HOUR, Grid, ReliabilityConfig
from spits_apps.grid.reports import format_estimate, rank_strategies
from spits_apps.grid.results import StrategyResults
from spits_apps.grid.strategy_names import STRATEGY_NAMES
from spits_apps.simulation.distributions import Distribution, create_empirical, create_exponential
from spits_apps.simulation.estimates import estimate_mean

REPLICATION_COUNT = 10
SECONDS_PER_WEEK = 168 * SECONDS_PER_HOUR


class RawComparisonJob(GridComparison):
    """Returns the aggregate instead of a report."""

    def finish(self):
        return self.aggregate_results()


class RawAvailabilityJob(GridAvailability):
    """Returns the aggregate instead of a report."""

    def finish(self):
        return self.aggregate_results()


def print_table(title: str, headers: list[str], rows: list[list[object]]) -> None:
    print(f"\n{title}\n")
    for row in (headers, ["---"] * len(headers), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def run_comparison(
    grid: Grid, worker_count: int, strategies: tuple[str, ...] = STRATEGY_NAMES
) -> dict[str, StrategyResults]:
    weights_by_strategy = {name: {name: 1} for name in strategies}
    job = RawComparisonJob(grid, weights_by_strategy, REPLICATION_COUNT, seed=0)
    return spits.run(job, workers=worker_count)


def replace_reliability(grid: Grid, **changes: object) -> Grid:
    """Return `grid` with `changes` applied to every cluster's `reliability_config`."""
    clusters = tuple(
        replace(cluster, reliability_config=replace(cluster.reliability_config, **changes))
        for cluster in grid.clusters
    )
    return replace(grid, clusters=clusters)


def print_strategy_table(grid: Grid, title: str, worker_count: int) -> None:
    results_by_strategy = run_comparison(grid, worker_count)
    ranked_strategies = rank_strategies(results_by_strategy, "turnaround_hours")
    best_results = results_by_strategy[ranked_strategies[0]]
    rows = []
    for strategy in ranked_strategies:
        results = results_by_strategy[strategy]
        estimates = results.estimate_overall_metrics()
        job_counts = np.array([metrics.by_cluster["jobs"] for metrics in results.replications])
        busiest_share = estimate_mean(job_counts.max(axis=1) / job_counts.sum(axis=1)).mean
        rows.append(
            [
                f"`{strategy}`",
                format_estimate(estimates["turnaround_hours"]),
                format_estimate(results.estimate_difference(best_results, "turnaround_hours")),
                format_estimate(estimates["wait_hours"]),
                format_estimate(estimates["aborted"]),
                f"{busiest_share:.0%}",
            ]
        )
    headers = ["Turnaround (h)", "Behind best (h)", "Wait (h)", "Aborted", "On the busiest"]
    print_table(title, ["Strategy", *headers], rows)


def build_grid_variants(grid: Grid) -> dict[str, Grid]:
    """Return `grid` at half its load, and with identical clusters and a single job origin."""
    interarrival = create_exponential(2 * grid.workload.interarrival.mean)
    node_count = round(np.mean([cluster.node_count for cluster in grid.clusters]))
    total_power = sum(cluster.node_count * cluster.node_power for cluster in grid.clusters)
    equal_clusters = tuple(
        replace(
            cluster,
            node_count=node_count,
            node_power=total_power / node_count / len(grid.clusters),
            reliability_config=replace(grid.clusters[0].reliability_config, node_count=node_count),
            arrival_share=float(index == 0),
        )
        for index, cluster in enumerate(grid.clusters)
    )
    half_workload = replace(grid.workload, interarrival=interarrival)
    return {
        "At half the load": replace(grid, workload=half_workload),
        "Equal clusters, one origin": replace(grid, clusters=equal_clusters),
    }


def print_reliability_table(
    grids: list[Grid], observed_repairs: Distribution, worker_count: int
) -> None:
    """Print each case's wait, and its paired difference from the first case on the same jobs."""
    baseline = {"time_to_repair": create_exponential(observed_repairs.mean)}
    changes_by_case = {
        "Exponential repairs": baseline,
        "Los Alamos repairs": {"time_to_repair": observed_repairs},
    }
    for count in (0, 4, 8):
        changes_by_case[f"Exponential, spares: {count}"] = baseline | {"spare_count": count}
    for count in (1, 16):
        changes_by_case[f"Exponential, lines: {count}"] = baseline | {"repair_line_count": count}
    headers = [""]
    rows: list[list[object]] = [[case] for case in changes_by_case]
    for grid in grids:
        headers += [f"Wait (h): {grid.name}", "Change"]
        variants = [replace_reliability(grid, **changes) for changes in changes_by_case.values()]
        case_results = [
            run_comparison(variant, worker_count, ("least-time",))["least-time"]
            for variant in variants
        ]
        for row, results in zip(rows, case_results, strict=True):
            row.append(format_estimate(results.estimate_overall_metrics()["wait_hours"]))
            row.append(format_estimate(results.estimate_difference(case_results[0], "wait_hours")))
    print_table("Upkeep under least-time", headers, rows)


def print_redundancy_tables() -> None:
    base_config = ReliabilityConfig(
        node_count=64,
        spare_count=0,
        repair_line_count=3,
        time_to_failure=create_exponential(2000 * SECONDS_PER_HOUR),
        time_to_repair=create_exponential(24 * SECONDS_PER_HOUR),
    )
    rows = []
    for spare_count in (0, 1, 2, 4, 8, 16, 64, 256):
        config = replace(base_config, spare_count=spare_count)
        solution = solve_markov_chain(config)
        log_times = [solution.log_down_hours, solution.log_up_hours]
        for is_cold_standby in (False, True):
            one_line_config = replace(config, repair_line_count=1, is_cold_standby=is_cold_standby)
            log_times.append(solve_markov_chain(one_line_config).log_up_hours)
        cells = [f"{np.exp(log_hours):.4g}" for log_hours in log_times]
        rows.append([spare_count, f"{solution.availability:.6f}", *cells])
    headers = ["Availability", "Down (h)", "Up (h)", "Up, 1 line (h)", "Up, 1 line, cold (h)"]
    print_table("64 nodes, MTBF 2000 h, MTTR 24 h, 3 lines", ["Spares", *headers], rows)

    line_counts = (1, 2, 3, 4, 8, 68)
    row: list[object] = ["Availability"]
    for line_count in line_counts:
        config = replace(base_config, spare_count=4, repair_line_count=line_count)
        row.append(f"{solve_markov_chain(config).availability:.6f}")
    print_table("With 4 spares", ["Repair lines", *map(str, line_counts)], [row])


def print_repair_statistics(repair_seconds: np.ndarray) -> None:
    hours = repair_seconds / SECONDS_PER_HOUR
    print(
        f"\n{len(hours):,} repairs: mean {hours.mean():.2f} h, median {np.median(hours):.2f} h, "
        f"standard deviation {hours.std():.1f} h, longest {hours.max():,.0f} h; "
        f"{np.sum(repair_seconds > SECONDS_PER_WEEK)} took over a week, "
        f"and {np.sum(hours == 0)} no time"
    )
    positive_hours = hours[hours > 0]
    for family in (stats.expon, stats.weibull_min, stats.lognorm):
        fitted = family(*family.fit(positive_hours, floc=0))
        distance = stats.kstest(positive_hours, fitted.cdf).statistic
        print(f"Kolmogorov-Smirnov distance from the fitted {family.name}: {distance:.3f}")


def print_poisson_assumption_table(repair_seconds: np.ndarray, worker_count: int) -> None:
    """Compare the exact solution for exponential times with simulations of other distributions."""
    time_to_failure = create_exponential(1000 * SECONDS_PER_HOUR)
    short_repair_seconds = repair_seconds[repair_seconds <= SECONDS_PER_WEEK]
    distributions_by_case = {
        "Los Alamos repairs": (time_to_failure, create_empirical(repair_seconds)),
        "Those of up to a week": (time_to_failure, create_empirical(short_repair_seconds)),
        "Weibull lives, shape 0.7": (
            replace(time_to_failure, kind="weibull", shape=0.7),
            create_exponential(repair_seconds.mean()),
        ),
    }
    rows = []
    for case, distributions in distributions_by_case.items():
        for line_count in (1, 2, 66):
            config = ReliabilityConfig(64, 2, line_count, *distributions)
            solution = solve_markov_chain(config)
            job = RawAvailabilityJob(config, 1_000_000, REPLICATION_COUNT, seed=0)
            simulated = spits.run(job, workers=worker_count)
            simulated_down_percent = f"{100 * (1 - simulated.availability.mean):.3f}"
            if simulated.availability.half_width:
                simulated_down_percent += f" ± {100 * simulated.availability.half_width:.3f}"
            rows.append(
                [
                    case,
                    line_count,
                    f"{100 * solution.unavailability:.3f}",
                    simulated_down_percent,
                    f"{np.exp(solution.log_down_hours):.2f}",
                    f"{simulated.mean_down_hours:.2f}",
                ]
            )
    headers = ["Lines", "Down (%), Poisson", "Simulated", "Outage (h), Poisson", "Simulated"]
    print_table("64 nodes, 2 hot spares, MTBF 1000 h", ["Times", *headers], rows)


def main(log: Path, failures: Path, *, workers: int = 1) -> None:
    require_data(log, "LCG log")
    require_data(failures, "LANL failures")
    built_in_grid, site_grid = load_grid(), load_grid("uneven-sites", log)
    grid_by_title = {
        "Built in": built_in_grid,
        **build_grid_variants(built_in_grid),
        "The log, on uneven sites": site_grid,
        "The log, on sites as large as their peaks": load_grid("sites", log),
    }
    for title, grid in grid_by_title.items():
        print_strategy_table(grid, title, workers)
    print_redundancy_tables()
    repair_seconds = 60 * np.array(read_csv_column(failures, "Down Time"))
    print_repair_statistics(repair_seconds)
    print_poisson_assumption_table(repair_seconds, workers)
    print_reliability_table([built_in_grid, site_grid], create_empirical(repair_seconds), workers)


if __name__ == "__main__":
    cyclopts.run(main)
