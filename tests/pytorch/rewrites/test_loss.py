"""A loss in chunks gives the results and gradients of the whole one."""

import copy

import pytest
import torch

import haversack
from tests.marks import long
from tests.pytorch.rewrites.losses import (
    BATCH,
    LENGTH,
    LOSSES,
    PROJECTS_TWICE,
    VOCABULARY,
    Model,
    batch,
    flat,
    step,
)
from tests.pytorch.steps import ROUNDING, error

pytestmark = pytest.mark.filterwarnings(
    "error::haversack.HaversackWarning",
    "ignore:graph .* (is only a part|has dynamic shapes)",
)

QUICK = ("plain", "shifted logits", "returned", "preference")
UNDER_INDUCTOR = (
    "shifted logits",
    "autocast",
    long("weights, smoothing"),
    long("returned, capped"),
    long("per token"),
)


def among(names, quick=QUICK):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in names]


@pytest.fixture(autouse=True)
def _four_chunks(monkeypatch):
    monkeypatch.setattr("haversack.pytorch.rewrites.rowwise.rewrite.CHUNK_COUNTS", (4,))


def chunked(model, *batches, backend="aot_eager", dynamic=False, **options):
    with haversack.register(peak="min") as registration:
        run = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
        found = [each for inputs in batches for each in step(model, run, inputs, **options)]
    [plan] = registration.plans
    assert plan.loss_chunks == 4
    return found, plan


def assert_close(found, expected, name=""):
    for ours, theirs in zip(found, expected, strict=True):
        assert error(ours, theirs) < (1e-2 if name == "autocast" else ROUNDING) or ours.equal(
            theirs
        )


@pytest.mark.parametrize("name", among(LOSSES))
def test_each_way_to_write_it(name):
    model = Model(LOSSES[name])
    found, plan = chunked(model, batch())
    assert_close(found, step(model, model, batch()), name)
    assert (plan.recomputed_share > 0.5) == (name in PROJECTS_TWICE)


@pytest.mark.slow
@pytest.mark.parametrize("name", UNDER_INDUCTOR)
def test_under_inductor(name):
    model = Model(LOSSES[name])
    found, _ = chunked(model, batch(), backend="inductor")
    assert_close(found, step(model, model, batch()), name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("shifted logits", "aot_eager"),
        long("frozen, shifted", "aot_eager"),
        long("classes first", "aot_eager"),
        long("preference", "aot_eager"),
        long("returned", "inductor"),
    ],
)
def test_one_graph_serves_batches_of_other_lengths(name, backend):
    model, batches = Model(LOSSES[name]), [batch(length) for length in (67, 90, 31)]
    found, _ = chunked(model, *batches, backend=backend, dynamic=True)
    assert_close(found, [each for inputs in batches for each in step(model, model, inputs)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cast", "bias"])
def test_in_bfloat16_it_is_as_near_to_float64_as_the_whole_loss(name, monkeypatch):
    model, inputs, options = Model(LOSSES[name]).bfloat16(), batch(401), {"total": lambda x: x}
    wide = copy.deepcopy(model).double()
    exact, whole = step(wide, wide, inputs, **options), step(model, model, inputs, **options)
    monkeypatch.setattr("haversack.pytorch.rewrites.rowwise.rewrite.CHUNK_COUNTS", (16,))
    with haversack.register(peak="min") as registration:
        found = step(model, torch.compile(model, backend="aot_eager"), inputs, **options)
    assert registration.plans[0].loss_chunks == 16
    assert error(found[0], exact[0]) <= max(error(whole[0], exact[0]), 2**-8)  # One rounding.
    for ours, theirs, right in [*zip(found, whole, exact, strict=True)][1:]:
        assert error(ours, right) <= 1.01 * error(theirs, right)


@pytest.mark.slow
def test_in_float16_the_gradients_are_made_with_the_loss_scale():
    model = Model(lambda m, h, y: flat(m.head(h).float(), y) / 4096).half()
    options = {"total": lambda loss: 2.0**16 * loss}
    found, _ = chunked(model, batch(), **options)
    for ours, theirs in zip(found, step(model, model, batch(), **options), strict=True):
        assert error(ours, theirs) < 1e-3


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("returned, capped", "aot_eager"),
        pytest.param("returned", "aot_eager", marks=pytest.mark.slow),
        pytest.param("returned", "inductor", marks=pytest.mark.slow),
        long("returned, capped", "inductor"),
    ],
)
def test_returned_logits_that_are_used_get_their_gradient(name, backend):
    model = Model(LOSSES[name])
    options = {"total": lambda loss, logits: loss + logits.square().mean()}
    with pytest.warns(
        haversack.HaversackWarning, match="the logits that it returns got a gradient"
    ):
        found, _ = chunked(model, batch(), backend=backend, **options)
    assert_close(found, step(model, model, batch(), **options))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*got a gradient", "ignore:Anomaly Detection")
