"""Pickles tasks, calls and results that hold a script's functions or classes.

Each such definition is a snapshot of its own, which is made once and reused while it is current.
The value refers to it as an out-of-band buffer, so a batch holds one copy.
"""

import enum
import hashlib
import operator
import pickle
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from spits.bundling.pickler import DefinitionPickler, Reduction
from spits.bundling.reconstructors import get_definition
from spits.bundling.registry import DefinitionRegistry, get_registry
from spits.bundling.snapshot import Snapshot, load_snapshot

_MAX_CACHED_SNAPSHOTS = 64


class CapturedValue:
    """Unpickles to `value`, whose random generators then give each task its own stream."""

    def __init__(self, value: Any, keeps_identity: bool = True) -> None:
        """With `keeps_identity`, a slot keeps what a closure changes in its own variables."""
        self.value, self.keeps_identity = value, keeps_identity

    def __reduce__(self) -> tuple[Any, ...]:
        """For plain pickle, whose output a codec keeps only if it holds no generator."""
        return operator.getitem, ((self.value,), 0)


class _CachedSnapshot(NamedTuple):
    root: Any
    data: bytes
    is_current: Callable[[], bool]


class SnapshotCache:
    """The snapshots that one process has lately made or loaded."""

    def __init__(
        self,
        registry: DefinitionRegistry,
        references: Mapping[int, Any] | None,
        resolve_reference: Callable[[Any], Any] | None,
    ) -> None:
        self.registry = registry
        self._references = references
        self._resolve_reference = resolve_reference
        self._sent: OrderedDict[Any, _CachedSnapshot] = OrderedDict()
        self._loaded: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()

    def clear(self) -> None:
        self._sent.clear()

    def reduce_to_snapshot(self, key: Any, root: Any, token: str | None) -> tuple[Any, ...]:
        """Return a reduction that loads `root`. `key` identifies it for as long as it lives."""
        cached = self._sent.get(key)
        if cached is None or not cached.is_current():
            snapshot = Snapshot(root, self.registry, self._references)
            data = hashlib.sha256(snapshot.data).digest()[:16] + snapshot.data
            cached = _CachedSnapshot(root, data, snapshot.is_current)
        _add_recent(self._sent, key, cached)
        return load_definition, (token, pickle.PickleBuffer(cached.data))

    def get_validator(self, definition: Any) -> Callable[[], bool]:
        """Return a function that tells whether the latest snapshot of `definition` is current."""
        cached = self._sent.get(id(definition))
        return cached.is_current if cached else lambda: True

    def holds_buffer(self, data: Any) -> bool:
        return any(data is cached.data for cached in reversed(self._sent.values()))

    def load_definition(self, token: str | None, data: Any) -> Any:
        owner = self.registry.find_by_token(token) if token else None
        if owner and not owner.is_copy:
            return owner.get_target()
        snapshot_id = bytes(data[:16])
        root, overwrite_count = self._loaded.get(snapshot_id, (None, -1))
        if overwrite_count != self.registry.overwrite_count:
            root = load_snapshot(data[16:], self.registry, self._resolve_reference)[0]
            if token:  # a result that holds it goes back with the same bytes
                _add_recent(self._sent, id(root), _CachedSnapshot(root, bytes(data), lambda: True))
        _add_recent(self._loaded, snapshot_id, (root, self.registry.overwrite_count))
        return root


def _add_recent[Key, Value](cache: OrderedDict[Key, Value], key: Key, value: Value) -> None:
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > _MAX_CACHED_SNAPSHOTS:
        cache.popitem(last=False)


def load_definition(token: str | None, data: Any) -> Any:
    """Stored pickles name this function, for which a codec substitutes its cache's method."""
    return SnapshotCache(get_registry(), None, None).load_definition(token, data)


def register_captured(value: Any, generators: list[Any], global_keys: Any) -> Any:
    """Stored pickles name this function."""
    streams = get_registry().random_streams
    streams.add_generators(generators)
    streams.set_global_keys(global_keys)
    return value


