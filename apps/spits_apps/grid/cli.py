"""The `spits grid` commands. They import NumPy lazily, so that `--help` is fast."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter

import spits
from spits.errors import UsageError
from spits_apps.grid.strategy_names import (
    METRIC_BY_OBJECTIVE,
    STRATEGY_NAMES,
    ObjectiveName,
    StrategyName,
    StrategyWeights,
    parse_weights,
)
from spits_apps.simulation.options import (
    OutputDirectoryOption,
    ReplicationsOption,
    SeedOption,
    validate_option_range,
    validate_replication_options,
)

if TYPE_CHECKING:
    from spits_apps.grid.model import Grid

app = App(name="grid", help="Simulate a grid of unreliable clusters: placement and spares.")

_GridArgument = Annotated[
    str | None,
    Parameter(help="A TOML file, or built in: `uneven`, or `sites` or `uneven-sites` for a log."),
]
_WeightsOption = Annotated[
    str | None, Parameter(help="The weights of `combined`, such as fastest=1,least-risk=2e4.")
]


@Parameter(name="*")
@dataclasses.dataclass(frozen=True, kw_only=True)
class _GridOptions:
    log: Path | None = None
    """Take the jobs from this Standard Workload Format log."""
    seed: SeedOption = 0
    output: OutputDirectoryOption = None


_DEFAULT_OPTIONS = _GridOptions()


def _validate_and_load_grid(
    source: str | None, replication_count: int, options: _GridOptions
) -> Grid:
    from spits_apps.grid.grid_loader import load_grid

    validate_replication_options(replication_count, options.seed)
    return load_grid(source, options.log)


@app.command(name="run")
@spits.command
def run_strategy(
    grid: _GridArgument = None,
    /,
    *,
    strategy: StrategyName | None = None,
    weights: _WeightsOption = None,
    replications: ReplicationsOption = 10,
    options: _GridOptions = _DEFAULT_OPTIONS,
) -> spits.Job:
    """Simulate one strategy, and report the metrics of each cluster.

    Parameters
    ----------
    strategy
        How jobs are placed. By default `combined` if there are weights, and otherwise `fastest`.
    """
    from spits_apps.grid.jobs import GridRun

    if weights and strategy not in (None, "combined"):
        raise UsageError(f"--weights is for the strategy combined, and not for {strategy}.")
    model = _validate_and_load_grid(grid, replications, options)
    combined_weights = model.weights if weights is None else parse_weights(weights)
    strategy_name: str = strategy or ("combined" if combined_weights else "fastest")
    strategy_weights = combined_weights if strategy_name == "combined" else {strategy_name: 1}
    if not strategy_weights:
        raise UsageError("The strategy combined needs --weights, or [weights] in the grid file.")
    weights_by_strategy = {strategy_name: strategy_weights}
    return GridRun(model, weights_by_strategy, replications, options.seed, options.output)


@app.command(name="compare")
@spits.command
def compare_strategies(
    grid: _GridArgument = None,
    /,
    *,
    weights: _WeightsOption = None,
    replications: ReplicationsOption = 10,
    options: _GridOptions = _DEFAULT_OPTIONS,
) -> spits.Job:
    """Simulate every strategy on the same jobs and failures, and `combined` if it has weights."""
    from spits_apps.grid.jobs import GridComparison

    model = _validate_and_load_grid(grid, replications, options)
    combined_weights = model.weights if weights is None else parse_weights(weights)
    weights_by_strategy: dict[str, StrategyWeights] = {name: {name: 1.0} for name in STRATEGY_NAMES}
    if combined_weights:
        weights_by_strategy["combined"] = dict(combined_weights)
    return GridComparison(model, weights_by_strategy, replications, options.seed, options.output)


@app.command(name="tune")
@spits.command
def tune_weights(
    grid: _GridArgument = None,
    /,
    *,
    measure: ObjectiveName = "turnaround",
    searches: int = 4,
    generations: int = 10,
    search_replications: int = 2,
    replications: int = 20,
    options: _GridOptions = _DEFAULT_OPTIONS,
) -> spits.Job:
    """Search for the weights that minimise a metric, and evaluate them on holdout replications.

    Parameters
    ----------
    measure
        The metric to minimise.
    searches
        The number of independent searches. Each is one task.
    generations
        The number of generations per search. A generation evaluates 20 sets of weights.
    search_replications
        The number of replications on which a search evaluates each set of weights.
    replications
        The number of holdout replications, which compare the best weights with single strategies.
    """
    from spits_apps.grid.tuning import GridTuning, SearchBudget

    validate_option_range("--searches", searches, 1, 10_000)
    validate_option_range("--generations", generations, 1, 10_000)
    validate_option_range("--search-replications", search_replications, 1, 100)
    model = _validate_and_load_grid(grid, replications, options)
    budget = SearchBudget(searches, generations, search_replications)
    metric = METRIC_BY_OBJECTIVE[measure]
    return GridTuning(model, metric, budget, replications, options.seed, options.output)


@app.command(name="availability")
@spits.command
def compute_availability(
    *,
    nodes: int,
    mtbf: str,
    mttr: str,
    spares: int | None = None,
    repair_lines: int | None = None,
    standby: Literal["hot", "cold"] = "hot",
    target: float | None = None,
    replications: int = 10,
    failures: int | None = None,
    seed: SeedOption = 0,
    output: OutputDirectoryOption = None,
) -> spits.Job | spits.Report:
    """Compute the fraction of time that a cluster has all its nodes, exactly and by simulation.

    Parameters
    ----------
    nodes
        The number of nodes that must work.
    mtbf
        A node's mean time between failures, such as 1000h, or a distribution as in a grid file.
    mttr
        The mean time to repair, or a distribution.
    spares
        The number of spare nodes. By default 0, or with --target the minimum that reaches it.
    repair_lines
        The maximum number of concurrent repairs. By default unlimited, or with --target the
        minimum that reaches it.
    standby
        Hot spares can fail while they are idle, and cold spares cannot.
    target
        An availability to reach, such as 0.999.
    replications
        The number of simulated replications; 0 for the exact solution only.
    failures
        Node failures per replication: 200,000 by default, or 20 per node if that is more.
    """
    from spits_apps.grid.availability_job import GridAvailability, get_default_failure_count
    from spits_apps.grid.duration_distributions import parse_duration_option
    from spits_apps.grid.markov_availability import find_minimal_redundancy
    from spits_apps.grid.model import MAX_FAILURES, MAX_NODES, ReliabilityConfig
    from spits_apps.grid.reports import build_availability_report
    from spits_apps.simulation.output_directory import write_output_directory

    if replications < 0:
        raise UsageError(
            "--replications must be 1 or more, or 0 for the exact solution only; "
            f"got {replications}."
        )
    validate_replication_options(replications or 1, seed)
    validate_option_range("--nodes", nodes, 1, MAX_NODES)
    validate_option_range("--spares", spares, 0, MAX_NODES)
    validate_option_range("--repair-lines", repair_lines, 1, 2 * MAX_NODES)
    validate_option_range("--failures", failures, 1000, MAX_FAILURES)
    if target is not None and not 0 < target < 1:
        raise UsageError(f"--target must be above 0 and below 1, such as 0.999; got {target:g}.")
    config = ReliabilityConfig(
        node_count=nodes,
        spare_count=spares or 0,
        repair_line_count=repair_lines or nodes + (spares or 0),
        time_to_failure=parse_duration_option("--mtbf", mtbf),
        time_to_repair=parse_duration_option("--mttr", mttr),
        is_cold_standby=standby == "cold",
    )
    redundancy_options = []
    if target is not None and None in (spares, repair_lines):
        redundancy_options = find_minimal_redundancy(config, target, spares, repair_lines)
        config = redundancy_options[0]
    elif target is not None:
        redundancy_options = find_minimal_redundancy(config, target)
    failure_count = failures or get_default_failure_count(config)
    if replications and failure_count <= MAX_FAILURES:
        return GridAvailability(
            config, failure_count, replications, seed, target, redundancy_options, output
        )

    report = build_availability_report(config, None, target, redundancy_options)
    if output:
        output.make_folder()
        write_output_directory(output, GridAvailability.command, report.document, {})
    notes = []
    if replications:
        notes.append(f"{config.total_node_count:,} nodes and spares are too many to simulate.")
    return dataclasses.replace(report, notes=notes)


@app.command(name="example")
def print_example(name: Literal["uneven", "sites", "uneven-sites"] = "uneven", /) -> None:
    """Print a built-in grid file, to use as a template."""
    from spits_apps.grid.grid_loader import BUILT_IN_GRIDS

    print(BUILT_IN_GRIDS[name].read_text(), end="")
