"""A snapshot: one pickle of a value, and of the script's definitions and globals that it needs."""

import io
import linecache
import os
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any

from spits.bundling.digests import (
    SCALAR_TYPES,
    ChangeDetector,
    combine_digests,
    group_aliased,
    measure_value,
)
from spits.bundling.pickler import DefinitionPickler
from spits.bundling.registry import BindingKey, DefinitionRegistry, use_registry


def list_source_lines(functions: list[types.FunctionType]) -> dict[str, list[str]]:
    """Return, for tracebacks, the lines of the notebook cells that `functions` come from."""
    names = {function.__code__.co_filename for function in functions}
    return {name: linecache.getlines(name) for name in names if not os.path.isfile(name)}


def add_source_lines(source_lines: Mapping[str, list[str]]) -> None:
    for name, lines in source_lines.items():
        if lines:
            linecache.cache[name] = (0, None, lines, name)  # with no time, it is never checked


class Snapshot:
    def __init__(
        self,
        value: Any,
        registry: DefinitionRegistry,
        references: Mapping[int, Any] | None = None,
        with_digests: bool = True,
        list_trailing_values: Callable[[DefinitionPickler], Any] | None = None,
    ) -> None:
        """Pickle `value`.

        `with_digests` lets later snapshots update the bindings of this one. What
        `list_trailing_values` returns is pickled after `value`, and loaded together with it.
        """
        self.pickler = pickler = DefinitionPickler(body := io.BytesIO(), registry, references)
        pickler.dump(value)
        pickler.dump(list_trailing_values(pickler) if list_trailing_values else None)
        pickler.dump(pickler.list_private_generators())
        pickler.clear_memo()
        self._references = references
        digests = self._compute_digests() if with_digests else {}
        global_keys = pickler.get_global_keys()
        header = pickle.dumps((digests, global_keys, list_source_lines(pickler.functions)), 5)
        self.data = b"".join([header, body.getbuffer()])
        self._detector = None
        if with_digests:
            self._detector = ChangeDetector(pickler.binding_readers, self._list_watched_values())

    def is_current(self) -> bool:
        return self._detector is not None and not self._detector.has_changed()

    def _list_watched_values(self) -> list[Any]:
        """Leave out a class's dunder attributes, which are slow to digest and are never mutated."""
        references = self._references or {}
        return [
            value
            for (_, name), value in self.pickler.bindings.items()
            if id(value) not in references
            and not (name.startswith("__") and isinstance(value, dict) and not value)
            and name not in ("__dataclass_fields__", "__dataclass_params__", "__annotations__")
        ]

    def _compute_digests(self) -> dict[BindingKey, bytes]:
        registry, bindings = self.pickler.registry, self.pickler.bindings
        digests = {
            key: combine_digests([pickle.dumps(value, 5)])
            for key, value in bindings.items()
            if type(value) in SCALAR_TYPES
        }
        measurements = {
            key: measure_value(
                value,
                lambda definition: registry.get_owner(definition).token,
                self._references,
                list_objects=True,
            )
            for key, value in bindings.items()
            if key not in digests
        }
        for keys in group_aliased(measurements):
            digest = combine_digests(measurements[key].digest for key in sorted(keys))
            digests |= dict.fromkeys(keys, digest)
        return digests


def load_snapshot(
    data: bytes, registry: DefinitionRegistry, resolve_reference: Callable[[Any], Any] | None
) -> tuple[Any, Any]:
    """Return a snapshot's value and its trailing values, and assign its bindings in `registry`."""
    digests, global_keys, source_lines = pickle.load(stream := io.BytesIO(data))
    add_source_lines(source_lines)
    unpickler = pickle.Unpickler(stream)
    if resolve_reference:
        unpickler.persistent_load = resolve_reference  # type: ignore[method-assign]
    with use_registry(registry, digests):
        value, trailing_values, generators = unpickler.load(), unpickler.load(), unpickler.load()
    registry.clear_outdated_caches()
    if registry.random_streams.is_enabled:
        generators += registry.create_lazy_generators()
    registry.random_streams.add_generators(generators)
    registry.random_streams.set_global_keys(global_keys)
    return value, trailing_values
