"""A plan recomputes from the parameters of its forward pass, whatever the script does to them."""

import gc
import threading
from functools import partial

import pytest
import torch
from torch import nn

import haversack
from haversack.pytorch.runtime.saved_parameters import SavedParameters
from tests.pytorch.eager.loops import by_another_process

ROWS, WIDTH, LAYERS = 1024, 64, 3
# The activations do not fit, so every plan recomputes matmuls.
LIMIT = "4MiB"

pytestmark = pytest.mark.filterwarnings("ignore::haversack.HaversackWarning")


def on_a_thread(weight):
    thread = threading.Thread(target=weight.data.add_, args=[1])
    thread.start()
    thread.join()


def swap_and_write(weight):
    old = weight.data
    weight.data = old + 1
    old.zero_()


CHANGES = {
    "through data": lambda weight: weight.data.add_(1),
    "through detach": lambda weight: weight.detach().add_(1),
    "through numpy": lambda weight: weight.detach().numpy().__iadd__(1),
    "as a list": lambda weight: torch._foreach_mul_([weight.data], 2),
    "given other data": lambda weight: setattr(weight, "data", weight.data + 1),
    "given other data, and then written": swap_and_write,
    "on a thread": on_a_thread,
}


def new_model(norm):
    torch.manual_seed(0)
    layers = []
    for _ in range(LAYERS):
        layers += [norm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)]
    return nn.Sequential(*layers)


def gradients(model, forward, change):
    """Of one pass, between whose halves all the parameters change. They are put back afterwards."""
    before = {name: each.clone() for name, each in model.state_dict().items()}
    torch.manual_seed(1)
    loss = forward(torch.randn(ROWS, WIDTH)).square().mean()
    for weight in model.parameters():
        change(weight)
    loss.backward()
    found = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    model.zero_grad()
    model.load_state_dict(before)
    return found


@pytest.mark.parametrize(
    ("norm", "backend"),
    [
        (nn.LayerNorm, "aot_eager"),
        pytest.param(nn.BatchNorm1d, "aot_eager", marks=pytest.mark.slow),  # It cannot run again.
        pytest.param(nn.LayerNorm, "inductor", marks=pytest.mark.slow),
    ],
)
def test_gradients_are_those_of_the_loss_that_was_computed(norm, backend):
    model = new_model(norm)
    expected = gradients(model, model, lambda _: None)
    gc.collect()
    with haversack.register(memory=LIMIT, chunk=False, effort=10**7) as registration:
        compiled = torch.compile(model, backend=backend)
        found = {name: gradients(model, compiled, change) for name, change in CHANGES.items()}
    assert all(graph.plan.cost for graph in registration.graphs)
    torch.testing.assert_close(found, dict.fromkeys(CHANGES, expected), rtol=1e-3, atol=1e-6)


def test_parameters_may_share_one_buffer():
    model = new_model(nn.LayerNorm)
    expected = gradients(model, model, lambda _: None)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    first = next(model.parameters())
    changes = {
        "one by one": CHANGES["through data"],
        "all at once": lambda weight: flat.add_(1) if weight is first else None,
    }
    gc.collect()
    with haversack.register(memory=LIMIT, chunk=False, effort=10**7) as registration:
        compiled = torch.compile(model, backend="aot_eager")
        found = {name: gradients(model, compiled, change) for name, change in changes.items()}
    assert all(graph.plan.cost for graph in registration.graphs)
    torch.testing.assert_close(found, dict.fromkeys(changes, expected), rtol=1e-3, atol=1e-6)


def test_a_write_to_another_part_of_their_buffer_copies_no_parameter():
    flat = torch.zeros(3, 8)
    weight = nn.Parameter(flat[1])
    loss = (torch.ones(8, requires_grad=True) * weight).sum()
    saved = SavedParameters(lambda: loss.grad_fn.next_functions[0][0], [weight])
    for other_part in (flat[0], flat[2]):
        saved.use_copies(other_part, copy=pytest.fail)
    assert saved.reads(flat.untyped_storage())


def by_an_earlier_array(weight):
    return partial(weight.detach().numpy().__iadd__, 1)


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [by_an_earlier_array, by_another_process])
def test_parameters_may_be_shared_with_a_writer_that_nothing_sees(prepare):
    model = new_model(nn.LayerNorm)
    expected = gradients(model, model, lambda _: None)
    gc.collect()
    with haversack.register(memory=LIMIT, chunk=False, effort=10**7) as registration:
        writers = {weight: prepare(weight) for weight in model.parameters()}
        compiled = torch.compile(model, backend="aot_eager")
        found = gradients(model, compiled, lambda weight: writers[weight]())
    assert all(graph.plan.cost for graph in registration.graphs)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_an_optimizers_step_between_the_passes_is_still_refused():
    model = new_model(nn.LayerNorm)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with haversack.register(memory=LIMIT, chunk=False, effort=10**7):
        compiled = torch.compile(model, backend="aot_eager")
        compiled(torch.randn(ROWS, WIDTH)).sum().backward()
        loss = compiled(torch.randn(ROWS, WIDTH)).sum()
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
