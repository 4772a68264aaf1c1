"""Prepares an instance for the job: EFS mount, `setup` commands, packages and inputs."""

import logging
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from spits.errors import JobFailed, UsageError
from spits_infra.agent.paths import InstancePaths
from spits_infra.aws.s3 import S3ObjectStore, split_s3_url
from spits_infra.object_store import ObjectStore, run_in_threads
from spits_infra.run_spec import CloudRunSpec, InstanceRole, get_staged_input_key
from spits_optimizer.providers.aws.clients import create_client

_NFS_OPTIONS = "nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport"
_OUTPUT_TAIL_BYTES = 2000
_log = logging.getLogger("spits")


class _InputSource(NamedTuple):
    bucket: ObjectStore
    key: str
    mtime_ns: int


def prepare_instance(
    run_spec: CloudRunSpec,
    role: InstanceRole,
    bucket: ObjectStore,
    paths: InstancePaths,
    environment: dict[str, str],
) -> None:
    def run_step(description: str, *command: str | Path) -> None:
        """Run `command`, whose output goes to the agent's log. Raise JobFailed if it fails."""
        _log.info("%s ...", description)
        log_offset = paths.log_file.stat().st_size
        exit_status = subprocess.run(
            command, cwd=paths.state_directory, env=environment, stdin=subprocess.DEVNULL
        ).returncode
        if exit_status:
            output_tail = paths.log_file.read_bytes()[log_offset:][-_OUTPUT_TAIL_BYTES:]
            cause = f"{description} failed on the {role}, with status {exit_status}."
            raise JobFailed(f"{cause}\n{output_tail.decode(errors='replace')}".strip())

    directories = [paths.temp_directory, paths.map_client_path(run_spec.cwd)]
    if role == "head":
        directories += [paths.map_client_path(os.fsdecode(path)) for path in run_spec.directories]
    for directory in directories:
        directory.mkdir(parents=True, exist_ok=True)
    download_future = ThreadPoolExecutor(1).submit(_download_inputs, run_spec, bucket, paths)
    if efs_id := run_spec.fleet_settings.get("efs"):
        if not shutil.which("mount.nfs4"):
            run_step("Installing nfs-utils", "dnf", "install", "-y", "-q", "nfs-utils")
        paths.efs_mount.mkdir(parents=True, exist_ok=True)
        source = f"{efs_id}.efs.{run_spec.fleet_settings['region']}.amazonaws.com:/"
        run_step(
            "Mounting the EFS", "mount", "-t", "nfs4", "-o", _NFS_OPTIONS, source, paths.efs_mount
        )
    if setup_commands := run_spec.fleet_settings["setup"]:
        (paths.state_directory / "setup.sh").write_text("\n".join(setup_commands))
        run_step("Running `setup`", "bash", "-e", "-o", "pipefail", "setup.sh")
    if requirements := bucket.read_object(run_spec.keys.get_boot_file_key(f"{role}.txt")):
        (paths.state_directory / "job.txt").write_bytes(requirements)
        command = "uv pip install --quiet --requirement job.txt --constraint constraints.txt"
        run_step("Installing the job's packages", *command.split())
    download_future.result()
    _log.info("The %s is set up.", role)


def _download_inputs(run_spec: CloudRunSpec, bucket: ObjectStore, paths: InstancePaths) -> None:
    """Download the inputs from S3. The head is slower, and traffic between zones is charged.

    Each file gets the same path and modification time as on the head, so the Worker uses it
    without another transfer.
    """
    sources: dict[Path, _InputSource] = {}
    for manifest in run_spec.inputs:
        input_path = paths.map_client_path(run_spec.cwd, manifest.path)
        (input_path.parent if manifest.files else input_path).mkdir(parents=True, exist_ok=True)
        for file in manifest.files:
            source = _InputSource(bucket, get_staged_input_key(file), file.mtime_ns)
            sources[file.resolve_path(input_path)] = source
    for url in run_spec.input_urls:
        if not url.startswith("s3:"):
            continue
        bucket_name, key = split_s3_url(url)
        user_bucket = S3ObjectStore(create_client("s3", None), bucket_name)
        if not (objects := user_bucket.list_relative(key)):
            raise UsageError(f"There is nothing at {url}.")
        for name, info in objects.items():
            source = _InputSource(user_bucket, info.key, int(info.modified_at) * 10**9)
            sources[paths.map_url(url) / name] = source

    def download_input(path: Path) -> None:
        source = sources[path]
        source.bucket.download_file(source.key, path, source.mtime_ns)

    run_in_threads(download_input, sources)
