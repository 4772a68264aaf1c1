"""Reads the pickles of format 1 run directories, in which cloudpickle held a script's code."""

import ast
import contextlib
import dataclasses
import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from spits.bundling.fingerprint import compute_fingerprints
from spits.bundling.introspection import create_stub_code
from spits.bundling.module_state import ModuleCapture
from spits.legacy_names import MOVED_NAMES, RENAMED_ATTRIBUTES

_CLOUDPICKLE = "cloudpickle.cloudpickle"
_FREE_VARIABLES_INDEX = 16
"""Among the arguments of `types.CodeType`."""

_DATACLASS_SENTINELS = {
    "_HAS_DEFAULT_FACTORY_CLASS": "_HAS_DEFAULT_FACTORY",
    "_KW_ONLY_TYPE": "KW_ONLY",
    "_MISSING_TYPE": "MISSING",
}
"""The classes that a by-value dataclass names, and their instances. Python 3.15 has only those."""

type ModuleGlobals = dict[str, dict[str, Any]]


class Format1Unpickler(pickle._Unpickler):
    """Applies the tables of `legacy_names`, and replaces a script's classes by current ones.

    It loads bytecode only if `can_run_code`. Only the Python unpickler lets an object's attributes
    be renamed.
    """

    dispatch = pickle._Unpickler.dispatch.copy()
    stack: list[Any]
    can_run_code = True
    find_script_class: Callable[[str], type | None] | None = None

    def find_class(self, module: str, name: str) -> Any:
        module, name = MOVED_NAMES.get(f"{module}:{name}", f"{module}:{name}").split(":")
        if module == "dataclasses" and name in _DATACLASS_SENTINELS:
            sentinel = getattr(dataclasses, _DATACLASS_SENTINELS[name])
            return type(name, (), {"__new__": lambda _: sentinel})
        definition = super().find_class(module, name)
        if module != _CLOUDPICKLE:
            return definition
        if name == "_builtin_type" and not self.can_run_code:
            return lambda kind: _create_stub_code if kind == "CodeType" else definition(kind)
        if name in ("_make_skeleton_class", "_make_skeleton_enum") and self.find_script_class:
            return lambda *arguments: self._find_class(arguments[1]) or definition(*arguments)
        if name == "_class_setstate" and self.find_script_class:
            return lambda cls, state: self.set_class_state(cls, state, definition)
        return definition

    def load_build(self) -> None:
        instance, state = self.stack[-2:]
        for cls in type(instance).__mro__ if type(state) is dict else ():
            if new_names := RENAMED_ATTRIBUTES.get(f"{cls.__module__}:{cls.__qualname__}"):
                state = {new_names.get(name, name): value for name, value in state.items()}
        self.stack[-1] = state
        super().load_build()  # type: ignore[misc]

    dispatch[pickle.BUILD[0]] = load_build  # type: ignore[assignment]

    def set_class_state(self, cls: type, state: Any, set_state: Callable[..., Any]) -> None:
        if self._find_class(cls.__name__) is not cls:
            set_state(cls, state)

    def _find_class(self, name: str) -> type | None:
        return self.find_script_class(name) if self.find_script_class else None


def load_format1_job(pickled: bytes) -> tuple[Any, dict[str, type]]:
    """Return the job and its by-value classes, and set the module globals that it stored."""
    unpickler = Format1Unpickler(io.BytesIO(pickled))
    job, classes = unpickler.load(), unpickler.load()
    for module_name, changed_globals in unpickler.load().items():
        with contextlib.suppress(ImportError):  # the job fails by itself if it needs that module
            _set_globals(vars(importlib.import_module(module_name)), changed_globals)
    return job, classes


def _set_globals(namespace: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        old_value = namespace.get(name)
        # In place, for the modules that have imported the object by name.
        if isinstance(old_value, list) and isinstance(value, list):
            old_value[:] = value
        elif isinstance(old_value, dict | set) and type(old_value) is type(value):
            old_value.clear()
            old_value.update(value)
        else:
            namespace[name] = value


def _create_stub_code(*arguments: Any) -> types.CodeType:
    return create_stub_code(len(arguments[_FREE_VARIABLES_INDEX]))


class StoredJobInspector(Format1Unpickler):
    """Loads a stored job's data for comparison with the current job, and runs none of its code."""

    def __init__(self, pickled: bytes, current_classes: list[type], is_same_python: bool) -> None:
        super().__init__(io.BytesIO(pickled))
        classes = {cls.__name__: cls for cls in reversed(current_classes)}
        self.find_script_class = classes.get
        self._is_same_python = is_same_python
        self.code_objects: list[types.CodeType] = []
        self.variables: dict[str, Any] = {}
        self.class_attributes: dict[tuple[str, str], Any] = {}
        self.job, _ = self.load(), self.load()
        self.module_globals: ModuleGlobals = self.load()

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("marshal", "loads"):
            return marshal.loads if self._is_same_python else lambda _: None
        if (module, name) == (_CLOUDPICKLE, "_make_function"):
            return self._create_function
        definition = super().find_class(module, name)
        if (module, name) == (_CLOUDPICKLE, "_function_setstate"):
            return lambda function, state: self._set_function_state(function, state, definition)
        return definition

    def set_class_state(self, cls: type, state: Any, set_state: Callable[..., Any]) -> None:
        self.class_attributes |= {(cls.__qualname__, k): v for k, v in state[0].items()}
        super().set_class_state(cls, state, set_state)

    def _create_function(self, code: Any, namespace: Any, *arguments: Any) -> types.FunctionType:
        cells = arguments[-1]
        # Format 1 also copied library functions, of which format 2 holds other sets.
        if code and namespace.get("__name__") == "__main__":
            self.code_objects.append(code)
        return types.FunctionType(create_stub_code(len(cells or ())), namespace, closure=cells)

    def _set_function_state(self, function: Any, state: Any, set_state: Callable[..., Any]) -> None:
        self.variables |= state[1]["__globals__"]
        set_state(function, state)


def list_changed_code(stored: list[types.CodeType], current: list[types.CodeType]) -> Iterator[str]:
    """Yield the names of the script's stored functions whose bytecode the current job lacks."""
    digests = compute_fingerprints(
        {str(index): code for index, code in enumerate([*stored, *current])}
    )
    values = list(digests.values())
    current_digests = set(values[len(stored) :])
    for code, digest in zip(stored, values, strict=False):
        if digest not in current_digests:
            yield f"the code of {code.co_qualname}"


def list_changed_literals(stored: Mapping[str, Any], modules: ModuleCapture) -> Iterator[str]:
    """Yield the module globals that differ from those of a format 1 run.

    Format 1 stored a module's public global only if it differed from a literal in the source.
    """
    for module_name, module in modules.modules.items():
        for name, expression in module.outline.assignments.items():
            with contextlib.suppress(ValueError, TypeError, KeyError):
                old = stored.get(module_name, {}).get(name, ast.literal_eval(expression))
                new = vars(sys.modules[module_name])[name]
                is_comparable = not name.startswith("_") and type(new).__module__ in (
                    "builtins",
                    "numpy",
                )
                if (
                    is_comparable
                    and len(set(compute_fingerprints({"old": old, "new": new}).values())) > 1
                ):
                    yield f"{module_name}.{name}"
