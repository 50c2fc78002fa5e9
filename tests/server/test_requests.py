"""Requests that Haversack's own client would never send, and the limits."""

import math

import pytest
from grpc import StatusCode

import haversack
from haversack.v1 import solver_pb2 as pb
from haversack_solver import REVISION
from haversack_solver.knapsack.problem import MAX_EFFORT, MAX_ITEMS
from tests.calls import SMALL, bytes_stub, channel, request

INVALID, LIMIT = StatusCode.INVALID_ARGUMENT, StatusCode.RESOURCE_EXHAUSTED


def changed(**fields):
    small = request(**SMALL)
    base = {"memory": small.memory, "runtime": small.runtime, "budget": small.budget}
    return pb.SolveRequest(**base | fields)


def test_a_reply_has_all_that_the_contract_promises(server, connect):
    reply = connect(server)(changed(runtime=pb.Numbers(reals=[4.5, 5, 7])))
    assert list(reply.saved) == [0, 2]
    assert (reply.memory_used.integer, reply.runtime_saved.real) == (8, 11.5)
    assert (reply.optimal, reply.upper_bound.real) == (True, 11.5)
    assert (reply.revision, reply.stats.method) == (REVISION, "auto")


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"budget": None}, INVALID, "budget"),
        ({"budget": pb.Number(real=math.nan)}, INVALID, "budget"),
        ({"memory": pb.Numbers(integers=[1, -2, 3])}, INVALID, "memory[1]"),
        ({"runtime": pb.Numbers(reals=[1, 2, math.inf])}, INVALID, "runtime[2]"),
        ({"runtime": pb.Numbers(integers=[1], reals=[1])}, INVALID, "runtime"),
        ({"runtime": None}, INVALID, "runtime"),
        ({"method": 99}, INVALID, "method"),
        ({"effort": -1}, INVALID, "effort"),
        ({"scale": 0}, INVALID, "scale"),
        ({"effort": MAX_EFFORT + 1}, LIMIT, "effort"),
        (
            {"required_revision": REVISION + 1, "method": 99},
            StatusCode.FAILED_PRECONDITION,
            "revis",
        ),
    ],
)
def test_a_bad_field_is_named(server, connect, fields, code, words):
    call = connect(server).future(changed(**fields))
    assert call.code() == code
    assert words in call.details()


def test_the_limit_on_items(server, connect):
    with haversack.Client(server.target) as client:
        assert len(client.solve([1] * MAX_ITEMS, [1] * MAX_ITEMS, MAX_ITEMS - 1).recomputed) == 1
    call = connect(server).future(request([1] * (MAX_ITEMS + 1), [1] * (MAX_ITEMS + 1), 1))
    assert call.code() == LIMIT
    assert "items" in call.details()


def test_the_limit_on_message_size(start_server):
    server = start_server("--memory-limit=1GiB")
    problem = {"memory": [1] * 1_100_000, "runtime": [1] * 1_100_000, "budget": 1}
    with (
        haversack.Client(server.target) as client,
        pytest.raises(haversack.LimitExceeded, match="message size"),
    ):
        client.solve(**problem)


@pytest.mark.parametrize(
    ("data", "announced"),
    [(b"\xff\xff", "2"), (b"", "0"), (changed().SerializeToString(), "3"), (b"", "lots")],
)
def test_junk_and_false_announcements_are_invalid(server, data, announced):
    with channel(server) as connection:
        metadata = [("haversack-request-bytes", announced)]
        assert bytes_stub(connection).future(data, metadata=metadata).code() == INVALID
