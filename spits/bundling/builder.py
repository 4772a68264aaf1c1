"""Builds a job's bundle in the launcher."""

import contextlib
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from spits.bundling import sources
from spits.bundling.bundle import BUNDLE_FORMAT, Bundle, JobFile
from spits.bundling.fingerprint import compute_fingerprint
from spits.bundling.inputs import build_input_manifest
from spits.bundling.job_fingerprints import compute_job_fingerprints
from spits.bundling.module_state import ModuleCapture
from spits.bundling.package_versions import find_package_versions
from spits.bundling.pickler import DefinitionPickler
from spits.bundling.process_state import (
    capture_process_state,
    get_interpreter_flags,
    list_assigned_variables,
)
from spits.bundling.registry import DefinitionRegistry
from spits.bundling.shared_objects import DescriptorCollector, allow_shared_objects
from spits.bundling.snapshot import Snapshot
from spits.error_info import capture_error
from spits.errors import UsageError
from spits.job import Job, get_declared_paths
from spits.paths import Input, Output, get_url
from spits.serialization import Codec, validate_size
from spits.task_files.import_streams import share_open_streams
from spits.task_resources import get_requirements
from spits.wire.messages import PYTHON_VERSION

_SHARED_OBJECT_MODULES = frozenset(
    f"multiprocessing.{name}" for name in ("heap", "queues", "sharedctypes", "synchronize")
)


def build_bundle(
    job: Job,
    run_directory: Path | None,
    job_file: JobFile | None = None,
    map_name: str | None = None,
    *,
    is_local: bool = False,
) -> tuple[Bundle, Codec]:
    """Capture `job`, its code and the caller's state. Return them with the launcher's codec.

    `is_local` means that no other host and no later process will load the bundle.
    """
    name = map_name or type(job).__name__
    registry = DefinitionRegistry(vars(sys.modules["__main__"]))
    registry.generator_keys.is_enabled = True
    script = None if job_file else _read_script()
    script_source = b"".join(script.files.values()) if script else b""
    entry_path = Path(job_file.path) if job_file else None
    source_roots = sources.collect_sources(list(sys.modules), entry_path)
    modules = ModuleCapture(source_roots, registry, script_source, job._tracks_changes)
    snapshot, collector = _take_snapshot(job, name, modules, allows_shared=map_name is not None)
    pickler = snapshot.pickler
    imports = pickler.list_used_modules() | ({job_file.module} if job_file else set())
    if imports - sys.modules.keys() or sys.version_info >= (3, 15):
        # A function imports them when it runs, or pickling has resolved a lazy import.
        source_roots = sources.collect_sources([*sys.modules, *imports], entry_path)
        modules.add_sources(source_roots)
    used_modules = modules.list_dependencies(imports)
    used_sources = sources.list_reachable_sources(source_roots, imports, entry_path)
    imported_names = {
        module.partition(".")[0] for module in (*imports, *sources.list_imports(used_sources))
    }
    module_states = pickle.dumps(modules.get_groups(), 5)
    validate_size(len(snapshot.data) + len(module_states))

    paths = pickler.paths if map_name else get_declared_paths(job)
    # An Input equals an Output of the same path, so duplicates are removed from each separately.
    outputs: list[Path] = [
        *dict.fromkeys(path.absolute() for path in paths if isinstance(path, Output))
    ]
    inputs = dict.fromkeys(path for path in paths if isinstance(path, Input))
    if overlap := {path.resolve() for path in inputs} & {path.resolve() for path in outputs}:
        raise UsageError(
            f"{overlap.pop()} is both an input and an output, and would be overwritten."
        )
    ignored_paths = [*outputs, run_directory] if run_directory else outputs
    fingerprints = (
        compute_job_fingerprints(job, name, pickler, modules, used_modules) if run_directory else {}
    )
    has_bytecode = bool(pickler.functions) or any(
        module.has_script_code for module in modules.modules.values()
    )
    user_packages = {
        module.partition(".")[0] for root in source_roots for module in root.get_module_files()
    }
    has_shared_objects = collector.descriptors or _SHARED_OBJECT_MODULES & imports
    known_code = None if job._tracks_changes else [snapshot.data, *used_sources]
    bundle = Bundle(
        name=name,
        version=compute_fingerprint([[root.files for root in source_roots], fingerprints])[:12],
        python=PYTHON_VERSION,
        unit=str(job.unit),
        ordered=bool(job.ordered),
        speculate=bool(job.speculate),
        is_map=map_name is not None,
        pickled=snapshot.data,
        has_bytecode=has_bytecode,
        script=script if has_bytecode or job._tracks_changes else None,
        fingerprints=fingerprints,
        job_file=job_file,
        sources=source_roots,
        search_path=[str(root) for root in sources.list_user_roots()],
        inputs=[
            build_input_manifest(Path(path), ignored_paths) for path in inputs if not get_url(path)
        ],
        outputs=[str(path) for path in outputs],
        requirements=get_requirements(job),
        retries_exceptions=job._retries_exceptions,
        commits_past_failures=job._commits_past_failures,
        executable_inputs=list(job._executable_inputs),
        urls=[url for path in inputs if (url := get_url(path))],
        imports=sorted(imports),
        format=BUNDLE_FORMAT,
        working_directory=os.getcwdb(),
        main_module={} if job_file else _describe_main_module(),
        module_states=module_states,
        global_random_keys=registry.generator_keys.get_global_keys(
            uses_random="random" in imports or sources.uses_global_random(used_sources)
        ),
        process_state=capture_process_state(),
        interpreter_flags=get_interpreter_flags(),
        environment={} if is_local else list_assigned_variables(known_code),
        package_versions={}
        if is_local
        else find_package_versions(imported_names - user_packages - sources.SPITS_PACKAGES),
        shared_descriptors=collector.descriptors if has_shared_objects and map_name else None,
        open_files=share_open_streams(
            value for name in modules.modules for value in vars(sys.modules[name]).values()
        ),
        is_journalled=run_directory is not None and not job._tracks_changes,
        max_tasks_per_slot=job._max_tasks_per_slot,
    )
    codec = Codec(_index_classes(pickler), registry, modules=modules)
    codec.job_pickler = pickler
    return bundle, codec


