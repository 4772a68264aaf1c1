"""A pickler for values that hold a script's functions and classes. `registry.py` rebuilds them."""

import abc
import annotationlib
import builtins
import enum
import functools
import io
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

from spits.bundling import reconstructors
from spits.bundling.digests import SCALAR_TYPES, measure_value
from spits.bundling.introspection import (
    FUNCTION_STATE,
    find_owning_module,
    is_pickled_by_value,
    is_singledispatch,
    list_assigned_globals,
    list_class_attributes,
    list_global_names,
    list_identifiers,
    list_imported_names,
    list_used_submodules,
    read_cell,
    read_globals,
    reads_own_module,
)
from spits.bundling.random_streams import get_global_generators
from spits.bundling.registry import BindingKey, DefinitionRegistry
from spits.bundling.shared_objects import find_sharing_reducer
from spits.bundling.special_objects import (
    find_special_reducer,
    is_compared_by_identity,
    reduce_global_generator,
)
from spits.paths import Input, Output

_FUNCTION_METADATA = ("__name__", "__qualname__", "__module__", "__doc__", "__type_params__")
_MODULE_ATTRIBUTES = ("__name__", "__package__", "__path__", "__file__")
_DYNAMIC_LOOKUPS = frozenset({"globals", "eval", "exec"})
_INTERPRETER_GLOBAL = re.compile(r"__.*|_i*\d*|_[dio]h")
"""Matches the globals of Python itself, and IPython's history."""
_LIBRARY_NAMES = sys.stdlib_module_names | {"spits"}
_STATELESS_TYPES = (types.ModuleType, types.BuiltinFunctionType, types.FunctionType, type)


class Reduction:
    """An object that is pickled as the given return value of `__reduce__`."""

    def __init__(self, *reduction: Any) -> None:
        self._reduction = reduction

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


def _read_annotations(definition: Any) -> dict[str, Any]:
    """Annotations are evaluated lazily, so they may name what only a type checker imports."""
    try:
        return annotationlib.get_annotations(definition, format=annotationlib.Format.FORWARDREF)
    except Exception:
        return annotationlib.get_annotations(definition, format=annotationlib.Format.STRING)


class DefinitionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles definitions with their bindings, and records what the value is made of."""

    def __init__(
        self,
        file: Any,
        registry: DefinitionRegistry,
        references: Mapping[int, Any] | None = None,
        buffer_callback: Callable[[Any], bool] | None = None,
    ) -> None:
        """`references` has persistent ids, by `id`, for objects that the receiver already has."""
        self.module_names: set[str] = set()
        if references:
            self.persistent_id = functools.partial(_find_reference, references, self.module_names)
        super().__init__(file, 5, buffer_callback)
        self.registry = registry
        self._clear_records()

    def _clear_records(self) -> None:
        self.bindings: dict[BindingKey, Any] = {}
        self.binding_readers: list[Callable[[], Any]] = []
        """Each returns an iterable of the present values of some of the bindings."""
        self.classes: list[type] = []
        self.functions: list[types.FunctionType] = []
        self.generators: list[Any] = []
        self.paths: list[Input | Output] = []
        self._cells: dict[int, Reduction] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            if value.__module__ == reconstructors.__name__:
                return NotImplemented
            if not is_pickled_by_value(value):
                self.module_names.add(value.__module__)
                return super().reducer_override(value)
            if isinstance(value, type):
                return self.reduce_class(value)
            if is_singledispatch(value):
                return self.reduce_dispatcher(value)
            return self.reduce_function(value)
        if reducer := find_special_reducer(value):
            if reducer is reduce_global_generator:
                self.add_generator(value)
            reduction = reducer(value)
            if reduction is not NotImplemented and is_compared_by_identity(value):
                return self.add_identity(value, reduction)
            return reduction
        if type(value) is object:
            return self.reduce_marker(value)
        if reducer := find_sharing_reducer(type(value)):
            return reducer(value)
        if isinstance(value, Input | Output):
            self.paths.append(value)
        elif isinstance(value, types.ModuleType):
            self.module_names.add(value.__name__)
        elif isinstance(value, enum.Enum) and is_pickled_by_value(type(value)):
            return self.reduce_enum_member(value)
        elif callable(value) and isinstance(module := getattr(value, "__module__", None), str):
            self.module_names.add(module)
            if _is_importable_class_method(value):
                return getattr, (value.__self__, value.__name__)
        return NotImplemented

    def add_identity(self, value: Any, reduction: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return a reduction that applies `reduction` only once in each process."""
        create, arguments, *state = reduction
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
        is_in_script = name and vars(sys.modules["__main__"]).get(name) is value
        token = self.registry.get_owner(value).token
        return (
            reconstructors.make_object,
            (token, name if is_in_script else "", create, arguments),
            *state,
        )

    def reduce_dispatcher(self, function: Any) -> Any:
        """Reduce a `functools.singledispatch` function."""
        self.binding_readers.append(function.registry.values)
        state = dict(function.registry), None, None, reconstructors.register_implementations
        reduction = functools.singledispatch, (function.__wrapped__,), *state
        return self.add_identity(function, reduction)

    def reduce_marker(self, marker: object) -> Any:
        """Reduce a sentinel so that it keeps its identity.

        A plain `object()` has no use but to be compared with `is`.
        """
        return self.add_identity(marker, (object, ()))

    def add_generator(self, generator: Any) -> None:
        if self.generators and getattr(self.generators[-1], "seed_seq", None) is generator:
            return  # seeding the bit generator replaces it
        self.registry.generator_keys.mark_once(generator)
        self.generators.append(generator)

    def list_private_generators(self) -> list[Any]:
        global_ids = set(map(id, get_global_generators().values()))
        return [generator for generator in self.generators if id(generator) not in global_ids]

    def list_used_modules(self) -> set[str]:
        """Return the modules that the pickle names, or that its functions import."""
        imported = (list_imported_names(function.__code__) for function in self.functions)
        return self.module_names.union(*imported)

    def get_global_keys(self) -> dict[str, bytes]:
        return self.registry.generator_keys.get_global_keys(
            "random" in self.list_used_modules(), self.generators
        )

    def reduce_class(self, cls: type) -> Any:
        self.classes.append(cls)
        owner = self.registry.get_owner(cls)
        annotations = _read_annotations(cls)
        attributes = list_class_attributes(cls)
        self._record_bindings(owner.token, attributes, vars(cls).values)
        if annotations:
            attributes["__annotations__"] = annotations
        skeleton = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
        bases = vars(cls).get("__orig_bases__", cls.__bases__)
        if "__slots__" in attributes and typing.NamedTuple not in bases:
            skeleton["__slots__"] = attributes.pop("__slots__")
        if isinstance(vars(cls).get("__dict__"), property):
            skeleton["__dict__"] = vars(cls)["__dict__"]
        if typing.NamedTuple in bases:
            bases = tuple(tuple if base is typing.NamedTuple else base for base in bases)
        virtual_subclasses = []
        if isinstance(cls, abc.ABCMeta):
            virtual_subclasses = [reference() for reference in abc._get_dump(cls)[0]]  # type: ignore[attr-defined]
        main_namespace = vars(sys.modules["__main__"])
        own_name = None
        if main_namespace.get(cls.__name__) is cls:
            own_name = self.reduce_globals(main_namespace, {cls.__name__: cls}, [], [])
        arguments = owner.token, type(cls), cls.__name__, bases, skeleton
        state = attributes, virtual_subclasses, own_name
        return (
            reconstructors.make_class,
            arguments,
            state,
            None,
            None,
            reconstructors.set_class_state,
        )

    def reduce_enum_member(self, member: enum.Enum) -> Any:
        cls: Any = type(member)
        if cls._member_map_.get(member._name_) is not member:  # a combination of flags
            attributes = dict(vars(member))
            base = () if cls._member_type_ is object else (cls._member_type_(member),)
            return cls._member_type_.__new__, (cls, *base), attributes
        base_value = None
        if issubclass(cls, str):
            base_value = str.__str__(member)
        elif issubclass(cls, int | float | bytes | tuple):
            base_value = cls._member_type_.__getnewargs__(member)[0]
        elif cls._member_type_ is not object:
            base_value = member._value_
        arguments, setter = (cls, member._name_, base_value), reconstructors.set_enum_member_state
        return reconstructors.make_enum_member, arguments, dict(vars(member)), None, None, setter

    def reduce_function(self, function: types.FunctionType, has_identity: bool = True) -> Any:
        """Reduce a function by value.

        Without `has_identity`, the receiver makes a new function each time.
        """
        self.functions.append(function)
        closure = function.__closure__ or ()
        attributes = {name: getattr(function, name) for name in FUNCTION_STATE}
        cell_values = [read_cell(cell) for cell in closure]
        token = None
        if has_identity:
            token = self.registry.get_owner(function).token
            self.registry.attach_cells(function)
            read_state = functools.partial(map, function.__getattribute__, FUNCTION_STATE)
            self._record_bindings(token, attributes, read_state)
            self.binding_readers.append(vars(function).values)
            for cell, values in zip(closure, cell_values, strict=True):
                cell_token = self.registry.get_owner(cell).token
                self._record_bindings(cell_token, values, lambda c=cell: read_cell(c).values())  # type: ignore[misc]
        attributes |= {name: getattr(function, name) for name in _FUNCTION_METADATA}
        attributes["__annotations__"] = _read_annotations(function)
        namespace, used_globals = self.reduce_function_globals(function)
        cells = tuple(self._reduce_cell(cell, has_identity) for cell in closure)
        arguments = token, function.__code__, namespace, cells
        state = used_globals, attributes, cell_values
        return (
            reconstructors.make_function,
            arguments,
            state,
            None,
            None,
            reconstructors.set_function_state,
        )

    def reduce_function_globals(self, function: types.FunctionType) -> tuple[Any, Any]:
        """Return objects that unpickle to the function's namespace, and assign its globals."""
        namespace, code = function.__globals__, function.__code__
        owner = self.registry.find_owner(namespace)
        if owner and owner.is_copy:  # its origin has these globals
            return self.reduce_namespace(namespace), None
        names = list_global_names(code)
        values = read_globals(namespace, names)
        if (module := find_owning_module(namespace)) and not _is_stateless(names, values):
            self.module_names.add(module.__name__)
            return Reduction(reconstructors.get_module_namespace, (module.__name__,)), None
        if _DYNAMIC_LOOKUPS.intersection(names) - values.keys() or reads_own_module(code):
            values = self.read_all_globals(namespace) | values
            self.binding_readers.append(namespace.values)
        elif "__subclasses__" in list_identifiers(code):
            values = _list_subclasses(namespace) | values
            self.binding_readers.append(lambda: _list_subclasses(namespace).values())
        # An initializer may give each slot its own value of a global that the caller has too.
        assigned_names = self.registry.get_owner(namespace).assigned_names
        assigned_names.update(list_assigned_globals(code))
        for name in assigned_names.intersection(values):
            values[name] = self.replace_unpicklable(name, values[name])
        named = namespace.get(function.__name__)
        if named is function or getattr(named, "__wrapped__", None) is function:
            values[function.__name__] = named
        held_values = [*values.values()]
        for cell in function.__closure__ or ():
            held_values += read_cell(cell).values()
        submodules = list_used_submodules(code, held_values)
        token = self.registry.get_owner(namespace).token
        self._record_bindings(
            token, values, functools.partial(map, namespace.get, [*names, *values])
        )
        unbound_names = [name for name in names if name not in namespace]
        used_globals = self.reduce_globals(namespace, values, submodules, unbound_names)
        return self.reduce_namespace(namespace), used_globals

    def reduce_namespace(self, namespace: dict[str, Any]) -> Reduction:
        attributes = {name: namespace[name] for name in _MODULE_ATTRIBUTES if name in namespace}
        token = self.registry.get_owner(namespace).token
        return Reduction(reconstructors.get_namespace, (token, attributes))

    def reduce_globals(
        self,
        namespace: dict[str, Any],
        values: dict[str, Any],
        submodules: list[str],
        unbound_names: list[str],
    ) -> Reduction:
        values = {name: _refer_to_process_state(value) for name, value in values.items()}
        return Reduction(
            reconstructors.set_globals,
            (self.reduce_namespace(namespace), values, submodules, unbound_names),
        )

    def _reduce_cell(self, cell: types.CellType, has_identity: bool) -> Reduction:
        """Functions that share a variable get the same cell."""
        if id(cell) not in self._cells:
            token = self.registry.get_owner(cell).token if has_identity else None
            self._cells[id(cell)] = Reduction(reconstructors.make_cell, (token,))
        return self._cells[id(cell)]

    def _record_bindings(
        self, token: str, values: Mapping[str, Any], read_values: Callable[[], Any]
    ) -> None:
        self.bindings |= {(token, name): value for name, value in values.items()}
        self.binding_readers.append(read_values)

    def read_all_globals(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """Return all globals in `namespace`, for a function that computes the names it reads."""
        names = tuple(name for name in list(namespace) if not _INTERPRETER_GLOBAL.fullmatch(name))
        values = read_globals(namespace, names)
        return {name: self.replace_unpicklable(name, value) for name, value in values.items()}

    def replace_unpicklable(self, name: str, value: Any) -> Any:
        """Return `value`, or a placeholder that defers its pickling error until a slot reads it."""
        if type(value) in SCALAR_TYPES:
            return value
        error = measure_value(value).error
        try:
            if error is None:  # the globals of its functions may still be unpicklable
                trial = _TrialPickler(io.BytesIO(), DefinitionRegistry(), None, lambda _: False)
                trial.dump(value)
                return value
        except Exception as trial_error:
            error = trial_error
        return reconstructors.UnpicklableGlobal(f"The global {name} cannot be pickled: {error}.")


class _TrialPickler(DefinitionPickler):
    """Leaves out the globals for which the real pickler makes a trial of its own."""

    def replace_unpicklable(self, name: str, value: Any) -> Any:
        return None


def _list_subclasses(namespace: dict[str, Any]) -> dict[str, type]:
    """Return the classes in `namespace` that have a base class of the user's."""
    classes = {k: v for k, v in list(namespace.items()) if isinstance(v, type)}
    return {
        name: cls
        for name, cls in classes.items()
        if is_pickled_by_value(cls)
        and any(base.__module__.partition(".")[0] not in _LIBRARY_NAMES for base in cls.__bases__)
    }


def _find_reference(references: Mapping[int, Any], module_names: set[str], value: Any) -> Any:
    if reference := references.get(id(value)):
        module_names.add(reference[0])
    return reference


def _is_stateless(names: tuple[str, ...], values: dict[str, Any]) -> bool:
    """Return True if a function needs nothing of its module, which is then not imported for it."""
    return all(
        isinstance(values[name], _STATELESS_TYPES) and not is_pickled_by_value(values[name])
        if name in values
        else hasattr(builtins, name) and name not in _DYNAMIC_LOOKUPS
        for name in names
    )


def _refer_to_process_state(value: Any) -> Any:
    """Replace a list or dict of `sys`, which a reducer cannot intercept, by a reference to it."""
    for name in ("argv", "modules", "path"):
        if value is getattr(sys, name):
            return Reduction(reconstructors.get_module_attribute, ("sys", name))
    return value


def _is_importable_class_method(value: Any) -> bool:
    """Return True for a class method that can be pickled by name. cloudpickle would copy it."""
    return (
        type(value) is types.MethodType
        and isinstance(value.__self__, type)
        and not is_pickled_by_value(value.__self__)
        and getattr(value.__self__, getattr(value, "__name__", ""), None) == value
    )
