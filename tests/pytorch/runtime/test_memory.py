"""`register(memory=...)` in this process: its report, its warnings, and what it puts up with."""

import gc
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import haversack
from haversack import HaversackWarning, resources
from haversack.pytorch.compat import storageless_grad
from haversack.pytorch.policies import candidates, training
from haversack.sizes import parse_size
from haversack.step import forecast
from haversack.step.payback import Payback
from tests.caches import with_shared_kernels
from tests.pytorch import long_run
from tests.pytorch.steps import Block, blocks

pytestmark = pytest.mark.filterwarnings("error::haversack.HaversackWarning")


@pytest.fixture(autouse=True)
def _no_stored_profile(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", with_shared_kernels(tmp_path))


def train(steps=3, by_block=False, between=lambda step: None, **options):
    """The losses of a job whose activations take about 15 MB."""
    torch.compiler.reset()
    gc.collect()
    model, batch = blocks(partial(Block, between=nn.Dropout), **options)
    for module in model.layers if by_block else [model]:
        module.compile(backend="aot_eager")
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    for step in range(steps):
        between(step)
        (loss := model(batch.repeat(4, 1))).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def tight():
    """A limit that takes a fifth of the job's activations, whatever else this process holds.

    How much room that leaves depends on the process, so tests that compare to the bit cut nothing.
    """
    with haversack.register(memory="1TB") as registration:
        train(2)
    return registration.step.measured_bytes - 3_000_000


def test_with_ample_memory_it_is_pytorchs_own_plan_compiled_once():
    with haversack.register(memory="auto") as registration:
        assert registration.step is None
        train()
    step, [plan] = registration.step, registration.plans
    assert (plan.stats.method, step.settled, step.fits) == ("default", True, True)
    assert step.resident_bytes < step.measured_bytes < step.limit_bytes < resources.memory_limit()
    assert step.planned_bytes == pytest.approx(step.measured_bytes, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("by_block", [False, True])
def test_losing_the_server_midway_changes_no_plan_and_no_loss(
    start_server, by_block, monkeypatch, tmp_path
):
    # So that the job is planned again after its first step.
    monkeypatch.setattr(forecast, "_expected_room", lambda *_: None)
    monkeypatch.setattr(Payback, "of", long_run.paid_back)
    limit, server, expected = tight(), start_server(), train(by_block=by_block)
    with haversack.register(memory=limit, chunk=False) as alone:
        train(by_block=by_block)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", with_shared_kernels(tmp_path / "other"))
    with (
        haversack.register(server.target, memory=limit, chunk=False) as served,
        pytest.warns(HaversackWarning, match="in-process instead"),
    ):
        losses = train(by_block=by_block, between=lambda step: step == 1 and server.kill())
    assert losses == expected
    assert [plan.saved for plan in served.plans] == [plan.saved for plan in alone.plans]
    assert served.step.fits
    assert served.step.recomputed_share > 0


@pytest.mark.parametrize("by_block", [False, True])
def test_a_limit_that_binds_is_kept_by_recomputing(by_block):
    limit, expected = tight(), train(by_block=by_block)
    with haversack.register(memory=limit, chunk=False) as registration:
        assert train(by_block=by_block) == expected
    step = registration.step
    assert (step.settled, step.fits, step.reserved_bytes) == (True, True, None)
    assert limit - 1_500_000 < step.measured_bytes <= limit
    assert step.recomputed_share > 0


def test_a_limit_that_cannot_be_met_is_named_before_the_first_step():
    with haversack.register(memory="500KB") as registration, pytest.warns(HaversackWarning) as seen:
        train(between=lambda step: step == 1 and seen[0])
    early, *_ = [str(each.message) for each in seen if each.category is HaversackWarning]
    assert "a first estimate" in early
    assert "for weights and optimizer state" in early
    assert str(registration.step).endswith("over the limit")
    assert not registration.step.fits
    assert registration.step.recomputed_share > 0.2
    with (
        haversack.register(memory="400KB", on_error="raise"),
        pytest.raises(Exception, match="cannot fit"),
    ):
        train()


def test_a_step_that_needs_far_more_than_its_first_block_foretold_is_told_its_real_need():
    model, batch = blocks(depth=12)
    optimizer = torch.optim.Adam(model.parameters())

    def train_uncompiled():
        for _ in range(4):
            model(batch.repeat(4, 1)).backward()
            optimizer.step()
            optimizer.zero_grad()

    with haversack.register(memory="500KB") as registration, pytest.warns(HaversackWarning) as seen:
        train_uncompiled()
    early, later = [str(each.message) for each in seen if each.category is HaversackWarning]
    assert "a first estimate" in early
    needed = parse_size(later.partition("needs about ")[2].partition(" (")[0])
    assert needed == pytest.approx(registration.step.measured_bytes, rel=0.1)


@pytest.mark.parametrize(
    ("damage", "is_used"),
    [(str, True), (lambda text: text[:-9], False), (lambda text: text.replace("1", "-1"), False)],
    ids=["whole", "cut short", "out of range"],
)
def test_a_second_run_starts_settled_unless_its_profile_is_damaged(tmp_path, damage, is_used):
    with haversack.register(memory="1TB"):
        train(depth=1)
    [file] = tmp_path.glob("haversack/*.json")
    file.write_text(damage(file.read_text()))
    with haversack.register(memory="1TB") as registration:
        train(1, depth=1)
    assert registration.step.settled == is_used


@pytest.mark.slow
def test_a_checkpoint_around_compiled_blocks_gets_the_same_plan_twice():
    def run(layers, x):
        for layer in layers[:-1]:
            x = checkpoint(layer, x, use_reentrant=False)
        return layers[-1](x)

    limit, expected = tight(), train(by_block=True, run=run)
    with haversack.register(memory=limit, chunk=False):
        assert train(by_block=True, run=run) == expected


def corrections_made(monkeypatch, errors, steps):
    """With a back end whose plans hold so many times what the model says. The last one recurs."""
    limit, check, corrected = tight(), candidates.check, Mock(wraps=training.corrected)

    def higher(*arguments):
        checked, error = check(*arguments), errors.pop(0) if errors[1:] else errors[0]
        marks = [(node, int(error * held)) for node, held in checked.backward.marks]
        return replace(checked, backward=replace(checked.backward, marks=marks))

    monkeypatch.setattr(candidates, "check", higher)
    monkeypatch.setattr(training, "corrected", corrected)
    # With the weights that other tests have left behind, the graph would pass for one of several.
    monkeypatch.setattr(forecast, "expected_calls", lambda *_: 1)
    with haversack.register(memory=limit, chunk=False):
        train(steps)
    return corrected.call_count


@pytest.mark.slow
def test_the_first_plan_is_refined_if_it_is_far_from_the_model(monkeypatch):
    assert corrections_made(monkeypatch, [1.15], steps=1)


@pytest.mark.slow
def test_a_first_plan_that_fits_is_accepted_though_it_leaves_some_room(monkeypatch):
    assert not corrections_made(monkeypatch, [0.94], steps=1)


@pytest.mark.slow
@pytest.mark.parametrize("errors", [[1.04], [1.04, 1.04, 1]], ids=["recurs", "does not recur"])
def test_a_small_error_of_the_model_costs_no_further_trial_once_it_is_known(monkeypatch, errors):
    monkeypatch.setattr(Payback, "of", long_run.paid_back)
    assert corrections_made(monkeypatch, [*errors], steps=3) == 1


def test_the_job_may_start_a_profiler_of_its_own():
    def run(layers, x):
        x = layers[0](x)
        with torch.profiler.profile() as trace:
            x = layers[1:](x)
        assert trace.events()
        return x

    with haversack.register(memory="1TB"):
        assert len(train(by_block=True, run=run)) == 3


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"memory": 0.5}, TypeError),
        ({"memory": "120%"}, ValueError),
        ({"memory": 70}, ValueError),
        ({"memory": "auto", "peak": "min"}, ValueError),
    ],
)
def test_bad_limits_are_refused(options, error):
    with pytest.raises(error, match="memory"):
        haversack.register(**options)


