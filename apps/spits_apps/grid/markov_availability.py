"""A cluster's exact availability, and the minimal redundancy that reaches a target availability.

The model is a birth-death chain whose state is the number of failed nodes. It is solved in log
space: at 100,000 nodes, the state probabilities span a million orders of magnitude.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from spits.errors import UsageError
from spits_apps.grid.model import MAX_NODES, SECONDS_PER_HOUR, FloatArray, ReliabilityConfig

_MAX_REDUNDANCY_OPTIONS = 10


@dataclass(frozen=True)
class MarkovSolution:
    """Natural logarithms of the mean up and down times, which themselves may overflow a float."""

    log_up_hours: float
    log_down_hours: float

    @property
    def availability(self) -> float:
        return math.exp(self.log_up_hours - self._log_cycle_hours)

    @property
    def unavailability(self) -> float:
        return math.exp(self.log_down_hours - self._log_cycle_hours)

    @property
    def _log_cycle_hours(self) -> float:
        return float(np.logaddexp(self.log_up_hours, self.log_down_hours))

    def is_at_least(self, target_availability: float) -> bool:
        target_log_odds = math.log(target_availability / (1 - target_availability))
        return self.log_up_hours - self.log_down_hours >= target_log_odds


def solve_markov_chain(config: ReliabilityConfig) -> MarkovSolution:
    """Solve the chain for exponential failure and repair times with the means of `config`.

    State weights are accumulated outwards from the last up state, where rounding matters most.
    """
    failed_counts = np.arange(config.total_node_count)
    at_risk_counts = config.total_node_count - failed_counts
    if config.is_cold_standby:
        at_risk_counts = at_risk_counts.clip(max=config.node_count)
    in_repair_counts = (failed_counts + 1).clip(max=config.repair_line_count)
    repair_to_failure_ratio = config.time_to_repair.mean / config.mtbf
    # Element k is log(p[k + 1] / p[k]).
    log_ratios = np.log(at_risk_counts / in_repair_counts * repair_to_failure_ratio)
    log_up_weights = np.concatenate([[0], -log_ratios[: config.spare_count][::-1].cumsum()])
    log_down_weights = log_ratios[config.spare_count :].cumsum()
    log_outage_rate = math.log(config.node_count / config.mtbf * SECONDS_PER_HOUR)
    return MarkovSolution(
        log_up_hours=_compute_log_sum_exp(log_up_weights) - log_outage_rate,
        log_down_hours=_compute_log_sum_exp(log_down_weights) - log_outage_rate,
    )


def _compute_log_sum_exp(log_values: FloatArray) -> float:
    max_value = log_values.max()
    return float(max_value + np.log(np.exp(log_values - max_value).sum()))


def find_minimal_redundancy(
    config: ReliabilityConfig,
    target_availability: float,
    fixed_spare_count: int | None = None,
    fixed_line_count: int | None = None,
) -> list[ReliabilityConfig]:
    """Return Pareto-minimal counts of spares and repair lines that reach `target_availability`.

    Spares and lines trade off against each other, so the frontier may be long: the result has both
    of its ends and some points between, sorted by spare count. A fixed count is not varied.
    The search relies on availability never decreasing when either count increases.
    """

    def replace_counts(spare_count: int, line_count: int) -> ReliabilityConfig:
        return replace(config, spare_count=spare_count, repair_line_count=line_count)

    def is_sufficient(spare_count: int, line_count: int) -> bool:
        solution = solve_markov_chain(replace_counts(spare_count, line_count))
        return solution.is_at_least(target_availability)

    def find_min_spares(line_count: int) -> int:
        if fixed_spare_count is not None:
            return fixed_spare_count
        return _find_min_count(0, lambda spare_count: is_sufficient(spare_count, line_count))

    def find_min_lines(spare_count: int) -> int:
        if fixed_line_count:
            return fixed_line_count
        return _find_min_count(1, lambda line_count: is_sufficient(spare_count, line_count))

    max_spare_count = MAX_NODES if fixed_spare_count is None else fixed_spare_count
    max_line_count = fixed_line_count or MAX_NODES
    best_solution = solve_markov_chain(replace_counts(max_spare_count, max_line_count))
    if not best_solution.is_at_least(target_availability):
        count_by_flag = {"--spares": fixed_spare_count, "--repair-lines": fixed_line_count}
        flags = " or ".join(flag for flag, count in count_by_flag.items() if count is not None)
        remedy = f"Raise {flags}, or omit it." if flags else "Check --mtbf and --mttr."
        raise UsageError(
            f"--target {target_availability} is unreachable: the maximum availability is "
            f"{best_solution.availability:.9g}. {remedy}"
        )
    lines_at_min_spares = find_min_lines(find_min_spares(max_line_count))
    lines_at_max_spares = find_min_lines(max_spare_count)
    line_counts = np.linspace(lines_at_min_spares, lines_at_max_spares, _MAX_REDUNDANCY_OPTIONS)
    spare_counts = {find_min_spares(int(count)) for count in np.unique(line_counts.round())}
    return [replace_counts(count, find_min_lines(count)) for count in sorted(spare_counts)]


def _find_min_count(low: int, is_sufficient: Callable[[int], bool]) -> int:
    """Return the smallest sufficient count from `low`. `MAX_NODES` must be sufficient."""
    high = low
    while high < MAX_NODES and not is_sufficient(high):
        low, high = high + 1, min(4 * high + 1, MAX_NODES)
    return bisect.bisect_left(range(high), True, low, key=is_sufficient)
