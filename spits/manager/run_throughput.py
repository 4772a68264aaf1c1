"""The throughput of the whole run, from its first assignment to its latest result."""

from spits.wire.messages import CommitterHeartbeat


class RunThroughput:
    def __init__(self) -> None:
        self._first_sample: tuple[float, float] | None = None
        self.first_assignment: tuple[float, int] | None = None
        """The time of the first assignment, and the number of tasks that were durable before it."""
        self._last_result_at = 0.0
        self._units = 0.0
        self._last_sample: tuple[float, float] | None = None

    @property
    def units_per_second(self) -> float | None:
        if self._first_sample is None or self._last_sample is None:
            return None
        start_time, start_units = self._first_sample
        end_time, end_units = self._last_sample
        if end_time <= start_time:
            return None
        return (end_units - start_units) / (end_time - start_time)

    def record_assignment(self, wall_time: float, durable_count: int) -> None:
        """Start measuring at the first call, so that replayed units are excluded."""
        self._first_sample = self._first_sample or (wall_time, self._units)
        self.first_assignment = self.first_assignment or (wall_time, durable_count)

    def record_durable_results(self, wall_time: float) -> None:
        self._last_result_at = wall_time

    def record_heartbeat(self, heartbeat: CommitterHeartbeat) -> None:
        if heartbeat.is_replayed and heartbeat.units > self._units:
            self._units = heartbeat.units
            self._last_sample = (self._last_result_at, heartbeat.units)
