"""Quick digests of values, to tell whether a binding has changed.

They hash a pickle, so equal values may differ, as sets of strings do between processes. That costs
only a needless copy. `fingerprint.py` has slower digests that are equal for equal values.
"""

import enum
import hashlib
import io
import operator
import pickle
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import cloudpickle
from zlib_ng.zlib_ng import adler32, crc32

from spits.bundling.introspection import (
    FUNCTION_STATE,
    is_pickled_by_value,
    is_singledispatch,
    list_class_attributes,
    read_cell,
)
from spits.bundling.special_objects import find_special_reducer

SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})

_IMMUTABLE_TYPES = (
    *SCALAR_TYPES,
    enum.Enum,
    type,
    types.BuiltinFunctionType,
    types.CodeType,
    types.FunctionType,
    types.ModuleType,
)
_VALUE_TYPE_MODULES = frozenset({"annotationlib", "dataclasses", "pathlib", "types", "typing"})


class SizeLimitError(Exception):
    pass


@dataclass
class Measurement:
    digest: bytes = b""
    size_bytes: int = 0
    buffer_digest: int = 0
    """Of the arrays' memory alone, which is equal for equal arrays in any process."""
    error: Exception | None = None
    """Why the value cannot be pickled."""
    mutable_objects: dict[int, Any] = field(default_factory=dict)
    """By `id`: the parts whose identity matters."""
    has_sets: bool = False
    strings: set[str] = field(default_factory=set)


class _DigestWriter:
    def __init__(self, measurement: Measurement, max_bytes: float) -> None:
        self.hash = hashlib.sha256()
        self._measurement = measurement
        self._remaining_bytes = max_bytes

    def write(self, data: Any) -> None:
        self._measurement.size_bytes += (size := memoryview(data).nbytes)
        self._remaining_bytes -= size
        if self._remaining_bytes < 0:
            raise SizeLimitError
        self.hash.update(data)

    def add_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Add a large buffer to the digest.

        Two checksums are several times as fast as SHA-256.
        """
        measurement, memory = self._measurement, buffer.raw()
        measurement.size_bytes += memory.nbytes
        measurement.buffer_digest = crc32(memory, measurement.buffer_digest)
        self.hash.update(b"%d %d" % (measurement.buffer_digest, adler32(memory)))
        return False


class _DigestPickler(cloudpickle.Pickler):  # type: ignore[misc]
    identify: Callable[[Any], Any]

    def reducer_override(self, value: Any) -> Any:
        if is_pickled_by_value(value):
            return tuple, (), self.identify(value)
        if isinstance(value, types.CodeType):
            return tuple, (), (value.co_code, value.co_consts, value.co_names)
        if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
            # cloudpickle would replace a file that is open for reading by its content.
            raise TypeError(f"cannot pickle {type(value).__name__!r} object")
        if reducer := find_special_reducer(value):
            return reducer(value)
        return super().reducer_override(value)


def describe_definition(definition: Any) -> Any:
    """Return the content of a by-value function or class, which is the same in each process."""
    if isinstance(definition, type):
        return definition.__qualname__, definition.__bases__, list_class_attributes(definition)
    if is_singledispatch(definition):
        return dict(definition.registry)
    state = [getattr(definition, name) for name in FUNCTION_STATE]
    return definition.__code__, state, [read_cell(cell) for cell in definition.__closure__ or ()]


def measure_value(
    value: Any,
    identify: Callable[[Any], Any] = describe_definition,
    references: Mapping[int, Any] | None = None,
    max_bytes: float = float("inf"),
    list_objects: bool = False,
) -> Measurement:
    """Digest `value`, with each by-value definition replaced by what `identify` returns for it.

    `references` are persistent ids by `id`. `max_bytes` bounds the pickle, without its arrays.
    """
    measurement = Measurement()
    writer = _DigestWriter(measurement, max_bytes)
    pickler = _DigestPickler(writer, 5, writer.add_buffer)
    pickler.identify = identify
    if references:
        pickler.persistent_id = lambda part: references.get(id(part))
    try:
        pickler.dump(value)
    except Exception as error:
        measurement.error = error
        return measurement
    measurement.digest = writer.hash.digest()[:16]
    if list_objects:
        memo = pickler.memo.copy()
        measurement.mutable_objects = {
            identity: part for identity, (_, part) in memo.items() if has_identity(part)
        }
        measurement.has_sets = any(isinstance(part, set | frozenset) for _, part in memo.values())
        measurement.strings = {part for _, part in memo.values() if type(part) is str}
    return measurement


def is_immutable(value: Any) -> bool:
    """Definitions count as immutable, because their own bindings are tracked separately."""
    if type(value) in (tuple, frozenset):
        return all(map(is_immutable, value))
    return isinstance(value, _IMMUTABLE_TYPES)


def has_identity(value: Any) -> bool:
    """Return True if a program could tell `value` from a copy of it."""
    if isinstance(value, (*_IMMUTABLE_TYPES, tuple, frozenset)):
        return False
    cls = type(value)
    if cls is types.SimpleNamespace:
        return True
    is_dtype = cls.__module__ == "numpy.dtypes"
    return not is_dtype and cls.__module__.partition(".")[0] not in _VALUE_TYPE_MODULES


def group_aliased[Key: Hashable](measurements: Mapping[Key, Measurement]) -> list[list[Key]]:
    """Group the keys whose values share a mutable object. A group must be copied as a whole."""
    groups = {key: [key] for key in measurements}
    first_keys: dict[int, Key] = {}
    for key, measurement in measurements.items():
        for identity in measurement.mutable_objects.keys() & first_keys.keys():
            group, other_group = groups[first_keys[identity]], groups[key]
            if group is not other_group:
                group += other_group
                groups |= dict.fromkeys(other_group, group)
        first_keys |= dict.fromkeys(measurement.mutable_objects, key)
    return list({id(group): group for group in groups.values()}.values())


def combine_digests(digests: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(digests)).digest()[:16]


class ChangeDetector:
    """Tells whether any of some bindings was reassigned, or any of some values was mutated."""

    def __init__(
        self,
        readers: Sequence[Callable[[], Iterable[Any]]],
        values: list[Any],
        by_content: bool = False,
    ) -> None:
        """Each of `readers` returns the present values of some bindings.

        With `by_content`, a by-value definition among `values` counts with its own bindings.
        """
        self._readers = readers
        self._identify = describe_definition if by_content else id
        self._bound_values = self._read_bindings()
        self._mutable_values = [
            value
            for value in values
            if not is_immutable(value) or (by_content and is_pickled_by_value(value))
        ]
        self._digest = self._compute_digest()

    def has_changed(self) -> bool:
        bound_values = self._read_bindings()
        return (
            len(bound_values) != len(self._bound_values)
            or not all(map(operator.is_, bound_values, self._bound_values, strict=True))
            or self._compute_digest() != self._digest
        )

    def _read_bindings(self) -> list[Any]:
        return list(chain.from_iterable(map(operator.call, self._readers)))

    def _compute_digest(self) -> bytes:
        if not self._mutable_values:
            return b""
        return measure_value(self._mutable_values, self._identify).digest
