"""The parts of a job whose fingerprints a resume compares, each under a label for messages."""

import types
from collections.abc import Iterable, Mapping
from typing import Any

from spits.bundling.fingerprint import compute_fingerprint, compute_fingerprints
from spits.bundling.introspection import (
    get_used_globals,
    list_class_attributes,
    list_identifiers,
)
from spits.bundling.module_bindings import format_path
from spits.bundling.module_state import ModuleCapture
from spits.bundling.pickler import DefinitionPickler

CODE_LABEL_PREFIX = "the code of "
"""Of the one trait that depends on the Python version."""

_MAX_FINGERPRINTED_BYTES = 2**16


def compute_job_fingerprints(
    job: Any, name: str, pickler: DefinitionPickler, modules: ModuleCapture, used_modules: list[str]
) -> dict[str, str]:
    parts = label_job_data(job, name, pickler)
    parts[f"the class of {name}"] = type(job)
    parts |= _label_module_data(modules, used_modules, pickler.functions)
    code_objects = [function.__code__ for function in pickler.functions]
    return compute_fingerprints(parts, with_code=False) | {
        CODE_LABEL_PREFIX + name: compute_fingerprint(
            sorted(map(compute_fingerprint, code_objects))
        )
    }


def label_job_data(job: Any, name: str, pickler: DefinitionPickler) -> dict[str, Any]:
    variables = {k: v for f in pickler.functions for k, v in get_used_globals(f).items()}
    class_attributes = {
        (cls.__qualname__, attribute): value
        for cls in pickler.classes
        for attribute, value in list_class_attributes(cls).items()
    }
    return label_data(job, name, variables, class_attributes)


def label_data(
    job: Any,
    name: str,
    variables: Mapping[str, Any],
    class_attributes: Mapping[tuple[str, str], Any],
) -> dict[str, Any]:
    """Return the job's data by the labels that a resume's error message uses.

    `speculate` is left out, as it does not change a result.
    """
    parts = {f"the variable {variable}": value for variable, value in variables.items()}
    for (class_name, attribute), value in class_attributes.items():
        if not attribute.startswith("_") or not attribute.endswith("_") or attribute == "__call__":
            parts[f"the class attribute {class_name}.{attribute}"] = value
    parts |= {f"{name}.{attribute}": value for attribute, value in vars(job).items()}
    return {label: value for label, value in parts.items() if not label.endswith(".speculate")}


def _label_module_data(
    modules: ModuleCapture, used_modules: list[str], functions: Iterable[types.FunctionType]
) -> dict[str, Any]:
    """Return the globals of the user's modules by label.

    Only globals that some function reads count. A large one counts by its quick digest.
    """
    read_names = set[str]().union(*(list_identifiers(f.__code__) for f in functions))
    for name in used_modules:
        code_objects = modules.modules[name].outline.code_objects
        read_names.update(*(code.co_names for code in code_objects if code.co_name != "<module>"))
    parts = {}
    for name in used_modules:
        for path, (value, measurement) in modules.modules[name].data_values.items():
            if not any(key in read_names for _, key in path):
                continue
            if measurement and measurement.size_bytes > _MAX_FINGERPRINTED_BYTES:
                # The order of a set's items, and so its pickle, differs between processes.
                value = measurement.size_bytes if measurement.has_sets else measurement.digest
            parts[format_path(name, path)] = value
    return parts
