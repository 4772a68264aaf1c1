"""The base class of jobs, and `count()`, with which a task reports its work."""

import annotationlib
import inspect
import os
import re
import typing
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from spits.errors import UsageError
from spits.paths import Input, Output, get_url

_PATHS_ATTRIBUTE = "_spits_paths"
_DEFERRED_ARGUMENTS_ATTRIBUTE = "_spits_put_off"
"""Stored pickles contain these two attribute names."""
_unit_counter: Callable[[float], None] | None = None


class StagedTasks:
    """Returned by an adapter's `tasks()`. Each stage is read once the previous one is committed."""

    def __init__(self, stages: Iterator[Iterable[Any]]) -> None:
        self._stages = stages

    def __iter__(self) -> Iterator[Iterable[Any]]:
        return self._stages


def count(units: float = 1) -> None:
    """Report work done by the running task, in the job's `unit`. Outside a task it does nothing."""
    if _unit_counter is not None:
        _unit_counter(units)


def set_unit_counter(counter: Callable[[float], None] | None) -> None:
    """Send this process's count() calls to `counter`."""
    global _unit_counter
    _unit_counter = counter


def read_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, with forward references for names that only type checkers import."""
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


def _has_forward_reference(annotation: Any) -> bool:
    is_reference = isinstance(annotation, annotationlib.ForwardRef)
    return is_reference or any(map(_has_forward_reference, typing.get_args(annotation)))


def list_parameters(job_class: type) -> list[inspect.Parameter]:
    """Return the constructor's named parameters, with annotations evaluated where possible."""
    constructor = job_class.__init__  # type: ignore[misc]
    namespace = getattr(inspect.unwrap(constructor), "__globals__", {})
    parameters = []
    for parameter in list(read_signature(constructor).parameters.values())[1:]:
        if parameter.kind is parameter.VAR_KEYWORD or constructor is object.__init__:
            continue
        if isinstance(parameter.annotation, str):
            try:
                parameter = parameter.replace(annotation=eval(parameter.annotation, namespace))
            except NameError:  # a name imported only for type checkers
                reference = annotationlib.ForwardRef(parameter.annotation)
                parameter = parameter.replace(annotation=reference)
        if _has_forward_reference(parameter.annotation):
            parameter = parameter.replace(annotation=_approximate_annotation(parameter.annotation))
        parameters.append(parameter)
    return parameters


def _approximate_annotation(annotation: Any) -> Any:
    """Return a path or a list of paths for an annotation that cannot be evaluated, or none."""
    path_type: Any = find_path_type(annotation)
    if path_type is None:
        return inspect.Parameter.empty
    if isinstance(annotation, annotationlib.ForwardRef):
        annotation = annotation.evaluate(format=annotationlib.Format.STRING)
    is_collection = re.search(r"\w(?<!Optional)(?<!Union)(?<!Annotated)\[", str(annotation))
    return list[path_type] if is_collection else path_type


def find_path_type(annotation: Any) -> type[Input] | type[Output] | None:
    """Return Input or Output if `annotation` is one, optional or in a collection."""
    if annotation is Input or annotation is Output:
        return annotation
    if isinstance(annotation, typing.TypeAliasType | annotationlib.ForwardRef):
        return _find_path_type_in_text(annotation)
    return next(filter(None, map(find_path_type, typing.get_args(annotation))), None)


def _find_path_type_in_text(
    annotation: typing.TypeAliasType | annotationlib.ForwardRef,
) -> type[Input] | type[Output] | None:
    """Search the source text, because an alias may be recursive and a name may be undefined."""
    if isinstance(annotation, annotationlib.ForwardRef):
        text = annotation.evaluate(format=annotationlib.Format.STRING)
    else:
        text = annotationlib.call_evaluate_function(
            annotation.evaluate_value, annotationlib.Format.STRING
        )
    match = re.search(r"\b(?:spits\.(?:paths\.)?|(?<!\.))(Input|Output)\b", str(text))
    return {"Input": Input, "Output": Output}[match[1]] if match else None  # type: ignore[return-value]


def get_declared_paths(job: Job) -> list[Input | Output]:
    """Return the inputs and outputs that the job was constructed with."""
    return list(vars(job).get(_PATHS_ATTRIBUTE, ()))


def declare_paths(job: Job, paths: Iterable[Input | Output]) -> None:
    vars(job)[_PATHS_ATTRIBUTE] = [*get_declared_paths(job), *paths]


def run_deferred_init(job: Job) -> Job:
    """Run the job's constructor if it was deferred until its inputs had been downloaded."""
    if _DEFERRED_ARGUMENTS_ATTRIBUTE not in vars(job):
        return job
    args, kwargs = vars(job)[_DEFERRED_ARGUMENTS_ATTRIBUTE]
    return type(job)(*args, **kwargs)


