"""`spits sim`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

import spits
from spits.errors import BudgetSpent, JobFailed, UsageError
from spits.report import Report
from spits.units import format_count, parse_duration
from spits_optimizer.cli import DEFAULT_POLICY_FLAGS, PolicyFlags

app = App(name="sim", help="Simulate spot markets offline.")

_MAX_SEEDS = 10_000

_ScenarioArgument = Annotated[str, Parameter(help="A TOML file, or the built-in `paper`.")]
_SeedOption = Annotated[int, Parameter(help="The same seed gives the same market.")]
_JsonOption = Annotated[bool, Parameter(help="Print one JSON document.")]
_OutputOption = Annotated[
    spits.Output | None,
    Parameter(alias="-o", metavar="DIR", help="A directory to write a report to."),
]


@app.command(name="run")
def run_simulation(
    scenario: _ScenarioArgument,
    /,
    *,
    flags: PolicyFlags = DEFAULT_POLICY_FLAGS,
    interval: Annotated[str | None, Parameter(metavar="DURATION")] = None,
    seed: _SeedOption = 0,
    json: _JsonOption = False,
    output: _OutputOption = None,
) -> int:
    """Simulate one run. Omitted options default to the scenario's settings.

    Parameters
    ----------
    interval
        The time between planning rounds, such as 3m.
    """
    from spits_optimizer.simulator.reports import build_run_report
    from spits_optimizer.simulator.run import simulate_run
    from spits_optimizer.simulator.scenario_loader import load_scenario

    overrides = flags.get_overrides()
    if interval is not None:
        overrides["interval"] = parse_duration(interval)
    resolved = load_scenario(scenario).with_settings(**overrides)
    if output:
        output.make_folder()
    result, entries = simulate_run(resolved, seed)
    build_run_report(scenario, resolved, seed, result, entries, output).show(json)
    if result.state == "done":
        return 0
    return (BudgetSpent if result.state in ("budget", "time") else JobFailed).exit_status


@app.command(name="compare")
@spits.command
def compare_policies(
    scenario: _ScenarioArgument, /, *, seeds: int = 20, seed: int = 0, output: _OutputOption = None
) -> spits.Job:
    """Simulate every policy, over the paper's intervals and batch sizes, on the same markets.

    Parameters
    ----------
    seeds
        The number of seeds. Each generates one market.
    seed
        The first of the consecutive seeds.
    """
    from spits_optimizer.simulator.compare import PolicyComparison
    from spits_optimizer.simulator.scenario_loader import load_scenario

    if not 1 <= seeds <= _MAX_SEEDS:
        raise UsageError(f"--seeds must be from 1 to {_MAX_SEEDS:,}, not {seeds:,}.")
    return PolicyComparison(scenario, load_scenario(scenario), range(seed, seed + seeds), output)


@app.command(name="pareto")
def show_pareto_front(
    scenario: _ScenarioArgument,
    /,
    *,
    seed: _SeedOption = 0,
    json: _JsonOption = False,
    output: _OutputOption = None,
) -> None:
    """Show the time and cost of a fleet of each type, on spot and on demand, and their fronts."""
    from spits_optimizer.simulator.oracle import compute_pareto_points
    from spits_optimizer.simulator.reports import build_pareto_report
    from spits_optimizer.simulator.scenario_loader import load_scenario

    resolved = load_scenario(scenario)
    if output:
        output.make_folder()
    build_pareto_report(scenario, resolved, compute_pareto_points(resolved, seed), output).show(
        json
    )


@app.command(name="prices")
def summarize_prices(file: Path, /, *, json: _JsonOption = False) -> None:
    """Summarize the Linux prices in a spot price history.

    Parameters
    ----------
    file
        The AWS CLI's JSON or text, or a CSV or TSV file; plain, gzip or zstd.
    """
    from spits_optimizer.simulator.readers.prices import read_prices
    from spits_optimizer.simulator.scenario import format_time

    table = read_prices(file)
    times, prices = table["time"], table["price"].sort()
    first_time, last_time = (format_time(time) if time else None for time in times[[0, -1]])
    counts = {
        "rows": table.height,
        "types": table["type"].n_unique(),
        "zones": table["zone"].n_unique(),
    }
    time_range = f"from {first_time} to {last_time}" if first_time else "with no times"
    text = (
        f"{format_count(counts['rows'], 'Linux price')} of "
        f"{format_count(counts['types'], 'type')} in "
        f"{format_count(counts['zones'], 'zone')}, {time_range}, "
        f"between ${prices[0]:g} and ${prices[-1]:g} an hour."
    )
    extremes = {"first": first_time, "last": last_time, "lowest": prices[0], "highest": prices[-1]}
    Report(text, counts | extremes).show(json)


@app.command(name="download")
def download_price_history(
    *,
    region: str,
    types: list[str],
    days: float = 30,
    output: Annotated[Path, Parameter(alias="-o")] = Path("prices.csv.gz"),
) -> None:
    """Download a spot price history from AWS. This needs credentials, and costs nothing.

    Parameters
    ----------
    region
        An AWS region, such as us-east-1.
    types
        Instance types, with wildcards, such as 'c5.*' m5.12xlarge.
    days
        The number of past days, up to 90.
    output
        A new .csv or .csv.gz file.
    """
    from spits_optimizer.simulator.readers.download import download_prices

    patterns = [pattern.strip() for argument in types for pattern in argument.split(",")]
    print(f"{output}: {format_count(download_prices(region, patterns, days, output), 'price')}")


@app.command(name="disk")
def compare_disks(
    *,
    instance_price: float,
    size_gb: float,
    iops: float,
    slowdown: float = 1.0,
    gp2_price: float = 0.1,
    io1_price: float = 0.125,
    iops_price: float = 0.065,
    json: _JsonOption = False,
) -> None:
    """Compute whether a gp2 or an io1 disk makes a run cheaper, by the paper's Equation 1.

    Parameters
    ----------
    instance_price
        USD per hour.
    size_gb
        The size of either disk.
    iops
        The IOPS provisioned for io1.
    slowdown
        The run's time on gp2 over its time on io1.
    gp2_price
        USD per GB-month. The default prices are the paper's, of 2018.
    io1_price
        USD per GB-month.
    iops_price
        USD per IOPS-month.
    """
    from spits_optimizer.simulator.disks import choose_disk

    arguments = (instance_price, slowdown, size_gb, iops, gp2_price, io1_price, iops_price)
    if not all(0 < value < math.inf for value in arguments):
        raise UsageError("Each price, and size-gb, iops and slowdown, must be more than zero.")
    choice = choose_disk(*arguments)
    text = (
        f"{choice.cheaper} is cheaper, by ${abs(choice.margin):.4f} for each hour of the run on "
        f"io1. They cost the same when gp2 takes {choice.break_even_slowdown:.3f} times as long."
    )
    Report(text, asdict(choice)).show(json)
