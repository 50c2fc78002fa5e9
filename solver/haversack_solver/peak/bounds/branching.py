"""Raises a bound by cases: an operation that a blend reruns in part is rerun, or it is not.

This counts where a few large tensors decide, as a language model's logits or a convolutional
network's first layers do. The case with the lowest bound is split next.
"""

import heapq
from collections.abc import Callable
from itertools import count

import numpy as np

from haversack_solver.peak.bounds.cuts import Cuts
from haversack_solver.peak.bounds.pricing import WHOLE, Blend, blend


def branched(cuts: Cuts, room: int, root: Blend, until: int, goal: Callable[[Blend], int]) -> int:
    """A bound of at least the root's. `goal` sees each blend, and says what bound is enough."""
    order, enough = count(), goal(root)
    cases: list[tuple[int, int, dict[int, bool], Blend]] = [(root.bound, next(order), {}, root)]
    while cases[0][0] < enough and cuts.work < until and len(cases) < cuts.most_kept // 2:
        bound, _, assumed, parent = cases[0]
        if (operation := _most_in_doubt(cuts, parent)) is None:
            break
        heapq.heappop(cases)
        for is_rerun in (False, True):
            cuts.assume(case := assumed | {operation: is_rerun})
            child = blend(cuts, room, enough, until, parent)
            enough = goal(child)
            heapq.heappush(cases, (max(child.bound, bound), next(order), case, child))
    cuts.assume({})
    return cases[0][0]


def _most_in_doubt(cuts: Cuts, parent: Blend) -> int | None:
    operations = cuts.units.forward.operations
    share = np.sum([cut.reruns * share for cut, share in parent.shares.items()], axis=0)
    doubt = np.minimum(share, sum(parent.shares.values()) - share) * 1024 // WHOLE
    weights = doubt * (operations["cost"] + sum(parent.prices.values()) * operations["made"] >> 12)
    return int(weights.argmax()) if weights.any() else None
