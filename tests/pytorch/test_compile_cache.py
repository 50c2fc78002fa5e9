"""The compile cache stays on, and serves a graph only to the settings that planned it."""

import pytest
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

import haversack
from haversack.pytorch import Outcome
from tests.pytorch.steps import gradients, mlp


@pytest.fixture(autouse=True)
def _empty_graph_cache(_fresh_compiler):
    AOTAutogradCache.clear()
    with config.patch(enable_autograd_cache=True):
        yield


def step():
    return gradients(*mlp(), "inductor")


def outcome(target=None, **options):
    with haversack.register(target, **options) as registration:
        step()
    [graph] = registration.graphs
    return graph.outcome


def test_a_hit_needs_no_server_and_is_logged(server, dead_target, caplog):
    assert outcome(server.target, budget=0.4) == Outcome.SOLVED
    assert outcome(dead_target, budget=0.4, on_error="raise") == Outcome.CACHED
    assert "did not ask the solver: the compile cache" in caplog.text


def test_the_budget_the_effort_and_the_revision_are_in_the_key(monkeypatch):
    assert outcome(budget=0.4) == Outcome.SOLVED
    assert outcome(budget=0.41) == Outcome.SOLVED
    assert outcome(budget=0.4, effort=12345) == Outcome.SOLVED
    monkeypatch.setattr("haversack.settings.REVISION", "another")
    assert outcome(budget=0.4) == Outcome.SOLVED


def test_stock_pytorch_and_haversack_share_no_graphs():
    def stock_hits():
        before = counters["aot_autograd"]["autograd_cache_hit"]
        with config.patch(activation_memory_budget=0.4):
            step()
        return counters["aot_autograd"]["autograd_cache_hit"] - before

    assert outcome(budget=0.4) == Outcome.SOLVED
    assert stock_hits() == 0
    assert stock_hits() == 1
    assert outcome(budget=0.4) == Outcome.CACHED
