"""A cluster upgrades its servers before its jobs, or after. Each release is taken from git."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import haversack
from haversack import HaversackWarning
from haversack.planning import IN_PROCESS, Planner
from haversack.step.report import StepReport
from haversack.wire.peak import PLAN_FRONTIER, PLAN_PEAK
from haversack.wire.step import ALLOCATE
from haversack_solver import REVISION
from haversack_solver.peak.problem import FrontierProblem, GraphProblem
from haversack_solver.step.problem import StepProblem
from tests.servers import Server, released
from tests.solver.peak.graphs import offloading_graph, priced_graph
from tests.solver.steps import offloading_columns

pytestmark = pytest.mark.slow

REVISIONS = {"d19445b": 1, "ca18981": 2}
RECORDING = Path(__file__).parents[1] / "data/recordings/v1-peak.json"
KNAPSACK = [3, 4, 5], [4, 5, 7], 8

OLD_CLIENT = f"""
import json, sys, warnings
import haversack, torch

with haversack.Client(sys.argv[1]) as client:
    saved = client.solve(*{KNAPSACK}).saved
model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(6)))
with warnings.catch_warnings(record=True) as said:
    job = haversack.register(sys.argv[1], budget=0.3)
    torch.compile(model, backend="aot_eager")(torch.randn(512, 16)).sum().backward()
falls_back = any("in-process instead" in str(each.message) for each in said)
print(json.dumps([haversack.__file__, saved, len(job.plans), falls_back]))
"""


@pytest.fixture(scope="module", params=REVISIONS)
def release(request, tmp_path_factory):
    """Its variables, and whether its solver revision is today's."""
    if (variables := released(request.param, tmp_path_factory.mktemp("release"))) is None:
        pytest.skip("this clone lacks the history")
    return variables, REVISIONS[request.param] == REVISION


@pytest.fixture(scope="module")
def old_server(release):
    yield (server := Server(env=release[0]))
    server.kill()


def test_its_client_works_with_todays_server(release, server):
    (variables, is_same), target = release, server.target
    printed = subprocess.check_output([sys.executable, "-c", OLD_CLIENT, target], env=variables)
    file, *answers = json.loads(printed)
    assert file != haversack.__file__
    assert answers == [[0, 2], 1, not is_same]


def test_todays_client_works_with_its_server(old_server):
    with haversack.Client(old_server.target) as client:
        assert client.solve(*KNAPSACK).saved == (0, 2)
        assert client.plan(RECORDING, "80%").fits
        assert len(client.frontier(RECORDING)) > 3


@pytest.mark.filterwarnings("ignore::haversack.HaversackWarning")
def test_todays_job_gets_the_same_plan_from_its_server_or_in_process(release, old_server):
    planner, problem = Planner(old_server.target), GraphProblem.of(priced_graph(20, 1), 0)
    where = old_server.target if release[1] else IN_PROCESS
    assert planner.plan_peak(problem) == (Planner("").plan_peak(problem)[0], where)
    planner.tell(StepReport(10, 9, 9, 1, 0.5, True, True, offloaded_bytes=5))


@pytest.mark.parametrize(
    ("rpc", "problem"),
    [
        (PLAN_PEAK, GraphProblem.of(offloading_graph(20, 1), 0)),
        (PLAN_FRONTIER, FrontierProblem.of(offloading_graph(20, 1), effort=10_000)),
        (ALLOCATE, StepProblem.of(**offloading_columns(1, 6))),
    ],
)
def test_offloading_is_planned_in_process_if_its_server_cannot(release, old_server, rpc, problem):
    planner = Planner(old_server.target, on_error="raise" if release[1] else "local")
    with pytest.warns(HaversackWarning, match="in-process instead"):
        assert planner.ask(rpc, problem) == Planner("").ask(rpc, problem)
    if release[1]:
        assert planner.plan_peak(GraphProblem.of(priced_graph(9, 1), 0))[1] == old_server.target
