"""More work than a server can do in time. `make load-test` measures how much of it gets done."""

import time

import grpc
import pytest
from grpc import StatusCode

import haversack
from haversack.wire.peak import PLAN_FRONTIER, PLAN_PEAK
from haversack_solver.peak.problem import FrontierProblem, GraphProblem
from tests.calls import SMALL, SMALL_SAVED, brief, bytes_stub, channel, request
from tests.servers import wait_until
from tests.solver.peak.graphs import random_graph

pytestmark = pytest.mark.slow

PUSHBACK = "grpc-retry-pushback-ms"


def test_a_solve_that_would_start_too_late_is_refused_at_once(start_server, connect, gate):
    server = start_server("--threads=1", prelude=gate.prelude)
    solve = connect(server)
    # The server learns that a solve of this kind takes a second or more.
    lesson = solve.future(request(**brief()))
    server.await_metric("haversack_solves_running", 1, lane="main")
    time.sleep(1)
    gate.open()
    assert lesson.result().optimal
    gate.close()

    admitted = [solve.future(request(**brief(seed))) for seed in range(1, 32)]
    server.await_metric("haversack_queue_depth", 30, lane="main")
    late = solve.future(request(**brief(100)), timeout=60)
    assert late.code() == StatusCode.UNAVAILABLE
    assert "would wait about" in late.details()
    assert PUSHBACK in dict(late.trailing_metadata())

    admitted.append(solve.future(request(**brief(100)), timeout=100_000))
    server.await_metric("haversack_queue_depth", 31, lane="main")
    gate.open()
    assert all(call.result().optimal for call in admitted)


def test_with_no_forecast_a_solve_is_refused_while_time_is_left(start_server, connect, gate):
    server = start_server("--threads=1", prelude=gate.prelude)
    solve = connect(server)
    blocker = solve.future(request(**brief()))
    server.await_metric("haversack_solves_running", 1, lane="main")

    # A pause of the machine can let a deadline pass, so the call is repeated until none does.
    def refusal():
        call = solve.future(request(**brief(1)), timeout=1)
        return call.code() == StatusCode.UNAVAILABLE and call

    refused = wait_until(refusal)
    assert "has waited" in refused.details()
    assert int(dict(refused.trailing_metadata())[PUSHBACK]) < 100
    assert server.metric("haversack_queue_depth") == 0
    assert not blocker.done()


HELD_TRIALS = """
import os, time
from haversack_solver.peak import frontier, solver

def held(problem, workspace):
    while not os.path.exists(os.path.join({folder!r}, str(problem.effort))):
        time.sleep(0.005)
    raise RuntimeError("let go")

solver.solve = frontier.solve = held
"""


@pytest.mark.parametrize("rpc", [PLAN_PEAK, PLAN_FRONTIER], ids=lambda rpc: rpc.name)
def test_small_solves_pass_a_burst_of_plans_that_wait_for_their_trials(start_server, tmp_path, rpc):
    server = start_server("--threads=1", prelude=HELD_TRIALS.format(folder=str(tmp_path)))
    graph = random_graph(500, 0)

    def plan(effort):
        problem = GraphProblem.of(graph, 0, effort=effort)
        if rpc is PLAN_FRONTIER:
            problem = FrontierProblem.of(graph, effort=effort)
        return bytes_stub(connection, rpc.name).future(rpc.encode_request(problem, 0))

    with channel(server) as connection, haversack.Client(server.target) as client:
        burst = [plan(1), plan(2)]
        server.await_metric("haversack_solves_running", 2, lane="express")
        burst += map(plan, range(3, 129))
        server.await_metric("haversack_queue_depth", 126, lane="express")

        # A tiny solve needs no thread, and a larger one takes the first that comes free.
        assert client.solve(**SMALL).saved == SMALL_SAVED
        larger = bytes_stub(connection).future(
            request([1] * 4000, [1] * 4000, 5).SerializeToString()
        )
        server.await_metric("haversack_queue_depth", 127, lane="express")
        (tmp_path / "1").touch()
        assert larger.code() == grpc.StatusCode.OK
        assert not any(call.done() for call in burst[1:])
