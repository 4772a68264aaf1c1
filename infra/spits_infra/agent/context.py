"""What the head's and the workers' agents share: clients, paths, the run lease and polling."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from spits.errors import JobFailed
from spits_infra.agent.bootstrap import prepare_instance
from spits_infra.agent.paths import InstancePaths
from spits_infra.agent.run_lease import RunLease
from spits_infra.aws.metadata import InstanceMetadataClient
from spits_infra.aws.s3 import S3ObjectStore
from spits_infra.log_filter import RepeatedMessageFilter, create_filtered_logger
from spits_infra.object_store import ObjectStore
from spits_infra.run_spec import (
    POLL_SECONDS,
    CloudRunSpec,
    InstanceRole,
    ObjectKeys,
    decode_cloud_document,
)
from spits_optimizer.providers.aws.clients import create_client
from spits_optimizer.providers.aws.config import DEFAULT_TABLE_NAME
from spits_optimizer.providers.aws.metrics import CloudWatchMetrics
from spits_optimizer.providers.aws.store import DynamoStateStore

DRAIN_TIMEOUT_SECONDS = 12 * POLL_SECONDS
"""How long a Worker may take to finish its tasks after the run lease has expired."""

_MAX_UPLOADED_LOG_BYTES = 10**6


class AgentContext:
    """Creating one starts the threads that poll the run lease and upload the log."""

    def __init__(
        self, role: InstanceRole, bucket_name: str, keys: ObjectKeys, root: Path, metadata_url: str
    ) -> None:
        self.role = role
        self.keys = keys
        self.paths = InstancePaths(root)
        self.metadata = InstanceMetadataClient(metadata_url)
        self.instance_id = self.metadata.get_item("instance-id")
        self.bucket: ObjectStore = S3ObjectStore(create_client("s3", None), bucket_name)
        self.run_spec: CloudRunSpec = decode_cloud_document(
            CloudRunSpec, self.bucket.read_object(keys.run_spec)
        )
        self.metrics = CloudWatchMetrics(create_client("cloudwatch", None, attempts=2), keys.run_id)
        self.state_store = DynamoStateStore(
            create_client("dynamodb", None, attempts=2), DEFAULT_TABLE_NAME, keys.run_id
        )
        self.lease = RunLease(self.state_store, self.instance_id, is_head=role == "head")
        self._environment = (
            dict(os.environ) | self.paths.environment | self.run_spec.fleet_settings["env"]
        )
        self._uploaded_log_bytes = 0
        start_periodic_task(POLL_SECONDS, self.lease.poll_directives)
        start_periodic_task(6 * POLL_SECONDS, self._upload_log)

    def bootstrap_instance(self, is_cancelled: Callable[[], bool]) -> bool:
        """Install and download what the job needs. Return False if cancelled before the end."""
        future = ThreadPoolExecutor(1).submit(
            prepare_instance, self.run_spec, self.role, self.bucket, self.paths, self._environment
        )
        wait_until(lambda: future.done() or is_cancelled())
        if not future.done():
            return False
        try:
            future.result()
        except OSError as error:
            raise JobFailed(f"The {self.role} cannot be set up: {error}.") from None
        return True

    def start_module(
        self,
        module: str,
        *arguments: object,
        stdout: IO[bytes] | None = None,
        interpreter_flags: Sequence[str] = (),
    ) -> subprocess.Popen[bytes]:
        """Start `python -m module` with the job's working directory and environment."""
        return subprocess.Popen(
            [sys.executable, *interpreter_flags, "-P", "-m", module, *map(str, arguments)],
            cwd=self.paths.map_client_path(self.run_spec.cwd),
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
        )

    def _upload_log(self) -> None:
        with self.paths.log_file.open("rb") as log:
            size_bytes = log.seek(0, os.SEEK_END)
            if size_bytes != self._uploaded_log_bytes:
                log.seek(max(0, size_bytes - _MAX_UPLOADED_LOG_BYTES))
                key = self.keys.get_log_key(self.role, self.instance_id)
                self.bucket.put_object(key, log.read(_MAX_UPLOADED_LOG_BYTES))
                self._uploaded_log_bytes = size_bytes


def start_periodic_task(interval_seconds: float, callback: Callable[[], object]) -> None:
    """Call `callback` repeatedly, and log its errors.

    Each task has a thread, so that an outage of one service delays no other task.
    """
    log_filter = RepeatedMessageFilter()
    log = create_filtered_logger(log_filter)

    def run_forever() -> None:
        while True:
            try:
                callback()
                log_filter.clear_history()
            except Exception as error:
                log.warning("%s", error)
            time.sleep(interval_seconds)

    threading.Thread(target=run_forever, daemon=True).start()


def wait_until(condition: Callable[[], object], timeout_seconds: float = float("inf")) -> None:
    """Poll `condition` until it is true or the timeout passes, which is not an error."""
    deadline = time.monotonic() + timeout_seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS / 5)
