"""Prepares the validated specification of an attempt: a new run, or the resume of a stored one."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from spits.bundling.builder import build_bundle
from spits.bundling.bundle import Bundle, JobFile, load_job
from spits.bundling.inputs import build_input_manifest
from spits.committer.commit_log import COMMIT_LOG_NAME
from spits.error_info import capture_error
from spits.errors import UsageError
from spits.job import Job
from spits.launch import resume_validation
from spits.serialization import Codec, decode_batch
from spits.settings import RunSettings
from spits.store.run_directory import RunDirectory
from spits.store.status import RunStatus
from spits.task_files.import_streams import share_open_streams


@dataclasses.dataclass(frozen=True)
class AttemptSpec:
    bundle: Bundle
    codec: Codec
    tasks: Callable[[], Iterable[Any]]
    settings: RunSettings
    run_directory: RunDirectory | None
    retains_files: bool = False
    """Whether the run directory keeps a copy of each file delivered from another host."""


@dataclasses.dataclass(frozen=True)
class FinishedRun:
    """A stored run that has no task left to compute."""

    status: RunStatus
    decode_result: Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class MapInput:
    """Replaces the job's name and `tasks()` when the caller supplies the items."""

    name: str
    tasks: Iterable[Any]


def prepare_new_run(
    job: Job,
    settings: RunSettings,
    path: Path | None,
    job_file: JobFile | None = None,
    map_input: MapInput | None = None,
) -> AttemptSpec:
    if path is None and (settings.listen or settings.workers == 0 or settings.remote_committer):
        raise UsageError(
            "listen, workers=0 and remote_committer require dir=..., which holds the join.json."
        )
    directory = RunDirectory.create(path) if path else None
    with _close_on_error(directory):
        return _build_spec(job, settings, directory, job_file, map_input)


def prepare_resume_with_job(
    job: Job,
    setting_overrides: Mapping[str, Any],
    path: Path,
    accept_changed_code: bool,
    map_input: MapInput | None = None,
) -> AttemptSpec | FinishedRun:
    """Prepare to resume the run in `path` with a job that the caller has constructed again."""
    directory = RunDirectory.open(path)
    with _close_on_error(directory):
        stored = directory.read_bundle()
        settings = dataclasses.replace(directory.info.settings, **setting_overrides)
        spec = _build_spec(job, settings, directory, None, map_input)
        if stored.is_map != spec.bundle.is_map:
            raise UsageError(f"{path} holds a run of {'spits.map' if stored.is_map else 'a Job'}.")
        resume_validation.validate_inputs(stored.inputs, spec.bundle.inputs)
        changes = resume_validation.list_changed_sources(stored)
        changes += resume_validation.list_job_changes(stored, spec.bundle, job, spec.codec)
        status = directory.read_status()
        if status and _is_complete(status) and not map_input:
            if changes:
                raise UsageError(
                    f"{path} holds a finished run of another job: {', '.join(changes)} changed. "
                    "Give another directory."
                )
            codec, encoded_result = spec.codec, directory.read_result()
            codec.format1_python = stored.format1_python
            directory.close()
            return FinishedRun(
                status, lambda: codec.decode_value(decode_batch([encoded_result])[0])
            )
        changes += resume_validation.list_package_changes(stored)
        resume_validation.validate_code_changes(changes, accept_changed_code)
        _discard_finished_commit_log(directory)
        return _inherit_journal_format(spec, stored)


