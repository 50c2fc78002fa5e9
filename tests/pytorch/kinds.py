"""Operators and layers that are unsafe to run twice, or awkward to plan."""

import torch
from torch import nn
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from tests.pytorch.steps import Block

calls = []
"""The name of each custom operator that has run."""


@torch.library.custom_op("haversack_test::drop", mutates_args=("out",))
def drop(x: torch.Tensor, out: torch.Tensor, dropout_p: float) -> None:
    calls.append("drop")
    out.copy_(nn.functional.dropout(x, dropout_p))


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        drop(x, out := torch.empty_like(x), 0.5)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * (ctx.saved_tensors[0] != 0)


@torch.library.custom_op("haversack_test::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    """Random, and does not say so."""
    calls.append("noise")
    return x + torch.randn_like(x)


@torch.library.custom_op("haversack_test::observe", mutates_args=())
def observe(x: torch.Tensor) -> torch.Tensor:
    calls.append("observe")
    return x.clone()


for _operator in (noise, observe):
    _operator.register_fake(torch.empty_like)
    _operator.register_autograd(lambda _, gradient: gradient)
_register_effectful_op(torch.ops.haversack_test.observe.default, _EffectType.ORDERED)


def dropped_in_place(x):
    return _Drop.apply(x.tanh())


def noisy(x):
    return noise(x).tanh()


def observed(x):
    return observe(x).tanh()


def routed(x):
    scores = x.softmax(-1)
    values, experts = scores.topk(2)
    return x * torch.zeros_like(scores).scatter(1, experts, values)


def ranked(x):
    return x * x[:, :4].sort(-1).values[:, :1]


def winner(x):
    return x * x.gather(1, x.argmax(1, keepdim=True))


def selected(x):
    rows = x[:, 0].relu().nonzero()[:, 0]
    return x.index_add(0, rows, x[rows].sin())


class Shifted(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.register_buffer("shift", torch.zeros(width))

    def forward(self, x):
        return x + self.shift


class Region(Block):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return x + self.body(x)
