"""A Gaussian-process posterior of the log speed of every instance type.

The log speed of a type is log(vCPUs * CoreMark) plus random effects: one each for its CPU vendor,
its processor, its family and the type itself, one for how the job scales with vCPUs, and one for
how well CoreMark predicts this job. A measurement informs every type that shares an effect with it.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from operator import mul
from typing import NamedTuple

from spits_optimizer.policies.auto.speed_filter import MeanAndVariance
from spits_optimizer.providers.aws.instance_types import get_family_features

VENDOR_VARIANCE = 0.12**2
PROCESSOR_VARIANCE = 0.12**2
FAMILY_VARIANCE = 0.04**2
TYPE_VARIANCE = 0.05**2
UNKNOWN_FAMILY_VARIANCE = 0.25**2
"""Added for a family that has no CoreMark score."""

_COREMARK_SLOPE_VARIANCE = 0.3**2
_UNIT_OFFSET_VARIANCE = 1e4
"""Effectively a flat prior, because a job may report its rate in any unit."""

# Hyperparameter values, each with its log prior odds. The fit selects the most probable ones.
_KERNEL_SCALES = ((1.0, 0.0), (9.0, -2.0))
_PRIOR_RUN_VARIANCES = ((0.08**2, 0.0), (0.6**2, -1.0))
_SCALING_VARIANCES = ((0.1**2, 0.0), (0.5**2, -2.0))

_InputKey = tuple[str, bool]
"""The `type` and `is_prior_run` of a `_KernelInput`."""


class _KernelInput(NamedTuple):
    type: str
    family: str
    processor: str
    cpu_vendor: str
    log_coremark: float
    is_unknown_family: bool
    log_size: float
    is_prior_run: bool
    """Measured by an earlier run, whose unit and task size may differ."""


class SpeedPosterior:
    def __init__(
        self,
        vcpus_by_type: Mapping[str, int],
        kernel_scale: float,
        scaling_variance: float,
        prior_run_types: Sequence[str],
    ) -> None:
        self.log_likelihood = 0.0
        self._kernel_scale = kernel_scale
        self._scaling_variance = scaling_variance
        keys = [(instance_type, False) for instance_type in vcpus_by_type]
        keys += [(instance_type, True) for instance_type in prior_run_types]
        self._inputs: dict[_InputKey, _KernelInput] = {}
        for instance_type, is_prior_run in keys:
            features = get_family_features(instance_type)
            log_size = math.log(vcpus_by_type[instance_type] / 32)
            self._inputs[instance_type, is_prior_run] = _KernelInput(
                instance_type, *features, log_size, is_prior_run
            )
        self._means = {
            key: point.log_size + point.log_coremark for key, point in self._inputs.items()
        }
        self._cholesky_rows: dict[_InputKey, list[float]] = {key: [] for key in self._inputs}
        """One entry per observation. The dot product of two rows is their explained covariance."""

    def get_mean(self, instance_type: str) -> float:
        return self._means[instance_type, False]

    def get_covariance(self, first_type: str, second_type: str) -> float:
        return self._compute_covariance((first_type, False), (second_type, False))

    def get_difference_stddev(self, first_type: str, second_type: str) -> float:
        """Return the standard deviation of the difference between two types' log speeds."""
        first_variance = self.get_covariance(first_type, first_type)
        second_variance = self.get_covariance(second_type, second_type)
        covariance = self.get_covariance(first_type, second_type)
        return math.sqrt(max(0.0, first_variance + second_variance - 2 * covariance))

    def add_observation(
        self,
        instance_type: str,
        log_speed: float | None,
        noise_variance: float,
        is_prior_run: bool = False,
    ) -> None:
        """Condition on a measurement.

        A `log_speed` of None is a pending measurement: it reduces the variances and leaves the
        means unchanged.
        """
        observed_key = (instance_type, is_prior_run)
        covariances = [self._compute_covariance(key, observed_key) for key in self._inputs]
        stddev = math.sqrt(self._compute_covariance(observed_key, observed_key) + noise_variance)
        standardized_residual = 0.0
        if log_speed is not None:
            standardized_residual = (log_speed - self._means[observed_key]) / stddev
        self.log_likelihood -= standardized_residual**2 / 2 + math.log(stddev)
        for key, covariance in zip(self._inputs, covariances, strict=True):
            self._cholesky_rows[key].append(covariance / stddev)
            self._means[key] += covariance / stddev * standardized_residual

    def _compute_covariance(self, first_key: _InputKey, second_key: _InputKey) -> float:
        first, second = self._inputs[first_key], self._inputs[second_key]
        kernel_value = _COREMARK_SLOPE_VARIANCE * first.log_coremark * second.log_coremark
        if first.cpu_vendor == second.cpu_vendor:
            kernel_value += VENDOR_VARIANCE + PROCESSOR_VARIANCE * (
                first.processor == second.processor
            )
            if first.family == second.family:
                kernel_value += (
                    FAMILY_VARIANCE
                    + UNKNOWN_FAMILY_VARIANCE * first.is_unknown_family
                    + TYPE_VARIANCE * (first.type == second.type)
                )
        prior_covariance = (
            self._kernel_scale * kernel_value
            + self._scaling_variance * first.log_size * second.log_size
            + _UNIT_OFFSET_VARIANCE * (first.is_prior_run == second.is_prior_run)
        )
        explained_covariance: float = sum(
            map(mul, self._cholesky_rows[first_key], self._cholesky_rows[second_key], strict=False)
        )
        return prior_covariance - explained_covariance


def fit_speed_posterior(
    vcpus_by_type: Mapping[str, int],
    measurements: Mapping[str, MeanAndVariance],
    prior_speeds: Mapping[str, float],
) -> SpeedPosterior:
    """Return the posterior over the types of `vcpus_by_type`, with MAP hyperparameters.

    `vcpus_by_type` must include every type of `measurements` and `prior_speeds`.
    """

    def build_posterior(
        vcpus: Mapping[str, int],
        kernel_scale: float,
        scaling_variance: float,
        prior_run_variance: float,
    ) -> SpeedPosterior:
        posterior = SpeedPosterior(vcpus, kernel_scale, scaling_variance, list(prior_speeds))
        for instance_type, speed in prior_speeds.items():
            posterior.add_observation(
                instance_type, math.log(speed), prior_run_variance, is_prior_run=True
            )
        for instance_type, (log_speed, variance) in measurements.items():
            posterior.add_observation(instance_type, log_speed, variance)
        return posterior

    observed_vcpus = {
        instance_type: vcpus_by_type[instance_type]
        for instance_type in (*prior_speeds, *measurements)
    }
    # `prior_speeds` are trusted until this run has measured two types to compare them with.
    can_check_prior = prior_speeds and len(measurements) > 1
    prior_run_variances = _PRIOR_RUN_VARIANCES if can_check_prior else _PRIOR_RUN_VARIANCES[:1]
    fits = []
    for combination in product(_KERNEL_SCALES, _SCALING_VARIANCES, prior_run_variances):
        hyperparameters = [value for value, _ in combination]
        log_probability = build_posterior(observed_vcpus, *hyperparameters).log_likelihood
        for _, log_prior_odds in combination:
            log_probability += log_prior_odds
        fits.append((log_probability, hyperparameters))
    _, best_hyperparameters = max(fits)
    return build_posterior(vcpus_by_type, *best_hyperparameters)
