"""Samples a synthetic workload from the distributions of a load."""

import math

import numpy as np
import polars as pl
from numpy.typing import NDArray

from spits_apps.datacenter.load_config import (
    MAX_TASKS,
    ArrivingJobsConfig,
    DatacenterLoadConfig,
    InitialJobsConfig,
    JobMixConfig,
    MachinePoolConfig,
    validate_count_limit,
)
from spits_apps.datacenter.workload import (
    MACHINE_SCHEMA,
    MAX_PRIORITY,
    TASK_SCHEMA,
    TRACE_START_SECONDS,
    UNCONSTRAINED,
    DatacenterWorkload,
    pack_bitmap,
)
from spits_apps.simulation.distributions import Distribution

FloatArray = NDArray[np.float64]

_CONSTRAINT_COUNT = 64


def generate_workload(
    load: DatacenterLoadConfig, end_seconds: float, rng: np.random.Generator
) -> DatacenterWorkload:
    """Sample the machines and tasks of `load` up to `end_seconds`.

    Each table of `load` has its own random stream, so a sweep over one does not change the others.
    """
    machine_rng, initial_rng, arriving_rng = rng.spawn(3)
    task_tables = [TASK_SCHEMA.to_frame()]
    if load.initial:
        task_tables.append(_generate_initial_tasks(load.initial, initial_rng))
    if load.arriving:
        task_tables.append(_generate_arriving_tasks(load.arriving, end_seconds, arriving_rng))
    eligible_machines = _generate_eligible_machines(load.machines, machine_rng)
    machines = _generate_machine_states(load.machines, end_seconds, machine_rng)
    return DatacenterWorkload(pl.concat(task_tables), machines, eligible_machines, end_seconds)


def _generate_initial_tasks(jobs: InitialJobsConfig, rng: np.random.Generator) -> pl.DataFrame:
    """Return exactly `jobs.tasks` tasks. Their job ids are negative, unlike arriving jobs'."""
    cumulative_sizes = np.minimum(_sample_job_sizes(jobs, jobs.tasks, rng).cumsum(), jobs.tasks)
    job_sizes = np.diff(np.unique(cumulative_sizes), prepend=0)
    tasks = _generate_tasks(jobs, np.zeros(len(job_sizes)), job_sizes, rng)
    return tasks.with_columns(job=-1 - pl.col("job"))


def _generate_arriving_tasks(
    jobs: ArrivingJobsConfig, end_seconds: float, rng: np.random.Generator
) -> pl.DataFrame:
    submit_times = _sample_event_times(jobs.job_gap, end_seconds, rng)
    job_sizes = _sample_job_sizes(jobs, len(submit_times), rng)
    validate_count_limit(int(job_sizes.sum()), "tasks")
    return _generate_tasks(jobs, submit_times, job_sizes, rng)


def _sample_event_times(
    gap: Distribution, end_seconds: float, rng: np.random.Generator
) -> FloatArray:
    """Sample a renewal process from the start of the window to `end_seconds`."""
    times = np.array([TRACE_START_SECONDS])
    while times[-1] <= end_seconds:
        validate_count_limit(len(times) / 2, "events")
        times = np.append(times, times[-1] + gap.draw_samples(rng, len(times)).cumsum())
    return times[1 : np.searchsorted(times, end_seconds, "right")]


