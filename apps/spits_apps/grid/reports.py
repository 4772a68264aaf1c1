"""The text and JSON reports of the `spits grid` commands, and formatting shared with the charts."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from spits.report import Report, format_table
from spits.units import format_count
from spits_apps.grid.markov_availability import MarkovSolution, solve_markov_chain
from spits_apps.grid.model import Grid, ReliabilityConfig, WorkloadTrace
from spits_apps.grid.results import SimulatedAvailability, StrategyResults, TuningResults
from spits_apps.grid.strategy_names import StrategyWeights, format_weights
from spits_apps.simulation.estimates import IntervalEstimate, flatten_estimates

METRIC_LABELS = {
    "wait_hours": "Wait (h)",
    "wait_p95_hours": "Wait, 95th percentile (h)",
    "turnaround_hours": "Turnaround (h)",
    "slowdown": "Slowdown",
    "utilisation": "Utilisation",
    "aborted": "Aborted jobs",
    "lost": "Share of node time lost",
    "abandoned": "Abandoned jobs",
    "rejected": "Rejected jobs",
    "jobs": "Jobs",
    "aborts": "Aborts",
}
SUMMARY_METRICS = ("wait_hours", "turnaround_hours", "utilisation", "aborted")

_MAX_CLUSTERS_SHOWN = 15
_AVAILABILITY_HEADERS = ("Availability", "Mean up (h)", "Mean down (h)")
_MIN_RELIABLE_OUTAGE_COUNT = 100
_LOG_MAX_FLOAT = math.log(sys.float_info.max)


def rank_strategies(results_by_strategy: Mapping[str, StrategyResults], metric: str) -> list[str]:
    """Return the strategy names in ascending order of their mean `metric`."""
    return sorted(
        results_by_strategy, key=lambda name: results_by_strategy[name].get_values(metric).mean()
    )


def find_busiest_clusters(results: StrategyResults) -> list[int]:
    """Return the sorted indices of the `_MAX_CLUSTERS_SHOWN` clusters that ran the most jobs."""
    job_counts = sum(metrics.by_cluster["jobs"] for metrics in results.replications)
    return sorted(np.argsort(-job_counts, kind="stable")[:_MAX_CLUSTERS_SHOWN].tolist())


def format_title(grid: Grid, results: StrategyResults) -> str:
    replication_count = len(results.replications)
    warm_up_count = grid.warm_up_job_count
    warm_up_clause = f", the first {warm_up_count:,} not measured" if warm_up_count else ""
    interval_clause = ", with 95% intervals" if replication_count > 1 else ""
    return (
        f"Simulated: {grid.name}; {format_count(len(grid.clusters), 'cluster')}, "
        f"{format_count(grid.job_count, 'job')}{warm_up_clause}.\n"
        f"Means over {format_count(replication_count, 'replication')}{interval_clause}."
    )


def format_estimate(value: IntervalEstimate) -> str:
    """Format `value` with a precision that suits its magnitude."""
    magnitude = abs(value.mean or 0.0)
    if magnitude >= 100 or (magnitude.is_integer() and not value.half_width):
        return format(value, ",.0f")
    return format(value, ".1f" if magnitude >= 10 else ".3f")


def build_run_report(
    grid: Grid, strategy: str, weights: StrategyWeights, results: StrategyResults, seed: int
) -> Report:
    overall = results.estimate_overall_metrics()
    by_cluster = [results.estimate_cluster_metrics(index) for index in range(len(grid.clusters))]
    document = _build_metadata(grid, results, seed) | {
        "strategy": strategy,
        "weights": weights,
        **flatten_estimates(overall),
        "clusters": [
            {"name": cluster.name, "nodes": cluster.node_count, **flatten_estimates(estimates)}
            for cluster, estimates in zip(grid.clusters, by_cluster, strict=True)
        ],
    }

    metric_rows = [[METRIC_LABELS[name], format_estimate(value)] for name, value in overall.items()]
    cluster_rows = []
    for index in find_busiest_clusters(results):
        cluster = grid.clusters[index]
        cells = map(format_estimate, by_cluster[index].values())
        cluster_rows.append([cluster.name, f"{cluster.node_count:,}", *cells])
    is_truncated = len(cluster_rows) < len(grid.clusters)
    name_header = f"Busiest {len(cluster_rows)} clusters" if is_truncated else "Cluster"
    cluster_headers = [name_header, "Nodes", *(METRIC_LABELS[name] for name in by_cluster[0])]
    sections = [
        format_title(grid, results),
        format_table(["Strategy", strategy], metric_rows, ">"),
        format_table(cluster_headers, cluster_rows, ">"),
    ]
    return Report("\n\n".join(sections), document, _build_notes(grid, {strategy: results}))


def build_comparison_report(
    grid: Grid, results_by_strategy: Mapping[str, StrategyResults], seed: int
) -> Report:
    """Return a report of the strategies in ascending order of mean turnaround."""
    ranked_strategies = rank_strategies(results_by_strategy, "turnaround_hours")
    best_results = results_by_strategy[ranked_strategies[0]]
    entries, rows = [], []
    for strategy in ranked_strategies:
        results = results_by_strategy[strategy]
        estimates = results.estimate_overall_metrics()
        behind_best = results.estimate_difference(best_results, "turnaround_hours")
        entries.append(
            {
                "strategy": strategy,
                **flatten_estimates(estimates | {"behind_best_hours": behind_best}),
            }
        )
        cells = [format_estimate(estimates[name]) for name in SUMMARY_METRICS]
        rows.append([strategy, *cells, format_estimate(behind_best)])
    headers = ["Strategy", *(METRIC_LABELS[name] for name in SUMMARY_METRICS), "Behind best (h)"]
    text = f"{format_title(grid, best_results)}\n\n{format_table(headers, rows, '>')}"
    document = _build_metadata(grid, best_results, seed) | {"strategies": entries}
    return Report(text, document, _build_notes(grid, results_by_strategy))


def build_tuning_report(grid: Grid, metric: str, tuning: TuningResults, seed: int) -> Report:
    """Return a report of the best candidate against the best single strategy, on the holdout."""
    candidate = tuning.best_candidate
    tuned_results = candidate.holdout_results
    baseline = tuning.find_best_single_strategy(metric)
    baseline_results = tuning.single_strategy_results[baseline]
    results_by_strategy = {"tuned": tuned_results, baseline: baseline_results}
    estimates_by_strategy = {
        name: results.estimate_overall_metrics() for name, results in results_by_strategy.items()
    }
    gain = baseline_results.estimate_difference(tuned_results, metric)
    verdict = "no clear difference"
    if gain.mean and gain.half_width is not None and not gain.contains_value(0):
        verdict = "better" if gain.mean > 0 else "worse"
    document = _build_metadata(grid, tuned_results, seed) | {
        "measure": metric,
        "weights": candidate.weights,
        "tuned": flatten_estimates(estimates_by_strategy["tuned"]),
        "best_single": {"strategy": baseline, **flatten_estimates(estimates_by_strategy[baseline])},
        **flatten_estimates({"gain": gain}),
        "verdict": verdict,
    }

    column_metrics = list(dict.fromkeys([metric, *SUMMARY_METRICS]))
    rows = [
        [strategy, *(format_estimate(estimates[name]) for name in column_metrics)]
        for strategy, estimates in estimates_by_strategy.items()
    ]
    sections = [
        f"{format_title(grid, tuned_results)} The search saw none of them.",
        format_table(["Strategy", *(METRIC_LABELS[name] for name in column_metrics)], rows, ">"),
        f"Gain over {baseline}, the best single strategy: {format_estimate(gain)} ({verdict}).\n"
        f"To use the weights: --weights {format_weights(candidate.weights)}",
    ]
    notes = _build_notes(grid, results_by_strategy)
    if isinstance(grid.workload, WorkloadTrace):
        notes.append(
            "The search used the log's jobs, which are the same in every replication. To test the "
            "weights on other jobs, pass them to `spits grid compare` with another --log."
        )
    return Report("\n\n".join(sections), document, notes)


def _build_metadata(grid: Grid, results: StrategyResults, seed: int) -> dict[str, Any]:
    return {
        "simulated": True,
        "grid": grid.name,
        "jobs": grid.job_count,
        "warm_up_jobs": grid.warm_up_job_count,
        "replications": len(results.replications),
        "seed": seed,
    }


def _build_notes(grid: Grid, results_by_strategy: Mapping[str, StrategyResults]) -> list[str]:
    notes = []
    if isinstance(grid.workload, WorkloadTrace) and grid.workload.skipped_line_count:
        notes.append(
            f"Skipped {format_count(grid.workload.skipped_line_count, 'line')} of the log: no "
            "submit time, run time or processors, or a partial execution of a job."
        )
    if unreachable_indices := np.flatnonzero(np.isinf(grid.seconds_per_mb[0])).tolist():
        source, target = grid.clusters[0].name, grid.clusters[unreachable_indices[0]].name
        notes.append(f'No links connect "{source}" to "{target}", so no job moves between them.')
    first_results = next(iter(results_by_strategy.values()))
    if rejected_count := first_results.get_values("rejected").mean():
        notes.append(
            f"Rejected {rejected_count:,.1f} jobs per replication: no reachable cluster has enough "
            "nodes."
        )
    abandoning_strategies, overloaded_strategies = [], []
    for strategy, results in results_by_strategy.items():
        if results.get_values("abandoned").any():
            abandoning_strategies.append(strategy)
        if results.is_overloaded():
            overloaded_strategies.append(strategy)
    if abandoning_strategies:
        notes.append(
            f"Under {', '.join(abandoning_strategies)}, jobs were abandoned after "
            f"{format_count(grid.max_attempts, 'attempt')}; the metrics include only their time "
            "until then."
        )
    if overloaded_strategies:
        notes.append(
            f"Under {', '.join(overloaded_strategies)}, late jobs wait far longer than early ones: "
            "queues grow, so these waits depend on the number of jobs."
        )
    return notes


def build_availability_report(
    config: ReliabilityConfig,
    simulated: SimulatedAvailability | None = None,
    target_availability: float | None = None,
    redundancy_options: Sequence[ReliabilityConfig] = (),
) -> Report:
    is_exponential = config.time_to_failure.kind == config.time_to_repair.kind == "exponential"
    assumption_clause = "" if is_exponential else ", were times exponential"
    standby = "cold" if config.is_cold_standby else "hot"
    document: dict[str, Any] = {
        "nodes": config.node_count,
        "standby": standby,
        **_build_exact_fields(config),
        "exponential": is_exponential,
        "simulated": None,
    }
    rows = [[f"Exact{assumption_clause}", *_format_solution(solve_markov_chain(config))]]
    notes = []
    if simulated:
        estimates = {
            "availability": simulated.availability,
            "mean_up_hours": simulated.mean_up_hours,
            "mean_down_hours": simulated.mean_down_hours,
        }
        document["simulated"] = {"outages": simulated.outage_count, **flatten_estimates(estimates)}
        rows.append(_format_simulated_row(simulated))
        if simulated.outage_count < _MIN_RELIABLE_OUTAGE_COUNT:
            notes.append(
                f"The simulation recorded {format_count(simulated.outage_count, 'outage')}, too "
                "few for reliable estimates. Raise --failures or --replications."
            )
    text = (
        f"{format_count(config.node_count, 'node')}, "
        f"{format_count(config.spare_count, f'{standby} spare')}, "
        f"{format_count(config.repair_line_count, 'repair line')}.\n"
        f"{format_table(['', *_AVAILABILITY_HEADERS], rows, '>')}"
    )
    if target_availability is not None:
        document["target"] = target_availability
        document["fewest"] = [_build_exact_fields(option) for option in redundancy_options]
        text += f"\n\nThe fewest that reach {target_availability}{assumption_clause}:\n"
        text += _format_redundancy_table(redundancy_options)
    return Report(text, document, notes)


def _build_exact_fields(config: ReliabilityConfig) -> dict[str, Any]:
    """Return the JSON fields of the exact solution.

    A mean time that overflows a float is null, and only its `log10_` field has a value.
    """
    solution = solve_markov_chain(config)
    document: dict[str, Any] = {
        "spares": config.spare_count,
        "repair_lines": config.repair_line_count,
        "availability": solution.availability,
        "unavailability": solution.unavailability,
    }
    log_times = {"mean_up_hours": solution.log_up_hours, "mean_down_hours": solution.log_down_hours}
    for name, log_hours in log_times.items():
        document[name] = math.exp(log_hours) if log_hours < _LOG_MAX_FLOAT else None
        document[f"log10_{name}"] = log_hours / math.log(10)
    return document


def _format_simulated_row(simulated: SimulatedAvailability) -> list[str]:
    return [
        "Simulated" if simulated.availability.half_width is None else "Simulated, 95% interval",
        f"{simulated.availability:.6f}",
        f"{simulated.mean_up_hours:,.2f}",
        f"{simulated.mean_down_hours:,.2f}",
    ]


def _format_redundancy_table(options: Sequence[ReliabilityConfig]) -> str:
    rows = []
    for option in options:
        cells = _format_solution(solve_markov_chain(option))
        rows.append([f"{option.spare_count:,}", f"{option.repair_line_count:,}", *cells])
    return format_table(["Spares", "Repair lines", *_AVAILABILITY_HEADERS], rows, ">")


def _format_solution(solution: MarkovSolution) -> list[str]:
    """Return the table cells for `_AVAILABILITY_HEADERS`."""
    log_up, log_down = solution.log_up_hours, solution.log_down_hours
    if solution.unavailability < 1e-8:
        availability_text = f"1 - {_format_exp(log_down - log_up)}"
    elif solution.availability < sys.float_info.min:
        availability_text = _format_exp(log_up - log_down)
    else:
        availability_text = f"{solution.availability:.9g}"
    return [availability_text, _format_exp(log_up), _format_exp(log_down)]


def _format_exp(log_value: float) -> str:
    """Format exp(`log_value`), even if that is outside the range of a float."""
    exponent, log10_mantissa = divmod(log_value / math.log(10), 1)
    if -3 <= exponent < 9:
        return f"{math.exp(log_value):,.5f}"
    return f"{10**log10_mantissa:.4f}e{exponent:+.0f}"
