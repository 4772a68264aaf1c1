"""Captures the state of the user's own modules, such as the effect of `config.SCALE = 10`.

Another process imports those modules from source, and would compute with other values than the
caller: an assignment is lost, and a time stamp or a random draw differs. So every binding of each
module is recorded. `module_restorer.py` compares them with the fresh import, and replaces those
that differ.
"""

import ast
import contextlib
import contextvars
import io
import os
import re
import sys
import threading
import time
import types
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from spits.bundling.digests import (
    SCALAR_TYPES,
    ChangeDetector,
    Measurement,
    combine_digests,
    group_aliased,
    has_identity,
    measure_value,
)
from spits.bundling.introspection import is_pickled_by_value
from spits.bundling.module_bindings import MISSING, BindingLister, BindingPath, format_path
from spits.bundling.registry import DefinitionRegistry
from spits.bundling.snapshot import Snapshot
from spits.bundling.source_analysis import get_outline, list_called_names
from spits.bundling.sources import SourceRoot, iter_loaded_modules
from spits.errors import UsageError

MAX_VALUE_BYTES = 64 * 2**20
"""A larger value that the module computes on import is verified instead of sent."""

CREDENTIAL_NAME = re.compile(
    "CREDENTIAL|PASSW|SECRET|TOKEN|(ACCESS|API|APP|AUTH|LICENSE|PRIVATE)_?KEY", re.IGNORECASE
)

_HOST_QUERIES = frozenset(
    {
        "cpu_count",
        "device_count",
        "gethostname",
        "getpid",
        "gettempdir",
        "getuser",
        "home",
        "is_available",
        "node",
        "process_cpu_count",
        "sched_getaffinity",
    }
)
_PURE_CALLS = frozenset({"Path", "device", "int", "join", "len", "max", "min", "str"})
_CLOCK_QUERIES = frozenset(
    {"mkdtemp", "monotonic", "now", "perf_counter", "strftime", "time", "today", "uuid1", "uuid4"}
)
_MAX_DESCENT_DEPTH = 4
_MIN_CREDENTIAL_LENGTH = 8
_SLOW_CHECK_BYTES, _SLOW_CHECK_TIME_SHARE, _UNCONDITIONAL_CHECKS = 2**18, 0.1, 3


class BindingGroup(NamedTuple):
    """Bindings whose values share objects, and are therefore replaced together."""

    kind: Literal["scalar", "snapshot", "deleted", "imported", "unpicklable", "large"]
    paths: tuple[BindingPath, ...]
    version: bytes
    """Changes whenever the content does."""
    content: Any = None
    """The scalar, the snapshot's bytes, or a description of a value that is not sent."""
    digest: bytes = b""
    """Of the values. A fresh import that has the same digest needs no replacement."""


type ModuleReference = tuple[str, BindingPath, bytes]
"""The persistent id of an object that a module holds. The last item is its group's version."""


