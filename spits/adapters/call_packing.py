"""An Executor's call as a task: the caller's context, the arguments, and the function.

A plain function is packed once and reused while it is current. Any other callable is packed with
its arguments, with which it may share objects.
"""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

from spits.adapters.call_context import ContextApplier, ContextTracker, InitialState
from spits.bundling.bundle import Bundle
from spits.bundling.digests import SCALAR_TYPES
from spits.bundling.introspection import assigns_free_variables, read_cell
from spits.bundling.value_pickler import CapturedValue
from spits.serialization import Codec, EncodedValue

_MAX_CACHED_FUNCTIONS = 16


class _EncodedFunction(NamedTuple):
    function: Any
    encoded: EncodedValue
    size: int
    module_names: list[str]
    is_current: Callable[[], bool]


class CallPacker:
    def __init__(self, bundle: Bundle, codec: Codec) -> None:
        self._codec = codec
        self._context = ContextTracker(bundle, codec)
        self._functions: dict[int, _EncodedFunction] = {}
        self._last_function: _EncodedFunction | None = None
        self._last_callable: Any = None
        self._last_context = b""

    def pack_call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_repeat: bool
    ) -> tuple[EncodedValue, int]:
        """Return the task and its size. With `is_repeat`, the function and context are reused."""
        last = self._last_function
        if is_repeat and last and last.function is function:
            encoded, size = self._codec.encode_value((function.__name__, args, kwargs))
            if set(last.module_names).issuperset(self._context.list_used_modules(encoded)):
                return [self._last_context, encoded, last.encoded], size
        if self._context.add_new_modules():
            self._functions.clear()
        task, size, module_names = self._pack_parts(function, args, kwargs)
        if module_names and self._context.refresh_modules(module_names):
            self._functions.clear()
            task, size, _ = self._pack_parts(function, args, kwargs)
        self._last_context = self._context.get_context()
        return [self._last_context, *task], size

    def _pack_parts(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[EncodedValue], int, list[str]]:
        # A snapshot is wasted on a lambda that is made for one call.
        is_inline = function is not self._last_callable and self._is_stateless_closure(function)
        # Only a function, so that the object of a bound method is released after its call.
        self._last_callable = function if type(function) is types.FunctionType else None
        self._last_function = cached = None if is_inline else self._pack_function(function)
        # The name of a function that is packed separately appears in error messages.
        call = function.__name__ if cached else CapturedValue(function, not is_inline), args, kwargs
        # Arguments may hold a CapturedValue too, as joblib's do.
        encoded, size = self._codec.encode_value(call, is_call=True)
        module_names = self._context.list_used_modules(encoded)
        if cached is None:
            return [encoded, None], size, module_names
        all_names = list(dict.fromkeys([*cached.module_names, *module_names]))
        return [encoded, cached.encoded], size + cached.size, all_names

    def _is_stateless_closure(self, function: Any) -> bool:
        if type(function) is not types.FunctionType or "<" not in function.__qualname__:
            return False
        cells = function.__closure__ or ()
        values = [value for cell in cells for value in read_cell(cell).values()]
        values += function.__defaults__ or ()
        return (
            SCALAR_TYPES.issuperset(map(type, values))
            and not (function.__kwdefaults__ or vars(function))
            and not (cells and assigns_free_variables(function.__code__))
            and not any(map(self._codec.registry.find_owner, cells))  # shared with an initializer
        )

    def _pack_function(self, function: Any) -> _EncodedFunction | None:
        is_builtin = type(function) is types.BuiltinFunctionType
        is_module_builtin = is_builtin and isinstance(function.__self__, types.ModuleType)
        if not (is_module_builtin or type(function) is types.FunctionType):
            return None
        cached = self._functions.get(id(function))
        if cached is None or not cached.is_current():
            encoded, size = self._codec.encode_value(CapturedValue(function), is_call=True)
            is_current = self._codec.snapshots.get_validator(function)
            module_names = self._context.list_used_modules(encoded)
            cached = _EncodedFunction(function, encoded, size, module_names, is_current)
            if len(self._functions) >= _MAX_CACHED_FUNCTIONS:
                self._functions.clear()
            self._functions[id(function)] = cached
        return cached


class CallUnpacker:
    def __init__(self, codec: Codec, initial_state: InitialState) -> None:
        self._codec = codec
        self._context = ContextApplier(codec, initial_state)
        self._encoded_function: EncodedValue = None
        self._function: Any = None
        self._overwrite_count = -1

    def unpack_call(self, task: list[EncodedValue]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        context, encoded_call, encoded_function = task
        self._context.apply_context(context)
        registry = self._codec.registry
        is_loaded = encoded_function is None or (
            encoded_function == self._encoded_function
            and registry.overwrite_count == self._overwrite_count
        )
        if not is_loaded:
            self._function = self._codec.decode_value(encoded_function)
            self._encoded_function, self._overwrite_count = (
                encoded_function,
                registry.overwrite_count,
            )
        function, args, kwargs = self._codec.decode_value(encoded_call)
        return function if encoded_function is None else self._function, args, kwargs
