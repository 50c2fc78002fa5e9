"""Memory, threads and the queue, on real servers that are given too little of each."""

import re

import grpc
import numpy as np
import pytest

import haversack
from tests.calls import SMALL, SMALL_SAVED, brief, bytes_stub, channel, dense, endless, request
from tests.servers import wait_until

pytestmark = pytest.mark.slow

MIB = 1 << 20


def capacity(server):
    return int(server.metric("haversack_memory_capacity_bytes", lane="main"))


def hungry(seed=0):
    """A search that ends by effort, after it has taken tens of megabytes."""
    sizes = np.random.default_rng(seed).integers(2**50, 2**51, 80)
    return {"memory": sizes, "runtime": sizes, "budget": int(sizes.sum()) // 2, "effort": 10**7}


def test_more_large_solves_than_fit_all_finish_under_the_limit(start_server, connect):
    server = start_server("--memory-limit=1GiB", "--threads=8")
    solve, cells = connect(server), capacity(server) // 12
    server.reset_peak()
    calls = [solve.future(request(**dense(30, cells, seed)), timeout=300) for seed in range(6)]
    calls += [solve.future(request(**hungry(seed)), timeout=300) for seed in range(3)]
    peaks = [call.result().stats.peak_bytes for call in calls]
    assert sum(peaks) > 1024 * MIB
    assert max(peaks) < server.memory("VmHWM") < 1024 * MIB
    assert server.metric("haversack_memory_reserved_bytes") == 0


def test_what_can_never_fit_is_refused_while_the_server_is_busy(start_server, connect):
    server = start_server("--memory-limit=1GiB", "--threads=1")
    solve = connect(server)
    blocker = solve.future(request(**endless()))
    server.await_metric("haversack_solves_running", 1, lane="main")
    refused = solve.future(request(**dense(100, 10**9)), timeout=30)
    assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert int(re.search(r"needs at least (\d+) bytes", refused.details())[1]) > 10**9
    assert not blocker.done()


def test_a_search_that_outgrows_what_is_free_starts_again_with_the_same_plan(start_server):
    server = start_server("--memory-limit=1GiB", "--threads=4")
    expected = haversack.solve(**hungry())
    assert expected.stats.peak_bytes > 32 * MIB
    # Leave room for the search's first reservation, but not for its peak.
    hog = dense(200_000, (capacity(server) - 40 * MIB) // 8)
    with channel(server) as connection:
        solve = bytes_stub(connection)
        blocker = solve.future(request(**hog).SerializeToString())
        server.await_metric("haversack_solves_running", 1, lane="main")
        search = solve.future(request(**hungry()).SerializeToString())
        server.await_metric("haversack_queue_depth", 1, lane="main")
        assert server.metric("haversack_queue_wait_seconds_count", lane="main") == 2
        blocker.cancel()
        assert search.code() == grpc.StatusCode.OK
    with haversack.Client(server.target) as client:
        assert client.solve(**hungry()) == expected
    assert server.metric("haversack_cache_hits_total") == 1


def test_a_full_queue_pushes_back_and_small_solves_still_pass(start_server, connect):
    server = start_server("--threads=1", "--max-queue=1")
    solve = connect(server)
    long_calls = [solve.future(request(**endless(seed))) for seed in range(2)]
    server.await_metric("haversack_queue_depth", 1, lane="main")

    refused = solve.future(request(**brief()), timeout=30)
    assert refused.code() == grpc.StatusCode.UNAVAILABLE
    assert int(dict(refused.trailing_metadata())["grpc-retry-pushback-ms"]) > 0
    assert tuple(solve(request(**SMALL), timeout=30).saved) == SMALL_SAVED
    assert not any(call.done() for call in long_calls)


FULL_AT_FIRST = """
from haversack_server.errors import Overloaded
from haversack_server.scheduler import Scheduler

def refuse_once(*_, solve=Scheduler.solve):
    Scheduler.solve = solve
    raise Overloaded("the server is full")

Scheduler.solve = refuse_once
"""


def test_a_client_that_was_pushed_back_tries_again(start_server):
    server = start_server(prelude=FULL_AT_FIRST)
    with haversack.Client(server.target) as client:
        assert client.solve(**SMALL).saved == SMALL_SAVED
    wait_until(lambda: len(server.events("request")) == 2)
    refused, served = server.events("request")
    assert (refused["code"], served["code"], served["id"]) == ("UNAVAILABLE", "OK", refused["id"])


def test_a_cancel_stops_the_kernel_and_returns_its_memory(start_server, connect):
    server = start_server()
    idle = server.memory()
    call = connect(server).future(request(**dense(20_000, 100_000_000)))
    wait_until(lambda: server.memory() > idle + 100 * MIB)
    call.cancel()
    server.await_metric("haversack_solves_running", 0)
    assert server.memory() < idle + 20 * MIB


def test_a_deadline_stops_the_solve(start_server, connect, gate):
    server = start_server(prelude=gate.prelude)

    def expires_while_it_runs():
        call = connect(server).future(request(**brief()), timeout=0.5)
        assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        return server.metric("haversack_queue_wait_seconds_count", lane="main")

    wait_until(expires_while_it_runs)
    server.await_metric("haversack_solves_running", 0)
    assert server.metric("grpc_server_handled_total", grpc_code="DeadlineExceeded") > 0


@pytest.mark.parametrize(
    "problem",
    [dense(30, 60_000_000), hungry() | {"effort": 10**8}],
    ids=["hirschberg", "auto"],
)
def test_the_reported_peak_agrees_with_the_kernels(start_server, connect, problem):
    server = start_server()
    server.reset_peak()
    idle = server.memory()
    reported = connect(server)(request(**problem)).stats.peak_bytes
    assert reported > 100 * MIB
    assert 0.6 * reported < server.memory("VmHWM") - idle < 1.05 * reported
    assert server.metric("haversack_solve_peak_memory_bytes_sum") == reported
