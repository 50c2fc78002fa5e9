"""A planned step of a random model is the unplanned step, at any limit.

`make fuzz-models` runs many more, and from another seed each time.
"""

import os

import pytest
import torch

import haversack
from haversack.pytorch import Outcome
from tests.pytorch import random_models
from tests.pytorch.steps import error

FIRST = int(os.environ.get("FUZZ_SEED", "10"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("FUZZ_MODELS", "50")))

pytestmark = pytest.mark.filterwarnings("ignore::haversack.HaversackWarning")


def compare(seed, backend):
    """Returns whether the plan recomputes any flops."""
    try:
        expected = random_models.step(seed, backend)
    except Exception as failure:
        pytest.skip(f"PyTorch cannot run this model: {failure!r:.100}")
    with haversack.register(**random_models.limit(seed)) as registration:
        actual = random_models.step(seed, backend)
    assert registration.graphs
    assert Outcome.NOT_PLANNED not in {graph.outcome for graph in registration.graphs}
    torch.testing.assert_close(actual.loss, expected.loss, rtol=expected.rounding, atol=0)
    assert error(actual.gradients, expected.gradients) < expected.rounding
    torch.testing.assert_close(actual.buffers, expected.buffers)
    assert actual.generator.equal(expected.generator)
    assert actual.calls == expected.calls
    return any(graph.recomputed_share for graph in registration.graphs)


def test_a_few_models_of_which_most_recompute():
    assert sum(compare(seed, "aot_eager") for seed in range(10)) > 5


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_many_models(seed):
    compare(seed, "aot_eager" if seed % 25 else "inductor")
