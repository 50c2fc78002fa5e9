"""The definition of the peak, on a step small enough to work out by hand, and bad graphs."""

import pytest

from haversack_solver.errors import BadPlan, InvalidProblem, LimitExceeded
from haversack_solver.peak.plan import Selection, checked_timeline
from haversack_solver.peak.problem import Graph, GraphProblem
from haversack_solver.peak.timeline import simulate
from haversack_solver.stats import Stats

# Forward makes a, b from a, and the loss from b. Backward makes g from b, then the gradient from g
# and a.
A, B = 0, 1
CHAIN = {
    "forward_operations": 3,
    "flops": [7000, 500, 0, 0, 0],
    "moved_bytes": [3, 4, 0, 0, 0],
    "scratch_bytes": [0] * 5,
    "sizes": [100, 20, 1, 300, 4],
    "producers": [0, 1, 2, 3, 4],
    "readers": [1, 2, 3, 4, 4],
    "read_tensors": [A, B, B, A, 3],
    "outputs": [2, 4],
}
STORED_IF_RERUN = {"fused": [B], "fused_differently": [B]}
# g overwrites b. But b cannot overwrite a, which is saved.
IN_PLACE = {"sizes": [100, 100, 1, 100, 4], "in_place": [1, 3]}
CORRECTED = {"corrections": [0, 0, 0, -50, 7]}


@pytest.mark.parametrize(
    ("change", "saved", "operations", "live", "cost"),
    [
        ({}, [A, B], [0, 1, 2, 3, 4], [100, 120, 121, 421, 405], 0),
        ({}, [B], [0, 1, 2, 3, 0, 4], [100, 120, 21, 321, 401, 405], 7031),
        ({}, [], [0, 1, 2, 0, 1, 3, 4], [100, 120, 21, 101, 121, 421, 405], 7031 + 541),
        ({"must_save": [A]}, [B], [0, 1, 2, 3, 4], [100, 120, 121, 421, 405], 0),
        ({"never_save": [A]}, [A, B], [0, 1, 2, 3, 0, 4], [100, 120, 21, 321, 401, 405], 7031),
        ({"scratch_bytes": [0, 9, 0, 0, 0]}, [A, B], [0, 1, 2, 3, 4], [100, 129, 121, 421, 405], 0),
        ({"fused": [B]}, [A], [0, 1, 2, 1, 3, 4], [100, 100, 101, 101, 401, 405], 541),
        ({"fused": [B]}, [A, B], [0, 1, 2, 3, 4], [100, 120, 121, 421, 405], 400),
        ({"costs": [9, 8, 0, 0, 0]}, [B], [0, 1, 2, 3, 0, 4], [100, 120, 21, 321, 401, 405], 10),
        ({"save_costs": [5, 6, 0, 0, 0]}, [A, B], [0, 1, 2, 3, 4], [100, 120, 121, 421, 405], 11),
        ({"fused_differently": [B]}, [A], [0, 1, 2, 1, 3, 4], [100, 120, 121, 101, 401, 405], 541),
        (STORED_IF_RERUN, [A], [0, 1, 2, 1, 3, 4], [100, 100, 101, 121, 421, 405], 541),
        (IN_PLACE, [A, B], [0, 1, 2, 3, 4], [100, 200, 201, 201, 205], 0),
        (CORRECTED, [B], [0, 1, 2, 3, 0, 4], [100, 120, 21, 271, 408, 412], 7031),
    ],
)
def test_live_memory_and_cost(change, saved, operations, live, cost):
    timeline = simulate(Graph.of(**CHAIN | change), saved)
    assert (timeline.operations, timeline.live_bytes, timeline.cost) == (operations, live, cost)


@pytest.mark.parametrize(
    ("saved", "peak", "fits", "message"),
    [
        ((A, B), 405, True, "its peak is 421"),
        ((A, B), 421, True, "fits disagrees"),
        ((B, 3), 405, True, "not what the backward pass reads"),
        ((B, 99), 405, True, "not what the backward pass reads"),
    ],
)
def test_a_false_claim_is_caught(saved, peak, fits, message):
    problem = GraphProblem.of(Graph.of(**CHAIN), 410)
    with pytest.raises(BadPlan, match=message):
        checked_timeline(problem, Selection(saved, peak, fits, 0, 0, False, Stats("peak", 0, 0)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"read_tensors": [B, B, B, A, 3]}, r"read_tensors\[0\] .* cycle"),
        ({"read_tensors": [A, B, B, A, 5]}, r"read_tensors\[4\] is not a tensor"),
        ({"readers": [1, 2, 3, 4, 5]}, r"readers\[4\] is not an operation"),
        ({"producers": [1, 0, 2, 3, 4]}, r"producers\[1\] is out of order"),
        ({"sizes": [100, -20, 1, 300, 4]}, r"sizes\[1\] is negative"),
        ({"sizes": [1, 2**55, 1, 1, 1]}, r"sizes\[1\] takes the total past"),
        ({"flops": [2**63 - 1] * 5}, r"flops\[0\] takes the total past"),
        ({"sizes": [0.5] * 5}, "sizes must be a list of 64-bit integers"),
        ({"flops": [1]}, "flops has 1 entries, but moved_bytes has 5"),
        ({"forward_operations": 6}, "forward_operations is past"),
        ({"must_save": [3]}, r"must_save\[0\] is not a forward tensor"),
        ({"must_save": [A], "never_save": [A]}, "also in must_save"),
        ({"fused": [4]}, "also in outputs"),
        ({"costs": [1]}, "flops has 5 entries, but costs has 1"),
        ({"save_costs": [2**61] * 5}, r"save_costs\[1\] takes the total past"),
        ({"fused_differently": [3]}, r"fused_differently\[0\] is not a forward tensor"),
        ({"in_place": [5]}, r"in_place\[0\] has no result"),
        ({"corrections": [-(2**63), 0, 0, 0, 0]}, r"corrections\[0\] is not within"),
        ({"corrections": [0, 0, 0, 0, -1]}, "last of the corrections is negative"),
    ],
)
def test_a_bad_graph_is_refused_by_field(change, message):
    with pytest.raises(InvalidProblem, match=message):
        Graph.of(**CHAIN | change)


def test_a_graph_past_the_limit_is_refused():
    with pytest.raises(LimitExceeded, match="limit is 200000"):
        Graph.of(0, flops=[0] * 200_001)
