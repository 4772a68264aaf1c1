"""`spits estimate`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from spits.errors import UsageError
from spits.report import Report, format_table
from spits.units import format_count, format_duration, parse_duration

if TYPE_CHECKING:
    from spits_optimizer.estimate.forecast import Forecast


def estimate_job(
    *command: str,
    config: Path,
    prices: Path | None = None,
    reference_family: Annotated[str | None, Parameter(name="--like")] = None,
    sample_time: Annotated[str, Parameter(metavar="DURATION")] = "20s",
    head_price: float = 0.17,
    json: bool = False,
) -> None:
    """Forecast a job's cost and time on a spot fleet, from a locally timed sample of its tasks.

    Parameters
    ----------
    command
        After `--`: a command that runs a job, such as `run FILE.py` or `ncrs LINE -o OUT`.
    config
        The fleet's settings, in TOML.
    prices
        A spot price history, to use instead of live or built-in prices.
    reference_family
        The EC2 family that this machine resembles, such as c7a. It narrows the range.
    sample_time
        How long to time tasks for.
    head_price
        USD per hour for the head; by default a c5.xlarge's.
    json
        Print one JSON document.
    """
    import spits.launch.task_profiler
    from spits.cli.app import parse_job_command
    from spits.cli.output import open_summary_stream
    from spits.task_resources import get_requirements
    from spits_optimizer.estimate.forecast import compute_forecast
    from spits_optimizer.estimate.price_sources import load_price_catalog
    from spits_optimizer.providers.aws.config import (
        apply_task_requirements,
        read_cloud_fleet_config,
    )
    from spits_optimizer.providers.aws.instance_types import COREMARK_BY_FAMILY

    fleet, sample_seconds = read_cloud_fleet_config(config), parse_duration(sample_time)
    if reference_family:
        reference_family = reference_family.lower().partition(".")[0]
    if reference_family and reference_family not in COREMARK_BY_FAMILY:
        raise UsageError(
            f'--like: "{reference_family}" is not a known EC2 family, such as c7a or m6i.'
        )
    if not fleet.instances or not 0 <= head_price < 1e6:
        raise UsageError("An estimate needs at least one instance, and a head price of 0 or more.")
    with open_summary_stream(json) as stream:
        (job, job_file), _ = parse_job_command(command)
        requirements = get_requirements(job)
        if requirements.gpus:
            raise UsageError(
                "An estimate scales by CPU speed, so it cannot forecast a job on GPUs."
            )
        fleet = apply_task_requirements(fleet, requirements.cores, requirements.memory, 0)
        catalog = load_price_catalog(fleet, prices)
        logging.getLogger("spits").info("Timing a sample of the tasks. Nothing is committed.")
        profile = spits.launch.task_profiler.profile_tasks(job, job_file, sample_seconds)
        head_hourly_usd = head_price + fleet.hourly_overhead_usd if fleet.head is not False else 0
        task_cpu_seconds = [duration * requirements.cores for duration in profile.task_seconds]
        forecast = compute_forecast(
            fleet,
            catalog,
            profile.task_count,
            task_cpu_seconds,
            profile.setup_seconds,
            head_hourly_usd,
            reference_family,
        )
        report = _build_forecast_report(
            forecast, profile.task_count, len(task_cpu_seconds), catalog.source
        )
        report.show(json, stream)


def _build_forecast_report(
    forecast: Forecast, task_count: int, timed_count: int, price_source: str
) -> Report:
    from spits_optimizer.estimate.forecast import SIMULATION_COUNT
    from spits_optimizer.simulator.reports import format_dollars

    rows = []
    for label, percentiles, format_value in (
        ("Cost:", forecast.cost, format_dollars),
        ("Time:", forecast.seconds, format_duration),
        ("On demand:", forecast.on_demand_cost, format_dollars),
    ):
        if percentiles:
            low, median, high = map(format_value, percentiles)
            rows.append([label, f"{median} ({low} to {high})"])
    for limit_name, fraction in (
        ("max_cost", forecast.within_max_cost),
        ("deadline", forecast.within_deadline),
        ("max_time", forecast.within_max_time),
    ):
        if fraction is not None:
            rows.append([f"Within {limit_name}:", f"{fraction:.0%} of the runs"])
    cpu_time = format_duration(forecast.cpu_seconds)
    sample = f"{timed_count:,} of {format_count(task_count, 'task')} timed"
    rows.append(["Work:", f"{cpu_time} on one CPU here, from {sample}"])
    rows.append(["Prices:", price_source])
    heading = "Simulated:", f"the median of {SIMULATION_COUNT} runs, and the range of 8 in 10"
    inputs = {
        "simulated": True,
        "prices": price_source,
        "tasks": task_count,
        "tasks_timed": timed_count,
    }
    return Report(format_table(heading, rows), inputs | asdict(forecast))
