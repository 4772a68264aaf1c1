"""Builds the `spits` command from the built-in subcommands and those of other packages."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from cyclopts import App, Parameter

import spits
from spits.cli.exec import build_exec_job
from spits.cli.job_commands import LoadedJob, command, get_job_builder
from spits.cli.options import RunOptions
from spits.cli.run import load_job_argument
from spits.cli.run_commands import resume_run, show_status
from spits.cli.worker_commands import join_as_committer, join_as_worker
from spits.errors import UsageError

_BUILT_IN_COMMANDS: dict[str, Callable[..., int | None]] = {
    "run": command(load_job_argument),
    "exec": command(build_exec_job),
    "resume": resume_run,
    "worker": join_as_worker,
    "committer": join_as_committer,
    "status": show_status,
}


def build_app(command_name: str) -> App:
    """Return an app that has `command_name`, or every command if that name is unknown.

    Entry points are slow to load, so only those that are needed are loaded.
    """
    app = App(
        name="spits",
        help=spits.__doc__,
        version=spits.__version__,
        default_parameter=Parameter(
            negative=(), consume_multiple=True, show_default=_format_default
        ),
        suppress_keyboard_interrupt=False,
        result_action="return_value",
    )
    for name, function in _BUILT_IN_COMMANDS.items():
        app.command(function, name=name, version_flags=())
    if command_name not in _BUILT_IN_COMMANDS:
        _add_entry_point_commands(app, command_name)
    return app


def parse_job_command(arguments: Sequence[str]) -> tuple[LoadedJob, RunOptions]:
    """Return the job that `spits ARGUMENTS` would run, and its run options."""
    app = build_app(arguments[0] if arguments else "--help")
    _, apps, _ = app.parse_commands(takewhile(lambda text: not text.startswith("-"), arguments))
    if not get_job_builder(apps[-1].default_command):
        *others, last = (f"`{name} ...`" for name in _iter_job_commands(build_app("--help")))
        raise UsageError(f"Give a job after --, as {', '.join(others)} or {last}.")
    function, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
    if not (build_job := get_job_builder(function)):  # The function prints the help.
        function(*bound.args, **bound.kwargs)
        raise SystemExit(0)
    job_or_report, options = build_job(*bound.args, **bound.kwargs)
    if not isinstance(job_or_report, LoadedJob):
        raise UsageError("With these options the command has no tasks. Run it by itself.")
    return job_or_report, options


def _add_entry_point_commands(app: App, command_name: str) -> None:
    from importlib.metadata import entry_points

    installed = entry_points()
    entries = [*installed.select(group="spits.jobs"), *installed.select(group="spits.commands")]
    matching_entries = [entry for entry in entries if entry.name == command_name]
    for entry in matching_entries or entries:
        try:
            target = entry.load()
            if entry.group == "spits.jobs":
                app.command(command(target), name=entry.name, version_flags=())
            else:
                app.command(target, name=entry.name)
        except Exception as error:
            message = f"The command {entry.name}, of {entry.module}, cannot be loaded: {error}"
            if entry.name == command_name:
                raise UsageError(message) from None
            logging.getLogger("spits").warning("%s", message)


def _format_default(default: object) -> str | None:
    return None if default is None or default is False else str(default)


def _iter_job_commands(group: App) -> Iterator[str]:
    for name in group:
        if name.startswith("-"):
            continue
        if get_job_builder(group[name].default_command):
            yield name
        yield from (f"{name} {subcommand}" for subcommand in _iter_job_commands(group[name]))
