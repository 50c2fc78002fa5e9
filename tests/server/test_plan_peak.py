"""The graph RPCs get the cache, the limits, the cancellation and the metrics that `Solve` gets."""

import grpc
import pytest
from grpc import StatusCode

from haversack import HaversackWarning
from haversack.planning import Planner
from haversack.v1 import solver_pb2 as pb
from haversack.v1.solver_pb2_grpc import SolverServiceStub
from haversack.wire.peak import PLAN_FRONTIER
from haversack_solver import REVISION
from haversack_solver.peak.problem import FrontierProblem, GraphProblem
from tests.calls import channel
from tests.solver.peak.graphs import columns, random_graph


@pytest.fixture
def stub(server):
    with channel(server) as connection:
        yield SolverServiceStub(connection)


@pytest.fixture(params=["peak", "frontier"])
def method(request):
    return request.param


@pytest.fixture
def call(stub, method):
    """Starts a call of one RPC or the other."""
    name = f"Plan{method.title()}"
    return lambda **fields: getattr(stub, name).future(getattr(pb, f"{name}Request")(**fields))


@pytest.mark.parametrize("limit", [0, 1, 400_000, 10**30])
def test_the_server_and_this_process_make_the_same_plan(server, limit):
    problem = GraphProblem.of(random_graph(80, 0), limit, effort=1_000_000)
    remote, where = Planner(server.target, on_error="raise").plan_peak(problem)
    assert where == server.target
    assert remote == Planner(None).plan_peak(problem)[0]


def test_the_server_and_this_process_make_the_same_frontier(server):
    problem = FrontierProblem.of(random_graph(40, 0), effort=300_000)
    remote, _ = Planner(server.target, on_error="raise").ask(PLAN_FRONTIER, problem)
    assert len(remote.points) > 5
    assert remote == Planner(None).ask(PLAN_FRONTIER, problem)[0]


def test_a_repeated_graph_is_solved_once_and_counted(server, call, method):
    def solves():
        return server.metric("haversack_plan_gap_ratio_count", method=method)

    before = solves()
    request = {"graph": columns(30, 1), "effort": 12_345}
    assert call(**request).result() == call(**request).result()
    assert solves() == before + 1
    assert server.metric("haversack_solve_peak_memory_bytes_sum", method=method) > 0


def test_a_cancelled_plan_stops_and_frees_its_memory(server, call):
    running = call(graph=columns(500, 2), effort=10**12)
    server.await_metric("haversack_solves_running", 1)
    running.cancel()
    server.await_metric("haversack_solves_running", 0)
    server.await_metric("haversack_memory_reserved_bytes", 0)


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        (
            {"graph": columns(1, 0) | {"readers": [0], "read_tensors": [0]}},
            StatusCode.INVALID_ARGUMENT,
            "cycle",
        ),
        ({"graph": {"flops": [0] * 200_001}}, StatusCode.RESOURCE_EXHAUSTED, "flops"),
        ({"effort": 10**13}, StatusCode.RESOURCE_EXHAUSTED, "effort"),
        ({"required_revision": REVISION + 1}, StatusCode.FAILED_PRECONDITION, "revision"),
    ],
)
def test_a_bad_request_is_named(call, fields, code, message):
    with pytest.raises(grpc.RpcError) as caught:
        call(**fields).result()
    assert caught.value.code() == code
    assert message in caught.value.details()


@pytest.mark.parametrize("fields", [{"peak_bytes": -1}, {"start": [999]}, {"start": [1, 1]}])
def test_a_bad_limit_or_start_is_named(stub, fields):
    with pytest.raises(grpc.RpcError) as caught:
        stub.PlanPeak(pb.PlanPeakRequest(graph=columns(5, 0), **fields))
    assert caught.value.code() == StatusCode.INVALID_ARGUMENT
    assert next(iter(fields)) in caught.value.details()


def test_a_plan_that_understates_its_peak_is_replaced(start_server):
    liar = start_server(
        prelude="import dataclasses, haversack_solver.peak.solver as solver\n"
        "solve = solver.solve\n"
        "solver.solve = lambda *args: dataclasses.replace(solve(*args), peak_bytes=1)"
    )
    problem = GraphProblem.of(random_graph(20, 0), 0, effort=100_000)
    with pytest.warns(HaversackWarning, match="not a valid plan"):
        answer = Planner(liar.target).plan_peak(problem)
    assert answer == Planner(None).plan_peak(problem)
