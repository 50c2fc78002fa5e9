"""A late step that needs more memory gets it from what was kept, and its gradients stay right."""

import gc
import logging
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import haversack
from haversack.pytorch.runtime.first_calls import FirstCall
from tests.pytorch.analysis.test_reruns import OWN, own_mask

pytestmark = pytest.mark.filterwarnings("error::haversack.HaversackWarning")
ROWS, WIDTH, LAYERS = 4096, 32, 6
SAVED_BYTES = LAYERS * ROWS * 10 * WIDTH * 4
LINE = "needed more memory than was planned"
ROUNDING = np.random.default_rng(0)


class Block(nn.Module):
    def __init__(self, norm, dropout):
        super().__init__()
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.inner = nn.Sequential(norm(WIDTH), up, nn.GELU(), down, nn.Dropout(dropout))
        self.is_checkpointed = True

    def forward(self, x):
        if self.is_checkpointed:
            return x + checkpoint(self.inner, x, use_reentrant=False)
        return x + self.inner(x)


class Job:
    def __init__(self, compiled, norm=nn.LayerNorm, dropout=0.1, backend="aot_eager"):
        gc.collect()
        torch.compiler.reset()
        torch.manual_seed(0)
        self.model = nn.Sequential(*(Block(norm, dropout) for _ in range(LAYERS)))
        for block in self.model if compiled == "blocks" else ():
            block.compile(backend=backend)
        self.forward = self.model
        if compiled == "model":
            self.forward = torch.compile(lambda x: self.model(x), backend=backend, fullgraph=True)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.gradients, self.reports, self.kept = [], [], []

    def train(self, surprise, at, memory=None, steps=6):
        """`surprise` is called between the passes of the steps in `at`."""
        quickly = {"chunk": False, "effort": 10**7}
        with (
            haversack.register(memory=memory, **quickly)
            if memory
            else nullcontext() as registration
        ):
            for step in range(steps):
                x = torch.randn(ROWS, WIDTH, requires_grad=True)
                loss = self.forward(x).square().mean()
                if step in at:
                    surprise(self, loss)
                loss.backward()
                self.gradients.append(
                    torch.cat([w.grad.flatten() for w in self.model.parameters()])
                )
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.kept.clear()
                self.reports.append(registration and registration.step)
        return self


