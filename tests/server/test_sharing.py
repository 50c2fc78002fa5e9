"""Identical requests: one solve while in flight, and the cache afterwards."""

import grpc
import pytest

from tests.calls import SMALL, brief, dense, endless, request, slow

SOLVES = "haversack_solve_duration_seconds_count"


@pytest.mark.slow
def test_512_identical_requests_cause_one_solve(start_server, connect):
    server = start_server("--threads=1", "--cache-size=0")
    stubs = [connect(server) for _ in range(16)]
    blocker = stubs[0].future(request(**endless()))
    server.await_metric("haversack_solves_running", 1, lane="main")
    message = request(**slow())
    calls = [stub.future(message, timeout=300) for stub in stubs for _ in range(32)]
    server.await_metric("haversack_shared_solve_hits_total", 511)
    blocker.cancel()
    assert len({call.result().SerializeToString() for call in calls}) == 1
    assert server.metric(SOLVES) == 1


def test_a_shared_solve_stops_only_when_its_last_caller_has_gone(start_server, connect):
    server = start_server()
    solve, message = connect(server), request(**endless())
    first = solve.future(message)
    server.await_metric("haversack_solves_running", 1, lane="main")
    second = solve.future(message)
    server.await_metric("haversack_shared_solve_hits_total", 1)

    first.cancel()
    server.await_metric("grpc_server_handled_total", 1, grpc_code="Canceled")
    solve(request(**SMALL))
    assert server.metric("haversack_solves_running", lane="main") == 1
    assert not second.done()

    second.cancel()
    server.await_metric("haversack_solves_running", 0)
    server.await_metric("haversack_intake_bytes", 0)
    assert server.metric("haversack_memory_reserved_bytes") == 0


@pytest.mark.slow
def test_a_shared_solve_waits_as_long_as_its_most_patient_caller(start_server, connect, gate):
    server = start_server("--threads=1", prelude=gate.prelude)
    solve = connect(server)
    blocker = solve.future(request(**brief(1)))
    server.await_metric("haversack_solves_running", 1, lane="main")
    patient = solve.future(request(**brief()))
    server.await_metric("haversack_queue_depth", 1, lane="main")
    assert solve.future(request(**brief()), timeout=1).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    gate.open()
    assert blocker.result().optimal
    assert patient.result().optimal


def test_the_cache_is_bounded_in_bytes_and_drops_the_least_recently_used(start_server, connect):
    server = start_server("--cache-size=8KiB")
    solve, favourite = connect(server), request(**SMALL)
    for seed in range(30):
        solve(favourite)
        solve(request(**dense(20, 1000, seed)))
    assert server.metric("haversack_cache_hits_total") == 29
    assert 4096 < server.metric("haversack_cache_bytes") <= 8192
    solve(request(**dense(20, 1000, 0)))
    assert server.metric(SOLVES) == 32
