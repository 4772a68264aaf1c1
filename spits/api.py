"""`spits.run` and `spits.map`."""

import os
import sys
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, Protocol

from spits.bundling.bundle import raise_if_importing_job
from spits.errors import UsageError
from spits.job import Job, MapJob
from spits.launch.attempt import RunAttempt
from spits.launch.progress import wait_for_run
from spits.launch.run_handle import RunHandle
from spits.launch.run_spec import FinishedRun, MapInput, prepare_new_run, prepare_resume_with_job
from spits.settings import RunSettings
from spits.store.run_directory import is_run_directory
from spits.units import parse_duration


class FleetBackend(Protocol):
    """A module in the entry point group `spits.fleets`, so that the runtime imports no cloud."""

    def submit_run(
        self,
        job: Job,
        map_input: MapInput | None,
        *,
        config_path: Path,
        directory: Path | None,
        options: dict[str, Any],
        shows_progress: bool,
    ) -> RunHandle | None:
        """Start a run on a fleet. Start nothing and return None if `map_input` has no items."""


def run(
    job: Job,
    *,
    workers: int | None = None,
    dir: str | os.PathLike[str] | None = None,
    listen: str | None = None,
    retries: int | None = None,
    task_timeout: float | str | None = None,
    allow_failures: int | None = None,
    remote_committer: bool | None = None,
    resume: bool = False,
    accept_changed_code: bool = False,
    progress: bool | None = None,
    fleet: str | os.PathLike[str] | None = None,
    engine: str | Executor | None = None,
) -> Any:
    """Run a job, and return the value of its `finish()`.

    Parameters
    ----------
    job
        An instance of a `spits.Job` subclass.
    workers
        The number of local slots. The default is one per CPU; 0 uses only Workers that join.
    dir
        The run directory, which holds the journal. Without it, the run cannot be resumed.
    listen
        `HOST[:PORT]`, at which Workers on other machines can join. It requires `dir`.
    retries
        How many more times a failed task is attempted. The default is 2.
    task_timeout
        The time limit of one attempt of a task: seconds, or a duration such as `"10m"`.
    allow_failures
        How many tasks may fail without failing the run. The default is 0.
    remote_committer
        Start no local Committer, and wait for `spits committer` to join.
    resume
        Continue the run in `dir`, if there is one.
    accept_changed_code
        Keep the earlier results although the job's code has changed.
    progress
        Display progress on standard error. By default it is displayed on a terminal or a fleet.
    fleet
        The path of a fleet.toml, to run the job on spot instances.
    engine
        `dask://HOST:PORT`, `ray://HOST:PORT` or a `concurrent.futures.Executor` to run the tasks.

    Raises
    ------
    TaskFailed
        If more than `allow_failures` tasks failed on every attempt.
    BudgetSpent
        If the fleet reached `max_cost` or `max_time`.
    JobFailed
        If the run failed for another reason.
    UsageError
        If an argument or an input is invalid.
    """
    if not isinstance(job, Job):
        raise UsageError(f"spits.run() takes an instance of a spits.Job class, not {job!r}.")
    options = normalize_options(
        workers=workers,
        listen=listen,
        retries=retries,
        task_timeout=task_timeout,
        allow_failures=allow_failures,
        remote_committer=remote_committer,
        engine=_get_engine_url(engine, fleet),
    )
    if progress is None:
        progress = fleet is not None or sys.stderr.isatty()
    handle = _create_handle(
        job, None, options, dir, resume, accept_changed_code, fleet, engine, progress
    )
    if isinstance(handle, FinishedRun):
        return handle.decode_result()
    assert handle
    with handle:
        wait_for_run(handle, progress)
    return handle.get_result()


