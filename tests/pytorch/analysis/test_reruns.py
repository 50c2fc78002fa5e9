"""Which graphs may be called a second time."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import haversack
from haversack.pytorch.analysis import pins, reruns

OWN = torch.Generator()


@torch.library.custom_op("haversack_test::own_mask", mutates_args=())
def own_mask(x: torch.Tensor, dropout_p: float) -> torch.Tensor:
    return (torch.rand(x.shape, generator=OWN) >= dropout_p).to(x.dtype)


own_mask.register_fake(lambda x, _: torch.empty_like(x))


def with_dropout(x):
    return torch.nn.functional.dropout(x).sum()


def with_a_custom_mask(x):
    return (x * own_mask(x.detach(), 0.5)).sum()


def with_a_custom_mask_in_a_branch(x):
    given = x.detach()
    mask = torch.cond(given.sum() > 0, lambda x: own_mask(x, 0.5), torch.ones_like, [given])
    return (x * mask).sum()


def with_a_custom_mask_that_is_off(x):
    return (x * own_mask(x.detach(), 0.0)).sum()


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


@pytest.fixture
def analyze(monkeypatch):
    """Compiles a function, and returns which second calls its graph allows."""
    found = []
    stock = reruns.analyze
    monkeypatch.setattr(reruns, "analyze", lambda *args: found.append(stock(*args)) or found[-1])

    def compile_and_call(function):
        with haversack.register(memory="8GiB"):
            compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
            compiled(torch.randn(8, 8, requires_grad=True))
        [allowed] = found
        return allowed

    return compile_and_call


@pytest.mark.parametrize(
    ("function", "may_run_again"),
    [
        (with_dropout, True),
        (with_a_custom_mask, False),
        (with_a_custom_mask_in_a_branch, False),
        (with_a_custom_mask_that_is_off, True),
        (routed, False),
        (routed_in_a_branch, False),
        (masked_by_a_comparison, False),
        (routed_in_a_checkpoint, True),
        (with_an_accuracy, True),
        (with_a_comparison_in_its_backward_pass, True),
    ],
)
def test_a_graph_runs_again_only_if_its_gradients_stay_right(function, may_run_again, analyze):
    found = analyze(function)
    assert found.with_same_plan is found.with_any_plan is may_run_again


def test_a_new_pin_rule_rules_out_a_second_call(analyze, monkeypatch):
    monkeypatch.setattr(pins, "may_differ", lambda node: "cumsum" in str(node.target))
    assert not analyze(lambda x: x.cumsum(1).square().sum()).with_same_plan
