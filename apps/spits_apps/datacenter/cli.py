"""The `spits datacenter` commands. They import slow modules lazily, to keep start-up fast."""

import dataclasses
import math
import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

import spits
from spits.errors import UsageError
from spits.units import parse_duration
from spits_apps.simulation.options import (
    OutputDirectoryOption,
    ReplicationsOption,
    SeedOption,
    validate_replication_options,
)

app = App(
    name="datacenter",
    help="Simulate a datacenter's scheduler on Google's trace or a synthetic load.",
)

_SourceArgument = Annotated[
    Path | None,
    Parameter(
        help="A workload directory, or a TOML file with a load. Default: a built-in cluster."
    ),
]
_WorkloadArgument = Annotated[Path, Parameter(help="A workload directory that `prepare` wrote.")]
_DurationOption = Annotated[str | None, Parameter(metavar="DURATION")]


@Parameter(name="*")
@dataclasses.dataclass(frozen=True, kw_only=True)
class _ScenarioOptions:
    config: Annotated[Path | None, Parameter(metavar="SETTINGS.toml")] = None
    """Settings file for the model and the run."""
    until: _DurationOption = None
    """Simulated duration, such as 9h. Default: the whole trace, or 14h."""
    warm_up: _DurationOption = None
    """Initial duration to exclude from the means, such as 5h."""
    replications: ReplicationsOption = 5
    seed: SeedOption = 0
    output: OutputDirectoryOption = None

    def __post_init__(self) -> None:
        validate_replication_options(self.replications, self.seed)

    @property
    def overrides(self) -> dict[str, Any]:
        """The options that override keys of the settings file."""
        values = {"until": self.until, "warm_up": self.warm_up}
        return {key: value for key, value in values.items() if value is not None}


_DEFAULT_OPTIONS = _ScenarioOptions()


@app.command(name="prepare")
def convert_trace(
    trace: Path,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o", metavar="DIR")],
    until: _DurationOption = None,
    json: bool = False,
) -> None:
    """Convert Google's 2011 trace into a workload.

    Parameters
    ----------
    trace
        The directory that contains task_events/ and machine_events/, and optionally task_usage/,
        task_constraints/ and machine_attributes/.
    output
        The workload directory to write.
    until
        Read only this duration of the trace, such as 9h. Later rows do not affect the workload.
    json
        Print one JSON document.
    """
    from spits_apps.datacenter.trace.prepare import prepare_workload

    summary = prepare_workload(trace, output, _parse_trace_time(until))
    text = f"{output}: {summary.format_text()}"
    spits.Report(text, dataclasses.asdict(summary), list(summary.iter_warnings())).show(json)


@app.command(name="run")
@spits.command
def build_run_job(
    source: _SourceArgument = None, /, *, options: _ScenarioOptions = _DEFAULT_OPTIONS
) -> spits.Job:
    """Simulate a workload, or a synthetic load sampled from distributions."""
    from spits_apps.datacenter.jobs import DatacenterRun
    from spits_apps.datacenter.settings import resolve_source

    workload_directory, scenarios = resolve_source(source, options.config, [options.overrides])
    return DatacenterRun(
        workload_directory, scenarios, options.replications, options.seed, options.output
    )


@app.command(name="sweep")
@spits.command
def build_sweep_job(
    source: _SourceArgument = None,
    /,
    *,
    vary: Annotated[list[str], Parameter(consume_multiple=False)],
    options: _ScenarioOptions = _DEFAULT_OPTIONS,
) -> spits.Job:
    """Simulate every combination of the values of --vary.

    Parameters
    ----------
    vary
        A setting and its values, such as model.latency=0s,1s,10s. It may be repeated.
    """
    from spits_apps.datacenter.jobs import DatacenterSweep
    from spits_apps.datacenter.settings import parse_sweep_points, resolve_source

    points = parse_sweep_points(vary)
    override_sets = [options.overrides | point for point in points]
    workload_directory, scenarios = resolve_source(source, options.config, override_sets)
    return DatacenterSweep(
        workload_directory, points, scenarios, options.replications, options.seed, options.output
    )


@app.command(name="validate")
@spits.command
def build_validation_job(
    workload: _WorkloadArgument, /, *, options: _ScenarioOptions = _DEFAULT_OPTIONS
) -> spits.Job:
    """Compare a simulation with the series observed in the trace.

    If the run is longer than the nine hours that the model was fitted to, those are the default
    warm-up. If the settings have a load, it is simulated instead of the trace's tasks.
    """
    from spits_apps.datacenter.jobs import DatacenterValidation
    from spits_apps.datacenter.settings import read_scenarios
    from spits_apps.datacenter.validation import restrict_to_validation_window
    from spits_apps.datacenter.workload import verify_workload

    metadata = verify_workload(workload)
    [scenario] = read_scenarios(metadata, options.config, [options.overrides])
    scenario = restrict_to_validation_window(scenario, metadata.end_seconds)
    return DatacenterValidation(
        spits.Input(workload), [scenario], options.replications, options.seed, options.output
    )


@app.command(name="fit")
def fit_distributions(
    workload: _WorkloadArgument,
    /,
    *,
    until: _DurationOption = None,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
) -> None:
    """Fit distributions to a workload, and write them as a settings file for `run`.

    Parameters
    ----------
    until
        Use only this duration of the trace, such as 9h.
    output
        A new TOML file. By default the settings are printed.
    """
    from spits_apps.datacenter.distribution_fit import fit_settings
    from spits_apps.datacenter.workload import load_workload

    if output and output.exists():
        raise UsageError(
            f"{output} exists, and may contain your edits. Remove it, or pass another --output."
        )
    loaded_workload = load_workload(workload)
    end_seconds = min(loaded_workload.end_seconds, _parse_trace_time(until))
    settings_text = fit_settings(loaded_workload, end_seconds)
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(settings_text)
        print(f"Wrote {output}", file=sys.stderr)
    else:
        print(settings_text, end="")


@app.command(name="example")
def print_example_settings() -> None:
    """Print the built-in cluster's settings, as a template."""
    from spits_apps.datacenter.settings import BUILT_IN_SETTINGS_PATH

    print(BUILT_IN_SETTINGS_PATH.read_text(), end="")


def _parse_trace_time(until: str | None) -> float:
    """Convert the duration of `--until` to seconds of trace time, or to infinity if it is unset."""
    from spits_apps.datacenter.workload import TRACE_START_SECONDS

    return TRACE_START_SECONDS + parse_duration(until) if until else math.inf