def test_a_backward_pass_inside_a_compiled_function_is_measured_and_not_traced(monkeypatch):
    traced, stock = [], torch._dynamo.convert_frame._compile

    def compile_frame(code, *args, **kwargs):
        traced.append(code.co_filename)
        return stock(code, *args, **kwargs)

    monkeypatch.setattr(torch._dynamo.convert_frame, "_compile", compile_frame)
    with torch.no_grad():  # As after a graph that has returned its logits.
        storageless_grad.zeros(torch.Size([1]), torch.float32, torch.device("cpu"))
    model, batch = blocks(depth=1)
    step = torch.compile(lambda: model(batch).backward(), backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters())
    with haversack.register(memory="1TB") as registration:
        for _ in range(4):
            step()
            optimizer.step()
    assert __file__ in traced
    assert not [file for file in traced if file.startswith(haversack.__path__[0])]
    assert registration.step.measured_bytes > registration.step.resident_bytes


@pytest.mark.parametrize("kind", ["compiled", "by hand"])
def test_a_step_is_noticed_without_the_optimizers_hook(kind):
    model, batch = blocks(depth=2)
    compiled, optimizer = (
        torch.compile(model, backend="aot_eager"),
        torch.optim.SGD(model.parameters()),
    )

    def by_hand():
        for weight in model.parameters():
            weight.detach().sub_(weight.grad / 100)

    step = torch.compile(optimizer.step, backend="aot_eager") if kind == "compiled" else by_hand
    with haversack.register(memory="1TB") as registration:
        for _ in range(4):
            compiled(batch).backward()
            step()
            model.zero_grad()
    assert registration.step.settled


@pytest.mark.slow
def test_a_graph_that_haversack_cannot_read_is_compiled_as_without_it(monkeypatch):
    expected = train()
    monkeypatch.setattr("haversack.pytorch.compat.backends._key_of", lambda _: 1 / 0)
    with (
        haversack.register(memory="8GiB"),
        pytest.warns(HaversackWarning, match="no longer enforced"),
    ):
        assert train() == expected


@pytest.mark.slow
def test_a_fault_of_haversacks_own_leaves_the_job_on_its_first_plans(monkeypatch):
    limit, expected = tight(), train()
    monkeypatch.setattr("haversack.step.assignment.Assignment.best", lambda *_, **__: 1 / 0)
    with (
        haversack.register(memory=limit, chunk=False),
        pytest.warns(HaversackWarning, match="no longer enforced"),
    ):
        assert train() == expected
