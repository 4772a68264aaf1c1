"""Questions about functions and classes: where they can be imported, and which globals they use."""

import builtins
import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

JOB_MODULE_NAME = "__job__"
"""The module name of a job file whose own name is taken or is not an identifier."""

LAZY_IMPORT_TYPES: tuple[type, ...] = (
    (types.LazyImportType,) if hasattr(types, "LazyImportType") else ()
)
"""The proxy that a `lazy import` statement binds, on Python 3.15 and later."""

CACHED_FUNCTION_TYPE: Any = type(functools.cache(len))

FUNCTION_STATE = ("__defaults__", "__kwdefaults__", "__dict__")
"""The attributes of a function that may hold the program's data."""

_DERIVED_CLASS_ATTRIBUTES = frozenset(
    {
        "__annotate__",
        "__annotate_func__",
        "__annotations_cache__",
        "__dict__",
        "__slotnames__",
        "__weakref__",
        "_abc_impl",
    }
)
_GLOBAL_OPERATIONS = frozenset(
    {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
)
_IMMUTABLE_TYPE_FLAG, _HEAP_TYPE_FLAG = 1 << 8, 1 << 9


def is_importable(definition: Any) -> bool:
    """Return True if another process gets `definition` by importing its module and name."""
    module_name = getattr(definition, "__module__", None)
    if module_name == "__main__" or module_name not in sys.modules:
        return False
    value: Any = sys.modules[module_name]
    for name in (getattr(definition, "__qualname__", None) or definition.__name__).split("."):
        value = getattr(value, name, None)
    return value is definition


def is_python_class(cls: type) -> bool:
    """Return False for built-in and extension types, which cannot be rebuilt from attributes."""
    return cls.__flags__ & (_HEAP_TYPE_FLAG | _IMMUTABLE_TYPE_FLAG) == _HEAP_TYPE_FLAG


def is_pickled_by_value(value: Any) -> bool:
    """Return True for a function or class that another process cannot import."""
    if isinstance(value, type):
        return is_python_class(value) and not is_importable(value)
    return type(value) is types.FunctionType and not is_importable(value)


def find_owning_module(namespace: dict[str, Any]) -> types.ModuleType | None:
    """Return the module whose globals are `namespace`, if another process can import it."""
    name = namespace.get("__name__", "__main__")
    module = sys.modules.get(name)
    if name == "__main__" or getattr(module, "__dict__", None) is not namespace:
        return None
    spec = namespace.get("__spec__")
    # A module that starts a run while it is imported would start another in each slot.
    if spec is None or getattr(spec, "_initializing", False):
        return None
    return module if _can_find_module(name.partition(".")[0], tuple(sys.path)) else None


@functools.lru_cache(maxsize=256)
def _can_find_module(name: str, search_path: tuple[str, ...]) -> bool:
    """Return True if the module `name` can be imported.

    `search_path` is sys.path, on which the cached answer depends.
    """
    return name == JOB_MODULE_NAME or any(f.find_spec(name, None) for f in sys.meta_path)


def iter_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code`, and the code of the functions and classes nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from iter_code_objects(constant)


@functools.lru_cache(maxsize=4096)
def list_global_names(code: types.CodeType) -> tuple[str, ...]:
    """Return the globals that `code` reads, assigns or deletes, in order of first use."""
    return _list_operands(code, _GLOBAL_OPERATIONS)


@functools.lru_cache(maxsize=4096)
def list_assigned_globals(code: types.CodeType) -> tuple[str, ...]:
    return _list_operands(code, frozenset({"STORE_GLOBAL"}))


@functools.lru_cache(maxsize=4096)
def list_imported_names(code: types.CodeType) -> tuple[str, ...]:
    return _list_operands(code, frozenset({"IMPORT_NAME"}))


@functools.lru_cache(maxsize=4096)
def assigns_free_variables(code: types.CodeType) -> bool:
    """Return True if `code` assigns a `nonlocal` variable."""
    assigned = (
        instruction.argval
        for nested in iter_code_objects(code)
        for instruction in dis.get_instructions(nested)
        if instruction.opname == "STORE_DEREF"
    )
    return not set(code.co_freevars).isdisjoint(assigned)


def list_identifiers(code: types.CodeType) -> set[str]:
    """Return every global, attribute and module name in `code`."""
    return {name for nested in iter_code_objects(code) for name in nested.co_names}


def reads_own_module(code: types.CodeType) -> bool:
    """Return True if `code` has `sys.modules[__name__]` or names the module `__main__`."""
    identifiers = list_identifiers(code)
    if "modules" not in identifiers:
        return "__main__" in identifiers
    return "__name__" in list_global_names(code) or "__main__" in code.co_consts


def list_reachable_names(function: Any) -> set[str]:
    """Return the names of the bindings that a call of a by-value `function` may read."""
    names, visited_ids, pending = set[str](), set[int](), [function]
    while pending:
        if id(value := pending.pop()) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, CACHED_FUNCTION_TYPE | staticmethod | classmethod):
            pending.append(value.__wrapped__)
        elif isinstance(value, property):
            pending.append(value.fget)
        elif not is_pickled_by_value(value):
            pending += [type(value)] if is_pickled_by_value(type(value)) else []
        elif isinstance(value, type):
            pending += [*vars(value).values(), *value.__bases__]
        else:
            names |= list_identifiers(value.__code__)
            pending += map(value.__globals__.get, list_global_names(value.__code__))
            for cell in value.__closure__ or ():
                names |= read_cell(cell).keys()
                pending += read_cell(cell).values()
    return names


def _list_operands(code: types.CodeType, operations: frozenset[str]) -> tuple[str, ...]:
    names = (
        instruction.argval
        for nested in iter_code_objects(code)
        if nested.co_names
        for instruction in dis.get_instructions(nested)
        if instruction.opname in operations
    )
    return tuple(dict.fromkeys(names))


class FailedLazyImport:
    """Unpickles to a lazy import that raises the same error when it is used."""

    def __init__(self, error: ImportError) -> None:
        self._arguments = isinstance(error, ModuleNotFoundError), str(error), error.name

    def __reduce__(self) -> tuple[Any, ...]:
        return create_failing_import, self._arguments


def create_failing_import(is_missing: bool, message: str, module_name: str | None) -> Any:
    """Stored pickles name this function."""

    def raise_error(*_: Any, **__: Any) -> None:
        raise (ModuleNotFoundError if is_missing else ImportError)(message, name=module_name)

    if not LAZY_IMPORT_TYPES:  # stored by a later Python version
        return None
    namespace = {
        "__name__": "__main__",
        "__builtins__": vars(builtins) | {"__import__": raise_error},
    }
    exec("lazy import unavailable_module", namespace)
    return namespace["unavailable_module"]


def read_globals(namespace: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Return the values of those `names` that are bound, with lazy imports resolved.

    A lazy import that fails is an error only for code that reaches it.
    """
    values = {}
    for name in names:
        if name not in namespace:
            continue
        value = namespace[name]
        if isinstance(value, LAZY_IMPORT_TYPES):
            try:
                value = value.resolve()  # type: ignore[attr-defined]
            except ImportError as error:
                value = FailedLazyImport(error)
        values[name] = value
    return values


def get_used_globals(function: types.FunctionType) -> dict[str, Any]:
    values = read_globals(function.__globals__, list_global_names(function.__code__))
    return {name: value for name, value in values.items() if type(value) is not FailedLazyImport}


def list_used_submodules(code: types.CodeType, values: list[Any]) -> list[str]:
    """Return submodules that `code` reaches as attributes of packages among `values`.

    `import xml.dom` binds only `xml`, and importing `xml` elsewhere does not load `xml.dom`.
    """
    prefixes = tuple(
        f"{value.__name__}."
        for value in values
        if isinstance(value, types.ModuleType) and "__path__" in vars(value)
    )
    if not prefixes:
        return []
    identifiers = list_identifiers(code)
    module_names = [*sys.modules, *getattr(sys, "lazy_modules", ())]
    return [
        name
        for prefix in prefixes
        for name in module_names
        if name.startswith(prefix) and identifiers.issuperset(name.removeprefix(prefix).split("."))
    ]


def read_cell(cell: types.CellType) -> dict[str, Any]:
    """Return a closure cell's binding as a mapping, which is empty if the cell is."""
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:
        return {}


def list_class_attributes(cls: type) -> dict[str, Any]:
    """Return the attributes of `cls`, without those that Python derives from the others."""
    return {
        name: value
        for name, value in vars(cls).items()
        if name not in _DERIVED_CLASS_ATTRIBUTES and type(value) is not types.MemberDescriptorType
    }


@functools.cache
def create_stub_code(free_variable_count: int) -> types.CodeType:
    """Return code that raises, in place of stored bytecode of another Python version."""
    message = "This function was stored by another Python version, whose bytecode cannot run here."
    variables = "".join(f"v{index}, " for index in range(free_variable_count))
    statement = f"raise TypeError({message!r})"
    source = f"lambda {variables}: lambda *_, **__: exec({statement!r}, {{}}) or ({variables})"
    *_, code = iter_code_objects(compile(source, "<stored function>", "eval"))
    return code


def is_singledispatch(value: Any) -> bool:
    return (
        type(value) is types.FunctionType
        and value.__code__.co_qualname == "singledispatch.<locals>.wrapper"
    )
