"""ZeroMQ sockets that accept only peers with the run's client key.

Every TCP connection is encrypted and authenticated by CURVE. On Linux, the processes of one
launcher use abstract Unix sockets instead, which leave no file behind and avoid encrypting large
results. They authenticate by PLAIN, with the secret client key as the password.
"""

import contextlib
import logging
import math
import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from hmac import compare_digest
from typing import Any

import msgspec
import zmq
from zmq.utils import z85

from spits.errors import UsageError
from spits.wire.credentials import KeyPair, build_tcp_address
from spits.wire.hosts import LOOPBACK, resolve_host
from spits.wire.messages import PROTOCOL, HandshakeRejected, Message, SocketAddress

MAX_VALUE_BYTES = 2**30
"""The maximum pickled size of one task, one result or the job."""

DISCONNECT_ERROR_SUFFIX = (
    "dropped its connection, which happens when it has no memory for a message."
)

Frames = Sequence[Any]

_MAX_MESSAGES_PER_RECEIVE = 256
_MAX_BUFFERED_PAYLOAD_BYTES = 2**14
_MAX_HANDSHAKE_FAILURES = 20
# Plain integers, because enum flags are slow to combine.
_DONTWAIT = int(zmq.DONTWAIT)
_DONTWAIT_SNDMORE = int(zmq.DONTWAIT | zmq.SNDMORE)


class MessageBatch(msgspec.Struct, tag=True, array_like=True):
    """Small messages coalesced into one frame, which takes one encryption and one system call."""

    messages: list[tuple[Message, list[bytes]]]


_encode_message = msgspec.msgpack.Encoder().encode
_decode_message = msgspec.msgpack.Decoder(Message | MessageBatch).decode
_log = logging.getLogger("spits")


class _BaseSocket:
    """A socket with its own context, so a heartbeat never waits for another socket's encryption."""

    def __init__(self, socket_type: int) -> None:
        self._context = zmq.Context()
        self.socket: zmq.Socket[bytes] = self._context.socket(socket_type)
        self.is_drained, self.received_count = True, 0
        self._send_buffers: dict[bytes, list[Any]] = {}
        # Credit-based flow control bounds the data in flight. A high-water mark would only drop
        # messages or block.
        self.socket.hwm = 0
        self.socket.maxmsgsize = MAX_VALUE_BYTES + 2**26
        # Detect a dead route early: TCP's own backoff would outlast a partition by minutes.
        self.socket.tcp_maxrt = 10_000
        self.socket.connect_timeout = 2_000
        self.socket.tcp_keepalive = 1
        self.socket.tcp_keepalive_idle = 30
        self.socket.tcp_keepalive_intvl = 5

    def close(self, linger: float = 0.0) -> None:
        self._context.destroy(linger=int(linger * 1000))

    def flush(self) -> None:
        """Send all buffered messages."""
        while self._send_buffers:
            route, messages = self._send_buffers.popitem()
            self._send_frames(route, MessageBatch(messages), ())

    def _send_or_buffer(
        self, route: bytes, message: Message, payload: Frames, buffered: bool
    ) -> None:
        if buffered and sum(map(len, payload)) < _MAX_BUFFERED_PAYLOAD_BYTES:
            self._send_buffers.setdefault(route, []).append((message, payload))
            return
        if pending := self._send_buffers.pop(route, None):
            self._send_frames(route, MessageBatch(pending), ())
        self._send_frames(route, message, payload)

    def _send_frames(self, route: bytes, message: Message | MessageBatch, payload: Frames) -> None:
        frames = [route, PROTOCOL, _encode_message(message), *payload]
        send, last_frame = self.socket.send, frames.pop()
        try:
            for frame in frames if route else frames[1:]:
                send(frame, _DONTWAIT_SNDMORE, copy=False)
            send(last_frame, _DONTWAIT, copy=False)
        except zmq.Again:
            self._handle_send_failure()

    def _handle_send_failure(self) -> None:
        """Handle a message that was dropped because ZeroMQ has abandoned the connection."""

    def _receive_frames(self) -> Iterator[list[memoryview]]:
        for _ in range(_MAX_MESSAGES_PER_RECEIVE):
            try:
                frames = [self.socket.recv(_DONTWAIT, copy=False)]
            except zmq.Again:
                self.is_drained = True
                return
            self.is_drained, self.received_count = False, self.received_count + 1
            while frames[-1].more:
                frames.append(self.socket.recv(copy=False))
            yield [frame.buffer for frame in frames]


