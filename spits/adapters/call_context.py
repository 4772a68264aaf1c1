"""What the caller of an Executor has changed since it started, which each later call must see."""

import importlib
import os
import pickle
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from spits.bundling import sources
from spits.bundling.bundle import Bundle
from spits.bundling.module_restorer import ModuleStates
from spits.bundling.module_state import BindingGroup
from spits.bundling.process_state import (
    ProcessState,
    apply_after_imports,
    apply_before_imports,
    capture_process_state,
    read_quick_signature,
)
from spits.bundling.shared_objects import get_authentication_key, set_authentication_key
from spits.log_forwarding import set_launcher_handlers
from spits.paths import locate_working_directory
from spits.serialization import Codec, EncodedValue

_MAX_SEARCHED_BYTES = 2**16
"""A larger call is assumed to use every module."""


type InitialState = tuple[ProcessState, tuple[str | None, int]]


class CallContext(NamedTuple):
    process_state: ProcessState
    working_directory: str | None
    directory_inode: int
    """Tells a directory from an earlier one of the same path."""
    search_path: list[str]
    """What was added to sys.path."""
    environment: dict[str, str | None]
    new_sources: list[sources.SourceRoot]
    module_changes: ModuleStates
    global_random_keys: dict[str, bytes]
    authentication_key: bytes


class ContextTracker:
    """The caller's side. While nothing changes, every call holds the same bytes object."""

    def __init__(self, bundle: Bundle, codec: Codec) -> None:
        assert codec.modules
        self._codec, self._modules = codec, codec.modules
        self._initial_versions = {
            (name, group.paths, group.version)
            for name, groups in self._modules.get_groups().items()
            for group in groups
        }
        self._known_files = {(root.path, name) for root in bundle.sources for name in root.files}
        self._new_sources: list[sources.SourceRoot] = []
        self._initial_path = sys.path[:]
        self._initial_environment = dict(os.environ)
        self._module_names = set(sys.modules)
        self._module_count = len(sys.modules)
        self._dependencies: dict[frozenset[bytes], list[str]] = {}
        self._name_pattern = self._compile_name_pattern()
        self._random_keys: dict[str, bytes] = {}
        self._signature: Any = None
        self._encoded = b""

    def refresh_modules(self, module_names: list[str]) -> bool:
        """Capture the changes to the named modules, and return True if there were any."""
        if not self._modules.refresh(module_names):
            return False
        self._codec.snapshots.clear()  # they refer to the earlier versions of the modules' objects
        self._signature = None
        return True

    def get_context(self) -> bytes:
        signature = (
            read_quick_signature(),
            _read_directory_identity(),
            sys.path[:],
            "multiprocessing" in sys.modules,
            os.environ._data.copy(),  # type: ignore[attr-defined]  # 50 times as fast as dict()
        )
        if signature != self._signature:
            self._encoded = pickle.dumps(self._build_context(), 5)
            self._signature = read_quick_signature(), *signature[1:]
        return self._encoded

    def _build_context(self) -> CallContext:
        initial, current = self._initial_environment, os.environ
        changes = {
            name: [g for g in groups if (name, g.paths, g.version) not in self._initial_versions]
            for name, groups in self._modules.get_groups().items()
        }
        removed_paths = self._list_removed_groups()
        self._random_keys |= self._codec.registry.generator_keys.get_global_keys()
        return CallContext(
            capture_process_state(),
            *_read_working_directory(),
            [os.path.abspath(entry) for entry in sys.path if entry not in self._initial_path],
            {
                k: current.get(k)
                for k in initial.keys() | current
                if initial.get(k) != current.get(k)
            },
            self._new_sources,
            {
                name: groups + removed_paths.get(name, [])
                for name, groups in changes.items()
                if groups or name in removed_paths
            },
            self._random_keys,
            get_authentication_key(),
        )

    def _list_removed_groups(self) -> dict[str, list[BindingGroup]]:
        """Return the bindings of the launch that are gone, such as a patch that has ended."""
        current_paths = {
            (name, path)
            for name, groups in self._modules.get_groups().items()
            for group in groups
            for path in group.paths
        }
        removed: dict[str, list[BindingGroup]] = {}
        for name, paths, _ in self._initial_versions:
            for path in (path for path in paths if (name, path) not in current_paths):
                removed.setdefault(name, []).append(BindingGroup("imported", (path,), b"imported"))
        return removed

    def list_used_modules(self, encoded_call: EncodedValue) -> list[str]:
        """Return the user's modules that a pickle may name, and those that they import."""
        is_plain_data = type(encoded_call) is bytes and pickle.STACK_GLOBAL not in encoded_call
        if self._name_pattern is None or is_plain_data:
            return []
        frames = (encoded_call,) if type(encoded_call) is bytes else encoded_call
        if any(type(frame) is not bytes or len(frame) > _MAX_SEARCHED_BYTES for frame in frames):
            packages = frozenset(name.encode() for name in self._modules.modules)
        else:
            packages = frozenset().union(*map(self._name_pattern.findall, frames))
        if packages not in self._dependencies:
            names = self._dependencies[packages] = self._modules.list_dependencies(
                map(bytes.decode, packages)
            )
            outlines = (self._modules.modules[name].outline for name in names)
            uses_random = any(outline.uses_global_random for outline in outlines)
            self._random_keys |= self._codec.registry.generator_keys.get_global_keys(uses_random)
            self._signature = None
        return self._dependencies[packages]

    def add_new_modules(self) -> bool:
        """Capture the user's modules that were imported since, and return True if any were."""
        if len(sys.modules) == self._module_count:
            return False
        names = sys.modules.keys() - self._module_names
        self._module_names, self._module_count = set(sys.modules), len(sys.modules)
        roots = sources.collect_sources(names, None)
        for root in roots:
            files = {k: v for k, v in root.files.items() if (root.path, k) not in self._known_files}
            if files:  # whole, as a package's files must lie together
                self._known_files |= {(root.path, name) for name in files}
                self._new_sources = [*self._new_sources, root]
        if roots:
            self._modules.add_sources(roots)
            self._dependencies, self._signature = {}, None
            self._name_pattern = self._compile_name_pattern()
        return bool(roots)

    def _compile_name_pattern(self) -> re.Pattern[bytes] | None:
        packages = {name.partition(".")[0].encode() for name in self._modules.modules}
        alternatives = map(re.escape, sorted(packages, key=len, reverse=True))
        return re.compile(b"|".join(alternatives)) if packages else None


