"""The identity of by-value definitions across processes.

A function or class of a script cannot be imported by a slot, so it is pickled by value. Each such
definition, each closure cell and each namespace of globals is an *owner* of named bindings, and has
a token. A process rebuilds an owner once per token, so all of a script's functions share one set
of globals, and a definition that returns to its origin is the original again.

A binding arrives with a digest of the sender's value. The receiver assigns it only if that digest
is new, so a value that a slot has set stays until the caller changes the same binding.
"""

import contextlib
import itertools
import os
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from spits.bundling.introspection import (
    CACHED_FUNCTION_TYPE,
    list_assigned_globals,
    list_reachable_names,
    read_cell,
)
from spits.bundling.random_streams import (
    GeneratorKeys,
    RandomStreams,
    call_generator_factories,
    find_generators,
)

MAIN_TOKEN = "__main__"

type BindingKey = tuple[str, str]
"""An owner's token, and a name in that owner."""

_MISSING = object()
_UNBOUND_DIGEST = b"unbound"


class Owner:
    """A function, class, closure cell or namespace, as one registry knows it."""

    def __init__(self, token: str, get_target: Callable[[], Any], is_copy: bool) -> None:
        self.token = token
        self.get_target = get_target
        self.is_copy = is_copy
        """Whether it was rebuilt here. An original never takes bindings from a pickle."""
        self.is_initialized = not is_copy
        self.digests: dict[str, bytes | None] = {}
        """Of each binding, as the sender last had it."""
        self.pinned_names: set[str] = set()
        """Bindings that an initializer has assigned, and that no pickle overwrites."""
        self.assigned_names: set[str] = set()
        """Of a namespace: the globals that its pickled functions assign."""
        self.cells: list[Owner] = []
        """Keeps a function's cells registered, as they cannot be weakly referenced."""


