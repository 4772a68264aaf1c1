"""Measure whether one Job Manager keeps 1,000 Workers of 64 slots busy with tasks of 5 to 15 s.

    python benchmarks/many_workers.py [WORKERS [SLOTS [SECONDS]]]

The Job Manager, the Committer and the journal are real. The Workers are fakes in this process:
they use the wire protocol over TCP with CURVE, and a timer replaces each task. All of these
processes share this machine's cores.
"""

import heapq
import itertools
import random
import resource
import select
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import msgspec
import psutil
import zmq
from benchmark_inputs import SCALE, scale_count
from contenders import build_run_command

from spits.serialization import encode_batch
from spits.wire import messages
from spits.wire.credentials import build_tcp_address, read_join_credentials
from spits.wire.session import SessionClient
from spits.wire.sockets import MessageBatch

DEFAULT_ARGUMENTS = scale_count(1000), 64, 10
ARGUMENTS = [int(argument) for argument in sys.argv[1:]]
WORKER_COUNT, SLOT_COUNT, MEAN_TASK_SECONDS = *ARGUMENTS, *DEFAULT_ARGUMENTS[len(ARGUMENTS) :]
WARM_UP_SECONDS = MEASURED_SECONDS = max(3, 30 * SCALE)

encode_message = msgspec.msgpack.Encoder().encode
decode_message_batch = msgspec.msgpack.Decoder(MessageBatch).decode
context = zmq.Context()
poller = select.epoll()
worker_and_socket_by_fd = {}
timer_heap = []
timer_sequence = itertools.count()
rng = random.Random(0)


def schedule_call(due_time, callback, *arguments):
    heapq.heappush(timer_heap, (due_time, next(timer_sequence), callback, arguments))


class FakeWorker:
    # Totals over all instances.
    busy_slot_count = 0
    finished_task_count = 0

    def __init__(self, name, credentials):
        self.name = name
        self.credentials = credentials
        self.session = SessionClient(messages.WorkerInfo(name, 0, SLOT_COUNT), None)
        self.manager_socket = self.connect_socket(credentials.manager_address)
        self.committer_socket = None
        self.running_leases = {}
        self.queued_leases = deque()
        self.outbox_by_socket = {}
        self.linger_seconds = 0.0
        self.last_flush_time = 0.0
        self.send_heartbeat()

    def connect_socket(self, address):
        client_key = self.credentials.client_key
        socket = context.socket(zmq.DEALER)
        socket.routing_id = self.name.encode()
        socket.curve_serverkey = address.key.encode()
        socket.curve_publickey = client_key.public.encode()
        socket.curve_secretkey = client_key.secret.encode()
        socket.connect(address.endpoint)
        worker_and_socket_by_fd[socket.fd] = self, socket
        poller.register(socket.fd, select.EPOLLIN)
        return socket

    def enqueue_message(self, socket, message, payload=()):
        self.outbox_by_socket.setdefault(socket, []).append((message, payload))

    def enqueue_session_message(self, body):
        for instruction in self.session.send_message(body):
            self.enqueue_message(self.manager_socket, instruction.message)

    def flush_outboxes(self):
        """Send the enqueued messages. Like a real Worker, batch them while leases are queued."""
        linger_seconds = self.linger_seconds if self.queued_leases else 0.0
        if time.monotonic() < self.last_flush_time + linger_seconds:
            return
        self.last_flush_time = time.monotonic()
        outbox_by_socket, self.outbox_by_socket = self.outbox_by_socket, {}
        for socket, outbox in outbox_by_socket.items():
            socket.send_multipart([messages.PROTOCOL, encode_message(MessageBatch(outbox))])
            # ZeroMQ's descriptor is edge-triggered, and a send may have consumed the edge.
            schedule_call(0, self.read_socket, socket)

    def send_heartbeat(self):
        now = time.monotonic()
        for instruction in self.session.handle_tick(now):
            self.enqueue_message(self.manager_socket, instruction.message)
        self.enqueue_session_message(messages.Heartbeat(SLOT_COUNT))
        if self.committer_socket:
            self.enqueue_message(self.committer_socket, messages.AckBarrierRequest(int(now)))
        self.last_flush_time = 0.0  # a heartbeat does not linger
        self.flush_outboxes()
        schedule_call(now + 1, self.send_heartbeat)

    def read_socket(self, socket):
        """Handle the Job Manager's messages, and discard the Committer's."""
        while socket.get(zmq.EVENTS) & zmq.POLLIN:
            _, content = socket.recv_multipart()
            if socket is self.manager_socket:
                for message, payload in decode_message_batch(content).messages:
                    self.handle_message(
                        self.session.receive_message(message, time.monotonic()), payload
                    )

    def handle_message(self, message, payload):
        match message:
            case messages.AssignLease(lease_id, id_range):
                self.queued_leases.append((lease_id, id_range, payload[0]))
                self.start_queued_leases()
            case messages.HeartbeatAck(committer) if committer and not self.committer_socket:
                address = build_tcp_address(self.credentials.host, committer.port, committer.key)
                self.committer_socket = self.connect_socket(address)
            case messages.HeartbeatAck(_, linger_seconds):
                self.linger_seconds = linger_seconds
            case messages.HandshakeAccepted():
                queued_ranges = {lease_id: id_range for lease_id, id_range, _ in self.queued_leases}
                all_leases = self.running_leases | queued_ranges
                self.enqueue_session_message(messages.WorkerStateSync(all_leases, []))
                self.enqueue_session_message(messages.Heartbeat(SLOT_COUNT))

    def start_queued_leases(self):
        while self.queued_leases and len(self.running_leases) < SLOT_COUNT:
            lease_id, id_range, packed_tasks = self.queued_leases.popleft()
            self.running_leases[lease_id] = id_range
            FakeWorker.busy_slot_count += 1
            start_id, stop_id = id_range
            seconds = (stop_id - start_id) * MEAN_TASK_SECONDS * rng.uniform(0.5, 1.5)
            due_time = time.monotonic() + seconds
            schedule_call(due_time, self.finish_lease, lease_id, packed_tasks, seconds)

    def finish_lease(self, lease_id, packed_tasks, seconds):
        id_range = self.running_leases.pop(lease_id)
        task_ids = range(*id_range)
        FakeWorker.busy_slot_count -= 1
        FakeWorker.finished_task_count += len(task_ids)
        self.enqueue_session_message(messages.LeaseFinished(lease_id, len(task_ids), seconds, 16))
        results = messages.ResultsMessage(
            lease_id, self.session.session_config.job_version, id_range
        )
        self.enqueue_message(
            self.committer_socket, results, [packed_tasks, encode_batch(list(task_ids))]
        )
        self.start_queued_leases()
        self.flush_outboxes()


