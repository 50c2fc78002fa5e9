"""What lies around a graph: incoming gradients, the user's checkpoints, and what defeats a plan."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import haversack
from examples.measure import measure_step
from haversack import HaversackWarning
from tests.marks import long
from tests.pytorch.policies import kinds
from tests.pytorch.steps import (
    Apply,
    Block,
    blocks,
    gradients,
    measured,
    needs_region_budgets,
)

pytestmark = pytest.mark.filterwarnings("error::haversack.HaversackWarning")


@pytest.mark.parametrize("backend", ["aot_eager", long("inductor")])
def test_an_output_that_the_loss_ignores_is_counted_with_its_gradient(backend):
    (model, batch), head = blocks(), nn.Linear(32, 512)
    labels, kept = torch.randint(512, [len(batch)]), []

    @torch.compile(backend=backend)
    def outputs(x):
        logits = head(model.layers(x))
        return nn.functional.cross_entropy(logits, labels), logits

    def loss():
        kept.extend(outputs(batch))
        return kept[0]

    with haversack.register(peak="80%") as registration:
        outputs(batch)[0].backward()
    nn.ModuleList([model, head]).zero_grad()
    [graph] = registration.graphs
    step = measure_step(loss)
    assert step.peak_bytes == pytest.approx(graph.plan.peak_bytes, rel=0.01)
    assert step.peak_bytes <= 1.001 * graph.budget_bytes


def test_a_loss_outside_the_graph_is_warned_of():
    model, batch = blocks()
    with (
        haversack.register(peak="min"),
        pytest.warns(HaversackWarning, match="the loss is computed outside it"),
    ):
        torch.compile(model.layers, backend="aot_eager")(batch).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize(("peak", "is_at_risk"), [("50%", True), ("1GiB", False)])
@pytest.mark.parametrize("cause", ["retain_graph", "saved-tensor hooks"])
def test_a_later_step_that_may_defeat_the_plan_is_warned_of_once(cause, peak, is_at_risk, recwarn):
    model, batch = blocks()
    compiled = torch.compile(model, backend="aot_eager")
    hooks = partial(torch.autograd.graph.saved_tensors_hooks, torch.clone, torch.clone)
    with torch._functorch.config.patch(donated_buffer=False), haversack.register(peak=peak):
        compiled(batch).backward()
        assert not [each for each in recwarn if each.category is HaversackWarning]
        for _ in range(2):
            with nullcontext() if cause == "retain_graph" else hooks():
                compiled(batch).backward(retain_graph=cause == "retain_graph")
    assert sum(cause in str(each.message) for each in recwarn) == is_at_risk


def save_narrow_matmuls(_context, operator, *args, **_kwargs):
    is_narrow = operator is torch.ops.aten.addmm.default and args[2].shape[1] == 32
    return CheckpointPolicy.MUST_SAVE if is_narrow else CheckpointPolicy.PREFER_RECOMPUTE


def selectively(layers, x):
    contexts = partial(create_selective_checkpoint_contexts, save_narrow_matmuls)
    for layer in layers:
        x = checkpoint(layer, x, use_reentrant=False, context_fn=contexts)
    return x


@pytest.mark.slow
@pytest.mark.parametrize("chance", [0.0, 0.2])
def test_a_selective_policy_is_read_as_pytorch_reads_it(chance):
    def job():
        return blocks(lambda: nn.Sequential(Block(), nn.Dropout(chance)), run=selectively)

    stock = measured(*job())
    with haversack.register(peak="min") as registration:
        step = measured(*job())
    assert step.peak_bytes <= stock.peak_bytes
    assert step.peak_bytes == pytest.approx(registration.plans[0].peak_bytes, rel=0.03)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"run": partial(checkpoint, use_reentrant=False)}, "The checkpoints in the model"),
        (
            {"block": partial(Block, between=lambda: Apply(lambda x: x * torch.randn_like(x)))},
            "Random operations",
        ),
    ],
)
def test_what_puts_a_peak_out_of_reach_is_named_with_its_bytes(options, cause):
    with (
        haversack.register(peak=1000),
        pytest.warns(HaversackWarning, match=rf"cannot reach.*\. {cause}.* about [\d.]+ [KM]iB"),
    ):
        gradients(*blocks(**options))


def test_a_budget_beside_a_peak_is_warned_of():
    with (
        torch._functorch.config.patch(activation_memory_budget=0.4),
        haversack.register(peak="1GiB"),
        pytest.warns(HaversackWarning, match=r"budget of 0\.4, and peak takes its place"),
    ):
        gradients(*blocks(depth=1))


@needs_region_budgets
def test_a_regions_budget_beside_a_peak_is_warned_of():
    def run(layers, x):
        with torch.autograd.graph.region_activation_memory_budget(0.2):
            return layers(x).square().mean()

    model, batch = blocks(depth=1)
    with haversack.register(peak="1GiB"), pytest.warns(HaversackWarning, match=r"budget of 0\.2"):
        torch.compile(run, backend="aot_eager")(model.layers, batch)


def test_a_custom_operator_is_warned_of_unless_there_is_room_for_its_temporaries():
    block = partial(Block, between=lambda: Apply(kinds.noisy))
    with haversack.register(peak="1GiB"):
        gradients(*blocks(block, depth=2))
    with haversack.register(peak="min"), pytest.warns(HaversackWarning, match="noise.* allocates"):
        gradients(*blocks(block, depth=2))
