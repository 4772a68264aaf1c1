"""Results that the Committer has not acknowledged."""

from typing import Any

from spits.id_ranges import IdRange
from spits.wire.events import COMMITTER, HEARTBEAT_INTERVAL_SECONDS, SendMessage
from spits.wire.messages import AckBarrierRequest, AckBarrierResponse, ResultsAck, ResultsMessage


class Outbox:
    """Retransmits a result only on proof of loss: a timer would queue duplicates on a slow link.

    The proof is the response to an `AckBarrierRequest` that was sent after the result.
    """

    def __init__(self) -> None:
        self._unacknowledged: dict[int, tuple[ResultsMessage, Any, int]] = {}
        """By key: the message, its payload, and the id of the last barrier sent before it."""
        self._last_barrier_id = 0
        self._next_barrier_at = 0.0
        self._waiting_since = 0.0

    def __bool__(self) -> bool:
        return bool(self._unacknowledged)

    def list_ranges(self) -> list[IdRange]:
        return [results.id_range for results, _, _ in self._unacknowledged.values()]

    def get_wait_seconds(self, now: float) -> float:
        """Return how long results have been waiting without any message from the Committer."""
        return now - self._waiting_since if self._unacknowledged else 0.0

    def send_results(self, results: ResultsMessage, payload: Any, now: float) -> SendMessage:
        if not self._unacknowledged:
            self._waiting_since, self._next_barrier_at = now, now + HEARTBEAT_INTERVAL_SECONDS
        self._unacknowledged[results.key] = (results, payload, self._last_barrier_id)
        return SendMessage(COMMITTER, results, payload)

    def resend_all(self, now: float) -> list[SendMessage]:
        return self.handle_response(AckBarrierResponse(self._last_barrier_id + 1), now)

    def handle_response(
        self, message: ResultsAck | AckBarrierResponse, now: float
    ) -> list[SendMessage]:
        self._waiting_since = now
        if isinstance(message, ResultsAck):
            for key in message.keys:
                self._unacknowledged.pop(key, None)
            return []
        lost = [
            (results, payload)
            for results, payload, barrier_id in self._unacknowledged.values()
            if barrier_id < message.barrier_id
        ]
        return [self.send_results(results, payload, now) for results, payload in lost]

    def handle_tick(self, now: float) -> list[SendMessage]:
        if not self._unacknowledged or now < self._next_barrier_at:
            return []
        self._last_barrier_id += 1
        self._next_barrier_at = now + HEARTBEAT_INTERVAL_SECONDS
        return [SendMessage(COMMITTER, AckBarrierRequest(self._last_barrier_id))]
