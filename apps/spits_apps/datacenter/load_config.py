"""The `[load]` tables of the settings: the distributions of a synthetic workload.

The fields of these dataclasses are settings keys.
"""

import math
from dataclasses import dataclass
from typing import Annotated

from spits.decoding import format_key_path
from spits.errors import InvalidSettingError
from spits_apps.datacenter.model import Share
from spits_apps.datacenter.workload import MAX_PRIORITY, TRACE_START_SECONDS
from spits_apps.simulation.distributions import (
    AmountDistribution,
    Distribution,
    DurationDistribution,
    create_constant,
)
from spits_apps.simulation.options import make_range_validator

MAX_TASKS = 20_000_000
MAX_MACHINES = 1_000_000

RankCorrelation = Annotated[float, make_range_validator(-1, 1)]

_CONSTANT_ZERO, _CONSTANT_ONE = create_constant(0), create_constant(1)


@dataclass(frozen=True, kw_only=True)
class MachinePoolConfig:
    count: Annotated[int, make_range_validator(1, MAX_MACHINES, integer=True)]
    cpu: AmountDistribution = _CONSTANT_ONE
    memory: AmountDistribution = _CONSTANT_ONE
    correlation: RankCorrelation = 0.0
    failure_gap: DurationDistribution | None = None
    """The time between machine failures in the whole cluster."""
    downtime: DurationDistribution | None = None
    satisfying_share: Share = 0.45
    """The share of machines that satisfy a constraint."""


@dataclass(frozen=True, kw_only=True)
class JobMixConfig:
    """`duration` and `kill_after` are sampled per task, and the other fields per job."""

    tasks_per_job: AmountDistribution = _CONSTANT_ONE
    priority: AmountDistribution = _CONSTANT_ZERO
    cpu: AmountDistribution
    memory: AmountDistribution
    correlation: RankCorrelation = 0.0
    anti_affinity_share: Share = 0.0
    constrained_share: Share = 0.0
    long_running_share: Share = 0.0
    """The share of jobs that never end."""
    finish_share: Share = 1.0
    """The share of the other jobs that finish. The rest are killed."""
    duration: DurationDistribution | None = None
    kill_after: DurationDistribution | None = None
    """The time from submission to the kill."""


@dataclass(frozen=True, kw_only=True)
class InitialJobsConfig(JobMixConfig):
    """The jobs that exist when the simulation starts."""

    tasks: Annotated[int, make_range_validator(0, MAX_TASKS, integer=True)]


@dataclass(frozen=True, kw_only=True)
class ArrivingJobsConfig(JobMixConfig):
    """The jobs that are submitted during the simulation."""

    job_gap: DurationDistribution
    """The inter-arrival time."""


@dataclass(frozen=True)
class DatacenterLoadConfig:
    machines: MachinePoolConfig
    initial: InitialJobsConfig | None = None
    arriving: ArrivingJobsConfig | None = None


def validate_load(load: DatacenterLoadConfig, end_seconds: float) -> None:
    """Check the rules that involve more than one key."""
    machines = load.machines
    if (machines.failure_gap is None) != (machines.downtime is None):
        message = "load.machines needs both failure_gap and downtime, or neither."
        raise InvalidSettingError(message, "load", "machines")
    if machines.failure_gap:
        failure_count = _estimate_event_count(machines.failure_gap, end_seconds)
        validate_count_limit(failure_count, "machine failures", "load", "machines", "failure_gap")
    if not (load.initial or load.arriving):
        raise InvalidSettingError(
            "the load has no tasks. Add [load.arriving] or [load.initial].", "load"
        )
    if load.initial:
        _validate_job_mix(load.initial, "load", "initial")
    if load.arriving:
        _validate_job_mix(load.arriving, "load", "arriving")
        job_count = _estimate_event_count(load.arriving.job_gap, end_seconds)
        task_count = job_count * max(load.arriving.tasks_per_job.mean, 1)
        if load.initial:
            task_count += load.initial.tasks
        validate_count_limit(task_count, "tasks", "load", "arriving", "job_gap")


def validate_count_limit(count: float, plural_noun: str, *key_path: str) -> None:
    """Raise an error about the setting at `key_path` if `count` exceeds `MAX_TASKS`."""
    if count > MAX_TASKS:
        raise InvalidSettingError(
            f"the load generates about {count:,.0f} {plural_noun}, above the limit of "
            f"{MAX_TASKS:,}. Increase the gap between them, or reduce `until`.",
            *key_path,
        )


def _validate_job_mix(jobs: JobMixConfig, *key_path: str) -> None:
    table_name = format_key_path(key_path)
    if jobs.long_running_share < 1:
        if jobs.finish_share > 0 and jobs.duration is None:
            raise InvalidSettingError(f'the key "duration" is missing in {table_name}.', *key_path)
        if jobs.finish_share < 1 and jobs.kill_after is None:
            message = f'{table_name} needs "kill_after", since its finish_share is below 1.'
            raise InvalidSettingError(message, *key_path, "finish_share")
    if max(jobs.priority.mean, jobs.priority.high, *jobs.priority.values) > MAX_PRIORITY:
        message = f"{table_name}.priority must be from 0 to {MAX_PRIORITY}."
        raise InvalidSettingError(message, *key_path, "priority")


def _estimate_event_count(gap: Distribution, end_seconds: float) -> float:
    return (end_seconds - TRACE_START_SECONDS) / gap.mean if gap.mean else math.inf
