"""Reading requests: from plain stubs, from callers that lie or stall, and in floods."""

import collections
import contextlib
import threading

import pytest
from grpc import StatusCode

import haversack
from haversack.v1 import solver_pb2 as pb
from haversack.wire.rpc import REQUEST_BYTES_KEY, SERVICE
from tests.calls import SMALL, SMALL_SAVED, brief, bytes_stub, channel, dense, request
from tests.servers import wait_until

pytestmark = pytest.mark.slow

MIB = 1 << 20
RPCS = ["Solve", "PlanPeak", "PlanFrontier", "Allocate", "ReportStep"]


@pytest.fixture
def channels():
    with contextlib.ExitStack() as stack:
        yield lambda server, count=8: [stack.enter_context(channel(server)) for _ in range(count)]


def send(connection, data, announced=None, rpc="Solve"):
    metadata = [] if announced is None else [(REQUEST_BYTES_KEY, str(announced))]
    return bytes_stub(connection, rpc).future(data, metadata=metadata)


def encoded(**problem):
    return request(**problem).SerializeToString()


def assert_recorded(server, calls):
    """The log and the metrics have the codes that the callers saw. Returns those."""
    seen = collections.Counter(call.code().name for call in calls)
    wait_until(lambda: len(server.events("request")) >= len(calls))
    assert collections.Counter(line["code"] for line in server.events("request")) == seen
    for name, count in seen.items():
        label = name if name == "OK" else name.title().replace("_", "")
        assert server.metric("grpc_server_handled_total", grpc_code=label) == count
    return set(seen)


def test_a_plain_stub_is_served_while_large_requests_fill_their_room(
    start_server, connect, channels, gate
):
    server = start_server("--memory-limit=1GiB", "--threads=1", prelude=gate.prelude)
    [connection] = channels(server, 1)
    large = [encoded(**dense(140_000, 5_000_000, seed)) for seed in range(20)]
    open_calls = [send(connection, data, len(data)) for data in large[:14]]
    server.await_metric("haversack_queue_depth", 13, lane="main")
    open_calls += [send(connection, data, len(data)) for data in large[14:19]]
    server.await_metric("grpc_server_started_total", 19)
    assert server.metric("grpc_server_msg_received_total") == 14

    assert tuple(connect(server)(request(**SMALL)).saved) == SMALL_SAVED
    refused = send(connection, large[19])
    assert refused.code() == StatusCode.UNAVAILABLE
    assert "grpc-retry-pushback-ms" in dict(refused.trailing_metadata())
    open_calls.append(send(connection, large[0]))
    server.await_metric("haversack_shared_solve_hits_total", 1)
    assert not any(call.done() for call in open_calls)

    assert all(call.cancel() for call in open_calls)
    server.await_metric("haversack_intake_bytes", 0)


def test_a_flood_of_large_requests_is_served_under_the_limit(start_server, channels):
    server = start_server("--memory-limit=1GiB")
    connections = channels(server)
    large = [encoded(memory=[1] * 10**6, runtime=[1] * 10**6, budget=999_000 + n) for n in range(8)]
    server.reset_peak()
    calls = [send(connections[n % 8], large[n % 8], len(large[0])) for n in range(80)]
    assert assert_recorded(server, calls) == {"OK"}
    assert 80 * len(large[0]) > 1024 * MIB > server.memory("VmHWM")


@pytest.mark.parametrize("announced", [None, 10, 100_000], ids=["nothing", "small", "large"])
def test_the_limit_holds_whatever_callers_announce(start_server, channels, announced):
    server = start_server("--memory-limit=512MiB")
    connections, junk = channels(server), b"\xff" * (8 * MIB)
    [ready] = server.events("ready")
    server.reset_peak()
    calls = [send(connections[n % 8], junk, announced, RPCS[n % 5]) for n in range(100)]
    assert assert_recorded(server, calls) - {"UNAVAILABLE"} == {"INVALID_ARGUMENT"}
    # It would have held even with the largest solve running.
    assert server.memory("VmHWM") + ready["max_solve_bytes"] < 512 * MIB


def test_a_request_that_would_swell_is_refused_under_the_limit(start_server, channels):
    server = start_server("--memory-limit=512MiB")
    [connection], [ready] = channels(server, 1), server.events("ready")
    count = 8 * MIB - 100
    server.reset_peak()
    for rpc, data in (
        ("Solve", bytes(300 * MIB)),
        ("PlanPeak", pb.PlanPeakRequest(start=[1] * count).SerializeToString()),
        ("Allocate", pb.AllocateRequest(ready=[True] * count).SerializeToString()),
    ):
        assert send(connection, data, rpc=rpc).code() == StatusCode.RESOURCE_EXHAUSTED
    assert server.memory("VmHWM") + ready["max_solve_bytes"] < 512 * MIB


def test_a_burst_of_plain_calls_gets_only_documented_codes(start_server, channels, gate):
    server = start_server("--memory-limit=512MiB", "--threads=1", prelude=gate.prelude)
    connections, data = channels(server), encoded(**brief())
    for connection in connections:
        assert bytes_stub(connection, "Status").future(b"").code() == StatusCode.OK
    # While it is frozen, the whole burst arrives at once.
    with server.frozen():
        calls = [send(connections[n % 8], data) for n in range(2000)]
    server.await_metric("grpc_server_started_total", 2000, grpc_method="Solve")
    gate.open()
    calls += [bytes_stub(connection, "Status").future(b"") for connection in connections]
    assert {call.code() for call in calls} == {StatusCode.OK, StatusCode.UNAVAILABLE}
    refused = sum(call.code() == StatusCode.UNAVAILABLE for call in calls)
    assert server.metric("grpc_server_handled_total", grpc_code="Unavailable") == refused
    wait_until(lambda: len(server.events("request")) == 2016)
    assert sum(line["code"] == "UNAVAILABLE" for line in server.events("request")) == refused


def test_an_oversized_request_has_one_code_in_reply_log_and_metric(start_server, channels):
    server = start_server("--memory-limit=512MiB")
    [connection], data = channels(server, 1), bytes(8 * MIB + 1)
    calls = [send(connection, data, size, rpc) for rpc in RPCS for size in (None, 10, len(data))]
    assert assert_recorded(server, calls) == {"RESOURCE_EXHAUSTED"}
    assert all("message size" in line["error"] for line in server.events("request"))


def test_a_call_with_no_request_is_invalid(start_server, channels):
    server = start_server()
    call = channels(server, 1)[0].stream_unary(f"/{SERVICE}/Solve").future(iter([]))
    assert assert_recorded(server, [call]) == {"INVALID_ARGUMENT"}


def test_senders_that_stall_give_way(start_server, channels):
    server, done = start_server(), threading.Event()
    stream = channels(server, 1)[0].stream_unary(f"/{SERVICE}/Solve")
    try:
        stalled = [stream.future(iter(done.wait, True)) for _ in range(40)]
        server.await_metric("grpc_server_started_total", 40)
        with haversack.Client(server.target) as client:
            assert client.solve(**SMALL).saved == SMALL_SAVED
        assert {call.code() for call in stalled if call.done()} <= {StatusCode.UNAVAILABLE}
        assert not all(call.done() for call in stalled)
    finally:
        done.set()
