"""Splits each instance's log rate into an instance effect and a time effect common to the fleet.

The common effect follows the median instance. A slow phase of the job therefore changes only the
common effect, and a slow instance changes only its instance effect, which is called its log speed.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, median
from typing import Any, NamedTuple

from spits_optimizer.model import InstanceSnapshot

MeanAndVariance = tuple[float, float]
"""An estimate of a log speed."""

_MIN_BETWEEN_INSTANCE_VARIANCE = 0.03**2
_MIN_NOISE_VARIANCE = 0.01**2
_MEAN_WINDOW_REPORTS = 45
_VARIANCE_WINDOW_REPORTS = 15
_TYPE_SPECIFIC_PHASE_FRACTION = 0.3
"""The fraction of a change in the common effect that may differ between instance types."""


class _InstanceEstimate(NamedTuple):
    """Stored in the policy state by position."""

    type: str
    log_speed: float
    report_count: int
    last_log_rate: float
    noise_variance: float


_RateReport = tuple[InstanceSnapshot, float, float]
"""An instance, its log rate, and the noise variance of that log rate."""


class SpeedFilter:
    def __init__(self, state: dict[str, Any]) -> None:
        """`state` is empty, or a result of `encode_state`."""
        self.common_effect: float = state.get("shift", 0.0)
        self.residual_variance: float = state.get("wander", 0.0)
        """The variance that neither effect nor the reported noise explains."""
        self.common_effect_mean: float | None = state.get("usual")
        """An exponential moving average of `common_effect`."""
        self.common_effect_variance: float = state.get("swing", 0.0)
        self._between_instance_variance: float = state.get(
            "between", _MIN_BETWEEN_INSTANCE_VARIANCE
        )
        self._instance_estimates = {
            instance_id: _InstanceEstimate(*fields)
            for instance_id, fields in state.get("tracks", {}).items()
        }
        self._past_estimates: dict[str, list[float]] = dict(state.get("past", {}))
        """By type, from removed instances: log speed, variance, and `common_effect_mean` then."""

    def encode_state(self) -> dict[str, Any]:
        return {
            "shift": self.common_effect,
            "usual": self.common_effect_mean,
            "swing": self.common_effect_variance,
            "wander": self.residual_variance,
            "between": self._between_instance_variance,
            "tracks": {
                instance_id: list(estimate)
                for instance_id, estimate in self._instance_estimates.items()
            },
            "past": self._past_estimates,
        }

    def update_estimates(self, instances: Iterable[InstanceSnapshot]) -> None:
        current_ids, reports = set(), []
        for instance in instances:
            current_ids.add(instance.id)
            if instance.rate_mean:
                variance = max(
                    ((instance.rate_stddev or 0) / instance.rate_mean) ** 2, _MIN_NOISE_VARIANCE
                )
                reports.append((instance, math.log(instance.rate_mean), variance))
        for instance_id in sorted(self._instance_estimates.keys() - current_ids):
            estimate = self._instance_estimates.pop(instance_id)
            log_speed, variance = self._combine_estimates(estimate.type, [estimate])
            self._past_estimates[estimate.type] = [
                log_speed,
                variance,
                self.common_effect_mean or 0.0,
            ]
        if reports:
            self._update_common_effect(reports)
            self._update_instance_effects(reports)
        self._update_between_instance_variance()

    def get_type_estimates(self) -> dict[str, MeanAndVariance]:
        """Return the log speed of every type that has reported a rate."""
        estimates_by_type = self._group_estimates_by_type()
        type_estimates = {}
        for instance_type in dict.fromkeys([*self._past_estimates, *estimates_by_type]):
            log_speed, variance = self._combine_estimates(
                instance_type, estimates_by_type[instance_type]
            )
            type_estimates[instance_type] = log_speed, variance + self.residual_variance
        return type_estimates

    def get_instance_estimate(self, instance_id: str) -> MeanAndVariance | None:
        """Return the log speed of one instance, or None before its third report."""
        estimate = self._instance_estimates.get(instance_id)
        if estimate is None or estimate.report_count < 3:
            return None
        variance = _MIN_BETWEEN_INSTANCE_VARIANCE + _get_variance_of_mean(estimate)
        return estimate.log_speed, variance + self.residual_variance

    def _update_common_effect(self, reports: list[_RateReport]) -> None:
        offsets = [
            log_rate - self._instance_estimates[instance.id].log_speed
            for instance, log_rate, _ in reports
            if instance.id in self._instance_estimates
        ]
        if not offsets:
            offsets = [
                log_rate - self._past_estimates[instance.type][0]
                for instance, log_rate, _ in reports
                if instance.type in self._past_estimates
            ]
        if offsets:
            self.common_effect = median(offsets)
        deviation = 0.0
        if self.common_effect_mean is not None:
            deviation = self.common_effect - self.common_effect_mean
        self.common_effect_mean = self.common_effect - deviation * (1 - 1 / _MEAN_WINDOW_REPORTS)
        self.common_effect_variance += (
            deviation**2 - self.common_effect_variance
        ) / _VARIANCE_WINDOW_REPORTS

    def _update_instance_effects(self, reports: list[_RateReport]) -> None:
        excess_variances = []
        for instance, log_rate, noise_variance in reports:
            previous = self._instance_estimates.get(instance.id)
            if previous is None:
                previous = _InstanceEstimate(instance.type, 0, 0, math.inf, noise_variance)
            if log_rate == previous.last_log_rate:  # The same rate is repeated during a long task.
                continue
            report_count = previous.report_count + 1
            residual = log_rate - self.common_effect - previous.log_speed
            log_speed = previous.log_speed + residual / min(report_count, _MEAN_WINDOW_REPORTS)
            self._instance_estimates[instance.id] = _InstanceEstimate(
                instance.type, log_speed, report_count, log_rate, noise_variance
            )
            if previous.report_count:
                expected_variance = noise_variance * (1 + 1 / previous.report_count)
                excess_variances.append(residual**2 - expected_variance)
        if excess_variances:
            correction = (fmean(excess_variances) - self.residual_variance) / 5
            self.residual_variance = max(0.0, self.residual_variance + correction)

    def _update_between_instance_variance(self) -> None:
        """Smooth toward the pooled variance of log speed among instances of the same type."""
        groups = [
            [estimate.log_speed for estimate in estimates]
            for estimates in self._group_estimates_by_type().values()
        ]
        degrees_of_freedom = sum(len(group) - 1 for group in groups)
        if not degrees_of_freedom:
            return
        sum_of_squares = sum(
            (log_speed - mean) ** 2
            for group, mean in zip(groups, map(fmean, groups), strict=True)
            for log_speed in group
        )
        variance = max(_MIN_BETWEEN_INSTANCE_VARIANCE, sum_of_squares / degrees_of_freedom)
        self._between_instance_variance += (variance - self._between_instance_variance) / 3

    def _group_estimates_by_type(self) -> dict[str, list[_InstanceEstimate]]:
        estimates_by_type: dict[str, list[_InstanceEstimate]] = defaultdict(list)
        for estimate in self._instance_estimates.values():
            estimates_by_type[estimate.type].append(estimate)
        return estimates_by_type

    def _combine_estimates(
        self, instance_type: str, estimates: list[_InstanceEstimate]
    ) -> MeanAndVariance:
        """Return the inverse-variance weighted mean of `estimates` and the type's past estimate."""
        samples = [
            (estimate.log_speed, self._between_instance_variance + _get_variance_of_mean(estimate))
            for estimate in estimates
        ]
        if instance_type in self._past_estimates:
            log_speed, variance, past_common_effect = self._past_estimates[instance_type]
            phase_change = (self.common_effect_mean or 0) - past_common_effect
            samples.append(
                (log_speed, variance + (_TYPE_SPECIFIC_PHASE_FRACTION * phase_change) ** 2)
            )
        precision = sum(1 / variance for _, variance in samples)
        mean = sum(log_speed / variance for log_speed, variance in samples) / precision
        return mean, 1 / precision


def _get_variance_of_mean(estimate: _InstanceEstimate) -> float:
    return estimate.noise_variance / min(estimate.report_count, _MEAN_WINDOW_REPORTS)
