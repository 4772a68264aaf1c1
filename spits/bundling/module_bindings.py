"""The bindings that make up a module's state, and paths by which another process finds them."""

import enum
import functools
import types
from collections.abc import Iterator
from typing import Any, Literal

from spits.bundling.introspection import (
    FUNCTION_STATE,
    LAZY_IMPORT_TYPES,
    is_singledispatch,
    list_class_attributes,
)
from spits.bundling.source_analysis import SourceOutline

type Step = tuple[Literal["attribute", "item", "cell", "context", "overload"], Any]
type BindingPath = tuple[Step, ...]
"""From a module to one of its globals, a class attribute, a default value or the like."""

MISSING: Any = object()

_METHOD_WRAPPERS = (classmethod, staticmethod, property, functools.cached_property)
_WRAPPED_ATTRIBUTES = ("__func__", "__wrapped__", "fget", "fset", "func")


def format_path(module_name: str, path: BindingPath) -> str:
    steps = (f".{key}" if kind == "attribute" else f"[{key!r}]" for kind, key in path)
    return module_name + "".join(steps)


def read_binding(module: types.ModuleType, path: BindingPath) -> Any:
    """Return the value at `path`, or MISSING."""
    value: Any = module
    try:
        for kind, key in path:
            if kind == "item":
                value = dict.get(value, key, MISSING)
            elif kind == "cell":
                value = value.__closure__[key].cell_contents
            elif kind == "context":
                value = value.get()
            elif kind == "overload":
                value = dict(value.registry)
            elif isinstance(value, type | types.ModuleType):
                value = vars(value)[key]
            else:
                value = getattr(value, key)
    except AttributeError, LookupError, TypeError, ValueError:
        return MISSING
    return value


def write_binding(module: types.ModuleType, path: BindingPath, value: Any) -> None:
    """Assign `value` at `path`, or with MISSING delete the binding."""
    owner, (kind, key) = read_binding(module, path[:-1]), path[-1]
    if kind == "overload":
        for cls, implementation in value.items():
            owner.register(cls, implementation)
    elif kind == "context":
        owner.set(value)
    elif kind == "cell":
        owner.__closure__[key].cell_contents = value
    elif isinstance(owner, type | types.FunctionType):
        if value is MISSING:
            delattr(owner, key)
        else:
            setattr(owner, key, value)
    else:
        # Through the dictionary, which a frozen dataclass has too.
        mapping = owner if kind == "item" else vars(owner)
        if value is MISSING:
            mapping.pop(key, None)
        else:
            mapping[key] = value


class BindingLister:
    """Lists the bindings of one module that a program could have changed since its import."""

    def __init__(self, module: types.ModuleType, outline: SourceOutline) -> None:
        """`outline` is of the source that other processes import."""
        self._module = module
        self._outline = outline
        self.readers: list[Any] = [vars(module).values]
        """For a ChangeDetector."""

    def iter_bindings(self) -> Iterator[tuple[BindingPath, Any]]:
        module_name = self._module.__name__
        for name, value in list(vars(self._module).items()):
            if name.startswith(("__", "@")) or isinstance(value, LAZY_IMPORT_TYPES):
                continue
            if isinstance(value, types.ModuleType):
                is_submodule = value.__name__ == f"{module_name}.{name}"
                if is_submodule or name in self._outline.import_targets:
                    continue
            yield from self._iter_value((("attribute", name),), value, name)

    def _iter_value(
        self, path: BindingPath, value: Any, qualified_name: str
    ) -> Iterator[tuple[BindingPath, Any]]:
        if not self._is_defined_as(value, qualified_name):
            yield path, value
        elif isinstance(value, type):
            yield from self._iter_class(path, value)
        else:
            yield from self._iter_function(path, value)

    def _is_defined_as(self, value: Any, qualified_name: str) -> bool:
        """Return True for what a `def` or `class` statement of this module binds to that name."""
        if isinstance(value, _METHOD_WRAPPERS):
            value = _list_wrapped(value)[0][1] if _list_wrapped(value) else None
        return (
            callable(value)
            and _get_attribute(value, "__qualname__") == qualified_name
            and _get_attribute(value, "__module__") == self._module.__name__
        )

    def _iter_class(self, path: BindingPath, cls: type) -> Iterator[tuple[BindingPath, Any]]:
        if isinstance(cls, enum.EnumType):
            return
        self.readers.append(vars(cls).values)
        for name, value in list_class_attributes(cls).items():
            is_method = isinstance(value, (types.FunctionType, *_METHOD_WRAPPERS))
            if name.startswith("__") and name.endswith("__"):
                # A library generates these, as dataclasses does, unless the program assigns one.
                if not (is_method and self._is_user_code(value)):
                    continue
            elif not is_method and hasattr(type(value), "__get__"):  # such as an ORM's column
                continue
            attribute_path: BindingPath = (*path, ("attribute", name))
            yield from self._iter_value(attribute_path, value, f"{cls.__qualname__}.{name}")

    def _is_user_code(self, method: Any) -> bool:
        function = _list_wrapped(method)[0][1] if isinstance(method, _METHOD_WRAPPERS) else method
        if not isinstance(function, types.FunctionType):
            return False
        is_in_module = function.__code__.co_filename == self._module.__file__
        return is_in_module or function.__module__ == "__main__"

    def _iter_function(self, path: BindingPath, function: Any) -> Iterator[tuple[BindingPath, Any]]:
        wrapped = _list_wrapped(function)
        for name, inner in wrapped:
            yield from self._iter_function((*path, ("attribute", name)), inner)
        if is_singledispatch(function):
            self.readers.append(function.registry.values)
            yield (*path, ("overload", None)), dict(function.registry)
            return
        if type(function) is not types.FunctionType:
            return
        code = function.__code__
        is_in_module = code.co_filename == self._module.__file__
        if is_in_module and self._differs_from_source(code):
            yield (*path, ("attribute", "__code__")), code
        if is_in_module:
            for name in FUNCTION_STATE[:2]:
                if default_values := getattr(function, name):
                    yield (*path, ("attribute", name)), default_values
        self.readers.append(vars(function).values)
        for name, value in vars(function).items():
            if not name.startswith("__") and not callable(value):
                yield (*path, ("attribute", name)), value
        for index, cell in enumerate(function.__closure__ or ()):
            cell_path: BindingPath = (*path, ("cell", index))
            value = read_binding(self._module, cell_path)
            if value is not MISSING and not callable(value):
                self.readers.append(lambda cell=cell: [cell.cell_contents])
                yield cell_path, value

    def _differs_from_source(self, code: types.CodeType) -> bool:
        """Return True if the file was edited after the import, or the module was reloaded."""
        # Another loader, such as pytest's, may compile the same source to other code.
        if type(vars(self._module).get("__loader__")).__name__ != "SourceFileLoader":
            return False
        outline = self._outline
        return code not in outline.code_objects and code.co_qualname in outline.function_names


def _get_attribute(value: Any, name: str) -> Any:
    """Return an attribute, or None if its lookup fails.

    A proxy object may raise anything on an attribute lookup.
    """
    try:
        return getattr(value, name, None)
    except Exception:
        return None


def _list_wrapped(wrapper: Any) -> list[tuple[str, Any]]:
    """Return the functions inside a decorator's result, with the attributes that hold them."""
    functions: dict[int, tuple[str, Any]] = {}
    for name in _WRAPPED_ATTRIBUTES:
        if callable(function := _get_attribute(wrapper, name)) and function is not wrapper:
            functions.setdefault(id(function), (name, function))
    return list(functions.values())