class DefinitionRegistry:
    def __init__(self, main_namespace: dict[str, Any] | None = None, is_copy: bool = False) -> None:
        """`main_namespace` holds the script's globals: the originals, or with `is_copy` a copy."""
        self.random_streams = RandomStreams()
        self.generator_keys = GeneratorKeys()
        self.overwrite_count = 0
        """Rises whenever a pickle replaces a binding, which outdates earlier pickles."""
        self.has_markers = False
        """Whether a plain `object()` has a token."""
        self._overwritten_names: set[str] = set()
        self._token_prefix = os.urandom(6).hex()
        self._token_numbers = itertools.count()
        self._by_token: weakref.WeakValueDictionary[str, Owner] = weakref.WeakValueDictionary()
        self._by_id: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()
        self._live_owners: dict[str, Owner] = {}
        if main_namespace is not None:
            self._add_owner(MAIN_TOKEN, main_namespace, is_copy)

    def find_owner(self, target: Any) -> Owner | None:
        owner = self._by_id.get(id(target))
        return owner if owner and owner.get_target() is target else None

    def find_by_token(self, token: str) -> Owner | None:
        return self._by_token.get(token)

    def get_owner(self, target: Any) -> Owner:
        """Return the owner of `target`, and register `target` as an original if it is new."""
        return self.find_owner(target) or self._add_owner(
            f"{self._token_prefix}{next(self._token_numbers):x}", target, is_copy=False
        )

    def get_or_create(self, token: str | None, create: Callable[[], Any]) -> Any:
        """Return the definition with `token`. Without a token it has no lasting identity."""
        if token is None:
            return create()
        if owner := self._by_token.get(token):
            return owner.get_target()
        self._add_owner(token, target := create(), is_copy=True)
        return target

    def find_script_definition(self, module_name: str, qualified_name: str) -> Any:
        """In the process that runs the script, return its current definition of that name."""
        main = self._by_token.get(MAIN_TOKEN)
        if module_name != "__main__" or main is None or main.is_copy:
            return None
        name, *attributes = qualified_name.split(".")
        value = main.get_target().get(name)
        for attribute in attributes:
            value = getattr(value, attribute, None)
        own_name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
        return value if own_name == qualified_name else None

    def assign_bindings(
        self,
        target: Any,
        values: Mapping[str, Any],
        current: Mapping[str, Any],
        assign: Callable[[str, Any], None],
    ) -> None:
        """Assign those `values` that `target` lacks, or that the sender has changed."""
        owner = self.find_owner(target)
        if owner is None or not owner.is_copy:
            return
        for name, value in values.items():
            digest = _loading.digests.get((owner.token, name))
            last_digest = owner.digests.get(name)
            if not owner.is_initialized or name not in current:
                assign(name, value)
                is_new_attribute = owner.is_initialized and isinstance(target, type)
                if is_new_attribute or last_digest == _UNBOUND_DIGEST:
                    self._record_overwrite(name)
            elif digest and last_digest and digest != last_digest:
                if name not in owner.pinned_names:
                    assign(name, value)
                self._record_overwrite(name)
            owner.digests[name] = digest or last_digest
        owner.is_initialized = True

    def delete_bindings(
        self, target: Any, unbound_names: Iterable[str], delete: Callable[[str], Any]
    ) -> None:
        """Delete those of the sender's `unbound_names` that an earlier pickle has assigned."""
        owner = self.find_owner(target)
        if owner is None or not owner.is_copy or not _loading.digests:
            return
        for name in unbound_names:
            if owner.digests.get(name) not in (None, _UNBOUND_DIGEST):
                if name not in owner.pinned_names:
                    with contextlib.suppress(KeyError, AttributeError):  # a task has deleted it
                        delete(name)
                self._record_overwrite(name)
            owner.digests[name] = _UNBOUND_DIGEST

    def clear_outdated_caches(self) -> None:
        """Clear each `functools.cache` whose function reads a binding that a pickle has replaced.

        The sender's call of `cache_clear()` after such a change leaves no trace that could be sent.
        """
        names, self._overwritten_names = self._overwritten_names, set()
        for owner in [*self._live_owners.values()] if names else ():
            target = owner.get_target()
            is_cache = owner.is_copy and isinstance(target, CACHED_FUNCTION_TYPE)
            if is_cache and names & list_reachable_names(target):
                target.cache_clear()

    def _record_overwrite(self, name: str) -> None:
        self.overwrite_count += 1
        self._overwritten_names.add(name)

    def list_namespaces(self) -> list[dict[str, Any]]:
        """Return the copies of script globals."""
        targets = [owner.get_target() for owner in [*self._live_owners.values()] if owner.is_copy]
        return [target for target in targets if type(target) is dict]

    def create_lazy_generators(self) -> list[Any]:
        """Create and return the generators that the script would create on their first use."""
        generators = []
        for namespace in self.list_namespaces():
            if call_generator_factories(namespace.values()):
                generators += find_generators(namespace.values())
        return generators

    def list_bindings(self) -> dict[tuple[Owner, str], Any]:
        """Return the current value of every binding of the copied namespaces, classes and cells."""
        bindings: dict[tuple[Owner, str], Any] = {}
        for owner in [*self._by_token.values()]:
            target = owner.get_target()
            if not owner.is_copy or not isinstance(target, dict | type | types.CellType):
                continue
            if isinstance(target, types.CellType):
                values: Mapping[str, Any] = read_cell(target)
            else:
                values = target if type(target) is dict else vars(target)
            bindings |= {(owner, name): value for name, value in values.items()}
        return bindings

    @contextlib.contextmanager
    def pin_assignments(self, function: Any, arguments: tuple[Any, ...]) -> Iterator[None]:
        """Protect the bindings that the enclosed call of `function` assigns from later pickles.

        Assigning the value that a global already has cannot be observed, so that is inferred.
        """
        code = getattr(getattr(function, "func", function), "__code__", None)
        assigned_names = list_assigned_globals(code) if code else ()
        argument_ids = {id(argument) for argument in arguments if _is_shared_object(argument)}
        before = self.list_bindings()
        yield
        for (owner, name), value in self.list_bindings().items():
            is_global = type(owner.get_target()) is dict
            is_inferred = (is_global and name in assigned_names) or id(value) in argument_ids
            if is_inferred or value is not before.get((owner, name), _MISSING):
                owner.pinned_names.add(name)

    def _add_owner(self, token: str, target: Any, is_copy: bool) -> Owner:
        live_owners = self._live_owners
        get_target: Callable[[], Any]
        if not type(target).__weakrefoffset__:
            get_target = itertools.repeat(target).__next__
        else:
            get_target = weakref.ref(target, lambda _: live_owners.pop(token, None))
        self.has_markers |= type(target) is object
        owner = Owner(token, get_target, is_copy)
        owner.is_initialized |= isinstance(target, dict)
        self._by_token[token] = self._by_id[id(target)] = owner
        if not isinstance(target, types.CellType):
            live_owners[token] = owner
        elif is_copy:
            _loading.new_cells.append(owner)
        return owner

    def attach_cells(self, function: types.FunctionType) -> None:
        """Keep the cells of `function` registered for as long as it lives."""
        self.get_owner(function).cells = [self.get_owner(c) for c in function.__closure__ or ()]


def _is_shared_object(value: Any) -> bool:
    return type(value).__module__.startswith("multiprocessing.")


class _LoadingState(threading.local):
    def __init__(self) -> None:
        self.registry: DefinitionRegistry | None = None
        self.digests: Mapping[BindingKey, bytes] = {}
        """Of the bindings in the pickle that is being loaded."""
        self.new_cells: list[Owner] = []
        """Keeps cells registered until the functions that hold them exist."""


_loading = _LoadingState()
_default_registry = DefinitionRegistry()
"""For a pickle that is loaded outside any run, by `pickle.load`."""


class use_registry:
    """Make the pickles that this thread loads resolve their definitions in `registry`."""

    def __init__(
        self, registry: DefinitionRegistry, digests: Mapping[BindingKey, bytes] | None = None
    ) -> None:
        self._state = registry, digests or {}

    def __enter__(self) -> None:
        self._outer_state = _loading.registry, _loading.digests
        _loading.registry, _loading.digests = self._state

    def __exit__(self, *_: object) -> None:
        _loading.registry, _loading.digests = self._outer_state
        if _loading.registry is None:
            _loading.new_cells.clear()


def get_registry() -> DefinitionRegistry:
    return _loading.registry or _default_registry
