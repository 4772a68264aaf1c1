"""Prepares the first attempt or a resume of a run, uploads it, and launches its head."""

import dataclasses
import logging
import os
import re
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from spits.bundling.bundle import Bundle
from spits.bundling.inputs import build_input_manifest
from spits.bundling.sources import collect_sources
from spits.decoding import add_file_location, read_text, resolve_setting_path
from spits.errors import UsageError
from spits.launch.resume_validation import find_changed_script
from spits.settings import RunSettings
from spits.store.status import RunStatus
from spits.task_files.sharing import list_directories
from spits.units import format_count, format_quantity
from spits_infra.aws.account import LAUNCH_TEMPLATE_NAME, AwsAccount
from spits_infra.aws.cost_estimate import CostEstimate
from spits_infra.aws.preflight import PreflightResult, run_preflight
from spits_infra.aws.stacks import read_template
from spits_infra.client.packages import build_requirements_files, build_spits_wheel
from spits_infra.client.runs import CloudRun
from spits_infra.generator_states import GENERATOR_STATES_NAME, dump_generator_states
from spits_infra.object_store import ObjectStore, run_in_threads
from spits_infra.run_spec import CloudRunSpec, HeadStatus, get_staged_input_key
from spits_optimizer.config import encode_fleet_config
from spits_optimizer.provider import (
    ConfigurationError,
    InsufficientCapacityError,
    LaunchRejectedError,
    LaunchRequest,
    QuotaExceededError,
)
from spits_optimizer.providers.aws.config import CloudFleetConfig
from spits_optimizer.providers.aws.instances import Ec2InstanceClient
from spits_optimizer.providers.aws.template import LaunchTemplate

_MAX_STAGED_AGE_SECONDS = 15 * 86400
"""Half the lifetime of a staged input in storage.yaml. An older one is uploaded again."""

_SUPPORTED_OPTIONS = {"retries", "task_timeout", "allow_failures"}
_log = logging.getLogger("spits")


@dataclasses.dataclass(frozen=True)
class PreparedAttempt:
    """An attempt that has passed the preflight checks. Nothing is uploaded or launched yet."""

    account: AwsAccount
    run_spec: CloudRunSpec
    boot_files: dict[str, bytes]
    """The files that instances download, by name."""
    preflight: PreflightResult

    @property
    def cost_estimate(self) -> CostEstimate:
        return self.preflight.cost_estimate

    def submit_attempt(self) -> CloudRun:
        """Upload the inputs and boot files, register the run and launch its head."""
        bucket, keys = self.account.bucket, self.run_spec.keys
        _stage_inputs(bucket, self.run_spec)
        run_in_threads(
            lambda name: bucket.put_object(keys.get_boot_file_key(name), self.boot_files[name]),
            self.boot_files,
        )
        # Timed after the uploads, since a head that is not listed soon after this counts as lost.
        registration = dataclasses.replace(self.preflight.registration, registered_at=time.time())
        run_spec = replace(self.run_spec, registration_json=registration.to_json())
        if not bucket.put_if_absent(keys.run_spec, msgspec.json.encode(run_spec)):
            raise UsageError(f"Another client has just resumed {self.run_spec.run_id}.")
        run = CloudRun(self.account, run_spec)
        try:
            # Registered first, so that the optimizer manages the head even if this process dies.
            self.account.get_registry().put_registration(registration)
            self._launch_head(run)
        except (LaunchRejectedError, QuotaExceededError, ConfigurationError) as error:
            status = RunStatus(job=self.run_spec.job_name, state="failed", error=str(error))
            head_status = HeadStatus(run_status=status, is_saved=True)
            bucket.put_object(keys.head_status, msgspec.json.encode(head_status))
            raise type(error)(f"The head cannot be launched. {error}") from None
        except BaseException:
            run.request_end_state("stopped")  # the launch may have succeeded
            raise
        return run

    def _launch_head(self, run: CloudRun) -> None:
        """Launch the head on demand, in the first zone that has capacity."""
        ec2, fleet = self.account.get_client("ec2"), self.preflight.registration.fleet
        template = LaunchTemplate(ec2, LAUNCH_TEMPLATE_NAME, fleet.subnets)
        zones = sorted(template.subnets)
        for zone_index, zone in enumerate(zones):
            token = f"{run.head_token_prefix}-{zone_index}"
            request = LaunchRequest(token, self.preflight.head_type, zone, False, 1)
            arguments = template.build_launch_arguments(zone) | self.preflight.head_launch_arguments
            try:
                Ec2InstanceClient(ec2, fleet.run).launch_instances(request, arguments, "head")
                return
            except InsufficientCapacityError:
                if zone == zones[-1]:
                    raise


