"""The bundle, which is a job as it is sent and stored, and how a process loads it."""

import contextlib
import importlib.util
import os
import pickle
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from msgspec import Struct

from spits.bundling.format1 import load_format1_job
from spits.bundling.inputs import InputManifest
from spits.bundling.module_restorer import ModuleRestorer, ModuleStates
from spits.bundling.path_rewriting import PathRewriter
from spits.bundling.process_state import (
    ProcessState,
    apply_after_imports,
    apply_before_imports,
    inherit_interpreter_flags,
)
from spits.bundling.reconstructors import create_main_module
from spits.bundling.registry import DefinitionRegistry
from spits.bundling.snapshot import add_source_lines, load_snapshot
from spits.bundling.sources import SourceRoot, get_cached_copy
from spits.errors import UsageError
from spits.job import Job
from spits.paths import locate, set_path_mapping
from spits.serialization import Codec
from spits.task_resources import ResourceRequirements
from spits.wire.messages import PYTHON_VERSION

BUNDLE_FORMAT = 2

_load_depth = 0


class JobFile(Struct, frozen=True):
    """The file given to `spits run`, and the module name that it was loaded under."""

    path: str
    module: str


_STORED_KEYS = {
    "commits_past_failures": "pass_failures",
    "executable_inputs": "programs",
    "fingerprints": "traits",
    "has_bytecode": "by_value",
    "is_map": "mapped",
    "notebook_sources": "cells",
    "requirements": "needs",
    "retries_exceptions": "retry_raised",
}


class Bundle(Struct, frozen=True, kw_only=True, rename=_STORED_KEYS):
    name: str
    version: str
    python: str
    unit: str
    ordered: bool
    speculate: bool
    is_map: bool
    """Whether the caller supplies the tasks and consumes the results, as in `spits.map`."""
    pickled: bytes
    """A snapshot of the job, with its by-value classes as the trailing value."""
    has_bytecode: bool
    """Whether the job needs bytecode that `pickled` or `module_states` holds."""
    script: SourceRoot | None
    """The script that defines that code, if one does."""
    fingerprints: dict[str, str]
    """Fingerprints of that code and of each attribute, to recognise the job on a resume."""
    job_file: JobFile | None
    sources: list[SourceRoot]
    search_path: list[str]
    inputs: list[InputManifest]
    outputs: list[str]
    requirements: ResourceRequirements = ResourceRequirements()
    retries_exceptions: bool = True
    commits_past_failures: bool = False
    executable_inputs: list[str] = []
    """Inputs that count as code."""
    urls: list[str] = []
    """Inputs that are yet to be fetched."""
    imports: list[str] = []
    """The modules that `pickled` names."""
    notebook_sources: dict[str, list[str]] = {}
    """For tracebacks: the lines of the notebook cells that its code comes from."""
    format: int = 1
    format1_python: str | None = None
    """The Python version of the journal's format 1 pickles, if the run began in that format."""
    working_directory: bytes = b""
    main_module: dict[str, str | None] = {}
    """Of the script: `__file__`, `__package__` and, under `python -m`, its module's name."""
    module_states: bytes = b""
    """The pickled bindings of each module in `sources` that the caller had imported."""
    state_sources: list[SourceRoot] = []
    """If `sources` have been edited since `module_states` was captured: the earlier ones."""
    global_random_keys: dict[str, bytes] = {}
    process_state: ProcessState | None = None
    interpreter_flags: list[str] = []
    environment: dict[bytes, bytes] = {}
    package_versions: dict[str, str] = {}
    shared_descriptors: list[int] | None = None
    """Not None if the job holds `multiprocessing` objects, which only local slots can use."""
    open_files: list[bytes] = []
    """The text files that the user's modules have opened for writing on import."""
    is_journalled: bool = True
    max_tasks_per_slot: int | None = None
    relocations: dict[str, str] = {}
    """If another host made the job: from its paths for inputs and outputs, to the launcher's."""


def load_job(
    bundle: Bundle,
    copies: Mapping[str, str] | None = None,
    edited: bool = False,
    *,
    runs_tasks: bool = False,
    is_guest: bool = False,
    is_launcher: bool = False,
    rewriter: PathRewriter | None = None,
) -> tuple[Job, Codec]:
    """Return the job, with the script's and the modules' state as the caller had them.

    `copies` are this host's paths for inputs and outputs. With `edited`, modules are imported from
    their files as they now are. With `runs_tasks`, captured random generators get a stream for each
    task. With `is_guest`, as in another engine's worker, `__main__` and the interpreter's settings
    stay as they are. With `is_launcher`, so do the modules, which are the originals.
    """
    set_path_mapping(copies or {})
    if bundle.relocations:
        relocations = {old: str(locate(new)) for old, new in bundle.relocations.items()}
        set_path_mapping(relocations | dict(copies or {}))
    add_source_lines(bundle.notebook_sources | _list_script_lines(bundle.script))
    if not is_guest:
        _apply_process_settings(bundle)
    registry = DefinitionRegistry(_create_main_namespace(bundle, is_guest), is_copy=True)
    registry.random_streams.is_enabled = runs_tasks
    registry.random_streams.seeds_globals = not is_launcher
    states: ModuleStates = {}
    if bundle.module_states and not is_launcher:
        states = pickle.loads(bundle.module_states)
    with _mark_job_loading():
        if states and (edited or bundle.state_sources):
            states = _list_assigned_state(bundle, states, registry)
        restorer = ModuleRestorer(states, registry, bundle.python != PYTHON_VERSION)
        restorer.marks_generators = bool(bundle.state_sources)
        if not is_launcher:
            _import_job_modules(bundle, bundle.sources, restorer, edited)
        pickled = rewriter.rewrite_pickles(bundle.pickled) if rewriter else bundle.pickled
        with restorer.defer_restoring():
            if bundle.format == 1:
                job, classes = load_format1_job(pickled)
            else:
                job, classes = load_snapshot(pickled, registry, restorer.resolve_reference)
    registry.random_streams.set_global_keys(bundle.global_random_keys)
    if bundle.process_state and not is_guest:
        apply_after_imports(bundle.process_state)
    for name, value in vars(job).items():
        # An input that the constructor kept as a plain string or Path.
        if copies and isinstance(value, str | Path) and str(value) in copies:
            vars(job)[name] = type(value)(copies[str(value)])
    codec = Codec(classes, registry, restorer=restorer)
    codec.format1_python = bundle.format1_python
    job._set_codec(codec)
    return job, codec


