"""Polls a cloud run, and reports its fleet's events and warnings as they occur."""

import logging
import time
from collections.abc import Callable

from spits.launch.progress import format_progress
from spits_infra.client.runs import CloudRun, RunSnapshot
from spits_infra.log_relay import RecordReader
from spits_infra.run_spec import POLL_SECONDS
from spits_optimizer.provider import ConfigurationError, ProviderError
from spits_optimizer.state import FleetEvent

_RECONCILE_TIMEOUT_SECONDS = 48 * POLL_SECONDS
_REPORTED_EVENT_KINDS = ("launched", "interrupted", "ended")
_HISTORY_MARGIN = 5
"""Extra entries to read, for iterations that end between the reads of the state and the history."""
_log = logging.getLogger("spits")


def format_status_line(run: CloudRun, snapshot: RunSnapshot) -> str:
    cost_usd, max_cost_usd = snapshot.fleet_state.cost, run.registration.fleet.max_cost
    return f"{format_progress(snapshot.status)}; ${cost_usd:,.2f} of ${max_cost_usd:,.2f} spent"


def format_fleet_event(event: FleetEvent) -> str:
    clock_time = time.strftime("%H:%M:%S", time.localtime(event.time))
    subject = f"{event.instance} ({event.type} in {event.zone}) " if event.instance else ""
    return f"{clock_time} {subject}{event.kind}: {event.reason}"


class RunMonitor:
    def __init__(self, run: CloudRun, print_message: Callable[[str], None]) -> None:
        self._run = run
        self._print_message = print_message
        self.log_reader = RecordReader(run.account.bucket, run.spec.keys)
        self._reported_iteration = run.state_store.read_state().iteration_count
        self._reported_failed_boot_count = 0
        self._active_warnings: set[str] = set()
        self._started_at = time.time()

    def poll_run(self) -> RunSnapshot | None:
        """Report what is new, and return the run's snapshot, or None if AWS is unreachable."""
        try:
            snapshot = self._run.get_snapshot()
            if not snapshot.is_finished:
                self._report_fleet_changes(snapshot)
                self.log_reader.handle_new_records()
        except ConfigurationError as error:
            status_command = self._run.format_command("status")
            raise ConfigurationError(
                f"{error} The run goes on, within its cap: {status_command}"
            ) from None
        except ProviderError as error:  # The client may be offline for hours.
            self._log_new_warnings({str(error)})
            return None
        return snapshot

    def _report_fleet_changes(self, snapshot: RunSnapshot) -> None:
        state = snapshot.fleet_state
        new_iteration_count = state.iteration_count - self._reported_iteration
        if new_iteration_count <= 0:
            idle_seconds = time.time() - max(state.reconciled_at or 0, self._started_at)
            if idle_seconds > _RECONCILE_TIMEOUT_SECONDS:
                self._log_new_warnings(
                    {"The optimizer is not reconciling the fleet, so it will soon power off."}
                )
            return
        history = self._run.state_store.read_history(new_iteration_count + _HISTORY_MARGIN)
        entries = [entry for entry in history if entry.number > self._reported_iteration]
        for entry in entries:
            for event in entry.events:
                if event.kind in _REPORTED_EVENT_KINDS:
                    self._print_message(format_fleet_event(event))
        latest_entry = entries[-1]
        self._reported_iteration = latest_entry.number
        is_running = latest_entry.phase == "running"
        self._log_new_warnings(set(latest_entry.warnings) if is_running else set())
        has_failed_boot = state.failed_boot_count > self._reported_failed_boot_count
        if has_failed_boot and not snapshot.status.workers:
            _log.warning("A worker failed to boot.%s", self._run.read_log_tail("worker"))
        self._reported_failed_boot_count = state.failed_boot_count

    def _log_new_warnings(self, warnings: set[str]) -> None:
        for warning in sorted(warnings - self._active_warnings):
            _log.warning("%s", warning)
        self._active_warnings = warnings
