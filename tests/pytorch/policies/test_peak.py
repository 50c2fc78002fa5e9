"""`register(peak=...)` holds real compiled steps to the peak, and says when it cannot."""

import functools
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

import haversack
from examples.reference_model import Shape, build
from haversack import HaversackWarning
from haversack.pytorch import Outcome
from tests.pytorch.steps import BACKENDS, Loss, error, gradients, measured, mlp

SMALL = Shape(blocks=3, width=32, feed_forward=88, vocabulary=32, batch=8, sequence=128)


def planned(server, peak, model, batch, backend="aot_eager", **options):
    with haversack.register(server.target, peak=peak, on_error="raise") as registration:
        step = measured(model, batch, backend, **options)
    [graph] = registration.graphs
    is_default = graph.plan.stats.method == "default"
    assert graph.solved_by == ("in-process" if is_default else server.target)
    return graph.plan, step


@functools.cache
def plain():
    return measured(*build(SMALL))


@pytest.mark.slow
@pytest.mark.parametrize(("peak", "share"), [("60%", 0.6), ("4 MB", None), ("min", 0.5)])
def test_a_transformer_keeps_to_the_peak_and_the_plan_tells_the_truth(server, peak, share):
    plan, step = planned(server, peak, *build(SMALL))
    assert plan.fits
    assert step.peak_bytes <= 1.03 * (4e6 if share is None else share * plain().peak_bytes)
    assert step.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.03)
    assert step.saved_bytes == pytest.approx(plan.saved_bytes, rel=0.001)
    assert step.recomputed_share(plain()) == pytest.approx(plan.recomputed_share)


def test_nothing_is_recomputed_when_memory_is_plentiful(server):
    plan, step = planned(server, "1GiB", *build(SMALL))
    assert plan.recomputed_share == step.recomputed_share(plain()) == 0
    assert step == plain()


@pytest.mark.slow
def test_stock_pytorch_recomputes_more_at_its_own_peak(server):
    with config.patch(activation_memory_budget=0.2):
        stock = measured(*build(SMALL))
    _, step = planned(server, stock.peak_bytes, *build(SMALL))
    assert step.recomputed_share(plain()) < 0.8 * stock.recomputed_share(plain())


def convolutions():
    torch.manual_seed(0)
    block = (lambda: nn.Conv2d(16, 16, 3, padding=1), lambda: nn.BatchNorm2d(16), nn.ReLU)
    return Loss(*(layer() for _ in range(6) for layer in block)), torch.randn(8, 16, 32, 32)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_convolutions_workspace_and_layout_are_planned_for(server, backend):
    plan, step = planned(server, "min", *convolutions(), backend)
    assert step.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.02)
    assert step.saved_bytes == pytest.approx(plan.saved_bytes, rel=0.01)
    assert step.peak_bytes < 0.7 * measured(*convolutions()).peak_bytes


@pytest.mark.slow
@pytest.mark.long
def test_inductor_keeps_to_the_peak(server):
    plan, step = planned(server, "min", *build(replace(SMALL, blocks=2)), "inductor")
    assert step.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.02)
    assert plan.recomputed_share > 0


@pytest.mark.slow
def test_inductor_does_not_hold_the_logits_gradient_for_tied_embeddings(server):
    torch.manual_seed(0)
    embedding, head = nn.Embedding(512, 16), nn.Linear(16, 512, bias=False)
    head.weight = embedding.weight
    wide = (nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 16))
    plan, step = planned(server, "min", Loss(embedding, *wide, head), torch.arange(512), "inductor")
    assert step.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.02)
    assert plan.stats.method == "peak"


def test_of_a_dropout_only_the_mask_has_to_be_saved(server):
    model, batch = mlp(nn.Dropout, depth=16)
    plan, step = planned(server, "min", model, batch)
    assert step.saved_bytes < 16 * batch.nbytes * 0.6
    assert step.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.03)


def test_symbolic_sizes_are_planned_as_they_first_came(server):
    with pytest.warns(HaversackWarning, match="dynamic shapes"):
        plan, step = planned(server, "70%", *mlp(depth=12), dynamic=True)
    assert step.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.03)
    assert plan.recomputed_share > 0


@pytest.mark.slow
def test_without_the_server_the_plan_is_the_same(server, dead_target):
    expected, _ = planned(server, "70%", *mlp(depth=12))
    with (
        haversack.register(dead_target, peak="70%") as registration,
        pytest.warns(HaversackWarning, match="in-process"),
    ):
        gradients(*mlp(depth=12))
    assert registration.plans == [expected]


