"""Runs a small uncompiled job with and without Haversack, in this process."""

import multiprocessing
import random
import warnings
from contextlib import nullcontext

import numpy as np
import torch
from torch import nn

import haversack

WIDTH, NO_ROOM, AMPLE = 16, "1KiB", "8GiB"


class Block(nn.Module):
    """`inside(self, hidden, *further arguments)` is its middle."""

    def __init__(self, inside=None):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH), nn.Linear(8 * WIDTH, WIDTH)
        self.inside = inside

    def forward(self, x, *args, **kwargs):
        hidden = self.up(x * 2).tanh()
        if self.inside:
            hidden = self.inside(self, hidden, *args, **kwargs)
        return x + self.down(hidden.sin())


class Model(nn.Module):
    def __init__(self, make=Block, depth=3):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(make() for _ in range(depth))

    def forward(self, x, *args, **kwargs):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, *args, **kwargs)
        return x


def batch(rows=64):
    return torch.randn(rows, WIDTH)


def train(model, loss_of=None, steps=3):
    """Each step's gradients, and then the weights and buffers."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(steps):
        loss = loss_of() if loss_of else model(batch()).square().mean()
        loss.backward()
        seen.append([w.grad for w in model.parameters() if w.grad is not None])
        optimizer.step()
        optimizer.zero_grad()
    return seen, list(model.state_dict().values())


def outcome(job, memory=None, **settings):
    """What the job returns, the next random numbers, and the report of its last step."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    registered = haversack.register(memory=memory, **settings) if memory else nullcontext()
    with warnings.catch_warnings(), registered as registration:
        warnings.simplefilter("error", haversack.HaversackWarning)
        warnings.filterwarnings("ignore", ".*(cannot fit|exceeded its limit)")
        result = job()
    draws = torch.rand(1), random.random(), np.random.rand()
    return (result, draws), registration and registration.step


def same_as_plain(job, memory=NO_ROOM, tolerance=0.0, **settings):
    """Returns the share that was recomputed, or None if no block was followed."""
    (expected, _), (got, report) = outcome(job), outcome(job, memory, **settings)
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    return report and report.recomputed_share


def by_another_process(tensor):
    """Shares the tensor, as Hogwild does. Returns a function that has a child add 1 to it."""
    tensor.share_memory_()

    def write():
        child = multiprocessing.get_context("fork").Process(
            target=lambda: tensor.detach().numpy().__iadd__(1)
        )
        child.start()
        child.join()
        assert child.exitcode == 0

    return write
