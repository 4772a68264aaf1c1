"""An instance's run lease, and the shutdown timer that enforces it even if the agent hangs."""

import subprocess
import time

from spits_infra.run_spec import POLL_SECONDS
from spits_optimizer.reconcile.budget import HEAD_FLUSH_SECONDS, SHUTDOWN_GRACE_SECONDS
from spits_optimizer.state import StateStore

_INITIAL_LEASE_SECONDS = 60 * POLL_SECONDS
"""Applies until the optimizer's first directives. With the boot, it fits in boot.sh's timer."""


class RunLease:
    def __init__(self, state_store: StateStore, instance_id: str, is_head: bool) -> None:
        self.is_drain_requested = False
        self._expires_at = time.time() + _INITIAL_LEASE_SECONDS
        self._scheduled_expiry: float | None = None
        """The value of `_expires_at` for which the shutdown timer is set."""
        self._state_store = state_store
        self._instance_id = instance_id
        self._is_head = is_head

    @property
    def seconds_since_expiry(self) -> float:
        """Negative while the lease is valid."""
        return time.time() - self._expires_at

    def is_expired(self) -> bool:
        return self.seconds_since_expiry > 0

    def poll_directives(self) -> None:
        """Read the optimizer's directives, and reschedule the shutdown if the lease has changed."""
        directives = self._state_store.read_directives()
        if directives is None or (self._is_head and directives.head_id != self._instance_id):
            return
        self.is_drain_requested = self._instance_id in directives.drain_ids
        self._expires_at = directives.lease_expires_at
        if self._expires_at != self._scheduled_expiry:
            grace_seconds = SHUTDOWN_GRACE_SECONDS + (HEAD_FLUSH_SECONDS if self._is_head else 0)
            delay_minutes = max(1, int((grace_seconds - self.seconds_since_expiry) // 60))
            # Under systemd this replaces the scheduled shutdown.
            subprocess.run(["shutdown", "-P", f"+{delay_minutes}", "--no-wall"], check=True)
            self._scheduled_expiry = self._expires_at