def test_returned_logits_alone_twice_and_under_anomaly_detection():
    model = Model(LOSSES["returned"])

    def twice(loss, logits):
        loss.backward(retain_graph=True)
        return logits.sin().mean()

    found, _ = chunked(model, batch(), total=twice)
    assert_close(found, step(model, model, batch(), total=twice))
    torch.compiler.reset()
    with torch.autograd.detect_anomaly():
        assert_close(chunked(model, batch())[0], step(model, model, batch()))


@pytest.mark.slow
def test_ignored_logits_at_a_batch_of_one_are_zeros_to_a_hook():
    def loss(model, h, y):
        logits = model.head(h)[:, :-1].contiguous()  # Its first stride is not the usual one.
        return flat(logits, y[:, 1:]), logits

    def hooked(loss, _):
        loss.grad_fn.register_hook(lambda given, _: seen.append(float(given[0].abs().sum())))
        return loss

    model, inputs, seen = Model(loss), [each[1:2].clone() for each in batch(201)], []
    found, _ = chunked(model, inputs, total=hooked)
    assert seen == [0]
    assert_close(found, step(model, model, inputs, total=lambda loss, _: loss))


@pytest.mark.slow
def test_a_square_tensor_that_is_read_along_both_axes():
    def loss(_, h, y):
        link = (y.flatten()[:, None] % 7 - y.flatten() % 5).to(h.dtype).exp() / 1e3
        rows = h.flatten(0, 1)
        return torch.nn.functional.cross_entropy(rows @ rows.sin().T, link + link.T)

    model = Model(loss)
    assert_close(chunked(model, batch())[0], step(model, model, batch()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["weights, smoothing", "shifted gather", "shifted logits"])
def test_nothing_as_large_as_the_logits_is_left_among_inductors_operators(name, monkeypatch):
    monkeypatch.setattr("haversack.pytorch.rewrites.rowwise.rewrite.CHUNK_COUNTS", (16,))
    model = Model(LOSSES[name])
    with haversack.register(peak="min") as registration:
        found = step(model, torch.compile(model, backend="aot_eager_decomp_partition"), batch())
    assert registration.plans[0].peak_bytes < 4 * BATCH * LENGTH * VOCABULARY
    assert_close(found, step(model, model, batch()))


def padded_product(left, right):
    """As inductor writes a matmul on a GPU, if its sizes are not multiples of 8."""
    rows, columns = left.shape[0], right.shape[1]
    left = torch.cat([left, left.new_zeros(-rows % 8, left.shape[1])])
    right = torch.cat([right, right.new_zeros(right.shape[0], -columns % 8)], 1)
    return (left @ right)[:rows][:, :columns]


class Padded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, weight):
        ctx.save_for_backward(rows, weight)
        return padded_product(rows, weight).clone()

    @staticmethod
    def backward(ctx, gradient):
        rows, weight = ctx.saved_tensors
        extra = -len(rows) % 8
        left = torch.cat([rows.T, rows.new_zeros(rows.shape[1], extra)], 1)
        right = torch.cat([gradient, gradient.new_zeros(extra, gradient.shape[1])])
        return padded_product(gradient, weight.T), left @ right


@pytest.mark.slow
def test_matmuls_that_are_padded():
    def loss(model, h, y):
        logits = Padded.apply(h.flatten(0, 1)[:, :-1], model.columns[:-1, :-3])
        return torch.nn.functional.cross_entropy(logits, y.flatten().clamp(max=900))

    model = Model(loss)
    assert_close(chunked(model, batch())[0], step(model, model, batch()))


@pytest.mark.parametrize(
    "change",
    [lambda logits: logits - logits.mean(1, keepdim=True), lambda logits: logits.cumsum(-1) / 30],
    ids=["rows are mixed", "an operator that is not known"],
)
def test_a_graph_that_does_not_match_is_left_as_it_is(change):
    model = Model(lambda m, h, y: flat(change(m.head(h)), y))
    with haversack.register(peak="min") as registration:
        found = step(model, torch.compile(model, backend="aot_eager"), batch())
    assert registration.plans[0].loss_chunks == 0
    assert_close(found, step(model, model, batch()))


@pytest.mark.slow
def test_returned_logits_under_compiled_autograd():
    model = Model(LOSSES["returned"])
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        found, _ = chunked(model, batch())
    assert_close(found, step(model, model, batch()))


@pytest.mark.slow
def test_a_top_k_filter_keeps_the_same_logits_in_both_loops():
    def filtered(x, weight, shift):
        logits = (x @ weight) * 0.7 + shift[:, None]
        kept = logits >= logits.detach().topk(4).values[:, -1:]
        return torch.where(kept, logits.float(), 0).sum(1), kept.sum(1)

    torch.manual_seed(0)
    trained = {"dtype": torch.bfloat16, "requires_grad": True}
    x, weight = torch.randn(2048, 32, **trained), torch.randn(32, 4096, **trained)
    shift = torch.zeros(2048, **trained)
    with haversack.register(peak="8MiB") as registration:
        losses, kept_counts = torch.compile(filtered)(x, weight, shift)
        losses.sum().backward()
    [plan] = registration.plans
    assert plan.loss_chunks == 4
    assert plan.recomputed_share > 0.5
    assert shift.grad.tolist() == kept_counts.tolist()
