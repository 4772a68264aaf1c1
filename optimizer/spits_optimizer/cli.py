"""The `spits optimizer` commands, and the policy flags that other commands share."""

import signal
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter

from spits.errors import UsageError
from spits_optimizer.config import PolicyName, PolicyOptions, parse_batch_fraction

if TYPE_CHECKING:
    from spits_optimizer.state import HistoryEntry

app = App(name="optimizer", help="Optimize a fleet's instances for work per dollar.")


@Parameter(name="*", group="Policy options")
@dataclass(frozen=True, kw_only=True)
class PolicyFlags:
    policy: PolicyName | None = None
    """The policy that selects instances. Defaults to the settings' policy, or `auto`."""
    batch: Annotated[str | None, Parameter(metavar="FRACTION")] = None
    """The fraction of the fleet that `batch` and `weighted` evaluate: 0.5, 50% or grow."""
    weight_cost: float | None = None
    """For `weighted` and `auto`: the weight of work per dollar."""
    weight_speed: float | None = None
    """For `weighted` and `auto`: the weight of speed."""

    def get_overrides(self) -> dict[str, Any]:
        """Return the flags that are set, as keyword arguments of PolicyOptions."""
        overrides = {name: value for name, value in vars(self).items() if value is not None}
        if self.batch is not None:
            overrides["batch"] = parse_batch_fraction(self.batch)
        return overrides


DEFAULT_POLICY_FLAGS = PolicyFlags()


@app.command(name="plan")
def show_plan(
    snapshot: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    flags: PolicyFlags = DEFAULT_POLICY_FLAGS,
    json: bool = False,
) -> None:
    """Show a policy's plan for a snapshot of a fleet, without applying it.

    Parameters
    ----------
    snapshot
        A JSON file of instances and prices, or `-` for standard input.
    json
        Print one JSON document.
    """
    from json import dumps

    from spits_optimizer.policies import build_policy
    from spits_optimizer.snapshot_json import MAX_SNAPSHOT_BYTES, encode_plan, parse_snapshot

    options = PolicyOptions(**flags.get_overrides())
    with sys.stdin.buffer if snapshot == Path("-") else snapshot.open("rb") as file:
        content = file.read(MAX_SNAPSHOT_BYTES + 1)
    plan, _ = build_policy(options)(parse_snapshot(content, str(snapshot)), {})
    if json:
        print(dumps(encode_plan(plan)))
        return
    lines = []
    for swap in plan.swaps:
        lines.append(f"Replace {swap.replaced_id} by {swap.type} in {swap.zone}: {swap.reason}")
    for launch in plan.launches:
        lines.append(f"Launch {launch.type} in {launch.zone}: {launch.reason}")
    for termination in plan.terminations:
        lines.append(f"Retire {termination.instance_id}: {termination.reason}")
    for line in [*(lines or ["No swap."]), *plan.warnings]:
        print(line if line.isprintable() else ascii(line))


@app.command(name="report")
def write_report(
    *, config: Path, output: Annotated[Path, Parameter(alias="-o")] = Path("report.html")
) -> None:
    """Write the report of a fleet on EC2, from its stored history.

    Parameters
    ----------
    config
        The fleet's settings, in TOML.
    output
        The HTML file to write.
    """
    from spits_optimizer.report.pages import render_fleet_page

    output.write_text(render_fleet_page(*_read_history(config)), encoding="utf-8")
    print(output)


@app.command(name="speeds")
def write_speeds(
    *, config: Path, output: Annotated[Path, Parameter(alias="-o")] = Path("measured-speeds.csv")
) -> None:
    """Save the speeds that a fleet on EC2 measured, for a later run's prior or a scenario.

    Parameters
    ----------
    config
        The fleet's settings, in TOML.
    output
        The CSV file to write.
    """
    from spits_optimizer.report.history import format_measured_speeds_csv

    run_name, history = _read_history(config)
    if (csv_text := format_measured_speeds_csv(history)) is None:
        raise UsageError(f"No worker of the run {run_name} has reported a rate.")
    output.write_text(csv_text)
    print(output)


def _read_history(config: Path) -> tuple[str, list[HistoryEntry]]:
    """Return the name and the stored history of the run whose settings are in `config`."""
    from spits_optimizer.providers.aws.config import read_fleet_config
    from spits_optimizer.providers.aws.provider import create_aws_reconciler

    fleet = read_fleet_config(config)
    if not (history := create_aws_reconciler(fleet).store.read_history()):
        raise UsageError(f"The table {fleet.table} has no history of the run {fleet.run}.")
    return fleet.run, history


@app.command(name="serve")
def run_service(*, config: Path, port: int = 8470, dry_run: bool = False) -> None:
    """Manage a fleet on EC2 from this machine, and serve its state on loopback.

    Parameters
    ----------
    config
        The fleet's settings, in TOML.
    port
        The port to listen on; 0 selects a free port.
    dry_run
        Report the planned actions without applying them.
    """
    from spits_optimizer.providers.aws.config import read_fleet_config

    fleet = read_fleet_config(config)

    from spits_optimizer.providers.aws.provider import create_aws_reconciler
    from spits_optimizer.service import server

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    fleet = replace(fleet, dry_run=dry_run or fleet.dry_run)
    server.run_service(create_aws_reconciler(fleet), fleet.run, port)