class CapturedModule:
    """One module's bindings as they were at construction."""

    def __init__(self, module: types.ModuleType, source: bytes, capture: ModuleCapture) -> None:
        self.name = module.__name__
        self.groups: list[BindingGroup] = []
        self.data_values: dict[BindingPath, tuple[Any, Measurement | None]] = {}
        """What a resume compares."""
        self.used_modules: set[str] = set()
        self.has_script_code = False
        self.outline = get_outline(source)
        self._module = module
        self._capture = capture
        self._measurements: dict[BindingPath, Measurement] = {}
        self._values: dict[BindingPath, Any] = {}
        self._snapshots: list[Snapshot] = []
        self._process_paths: set[BindingPath] = set()
        self._credentials = _list_credentials(source)
        # Objects of earlier modules stay references, and this module's own are pickled here.
        self._references = capture.references.copy()
        self._lister = BindingLister(module, self.outline)
        self._scalars: dict[BindingPath, Any] = {}
        bindings = list(self._lister.iter_bindings())
        for path, value in bindings:
            self._add_binding(path, value, depth=0)
        self._build_groups()
        versions = {path: group.version for group in self.groups for path in group.paths}
        self.owned_objects = {
            id(value): ((self.name, path, versions.get(path, b"")), value)
            for path, value in bindings
            if has_identity(value) and not callable(value) and id(value) not in self._references
        }
        self._detector = ChangeDetector([], [])
        self._slow_detector: ChangeDetector | None = None
        self._slow_check_count, self._slow_check_due = 0, 0.0
        if capture.tracks_changes:
            self._build_detectors()

    def has_changed(self) -> bool:
        """Large values are slow to check, so a tight loop checks them only now and then.

        One that has ever changed is checked every time.
        """
        if self._detector.has_changed() or not all(s.is_current() for s in self._snapshots):
            return True
        if self._slow_detector is None:
            return False
        self._slow_check_count += 1
        is_volatile = self.name in self._capture.volatile_modules
        may_skip = not is_volatile and self._slow_check_count > _UNCONDITIONAL_CHECKS
        if (start := time.monotonic()) < self._slow_check_due and may_skip:
            return False
        if self._slow_detector.has_changed():
            self._capture.volatile_modules.add(self.name)
            return True
        self._slow_check_due = start + (time.monotonic() - start) / _SLOW_CHECK_TIME_SHARE
        return False

    def _add_binding(self, path: BindingPath, value: Any, depth: int) -> None:
        if len(path) == 1 and self._describes_host(path[0][1], value):
            return
        if type(value) in SCALAR_TYPES and sys.getsizeof(value) < _SLOW_CHECK_BYTES:
            if value not in self._credentials:
                self._scalars[path] = value
            return
        max_bytes = MAX_VALUE_BYTES if self._is_computed_on_import(path) else float("inf")
        measurement = measure_value(
            value, references=self._references, max_bytes=max_bytes, list_objects=True
        )
        if measurement.size_bytes > max_bytes:
            description = describe_large_value(value, measurement)
            self.groups.append(
                BindingGroup("large", (path,), repr(description).encode(), description)
            )
        elif measurement.error or self._holds_credential(measurement):
            self._add_parts(path, value, measurement, depth)
        else:
            self._measurements[path], self._values[path] = measurement, value

    def _add_parts(
        self, path: BindingPath, value: Any, measurement: Measurement, depth: int
    ) -> None:
        """Leave `value` to each process's import, and send those of its parts that can be sent."""
        name = path[-1][1]
        is_attribute = path[-1][0] == "attribute"
        initializers = [
            initializer
            for initializer in (self.outline.lazy_initializers if measurement.error else ())
            if is_attribute and name in initializer.assigned_names
        ]
        for initializer in initializers:
            self._process_paths |= {
                (*path[:-1], ("attribute", guard)) for guard in initializer.guards
            }
        if measurement.error and not initializers and is_attribute:
            is_assigned = name in self._capture.script_attributes
            description = type(value).__qualname__, is_assigned, describe_handle(value)
            self.groups.append(
                BindingGroup("unpicklable", (path,), repr(description).encode(), description)
            )
        if initializers or depth >= _MAX_DESCENT_DEPTH:
            return
        if isinstance(value, contextvars.ContextVar):
            self._lister.readers.append(lambda: [value.get(None)])
            if (current_value := value.get(MISSING)) is not MISSING:
                self._add_binding((*path, ("context", None)), current_value, depth + 1)
            return
        if isinstance(value, dict):
            parts = [(("item", k), v) for k, v in value.items() if type(k) in SCALAR_TYPES]
        elif self._capture.is_user_object(value):
            parts = [(("attribute", k), v) for k, v in vars(value).items()]
            value = vars(value)
        else:
            return
        self._lister.readers.append(value.values)
        for step, part in parts:
            self._add_binding((*path, step), part, depth + 1)  # type: ignore[arg-type]

    def _build_groups(self) -> None:
        for path, value in self._scalars.items():
            if not self._is_process_state(path, value):
                self.groups.append(BindingGroup("scalar", (path,), repr_scalar(value), value))
                self._add_data_value(path, value, None)
        for paths in group_aliased(self._measurements):
            if paths := [path for path in paths if not self._is_process_state(path, None)]:
                self._add_snapshot_group(tuple(paths))
        for name in self.outline.assignments.keys() - vars(self._module).keys():
            self.groups.append(BindingGroup("deleted", ((("attribute", name),),), b"deleted"))
        self.groups.sort(key=lambda group: min(map(len, group.paths)))

    def _add_snapshot_group(self, paths: tuple[BindingPath, ...]) -> None:
        values = [self._values[path] for path in paths]
        try:
            snapshot = Snapshot(
                values, self._capture.registry, self._references, self._capture.tracks_changes
            )
        except Exception as error:
            name = format_path(self.name, paths[0])
            raise UsageError(f"{name} cannot be pickled for the Workers: {error}.") from None
        pickler = snapshot.pickler
        uses_script = any(
            d.__module__ == "__main__" for d in (*pickler.functions, *pickler.classes)
        )
        self.has_script_code |= uses_script
        self.used_modules |= pickler.list_used_modules()
        if uses_script and self._capture.tracks_changes:
            self._snapshots.append(snapshot)
        digest = b""
        if not (uses_script or pickler.generators):  # loading the snapshot registers generators
            digest = combine_digests(self._measurements[path].digest for path in paths)
        version = digest or combine_digests([snapshot.data])
        self.groups.append(BindingGroup("snapshot", paths, version, snapshot.data, digest))
        for path, value in zip(paths, values, strict=True):
            if uses_script or not (callable(value) or isinstance(value, types.CodeType)):
                self._add_data_value(path, value, self._measurements[path])

    def _add_data_value(
        self, path: BindingPath, value: Any, measurement: Measurement | None
    ) -> None:
        expression = self.outline.assignments.get(path[0][1])
        is_default = path[-1][1] in ("__defaults__", "__kwdefaults__")
        if not (is_default or (expression and list_called_names(expression) & _CLOCK_QUERIES)):
            self.data_values[path] = value, measurement

    def _build_detectors(self) -> None:
        small_values, large_values = list[Any](), list[Any]()
        for path, value in self._values.items():
            is_large = self._measurements[path].size_bytes > _SLOW_CHECK_BYTES
            (large_values if is_large else small_values).append(value)
        self._detector = ChangeDetector(self._lister.readers, small_values, by_content=True)
        if large_values:
            self._slow_detector = ChangeDetector([], large_values, by_content=True)

    def _is_process_state(self, path: BindingPath, value: Any) -> bool:
        """Return True for a variable that records what this process has initialized.

        That is one which guards the creation of a connection or the like, or a private flag that
        guards a function with no other effect on the module.
        """
        name = path[-1][1]
        if path in self._process_paths:
            return True
        is_private_flag = value is True and isinstance(name, str) and name.startswith("_")
        return is_private_flag and ({name}, {name}) in self.outline.lazy_initializers

    def _is_computed_on_import(self, path: BindingPath) -> bool:
        name = path[0][1]
        expression = self.outline.assignments.get(name)
        is_computed = expression is not None and bool(list_called_names(expression))
        return is_computed and len(path) == 1 and name not in self._capture.script_attributes

    def _describes_host(self, name: str, value: Any) -> bool:
        """Return True for a global such as `DEVICE` or `PID` that still has its imported value."""
        if (expression := self.outline.assignments.get(name)) is None:
            return False
        called_names = list_called_names(expression)
        if not (called_names & _HOST_QUERIES and called_names <= _HOST_QUERIES | _PURE_CALLS):
            return False
        with contextlib.suppress(Exception):
            code = compile(ast.Expression(expression), "", "eval")
            return bool(eval(code, dict(vars(self._module))) == value)
        return False

    def _holds_credential(self, measurement: Measurement) -> bool:
        return bool(self._credentials and not self._credentials.isdisjoint(measurement.strings))


