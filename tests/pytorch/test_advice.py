"""What a warning advises makes the job fit. `tests/gpu/test_advice.py` has what needs a GPU."""

import re
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.pytorch.advised import (
    MIB,
    Lm,
    compiled,
    cross_entropy,
    loss_of,
    train,
    train_lm,
    warnings_of,
)

ROW_BY_ROW = "use the logits only row by row"


def advice_for(job, limit, **settings):
    said, _ = warnings_of(job, memory=limit, **settings)
    assert "cannot fit" in said[-1]
    advice = said[-1].splitlines()[0].partition("Give it more memory, or ")[2]
    return advice.partition(". This is a first estimate")[0]


def assert_fits(job, limit, **settings):
    said, summary = warnings_of(job, memory=limit, **settings)
    assert not said
    assert summary.peak_bytes <= limit


def compiled_with_loss(model):
    return compiled(loss_of(model))


def with_loss_outside(model):
    return loss_of(compiled(model))


def with_logits_returned(model):
    both = compiled(lambda tokens: (cross_entropy(logits := model(tokens), tokens), logits))
    return lambda tokens: both(tokens)[0]


def with_rows_mixed(model):
    return lambda tokens: cross_entropy(model(tokens).cumsum(1).cumsum(0), tokens)


def compiled_with_rows_mixed(model):
    return compiled(with_rows_mixed(model))


# Each is the job of `test_a_loss_fits_once_the_advice_is_followed`, but for one fault.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "settings", "expected"),
    [
        (loss_of, {"chunk": False}, "leave out --no-chunk, so that the logits"),
        (loss_of, {"chunk_loss": False}, "leave out --no-chunk-loss, so that the logits"),
        (with_rows_mixed, {}, ROW_BY_ROW),
        (compiled_with_loss, {"chunk": False}, "leave out --no-chunk, so that the logits"),
        (compiled_with_loss, {"chunk_loss": False}, "leave out --no-chunk-loss, so that the"),
        (compiled_with_rows_mixed, {}, ROW_BY_ROW),
        (with_loss_outside, {}, "compute the loss inside the compiled code"),
        (with_logits_returned, {}, "compile a function that returns only the loss"),
    ],
)
def test_the_advice_for_logits(wrap, settings, expected):
    advice = advice_for(partial(train_lm, wrap, depth=0), 14 * MIB, **settings)
    assert expected in advice
    assert not re.search("--compile|shard", advice)
    assert ("--no-chunk" in advice) == bool(settings)


@pytest.mark.parametrize("wrap", [compiled_with_loss, loss_of], ids=["compiled", "uncompiled"])
def test_a_loss_fits_once_the_advice_is_followed(wrap):
    assert_fits(partial(train_lm, wrap, depth=0), 14 * MIB)


def test_mlps_that_a_flag_keeps_whole():
    job = partial(train_lm, compiled_with_loss, words=16, inner=4096, depth=1)
    assert advice_for(job, 24 * MIB, chunk=False).startswith("leave out --no-chunk, so that MLPs")
    assert_fits(job, 24 * MIB)


def test_a_batch_of_one_is_not_told_to_be_smaller():
    advice = advice_for(partial(train_lm, batch=(1, 1024)), 14 * MIB, chunk=False)
    assert advice.endswith("or use shorter sequences or smaller inputs")
    assert_fits(partial(train_lm, batch=(1, 128)), 14 * MIB, chunk=False)


def test_a_large_frozen_model_is_not_blamed_for_its_logits():
    def job(batch):
        model = Lm()
        model.frozen = nn.Linear(4096, 4096).requires_grad_(False)
        train(loss_of(model), torch.optim.SGD(model.head.parameters(), lr=0), batch)

    advice = advice_for(partial(job, (8, 128)), 80 * MIB, chunk=False)
    assert advice.endswith("or use a smaller batch, and accumulate gradients")
    assert "shard" not in advice
    assert_fits(partial(job, (1, 128)), 80 * MIB, chunk=False)


def train_layers(depth, make_optimizer, ranks=0, width=1024):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))
    if ranks:
        distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        for part in [*model, model] if ranks else ():
            fully_shard(part)
        train(lambda x: model(x.float()).sum(), make_optimizer(model.parameters()), (2, width), 4)
    finally:
        if ranks:
            distributed.destroy_process_group()


def test_an_optimizer_whose_step_takes_too_much():
    job = partial(train_layers, 1, width=2048)
    advice = advice_for(partial(job, torch.optim.Adam), 76 * MIB)
    assert advice.startswith("give the optimizer fused=True")
    assert_fits(partial(job, partial(torch.optim.Adam, fused=True)), 76 * MIB)


def test_a_model_that_is_too_large_with_an_optimizer_that_has_no_state():
    advice = advice_for(partial(train_layers, 8, torch.optim.SGD), 40 * MIB)
    assert advice == "use a smaller model, or shard it"
    assert_fits(partial(train_layers, 4, torch.optim.SGD), 40 * MIB)


def test_sharding_and_then_more_ranks():
    job, limit = partial(train_layers, 12, torch.optim.Adam), 64 * MIB
    assert advice_for(job, limit) == "use a smaller optimizer or model, or shard them"
    assert advice_for(partial(job, ranks=2), limit).endswith("shard them over more ranks")
    assert_fits(partial(job, ranks=16), limit)