def list_held_paths(value: Any) -> list[Input | Output]:
    """Return the inputs and outputs in `value`, in a closure or a global that it uses too."""
    return Snapshot(value, DefinitionRegistry(), with_digests=False).pickler.paths


def _take_snapshot(
    job: Job, name: str, modules: ModuleCapture, allows_shared: bool
) -> tuple[Snapshot, DescriptorCollector]:
    sharing = (
        allow_shared_objects() if allows_shared else contextlib.nullcontext(DescriptorCollector())
    )
    try:
        with sharing as collector:
            snapshot = Snapshot(
                job, modules.registry, modules.references, job._tracks_changes, _index_classes
            )
    except Exception as error:
        if "SemLock created in a fork context" in str(error):
            raise UsageError(
                f'{name} holds a lock, value or queue of the "fork" start method, which only a '
                'forked process can use. Create it with multiprocessing.get_context("spawn").'
            ) from None
        raise UsageError(
            f"{name} cannot be pickled, so it cannot reach the Workers "
            f"({capture_error(error).summary}). Open files, locks and connections belong in "
            f"{job._setup_advice}."
        ) from None
    return snapshot, collector


def _index_classes(pickler: DefinitionPickler) -> dict[str, type]:
    """Index the classes that tasks and results refer to by name. The first of a name wins."""
    return {cls.__qualname__: cls for cls in reversed(pickler.classes)}


def _read_script() -> sources.SourceRoot | None:
    file = getattr(sys.modules["__main__"], "__file__", None)
    if not (file and Path(file).is_file()):
        return None
    path = Path(file).resolve()
    return sources.SourceRoot(str(path.parent), {path.name: path.read_bytes()})


def _describe_main_module() -> dict[str, str | None]:
    main = sys.modules["__main__"]
    return {
        "file": getattr(main, "__file__", None),
        "package": getattr(main, "__package__", None),
        "name": getattr(getattr(main, "__spec__", None), "name", None),
    }
