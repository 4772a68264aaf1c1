"""Runs batches inside another engine's workers. Each of their threads acts as one slot."""

import os
import sys
import threading
import time
from typing import NamedTuple

import msgspec

from spits.bundling.bundle import Bundle, load_job
from spits.bundling.cache import create_scratch_directory
from spits.bundling.file_transfer import fetch_job
from spits.bundling.package_versions import validate_package_versions
from spits.error_info import ErrorInfo, capture_error
from spits.errors import UsageError
from spits.id_ranges import IdRange
from spits.job import set_unit_counter
from spits.task_resources import SlotResources, set_slot_resources
from spits.wire import messages
from spits.wire.credentials import JoinCredentials
from spits.wire.sockets import Frames
from spits.worker.batch_runner import BatchRunner
from spits.worker.slot_counters import create_private_counters

BatchResponse = tuple[messages.SlotReady | messages.BatchResult, Frames]

_FETCH_TIMEOUT_SECONDS = 3600.0


class JobPayload(NamedTuple):
    bundle: bytes
    credentials: JoinCredentials | None
    output_inodes: dict[str, int]
    """The inode of each output's parent directory on the launcher's host."""


class BatchRequest(NamedTuple):
    """A request without an `id_range` only sets up the slot."""

    attempt_id: str
    id_range: IdRange | None = None
    seconds: float = 0.0
    tasks: bytes = b""
    payload: JobPayload | None = None


class _SlotState(threading.local):
    attempt_id: str | None = None
    runner: BatchRunner | None = None
    response: BatchResponse | None = None
    unshared_outputs: dict[str, str] = {}  # noqa: RUF012


_slot = _SlotState()
_load_lock = threading.Lock()
_attempt_id_by_module: dict[str, str] = {}
"""The attempt for which each module of a job was imported in this process."""

local_attempt_ids: set[str] = set()
"""The attempts whose launcher is this process, as with a thread pool as the engine."""


def run_batch_request(request: BatchRequest) -> BatchResponse | None:
    """Run a request. Return None if it must be sent again with its `payload`."""
    if _slot.attempt_id != request.attempt_id:
        if request.payload is None:
            return None
        _slot.attempt_id = _slot.runner = None
        context = "The job cannot be loaded on the engine"
        try:
            with _load_lock:
                runner = _create_runner(request.attempt_id, request.payload)
            context = "setup_worker() failed"
            runner.set_up_job()
        except BaseException as error:
            return messages.SlotReady(capture_error(error, context)), ()
        _slot.attempt_id, _slot.runner = request.attempt_id, runner
    if request.id_range is None:
        return messages.SlotReady(), ()
    assert _slot.runner
    _slot.runner.run_batch(
        messages.RunBatch(request.id_range, time.monotonic() + request.seconds), request.tasks
    )
    response, _slot.response = _slot.response, None
    for output, copy in _slot.unshared_outputs.items():
        if os.path.isfile(copy) or any(files for _, _, files in os.walk(copy)):
            message = (
                f"work() wrote into the output {output} on {os.uname().nodename}, which does not "
                "share it, and an engine cannot deliver files. Write it in commit(), or join "
                "Workers with `spits worker` instead of using an engine."
            )
            return messages.SlotReady(ErrorInfo(message, is_usage_error=True)), ()
    return response


def _create_runner(attempt_id: str, payload: JobPayload) -> BatchRunner:
    bundle = msgspec.msgpack.decode(payload.bundle, type=Bundle)
    if bundle.python != messages.PYTHON_VERSION:
        raise UsageError(
            f"The run uses Python {bundle.python}, and the engine {messages.PYTHON_VERSION}."
        )
    # An engine's process outlives its jobs, and must not run this one on an earlier one's code.
    for module in (name for root in bundle.sources for name in root.get_module_files()):
        if attempt_id not in local_attempt_ids and _attempt_id_by_module.get(module) != attempt_id:
            sys.modules.pop(module, None)
            _attempt_id_by_module[module] = attempt_id
    set_unit_counter(_add_units)
    if attempt_id not in local_attempt_ids:
        set_slot_resources(SlotResources(bundle.requirements.cores))
        validate_package_versions(bundle.package_versions)
    copies, is_launcher = (
        _fetch_missing_inputs(bundle, payload.credentials),
        attempt_id in local_attempt_ids,
    )
    _slot.unshared_outputs = _redirect_unshared_outputs(payload.output_inodes)
    copies |= _slot.unshared_outputs
    job, codec = load_job(bundle, copies, runs_tasks=True, is_guest=True, is_launcher=is_launcher)
    return BatchRunner(job, codec, bundle, create_private_counters(), _store_response)


def read_output_inodes(outputs: list[str]) -> dict[str, int]:
    """Return the inode of each output's parent directory, or 0 if this host has none."""
    parents = {output: os.path.dirname(output) for output in outputs}
    return {
        output: os.stat(parent).st_ino if os.path.isdir(parent) else 0
        for output, parent in parents.items()
    }


def _redirect_unshared_outputs(launcher_inodes: dict[str, int]) -> dict[str, str]:
    """Map the outputs that this host does not share to empty paths, where a write is noticed."""
    inodes = read_output_inodes(list(launcher_inodes))
    unshared = [output for output, inode in inodes.items() if inode != launcher_inodes[output]]
    if not unshared:
        return {}
    directory = create_scratch_directory()
    return {output: str(directory / str(index)) for index, output in enumerate(unshared)}


def _fetch_missing_inputs(bundle: Bundle, credentials: JoinCredentials | None) -> dict[str, str]:
    missing_paths = [
        manifest.path
        for manifest in bundle.inputs
        if not manifest.exists_unchanged(bundle.working_directory)
    ]
    if not missing_paths:
        return {}
    if credentials is None:
        raise UsageError(
            f"{os.uname().nodename} lacks the input {missing_paths[0]}. Give --listen, so that the "
            "engine's hosts can fetch it."
        )
    timed_out = threading.Event()
    timer = threading.Timer(_FETCH_TIMEOUT_SECONDS, timed_out.set)
    timer.start()
    try:
        return fetch_job(
            credentials.manager_address, credentials.client_key, timed_out
        ).input_copies
    finally:
        timer.cancel()


def _store_response(result: messages.BatchResult, frames: Frames) -> None:
    _slot.response = result, [bytes(frame) for frame in frames]


def _add_units(units: float) -> None:
    if _slot.runner:
        _slot.runner.unit_counter.add_units(units)
