"""Which graphs may be called a second time."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import haversack
from haversack.pytorch.analysis import reruns


def routed(x):
    return x.gather(1, x.sin().topk(2).indices).square().sum()


def routed_in_a_branch(x):
    def mask_of_best(scores):
        return torch.zeros_like(scores).scatter(1, scores.topk(2).indices, 1.0)

    scores = x.detach()
    return (x * torch.cond(scores.sum() > 0, mask_of_best, torch.ones_like, [scores])).sum()


def masked_by_a_comparison(x):
    return (x * (x.sin() > x.cos())).sum()


def routed_in_a_checkpoint(x):
    return checkpoint(routed, x, use_reentrant=False)


def with_an_accuracy(x):
    return x.square().sum(), (x.argmax(1) == 0).sum()


def with_a_comparison_in_its_backward_pass(x):
    return x.sin().amax(1).sum()


@pytest.mark.parametrize(
    ("function", "may_run_again"),
    [
        (routed, False),
        (routed_in_a_branch, False),
        (masked_by_a_comparison, False),
        (routed_in_a_checkpoint, True),
        (with_an_accuracy, True),
        (with_a_comparison_in_its_backward_pass, True),
    ],
)
def test_only_a_choice_that_both_passes_follow_counts(function, may_run_again, monkeypatch):
    found = []
    stock = reruns.analyze

    def analyze(*args):
        found.append(stock(*args))
        return found[-1]

    monkeypatch.setattr(reruns, "analyze", analyze)
    with haversack.register(memory="8GiB"):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        compiled(torch.randn(8, 8, requires_grad=True))
    assert found == [reruns.Reruns(with_same_plan=may_run_again, with_any_plan=may_run_again)]
