"""The lowest peak recomputes the most, and must still give the gradients of no plan at all."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import (
    checkpoint,
)

import haversack
from examples.reference_model import build
from tests.pytorch.policies.kinds import STRUCTURES, Centred, save_matmuls
from tests.pytorch.steps import (
    RANDOM_FUNCTIONS,
    ROUNDING,
    TINY,
    Apply,
    assert_recomputes,
    backward_operators,
    error,
    gradients,
    mlp,
)


def lowest(server, model, batch, backend="aot_eager", **options):
    with haversack.register(server.target, peak="min", on_error="raise") as registration:
        actual = gradients(model, batch, backend, **options)
    [plan] = registration.plans
    return actual, plan


def deep(function, **options):
    return mlp(lambda: Apply(function), depth=6, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has dynamic shapes")
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("function", STRUCTURES.values(), ids=list(STRUCTURES))
def test_structures(server, function, dynamic):
    actual, plan = lowest(server, *deep(function), dynamic=dynamic)
    assert error(actual, gradients(*deep(function), backend=None)) < ROUNDING
    assert plan.recomputed_share > 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::haversack.HaversackWarning")
@pytest.mark.parametrize("function", RANDOM_FUNCTIONS.values(), ids=list(RANDOM_FUNCTIONS))
def test_randomness_is_not_replayed(function):
    expected = gradients(*deep(function))
    with haversack.register(peak="min") as registration:
        assert error(gradients(*deep(function)), expected) < ROUNDING
    assert_recomputes(registration)


@pytest.mark.parametrize(
    ("backend", "job"),
    [
        ("aot_eager", lambda: build(replace(TINY, dropout=0.3))),
        pytest.param("inductor", lambda: mlp(nn.Dropout, depth=5), marks=pytest.mark.slow),
    ],
)
def test_dropout(server, backend, job):
    actual, plan = lowest(server, *job(), backend)
    assert error(actual, gradients(*job(), backend)) < ROUNDING
    assert plan.recomputed_share > 0


@pytest.mark.parametrize(
    "options",
    [{"linear": lambda: spectral_norm(nn.Linear(16, 16))}, {"between": lambda: nn.BatchNorm1d(16)}],
    ids=["spectral norm", "batch norm"],
)
def test_buffers_are_updated_once_and_not_read_again(server, options):
    (model, batch), (twin, _) = mlp(depth=6, **options), mlp(depth=6, **options)
    actual, plan = lowest(server, model, batch)
    assert error(actual, gradients(twin, batch, backend=None)) < ROUNDING
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert plan.recomputed_share > 0


@pytest.mark.filterwarnings("ignore::haversack.HaversackWarning")
@pytest.mark.parametrize("limit", [{"peak": "min"}, {"budget": 0}], ids=["peak", "budget"])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_an_input_that_the_graph_overwrites_is_not_read_again(limit, needs_gradient):
    def step(compiler):
        model, batch = mlp(depth=6, run=lambda layers, x: layers(x.mul_(2).sin()))
        source = batch.requires_grad_(needs_gradient)
        compiler(model)(source + 1).backward()
        leaves = [*model.parameters(), *[source] * needs_gradient]
        return torch.cat([leaf.grad.flatten() for leaf in leaves])

    with haversack.register(**limit) as registration:
        actual = step(lambda model: torch.compile(model, backend="aot_eager"))
    assert_recomputes(registration)
    assert error(actual, step(lambda model: model)) < ROUNDING


def assign(module, mean):
    module.mean.data = mean


@pytest.mark.filterwarnings("ignore::haversack.HaversackWarning")
@pytest.mark.parametrize("limit", [{"peak": "min"}, {"budget": 0}], ids=["peak", "budget"])
@pytest.mark.parametrize("update", [assign, lambda module, mean: module.mean.copy_(mean)])
def test_statistics_that_are_updated_after_use_are_not_read_again(limit, update):
    def job(update):
        model, batch = mlp(depth=6)
        model.layers.insert(0, Centred(update))
        return model, batch

    expected = gradients(*job(lambda *_: None), backend=None)
    with haversack.register(**limit) as registration:
        assert error(gradients(*job(update), fullgraph=True), expected) < ROUNDING
    assert_recomputes(registration)


def test_the_users_checkpoint_is_recomputed_although_memory_is_plentiful():
    def job():
        def run(layers, x):
            first = checkpoint(lambda x: layers[2](layers[1](layers[0](x))), x, use_reentrant=False)
            return layers[5](layers[4](layers[3](first)))

        return mlp(nn.Dropout, depth=2, run=run)

    expected = gradients(*job())
    with haversack.register(peak="1GiB") as registration:
        assert error(gradients(*job()), expected) < ROUNDING
    assert registration.plans[0].recomputed_share == 0.5


def test_what_the_user_tags_to_be_saved_is_saved_at_the_lowest_peak(server):
    def run(layers, x):
        return checkpoint(layers, x, use_reentrant=False, context_fn=save_matmuls)

    actual, plan = lowest(server, *mlp(depth=6, run=run))
    assert error(actual, gradients(*mlp(depth=6), backend=None)) < ROUNDING
    assert plan.recomputed_share == 0


def test_a_collective_is_not_run_again(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, batch = deep(
            lambda x: x * collectives.all_reduce(x.detach().cos(), "sum", dist.group.WORLD)
        )
        with haversack.register(peak="min") as registration:
            operators = backward_operators(model, batch)
    finally:
        dist.destroy_process_group()
    assert registration.plans[0].recomputed_share > 0
    assert not [name for name in operators if "all_reduce" in name]
