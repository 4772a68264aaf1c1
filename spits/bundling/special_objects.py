"""Reducers for objects that pickle would wrongly copy, or wrongly look up by name.

Each process has its own environment and global random generators. A script's type aliases and
cached functions have no module from which another process could import them.
"""

import annotationlib
import copyreg
import functools
import importlib.util
import marshal
import os
import types
import typing
from collections.abc import Callable
from typing import Any

from spits.bundling import reconstructors
from spits.bundling.introspection import is_importable, is_python_class
from spits.bundling.random_streams import get_global_generators, is_generator_type

_IDENTITY_TYPE_NAMES = frozenset(
    {
        "builtins.sentinel",
        "functools._lru_cache_wrapper",
        "typing.NewType",
        "typing.ParamSpec",
        "typing.TypeAliasType",
        "typing.TypeVar",
        "typing.TypeVarTuple",
    }
)

_unset_values: dict[int, tuple[Any, list[Any]]] = {}
"""By `id`: the lazy definitions that are being unpickled, each with the list that it reads."""


def is_compared_by_identity(value: Any) -> bool:
    """Return True for a special object of which a process must have only one copy."""
    return f"{type(value).__module__}.{type(value).__name__}" in _IDENTITY_TYPE_NAMES


def find_special_reducer(value: Any) -> Callable[[Any], Any] | None:
    """Return the reducer for the type of `value`. It may still return NotImplemented."""
    return _find_reducer_for_type(typing.cast(Any, type(value)))


@functools.lru_cache(maxsize=1024)
def _find_reducer_for_type(cls: type) -> Callable[[Any], Any] | None:
    if is_generator_type(cls):
        return reduce_global_generator
    if issubclass(cls, BaseException) and _has_own_constructor(cls):
        return _reduce_exception
    return _SPECIAL_REDUCERS.get(f"{cls.__module__}.{cls.__name__}")


def reduce_global_generator(generator: Any) -> Any:
    for module_name, global_generator in get_global_generators().items():
        if generator is global_generator:
            attribute = "_inst" if module_name == "random" else "_rand"
            return reconstructors.get_module_attribute, (module_name, attribute)
    return NotImplemented


def _reduce_environment(environment: Any) -> Any:
    name = "environ" if environment is os.environ else "environb"
    return reconstructors.get_module_attribute, ("os", name)