class ModuleCapture:
    """The state of all loaded modules among `sources`."""

    def __init__(
        self,
        sources: list[SourceRoot],
        registry: DefinitionRegistry,
        script: bytes = b"",
        tracks_changes: bool = False,
    ) -> None:
        """`script` is the main script's source. `tracks_changes` is needed for `refresh`."""
        self.registry = registry
        self.tracks_changes = tracks_changes
        self.modules: dict[str, CapturedModule] = {}
        """In the order in which their imports completed."""
        self.references: dict[int, ModuleReference] = {}
        """By `id`. A pickle that refers to these objects keeps them identical to the modules'."""
        self.volatile_modules: set[str] = set()
        self._script = script
        self._sources: dict[str, bytes] = {}
        self.add_sources(sources)

    @property
    def script_attributes(self) -> set[str]:
        return get_outline(self._script).assigned_attributes

    def add_sources(self, sources: list[SourceRoot]) -> None:
        """Capture the loaded modules among `sources` that are not captured yet."""
        new_modules = [
            pair for pair in iter_loaded_modules(sources) if pair[0].__name__ not in self.modules
        ]
        self._sources |= {module.__name__: source for module, source in new_modules}
        for module, _ in new_modules:
            self._capture_module(module.__name__)

    def refresh(self, module_names: Iterable[str]) -> bool:
        """Capture the named modules again if they have changed, and return True if any had."""
        changed = [name for name in module_names if self.modules[name].has_changed()]
        for name, module in list(self.modules.items()) if changed else ():
            if name in sys.modules and (
                name in changed or module.used_modules.intersection(changed)
            ):
                self._capture_module(name)
        return bool(changed)

    def list_dependencies(self, module_names: Iterable[str]) -> list[str]:
        """Return the captured modules that the named ones import, and those themselves.

        A package counts as a whole, since relative imports are not analysed.
        """
        pending, packages = list(module_names), set[str]()
        while pending:
            if (package := pending.pop().partition(".")[0]) not in packages:
                packages.add(package)
                for module in self._iter_package(package):
                    pending += [*module.outline.imports, *module.used_modules]
        return [name for name in self.modules if name.partition(".")[0] in packages]

    def get_groups(self) -> dict[str, list[BindingGroup]]:
        return {name: module.groups for name, module in self.modules.items()}

    def is_user_object(self, value: Any) -> bool:
        """Return True if the attributes of `value` are the program's data, not a library's."""
        cls = type(value)
        is_namespace = (
            issubclass(cls, types.SimpleNamespace | threading.local) or cls.__module__ == "argparse"
        )
        is_user_class = cls.__module__ in self._sources or is_pickled_by_value(cls)
        return (is_namespace or is_user_class) and hasattr(value, "__dict__")

    def _iter_package(self, package: str) -> Iterator[CapturedModule]:
        return (m for name, m in self.modules.items() if name.partition(".")[0] == package)

    def _capture_module(self, name: str) -> None:
        if previous := self.modules.get(name):
            for identity in previous.owned_objects:
                self.references.pop(identity, None)
        module = self.modules[name] = CapturedModule(sys.modules[name], self._sources[name], self)
        self.references |= {key: reference for key, (reference, _) in module.owned_objects.items()}