class ServerSocket(_BaseSocket):
    def __init__(self, server_key: KeyPair, client_key: KeyPair) -> None:
        super().__init__(zmq.ROUTER)
        self._server_key = server_key
        self._credentials = {
            b"CURVE": z85.decode(client_key.public),
            b"PLAIN": client_key.secret.encode(),
        }
        self.zap_socket: zmq.Socket[bytes] = self._context.socket(zmq.REP)
        self.zap_socket.bind("inproc://zeromq.zap.01")
        self.socket.zap_domain = b"spits"
        self.socket.router_handover = 1
        self.socket.backlog = 4096

    def bind_local(self) -> SocketAddress:
        if sys.platform != "linux":
            return build_tcp_address(
                LOOPBACK, self.bind_tcp(LOOPBACK, None), self._server_key.public
            )
        endpoint = f"ipc://@spits-{os.urandom(12).hex()}"
        self.socket.plain_server = 1  # each bind keeps the mechanism that is set at the time
        self.socket.bind(endpoint)
        return SocketAddress(endpoint, self._server_key.public)

    def bind_tcp(self, host: str, port: int | None) -> int:
        address = resolve_host(host)
        self.socket.ipv6 = int(":" in address)
        self.socket.curve_secretkey = self._server_key.secret.encode()
        self.socket.curve_server = 1
        try:
            self.socket.bind(build_tcp_address(address, port or "*", "").endpoint)
        except zmq.ZMQError as error:
            listen_address = f"{host}:{port}" if port else host
            raise UsageError(
                f"Cannot listen on {listen_address}: {zmq.strerror(error.errno or 0)}. "
                "Set --listen to an address of this machine and a free port."
            ) from None
        return int(self.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def send_message(
        self, peer: str, message: Message, payload: Frames = (), buffered: bool = False
    ) -> None:
        """Send `message`. If `buffered`, it may wait for `flush`. Order is always preserved."""
        self._send_or_buffer(peer.encode("latin-1"), message, payload, buffered)

    def receive_messages(self, deadline: float = math.inf) -> Iterator[tuple[str, Message, Frames]]:
        """Yield a bounded number of pending messages, stopping at `deadline` (monotonic clock)."""
        self._handle_auth_requests()
        for route, protocol, *frames in self._receive_frames():
            peer = str(route, "latin-1")
            if protocol != PROTOCOL:
                # A lone protocol frame is the only rejection that every version understands.
                self.socket.send_multipart([route, PROTOCOL])
                _log.warning("Rejected a peer. %s", _format_protocol_mismatch(bytes(protocol)))
                continue
            try:
                message = _decode_message(frames[0])
            except (msgspec.DecodeError, IndexError) as error:
                _log.warning("Dropped a message that cannot be decoded: %s.", error)
                continue
            for message_and_payload in _unbatch_messages(message, frames[1:]):
                yield peer, *message_and_payload
            if time.monotonic() > deadline:
                return

    def _handle_auth_requests(self) -> None:
        """Answer ZeroMQ's authentication requests (RFC 27). No message passes before approval."""
        while self.zap_socket.poll(0):
            version, request_id, _, _, _, mechanism, *credentials = self.zap_socket.recv_multipart()
            expected = self._credentials.get(mechanism)
            is_authenticated = bool(
                expected and credentials and compare_digest(credentials[-1], expected)
            )
            status_code = b"200" if is_authenticated else b"400"
            self.zap_socket.send_multipart([version, request_id, status_code, b"", b"", b""])


class ClientSocket(_BaseSocket):
    _HANDSHAKE_FAILURE_EVENTS = (
        zmq.EVENT_HANDSHAKE_FAILED_AUTH
        | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    )

    def __init__(
        self, address: SocketAddress, client_key: KeyPair, name: str | None = None
    ) -> None:
        super().__init__(zmq.DEALER)
        self.address = address
        self._monitor: zmq.Socket[bytes] | None = None
        self._handshake_failure_count = 0
        if name:
            self.socket.routing_id = name.encode()
        if address.endpoint.startswith("ipc:"):
            self.socket.plain_username = b"spits"
            self.socket.plain_password = client_key.secret.encode()
            # After its owner exits, any process can bind an abstract socket's name.
            self.socket.reconnect_ivl = -1
        else:
            self.socket.ipv6 = int("[" in address.endpoint)
            self.socket.curve_serverkey = address.key.encode()
            self.socket.curve_publickey = client_key.public.encode()
            self.socket.curve_secretkey = client_key.secret.encode()
            self._monitor = self.socket.get_monitor_socket(self._HANDSHAKE_FAILURE_EVENTS)
        try:
            self.socket.connect(address.endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise UsageError(f"Cannot connect to {address.endpoint}: {error}.") from None

    def send_message(self, message: Message, payload: Frames = (), buffered: bool = False) -> None:
        self._send_or_buffer(b"", message, payload, buffered)

    def _handle_send_failure(self) -> None:
        """Reconnect, which ZeroMQ does not do after a protocol error."""
        if self.address.endpoint.startswith("tcp:"):
            with contextlib.suppress(zmq.ZMQError):  # the endpoint may be gone already
                self.socket.disconnect(self.address.endpoint)
            self.socket.connect(self.address.endpoint)

    def receive_messages(self) -> Iterator[tuple[Message, Frames]]:
        for protocol, *frames in self._receive_frames():
            if self._monitor:
                # After one successful handshake, a failure is a network error: retry it.
                self.socket.disable_monitor()
                self._monitor.close()
                self._monitor = None
            if protocol == PROTOCOL and frames:
                yield from _unbatch_messages(_decode_message(frames[0]), frames[1:])
            else:
                yield HandshakeRejected(_format_protocol_mismatch(bytes(protocol))), ()

    def wait_for_message(self) -> tuple[Message, Frames]:
        """Block until one message arrives. The peer must not send buffered messages."""
        while (received := next(self.receive_messages(), None)) is None:
            if not self.socket.poll(1000) and self.is_disconnected:
                return HandshakeRejected(DISCONNECT_ERROR_SUFFIX), ()
        return received

    @property
    def is_disconnected(self) -> bool:
        """Whether a local peer has disconnected. Such a connection is never re-established."""
        return self.address.endpoint.startswith("ipc:") and not self.socket.poll(0, zmq.POLLOUT)

    def poll_rejection(self) -> HandshakeRejected | None:
        """Return a rejection if no handshake has ever succeeded and they keep failing.

        One authentication failure suffices. Other failures may be transient, so they must repeat.
        """
        while self._monitor and self._monitor.poll(0):
            event = int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder)
            is_auth_failure = event == zmq.EVENT_HANDSHAKE_FAILED_AUTH
            self._handshake_failure_count += _MAX_HANDSHAKE_FAILURES if is_auth_failure else 1
        if self._monitor is None or self._handshake_failure_count < _MAX_HANDSHAKE_FAILURES:
            return None
        return HandshakeRejected(
            f"{self.address.endpoint} did not accept our keys. "
            "Use the join.json of the run that is listening there now."
        )


def _unbatch_messages(
    message: Message | MessageBatch, payload: Frames
) -> Sequence[tuple[Message, Frames]]:
    return message.messages if isinstance(message, MessageBatch) else [(message, payload)]


def _format_protocol_mismatch(peer_protocol: bytes) -> str:
    return (
        f"The peer uses protocol {ascii(peer_protocol[:24])[1:]} and this process uses "
        f"'{PROTOCOL.decode()}'. Install the same version of SPITS on both."
    )


class Poller:
    """Blocks until one of its sockets has a message, or another thread calls `wake`."""

    def __init__(self, *endpoints: ServerSocket | ClientSocket) -> None:
        self._poller = zmq.Poller()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self._poller.register(self._wakeup_reader.fileno(), zmq.POLLIN)
        for endpoint in endpoints:
            self.add_socket(endpoint)

    def add_socket(self, endpoint: ServerSocket | ClientSocket) -> None:
        self._poller.register(endpoint.socket, zmq.POLLIN)
        if isinstance(endpoint, ServerSocket):
            self._poller.register(endpoint.zap_socket, zmq.POLLIN)

    def remove_socket(self, connection: ClientSocket) -> None:
        self._poller.unregister(connection.socket)

    def wait(self, timeout_seconds: float) -> None:
        ready = dict(
            self._poller.poll(max(0, int(timeout_seconds * 1000 + 1)) if timeout_seconds > 0 else 0)
        )
        if self._wakeup_reader.fileno() in ready:
            self._wakeup_reader.recv(4096)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # a wake-up is pending, or it is closed
            self._wakeup_writer.send(b"!")

    def close(self) -> None:
        self._wakeup_writer.close()
        self._wakeup_reader.close()
