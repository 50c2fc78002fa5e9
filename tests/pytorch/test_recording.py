"""`record=` writes what it takes to repeat a plan, and neither changes nor stops the job."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config, partitioners
from torch._functorch.aot_autograd import make_boxed_func

import haversack
from examples.reference_model import build
from haversack.pytorch import Outcome
from haversack.recordings import recording
from tests.cli.command import UNDER_BUDGET, parsed
from tests.pytorch.steps import TINY, gradients, mlp, pins_may_exceed_budget


def step(**options):
    """The graph's report, the nodes of the joint graph and of both passes, and the gradients."""
    nodes = []

    def partition(joint, *arguments, **keywords):
        passes = partitioners.min_cut_rematerialization_partition(joint, *arguments, **keywords)
        nodes.extend([node.name for node in each.graph.nodes] for each in (joint, *passes))
        return passes

    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph), partition_fn=partition
    )

    # Its backward pass computes a mask, which describing a graph moves.
    def run(layers, x):
        return layers(x).clamp(min=0)

    with haversack.register(**options) as registration:
        result = gradients(*mlp(lambda: nn.Dropout(0.1), depth=4, run=run), backend)
    [report] = registration.graphs
    return report, nodes, result


@pytest.mark.slow
@pins_may_exceed_budget
@pytest.mark.parametrize("limit", [{}, {"budget": 0.4}, {"peak": "min"}, {"peak": "100%"}], ids=str)
def test_recording_changes_nothing(limit, tmp_path):
    plain, plain_nodes, plain_gradients = step(**limit)
    report, nodes, result = step(record=tmp_path / "new/folder", **limit)
    assert list(tmp_path.glob("new/folder/*")) == [report.recording]
    assert replace(report, recording=None, seconds=plain.seconds) == plain
    assert nodes == plain_nodes
    assert torch.equal(result, plain_gradients)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"budget": 0.3}, {"peak": "60%", "effort": 10**6}], ids=str)
def test_the_command_repeats_the_jobs_plan(limit, tmp_path, server):
    with haversack.register(server.target, record=tmp_path, **limit) as registration:
        gradients(*build(TINY))
    [report] = registration.graphs
    plan = parsed("solve", report.recording, "--target", server.target)
    assert tuple(plan["saved"]) == report.plan.saved
    assert "blocks.1.gate" in json.loads(report.recording.read_text())["graph"]["modules"]


def test_a_graph_that_needed_no_solver_is_recorded_whole(tmp_path):
    with haversack.register(record=tmp_path) as registration:
        gradients(*mlp())
    [report] = registration.graphs
    content = recording.parse(json.loads(report.recording.read_text()))
    assert report.outcome is Outcome.FULL_BUDGET
    assert content.knapsack.modules == ["layers.0", "layers.3", "layers.6"]
    assert content.knapsack.saved is None
    assert content.graph.unplanned_peak_bytes > report.saved_bytes


@pytest.mark.slow
def test_the_compile_cache_hides_no_graph(tmp_path):
    for folder in ("first", "second"):
        with (
            config.patch(enable_autograd_cache=True),
            haversack.register(budget=0.4, record=tmp_path / folder),
        ):
            gradients(*mlp(), "inductor")
    first, second = sorted(tmp_path.glob("*/*"))
    assert first.name == second.name


def test_a_folder_that_cannot_be_written_is_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.warns(haversack.HaversackWarning, match="could not be recorded"),
        haversack.register(
            budget=0.4, record=tmp_path / "file/x", on_error="raise"
        ) as registration,
    ):
        gradients(*mlp())
    [report] = registration.graphs
    assert (report.outcome, report.recording) == (Outcome.SOLVED, None)


def test_a_graph_that_cannot_be_described_leaves_its_knapsack(tmp_path, monkeypatch):
    monkeypatch.delattr("haversack.pytorch.analysis.fusion.fused_tensors")
    with (
        pytest.warns(haversack.HaversackWarning, match="only its knapsack"),
        haversack.register(budget=0.4, record=tmp_path) as registration,
    ):
        gradients(*mlp())
    content = recording.parse(json.loads(registration.graphs[0].recording.read_text()))
    assert content.graph is None
    assert tuple(content.knapsack.saved) == registration.plans[0].saved


def test_many_writers_leave_whole_files_only(tmp_path):
    document = json.loads(UNDER_BUDGET.read_text())
    content = recording.parse(document)

    def write_and_read(rank):
        recording.write(replace(content, effort=rank % 2), tmp_path, "0/0")
        return [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]

    with ThreadPoolExecutor(16) as ranks:
        for seen in ranks.map(write_and_read, range(64)):
            assert all(each["knapsack"] == document["knapsack"] for each in seen)
    assert len(list(tmp_path.iterdir())) == 2
