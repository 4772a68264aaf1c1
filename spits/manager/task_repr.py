"""Formats an encoded task without unpickling its objects, whose code may crash or hang."""

import functools
import io
import pickle
from typing import Any

from spits.error_info import format_task
from spits.serialization import EncodedValue

_INERT_TYPES = {("builtins", name) for name in ("complex", "frozenset", "range", "set", "slice")}


class _Placeholder:
    """A substitute for any class, function or object, whose repr shows its arguments and state."""

    def __new__(cls, *arguments: Any, **_: Any) -> Any:
        placeholder = object.__new__(cls)
        vars(placeholder)["parts"] = list(arguments)
        return placeholder

    parts: list[Any]

    def __call__(self, *arguments: Any) -> Any:
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.parts.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts.append((key, value))

    def extend(self, items: Any) -> None:
        self.parts += items

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.parts))})"


@functools.lru_cache(maxsize=256)
def _create_placeholder_class(name: str) -> type:
    return type(name, (_Placeholder,), {})


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _INERT_TYPES:
            return super().find_class(module, name)
        if name in ("resolve_job_class", "job_class"):
            return _create_placeholder_class
        if name in ("load_definition", "get_definition"):
            return lambda *_: _create_placeholder_class("object")
        return _create_placeholder_class("Input" if name == "locate" else name)


def format_encoded_task(encoded_task: EncodedValue) -> str:
    if type(encoded_task) is list:
        return format_encoded_task(encoded_task[1])
    if type(encoded_task) not in (bytes, tuple):
        return repr(encoded_task)
    data, *buffers = (encoded_task,) if type(encoded_task) is bytes else encoded_task
    return format_task(_InertUnpickler(io.BytesIO(data), buffers=buffers).load)
