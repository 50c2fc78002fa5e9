"""Random models with row-wise regions, dropout in those, and near misses, beside float64.

`make fuzz-models` runs many more, and from another seed each time.
"""

import copy
import os
import random

import pytest
import torch
from torch.nn import functional as F

import haversack
from tests.pytorch import losses, rowwise
from tests.pytorch.steps import error

FIRST = int(os.environ.get("FUZZ_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("FUZZ_REGIONS", "10")))
DROPOUT_UNDER_INDUCTOR = 499
# Two runs that round alike still differ from float64 by chance, most of all in a short vector.
CHANCE = 1.5

pytestmark = pytest.mark.filterwarnings(
    "error::haversack.HaversackWarning",
    "ignore:graph .* (is only a part|has dynamic shapes|cannot reach)",
)

ROW_WISE = [
    *(F.gelu, F.silu, torch.tanh, torch.sin),
    lambda x: x * x.sigmoid().mean(-1, keepdim=True),
    lambda x: x.softmax(-1) * 20,
    lambda x: F.layer_norm(x, x.shape[-1:]),
    lambda x: x * x.square().mean(-1, keepdim=True).add(0.1).rsqrt(),
    lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda x: x.unflatten(-1, (4, -1)).softmax(-1).flatten(-2) * 5,
    lambda x: x.transpose(0, 1).contiguous().tanh().transpose(0, 1),
    lambda x: x.mT.softmax(-2).mT * 20,
    lambda x: x + torch.arange(x.shape[1])[:, None].to(x.dtype).cos(),
    lambda x: F.pad(x[:, 1:], (0, 0, 1, 0)) if x.shape[1] % 2 else F.pad(x[..., 1:], (1, 0)),
]
HEADS = [
    *rowwise.LOSSES.values(),
    lambda m, h, y: h.square().mean(),
    lambda m, h, y: (
        F.cross_entropy(m.heads[0](h).mT, y, reduction="none").mean(1).exp().sum() / 1e3
    ),
]


def drawn(rng):
    """A model's function."""

    def inner():
        pools = [ROW_WISE, [lambda x: F.dropout(x, 0.25)], [*rowwise.NEAR_MISSES.values()]]
        changes = [rng.choice(pool) for pool in rng.choices(pools, [6, 1, 1], k=rng.randint(1, 2))]
        return lambda x: changes[-1](changes[0](x)) if len(changes) > 1 else changes[0](x)

    change, other = inner(), inner()
    layer = rng.choice(
        [
            lambda m, x: m.down(change(m.gate(x))),
            lambda m, x: m.down(change(m.gate(x)) * m.up(x)),
            lambda m, x: m.down(change(m.gate(x) + m.high(m.low(x)))),
            lambda m, x: m.down(change(m.both(x)[..., : rowwise.INNER] * m.up(x))),
            lambda m, x: x,
        ]
    )
    own = [lambda m, h, y: rowwise.entropy(other(m.heads[0](h)), y)] * (len(HEADS) // 2)
    head, times = rng.choice([*HEADS, *own]), rng.choice([1, 1, 1, 2])

    def function(m, h, y):
        for _ in range(times):
            h = rowwise.mixed(h + layer(m, h))
        return head(m, h, y)

    return function


def results(model, inputs, **how):
    torch.compiler.reset()
    torch.manual_seed(1)
    loss, *gradients = losses.step(model, torch.compile(model, **how) if how else model, inputs)
    return loss, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.slow
@pytest.mark.parametrize("seed", sorted({*SEEDS, DROPOUT_UNDER_INDUCTOR}))
def test_gradients_are_as_near_to_float64_as_stocks(seed, monkeypatch):
    rng = random.Random(seed)
    rewrite = "haversack.pytorch.rewrites.rowwise.rewrite"
    monkeypatch.setattr(f"{rewrite}.CHUNKS", (rng.choice([4, 8]),))
    monkeypatch.setattr(f"{rewrite}.LEAST_ROWS", 2)
    model = rowwise.Parts(drawn(rng)).to(rng.choice([torch.float32] * 3 + [torch.bfloat16]))
    inputs = rowwise.batch(rng.randint(33, 70))
    how = {"backend": "inductor" if seed % 100 == 99 else "aot_eager", "dynamic": seed % 20 == 7}
    with torch._inductor.config.patch(fallback_random=True):
        with haversack.register(peak="min", effort=20_000, on_error="raise") as registration:
            ours = results(model, inputs, **how)
        stocks = results(model, inputs, **how) if seed % 100 == 99 else results(model, inputs)
    exact = results(copy.deepcopy(model).double(), inputs)
    print(*registration.graphs)
    rounding = torch.finfo(model.temperature.dtype).eps
    floor = max(2 * rounding, 5 * torch.finfo(torch.float32).eps)
    assert error(ours[0], exact[0]) <= max(CHANCE * error(stocks[0], exact[0]), 4 * rounding)
    assert error(ours[1], exact[1]) <= max(CHANCE * error(stocks[1], exact[1]), floor)