def _reduce_unless_importable(reducer: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: NotImplemented if is_importable(value) else reducer(value)


def rebuild_cached_function(
    function: Callable[..., Any],
    parameters: dict[str, Any],
    attributes: dict[str, Any] | None = None,
) -> Any:
    """Stored pickles name this function."""
    cached_function = functools.lru_cache(**parameters)(function)
    vars(cached_function).update(attributes or {})
    return cached_function


def _reduce_cached_function(function: Any) -> Any:
    attributes = {
        name: value
        for name, value in vars(function).items()
        if name not in ("__annotate__", "__wrapped__", "cache_parameters")
    }
    return rebuild_cached_function, (function.__wrapped__, function.cache_parameters(), attributes)


def rebuild_exception(cls: Any, args: tuple[Any, ...]) -> Any:
    """Stored pickles name this function."""
    base = _get_native_base(cls)
    error = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error


def set_exception_state(error: BaseException, attributes: dict[str, Any]) -> None:
    """Stored pickles name this function. A frozen dataclass would refuse `setattr`."""
    for name, value in attributes.items():
        object.__setattr__(error, name, value)


def _get_native_base(cls: Any) -> Any:
    while is_python_class(cls):
        cls = cls.__base__
    return cls


def _has_own_constructor(cls: Any) -> bool:
    """Return True if pickle would pass an exception's `args` to a constructor written in Python.

    Such a constructor usually has other parameters, so it would fail or change the message.
    """
    hooks = cls.__reduce__, cls.__reduce_ex__, cls.__setstate__
    return (
        any(isinstance(method, types.FunctionType) for method in (cls.__init__, cls.__new__))
        and all(isinstance(hook, types.MethodDescriptorType) for hook in hooks)
        and not issubclass(cls, BaseExceptionGroup)
        and not any(vars(base).get("__slots__") for base in cls.__mro__)
    )


def _reduce_exception(error: Any) -> Any:
    if type(error) in copyreg.dispatch_table:
        return NotImplemented
    _, args, *state = error.__reduce__()
    attributes = state[0] if state else None
    return rebuild_exception, (type(error), args), attributes, None, None, set_exception_state


def rebuild_type_alias(name: str, value: Any, type_parameters: tuple[Any, ...]) -> Any:
    """Stored pickles name this function."""
    return typing.TypeAliasType(name, value, type_params=type_parameters)


def rebuild_lazy_definition(source: str, expression: str) -> Any:
    """Create an alias or type variable from source. Stored pickles name this function.

    Both are immutable, and only their own syntax defers a value that refers back to them.
    """
    values: list[Any] = []
    namespace = {"__name__": "__main__", "__values": values}
    exec(source, namespace)
    definition = eval(expression, namespace)
    _unset_values[id(definition)] = definition, values
    return definition


def set_lazy_values(definition: Any, values: list[Any]) -> None:
    """Stored pickles name this function."""
    if entry := _unset_values.pop(id(definition), None):
        entry[1].extend(values)


def _call_evaluate_function(evaluate: Any) -> Any:
    return annotationlib.call_evaluate_function(evaluate, annotationlib.Format.FORWARDREF)


def _reduce_type_alias(alias: Any) -> Any:
    name, value = alias.__name__, _call_evaluate_function(alias.evaluate_value)
    if not _refers_to_alias(value, alias, set()):
        return rebuild_type_alias, (name, value, alias.__type_params__)
    source = f"type {name} = __values[0]"
    if parameters := alias.__type_params__:
        # The statement creates its own parameters, which replace the originals in the value.
        prefixes = {typing.TypeVar: "", typing.TypeVarTuple: "*", typing.ParamSpec: "**"}
        declarations = ", ".join(prefixes[type(p)] + p.__name__ for p in parameters)
        arguments = ", ".join(
            f"*{p.__name__}" if isinstance(p, typing.TypeVarTuple) else p.__name__
            for p in getattr(value, "__parameters__", ())
        )
        source = f"type {name}[{declarations}] = __values[0]"
        if arguments:
            source += f"[{arguments}]"
    return rebuild_lazy_definition, (source, name), [value], None, None, set_lazy_values


def _reduce_type_variable(variable: Any) -> Any:
    bound = variable.evaluate_bound and _call_evaluate_function(variable.evaluate_bound)
    constraints = (
        _call_evaluate_function(variable.evaluate_constraints)
        if variable.evaluate_constraints
        else ()
    )
    default = (
        _call_evaluate_function(variable.evaluate_default)
        if variable.has_default()
        else typing.NoDefault
    )
    if variable.__module__ != "typing":  # made by a call, and not by the syntax `class A[T]`
        create = functools.partial(
            typing.TypeVar,
            bound=bound,
            default=default,
            covariant=variable.__covariant__,
            contravariant=variable.__contravariant__,
            infer_variance=variable.__infer_variance__,
        )
        return create, (variable.__name__, *constraints)
    declaration = variable.__name__
    if constraints:
        indexes = range(2, len(constraints) + 2)
        declaration += f": ({', '.join(f'__values[{index}]' for index in indexes)})"
    elif bound is not None:
        declaration += ": __values[0]"
    if variable.has_default():
        declaration += " = __values[1]"
    arguments = f"def function[{declaration}](): pass", "function.__type_params__[0]"
    values = [bound, default, *constraints]
    return rebuild_lazy_definition, arguments, values, None, None, set_lazy_values


def _refers_to_alias(annotation: Any, alias: Any, visited_ids: set[int]) -> bool:
    if annotation is alias:
        return True
    if id(annotation) in visited_ids:
        return False
    visited_ids.add(id(annotation))
    if isinstance(annotation, typing.TypeAliasType):
        parts = [_call_evaluate_function(annotation.evaluate_value)]
    elif isinstance(annotation, list):
        parts = annotation
    else:
        parts = [*typing.get_args(annotation), *filter(None, [typing.get_origin(annotation)])]
    return any(_refers_to_alias(part, alias, visited_ids) for part in parts)


def _reduce_to_name(value: Any) -> Any:
    return type(value), (value.__name__,)


_SPECIAL_REDUCERS: dict[str, Callable[[Any], Any]] = {
    "annotationlib.ForwardRef": lambda reference: (type(reference), (reference.__forward_arg__,)),
    "builtins.code": lambda code: (
        reconstructors.load_code,
        (importlib.util.MAGIC_NUMBER, marshal.dumps(code), len(code.co_freevars)),
    ),
    "builtins.sentinel": _reduce_unless_importable(_reduce_to_name),
    "functools._lru_cache_wrapper": _reduce_unless_importable(_reduce_cached_function),
    "functools.partialmethod": lambda method: (type(method), (method.func,), vars(method)),
    "multiprocessing.process.AuthenticationString": lambda _: (
        reconstructors.get_authentication_key,
        (),
    ),
    "os._Environ": _reduce_environment,
    "random.SystemRandom": lambda generator: (type(generator), ()),
    "typing.NewType": _reduce_unless_importable(
        lambda new_type: (type(new_type), (new_type.__name__, new_type.__supertype__))
    ),
    "typing.ParamSpec": _reduce_unless_importable(_reduce_to_name),
    "typing.TypeAliasType": _reduce_unless_importable(_reduce_type_alias),
    "typing.TypeVar": _reduce_unless_importable(_reduce_type_variable),
    "typing.TypeVarTuple": _reduce_unless_importable(_reduce_to_name),
}
