"""Sends a test's own run what a peer without the client key can send.

python -m tests.unauthenticated_peer MANAGER_KEY ENDPOINT... prints the number of
successful handshakes.
"""

import contextlib
import os
import pickle
import random
import socket
import sys

import msgspec
import zmq

from spits.wire import messages as m


class _UnpickleDetector:
    """Creates the directory "unpickled" if a process unpickles it."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def send_invalid_messages(endpoints, manager_key):
    """Send garbage and unauthenticated messages. Return the number of successful handshakes."""
    context = zmq.Context()
    handshake_count = 0
    payload = pickle.dumps([_UnpickleDetector()])
    messages = [
        m.HandshakeRequest(0, m.WorkerInfo("h", 1, 1)),
        m.ResultsMessage(1, "v", (0, 1)),
        m.FetchRequest(),
        m.AckBarrierRequest(1),
    ]
    for endpoint in endpoints:
        _send_garbage(endpoint)
        for mechanism in ("null", "plain", "curve"):
            with context.socket(zmq.DEALER) as peer:
                peer.linger = 0
                if mechanism == "plain":
                    peer.plain_username, peer.plain_password = b"spits", b"guess"
                elif mechanism == "curve":
                    peer.curve_publickey, peer.curve_secretkey = zmq.curve_keypair()
                    peer.curve_serverkey = manager_key.encode()
                handshake_events = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
                with peer.get_monitor_socket(handshake_events) as monitor:
                    peer.connect(endpoint)
                    for message in messages:
                        frames = [m.PROTOCOL, msgspec.msgpack.encode(message), payload, payload]
                        with contextlib.suppress(zmq.Again):
                            peer.send_multipart(frames, zmq.DONTWAIT)
                    assert monitor.poll(30_000), f"{endpoint} is not listening"
                    event = int.from_bytes(monitor.recv_multipart()[0][:2], sys.byteorder)
                    if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                        handshake_count += 1
                    peer.disable_monitor()
    context.term()
    return handshake_count


def _send_garbage(endpoint):
    scheme, _, address = endpoint.partition("://")
    host, _, port = address.rpartition(":")
    random_bytes = random.Random(0).randbytes(4096)
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")
    legacy_zmtp_message = b"\x01\x00" + b"\x08\x01spits/2" + b"\x02\x00\x90"
    for garbage in (
        random_bytes,
        b"GET / HTTP/1.1\r\n\r\n",
        greeting + random_bytes,
        legacy_zmtp_message,
    ):
        with socket.socket(socket.AF_INET if scheme == "tcp" else socket.AF_UNIX) as raw_socket:
            raw_socket.connect((host, int(port)) if scheme == "tcp" else address.replace("@", "\0"))
            raw_socket.sendall(garbage)


if __name__ == "__main__":
    print(send_invalid_messages(sys.argv[2:], sys.argv[1]))
