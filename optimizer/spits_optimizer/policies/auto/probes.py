"""Selects probes: single instances whose measurement is expected to save more than it costs."""

import math
from collections.abc import Sequence
from operator import itemgetter
from statistics import NormalDist
from typing import NamedTuple

from spits_optimizer.policies.auto.candidates import CandidateEvaluator, LaunchCandidate
from spits_optimizer.providers.aws.instance_types import get_family_features

MEASUREMENT_SECONDS = 90.0
"""From an instance's first task until a planning round sees its rate, if tasks are short."""

_PROBE_NOISE_VARIANCE = 0.04**2
_MAX_LOG_SLOWDOWN = math.log(6)
_STANDARD_NORMAL = NormalDist()


class TypeProbe(NamedTuple):
    candidate: LaunchCandidate
    expected_saving: float
    """As a fraction of the remaining cost."""


def select_probes(
    evaluator: CandidateEvaluator,
    candidates: Sequence[LaunchCandidate],
    best: LaunchCandidate,
    max_count: int,
    requires_swap: bool,
) -> list[TypeProbe]:
    """Select up to `max_count` probes greedily, by value of information.

    `requires_swap` means that a probe replaces a running instance. Each selected probe is added to
    `evaluator.posterior` as a pending measurement.
    """
    posterior, speed_filter = evaluator.posterior, evaluator.speed_filter
    boot_seconds, swap_seconds = evaluator.snapshot.boot_seconds, evaluator.swap_overhead_seconds
    noise_variance = (
        _PROBE_NOISE_VARIANCE + speed_filter.residual_variance + speed_filter.common_effect_variance
    )
    running_types = dict.fromkeys(
        [best.type, *(instance.type for instance in evaluator.snapshot.instances)]
    )
    for instance_type in running_types:
        if instance_type not in evaluator.measured_types:
            posterior.add_observation(instance_type, None, noise_variance)
    probe_seconds = MEASUREMENT_SECONDS + evaluator.task_seconds
    payback_seconds = evaluator.estimate_remaining_seconds(best.type) - boot_seconds - probe_seconds
    if payback_seconds <= 0:
        return []
    # With a full fleet, a better type must also repay the swaps that move the fleet to it.
    min_advantage = swap_seconds / payback_seconds if requires_swap else 0.0
    overhead_seconds = swap_seconds + boot_seconds if requires_swap else swap_seconds
    # The tasks of a much slower probe could delay the end of the job.
    candidates = [
        candidate
        for candidate in candidates
        if posterior.get_mean(best.type) - posterior.get_mean(candidate.type) < _MAX_LOG_SLOWDOWN
    ]
    best_by_processor: dict[str, LaunchCandidate] = {}
    for candidate in candidates:
        best_by_processor.setdefault(_get_processor(candidate), candidate)

    def estimate_saving(probed: LaunchCandidate, min_advantage: float) -> float:
        """Return the expected gain from a move to `probed` or to its processor's best type."""
        stddev = math.sqrt(posterior.get_covariance(probed.type, probed.type) + noise_variance)
        covariance_with_best = posterior.get_covariance(probed.type, best.type)
        return max(
            _compute_expected_gain(
                mean=target.log_utility - best.log_utility - min_advantage,
                stddev=abs(
                    posterior.get_covariance(probed.type, target.type) - covariance_with_best
                )
                / stddev,
            )
            for target in (probed, best_by_processor[_get_processor(probed)])
        )

    probes: list[TypeProbe] = []
    while len(probes) < max_count:
        evaluations = []
        for candidate in candidates:
            if candidate.type in running_types:
                continue
            saving = estimate_saving(candidate, min_advantage)
            inefficiency = -math.expm1(min(0.0, candidate.log_utility - best.log_utility))
            # The cost and the net benefit are in instance-seconds of `best`.
            cost = (overhead_seconds + inefficiency * probe_seconds) * candidate.price / best.price
            net_benefit = saving * payback_seconds * evaluator.fleet_size - cost
            if net_benefit > 0:
                evaluations.append((net_benefit, saving, candidate))
        if not evaluations:
            break
        _, saving, selected = max(evaluations, key=itemgetter(0))
        probes.append(TypeProbe(selected, saving))
        posterior.add_observation(selected.type, None, noise_variance)
        min_advantage += saving
        candidates = [candidate for _, _, candidate in evaluations if candidate is not selected]
        if selected.type in evaluator.measured_types:
            # After a phase change, one repeated probe represents all types of its processor.
            processor = _get_processor(selected)
            candidates = [
                candidate for candidate in candidates if _get_processor(candidate) != processor
            ]
    return probes


def _get_processor(candidate: LaunchCandidate) -> str:
    return get_family_features(candidate.type).processor


def _compute_expected_gain(mean: float, stddev: float) -> float:
    """Return E[max(0, x)] - max(0, E[x]) for a normally distributed x."""
    if stddev < 1e-6:
        return 0.0
    z_score = mean / stddev
    gain = mean * _STANDARD_NORMAL.cdf(z_score) + stddev * _STANDARD_NORMAL.pdf(z_score)
    return gain - max(0.0, mean)
