"""Gives the user's modules, as this process imports them, the state that the caller captured."""

import contextlib
import importlib
import importlib.util
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

from spits.bundling.digests import SCALAR_TYPES, combine_digests, has_identity, measure_value
from spits.bundling.fingerprint import compute_fingerprint
from spits.bundling.introspection import list_class_attributes
from spits.bundling.module_bindings import (
    MISSING,
    BindingPath,
    format_path,
    read_binding,
    write_binding,
)
from spits.bundling.module_state import (
    MAX_VALUE_BYTES,
    BindingGroup,
    ModuleReference,
    describe_handle,
    describe_large_value,
    repr_scalar,
)
from spits.bundling.random_streams import call_generator_factories, find_generators, mark_used
from spits.bundling.registry import DefinitionRegistry
from spits.bundling.snapshot import load_snapshot
from spits.bundling.sources import SourceRoot, get_cached_copy
from spits.errors import UsageError

type _BindingKey = tuple[str, BindingPath]
type ModuleStates = Mapping[str, Sequence[BindingGroup]]


class UnavailableValue:
    """Replaces a module's value that the caller set and that cannot be pickled. Any use raises."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _raise_error(self, *_: object, **__: object) -> NoReturn:
        raise UsageError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._raise_error()

    __bool__ = __call__ = __enter__ = __exit__ = __getitem__ = __iter__ = __len__ = _raise_error
    __contains__ = __setitem__ = __str__ = _raise_error


class ModuleRestorer:
    """An import hook. It restores each module once the outermost import of a user module ends."""

    def __init__(
        self, states: ModuleStates, registry: DefinitionRegistry, has_foreign_bytecode: bool = False
    ) -> None:
        """With `has_foreign_bytecode`, another Python version captured `states`."""
        self.marks_generators = False
        """Whether to mark the generators that an import creates, as capturing them would have."""
        self._base_states = states
        self._states = dict(states)
        self._registry = registry
        self._has_foreign_bytecode = has_foreign_bytecode
        self._files: dict[str, tuple[SourceRoot, str]] = {}
        self._module_names: set[str] = set()
        self._restored: set[str] = set()
        self._ever_restored: set[str] = set()
        self._versions: dict[_BindingKey, bytes] = {}
        self._imported_values: dict[_BindingKey, Any] = {}
        """Of the bindings that were replaced."""
        self._pinned: set[_BindingKey] = set()
        self._references: dict[int, ModuleReference] = {}
        self._referenced_values: list[Any] = []
        """Kept, so that no other object gets their ids."""
        self._new_modules: list[types.ModuleType] = []
        self._import_depth = 0
        self._lock = threading.RLock()
        self._edited_roots: set[str] = set()

    def add_sources(self, roots: Iterable[SourceRoot], use_edits: bool = False) -> None:
        """Handle the imports of these modules. With `use_edits`, from the files as they now are."""
        for root in roots:
            self._files |= {name: (root, file) for name, file in root.get_module_files().items()}
            if use_edits:
                self._edited_roots.add(root.path)

    def install(self) -> None:
        # A process of another engine outlives its job, and may have loaded an earlier one.
        others = [finder for finder in sys.meta_path if not isinstance(finder, ModuleRestorer)]
        sys.meta_path[:] = [self, *others]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """Import from the stored copy if the original has been edited since the launch."""
        if name not in self._files:
            return None
        root, file = self._files[name]
        original = SourceRoot(root.path, {file: root.files[file]})
        if root.path not in self._edited_roots and original.list_changed_files(
            include_missing=True
        ):
            spec = importlib.util.spec_from_file_location(name, Path(get_cached_copy(root), file))
        else:
            spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = self.create_loader(name, spec.origin)
        return spec

    def create_loader(self, name: str, path: str) -> SourceFileLoader:
        self._module_names.add(name)
        loader = SourceFileLoader(name, path)
        execute_module = loader.exec_module

        def execute_and_restore(module: types.ModuleType) -> None:
            with self.defer_restoring():
                execute_module(module)
                self._new_modules.append(module)

        loader.exec_module = execute_and_restore  # type: ignore[method-assign]
        return loader

    @contextlib.contextmanager
    def defer_restoring(self) -> Iterator[None]:
        """Restore the modules that the enclosed code imports only when all are complete."""
        streams = self._registry.random_streams
        with self._lock:
            self._import_depth += 1
            is_outermost = self._import_depth == 1
        try:
            generator_states = streams.read_global_states() if is_outermost else {}
            yield
            if is_outermost:
                # The caller's generators reflect only the modules that it has imported too.
                is_new = any(module.__name__ not in self._states for module in self._new_modules)
                self._restore_new_modules()
                streams.add_seeded_globals(generator_states, replace=is_new)
        finally:
            with self._lock:
                self._import_depth -= 1

    def resolve_reference(self, reference: ModuleReference) -> Any:
        """Return the object that a persistent id names."""
        module_name, path, _ = reference
        module = importlib.import_module(module_name)
        self._restore_module(module_name)
        value = read_binding(module, path)
        if value is MISSING:
            name = format_path(module_name, path)
            raise UsageError(f"The job holds {name}, which importing {module_name} does not give.")
        return value

    def apply_changes(self, changes: ModuleStates) -> None:
        """Make the state that of the launch, with `changes` in place of the same bindings."""
        states = dict(self._base_states)
        for name, groups in changes.items():
            changed_paths = {path for group in groups for path in group.paths}
            unchanged = [g for g in states.get(name, ()) if changed_paths.isdisjoint(g.paths)]
            states[name] = [*unchanged, *(group for group in groups if group.kind != "imported")]
        for name, groups in states.items():
            if groups is not self._states.get(name):
                self._restored.discard(name)
        self._states = states
        with self.defer_restoring():
            pass

    @contextlib.contextmanager
    def pin_assignments(self) -> Iterator[None]:
        """Protect the bindings that the enclosed code assigns from `apply_changes`."""
        before = {key: read_binding(sys.modules[key[0]], key[1]) for key in self._versions}
        yield
        for (module_name, path), value in before.items():
            if read_binding(sys.modules[module_name], path) is not value:
                self._pinned.add((module_name, path))

    def list_data_bindings(self) -> dict[tuple[str, ...], Any]:
        """Return the globals of the imported user modules, and their classes' attributes."""
        bindings: dict[tuple[str, ...], Any] = {}
        for module_name in self._module_names & sys.modules.keys():
            for name, value in list(vars(sys.modules[module_name]).items()):
                bindings[module_name, name] = value
                if isinstance(value, type) and value.__module__ == module_name:
                    attributes = list_class_attributes(value).items()
                    bindings |= {(module_name, name, key): item for key, item in attributes}
        return bindings

    def list_captured_modules(self) -> set[str]:
        return set(self._states)

    def list_differing_groups(self, states: ModuleStates) -> ModuleStates:
        """Import the modules of `states`, and return the groups that the imports do not give."""
        modules = {name: importlib.import_module(name) for name in states}
        return {
            name: [group for group in groups if self._differs_from_group(modules[name], group)]
            for name, groups in states.items()
        }

    def _differs_from_group(self, module: types.ModuleType, group: BindingGroup) -> bool:
        if group.kind in ("large", "unpicklable") or self._matches_group(module, group):
            return False
        if group.kind != "snapshot":
            return True
        current_values = [read_binding(module, path) for path in group.paths]
        return compute_fingerprint(self._load_values(group)) != compute_fingerprint(current_values)

    def _restore_new_modules(self) -> None:
        while pending := [n for n in self._states if n not in self._restored and n in sys.modules]:
            for name in pending:
                self._restore_module(name)
        new_modules, self._new_modules = self._new_modules, []
        streams = self._registry.random_streams
        for module in new_modules if streams.is_enabled else ():
            call_generator_factories(vars(module).values())
            generators = find_generators(vars(module).values())
            if self.marks_generators and module.__name__ in self._states:
                for generator in generators:
                    if id(generator) not in streams.generators:
                        mark_used(generator)
            streams.add_generators(generators)

    def _restore_module(self, name: str) -> None:
        if name in self._restored or name not in self._states:
            return
        self._restored.add(name)
        module, groups = sys.modules[name], self._states[name]
        is_first_time = groups is self._base_states.get(name) and name not in self._ever_restored
        self._ever_restored.add(name)
        self._revert_removed_bindings(module, groups)
        # A snapshot of script code may refer to this module's other values.
        for group in sorted(groups, key=lambda g: g.kind == "snapshot" and not g.digest):
            self._restore_group(module, group)
        for group in groups if is_first_time else ():
            for path in group.paths:
                value = read_binding(module, path)
                if value is not MISSING and has_identity(value) and not callable(value):
                    self._references.setdefault(id(value), (name, path, group.version))
                    self._referenced_values.append(value)

    def _revert_removed_bindings(
        self, module: types.ModuleType, groups: Sequence[BindingGroup]
    ) -> None:
        """Undo a replacement that the caller has undone, such as a patched function."""
        paths = {path for group in groups for path in group.paths}
        for key in [key for key in self._imported_values if key[0] == module.__name__]:
            if key[1] not in paths and key not in self._pinned:
                write_binding(module, key[1], self._imported_values.pop(key))
                self._versions.pop(key, None)

    def _restore_group(self, module: types.ModuleType, group: BindingGroup) -> None:
        keys = [(module.__name__, path) for path in group.paths]
        if all(self._versions.get(key) == group.version for key in keys):
            return
        is_first_version = not any(key in self._versions for key in keys)
        self._versions |= dict.fromkeys(keys, group.version)
        if is_first_version and self._matches_group(module, group):
            return
        values = self._load_values(group, format_path(*keys[0]))
        for key, value in zip(keys, values, strict=False):
            parent = read_binding(module, key[1][:-1])
            has_no_parent = parent is MISSING or isinstance(parent, UnavailableValue | None)
            if key in self._pinned or has_no_parent:
                continue
            self._imported_values.setdefault(key, read_binding(module, key[1]))
            try:
                write_binding(module, key[1], value)
            except (AttributeError, TypeError, ValueError) as error:
                raise UsageError(
                    f"{format_path(*key)} cannot be given the caller's value: {error}. If "
                    f"{module.__file__} was edited after its import, reload the module."
                ) from None
        self._registry.overwrite_count += 1

    def _matches_group(self, module: types.ModuleType, group: BindingGroup) -> bool:
        """Return True if the module needs nothing from `group`."""
        values = [read_binding(module, path) for path in group.paths]
        if group.kind == "deleted":
            return values[0] is MISSING
        if any(value is MISSING for value in values):
            return False
        if group.kind == "scalar":
            return type(values[0]) in SCALAR_TYPES and repr_scalar(values[0]) == group.version
        if group.kind == "unpicklable":
            return bool(
                group.content == (type(values[0]).__qualname__, False, describe_handle(values[0]))
            )
        if group.kind == "large":
            measurement = measure_value(values[0], max_bytes=MAX_VALUE_BYTES)
            return bool(describe_large_value(values[0], measurement) == group.content)
        if not group.digest:
            return False
        digests = (measure_value(value, references=self._references).digest for value in values)
        return combine_digests(digests) == group.digest

    def _load_values(self, group: BindingGroup, name: str = "") -> list[Any]:
        if group.kind == "scalar":
            return [group.content]
        if group.kind == "deleted":
            return [MISSING]
        if group.kind == "unpicklable":
            message = (
                f"{name} holds a {group.content[0]} in the caller, which cannot be pickled for "
                "the Workers. Create it in setup_worker(), an initializer or the task."
            )
            return [UnavailableValue(message)]
        if group.kind == "large":
            raise UsageError(
                f"{name} differs between the caller and a fresh import of its module, and at over "
                f"{MAX_VALUE_BYTES // 2**20} MiB it is not sent. Pass it to the job or the "
                "function, or build it in setup_worker()."
            )
        if self._has_foreign_bytecode and b"load_code" in group.content:
            return []  # the import has compiled the same source
        values: list[Any] = load_snapshot(group.content, self._registry, self.resolve_reference)[0]
        return values
