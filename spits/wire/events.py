"""Events and instructions shared by the state machines of all three roles."""

import logging
import math
from typing import Any

from msgspec import Struct

from spits.error_info import ErrorInfo
from spits.wire.messages import Message

MANAGER = "manager"
COMMITTER = "committer"

TICK_SECONDS = 0.05
HEARTBEAT_INTERVAL_SECONDS = 1.0
HEARTBEAT_TIMEOUT_SECONDS = 4.5
"""A peer is lost after this long without a message, so its tasks are reassigned within 5 s."""


class MessageReceivedEvent(Struct, frozen=True):
    peer: str
    message: Message
    payload: Any = ()


class TickEvent(Struct, frozen=True):
    lag_seconds: float = 0.0
    """How long a peer's message may have waited unread in the receive queue."""


class SendMessage(Struct, frozen=True):
    peer: str
    message: Message
    payload: Any = ()


class LogInstruction(Struct, frozen=True):
    text: str
    is_warning: bool = False


def write_log(instruction: LogInstruction) -> None:
    level = logging.WARNING if instruction.is_warning else logging.INFO
    logging.getLogger("spits").log(level, instruction.text)


class ExitInstruction(Struct, frozen=True):
    """Stop this Worker or Committer."""

    reason: str = ""
    error: ErrorInfo | None = None
    should_restart: bool = False
    """Whether to discard all state and join the run again."""
    is_interrupted: bool = False


class PauseAwareClock:
    """A clock that excludes this process's own pauses, so that they do not time out its peers."""

    _MAX_STEP_SECONDS = 0.5
    _MIN_PAUSE_SECONDS = 1.0

    def __init__(self) -> None:
        self.wall_time = math.inf
        self.now = 0.0
        self.resumed_at = 0.0
        """The `wall_time` at which the latest pause ended."""

    def advance_to(self, wall_time: float) -> float:
        """Advance to `wall_time`, a reading of the monotonic clock, and return the new `now`."""
        if wall_time - self.wall_time > self._MIN_PAUSE_SECONDS:
            self.resumed_at = wall_time
        self.now += max(0.0, min(wall_time - self.wall_time, self._MAX_STEP_SECONDS))
        self.wall_time = wall_time
        return self.now