def generate_run_id(job_name: str) -> str:
    slug = re.sub(r"[^a-z0-9]+", "-", job_name.lower())[:20].strip("-") or "job"
    return f"{slug}-{time.strftime('%Y%m%d-%H%M')}-{os.urandom(3).hex()}"


def prepare_first_attempt(
    run_id: str,
    bundle: Bundle,
    run_options: Mapping[str, Any],
    fleet: CloudFleetConfig,
    config_path: Path,
) -> PreparedAttempt:
    wheel_name, wheel = build_spits_wheel()
    main_path = getattr(sys.modules["__main__"], "__file__", None)
    if bundle.job_file:
        script_path: str | None = bundle.job_file.path
    else:
        script_path = main_path and os.path.abspath(main_path)
    fleet_settings = encode_fleet_settings(fleet, config_path)
    boot_files = _build_job_files(bundle, fleet_settings, script_path) | {
        wheel_name: wheel,
        "boot.sh": read_template("boot.sh").encode(),
        GENERATOR_STATES_NAME: dump_generator_states(),
    }
    run_spec = CloudRunSpec(
        run_id=run_id,
        job_name=bundle.name,
        created_at=time.time(),
        client_host=socket.gethostname(),
        cwd=os.getcwd(),
        script_path=script_path,
        python_version=bundle.python,
        settings=_apply_run_options(RunSettings(), run_options),
        requirements=bundle.requirements,
        inputs=bundle.inputs,
        input_urls=bundle.urls,
        outputs=bundle.outputs,
        fleet_settings=fleet_settings,
        directories=list_directories([os.getcwdb(), *map(os.fsencode, bundle.outputs)]),
    )
    return _check_attempt(AwsAccount(fleet.region), run_spec, boot_files)


def prepare_resume(
    run: CloudRun,
    run_options: Mapping[str, Any],
    limits: Mapping[str, Any],
    new_fleet_settings: dict[str, Any] | None,
    accept_changed_code: bool,
) -> PreparedAttempt:
    """Prepare the next attempt of `run`. `limits` overrides `max_cost` and `max_time`.

    On any client, it keeps the first attempt's versions of SPITS, Python and the packages.
    """
    previous_spec, bucket = run.spec, run.account.bucket
    fleet_settings = (new_fleet_settings or previous_spec.fleet_settings) | dict(limits)
    if fleet_settings["region"] != run.account.region:
        raise UsageError(f"{run.id} is in {run.account.region}, and must be resumed there.")
    prefix = previous_spec.keys.get_boot_file_key()
    boot_files = {
        info.key.removeprefix(prefix): bucket.read_object(info.key)
        for info in bucket.list_objects(prefix)
    }
    if accept_changed_code:
        bundle = _reload_sources(msgspec.msgpack.decode(boot_files["job.msgpack"], type=Bundle))
        boot_files |= _build_job_files(bundle, fleet_settings, previous_spec.script_path)
    elif (
        new_fleet_settings and _read_requirements(fleet_settings) != boot_files["requirements.txt"]
    ):
        raise UsageError("The requirements have changed. To use them, pass --accept-changed-code.")
    run_spec = replace(
        previous_spec,
        attempt=previous_spec.attempt + 1,
        fleet_settings=fleet_settings,
        settings=_apply_run_options(previous_spec.settings, run_options),
    )
    return _check_attempt(run.account, run_spec, boot_files)


def encode_fleet_settings(fleet: CloudFleetConfig, config_path: Path) -> dict[str, Any]:
    """Return the settings as a table, with `requirements` resolved relative to `config_path`."""
    if fleet.requirements:
        with add_file_location(config_path):
            requirements_path = resolve_setting_path(
                config_path.absolute().parent, fleet.requirements, "requirements"
            )
        fleet = dataclasses.replace(fleet, requirements=str(requirements_path))
    return encode_fleet_config(fleet)