def map[Result](
    function: Callable[..., Result],
    iterable: Iterable[Any],
    *iterables: Iterable[Any],
    workers: int | None = None,
    dir: str | os.PathLike[str] | None = None,
    listen: str | None = None,
    retries: int | None = None,
    task_timeout: float | str | None = None,
    speculate: bool = False,
    resume: bool = False,
    accept_changed_code: bool = False,
    progress: bool | None = None,
    fleet: str | os.PathLike[str] | None = None,
    engine: str | Executor | None = None,
    task_cores: int = 1,
    task_memory: str | None = None,
    task_gpus: int = 0,
) -> Generator[Result]:
    """Return an iterator over `function(item)` for each item, computed on Workers.

    Like the built-in `map`, it is lazy and ordered. Closing or dropping it stops the run. The first
    item that fails on every attempt raises its own exception, caused by a `TaskFailed` that has the
    remote traceback. The options that are not listed here are those of `spits.run`.

    Parameters
    ----------
    speculate
        Run a second copy of a slow task on an idle slot. `function` must have no side effects.
    progress
        Display progress on standard error. By default it is displayed only for a fleet.
    task_cores
        The number of cores that one call uses.
    task_memory
        The memory that one call needs, such as `"4GB"`.
    task_gpus
        The number of GPUs that one call uses exclusively.
    """
    if not callable(function):
        raise UsageError(f"spits.map() takes a function first, not {function!r}.")
    options = normalize_options(
        workers=workers,
        listen=listen,
        retries=retries,
        task_timeout=task_timeout,
        engine=_get_engine_url(engine, fleet),
    )
    name = getattr(function, "__name__", type(function).__name__)
    items = zip(iterable, *iterables, strict=False) if iterables else iter(iterable)
    job = MapJob(function, bool(iterables), speculate)
    job.task_cores, job.task_memory, job.task_gpus = task_cores, task_memory, task_gpus
    shows_progress = fleet is not None if progress is None else progress

    def generate_results() -> Generator[Result]:
        handle = _create_handle(
            job,
            MapInput(name, items),
            options,
            dir,
            resume,
            accept_changed_code,
            fleet,
            engine,
            shows_progress,
        )
        if isinstance(handle, RunHandle):
            with handle:
                yield from handle.iter_results(shows_progress)

    return generate_results()


def normalize_options(**options: Any) -> dict[str, Any]:
    """Return the options that are not None as RunSettings fields, or raise UsageError.

    Validating here reports a bad value at the call of a lazy `map`, not at its first result.
    """
    options = {
        name: value.item() if hasattr(value, "item") else value  # a NumPy scalar
        for name, value in options.items()
        if value is not None
    }
    if isinstance(options.get("task_timeout"), str):
        options["task_timeout"] = parse_duration(options["task_timeout"])
    RunSettings(**options)
    return options


def _get_engine_url(engine: object, fleet: object) -> str | None:
    if engine is not None and fleet is not None:
        raise UsageError("Give a fleet or an engine, and not both.")
    if engine is None or isinstance(engine, str):
        return engine
    if not isinstance(engine, Executor):
        raise UsageError(
            f"engine must be a URL or a concurrent.futures.Executor, not {engine!r}. A Dask client "
            "has one: client.get_executor(pure=False)."
        )
    return "local"


def _create_handle(
    job: Job,
    map_input: MapInput | None,
    options: dict[str, Any],
    directory: str | os.PathLike[str] | None,
    resume: bool,
    accept_changed_code: bool,
    fleet: str | os.PathLike[str] | None,
    engine: str | Executor | None,
    shows_progress: bool,
) -> RunHandle | FinishedRun | None:
    raise_if_importing_job()
    path = None if directory is None else Path(directory).expanduser()
    if fleet is not None:
        from importlib.metadata import entry_points

        if resume:
            raise UsageError("A run on a fleet is resumed by its id, with `spits cloud resume`.")
        backend: FleetBackend = entry_points(group="spits.fleets")["aws"].load()
        return backend.submit_run(
            job,
            map_input,
            config_path=Path(fleet).expanduser(),
            directory=path,
            options=options,
            shows_progress=shows_progress,
        )
    if resume and path is None:
        raise UsageError("resume=True needs the run directory, as dir=...")
    if resume and path and is_run_directory(path):
        spec = prepare_resume_with_job(job, options, path, accept_changed_code, map_input)
        if isinstance(spec, FinishedRun):
            return spec
    else:
        spec = prepare_new_run(job, RunSettings(**options), path, map_input=map_input)
    return RunAttempt(spec, None if isinstance(engine, str) else engine)