class ContextApplier:
    """A slot's side. It changes only what differs from the previous call's context."""

    def __init__(self, codec: Codec, initial_state: InitialState) -> None:
        self._codec = codec
        self._encoded = b""
        self._process_state, self._directory = initial_state
        self._environment: dict[str, str | None] = {}
        self._initial_environment = dict(os.environ)

    def apply_context(self, encoded: bytes) -> None:
        if encoded == self._encoded:
            return
        context: CallContext = pickle.loads(encoded)
        self._change_directory(context)
        sys.path[:0] = [entry for entry in context.search_path if entry not in sys.path]
        for name in self._environment.keys() | context.environment.keys():
            value = context.environment.get(name, self._initial_environment.get(name))
            if name not in self._environment or self._environment[name] != value:
                _set_variable(name, value)
        self._environment = context.environment
        if context.process_state != self._process_state:
            self._process_state = context.process_state
            apply_before_imports(context.process_state)
            apply_after_imports(context.process_state)
            set_launcher_handlers(context.process_state.log_handlers)
        if context.authentication_key:
            set_authentication_key(context.authentication_key)
        if restorer := self._codec.restorer:
            importlib.invalidate_caches()
            restorer.add_sources(context.new_sources)
            restorer.apply_changes(context.module_changes)
        self._codec.registry.random_streams.set_global_keys(context.global_random_keys)
        self._encoded = encoded

    def _change_directory(self, context: CallContext) -> None:
        directory = context.working_directory, context.directory_inode
        if context.working_directory and directory != self._directory:
            os.chdir(locate_working_directory(Path(context.working_directory)))
        self._directory = directory


def capture_initial_state() -> InitialState:
    """Capture the process state at an Executor's creation.

    What an initializer changes of this stays, until the caller changes it too.
    """
    return capture_process_state(), _read_working_directory()


def _read_directory_identity() -> tuple[int, ...]:
    """Identify the working directory.

    One system call, since each lets another thread take the GIL.
    """
    return os.stat(".")[1:3]


def _read_working_directory() -> tuple[str | None, int]:
    try:
        return os.getcwd(), os.stat(".").st_ino
    except FileNotFoundError:
        return None, 0


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