def run_event_loop(duration_seconds):
    """Run the fake Workers, and return the time-averaged number of busy slots.

    A slot counts as idle from the time at which its lease was due to end.
    """
    start_time = previous_time = time.monotonic()
    busy_slot_seconds = 0.0
    while (now := time.monotonic()) < start_time + duration_seconds:
        busy_slot_seconds += FakeWorker.busy_slot_count * (now - previous_time)
        previous_time = now
        while timer_heap and timer_heap[0][0] <= now:
            due_time, _, callback, arguments = heapq.heappop(timer_heap)
            if callback.__name__ == FakeWorker.finish_lease.__name__:
                busy_slot_seconds -= now - due_time
            callback(*arguments)
        for fd, _ in poller.poll(0.002):
            worker, socket = worker_and_socket_by_fd[fd]
            worker.read_socket(socket)
    return busy_slot_seconds / duration_seconds


def get_cpu_seconds(processes):
    """Return the user plus system CPU time of each process."""
    return [sum(process.cpu_times()[:2]) for process in processes]


def main(directory):
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    context.max_sockets = 2 * WORKER_COUNT + 10
    log_path, join_path = directory / "log", directory / "run/join.json"
    run_flags = ("--listen", "127.0.0.1")
    command = build_run_command("nothing", 10**9, worker_count=0, run_flags=run_flags)
    with log_path.open("w") as log_file:
        manager = psutil.Popen(command, cwd=directory, stderr=log_file, stdout=subprocess.DEVNULL)
    try:
        while not join_path.exists():
            time.sleep(0.01)
        credentials = read_join_credentials(join_path)
        for index in range(WORKER_COUNT):
            join_delay_seconds = WARM_UP_SECONDS / 3 * index / WORKER_COUNT
            join_time = time.monotonic() + join_delay_seconds
            schedule_call(join_time, FakeWorker, f"w{index}", credentials)
        run_event_loop(WARM_UP_SECONDS)
        processes = [manager, *manager.children(), psutil.Process()]
        initial_cpu_seconds = get_cpu_seconds(processes)
        FakeWorker.finished_task_count = 0
        mean_busy_slots = run_event_loop(MEASURED_SECONDS)
        cores_used = [
            (final - initial) / MEASURED_SECONDS
            for initial, final in zip(initial_cpu_seconds, get_cpu_seconds(processes), strict=True)
        ]
    finally:
        manager.kill()
    utilisation = mean_busy_slots / WORKER_COUNT / SLOT_COUNT
    task_rate = FakeWorker.finished_task_count / MEASURED_SECONDS
    print(f"{utilisation:.1%} busy, at {task_rate:,.0f} tasks/s")
    print(log_path.read_text().count("sent no heartbeat"), "Workers were declared dead")
    print("Cores used: Job Manager {:.2f}, Committer {:.2f}, stand-ins {:.2f}".format(*cores_used))
    context.destroy(linger=0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