def test_the_log_line_says_what_the_peak_leaves_out(caplog):
    with haversack.register(peak="1MiB"):
        gradients(*mlp())
    assert "for 1.0 MiB asked (this graph alone, without weights or optimizer" in caplog.text


def test_a_peak_out_of_reach_gets_the_lowest_plan_and_its_figure(server):
    lowest, _ = planned(server, "min", *mlp(depth=12))
    with (
        haversack.register(server.target, peak=1000) as registration,
        pytest.warns(HaversackWarning, match=f"lowest .*{lowest.peak_bytes} bytes"),
    ):
        gradients(*mlp(depth=12))
    assert registration.plans == [replace(lowest, fits=False)]
    with (
        haversack.register(server.target, peak=1000, on_error="raise"),
        pytest.raises(Exception, match=r"LimitExceeded.*cannot reach a peak.*is proven that no"),
    ):
        gradients(*mlp(depth=12))


def test_a_step_of_several_graphs_is_warned_of_once():
    def broken(layers, x):
        x = layers[:6](x)
        torch._dynamo.graph_break()
        return layers[6:](x)

    with haversack.register(peak="1MiB") as registration, pytest.warns(HaversackWarning) as caught:
        gradients(*mlp(run=broken))
    assert len(registration.plans) > 1
    assert sum("several graphs" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("error::haversack.HaversackWarning")
def test_a_recompilation_is_not_taken_for_a_second_graph():
    model, batch = mlp()
    compiled = torch.compile(model, backend="aot_eager", dynamic=False)
    with haversack.register(peak="1MiB") as registration:
        compiled(batch).backward()
        compiled(batch[:100]).backward()
    assert len(registration.plans) == 2


def test_a_size_that_depends_on_data_is_warned_of():
    model, batch = mlp(run=lambda layers, x: layers(x[x[:, 0] > 0]))
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
        haversack.register(peak="min"),
        pytest.warns(HaversackWarning, match="could not be enforced.*depends on data"),
    ):
        gradients(model, batch, fullgraph=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "missing"),
    [
        ({"peak": "min"}, "pytorch.analysis.fusion.fused_tensors"),
        ({"peak": "min"}, "local.solve_in_process"),
        ({"peak": "min"}, "pytorch.rewrites.edits.finish_edit"),
        ({"budget": 0.1}, "local.solve_in_process"),
        ({"memory": "1GiB"}, "pytorch.policies.memory.MemoryPolicy.figures"),
    ],
)
def test_a_job_trains_on_after_a_fault_of_haversacks_own(limit, missing, monkeypatch):
    expected = gradients(*mlp(nn.Dropout))
    monkeypatch.delattr(f"haversack.{missing}")
    with haversack.register(**limit, on_error="raise"), pytest.raises(Exception, match="attribute"):
        gradients(*mlp(nn.Dropout))
    with (
        haversack.register(**limit) as registration,
        pytest.warns(HaversackWarning, match="not enforced"),
    ):
        assert error(gradients(*mlp(nn.Dropout)), expected) == 0
    assert [graph.outcome for graph in registration.graphs] == [Outcome.NOT_PLANNED]


@pytest.mark.slow
def test_a_budget_that_raises_the_peak_points_to_peak(recwarn):
    with haversack.register(budget=0.5):
        gradients(*build(SMALL))
    assert not [each for each in recwarn if each.category is HaversackWarning]
    with haversack.register(budget=0.02), pytest.warns(HaversackWarning, match=r"register\(peak="):
        gradients(*build(SMALL))


@pytest.mark.slow
def test_the_peak_is_in_the_compile_caches_key():
    AOTAutogradCache.clear()
    outcomes = []
    for peak in ("1MiB", "2MiB", "1MiB"):
        with config.patch(enable_autograd_cache=True), haversack.register(peak=peak) as each:
            gradients(*mlp(), "inductor")
        outcomes += [graph.outcome for graph in each.graphs]
    assert outcomes == [Outcome.SOLVED, Outcome.SOLVED, Outcome.CACHED]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peak": 0.4}, 'did you mean "40%"'),
        ({"peak": 2e10}, "did you mean int"),
        ({"peak": "20GiB", "budget": 0.3}, "not both"),
        ({"peak": 0}, 'use "min"'),
        ({"peak": "140%"}, "at most 100%"),
        ({"peak": "0.4"}, "40%"),
        ({"peak": "lots"}, "20GiB"),
    ],
)
def test_a_bad_peak_gets_a_hint(options, message):
    with pytest.raises(ValueError, match=message):
        haversack.register(**options)
