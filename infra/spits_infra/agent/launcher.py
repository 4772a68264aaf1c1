"""Runs on the head: starts or resumes the client's job, with its paths mapped to the head's.

The roles get the client's own bundle, in which only the paths differ. So they compute what local
slots would, on every attempt.
"""

import dataclasses
import logging
import os
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from spits.bundling.builder import build_bundle
from spits.bundling.bundle import Bundle, JobFile, load_job
from spits.bundling.inputs import build_input_manifest
from spits.bundling.package_versions import list_version_changes
from spits.bundling.path_rewriting import PathRewriter
from spits.cli.foreground import INTERRUPTED_EXIT_STATUS, report_final_status, run_attempt
from spits.error_info import capture_error
from spits.errors import SpitsError, TaskFailed
from spits.job import Job, run_deferred_init
from spits.launch.resume_validation import validate_inputs
from spits.launch.run_spec import AttemptSpec
from spits.log_forwarding import set_launcher_handlers
from spits.logs import log_to_stderr
from spits.serialization import Codec
from spits.store.run_directory import RunDirectory, is_run_directory
from spits_infra.agent.paths import InstancePaths
from spits_infra.client.map_job import Map
from spits_infra.generator_states import restore_generator_states
from spits_infra.log_relay import capture_records
from spits_infra.run_spec import CloudRunSpec, decode_cloud_document

_log = logging.getLogger("spits")


def _relocate_bundle(bundle: Bundle, run_spec: CloudRunSpec, paths: InstancePaths) -> Bundle:
    """Return the client's bundle with the head's paths and package versions."""
    relocations = paths.build_path_mapping(run_spec)
    rewriter = PathRewriter({old: new for old, new in relocations.items() if os.path.isabs(old)})
    outputs = [Path(relocations[output]) for output in bundle.outputs]
    input_paths = [*(manifest.path for manifest in bundle.inputs), *bundle.urls]
    # The job's requirements may specify other versions than the client has.
    versions = {name: new for name, _, new in list_version_changes(bundle.package_versions)}
    return replace(
        bundle,
        pickled=rewriter.rewrite_pickles(bundle.pickled),
        relocations=relocations,
        inputs=[build_input_manifest(Path(relocations[path]), outputs) for path in input_paths],
        outputs=list(map(str, outputs)),
        urls=[],
        working_directory=os.getcwdb(),
        package_versions=bundle.package_versions | versions,
        is_journalled=True,
    )


def _rebuild_bundle(job: Job, bundle: Bundle, run_directory: Path) -> tuple[Bundle, Codec]:
    """Bundle a job whose constructor has run on the head, with the client's process state."""
    job_file = bundle.job_file and JobFile(
        sys.modules[bundle.job_file.module].__file__ or "", bundle.job_file.module
    )
    rebuilt, codec = build_bundle(job, run_directory, job_file)
    rebuilt = replace(
        rebuilt,
        script=bundle.script,
        main_module=bundle.main_module,
        process_state=bundle.process_state,
        environment=bundle.environment | rebuilt.environment,
        relocations=bundle.relocations,
    )
    return rebuilt, codec


def _build_attempt_spec(paths: InstancePaths, listen_address: str) -> AttemptSpec:
    run_spec = decode_cloud_document(CloudRunSpec, paths.run_spec_file.read_bytes())
    bundle = msgspec.msgpack.decode(paths.bundle_file.read_bytes(), type=Bundle)
    bundle = _relocate_bundle(bundle, run_spec, paths)
    set_launcher_handlers(bundle.process_state.log_handlers if bundle.process_state else {})
    try:
        loaded_job, codec = load_job(bundle)
        restore_generator_states(paths.generator_states_file.read_bytes())
        job = run_deferred_init(loaded_job)
    except Exception as error:
        raise capture_error(error, "The job cannot be loaded on the head").to_exception() from None
    if type(job).begin is not Job.begin and not isinstance(job, Map):
        paths.clears_outputs_marker.touch()
    if job is not loaded_job:
        bundle, codec = _rebuild_bundle(job, bundle, paths.run_directory)
    if is_run_directory(paths.run_directory):
        # The code is the same as before, unless the user passed --accept-changed-code.
        run_directory = RunDirectory.open(paths.run_directory)
        validate_inputs(run_directory.read_bundle().inputs, bundle.inputs)
    else:
        run_directory = RunDirectory.create(paths.run_directory)
    settings = dataclasses.replace(run_spec.settings, workers=0, listen=listen_address)
    return AttemptSpec(bundle, codec, job.tasks, settings, run_directory, retains_files=True)


def _run_attempt(attempt_spec: AttemptSpec, paths: InstancePaths) -> int:
    """Run the job, write the files that the agent reports, and return the exit status."""
    attempt = run_attempt(attempt_spec)
    report_final_status(attempt.get_status(), False, sys.stderr)
    if not (error := attempt.get_error()):
        return 0 if attempt.get_status().state == "done" else INTERRUPTED_EXIT_STATUS
    _log.error("%s", error)
    if attempt.has_bad_input or not attempt.is_resumable:
        paths.needs_new_run_marker.touch()
    failures = attempt.failures.first_failures
    if isinstance(error, TaskFailed) and failures:
        paths.exception_file.write_bytes(failures[min(failures)].exception or b"")
    return error.exit_status


def main(root: str, listen_address: str) -> int:
    log_to_stderr()
    paths = InstancePaths(Path(root))
    capture_records(paths.log_records_file)
    try:
        return _run_attempt(_build_attempt_spec(paths, listen_address), paths)
    except SpitsError as error:
        print(error, file=sys.stderr)
        paths.launch_error_file.write_text(str(error))
        return error.exit_status
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT_STATUS


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
