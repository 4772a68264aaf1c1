"""Runs a job to its end in the foreground of a command, and reports the outcome."""

import contextlib
import itertools
import logging
import shlex
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from spits.cli.options import RunOptions
from spits.cli.output import print_summary
from spits.errors import TaskFailed
from spits.job import Job

if TYPE_CHECKING:
    from spits.bundling.bundle import JobFile
    from spits.launch.attempt import RunAttempt
    from spits.launch.run_spec import AttemptSpec
    from spits.store.status import RunStatus

INTERRUPTED_EXIT_STATUS = 130
_log = logging.getLogger("spits")


def run_new_job(job: Job, job_file: JobFile | None, options: RunOptions, stream: TextIO) -> int:
    """Run `job` in a new run directory, and return the command's exit status."""
    from spits.launch.run_spec import prepare_new_run
    from spits.settings import RunSettings

    settings = RunSettings(**options.get_overrides())
    directory = options.dir or _create_run_directory(type(job).__name__.lower())
    spec = prepare_new_run(job, settings, directory, job_file)
    if options.dir is None:
        _log.info("Run directory: %s", directory)
    return run_in_foreground(spec, options.json, stream)


def run_in_foreground(spec: AttemptSpec, json: bool, stream: TextIO) -> int:
    """Run an attempt, print its summary to `stream`, and return the command's exit status."""
    attempt = run_attempt(spec)
    status, error = attempt.get_status(), attempt.get_error()
    if error:
        _log.error("%s", error)
    report_final_status(status, json, stream)
    resume_command = f"spits resume {shlex.quote(status.dir or '')}"
    if status.state == "done":
        if status.failed:
            warn_about_allowed_failures(attempt.failures.path, resume_command)
        return 0
    if attempt.is_resumable and not attempt.has_bad_input:
        _log.info("To continue: %s", resume_command)
        if isinstance(error, TaskFailed):
            _log.info("To finish without the failed tasks: %s --allow-failures N", resume_command)
    return error.exit_status if error else INTERRUPTED_EXIT_STATUS


def run_attempt(spec: AttemptSpec) -> RunAttempt:
    """Run an attempt with a progress display, and return it once it has ended or been signaled."""
    from spits.launch.attempt import RunAttempt
    from spits.launch.progress import wait_for_run

    install_interrupt_handlers()
    attempt = RunAttempt(spec)
    try:
        with attempt:
            wait_for_run(attempt)
    except KeyboardInterrupt:
        if not attempt.wait(0):
            raise  # The Job Manager had not started, so there is no status to report.
    return attempt


def install_interrupt_handlers() -> None:
    """Make SIGTERM and SIGHUP raise KeyboardInterrupt. Under nohup, SIGHUP stays ignored."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def report_final_status(status: RunStatus, json: bool, stream: TextIO) -> None:
    from spits.launch.progress import format_progress

    _log.info("%s %s: %s", status.job, status.state, format_progress(status))
    print_summary(status, json, stream)


def warn_about_allowed_failures(failures_path: Path | None, resume_command: str) -> None:
    message = "The failed tasks are listed in %s. To try them again: %s"
    _log.warning(message, failures_path, resume_command)


def _create_run_directory(job_name: str) -> Path:
    from spits.bundling.inputs import RUNS_DIRECTORY_NAME

    stem = f"{job_name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        directory = Path(RUNS_DIRECTORY_NAME, stem if number == 1 else f"{stem}-{number}")
        with contextlib.suppress(FileExistsError):
            directory.mkdir(mode=0o700, parents=True)
            break
    return directory
