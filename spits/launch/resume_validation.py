"""Detects changes to a job's code and inputs between the start of a run and its resume."""

from pathlib import Path

from spits.bundling.bundle import Bundle
from spits.bundling.fingerprint import compute_fingerprints
from spits.bundling.format1 import StoredJobInspector, list_changed_code, list_changed_literals
from spits.bundling.inputs import InputManifest
from spits.bundling.job_fingerprints import CODE_LABEL_PREFIX, label_data, label_job_data
from spits.bundling.package_versions import list_version_changes
from spits.error_info import capture_error
from spits.errors import UsageError
from spits.id_ranges import IdRangeSet
from spits.job import Job
from spits.serialization import Codec
from spits.store.run_directory import RunDirectory
from spits.store.segments import SegmentLog
from spits.wire.messages import PYTHON_VERSION


def validate_self_contained(stored: Bundle, path: Path) -> None:
    """Raise UsageError if only the program that started the run in `path` can resume it."""
    function_name = "spits.map" if stored.is_map else "spits.run"
    remedy = f"Resume it from Python, with {function_name}(..., dir={str(path)!r}, resume=True"
    if stored.is_map:
        raise UsageError(f"This run's tasks come from the program that started it. {remedy}).")
    if script_path := find_changed_script(stored):
        raise UsageError(
            f"The job's code has changed since the run started: {script_path}. Only that script "
            f"can load it. {remedy}, accept_changed_code=True)."
        )
    if stored.has_bytecode and stored.python != PYTHON_VERSION:
        raise UsageError(
            f"The run stored its code as bytecode of Python {stored.python}, and this is Python "
            f"{PYTHON_VERSION}, so the program that started it must supply the code. {remedy})."
        )


def validate_inputs(stored: list[InputManifest], current: list[InputManifest]) -> None:
    stored_paths = [manifest.path for manifest in stored]
    current_paths = [manifest.path for manifest in current]
    if stored_paths != current_paths:
        change = f"they were {stored_paths} and are now {current_paths}"
    else:
        changes = map(InputManifest.describe_first_change, stored, current, strict=True)
        change = next(filter(None, changes), "")
    if change:
        raise UsageError(
            f"The inputs have changed since the run started: {change}. Restore them, or start a "
            "new run."
        )


def validate_code_changes(changes: list[str], accept_changed_code: bool) -> None:
    if changes and not accept_changed_code:
        raise UsageError(
            f"The job's code has changed since the run started: {', '.join(changes)}. To keep the "
            "old code's results and compute only the rest, give --accept-changed-code "
            "(accept_changed_code=True in Python). To recompute everything, start a new run."
        )


def find_changed_script(stored: Bundle) -> Path | None:
    """Return the path of the script that defines the job, if it has been edited."""
    changed_paths = stored.script.list_changed_files(include_missing=False) if stored.script else []
    return changed_paths[0] if changed_paths else None


def list_changed_sources(stored: Bundle) -> list[str]:
    """Return the edited source files. A deleted file is unchanged, as its stored copy is used."""
    return [
        str(path)
        for root in stored.sources
        for path in root.list_changed_files(include_missing=False)
    ]


def list_changed_executables(stored: Bundle, inputs: list[InputManifest]) -> list[str]:
    return [
        old.path
        for old, new in zip(stored.inputs, inputs, strict=True)
        if old.path in stored.executable_inputs and old.describe_first_change(new)
    ]


def find_changed_unread_inputs(
    job: Job, stored: Bundle, inputs: list[InputManifest], directory: RunDirectory
) -> set[str]:
    """Return the changed inputs that no task with a journaled result has read."""
    pairs = zip(stored.inputs, inputs, strict=True)
    changed_paths = {old.path for old, new in pairs if old.describe_first_change(new)}
    reader_ids_by_path = job._get_task_ids_by_input() if changed_paths else {}
    candidates = changed_paths & reader_ids_by_path.keys()
    if not candidates:
        return set()
    records = SegmentLog(directory.path / "journal").iter_records()
    durable_ids = IdRangeSet(record.id_range for record in records)
    return {
        path
        for path in candidates
        if not any(task_id in durable_ids for task_id in reader_ids_by_path[path])
    }


def list_job_changes(stored: Bundle, new: Bundle, job: Job, codec: Codec) -> list[str]:
    """Return the labels of the parts in which `job` differs from the stored one."""
    is_same_python = stored.python == PYTHON_VERSION
    if stored.format == 1:
        changes = _list_format1_changes(stored, new, job, codec)
    else:
        changes = {label for label, _ in stored.fingerprints.items() ^ new.fingerprints.items()}
        if not is_same_python:
            changes.discard(CODE_LABEL_PREFIX + new.name)
    if stored.has_bytecode and not is_same_python:
        # Bytecode cannot be compared between Python versions, but the script's text can.
        old_text, new_text = (
            script and [*script.files.values()] for script in (stored.script, new.script)
        )
        if old_text != new_text:
            changes.add(f"the text of the script (last run by Python {stored.python})")
    return sorted(changes)


def _list_format1_changes(stored: Bundle, new: Bundle, job: Job, codec: Codec) -> set[str]:
    """Return the labels of the parts in which `job` differs from a format 1 job.

    Format 1's fingerprints depend on the Python version, so its stored job is compared.
    """
    assert codec.job_pickler and codec.modules
    if stored.name != new.name:
        return {f"the job (it was {stored.name})"}
    try:
        old = StoredJobInspector(
            stored.pickled, codec.job_pickler.classes, stored.python == PYTHON_VERSION
        )
    except Exception as error:
        return {f"what the stored job refers to ({capture_error(error).summary})"}
    old_parts = label_data(old.job, new.name, old.variables, old.class_attributes)
    new_parts = label_job_data(job, new.name, codec.job_pickler)
    # The two formats hold different sets of a script's variables, but the same attributes.
    labels = old_parts.keys() & new_parts.keys()
    changes = {
        label for label in old_parts.keys() ^ new_parts.keys() if label.startswith(f"{new.name}.")
    }
    old_fingerprints, new_fingerprints = (
        compute_fingerprints({label: parts[label] for label in labels}, with_code=False)
        for parts in (old_parts, new_parts)
    )
    changes |= {label for label, _ in old_fingerprints.items() ^ new_fingerprints.items()}
    code_objects = [function.__code__ for function in codec.job_pickler.functions]
    changes.update(list_changed_code(old.code_objects, code_objects))
    return changes.union(list_changed_literals(old.module_globals, codec.modules))


def list_package_changes(stored: Bundle) -> list[str]:
    changes = list_version_changes(stored.package_versions)
    return [f"the package {name} (from {old} to {new})" for name, old, new in changes]
