"""Converts a Job class, or a function that returns a job, to a command with the run options."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from cyclopts import Parameter

from spits.cli.foreground import run_new_job
from spits.cli.options import RunOptions
from spits.cli.output import open_summary_stream
from spits.errors import UsageError
from spits.job import Job, find_path_type, list_parameters
from spits.paths import Output
from spits.report import Report

if TYPE_CHECKING:
    from spits.bundling.bundle import JobFile

_DEFAULT_OPTIONS = RunOptions()


class LoadedJob(NamedTuple):
    job: Job
    file: JobFile | None = None


type JobBuilder = Callable[..., tuple[LoadedJob | Report, RunOptions]]


def command(make: Callable[..., Job | Report | LoadedJob]) -> Callable[..., int]:
    """Return a Cyclopts command that runs a job, with the parameters and the help of `make`.

    `make` is a Job class or a function that returns a job. The function may return a Report
    instead, if there are no tasks to run.
    """
    factory = build_job_factory(make) if isinstance(make, type) else make

    def build_job(
        *args: Any, run_options: RunOptions = _DEFAULT_OPTIONS, **kwargs: Any
    ) -> tuple[LoadedJob | Report, RunOptions]:
        value = factory(*args, **kwargs)
        if not isinstance(value, Job | Report | LoadedJob):
            raise UsageError(f"{factory.__name__}() must return a job or a Report, not {value!r}.")
        return LoadedJob(value) if isinstance(value, Job) else value, run_options

    @functools.wraps(factory)
    def run_command(*args: Any, run_options: RunOptions = _DEFAULT_OPTIONS, **kwargs: Any) -> int:
        with open_summary_stream(run_options.json) as stream:
            job_or_report, _ = build_job(*args, **kwargs)
            if isinstance(job_or_report, LoadedJob):
                return run_new_job(job_or_report.job, job_or_report.file, run_options, stream)
            job_or_report.show(run_options.json, stream)
            return 0

    parameters = inspect.signature(factory, eval_str=True).parameters
    if reserved_names := parameters.keys() & vars(_DEFAULT_OPTIONS).keys():
        raise UsageError(
            f"{factory.__name__}: {min(reserved_names)} is a run option. Rename that parameter."
        )
    options_parameter = inspect.signature(build_job).parameters["run_options"]
    _set_signature(run_command, [*parameters.values(), options_parameter])
    vars(run_command)["build_job"] = build_job
    return run_command


def get_job_builder(function: object) -> JobBuilder | None:
    """Return the function that builds a command's job without running it, if it has a job."""
    return getattr(function, "build_job", None)


def build_job_factory(job_class: type[Job]) -> Callable[..., Job]:
    """Return a function with the constructor's parameters and docstring, for Cyclopts to parse."""

    def create_job(*args: Any, **kwargs: Any) -> Job:
        try:
            return job_class(*args, **kwargs)
        except Exception as error:
            from spits.error_info import capture_error

            context = f"{job_class.__name__} cannot be set up"
            raise UsageError(str(capture_error(error, context))) from None

    parameters = list_parameters(job_class)
    for index, parameter in enumerate(parameters):
        if find_path_type(parameter.annotation) is Output:
            annotation = Annotated[parameter.annotation, Parameter(alias="-o")]  # type: ignore[name-defined]
            parameters[index] = parameter.replace(annotation=annotation)
            break
    _set_signature(create_job, parameters)
    summary = inspect.cleandoc(vars(job_class).get("__doc__") or job_class.__name__)
    if summary.startswith(f"{job_class.__name__}("):  # the docstring that @dataclass generates
        summary = job_class.__name__
    details = "" if job_class.__init__ is object.__init__ else job_class.__init__.__doc__ or ""
    create_job.__name__ = job_class.__name__.lower()
    create_job.__doc__ = f"{summary}\n\n{inspect.cleandoc(details)}"
    return create_job


def _set_signature(function: Callable[..., Any], parameters: list[inspect.Parameter]) -> None:
    vars(function).pop("__wrapped__", None)
    vars(function)["__signature__"] = inspect.Signature(parameters)
    function.__annotations__ = {
        parameter.name: parameter.annotation
        for parameter in parameters
        if parameter.annotation is not parameter.empty
    }