def _sample_job_sizes(
    jobs: JobMixConfig, job_count: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Sample task counts with stochastic rounding, which preserves the mean."""
    sizes = jobs.tasks_per_job.draw_samples(rng, job_count) + rng.random(job_count)
    return sizes.clip(1, MAX_TASKS + 1).astype(np.int64)


def _sample_resources(
    config: JobMixConfig | MachinePoolConfig, count: int, rng: np.random.Generator
) -> dict[str, FloatArray]:
    """Sample `cpu` and `memory` from their marginals, rank-correlated by a Gaussian copula."""
    pearson = max(-1, min(1, 2 * math.sin(math.pi * config.correlation / 6)))
    cpu_scores, noise = rng.standard_normal((2, count))
    memory_scores = pearson * cpu_scores + math.sqrt(1 - pearson**2) * noise

    def sample_by_rank(distribution: Distribution, scores: FloatArray) -> FloatArray:
        ranks = scores.argsort().argsort()
        return np.sort(distribution.draw_samples(rng, count))[ranks]

    return {
        "cpu": sample_by_rank(config.cpu, cpu_scores),
        "memory": sample_by_rank(config.memory, memory_scores),
    }


def _generate_tasks(
    jobs: JobMixConfig,
    submit_times: FloatArray,
    job_sizes: NDArray[np.int64],
    rng: np.random.Generator,
) -> pl.DataFrame:
    job_count = len(submit_times)
    task_jobs = np.repeat(np.arange(job_count), job_sizes)

    def sample_job_mask(share: float) -> NDArray[np.bool_]:
        return rng.random(job_count) < share

    def sample_task_durations(
        distribution: Distribution | None, job_mask: NDArray[np.bool_]
    ) -> FloatArray:
        """Return a duration per task, which is infinite for jobs outside `job_mask`."""
        durations = distribution.draw_samples(rng, len(task_jobs)) if distribution else np.inf
        return np.where(job_mask[task_jobs], durations, np.inf)

    constraints = rng.integers(_CONSTRAINT_COUNT, size=job_count)
    job_table = pl.DataFrame(
        {
            "submit": submit_times,
            "priority": np.rint(jobs.priority.draw_samples(rng, job_count)).clip(0, MAX_PRIORITY),
            **_sample_resources(jobs, job_count, rng),
            "apart": sample_job_mask(jobs.anti_affinity_share),
            "constraint": np.where(
                sample_job_mask(jobs.constrained_share), constraints, UNCONSTRAINED
            ),
        }
    )
    will_end = ~sample_job_mask(jobs.long_running_share)
    will_finish = sample_job_mask(jobs.finish_share)
    durations = sample_task_durations(jobs.duration, will_end & will_finish)
    kill_delays = sample_task_durations(jobs.kill_after, will_end & ~will_finish)
    tasks = job_table[task_jobs].with_columns(
        job=task_jobs,
        used_cpu=None,
        used_memory=None,
        duration=durations,
        killed_at=submit_times[task_jobs] + kill_delays,
    )
    return tasks.select(TASK_SCHEMA.names()).cast(TASK_SCHEMA)


def _generate_eligible_machines(
    machines: MachinePoolConfig, rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Generate the set of machines that each constraint allows.

    As in the thesis, a machine has a numeric label, and a constraint is a range of labels.
    """
    labels = rng.permutation(machines.count)
    range_size = round(machines.satisfying_share * machines.count)
    range_starts = np.arange(_CONSTRAINT_COUNT) * machines.count // _CONSTRAINT_COUNT
    return np.array(
        [pack_bitmap((labels - start) % machines.count < range_size) for start in range_starts]
    )


def _generate_machine_states(
    machines: MachinePoolConfig, end_seconds: float, rng: np.random.Generator
) -> pl.DataFrame:
    """Return the machine table. Outages may overlap, and a machine is up when it has none."""
    capacities = pl.DataFrame(_sample_resources(machines, machines.count, rng))
    event_tables = [
        pl.DataFrame({"time": 0.0, "machine": np.arange(machines.count), "outage_delta": 0})
    ]
    if machines.failure_gap and machines.downtime:
        failure_times = _sample_event_times(machines.failure_gap, end_seconds, rng)
        failed_machines = rng.integers(machines.count, size=len(failure_times))
        recovery_times = failure_times + machines.downtime.draw_samples(rng, len(failure_times))
        for times, outage_delta in (failure_times, 1), (recovery_times, -1):
            table = pl.DataFrame({"time": times, "machine": failed_machines})
            event_tables.append(table.with_columns(outage_delta=outage_delta))
    events = pl.concat(event_tables, how="vertical_relaxed").sort("time", maintain_order=True)
    is_up = pl.col("outage_delta").cum_sum().over("machine") == 0
    states = events.select("time", "machine", up=is_up).hstack(capacities[events["machine"]])
    return states.cast(MACHINE_SCHEMA)
