"""A worker instance's agent: runs the Worker until a drain, an interruption or lease expiry."""

import contextlib
import logging
import signal
import subprocess
import threading
import time

from spits.errors import UsageError
from spits.store.file_io import replace_file
from spits.store.status import WorkerStatus, read_status
from spits_infra.agent.context import (
    DRAIN_TIMEOUT_SECONDS,
    AgentContext,
    start_periodic_task,
    wait_until,
)
from spits_infra.publisher import StatusPublisher, build_heartbeat
from spits_infra.run_spec import POLL_SECONDS
from spits_optimizer.provider import ProviderError

_RECONNECT_TIMEOUT_SECONDS = 36 * POLL_SECONDS
_STALL_TIMEOUT_SECONDS = 120 * POLL_SECONDS
_INTERRUPTION_TIMEOUT_SECONDS = 36 * POLL_SECONDS
_log = logging.getLogger("spits")


def run_worker_agent(context: AgentContext) -> None:
    interruption_notice, lease = threading.Event(), context.lease

    def poll_interruption_notice() -> None:
        if context.metadata.get_item("spot/instance-action"):
            interruption_notice.set()

    def get_stop_reason() -> str | None:
        if interruption_notice.is_set():
            return "EC2 is interrupting this instance."
        if lease.is_expired():
            return "The run lease has expired, or the run was stopped."
        return "The optimizer has requested a drain." if lease.is_drain_requested else None

    def is_stopping() -> bool:
        return get_stop_reason() is not None

    start_periodic_task(POLL_SECONDS, poll_interruption_notice)
    if context.bootstrap_instance(is_stopping):
        wait_until(lambda: is_stopping() or _download_join_file(context))
    if not is_stopping():
        worker = _start_worker(context)
        publisher = StatusPublisher(
            context.metrics, context.instance_id, context.paths.run_directory
        )

        def has_ended() -> bool:
            # A stalled Worker would otherwise be paid for until the end of the run.
            return _is_worker_stalled(context) or worker.poll() is not None

        def publish_heartbeat() -> None:
            if _is_worker_active(context):
                publisher.publish_status(time.time())

        wait_until(lambda: is_stopping() or has_ended() or _is_worker_active(context))
        start_periodic_task(4 * POLL_SECONDS, publish_heartbeat)
        wait_until(lambda: is_stopping() or has_ended())
        _log.info("%s", get_stop_reason() or "The Worker has ended.")
        worker.send_signal(signal.SIGTERM)
        wait_until(lambda: lease.seconds_since_expiry > DRAIN_TIMEOUT_SECONDS or has_ended())
        worker.send_signal(signal.SIGINT)
        wait_until(lambda: worker.poll() is not None, POLL_SECONDS)
    if interruption_notice.is_set():
        # Let EC2 terminate the instance: it does not charge for a first hour that it interrupts.
        wait_until(lease.is_expired, _INTERRUPTION_TIMEOUT_SECONDS)


def _download_join_file(context: AgentContext) -> bool:
    """Return False if the head has not uploaded the file yet, or the download fails."""
    try:
        content = context.bucket.read_if_exists(context.keys.join_credentials)
    except ProviderError as error:
        _log.warning("%s", error)
        return False
    if content:
        replace_file(context.paths.join_file, content)
    return bool(content)


def _start_worker(context: AgentContext) -> subprocess.Popen[bytes]:
    options = ["--join", context.paths.join_file, "--dir", context.paths.run_directory]
    try:
        if record := context.state_store.read_state().instances.get(context.instance_id):
            options += ["--price", str(record.price)]
    except ProviderError as error:  # not fatal: the optimizer has its own record of the price
        _log.warning("%s", error)
    options += ["--patience", f"{_RECONNECT_TIMEOUT_SECONDS}s"]
    return context.start_module("spits", "worker", *options)


def _is_worker_active(context: AgentContext) -> bool:
    with contextlib.suppress(UsageError):
        status = read_status(context.paths.run_directory)
        if isinstance(status, WorkerStatus):
            heartbeat = build_heartbeat(status, time.time())
            return heartbeat is not None and not heartbeat.stopped
    return False


def _is_worker_stalled(context: AgentContext) -> bool:
    status_file = context.paths.run_directory / "status.json"
    if not status_file.exists():
        return False
    return time.time() - status_file.stat().st_mtime > _STALL_TIMEOUT_SECONDS
