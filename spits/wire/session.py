"""Sessions with the Job Manager.

Within a session, messages are delivered once and in order. Nothing is retransmitted: a gap in the
sequence numbers ends the session, and the next session starts with the peer's complete state. That
one mechanism recovers from a dropped connection, a partition and a restart of either side.
"""

from typing import Any

from spits.error_info import ErrorInfo
from spits.units import format_duration
from spits.wire.events import (
    HEARTBEAT_INTERVAL_SECONDS,
    HEARTBEAT_TIMEOUT_SECONDS,
    MANAGER,
    ExitInstruction,
    LogInstruction,
    SendMessage,
)
from spits.wire.messages import (
    CommitterInfo,
    HandshakeAccepted,
    HandshakeRejected,
    HandshakeRequest,
    Message,
    SequencedMessage,
    SessionConfig,
    SessionMessage,
    SessionReset,
    StopCommand,
    WorkerInfo,
)

FIRST_CONNECT_TIMEOUT_SECONDS = 60.0


class Session:
    def __init__(self, token: int) -> None:
        self.token = token
        self.is_broken = False
        self.sent_count = self._received_count = 0

    @property
    def is_open(self) -> bool:
        """Whether the peer's first message has been received."""
        return self._received_count > 0

    def wrap_message(self, body: SessionMessage) -> SequencedMessage:
        self.sent_count += 1
        return SequencedMessage(self.token, self.sent_count, body)

    def unwrap_message(self, message: SequencedMessage) -> SessionMessage | None:
        """Return the body if `message` is next in sequence. A gap marks the session as broken."""
        if (
            self.is_broken
            or message.token != self.token
            or message.sequence_number <= self._received_count
        ):
            return None
        if message.sequence_number > self._received_count + 1:
            self.is_broken = True
            return None
        self._received_count += 1
        return message.body


class SessionClient:
    """A Worker's or Committer's end of a session. It reconnects until `reconnect_timeout`.

    A `reconnect_timeout` of None disables the timeout.
    """

    def __init__(
        self, peer_info: WorkerInfo | CommitterInfo, reconnect_timeout: float | None
    ) -> None:
        self.session_config: SessionConfig | None = None
        self._peer_info = peer_info
        self._reconnect_timeout = reconnect_timeout
        self._session: Session | None = None
        self._connection_epoch = 0
        self._next_handshake_at = 0.0
        self._last_received_at = 0.0
        self._has_logged_timeout = False

    def is_connected(self, now: float) -> bool:
        return (
            self._session is not None and now - self._last_received_at <= HEARTBEAT_TIMEOUT_SECONDS
        )

    def send_message(self, body: SessionMessage, payload: Any = ()) -> list[SendMessage]:
        """Return the instruction that sends `body`, or none between sessions.

        The first message of the next session carries the complete state, so nothing is lost.
        """
        if self._session is None:
            return []
        return [SendMessage(MANAGER, self._session.wrap_message(body), payload)]

    def receive_message(
        self, message: Message, now: float
    ) -> SessionMessage | HandshakeAccepted | LogInstruction | ExitInstruction | None:
        """Return what the role must act on. After `HandshakeAccepted` it must send its state."""
        self._last_received_at, self._has_logged_timeout = now, False
        match message:
            case HandshakeAccepted() if (
                self._session is None and message.connection_epoch == self._connection_epoch
            ):
                self._session, self.session_config = Session(message.token), message.session_config
                return message
            case SequencedMessage() if self._session:
                body = self._session.unwrap_message(message)
                if self._session.is_broken:
                    self._reset_session()
                return body
            case SessionReset() if self._session and message.token == self._session.token:
                self._reset_session()
            case HandshakeRejected(is_job_stale=True):
                return ExitInstruction(f"{message.reason} Reloading the job.", should_restart=True)
            case HandshakeRejected():
                return ExitInstruction(error=ErrorInfo(message.reason, is_usage_error=True))
            case StopCommand(state="done"):
                return ExitInstruction(message.reason or "The run is done.")
            case StopCommand(state="interrupted") if self._reconnect_timeout is not None:
                self._reset_session()
                self._next_handshake_at = now + HEARTBEAT_INTERVAL_SECONDS
                duration = format_duration(self._reconnect_timeout)
                return LogInstruction(
                    f"The run was interrupted. Waiting up to {duration} for a resume."
                )
            case StopCommand():
                return ExitInstruction(
                    error=ErrorInfo(f"The run has stopped. {message.reason}".strip())
                )
        return None

    def handle_tick(self, now: float) -> list[SendMessage | LogInstruction | ExitInstruction]:
        """Repeat an unanswered handshake, and warn or exit if the Job Manager does not respond."""
        instructions: list[SendMessage | LogInstruction | ExitInstruction] = []
        if self._session is None and now >= self._next_handshake_at:
            self._next_handshake_at = now + HEARTBEAT_INTERVAL_SECONDS
            version = self.session_config.job_version if self.session_config else None
            request = HandshakeRequest(self._connection_epoch, self._peer_info, version)
            instructions.append(SendMessage(MANAGER, request))
        if self._reconnect_timeout is None:
            return instructions
        timeout_seconds = self._reconnect_timeout
        if not self.session_config:
            timeout_seconds = min(timeout_seconds, FIRST_CONNECT_TIMEOUT_SECONDS)
        if now - self._last_received_at > timeout_seconds:
            instructions.append(ExitInstruction(error=make_timeout_error(timeout_seconds)))
        elif (
            now - self._last_received_at > HEARTBEAT_TIMEOUT_SECONDS
            and not self._has_logged_timeout
        ):
            self._has_logged_timeout = True
            duration = format_duration(timeout_seconds)
            text = f"The Job Manager is not responding. Retrying for {duration}."
            instructions.append(LogInstruction(text, is_warning=True))
        return instructions

    def _reset_session(self) -> None:
        self._session, self._next_handshake_at = None, 0.0
        self._connection_epoch += 1


def make_timeout_error(timeout_seconds: float) -> ErrorInfo:
    return ErrorInfo(
        f"The Job Manager did not respond for {format_duration(timeout_seconds)}. Check that the "
        "run is active, that it was started with --listen if it is on another host, and that no "
        "firewall blocks its port."
    )
