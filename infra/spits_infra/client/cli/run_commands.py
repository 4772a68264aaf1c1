"""`spits cloud list`, `status`, `logs`, `fetch` and `stop`."""

import logging
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spits.cli.output import print_json
from spits.errors import UsageError
from spits.report import Report
from spits_infra.client.cli.options import (
    DEFAULT_REGION_OPTIONS,
    JsonFlag,
    RegionOptions,
    RunIdArgument,
)

_log = logging.getLogger("spits")


def list_runs(
    *,
    run_count: Annotated[int, Parameter(name="--last")] = 20,
    json: JsonFlag = False,
    region_options: RegionOptions = DEFAULT_REGION_OPTIONS,
) -> None:
    """List the runs of a region.

    Parameters
    ----------
    run_count
        How many of the latest runs to list. Active runs are always listed.
    """
    from spits_infra.client.monitor import format_status_line
    from spits_infra.client.runs import CloudRun

    if run_count < 1:
        raise UsageError(f"--last must be at least 1; got {run_count}.")
    account = region_options.find_account()
    snapshots = [(run, run.get_snapshot()) for run in CloudRun.list_recent(account, run_count)]
    if json:
        summaries = [run.build_summary(snapshot) for run, snapshot in snapshots]
        print_json({"runs": summaries}, sys.stdout)
        return
    for run, snapshot in snapshots:
        print(
            f"{run.id}  {snapshot.status.state:11}  {len(snapshot.running_instances)} up  "
            f"{format_status_line(run, snapshot)}"
        )
    if not snapshots:
        _log.info("There is no run in %s.", account.region)


def show_status(
    run_id: RunIdArgument,
    /,
    *,
    json: JsonFlag = False,
    region_options: RegionOptions = DEFAULT_REGION_OPTIONS,
) -> None:
    """Show a run's progress, cost and instances."""
    from spits_infra.client.cli.presenter import Presenter

    run = region_options.find_run(run_id)
    Presenter(json, sys.stdout).print_status(run, run.get_snapshot())


def show_logs(
    run_id: RunIdArgument,
    instance: str | None = None,
    /,
    *,
    json: JsonFlag = False,
    region_options: RegionOptions = DEFAULT_REGION_OPTIONS,
) -> None:
    """Print the optimizer's events and the head's log, or one instance's log.

    Parameters
    ----------
    instance
        An instance's id, or `all`.
    """
    from spits_infra.client.monitor import format_fleet_event

    run = region_options.find_run(run_id)
    logs = run.read_logs("" if instance else "head")
    if instance not in (None, "all"):
        logs = {key: text for key, text in logs.items() if key.endswith(f"-{instance}.log")}
        if not logs:
            raise UsageError(f"{run_id} has no log of {instance}. Logs are uploaded every 30 s.")
    events, sections = [], logs
    if not instance:
        events = [event for entry in run.state_store.read_history() for event in entry.events]
        sections = {"the optimizer": "\n".join(map(format_fleet_event, events))} | logs
    Report(
        "\n".join(f"==> {title} <==\n{text.rstrip()}\n" for title, text in sections.items()),
        {"events": [asdict(event) for event in events], "logs": logs},
    ).show(json)


def fetch_results(
    run_id: RunIdArgument,
    /,
    *,
    output_directory: Annotated[
        Path | None, Parameter(name="--output", alias="-o", metavar="DIR")
    ] = None,
    overwrite: bool = False,
    json: JsonFlag = False,
    region_options: RegionOptions = DEFAULT_REGION_OPTIONS,
) -> None:
    """Download a run's outputs and report.

    Parameters
    ----------
    output_directory
        A directory for the outputs. By default they go to the job's output paths, or, on another
        host than the one that submitted the run, into the working directory.
    overwrite
        Replace existing files that are not from this run.
    """
    from spits_infra.client.cli.presenter import Presenter
    from spits_infra.log_relay import RecordReader

    run = region_options.find_run(run_id)
    snapshot = run.get_snapshot()
    if not snapshot.is_finished:
        raise UsageError(
            f"{run_id} is still running. To wait for it: {run.format_command('resume')}"
        )
    RecordReader(run.account.bucket, run.spec.keys).handle_new_records()
    Presenter(json, sys.stdout).download_results(
        run, snapshot, output_directory, "overwrite" if overwrite else "fail"
    )


def stop_run(
    run_id: RunIdArgument,
    /,
    *,
    json: JsonFlag = False,
    region_options: RegionOptions = DEFAULT_REGION_OPTIONS,
) -> None:
    """Save a run's results and terminate its instances. The run can be resumed."""
    from spits_infra.client.cli.presenter import Presenter

    run = region_options.find_run(run_id)
    snapshot = run.get_snapshot()
    if not snapshot.is_finished:
        _log.info("Draining the workers, and saving the results ...")
    Presenter(json, sys.stdout).print_status(run, run.tear_down(snapshot))
