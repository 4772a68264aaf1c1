import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

from spits.wire.credentials import generate_key_pair
from spits.wire.messages import AckBarrierRequest
from spits.wire.sockets import ClientSocket, ServerSocket
from tests.processes import wait_until


@settings(max_examples=15)
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([0, 10, 50_000]))))
def test_buffered_and_unbuffered_messages_arrive_intact_and_in_order(messages):
    client_key, received = generate_key_pair(), []
    with (
        contextlib.closing(ServerSocket(generate_key_pair(), client_key)) as server,
        contextlib.closing(ClientSocket(server.bind_local(), client_key, "peer")) as client,
    ):
        for barrier_id, (buffered, size) in enumerate(messages):
            client.send_message(AckBarrierRequest(barrier_id), [bytes(size)], buffered)
        client.flush()
        wait_until(
            lambda: received.extend(server.receive_messages()) or len(received) >= len(messages)
        )
        actual = [(message.barrier_id, len(payload[0])) for _, message, payload in received]
    assert actual == [(barrier_id, size) for barrier_id, (_, size) in enumerate(messages)]
