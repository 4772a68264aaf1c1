"""Submits the runs of `spits.run(fleet=...)` and `spits.map(fleet=...)`."""

import codecs
import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from spits.bundling.builder import build_bundle
from spits.bundling.bundle import Bundle
from spits.bundling.inputs import RUNS_DIRECTORY_NAME, build_input_manifest
from spits.error_info import capture_error
from spits.errors import UsageError
from spits.job import Job, MapJob
from spits.launch.run_spec import MapInput
from spits.paths import Input, Output
from spits.serialization import Codec
from spits_infra.client.map_job import Map, get_results_path, write_items
from spits_infra.client.run_handle import CloudRunHandle
from spits_infra.client.submit import generate_run_id, prepare_first_attempt
from spits_optimizer.providers.aws.config import read_cloud_fleet_config


def submit_run(
    job: Job,
    map_input: MapInput | None,
    *,
    config_path: Path,
    directory: Path | None,
    options: dict[str, Any],
    shows_progress: bool,
) -> CloudRunHandle | None:
    """Implement `spits.api.FleetBackend`."""
    print_message = _print_to_stderr if shows_progress else logging.getLogger("spits").info
    run_id = generate_run_id(map_input.name if map_input else type(job).__name__)
    directory = (directory or Path(RUNS_DIRECTORY_NAME, run_id)).absolute()
    items_path = directory / f"{run_id}-items.pickle"
    try:
        if map_input:
            assert isinstance(job, MapJob)
            results_path = get_results_path(directory, run_id)
            bundle, codec = _build_map_bundle(job, map_input, items_path, results_path)
            if items_path.stat().st_size == 0:
                return None
        else:
            with _translate_os_errors():
                bundle, codec = build_bundle(job, None)
        with _translate_os_errors():
            fleet = read_cloud_fleet_config(config_path)
            attempt = prepare_first_attempt(run_id, bundle, options, fleet, config_path)
        print_message(str(attempt.cost_estimate))
        if fleet.dry_run:
            raise UsageError(f"{config_path} says dry_run, so nothing was started.")
        run = attempt.submit_attempt()
    finally:
        if map_input:
            items_path.unlink(missing_ok=True)
    print_message(f"Started. If this program ends, the run goes on: {run.format_command('status')}")
    decode_text = codecs.getincrementaldecoder("utf-8")("replace").decode
    return CloudRunHandle(
        run, directory, lambda chunk: sys.stdout.write(decode_text(chunk)), print_message, codec
    )


def _build_map_bundle(
    map_job: MapJob, map_input: MapInput, items_path: Path, results_path: Path
) -> tuple[Bundle, Codec]:
    """Write the items to `items_path`, and bundle the job that reads them."""
    try:
        job = Map(map_job, Input(items_path), Output(results_path))
    except Exception as error:
        cause = capture_error(error).summary
        raise UsageError(f"The function cannot be pickled. {cause}") from error
    items_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Encoding the items needs the bundle's codec, so the bundle first lists an empty file.
    items_path.touch(mode=0o600)
    with _translate_os_errors():
        bundle, codec = build_bundle(job, None)
    write_items(items_path, map_input.tasks, codec)
    inputs = [
        build_input_manifest(items_path, ()) if Path(manifest.path) == items_path else manifest
        for manifest in bundle.inputs
    ]
    return replace(bundle, inputs=inputs), codec


@contextlib.contextmanager
def _translate_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}.") from None


def _print_to_stderr(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
