"""Uncompiled scripts of any structure hold their limit, and run as written if they have room."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import haversack
from haversack.pytorch.eager.follower import PlanFollower
from tests.pytorch.eager.loops import AMPLE, NO_ROOM, WIDTH, Block, Model, batch, outcome, train

pytestmark = pytest.mark.filterwarnings("error::haversack.HaversackWarning")


def plainly(function, *args):
    return function(*args)


def by_hand(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


def rolled_out(call, model):
    state = batch(512)
    for _ in range(20):
        state = state + 0.02 * call(model, state)
    return state.square().mean()


def in_chunks(call, model):
    return torch.cat([call(model, chunk) for chunk in batch(8192).split(512)]).square().mean()


def peak_of(loss_of, memory=AMPLE, steps=4, **settings):
    """The highest peak of its steps, and the last step's report."""
    gc.collect()
    torch.manual_seed(0)
    model, reports = Model(), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with haversack.register(memory=memory, **settings) as registration:
        for _ in range(steps):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
            reports.append(registration.step)
    return max(report.measured_bytes for report in reports), reports[-1]


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


def of_custom_functions(call, model):
    def several(x):
        for _ in range(8):
            x = Sine.apply(x)
        return x

    state = model.stem(batch(8192))
    for _ in range(8):
        state = call(several, state)
    return state.square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("structure", [rolled_out, in_chunks, of_custom_functions])
def test_every_step_fits_in_a_tenth_more_than_checkpoints_by_hand(structure):
    checkpointed, _ = peak_of(lambda model: structure(by_hand, model), keep_checkpoints=True)
    limit = int(1.1 * checkpointed)
    peak, last = peak_of(lambda model: structure(plainly, model), limit)
    assert peak <= limit < peak_of(lambda model: structure(plainly, model))[0] / 2
    assert last.settled


def test_activation_functions_go_before_any_matmul():
    def loss_of(model):
        return model(batch(8192)).square().mean()

    plain, ample = peak_of(loss_of)
    limit = plain - (plain - ample.resident_bytes) // 8
    peak, last = peak_of(loss_of, limit)
    assert (peak <= limit, last.recomputed_share) == (True, 0)


def test_a_pass_that_leaves_its_plan_goes_on_guarded(monkeypatch):
    followed, rows = [], iter([4096] * 4 + [(4096, 1024)] + [4096] * 2)
    monkeypatch.setattr(
        "haversack.pytorch.eager.review.PassReview._can_record_partly", lambda *_: False
    )
    begins = PlanFollower.backward_begins
    monkeypatch.setattr(
        PlanFollower, "backward_begins", lambda *a: followed.append(0) or begins(*a)
    )

    def loss_of(model):
        sizes = next(rows)
        return sum(model(batch(n)).square().mean() for n in torch.tensor(sizes).view(-1).tolist())

    limit = int(0.75 * peak_of(lambda model: model(batch(4096)).square().mean())[0])
    assert peak_of(loss_of, limit, steps=7)[0] <= limit
    assert len(followed) == 4


def test_with_room_to_spare_autograd_keeps_its_own_tensors_and_then_no_mode_is_on():
    seen = []

    def notes(_, hidden):
        is_handle = hidden.grad_fn._raw_saved_result.unpack_hook is not None
        seen.append((torch._C._len_torch_dispatch_stack(), is_handle))
        return hidden

    model = Model(lambda: Block(notes), depth=1)
    with haversack.register(memory=AMPLE):
        train(model, steps=3)
    assert seen == [(1, False), (0, False), (0, False)]


def test_a_limit_that_cannot_be_held_is_named():
    model = nn.Linear(WIDTH, 4096)
    limit = peak_of(lambda own: own(batch()).sum())[0] + (4 << 20)
    with (
        pytest.warns(haversack.HaversackWarning) as caught,
        haversack.register(memory=limit, chunk=False),
    ):
        train(model, lambda: model(batch(1024)).logsumexp(-1).mean(), steps=4)
    said = [str(each.message) for each in caught]
    assert any("one uncompiled operator is about to take 16.0 MiB more" in text for text in said)
    assert any("cannot fit" in text for text in said)


def test_a_pass_leaves_the_collector_as_it_was_and_no_cycle_of_the_last_pass():
    class Cycle:
        pass

    def loss():
        result = model(batch())
        alive.extend(each() is not None for each in cycles[-1:])
        cycle = Cycle()
        cycle.itself = cycle
        cycles.append(weakref.ref(cycle))
        for _ in range(20):  # As the objects of a large model's recording would.
            gc.collect(0)
        return result.square().mean()

    model, cycles, alive, thresholds = Model(), [], [], gc.get_threshold()
    outcome(lambda: train(model, loss, steps=6), NO_ROOM)
    # The first steps search Python's objects, and that holds the garbage for a moment.
    assert alive[2:] == [False] * 3
    assert gc.get_threshold() == thresholds
