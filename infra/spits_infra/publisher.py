"""Publishes the status.json of a Worker or a run as CloudWatch metrics.

    python -m spits_infra.publisher DIR --run NAME --instance-id ID

It runs in a separate process, so a CloudWatch outage never blocks the tasks.
"""

import sys
import time
from pathlib import Path
from typing import Annotated

import cyclopts
from cyclopts import Parameter

from spits.errors import SpitsError
from spits.store.status import LAST_COMMITS, RunStatus, WorkerStatus, read_status
from spits_infra.log_filter import RepeatedMessageFilter, create_filtered_logger
from spits_optimizer.model import JobProgress, JobState
from spits_optimizer.provider import InstanceHeartbeat
from spits_optimizer.providers.aws.clients import create_client
from spits_optimizer.providers.aws.metrics import CloudWatchMetrics

SAVED_MARKER_NAME = "saved"
"""A file of this name in a run directory means that the outputs are stored outside the head."""

_MAX_STATUS_AGE_SECONDS = 30.0


class StatusPublisher:
    def __init__(
        self, metrics: CloudWatchMetrics, instance_id: str, status_directory: Path
    ) -> None:
        self._metrics = metrics
        self._instance_id = instance_id
        self._status_directory = status_directory
        self._log_filter = RepeatedMessageFilter()
        self._log = create_filtered_logger(self._log_filter)

    def publish_status(self, now: float) -> bool:
        """Return True if metrics were published. An error is logged once, and never raised."""
        try:
            status = read_status(self._status_directory)
            if isinstance(status, RunStatus):
                is_published = self._publish_progress(status, now)
            else:
                is_published = self._publish_heartbeat(status, now)
        except (SpitsError, OSError) as error:
            self._log.warning("Nothing was published. %s", error)
            return False
        self._log_filter.clear_history()
        return is_published

    def _publish_progress(self, status: RunStatus, now: float) -> bool:
        is_saved = (self._status_directory / SAVED_MARKER_NAME).exists()
        if progress := build_job_progress(status, is_saved, now):
            self._metrics.publish_progress(self._instance_id, progress)
        return progress is not None

    def _publish_heartbeat(self, status: WorkerStatus, now: float) -> bool:
        if heartbeat := build_heartbeat(status, now):
            units_per_dollar = None if heartbeat.stopped else status.units_per_dollar
            self._metrics.publish_heartbeat(self._instance_id, heartbeat, units_per_dollar)
        return heartbeat is not None


def build_heartbeat(status: WorkerStatus, now: float) -> InstanceHeartbeat | None:
    """Return the Worker's heartbeat, or None if it has not joined or its status is stale.

    The first heartbeat makes the optimizer drain the instance that this one replaces.
    """
    if status.state == "stopped":
        return InstanceHeartbeat(now, stopped=True)
    is_stale = now - status.updated > _MAX_STATUS_AGE_SECONDS
    if status.state == "starting" or not status.joined or is_stale:
        return None
    busy_fraction = status.busy / status.slots
    return InstanceHeartbeat(now, False, status.rate_mean, status.rate_stddev, busy_fraction)


def build_job_progress(status: RunStatus, is_saved: bool, now: float) -> JobProgress | None:
    """Return the job's progress, or None if the status of a running job is stale.

    The states `done` and `failed` make the optimizer terminate the head, so they require
    `is_saved`. `saving` terminates only the workers, which a long finish() does not need.
    """
    state: JobState = "done" if status.state == "done" else "failed"
    if status.state == "running":
        if now - status.updated > _MAX_STATUS_AGE_SECONDS:
            return None
        state = "saving" if status.waiting_for == LAST_COMMITS else "running"
    elif not is_saved:
        state = "saving"
    busy_slot_count = sum(worker.busy for worker in status.workers)
    units_per_second = sum(
        (worker.rate_mean or 0) * worker.busy / worker.slots for worker in status.workers
    )
    task_seconds = None
    if units_per_second and status.computed:
        task_seconds = status.units / status.computed * busy_slot_count / units_per_second
    finished_count = status.computed + status.failed
    return JobProgress(
        state,
        finished_count,
        status.total,
        status.units,
        status.seconds_left,
        task_seconds,
        now,
        busy_slot_count,
    )


def main(
    directory: Path,
    /,
    *,
    run_id: Annotated[str, Parameter(name="--run")],
    instance_id: str,
    region: str | None = None,
    interval_seconds: Annotated[float, Parameter(name="--every")] = 20.0,
) -> None:
    """Publish the status.json in DIRECTORY at intervals of --every seconds, until stopped."""
    if not 0 < interval_seconds <= 60:
        sys.exit(f"--every must be above 0 and at most 60 seconds; got {interval_seconds:g}.")
    try:
        metrics = CloudWatchMetrics(create_client("cloudwatch", region, attempts=2), run_id)
    except SpitsError as error:
        sys.exit(str(error))
    publisher = StatusPublisher(metrics, instance_id, directory)
    while True:
        publisher.publish_status(time.time())
        time.sleep(interval_seconds)


if __name__ == "__main__":
    cyclopts.run(main)
