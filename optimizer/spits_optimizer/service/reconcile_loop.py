"""Runs reconcile iterations periodically in a background thread."""

import logging
import threading
import time

from spits.errors import SpitsError
from spits_optimizer.reconcile.budget import RECONCILE_INTERVAL_SECONDS
from spits_optimizer.reconcile.reconciler import LockHeldError, Reconciler
from spits_optimizer.state import HistoryEntry

_log = logging.getLogger("spits")


class ReconcileLoop:
    def __init__(self, reconciler: Reconciler) -> None:
        self.reconciler = reconciler
        self.interval_seconds = max(1.0, min(reconciler.fleet.interval, RECONCILE_INTERVAL_SECONDS))
        self.last_entry: HistoryEntry | None = None
        self.last_error: str | None = None
        self.failure_count = 0
        self._last_success_time = time.monotonic()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(
            target=self._run_until_stopped, name="spits reconcile loop", daemon=True
        )

    @property
    def is_healthy(self) -> bool:
        return (
            self.last_error is None
            and time.monotonic() - self._last_success_time < 3 * RECONCILE_INTERVAL_SECONDS
        )

    def run_iteration(self) -> None:
        try:
            entry = self.reconciler.reconcile_once()
        except LockHeldError:  # The Lambda or another service is reconciling this fleet.
            entry = None
        if entry:
            prefix = "Dry run: " if self.reconciler.fleet.dry_run else ""
            for event in entry.events:
                subject = " ".join(
                    filter(None, (event.kind, event.instance, event.type, event.zone))
                )
                _log.info("%s%s: %s", prefix, subject, event.reason)
            for warning in entry.warnings:
                if self.last_entry is None or warning not in self.last_entry.warnings:
                    _log.warning("%s", warning)
        self.last_entry = entry or self.last_entry
        self.last_error = None
        self._last_success_time = time.monotonic()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Stop the loop, and wait for any running iteration to finish."""
        self._stop_event.set()
        self._thread.join()

    def _run_until_stopped(self) -> None:
        next_time = time.monotonic() + self.interval_seconds
        while not self._stop_event.wait(next_time - time.monotonic()):
            next_time = time.monotonic() + self.interval_seconds
            try:
                self.run_iteration()
            except Exception as error:  # The loop must survive any failed iteration.
                self.last_error, self.failure_count = str(error), self.failure_count + 1
                _log.error(
                    "The reconcile iteration failed. %s",
                    error,
                    exc_info=not isinstance(error, SpitsError),
                )
