"""Graphs with custom operators, effects, routers, shared buffers, nested regions and DTensors."""

import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import parallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import haversack
from tests.marks import long
from tests.pytorch.policies import kinds
from tests.pytorch.steps import (
    BACKENDS,
    Apply,
    Block,
    assert_recomputes,
    backward_operators,
    blocks,
    error,
    gradients,
    measured,
)

pytestmark = pytest.mark.filterwarnings("ignore::haversack.HaversackWarning")
limits = pytest.mark.parametrize("limit", [{"peak": "min"}, {"budget": 0}], ids=["peak", "budget"])
limits_and_backends = pytest.mark.parametrize(
    ("limit", "backend"),
    [
        pytest.param({"peak": "min"}, "aot_eager", id="peak-aot_eager"),
        pytest.param({"budget": 0}, "aot_eager", id="budget-aot_eager"),
        pytest.param({"peak": "min"}, "inductor", id="peak-inductor", marks=pytest.mark.slow),
        long({"budget": 0}, "inductor", id="budget-inductor"),
    ],
)


def around(function):
    return blocks(partial(Block, between=lambda: Apply(function)), depth=4)


@pytest.mark.slow
@limits_and_backends
@pytest.mark.parametrize("function", [kinds.dropped_in_place, kinds.noisy, kinds.observed])
def test_an_operator_of_the_users_runs_once(function, backend, limit, recwarn):
    expected = gradients(*around(function), backend)
    kinds.calls.clear()
    with haversack.register(**limit) as registration:
        assert error(gradients(*around(function), backend), expected) < 1e-4
    assert len(kinds.calls) == 4
    assert not [each for each in recwarn if "could not be checked" in str(each.message)]
    assert_recomputes(registration)


@pytest.mark.slow
@limits
@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (kinds.routed, "topk"),
        (kinds.ranked, "sort"),
        (kinds.winner, "argmax"),
        (kinds.selected, "nonzero"),
    ],
)
def test_a_discrete_choice_is_made_once(function, operator, limit):
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
        haversack.register(**limit) as registration,
    ):
        assert f"aten::{operator}" not in backward_operators(*around(function))
    assert_recomputes(registration)


@pytest.mark.slow
@limits_and_backends
@pytest.mark.parametrize("through_data", [False, True])
def test_a_buffer_may_be_updated_before_the_backward_pass(through_data, backend, limit):
    def step(compiler):
        model, batch = blocks(lambda: nn.Sequential(kinds.Shifted(), nn.Linear(32, 32), Block()))
        loss = compiler(model)(batch)
        for buffer in model.buffers():
            (buffer.data if through_data else buffer).add_(torch.arange(32.0))
        loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    with haversack.register(**limit) as registration:
        actual = step(partial(torch.compile, backend=backend))
    assert error(actual, step(lambda model: model)) < 1e-4
    assert_recomputes(registration)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_graph_may_return_a_view_of_an_input_that_is_then_overwritten(backend):
    def step(compiler):
        model, batch = blocks(Block, depth=4)
        loss, flat = compiler(lambda x: (model(x @ torch.eye(32)), x.view(-1)))(batch)
        flat.zero_()
        assert not batch.any()
        loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    with haversack.register(peak="min") as registration:
        actual = step(partial(torch.compile, backend=backend))
    assert error(actual, step(lambda function: function)) < 1e-4
    assert_recomputes(registration)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_nested_regions_are_planned_as_one_graph(backend):
    def job(block=kinds.Region):
        model, batch = blocks(block, depth=6)
        return model, batch.requires_grad_()

    limit = measured(*job(), backend).peak_bytes * 6 // 10
    with haversack.register(peak=limit) as registration:
        step = measured(*job(), backend)
        assert error(gradients(*job(), backend), gradients(*job(), None)) < 1e-4
    assert len(registration.graphs) == 2
    assert 0.85 * limit <= step.peak_bytes <= 1.001 * limit
    assert_recomputes(registration)


@pytest.mark.slow
@limits
def test_what_a_region_saves_of_its_input_is_not_overwritten(limit):
    def job():
        return around(torch.compiler.nested_compile_region(kinds.wavy))

    with haversack.register(**limit) as registration:
        assert error(gradients(*job(), "inductor"), gradients(*job(), None)) < 1e-4
    assert_recomputes(registration)


def wide_branch(x):
    return torch.cond(x.sum() > -1e9, lambda x: x.repeat(8, 1).sin()[:512] * 1, torch.cos, [x])


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", [wide_branch, long(kinds.scanned)])
def test_the_memory_inside_a_branch_or_a_loop_counts(function, backend):
    with haversack.register(peak="min") as registration:
        step = measured(*around(function), backend, fullgraph=True)
    [plan] = registration.plans
    assert step.peak_bytes <= 1.02 * plan.peak_bytes
    assert_recomputes(registration)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch._inductor.config, "auto_chunker"), reason="an older torch")
@pytest.mark.long
def test_a_loss_that_inductor_chunks_is_planned_with_its_graph():
    def job():
        model, batch = blocks(depth=6)
        return kinds.Classifier(model.layers, 2048), batch.repeat(2, 1)

    whole = measured(*job(), "inductor").peak_bytes
    with torch._inductor.config.patch({"auto_chunker.enable": True}):
        expected, chunked = gradients(*job(), "inductor"), measured(*job(), "inductor").peak_bytes
        with haversack.register(peak="min") as registration:
            assert error(gradients(*job(), "inductor"), expected) < 1e-4
            lowest = measured(*job(), "inductor").peak_bytes
    assert lowest < chunked < whole
    assert lowest == pytest.approx(registration.plans[0].peak_bytes, rel=0.03)
    assert_recomputes(registration)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"budget": 0.2}, {"budget": 0}, {"peak": "70%"}], ids=str)
def test_a_tensor_parallel_graph_is_planned_and_recorded(limit, tmp_path):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        model, batch = blocks(depth=3)
        plan = {"*.body.1": parallel.ColwiseParallel(), "*.body.3": parallel.RowwiseParallel()}
        parallel.parallelize_module(model.layers, dist.init_device_mesh("cpu", (2,)), plan)
        with haversack.register(record=tmp_path, **limit) as registration:
            torch.compile(model, backend="aot_eager", fullgraph=True)(batch).backward()
    finally:
        dist.destroy_process_group()
    assert json.loads(registration.graphs[0].recording.read_text())["graph"]["saved"]
    assert_recomputes(registration)


@pytest.mark.slow
def test_each_of_ddps_buckets_has_a_name(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, batch = blocks(partial(Block, 256), depth=3)
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        with haversack.register(peak="min", record=tmp_path / "graphs") as registration:
            gradients(model, batch.repeat(1, 8))
    finally:
        dist.destroy_process_group()
    names = [graph.name for graph in registration.graphs]
    assert names[:3] == [names[0], f"{names[0]}.2", f"{names[0]}.3"]
    assert len({file.name[:-14] for file in tmp_path.glob("graphs/*")}) == len(names)
