"""Losses and layers of uncompiled code in chunks: their gradients, and their memory."""

import gc

import pytest
import torch

import haversack
from tests.pytorch.eager.deferred import scripts
from tests.pytorch.eager.deferred.runs import assert_as_near_to_float64, deferring, steps
from tests.pytorch.rewrites import losses, rowwise

NEED_WHOLE = "clipped gradient", "largest", "smoothed", "symmetric", "diagonal", "sigmoid"
"""Each has a wide tensor that must exist: a custom function's, or its labels, or along two axes."""


def job(name, length=None):
    if name in rowwise.LOSSES:
        return rowwise.Parts(rowwise.LOSSES[name]), rowwise.batch(length or rowwise.LENGTH)
    model = losses.Model((losses.LOSSES | scripts.LOSSES)[name])
    return model, losses.batch(length or losses.LENGTH)


NAMES = [*losses.LOSSES, *scripts.LOSSES, *rowwise.LOSSES]


@pytest.mark.parametrize("name", NAMES)
def test_a_loss_in_chunks_is_as_near_to_float64_as_stocks(name):
    report = assert_as_near_to_float64(*job(name), count=3)
    assert report.loss_chunks == 8 or name in NEED_WHOLE


@pytest.mark.parametrize("name", ["plain", "cast", "bias", "row by row", "grpo", "distillation"])
def test_so_it_is_in_bfloat16(name):
    model, inputs = job(name)
    assert assert_as_near_to_float64(model.bfloat16(), inputs).loss_chunks == 8


@pytest.mark.parametrize("name", rowwise.LAYERS)
def test_a_layer_in_chunks_is_as_near_to_float64_as_stocks(name):
    report = assert_as_near_to_float64(rowwise.Parts(rowwise.LAYERS[name]), rowwise.batch(), 3)
    assert report.rewrites == ("computes uncompiled MLPs in up to 8 chunks",)


@pytest.mark.parametrize("name", rowwise.NEAR_MISSES)
def test_rows_that_depend_on_each_other_get_the_whole_tensor(name):
    change = rowwise.NEAR_MISSES[name]
    model = rowwise.Parts(rowwise.layer(lambda m, x: m.down(change(m.gate(x)))))
    assert_as_near_to_float64(model, rowwise.batch())


def peaks(model, inputs, memory, count=3, **settings):
    """The highest peak of the steps, and the last one's report."""
    gc.collect()
    optimizer, reports = torch.optim.SGD(model.parameters(), lr=0), []
    with haversack.register(memory=memory, **settings) as registration:
        for _ in range(count):
            results = model(*inputs)
            (results[0] if isinstance(results, tuple) else results).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            reports.append(registration.step)
    return max(report.measured_bytes for report in reports), reports[-1]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::haversack.HaversackWarning")
@pytest.mark.parametrize("name", [name for name in NAMES if name not in NEED_WHOLE])
def test_every_step_fits_in_less_than_its_logits_alone(name):
    model, inputs = job(name, length=401)
    _, roomy = peaks(model, inputs, "8GiB", count=1)
    assert not roomy.loss_chunks
    columns = inputs[0].numel() if name == "contrastive" else len(model.embedding.weight)
    limit = roomy.resident_bytes + 4 * inputs[0].numel() * columns
    peak, last = peaks(model, inputs, limit)
    assert peak <= limit
    assert last.loss_chunks


@pytest.mark.parametrize("name", ["plain", "cast", "grpo", "distillation"])
def test_with_a_tenth_more_than_its_own_peak_a_job_runs_as_written(name):
    model, inputs = job(name, length=401)
    limit = int(1.1 * peaks(model, inputs, "8GiB")[0])
    ours, report = steps(model, inputs, 3, lambda: haversack.register(memory=limit))
    torch.testing.assert_close(ours, steps(model, inputs)[0], rtol=0, atol=0)
    assert not report.loss_chunks


@pytest.mark.filterwarnings("error::haversack.HaversackWarning")
@pytest.mark.parametrize("share", [0.9, 0.75, 0.6, 0.45])
@pytest.mark.parametrize("name", ["returned, capped", "divergence"])
def test_a_loss_that_holds_more_than_most_fits_any_limit(name, share):
    model, inputs = job(name, length=401)
    limit = int(share * peaks(model, inputs, "8GiB")[0])
    assert peaks(model, inputs, limit)[0] <= limit


@pytest.mark.parametrize(
    ("settings", "cuts_loss", "cuts_layers"),
    [({}, True, True), ({"chunk_loss": False}, False, True), ({"chunk": False}, False, False)],
)
def test_the_settings_are_obeyed(settings, cuts_loss, cuts_layers):
    model = rowwise.Parts(lambda m, h, y: rowwise.entropy(m.heads[0](rowwise.gated(m, h)), y))
    _, report = steps(model, rowwise.batch(), context=lambda: deferring(**settings))
    assert (bool(report.loss_chunks), bool(report.rewrites)) == (cuts_loss, cuts_layers)


@pytest.mark.filterwarnings("error::haversack.HaversackWarning")
def test_an_mlp_is_cut_only_if_recomputing_is_not_enough():
    def function(m, h, y):
        for _ in range(3):
            h = h + rowwise.gated(m, h)
        return h.square().mean()

    model, inputs = rowwise.Parts(function), rowwise.batch(2000)
    inner_bytes = 4 * inputs[0].numel() * rowwise.INNER
    resident = peaks(model, inputs, "8GiB", count=1)[1].resident_bytes
    for tensors, is_cut in (7, False), (2.5, True):
        limit = resident + int(tensors * inner_bytes)
        peak, last = peaks(model, inputs, limit, count=4)
        assert (peak <= limit, bool(last.rewrites)) == (True, is_cut)