def prepare_resume_from_directory(
    setting_overrides: Mapping[str, Any], path: Path, accept_changed_code: bool
) -> AttemptSpec | RunStatus:
    """Prepare to resume the job stored in `path`, or return its status if it is complete.

    This changes to the working directory in which the run started.
    """
    directory = RunDirectory.open(path)
    with _close_on_error(directory):
        status = directory.read_status()
        if status and _is_complete(status):
            _warn_about_missing_outputs(directory)
            directory.close()
            return status
        stored = directory.read_bundle()
        settings = dataclasses.replace(directory.info.settings, **setting_overrides)
        resume_validation.validate_self_contained(stored, path)
        changes = resume_validation.list_changed_sources(stored)
        changes += resume_validation.list_package_changes(stored)
        resume_validation.validate_code_changes(changes, accept_changed_code)
        with contextlib.suppress(FileNotFoundError):
            os.chdir(directory.info.cwd)
        job, codec = _load_stored_job(stored, is_edited=bool(changes))
        exempt_paths = set(stored.executable_inputs)
        if changes:
            spec = _build_spec(job, settings, directory, stored.job_file, None)
            bundle = msgspec.structs.replace(spec.bundle, script=stored.script)
            spec = _inherit_journal_format(dataclasses.replace(spec, bundle=bundle), stored)
        else:
            ignored_paths = [directory.path, *map(Path, stored.outputs)]
            inputs = [build_input_manifest(Path(old.path), ignored_paths) for old in stored.inputs]
            bundle = msgspec.structs.replace(stored, inputs=inputs)
            changed_inputs = resume_validation.list_changed_executables(stored, inputs)
            resume_validation.validate_code_changes(changed_inputs, accept_changed_code)
            if not settings.remote_committer:
                changed_inputs += resume_validation.find_changed_unread_inputs(
                    job, stored, inputs, directory
                )
            if changed_inputs:
                # A new version makes the Workers that are waiting to reconnect reload the job.
                bundle = msgspec.structs.replace(bundle, version=os.urandom(6).hex())
            exempt_paths.update(changed_inputs)
            spec = AttemptSpec(bundle, codec, job.tasks, settings, directory)
        resume_validation.validate_inputs(
            [manifest for manifest in stored.inputs if manifest.path not in exempt_paths],
            [manifest for manifest in spec.bundle.inputs if manifest.path not in exempt_paths],
        )
        _discard_finished_commit_log(directory)
        return spec


def _build_spec(
    job: Job,
    settings: RunSettings,
    directory: RunDirectory | None,
    job_file: JobFile | None,
    map_input: MapInput | None,
) -> AttemptSpec:
    bundle, codec = build_bundle(
        job,
        directory.path if directory else None,
        job_file,
        map_input.name if map_input else None,
        is_local=directory is None and settings.engine is None,
    )
    if bundle.urls:
        raise UsageError(
            f"The input {bundle.urls[0]} is a URL, which only a run on a fleet fetches. Download "
            "it first."
        )
    if map_input:
        return AttemptSpec(bundle, codec, lambda: map_input.tasks, settings, directory)
    try:
        job_copy: Job = codec.decode_value(codec.encode_value(job)[0])
    except Exception as error:
        raise UsageError(str(capture_error(error, "The job cannot be unpickled"))) from None
    return AttemptSpec(bundle, codec, job_copy.tasks, settings, directory)


def _load_stored_job(stored: Bundle, is_edited: bool) -> tuple[Job, Codec]:
    try:
        job, codec = load_job(stored, edited=is_edited)
    except Exception as error:
        raise UsageError(str(capture_error(error, "The job cannot be loaded"))) from None
    if codec.restorer:
        share_open_streams(codec.restorer.list_data_bindings().values())
    return job, codec


def _inherit_journal_format(spec: AttemptSpec, stored: Bundle) -> AttemptSpec:
    """Let a new bundle read the format 1 pickles that the run's journal may still hold."""
    spec.codec.format1_python = stored.format1_python
    bundle = msgspec.structs.replace(spec.bundle, format1_python=stored.format1_python)
    return dataclasses.replace(spec, bundle=bundle)


def _is_complete(status: RunStatus) -> bool:
    """Return False for a run that finished with allowed failures, as a resume retries those."""
    return status.state == "done" and not status.failed


def _discard_finished_commit_log(directory: RunDirectory) -> None:
    """Commit everything again if the user has deleted the status.json of a finished run."""
    path = directory.path
    if (path / "result.pickle").exists() and not (path / "status.json").exists():
        (path / COMMIT_LOG_NAME).unlink(missing_ok=True)


def _warn_about_missing_outputs(directory: RunDirectory) -> None:
    if directory.info.settings.remote_committer:
        return
    for output in directory.read_bundle().outputs:
        if not os.path.exists(output):
            logging.getLogger("spits").warning(
                "%s does not exist. To write it from the journal, delete %s and resume again.",
                output,
                directory.path / "status.json",
            )


@contextlib.contextmanager
def _close_on_error(directory: RunDirectory | None) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if directory:
            directory.close()
        raise