def passing(_job, _loss):
    torch.empty(SAVED_BYTES * 2 // 3, dtype=torch.uint8)


def lasting(job, _loss):
    job.kept.append(torch.empty(SAVED_BYTES // 2, dtype=torch.uint8))


def two_backward_passes(job, loss):
    passing(job, loss)
    loss.backward(retain_graph=True)


@pytest.fixture
def reruns(monkeypatch):
    seen, stock = [], FirstCall.arguments
    monkeypatch.setattr(FirstCall, "arguments", lambda self: seen.append(0) or stock(self))
    return seen


@pytest.fixture
def limit():
    """It has room for all the activations, but not for much more."""
    with haversack.register(memory="8GiB") as registration:
        Job("none").train(None, (), steps=2)
        return registration.step.resident_bytes + int(1.25 * SAVED_BYTES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiled", "surprise"),
    [
        ("none", passing),
        ("none", lasting),
        ("blocks", lasting),
        ("model", passing),
        ("model", lasting),
    ],
)
def test_the_limit_holds_and_the_gradients_are_the_same(compiled, surprise, limit, reruns, caplog):
    caplog.set_level(logging.INFO, "haversack")
    expected = Job(compiled).train(surprise, [4]).gradients
    job = Job(compiled).train(surprise, [4], limit)
    assert job.reports[3].recomputed_share < 0.05
    assert max(report.measured_bytes for report in job.reports) <= limit
    assert bool(reruns) == (compiled != "none")
    assert caplog.text.count(LINE) == 1
    torch.testing.assert_close(job.gradients, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.slow
def test_another_plan_of_inductors_draws_the_same_masks(limit, reruns):
    expected = Job("model", backend="inductor").train(lasting, [4]).gradients
    job = Job("model", backend="inductor").train(lasting, [4], limit)
    assert reruns
    torch.testing.assert_close(job.gradients, expected, rtol=1e-3, atol=1e-6)


def test_a_surprise_that_recurs_is_planned_for(limit, reruns):
    before_each = []

    def surprise(job, loss):
        before_each.append(len(reruns))
        passing(job, loss)

    job = Job("blocks").train(surprise, range(4, 8), limit, steps=8)
    assert before_each[0] == 0 < before_each[1] == len(reruns)
    assert max(report.measured_bytes for report in job.reports) <= limit


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*exceeded its limit")
def test_a_dropped_call_serves_two_backward_passes(limit, reruns):
    with torch._functorch.config.patch(donated_buffer=False):
        expected = Job("model").train(two_backward_passes, [4]).gradients
    job = Job("model").train(two_backward_passes, [4], limit)
    assert len(reruns) == 2
    torch.testing.assert_close(job.gradients, expected, rtol=1e-4, atol=1e-7)


def by_an_optimizer(bias):
    bias.grad = torch.ones_like(bias)
    torch.optim.SGD([bias], 1.0).step()


CHANGES = {
    "by an optimizer": by_an_optimizer,
    "through data": lambda bias: bias.data.add_(1),
    "through numpy": lambda bias: bias.detach().numpy().__iadd__(1),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "is_early"),
    [("by an optimizer", False), ("through data", True), ("through numpy", True)],
)
def test_a_dropped_call_runs_again_with_the_weights_that_it_had(change, is_early, limit, reruns):
    def steps_a_bias(job, loss):
        if not is_early:
            passing(job, loss)
        CHANGES[change](job.model[0].inner[1].bias)
        if is_early:
            passing(job, loss)

    def without_checkpoints():
        job = Job("model")
        for block in job.model:
            block.is_checkpointed = False
        return job

    expected = without_checkpoints().train(steps_a_bias, [4]).gradients
    job = without_checkpoints().train(steps_a_bias, [4], limit)
    assert reruns
    torch.testing.assert_close(job.gradients, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.slow
def test_a_graph_whose_large_input_is_overwritten_gets_its_checkpoints_back():
    model, table = Job("none").model, torch.zeros(8 * ROWS, 4 * WIDTH)
    loss_of = torch.compile(lambda x: model(x).mean() + table.mean(), backend="aot_eager")
    optimizer, peaks = torch.optim.SGD(model.parameters(), 0.01), []
    with haversack.register(memory=8 * SAVED_BYTES) as registration:
        for _ in range(3):
            loss = loss_of(torch.randn(ROWS, WIDTH))
            table.add_(1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            peaks.append(registration.step.measured_bytes)
    assert peaks[2] < peaks[0] - SAVED_BYTES // 2


@torch.library.custom_op(
    "haversack_test::unordered_sum", mutates_args=(), tags=[torch.Tag.pointwise]
)
def unordered_sum(x: torch.Tensor) -> torch.Tensor:
    """Its last bits vary from run to run, like those of a GPU's `index_add`."""
    return x * torch.from_numpy(1 + 2e-7 * ROUNDING.random(x.shape)).float()


unordered_sum.register_fake(torch.empty_like)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*exceeded its limit")
def test_the_gradient_goes_to_the_experts_that_the_loss_came_from(limit):
    model, experts = Job("none").model, torch.ones(8, requires_grad=True)
    for block in model:
        block.is_checkpointed = False

    @torch.compile(backend="aot_eager", fullgraph=True)
    def loss_and_choices(x):
        hidden = model(x)
        tied_scores = unordered_sum(hidden.detach()[:, :1].expand(-1, 8))
        chosen = tied_scores.argmax(-1)
        return hidden.square().mean() + experts[chosen].sum(), chosen

    optimizer = torch.optim.SGD([*model.parameters(), experts], 0.0)
    with haversack.register(memory=limit, chunk=False, effort=10**7):
        for step in range(6):
            loss, chosen = loss_and_choices(torch.randn(ROWS, WIDTH))
            if step == 4:
                passing(None, loss)
            loss.backward()
            assert experts.grad.tolist() == chosen.bincount(minlength=8).tolist()
            optimizer.step()
            optimizer.zero_grad()


class OwnDropout(nn.Module):
    def forward(self, x):
        return x * own_mask(x.detach(), 0.5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*exceeded its limit")
def test_a_mask_from_an_operators_own_generator_is_drawn_once(limit):
    def gradients(memory):
        job = Job("model")
        OWN.manual_seed(0)
        for block in job.model:
            block.is_checkpointed = False
            block.inner[-1] = OwnDropout()
        return job.train(lasting, [4], memory, steps=5).gradients

    torch.testing.assert_close(gradients(int(1.1 * limit)), gradients(None), rtol=1e-4, atol=1e-7)


def test_a_graph_that_cannot_run_again_keeps_its_checkpoints():
    def peak(norm):
        return Job("model", norm).train(None, (), "8GiB", steps=2).reports[-1].measured_bytes

    assert peak(nn.BatchNorm1d) < peak(nn.LayerNorm) - SAVED_BYTES // 2


def test_a_pass_that_had_ample_room_is_recorded_once_it_outgrows_that(limit):
    model = Job("none").model
    for block in model:
        block.is_checkpointed = False
    optimizer, peaks = torch.optim.SGD(model.parameters(), 0.01), []
    with haversack.register(memory=limit) as registration:
        for calls in (1, 1, 1, 1, 8, 1):
            sum(model(torch.randn(ROWS // 4, WIDTH)).mean() for _ in range(calls)).backward()
            optimizer.step()
            optimizer.zero_grad()
            peaks.append(registration.step.measured_bytes)
    assert 2 * peaks[3] < peaks[4] <= limit