def _check_attempt(
    account: AwsAccount, run_spec: CloudRunSpec, boot_files: dict[str, bytes]
) -> PreparedAttempt:
    wheel_name = next(name for name in boot_files if name.endswith(".whl"))
    preflight = run_preflight(account, run_spec, boot_files["boot.sh"].decode(), wheel_name)
    return PreparedAttempt(account, run_spec, boot_files, preflight)


def _apply_run_options(settings: RunSettings, run_options: Mapping[str, Any]) -> RunSettings:
    if unsupported := run_options.keys() - _SUPPORTED_OPTIONS:
        raise UsageError(f"A run on a fleet takes no --{min(unsupported).replace('_', '-')}.")
    return dataclasses.replace(settings, **run_options)


def _build_job_files(
    bundle: Bundle, fleet_settings: Mapping[str, Any], script_path: str | None
) -> dict[str, bytes]:
    """Return the boot files that depend on the job's code: its bundle and its requirements."""
    requirements = fleet_settings.get("requirements")
    requirements_path = None if requirements is None else Path(requirements)
    has_custom_setup = bool(fleet_settings["setup"] or fleet_settings.get("image"))
    return build_requirements_files(bundle, requirements_path, has_custom_setup, script_path) | {
        "job.msgpack": msgspec.msgpack.encode(bundle),
        "requirements.txt": _read_requirements(fleet_settings),
    }


def _read_requirements(fleet_settings: Mapping[str, Any]) -> bytes:
    if "requirements" not in fleet_settings:
        return b""
    return read_text(Path(fleet_settings["requirements"])).encode()


def _reload_sources(bundle: Bundle) -> Bundle:
    """Return `bundle` with the current content of its source files on this host."""
    if script_path := find_changed_script(bundle):
        raise UsageError(
            f"The job is defined in {script_path}, which has changed, and a resume cannot load a "
            "changed script. Run the script again as a new run, or resume without "
            "--accept-changed-code to continue with the earlier code."
        )
    for manifest in bundle.inputs:
        path = Path(manifest.path)
        if manifest.path not in bundle.executable_inputs or not path.exists():
            continue
        current_manifest = build_input_manifest(path, list(map(Path, bundle.outputs)))
        if change := manifest.describe_first_change(current_manifest):
            raise UsageError(
                f"{change}, and a resume on a fleet keeps the programs and inputs that the run "
                "began with. Start a new run, or resume without --accept-changed-code."
            )
    source_paths = [Path(root.path, name) for root in bundle.sources for name in root.files]
    if missing_paths := [path for path in source_paths if not path.is_file()]:
        raise UsageError(
            "--accept-changed-code reads the job's files at their original paths, and "
            f"{missing_paths[0]} does not exist."
        )
    sys.path += [root.path for root in bundle.sources]
    module_files = [file for root in bundle.sources for file in root.get_module_files()]
    sources = collect_sources(module_files, Path(bundle.job_file.path) if bundle.job_file else None)
    # The modules' state was captured from the first sources, and must not undo the edits.
    state_sources = (bundle.state_sources or bundle.sources) if bundle.module_states else []
    return replace(bundle, sources=sources, state_sources=state_sources)


def _stage_inputs(bucket: ObjectStore, run_spec: CloudRunSpec) -> None:
    """Upload the input files that the bucket lacks. Keys are digests, so all runs share them."""
    pending_uploads = {
        get_staged_input_key(file): (file, file.resolve_path(Path(run_spec.cwd, manifest.path)))
        for manifest in run_spec.inputs
        for file in manifest.files
    }
    if not pending_uploads:
        return
    for info in bucket.list_objects("staged/"):
        if info.key in pending_uploads:
            file, path = pending_uploads[info.key]
            is_recent = time.time() - info.modified_at < _MAX_STAGED_AGE_SECONDS
            if is_recent or not file.matches_file(path):  # a changed file cannot renew the copy
                del pending_uploads[info.key]
    if pending_uploads:
        size = format_quantity(sum(file.size for file, _ in pending_uploads.values()))
        _log.info("Uploading %s, %sB ...", format_count(len(pending_uploads), "input file"), size)

    def upload_input(key: str) -> None:
        file, path = pending_uploads[key]
        if file.matches_file(path):
            bucket.upload_file(path, key)
            if file.matches_file(path):
                return
            bucket.delete_objects([key])  # its content does not match the digest in its key
        raise UsageError(f"The input {path} is missing or has changed, and the bucket has no copy.")

    run_in_threads(upload_input, pending_uploads)