class _JobMetaclass(ABCMeta):
    """Converts and records the arguments of parameters annotated with Input or Output.

    A constructor may read its inputs, so it is deferred while any of them is a URL.
    """

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        path_types = {
            parameter.name: path_type
            for parameter in list_parameters(cls)
            if (path_type := find_path_type(parameter.annotation))
        }
        if not path_types:
            return super().__call__(*args, **kwargs)
        paths: list[Input | Output] = []

        def convert_paths(value: Any, path_type: type[Input] | type[Output]) -> Any:
            if isinstance(value, str | os.PathLike):
                path = path_type(value)
                if get_url(path) and path_type is Output:
                    raise UsageError(f"The output {get_url(path)} must be a path, and not a URL.")
                paths.append(path if get_url(path) else path_type(path.expanduser().absolute()))
                return paths[-1]
            if isinstance(value, dict):
                return {key: convert_paths(item, path_type) for key, item in value.items()}
            if isinstance(value, Iterable) and not isinstance(value, bytes):
                items = [convert_paths(item, path_type) for item in value]
                return tuple(items) if isinstance(value, tuple) else items
            return value

        bound = read_signature(cls.__init__).bind(None, *args, **kwargs)  # type: ignore[misc]
        bound.apply_defaults()
        for name, path_type in path_types.items():
            bound.arguments[name] = convert_paths(bound.arguments[name], path_type)
        if any(map(get_url, paths)):
            job: Any = object.__new__(cls)  # type: ignore[arg-type]
            vars(job)[_DEFERRED_ARGUMENTS_ATTRIBUTE] = bound.args[1:], bound.kwargs
        else:
            job = super().__call__(*bound.args[1:], **bound.kwargs)
        declare_paths(job, paths)
        return job


class Job(metaclass=_JobMetaclass):
    """A job of independent tasks.

    `__init__` runs once, in the launcher, and its parameters become command-line options. Each
    role then gets its own copy of the job; only the value of `finish()` comes back.
    """

    unit: str = "tasks"
    """The name of the unit of work that `spits.count()` counts."""

    ordered: bool = False
    """Whether `commit()` sees the tasks in the order of `tasks()`."""

    speculate: bool = False
    """Whether an idle slot may run a second copy of a slow task. Only for a pure `work()`."""

    task_cores: int = 1
    """The number of cores that one task uses."""

    task_memory: str | None = None
    """The memory that one task needs, such as "4GB"."""

    task_gpus: int = 0
    """The number of GPUs that one task uses exclusively."""

    cpu_fallback: bool = False
    """Whether a slot may run without GPUs. `spits.resources()` lists the slot's GPUs."""

    _retries_exceptions = True
    _commits_past_failures = False
    _sends_exceptions = False
    """Whether the launcher gets a failed task's pickled exception, as it does under `spits.map`."""
    _tracks_changes = False
    """Whether later tasks must see what the caller changes after the launch."""
    _max_tasks_per_slot: int | None = None
    _setup_advice = "setup_worker() or begin()"
    _executable_inputs: Sequence[str] = ()
    """Inputs that count as the job's code."""

    @abstractmethod
    def tasks(self) -> Iterable[Any]:
        """Return or yield the tasks, in the same order every time. It runs in the Job Manager."""

    def setup_worker(self) -> None:
        """Prepare a slot, once, before its first task. It runs on the Workers."""

    @abstractmethod
    def work(self, task: Any) -> Any:
        """Compute the result of one task. It runs on the Workers, and may be called again for a
        task.

        After a network partition, or with `speculate`, two calls for one task may overlap.
        """

    def begin(self) -> None:
        """Reset the output, before the first `commit()` of a run or a resume. It runs in the
        Committer.
        """

    def commit(self, task: Any, result: Any) -> None:
        """Store a result, once per task since the last `begin()`. It runs in the Committer."""

    def finish(self) -> Any:
        """Return the run's result, after every task is committed. It runs in the Committer."""

    def _set_codec(self, codec: Any) -> None:
        """Every role that loads the job: receive the codec of its tasks and results."""

    def _set_up_slot(self, codec: Any) -> None:
        """Worker: call `setup_worker()`. An adapter may need the slot's codec for that."""
        self.setup_worker()

    def _set_state_directory(self, directory: str | None) -> None:
        """Committer: receive the journal's parent directory, if any, before `begin()`."""

    def _commit_failure(self, output: bytes) -> None:
        """Committer: receive a failed task's `FailureWithOutputError.output`, in task order."""

    def _get_task_ids_by_input(self) -> Mapping[str, Sequence[int]]:
        """Map each input that only certain tasks read to the ids of those tasks."""
        return {}


class MapJob(Job):
    """The job of `spits.map`. The caller supplies its tasks and consumes its results."""

    ordered = True
    _setup_advice = "the function itself"

    def __init__(
        self, function: Callable[..., Any], unpack_arguments: bool, speculate: bool
    ) -> None:
        self.function, self.unpack_arguments, self.speculate = function, unpack_arguments, speculate

    def tasks(self) -> Iterable[Any]:
        return ()

    def work(self, task: Any) -> Any:
        return self.function(*task) if self.unpack_arguments else self.function(task)
