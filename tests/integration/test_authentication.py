"""Authentication and handshake validation. Every connection goes to the test's own run."""

import contextlib
import json
import os
import socket
import stat
import sys
from pathlib import Path

import msgspec
import psutil
import pytest

from spits.wire import messages as m
from spits.wire import sockets
from spits.wire.credentials import build_tcp_address, generate_key_pair, read_join_credentials
from tests.processes import read_status, wait_until
from tests.unauthenticated_peer import send_invalid_messages

BLOCKING_JOB = """
class Job(SumJob):
    def work(self, task):
        wait_for_file("go")
        return task
"""


@pytest.fixture
def blocked_run(sandbox):
    """A run whose tasks block until the test ends. It must then finish normally."""
    sandbox.write_job(BLOCKING_JOB)
    run = sandbox.start_run(workers=1)
    wait_until(lambda: [worker for worker in read_status()["workers"] if worker["busy"]])
    yield run
    Path("go").touch()
    assert (run.assert_exit_status().summary["result"], run.summary["committed"]) == (45, 10)


def list_listening_addresses(sandbox):
    return [
        connection.laddr
        for process in sandbox.list_processes()
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    ]


def test_keys_are_private_and_only_loopback_listens(sandbox, blocked_run):
    for name in ("run", "run/join.json", "run/keys.json"):
        assert not stat.S_IMODE(os.stat(name).st_mode) & 0o077
    assert {address.ip for address in list_listening_addresses(sandbox)} == {"127.0.0.1"}
    secret = read_join_credentials(Path("run/join.json")).client_key.secret
    for process in sandbox.list_processes():
        assert secret not in str([process.cmdline(), process.environ()])


def test_unauthenticated_peers_and_garbage_do_not_affect_run(sandbox, blocked_run):
    endpoints = {
        f"tcp://{address.ip}:{address.port}" for address in list_listening_addresses(sandbox)
    }
    for process in sandbox.list_processes():
        names = (connection.laddr for connection in process.net_connections("unix"))
        endpoints |= {f"ipc://{name}" for name in names if name.startswith("@spits-")}
    assert len(endpoints) == (5 if sys.platform == "linux" else 2)
    manager_key = read_join_credentials(Path("run/join.json")).manager_key
    assert send_invalid_messages(endpoints, manager_key) == 0
    assert len(read_status()["workers"]) == 1
    assert not Path("unpickled").exists()


@pytest.mark.long
@pytest.mark.parametrize("field", ["member", "manager_key"])
def test_worker_with_wrong_keys_reports_authentication_failure(sandbox, blocked_run, field):
    credentials, keys = json.loads(Path("run/join.json").read_text()), generate_key_pair()
    credentials[field] = msgspec.to_builtins(keys) if field == "member" else keys.public
    Path("other.json").write_text(json.dumps(credentials))
    sandbox.start_worker(join="other.json").assert_usage_error("did not accept our keys")


def test_handshake_rejection_names_mismatched_protocol_python_or_version(blocked_run, monkeypatch):
    credentials = read_join_credentials(Path("run/join.json"))
    connection = sockets.ClientSocket(credentials.manager_address, credentials.client_key)
    worker_info = m.WorkerInfo("host", 1, 1)
    for mismatch, phrases in [
        ({"python": "3.9"}, ["Python 3.9", f"Python {m.PYTHON_VERSION}"]),
        ({"spits_version": "0.0.1"}, ["SPITS 0.0.1"]),
        ({"job_version": "abc"}, ["version abc"]),
    ]:
        connection.send_message(m.HandshakeRequest(0, worker_info, **mismatch))
        rejection, _ = connection.wait_for_message()
        assert all(phrase in rejection.reason for phrase in phrases)
    connection.send_message(m.HandshakeRequest(0, m.CommitterInfo("journal", 9)))
    assert "Committer of its own" in connection.wait_for_message()[0].reason
    monkeypatch.setattr(sockets, "PROTOCOL", b"spits/99")
    connection.send_message(m.HandshakeRequest(0, worker_info))
    reason = connection.wait_for_message()[0].reason
    assert "'spits/99'" in reason
    assert "'spits/2'" in reason
    connection.close()


def test_client_reconnects_after_another_program_releases_port():
    server_keys, client_keys = generate_key_pair(), generate_key_pair()
    with socket.create_server(("127.0.0.1", 0)) as other_server:
        port = other_server.getsockname()[1]
        connection = sockets.ClientSocket(
            build_tcp_address("127.0.0.1", port, server_keys.public), client_keys
        )
        with other_server.accept()[0] as accepted, contextlib.suppress(ConnectionResetError):
            accepted.sendall(b"SSH-2.0-other\r\n")
            while accepted.recv(4096):  # until ZeroMQ has disconnected
                pass
    server = sockets.ServerSocket(server_keys, client_keys)
    server.bind_tcp("127.0.0.1", port)

    def send_and_receive():
        connection.send_message(m.AckBarrierRequest(1))
        return list(server.receive_messages())

    try:
        wait_until(send_and_receive, timeout_seconds=10)
    finally:
        connection.close()
        server.close()
