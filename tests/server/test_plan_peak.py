"""`PlanPeak` gets the cache, the limits, the cancellation and the metrics that `Solve` gets."""

import grpc
import pytest
from grpc import StatusCode

from haversack import HaversackWarning
from haversack.planning import Planner
from haversack.v1 import solver_pb2 as pb
from haversack.v1.solver_pb2_grpc import SolverServiceStub
from haversack_solver import REVISION
from haversack_solver.peak.problem import GraphProblem
from tests.calls import channel
from tests.solver.peak.graphs import columns, random_graph


@pytest.fixture
def plan_peak(server):
    with channel(server) as connection:
        yield SolverServiceStub(connection).PlanPeak


@pytest.mark.parametrize("limit", [0, 1, 400_000, 10**30])
def test_the_server_and_this_process_make_the_same_plan(server, limit):
    problem = GraphProblem.of(random_graph(80, 0), limit, effort=1_000_000)
    remote, where = Planner(server.target, on_error="raise").plan_peak(problem)
    assert where == server.target
    assert remote == Planner(None).plan_peak(problem)[0]


def test_a_repeated_graph_is_solved_once_and_counted(server, plan_peak):
    def solves():
        return server.metric("haversack_solve_duration_seconds_count", method="peak")

    before = solves()
    request = pb.PlanPeakRequest(graph=columns(30, 1), effort=12_345)
    assert plan_peak(request) == plan_peak(request)
    assert solves() == before + 1
    assert server.metric("haversack_solve_peak_memory_bytes_sum", method="peak") > 0


def test_a_cancelled_plan_stops_and_frees_its_memory(server, plan_peak):
    call = plan_peak.future(pb.PlanPeakRequest(graph=columns(500, 2), effort=10**12))
    server.await_metric("haversack_solves_running", 1)
    call.cancel()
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
        ({"peak_bytes": -1}, StatusCode.INVALID_ARGUMENT, "peak_bytes"),
        ({"graph": {"flops": [0] * 200_001}}, StatusCode.RESOURCE_EXHAUSTED, "flops"),
        ({"effort": 10**13}, StatusCode.RESOURCE_EXHAUSTED, "effort"),
        ({"required_revision": REVISION + 1}, StatusCode.FAILED_PRECONDITION, "revision"),
    ],
)
def test_a_bad_request_is_named(plan_peak, fields, code, message):
    with pytest.raises(grpc.RpcError) as caught:
        plan_peak(pb.PlanPeakRequest(**fields))
    assert caught.value.code() == code
    assert message in caught.value.details()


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
