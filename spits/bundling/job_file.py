"""Finds the Job class in the file given to `spits run`."""

import inspect
import sys
from pathlib import Path

from spits.bundling.bundle import JobFile, import_file
from spits.error_info import capture_error
from spits.errors import UsageError
from spits.job import Job


def import_job_class(target: str) -> tuple[type[Job], JobFile]:
    """Import `target`, which is FILE.py or FILE.py:Class, and return its job class."""
    if target.endswith(".py"):
        file_name, class_name = target, ""
    else:
        file_name, _, class_name = target.rpartition(":")
    if not file_name.endswith(".py"):
        raise UsageError(f"{target} is not a job. Give a Python file, as FILE.py or FILE.py:Class.")
    if not Path(file_name).is_file():
        raise UsageError(f"{file_name}: no such file.")
    path = Path(file_name).resolve()
    shadows_module = path.stem in sys.stdlib_module_names or path.stem in sys.modules
    module_name = "__job__" if shadows_module or not path.stem.isidentifier() else path.stem
    sys.path.insert(len(sys.path) if shadows_module else 0, str(path.parent))
    try:
        module = import_file(path, module_name)
    except Exception as error:
        raise UsageError(str(capture_error(error, f"{file_name} cannot be loaded"))) from None
    classes_by_name = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Job) and value is not Job
    }
    job_class = _select_job_class(classes_by_name, file_name, class_name, module_name)
    return job_class, JobFile(str(path), module_name)


def _select_job_class(
    classes_by_name: dict[str, type[Job]], file_name: str, class_name: str, module_name: str
) -> type[Job]:
    """Without `class_name`, prefer classes defined in the file, and then concrete ones."""
    if not classes_by_name:
        raise UsageError(f"{file_name} has no job. Define a subclass of spits.Job in it.")
    if not class_name:
        candidates = list(dict.fromkeys(classes_by_name.values()))
    elif class_name in classes_by_name:
        candidates = [classes_by_name[class_name]]
    else:
        names = ", ".join(classes_by_name)
        raise UsageError(f'{file_name} has no job "{class_name}". It has {names}.')
    candidates = [cls for cls in candidates if cls.__module__ == module_name] or candidates
    candidates = [cls for cls in candidates if not inspect.isabstract(cls)] or candidates
    job_class = candidates[0]
    if len(candidates) > 1:
        names = ", ".join(cls.__name__ for cls in candidates)
        raise UsageError(
            f"{file_name} has the jobs {names}. Choose one: {file_name}:{job_class.__name__}"
        )
    if missing_methods := sorted(job_class.__abstractmethods__):
        methods = "() and ".join(missing_methods)
        raise UsageError(f"{file_name}: {job_class.__name__} must define {methods}().")
    return job_class
