"""The fields for offloading, through a real server."""

import pytest

from haversack.planning import Planner
from haversack.step.report import StepReport
from haversack.wire.peak import PLAN_FRONTIER, PLAN_PEAK
from haversack.wire.step import ALLOCATE
from haversack_solver.peak.problem import FrontierProblem, GraphProblem
from haversack_solver.step.problem import StepProblem
from tests.solver.peak.graphs import offloading_graph
from tests.solver.steps import offloading_columns

GRAPH = offloading_graph(40, 1).changed(host_bytes=10**9)


@pytest.fixture
def planner(server):
    return Planner(server.target, on_error="raise")


def test_the_server_offloads_what_this_process_would(planner):
    def same(rpc, problem):
        answer = planner.ask(rpc, problem)[0]
        assert answer == Planner("").ask(rpc, problem)[0]
        return answer

    lowest = same(PLAN_PEAK, GraphProblem.of(GRAPH, 0))
    start = {"start": lowest.saved, "start_offloaded": lowest.offloaded}
    assert same(PLAN_PEAK, GraphProblem.of(GRAPH, lowest.peak_bytes, effort=0, **start)).offloaded
    assert same(PLAN_FRONTIER, FrontierProblem.of(GRAPH, effort=100_000)).points[0].offloaded
    steps = [StepProblem.of(**offloading_columns(seed, 6)) for seed in range(5)]
    assert any(step.host_bytes[list(same(ALLOCATE, step).options)].any() for step in steps)


def test_only_jobs_that_offload_count_in_its_metric(start_server):
    planner = Planner((server := start_server()).target)
    for offloaded in (0, 3 << 30):
        planner.tell(StepReport(10, 9, 9, 1, 0.5, True, True, offloaded_bytes=offloaded))
    assert server.metric("haversack_job_offloaded_bytes_count") == 1
    assert server.metric("haversack_job_offloaded_bytes_sum") == 3 << 30
