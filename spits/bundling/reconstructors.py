"""The functions that pickles call to rebuild by-value functions, classes and their globals.

Stored pickles name them, so a rename needs an entry in `spits.legacy_names`.
"""

import abc
import builtins
import contextlib
import enum
import importlib
import importlib.util
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from spits.bundling.introspection import (
    create_stub_code,
    read_cell,
)
from spits.bundling.registry import get_registry


class UnpicklableGlobal:
    """Stands for a global that could not be sent, and raises `message` when it is used."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._message,)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # introspection
            raise AttributeError(name)
        self._raise_error()

    def _raise_error(self, *_: Any, **__: Any) -> NoReturn:
        raise pickle.PicklingError(self._message)

    __call__ = __enter__ = __exit__ = __getitem__ = __iter__ = __next__ = __bool__ = _raise_error


def get_definition(token: str) -> Any:
    if owner := get_registry().find_by_token(token):
        return owner.get_target()
    raise pickle.UnpicklingError("a class or function of the script no longer exists")


def load_code(magic_number: bytes, marshalled: bytes, free_variable_count: int) -> Any:
    if magic_number != importlib.util.MAGIC_NUMBER:
        return create_stub_code(free_variable_count)
    return marshal.loads(marshalled)


def get_namespace(token: str, module_attributes: dict[str, Any]) -> Any:
    return get_registry().get_or_create(
        token, lambda: {"__builtins__": builtins, **module_attributes}
    )


def get_module_namespace(module_name: str) -> dict[str, Any]:
    return vars(importlib.import_module(module_name))


def set_globals(
    namespace: dict[str, Any],
    values: dict[str, Any],
    submodules: list[str],
    unbound_names: Iterable[str] = (),
) -> None:
    for name in submodules:
        with contextlib.suppress(ImportError):  # a lazy import may name an attribute
            importlib.import_module(name)
    get_registry().assign_bindings(namespace, values, namespace, namespace.__setitem__)
    get_registry().delete_bindings(namespace, unbound_names, namespace.__delitem__)


def make_object(
    token: str, global_name: str, create: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    """Return the object that `token` identifies, and create it if necessary.

    `global_name` is the object's name in the script, if it has one.
    """
    registry = get_registry()
    if global_name and registry.find_by_token(token) is None:
        # A result that an earlier start of this script journalled.
        original = registry.find_script_definition("__main__", global_name)
        if original is not None:
            return original
    return registry.get_or_create(token, lambda: create(*arguments))


def make_cell(token: str | None) -> Any:
    return get_registry().get_or_create(token, types.CellType)


def make_function(
    token: str | None, code: types.CodeType, namespace: dict[str, Any], cells: tuple[Any, ...]
) -> Any:
    registry = get_registry()
    function = registry.get_or_create(
        token, lambda: types.FunctionType(code, namespace, closure=cells or None)
    )
    if token:
        registry.attach_cells(function)
    return function


def set_function_state(
    function: types.FunctionType, state: tuple[Any, dict[str, Any], list[dict[str, Any]]]
) -> None:
    """Finish unpickling a by-value function.

    `state` has the function's globals, which were assigned as they were unpickled.
    """
    _, attributes, cell_values = state
    registry = get_registry()
    has_identity = registry.find_owner(function) is not None
    targets = [function, *(function.__closure__ or ())]
    for target, values in zip(targets, [attributes, *cell_values], strict=True):
        assign = types.MethodType(setattr, target)
        if has_identity:
            current = attributes if target is function else read_cell(target)  # type: ignore[arg-type]
            registry.assign_bindings(target, values, current, assign)
        else:
            for name, value in values.items():
                assign(name, value)


def make_class(
    token: str, metaclass: type, name: str, bases: tuple[Any, ...], namespace: dict[str, Any]
) -> Any:
    registry = get_registry()
    if registry.find_by_token(token) is None:
        # A result that an earlier start of this script journalled.
        original = registry.find_script_definition(
            namespace["__module__"], namespace["__qualname__"]
        )
        if isinstance(original, type):
            return original
    return registry.get_or_create(token, lambda: _create_class(metaclass, name, bases, namespace))


def _create_class(
    metaclass: type, name: str, bases: tuple[Any, ...], attributes: dict[str, Any]
) -> Any:
    """Create an empty class without the script's own metaclass and `__init_subclass__` code.

    That code ran at the origin, and its effects arrive as bindings.
    """
    registry = get_registry()
    resolved_bases = types.resolve_bases(bases)
    library_metaclass = next(cls for cls in metaclass.__mro__ if not registry.find_owner(cls))
    hooks = {
        ancestor: vars(ancestor)["__init_subclass__"]
        for base in resolved_bases
        for ancestor in base.__mro__
        if "__init_subclass__" in vars(ancestor) and registry.find_owner(ancestor)
    }
    for ancestor in hooks:
        type.__delattr__(ancestor, "__init_subclass__")
    try:
        if library_metaclass is metaclass:
            keywords = {"metaclass": metaclass}
            return types.new_class(name, bases, keywords, lambda body: body.update(attributes))
        namespace = library_metaclass.__prepare__(name, resolved_bases)
        namespace.update(attributes)
        return library_metaclass.__new__(metaclass, name, resolved_bases, namespace)  # type: ignore[call-overload]
    finally:
        for ancestor, hook in hooks.items():
            type.__setattr__(ancestor, "__init_subclass__", hook)


def set_class_state(cls: type, state: tuple[dict[str, Any], list[type], Any]) -> None:
    """Finish unpickling a by-value class.

    `state` ends with the class's own global name, which was assigned as it was unpickled.
    """
    attributes, virtual_subclasses, _ = state
    # Enum refuses to rebind a member's name, and a script's metaclass may refuse anything.
    bypass = isinstance(cls, enum.EnumType) or get_registry().find_owner(type(cls))
    assign = types.MethodType(type.__setattr__ if bypass else setattr, cls)
    get_registry().assign_bindings(cls, attributes, vars(cls), assign)
    if owner := get_registry().find_owner(cls):
        delete = types.MethodType(type.__delattr__ if bypass else delattr, cls)
        get_registry().delete_bindings(cls, owner.digests.keys() - attributes.keys(), delete)
    for subclass in virtual_subclasses:
        abc.ABCMeta.register(cls, subclass)  # type: ignore[arg-type]


def make_enum_member(cls: Any, name: str, base_value: Any) -> Any:
    """Create a member without the enum's `__new__` and `__init__`, whose arguments are lost."""
    if name not in cls._member_map_:
        base_type = cls._member_type_
        member = object.__new__(cls) if base_type is object else base_type.__new__(cls, base_value)
        vars(member)["_name_"] = name
        cls._member_map_[name] = member
    return cls._member_map_[name]


def set_enum_member_state(member: Any, attributes: dict[str, Any]) -> None:
    if "_value_" not in vars(member):
        vars(member).update(attributes)


def register_implementations(function: Any, implementations: dict[type, Any]) -> None:
    for cls, implementation in implementations.items():
        function.register(cls, implementation)


def get_module_attribute(module_name: str, attribute_path: str) -> Any:
    value: Any = importlib.import_module(module_name)
    for name in attribute_path.split("."):
        value = getattr(value, name)
    return value


def get_authentication_key() -> Any:
    import multiprocessing

    return multiprocessing.current_process().authkey


def create_main_module(attributes: dict[str, Any]) -> dict[str, Any]:
    """Replace `__main__` by an empty module for the script's globals, and return those.

    Plain pickle then finds the script's functions, as a `multiprocessing.Pool` in a task needs.
    """
    module = types.ModuleType("__main__")
    vars(module).update(attributes, __builtins__=builtins)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module
    return vars(module)