def import_file(path: Path, name: str, restorer: ModuleRestorer | None = None) -> ModuleType:
    loader = restorer.create_loader(name, str(path)) if restorer else None
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _mark_job_loading():
        spec.loader.exec_module(module)
    return module


def raise_if_importing_job() -> None:
    """Raise UsageError if a run is started by importing a job, as each slot would start another."""
    multiprocessing = sys.modules.get("multiprocessing")
    is_bootstrapping = multiprocessing and hasattr(multiprocessing.current_process(), "_inheriting")
    if _load_depth or is_bootstrapping:
        raise UsageError(
            "The job's file starts a run when it is imported. Put its call of spits.run() or "
            'spits.map() under `if __name__ == "__main__":`'
            + ("." if is_bootstrapping else ", or run the file with Python.")
        )


def _apply_process_settings(bundle: Bundle) -> None:
    os.environb.update(bundle.environment)
    if bundle.process_state:
        inherit_interpreter_flags(bundle.interpreter_flags)
        apply_before_imports(bundle.process_state)


def _create_main_namespace(bundle: Bundle, is_guest: bool) -> dict[str, Any] | None:
    """Return the globals of a new `__main__` module, or None.

    Without a namespace, the registry makes a private one when a function needs it.
    """
    if is_guest or not bundle.main_module:
        return None
    attributes: dict[str, Any] = {"__package__": bundle.main_module["package"]}
    if file := bundle.main_module["file"]:
        # A `multiprocessing` child of a task imports the script from this path.
        if bundle.script and not os.path.exists(file):
            file = os.path.join(get_cached_copy(bundle.script), *bundle.script.files)
        attributes["__file__"] = file
    if name := bundle.main_module["name"]:
        attributes["__spec__"] = ModuleSpec(name, None)
    return create_main_module(attributes)


def _list_script_lines(script: SourceRoot | None) -> dict[str, list[str]]:
    """Tracebacks show the script as it was launched, also on a host that lacks it."""
    return {
        os.path.join(script.path, name): source.decode(errors="replace").splitlines(keepends=True)
        for name, source in (script.files.items() if script else ())
        if script
    }


def _import_job_modules(
    bundle: Bundle, sources: list[SourceRoot], restorer: ModuleRestorer, use_edits: bool
) -> None:
    # The originals where this host has them unchanged, so that files beside them are found.
    directories = {
        root.path: get_cached_copy(root)
        if not use_edits and root.list_changed_files(include_missing=True)
        else root.path
        for root in sources
    }
    sys.path[:] = dict.fromkeys([*directories.values(), *sys.path, *bundle.search_path])
    restorer.add_sources(sources, use_edits)
    restorer.install()
    with restorer.defer_restoring():
        if bundle.job_file:
            original = Path(bundle.job_file.path)
            path = Path(directories[str(original.parent)], original.name)
            import_file(path, bundle.job_file.module, restorer)
        for name in sorted(restorer.list_captured_modules().intersection(bundle.imports)):
            importlib.import_module(name)


def _list_assigned_state(
    bundle: Bundle, states: ModuleStates, registry: DefinitionRegistry
) -> ModuleStates:
    """Return only what the program had changed after importing the earlier sources.

    The rest of the captured state came from those sources, and would undo the edits.
    """
    sources, search_path = bundle.state_sources or bundle.sources, sys.path[:]
    restorer = ModuleRestorer({}, registry, bundle.python != PYTHON_VERSION)
    _import_job_modules(bundle, sources, restorer, use_edits=False)
    assigned_state = restorer.list_differing_groups(states)
    for name in (name for root in sources for name in root.get_module_files()):
        sys.modules.pop(name, None)
    sys.path[:] = search_path
    return assigned_state


@contextlib.contextmanager
def _mark_job_loading() -> Iterator[None]:
    global _load_depth
    # Python would take a cached file for current after an edit within the same second.
    previous_setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    _load_depth += 1
    try:
        yield
    finally:
        _load_depth -= 1
        sys.dont_write_bytecode = previous_setting
