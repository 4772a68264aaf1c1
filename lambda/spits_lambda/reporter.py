"""Lets a worker that does not use the SPITS runtime report its rate and learn when to stop."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator
from typing import Self

from spits.throughput import SlotCounters, ThroughputEstimator, compute_units_per_dollar
from spits_optimizer.provider import InstanceHeartbeat, ProviderError
from spits_optimizer.providers.aws.clients import create_client
from spits_optimizer.providers.aws.config import DEFAULT_TABLE_NAME
from spits_optimizer.providers.aws.metrics import CloudWatchMetrics
from spits_optimizer.providers.aws.store import DynamoStateStore
from spits_optimizer.reconcile.budget import RUN_LEASE_SECONDS
from spits_optimizer.state import InstanceDirectives

_log = logging.getLogger("spits")


class Reporter:
    """Publishes an instance's heartbeats and polls its directives, every `every` seconds.

    Use it as a context manager. It is thread-safe, and logs AWS errors instead of raising them.
    `slots` is how many tasks the whole instance runs concurrently, in all its processes.
    """

    def __init__(
        self,
        run: str,
        instance_id: str,
        *,
        slots: int = 1,
        price: float | None = None,
        region: str | None = None,
        table: str = DEFAULT_TABLE_NAME,
        every: float = 20.0,
    ) -> None:
        self._metrics = CloudWatchMetrics(create_client("cloudwatch", region, attempts=2), run)
        self._store = DynamoStateStore(create_client("dynamodb", region, attempts=2), table, run)
        self._instance_id = instance_id
        self._slot_count = slots
        self._price = price
        self._interval_seconds = every
        self._throughput = ThroughputEstimator(1)
        self._totals = SlotCounters()
        self._lock = threading.Lock()
        self._directives: InstanceDirectives | None = None
        self._unsynced_since: float | None = time.time()
        """The construction time, or None once the directives have been read."""
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=self._run_reporting_loop, name="spits reporter", daemon=True
        )

    def __enter__(self) -> Self:
        self._throughput.record_counters([SlotCounters(task_id=0)], time.monotonic())
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()

    @property
    def should_stop(self) -> bool:
        """True if the instance must take no more tasks: it is draining, or its lease expired."""
        directives, unsynced_since = self._directives, self._unsynced_since
        if unsynced_since is not None:
            return time.time() - unsynced_since > RUN_LEASE_SECONDS
        if directives is None:
            return False
        return (
            self._instance_id in directives.drain_ids or time.time() > directives.lease_expires_at
        )

    @contextlib.contextmanager
    def task(self, units: float = 1) -> Iterator[None]:
        """Time one task that does `units` of work. A task that raises counts as zero units."""
        started_at, completed_units = time.monotonic(), 0.0
        try:
            yield
            completed_units = units
        finally:
            self.add(completed_units, time.monotonic() - started_at)

    def add(self, units: float, seconds: float) -> None:
        """Report that one slot did `units` of work in `seconds`, as an alternative to `task`."""
        if not (0 <= units < math.inf and 0 <= seconds < math.inf):
            raise ValueError(
                f"units and seconds must be finite, and zero or more; got {units} and {seconds}."
            )
        with self._lock:
            previous = self._totals
            self._totals = SlotCounters(
                units=previous.units + units, busy_seconds=previous.busy_seconds + seconds
            )

    def _run_reporting_loop(self) -> None:
        while True:
            try:
                self._directives, self._unsynced_since = self._store.read_directives(), None
            except ProviderError as error:
                _log.warning("%s", error)
            try:
                # An instance that cannot read its directives must not appear healthy.
                if self._unsynced_since is None:
                    self._publish_heartbeat()
            except ProviderError as error:
                _log.warning("%s", error)
            if self._closed.wait(self._interval_seconds):
                return

    def _publish_heartbeat(self) -> None:
        self._throughput.record_counters([self._totals], time.monotonic())
        rates = self._throughput.mean, self._throughput.stddev
        mean, stddev = (None if rate is None else rate * self._slot_count for rate in rates)
        heartbeat = InstanceHeartbeat(time.time(), rate_mean=mean, rate_stddev=stddev)
        self._metrics.publish_heartbeat(
            self._instance_id, heartbeat, compute_units_per_dollar(mean, self._price)
        )
