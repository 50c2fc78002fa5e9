"""Any row-wise part that is cut into chunks gives the results and gradients of the whole one."""

import pytest
import torch

import haversack
from tests.pytorch.losses import step
from tests.pytorch.rowwise import LAYERS, LOSSES, NEAR_MISSES, Parts, batch, entropy, layer
from tests.pytorch.steps import error

pytestmark = pytest.mark.filterwarnings(
    "error::haversack.HaversackWarning",
    "ignore:graph .* (is only a part|has dynamic shapes)",
)

ROUNDING = 1e-5


def cases(names, quick=(), under_inductor=()):
    slow = pytest.mark.slow
    return [
        *(pytest.param(n, "aot_eager", marks=() if n in quick else slow) for n in names),
        *(pytest.param(n, "inductor", marks=slow) for n in under_inductor),
    ]


@pytest.fixture(autouse=True)
def _four_chunks(monkeypatch):
    monkeypatch.setattr("haversack.pytorch.rewrites.rowwise.rewrite.CHUNKS", (4,))


def steps(model, backend, lengths, dynamic=False):
    torch.compiler.reset()
    run = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    torch.manual_seed(1)
    return [each for length in lengths for each in step(model, run, batch(length))]


def planned(function, backend="aot_eager", lengths=(131,), dynamic=False, **settings):
    model = Parts(function)
    with haversack.register(**{"peak": "min"} | settings) as registration:
        found = steps(model, backend, lengths, dynamic)
    if backend == "inductor" and function is not LAYERS["dropout"]:
        backend = "aot_eager"  # It is quicker.
    for ours, theirs in zip(found, steps(model, backend, lengths), strict=True):
        assert ours.equal(theirs) or error(ours, theirs) < ROUNDING
    [plan] = registration.plans
    return plan


@pytest.mark.parametrize(
    ("name", "backend"), cases(LAYERS, ["gated"], ["gated", "adapters", "dropout", "norm inside"])
)
def test_layers(name, backend):
    plan = planned(LAYERS[name], backend)
    parts = "2 row-wise parts" if name == "twice" else "a row-wise part"
    assert (plan.loss_chunks, plan.rewrites) == (0, (f"computes {parts} in 4 chunks",))


@pytest.mark.parametrize(
    ("name", "backend"),
    cases(LOSSES, ["distillation"], ["dpo", "symmetric", "indexed", "einsum", "sequence first"]),
)
def test_losses(name, backend):
    assert planned(LOSSES[name], backend).loss_chunks == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "backend"),
    [
        (LAYERS["sequence first"], "aot_eager"),
        (LAYERS["adapters"], "inductor"),
        (LOSSES["several heads"], "aot_eager"),
        (LOSSES["symmetric"], "aot_eager"),
        (LOSSES["contrastive"], "inductor"),
    ],
)
def test_one_graph_serves_other_lengths(function, backend):
    shortest = 7 if backend == "aot_eager" else 70  # Inductor's own guards refuse fewer.
    plan = planned(function, backend, (131, 200, shortest), dynamic=True)
    assert plan.loss_chunks or plan.rewrites


@pytest.mark.parametrize(("name", "backend"), cases(NEAR_MISSES, ["neighbours"]))
def test_rows_that_depend_on_each_other(name, backend):
    change, is_total = NEAR_MISSES[name], name.endswith("of all")
    assert not planned(layer(lambda m, x: m.down(change(m.up(x)).sin())), backend).rewrites
    plan = planned(lambda m, h, y: entropy(change(m.heads[0](h)), y), backend)
    assert plan.loss_chunks == (4 if is_total else 0)


def both(m, h, y):
    return entropy(m.heads[0](h + LAYERS["gated"](m, h, y)), y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (True, True)),
        ({"chunk_loss": False}, (False, None)),
        ({"chunk": False}, (False, False)),
        ({"peak": "70%"}, (True, False)),
        ({"peak": "100%"}, (False, False)),
    ],
)
def test_only_what_is_needed_and_allowed_is_cut(settings, expected):
    plan = planned(both, **settings)
    assert bool(plan.loss_chunks) == expected[0]
    assert expected[1] in (None, bool(plan.rewrites))


@pytest.mark.slow
def test_a_layer_is_cut_although_losses_are_spared():
    assert planned(LAYERS["plain"], chunk_loss=False).rewrites