class _Deferred:
    """Is pickled as what `get_value` returns once the pickler reaches it."""

    def __init__(self, get_value: Callable[[], Any]) -> None:
        self._get_value = get_value

    def __reduce__(self) -> tuple[Any, ...]:
        value = self._get_value()
        return type(value), (value,)


class ValuePickler(DefinitionPickler):
    snapshots: SnapshotCache
    class_names: Mapping[int, str]
    """By `id`: the job's own classes, which every process of the run has."""
    name_class: Callable[[str], Any]
    """Stored pickles name this function in place of such a class."""
    sends_tokens = False
    """Whether a copy goes back to its origin as its token alone, which no journal can hold."""
    held_classes: dict[int, type]
    """With `sends_tokens`, keeps the originals alive for the results that name them."""

    _capture_depth = 0
    _called_function: Any = None

    def reset(self) -> None:
        """Forget the last value."""
        self.clear_memo()
        self.module_names.clear()
        self._called_function = None
        if self.functions or self.generators or self.paths:
            self._clear_records()

    def reducer_override(self, value: Any) -> Any:
        if value is self.name_class or value is load_definition or value is register_captured:
            return NotImplemented
        if id(value) in self.class_names:
            return self.reduce_class(value)
        if type(value) is CapturedValue:
            if value.keeps_identity:
                self._called_function = value.value
            return self._reduce_captured(value.value)
        return super().reducer_override(value)

    def add_generator(self, generator: Any) -> None:
        if self._capture_depth:  # one among a task's arguments keeps its state
            super().add_generator(generator)

    def reduce_class(self, cls: type) -> Any:
        if self.sends_tokens:  # the caller may change its attributes between two calls
            self.held_classes[id(cls)] = cls
        elif name := self.class_names.get(id(cls)):
            return self.name_class, (name,)
        return self._reduce_definition(cls)

    def reduce_dispatcher(self, function: Any) -> Any:
        return self._reduce_definition(function)

    def reduce_marker(self, marker: object) -> Any:
        """Reduce a sentinel without registering a new one.

        The registry would keep every task's own `object()` for ever.
        """
        return super().reduce_marker(marker) if self.registry.find_owner(marker) else NotImplemented

    def reduce_enum_member(self, member: enum.Enum) -> Any:
        return NotImplemented

    def reduce_function(self, function: types.FunctionType, has_identity: bool = True) -> Any:
        """Reduce a by-value function.

        A closure is pickled inline, as it may share objects with the rest of the value.
        """
        if "<" not in function.__qualname__ or function is self._called_function:
            return self._reduce_definition(function)
        make, arguments, state, *rest = super().reduce_function(function, has_identity=False)
        return make, arguments, Reduction(*self._reduce_captured(state)), *rest

    def reduce_function_globals(self, function: types.FunctionType) -> tuple[Any, Any]:
        code, namespace = function.__code__, function.__globals__
        target, used_globals = super().reduce_function_globals(function)
        if used_globals is None:
            return target, None
        # A function without a closure stands for all that have this code, and has the same globals.
        cells = tuple(types.CellType() for _ in code.co_freevars)
        template = types.FunctionType(code, namespace, closure=cells or None)
        return target, Reduction(
            *self.snapshots.reduce_to_snapshot((code, id(namespace)), template, None)
        )

    def _reduce_definition(self, definition: Any) -> Any:
        owner = self.registry.get_owner(definition)
        if owner.is_copy and self.sends_tokens and isinstance(definition, type):
            return get_definition, (owner.token,)
        return self.snapshots.reduce_to_snapshot(id(definition), definition, owner.token)

    def _reduce_captured(self, value: Any) -> tuple[Any, ...]:
        """Reduce a CapturedValue together with the random generators in it.

        Pickle visits the arguments in order, so the generators are known after `value`.
        """
        self._capture_depth += 1

        def list_generators() -> list[Any]:
            self._capture_depth -= 1
            return self.list_private_generators()

        return register_captured, (
            value,
            _Deferred(list_generators),
            _Deferred(self.get_global_keys),
        )
