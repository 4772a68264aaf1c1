"""`spits resume` and `spits status`: the commands that take a run directory."""

import logging
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from spits.cli.foreground import report_final_status, run_in_foreground
from spits.cli.options import ResumeOptions
from spits.cli.output import open_summary_stream, print_json, print_result_excerpt
from spits.units import format_count, format_duration, format_quantity

if TYPE_CHECKING:
    from spits.store.status import RunStatus, WorkerSummary

_DEFAULT_OPTIONS = ResumeOptions()
_STALE_STATUS_SECONDS = 5


def resume_run(
    dir: Path,
    /,
    *,
    accept_changed_code: bool = False,
    options: ResumeOptions = _DEFAULT_OPTIONS,
) -> int:
    """Continue a run that was interrupted or failed. Omitted options keep their values.

    Parameters
    ----------
    dir
        The run directory.
    accept_changed_code
        Keep the earlier results although the job's files have been edited.
    """
    # Import the runtime before the job's directory is on sys.path, where it could shadow modules.
    import spits.launch.attempt  # noqa: F401
    from spits.launch.run_spec import AttemptSpec, prepare_resume_from_directory

    with open_summary_stream(options.json) as stream:
        spec = prepare_resume_from_directory(options.get_overrides(), dir, accept_changed_code)
        if isinstance(spec, AttemptSpec):
            return run_in_foreground(spec, options.json, stream)
        logging.getLogger("spits").info("The run had already finished.")
        report_final_status(spec, options.json, stream)
        return 0


def show_status(dir: Path, /, *, json: bool = False) -> None:
    """Show the status of a run or a Worker.

    Parameters
    ----------
    dir
        The directory of the run or the Worker.
    json
        Print one JSON document.
    """
    from spits.store.status import WorkerStatus, read_status

    status = read_status(dir)
    if json:
        print_json(status, sys.stdout)
    elif isinstance(status, WorkerStatus):
        print(f"{_format_worker(status, status.unit)}, {format_count(status.tasks, 'task')} done")
    else:
        _print_run_status(status)


def _print_run_status(status: RunStatus) -> None:
    from spits.launch.progress import format_progress

    print(f"{status.job} {status.state}: {format_progress(status)}")
    if status.state == "running":
        for worker in status.workers:
            print(f"  {_format_worker(worker, status.unit)}")
        if (age_seconds := time.time() - status.updated) > _STALE_STATUS_SECONDS:
            age = format_duration(age_seconds)
            print(f"This is {age} old: the run is frozen, or checking a resume.")
    if status.error:
        print(status.error)
    print_result_excerpt(status, sys.stdout)


def _format_worker(worker: WorkerSummary, unit: str) -> str:
    text = f"{worker.name} {worker.state}: {worker.busy}/{worker.slots} slots busy"
    if worker.rate_mean is not None:
        stddev = format_quantity(worker.rate_stddev or 0)
        text += f", {format_quantity(worker.rate_mean)} +/- {stddev} {unit}/s"
    if worker.units_per_dollar is not None:
        text += f", {format_quantity(worker.units_per_dollar)} {unit} per dollar"
    return text
