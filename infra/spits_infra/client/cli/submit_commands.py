"""`spits cloud run` and `resume`.

Unlike with a local run, SIGTERM and a closed terminal end only the command: the fleet continues.
"""

import logging
import signal
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from spits.cli.options import ResumeOptions
from spits.cli.output import open_summary_stream
from spits.errors import UsageError
from spits_infra.client.cli.options import (
    DEFAULT_REGION_OPTIONS,
    ConfigOption,
    RegionOptions,
    RunIdArgument,
)

_DetachFlag = Annotated[
    bool, Parameter(help="Print the run's id and return, once the head is launched.")
]
_DryRunFlag = Annotated[
    bool, Parameter(help="Check everything and show the cost, but upload and launch nothing.")
]
_LocalOnlyOption = Annotated[None, Parameter(parse=False)]
_log = logging.getLogger("spits")


@Parameter(name="*", group="Run options")
@dataclass(frozen=True, kw_only=True)
class _FleetResumeOptions(ResumeOptions):
    workers: _LocalOnlyOption = None
    listen: _LocalOnlyOption = None
    remote_committer: _LocalOnlyOption = None
    engine: _LocalOnlyOption = None


_DEFAULT_RESUME_OPTIONS = _FleetResumeOptions()


def run_job(
    *command: str,
    config_path: ConfigOption,
    dry_run: _DryRunFlag = False,
    detach: _DetachFlag = False,
    json: bool = False,
) -> None:
    """Run a job on a fleet. Ctrl-C stops the run; a lost connection does not.

    Parameters
    ----------
    command
        After `--`: a command that runs a job, such as `run FILE.py` or `ncrs LINE -o OUT`.
    json
        Print the summary as JSON, as the job's own --json does.
    """
    from spits.bundling.builder import build_bundle
    from spits.cli.app import parse_job_command
    from spits_infra.aws.preflight import check_job_urls
    from spits_infra.client.cli.presenter import Presenter  # before a job can shadow its imports
    from spits_infra.client.submit import generate_run_id, prepare_first_attempt
    from spits_optimizer.providers.aws.config import read_cloud_fleet_config

    _enable_keyboard_interrupt()
    fleet = read_cloud_fleet_config(config_path)
    # The job's file may print as it loads, which is before its options are parsed.
    with open_summary_stream(json or "--json" in command) as stream:
        (job, job_file), options = parse_job_command(command)
        check_job_urls(fleet, job)
        bundle, _ = build_bundle(job, None, job_file)
        attempt = prepare_first_attempt(
            generate_run_id(bundle.name), bundle, options.get_overrides(), fleet, config_path
        )
        presenter = Presenter(json or options.json, stream, options.dir)
        presenter.submit_run(attempt, dry_run or fleet.dry_run, detach)


def resume_run(
    run_id: RunIdArgument,
    /,
    *,
    max_cost: Annotated[float | None, Parameter(metavar="USD")] = None,
    max_time: Annotated[str | None, Parameter(metavar="DURATION")] = None,
    accept_changed_code: bool = False,
    dry_run: _DryRunFlag = False,
    detach: _DetachFlag = False,
    options: _FleetResumeOptions = _DEFAULT_RESUME_OPTIONS,
    region_options: RegionOptions = DEFAULT_REGION_OPTIONS,
) -> None:
    """Continue a run on a new head, or wait for one that is still running.

    A run that finished with allowed failures retries those tasks.
    Omitted options keep their values. --config replaces the fleet's settings from now on.

    Parameters
    ----------
    max_cost
        A new cost limit, for all of the run's attempts together.
    max_time
        A new limit on this attempt's time.
    accept_changed_code
        Keep the results so far, and continue with the job's current files and requirements.
    """
    from spits_infra.client.cli.presenter import Presenter
    from spits_infra.client.submit import encode_fleet_settings, prepare_resume
    from spits_optimizer.providers.aws.config import read_cloud_fleet_config

    _enable_keyboard_interrupt()
    run_options = options.get_overrides()
    limits = {"max_cost": max_cost, "max_time": max_time}
    limits = {name: value for name, value in limits.items() if value is not None}
    run = region_options.find_run(run_id)
    snapshot = run.get_snapshot()
    fleet_settings = None
    if config_path := region_options.config_path:
        fleet_settings = encode_fleet_settings(read_cloud_fleet_config(config_path), config_path)
        dry_run = dry_run or fleet_settings["dry_run"]
    changes_fleet = fleet_settings not in (None, run.spec.fleet_settings)
    if not snapshot.is_finished and (run_options or limits or accept_changed_code or changes_fleet):
        raise UsageError(
            f"{run_id} is still running. To change it, first run `{run.format_command('stop')}`."
        )
    has_unfinished_tasks = snapshot.status.state != "done" or snapshot.status.failed
    with open_summary_stream(options.json) as stream:
        presenter = Presenter(options.json, stream)
        if snapshot.is_finished and has_unfinished_tasks:
            if not dry_run:
                run.tear_down(snapshot)
            attempt = prepare_resume(run, run_options, limits, fleet_settings, accept_changed_code)
            presenter.submit_run(attempt, dry_run, detach)
            return
        state = "had already finished" if snapshot.is_finished else "is still running"
        _log.info("The run %s.", state)
        if dry_run or detach:
            presenter.print_run_id(run)
        else:
            presenter.wait_and_download(run)


def _enable_keyboard_interrupt() -> None:
    """Restore the SIGINT handler: a shell starts its background jobs with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
