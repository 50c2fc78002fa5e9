"""A block's options at other sizes, from what it saved at a few."""

import math

import pytest

from haversack.step.assignment import Assignment
from haversack.step.blocks import BlockFigures, Sample
from haversack.step.profile import AS_WRITTEN, CHECKPOINTED, Call, Microbatch, Profile, Size
from haversack_solver.step import allocate
from haversack_solver.workspace import Workspace

WIDTH = 64


def size(rows, length):
    return Size(4 * rows * length * WIDTH, (rows, length, WIDTH))


def attention(rows, length):
    """Its activations, its scores, and a cast weight."""
    saved = *[4 * rows * length * WIDTH] * 6, 32 * rows * length**2, 2 * WIDTH**2
    places = tuple((number + 1) / len(saved) for number in range(len(saved)))
    return Sample(size(rows, length), saved, places, copied=saved[0], flops=1000, cost=1000)


def held(figures, request, at):
    graph = figures.profile(at)
    return graph.held(graph.option_for(request), at)


def test_a_size_is_explained_only_by_samples_that_differ_in_the_same_way():
    figures = BlockFigures("block")
    assert not figures.explains(size(8, 64))
    figures.add(attention(8, 64))
    assert [figures.explains(size(8, length)) for length in (64, 48)] == [True, False]
    figures.add(attention(8, 100))
    explained = [figures.explains(size(*dims)) for dims in [(8, 48), (8, 140), (8, 200), (4, 64)]]
    assert explained == [True, True, False, False]


@pytest.mark.parametrize("dims", [(2, 20), (8, 140), (16, 64)])
def test_each_tensor_grows_by_its_own_powers(dims):
    figures = BlockFigures("block")
    for seen in (8, 64), (8, 100), (5, 64):
        figures.add(attention(*seen))
    real = attention(*dims)
    assert held(figures, AS_WRITTEN, real.size).saved == pytest.approx(sum(real.saved), abs=4)
    assert held(figures, CHECKPOINTED, real.size).saved == pytest.approx(real.copied, abs=4)


def test_tensors_that_follow_no_power_are_never_underestimated():
    figures = BlockFigures("experts")
    samples = [
        Sample(size(8, n), (1000 * math.isqrt(n),) * count, (1,) * count)
        for n, count in [(64, 3), (100, 4), (25, 5)]
    ]
    for sample in samples:
        figures.add(sample)
    assert all(held(figures, AS_WRITTEN, s.size).saved >= sum(s.saved) - 4 for s in samples)


def test_partial_checkpoints_hold_more_and_cost_less():
    figures = BlockFigures("block")
    figures.add(attention(8, 4))
    options = figures.profile(size(8, 4)).options
    assert len({option.held.saved for option in options}) >= 4
    assert [o.held.saved for o in options[:-1]] == sorted(o.held.saved for o in options[:-1])
    assert [o.cost for o in options] == sorted((o.cost for o in options), reverse=True)


def test_only_the_room_that_whole_blocks_leave_goes_to_a_part():
    figures, at = BlockFigures("block"), size(8, 4)
    figures.add(sample := attention(8, 4))
    profile = Profile(graphs={"block": figures.profile(at)})
    calls = tuple(Call("block", at, 2 * n + 1, 31 - 2 * n) for n in range(8))
    best = Assignment.best(
        profile,
        Microbatch(calls, (0,) * 33),
        limit := int(5.9 * sum(sample.saved)),
        lambda problem: allocate.solve(problem, Workspace()),
        (),
    )
    assert sum(map(profile.graphs["block"].is_part, best.options)) == 1
    assert limit - 0.3 * sum(sample.saved) < best.peak_bytes <= limit
