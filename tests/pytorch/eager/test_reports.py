"""What a step's report says of the replays in uncompiled code."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from haversack.pytorch.eager.passes import Pass
from tests.pytorch.eager.loops import NO_ROOM, Model, batch, outcome


def one_loss(model):
    model(batch()).square().mean().backward()


def two_losses_summed(model):
    sum(model(batch()).square().mean() for _ in range(2)).backward()


def two_losses_in_turn(model):
    for loss in [model(batch()).square().mean() for _ in range(2)]:
        loss.backward()


@pytest.mark.parametrize(
    ("microbatch", "forward_passes"),
    [(one_loss, 1), (two_losses_summed, 2), (two_losses_in_turn, 2)],
)
def test_the_recomputed_share_counts_every_replay(microbatch, forward_passes, monkeypatch):
    model = Model()
    with FlopCounterMode(display=False) as counter:
        model(batch())
    forward_flops = forward_passes * counter.get_total_flops()

    replayed_flops = []
    stock = Pass.replayed

    def replayed(self, operation):
        replayed_flops.append(operation.footprint.flops)
        stock(self, operation)

    def job():
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            replayed_flops.clear()
            microbatch(model)
            optimizer.step()

    monkeypatch.setattr(Pass, "replayed", replayed)
    _, report = outcome(job, NO_ROOM, chunk=False)
    assert sum(replayed_flops) > 0
    assert report.recomputed_share == pytest.approx(sum(replayed_flops) / forward_flops)