def repr_scalar(value: Any) -> bytes:
    return (hex(value) if type(value) is int else ascii(value)).encode()


def describe_handle(value: Any) -> Any:
    """Return what tells an open file or SQLite database from the one that an import opens."""
    with contextlib.suppress(Exception):  # it may be closed, or belong to another thread
        if isinstance(value, io.IOBase) and isinstance(value.name, str):  # type: ignore[attr-defined]
            return os.path.basename(value.name)  # type: ignore[attr-defined]
        if type(value).__module__ == "sqlite3":
            files = [os.path.basename(row[2]) for row in value.execute("pragma database_list")]
            return files if all(files) else value.total_changes  # one in memory has no file
    return None


def describe_large_value(value: Any, measurement: Measurement) -> tuple[str, int | None, int]:
    """Return what is equal for equal values in any process: type, length and arrays' checksum."""
    length = len(value) if isinstance(value, list | dict | set | tuple | bytes | str) else None
    checksum = 0 if measurement.error else measurement.buffer_digest
    return type(value).__qualname__, length, checksum


def _list_credentials(source: bytes) -> set[Any]:
    """Return the secrets that a module may have read from the environment.

    They are not stored in the run directory: each process's import reads its own environment.
    """
    if not re.search(rb"environ|getenv", source):
        return set()
    return {
        value
        for name, value in os.environ.items()
        if CREDENTIAL_NAME.search(name) and len(value) >= _MIN_CREDENTIAL_LENGTH
    }
