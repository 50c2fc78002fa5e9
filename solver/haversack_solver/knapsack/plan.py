"""The answer to a knapsack problem, and the check that every answer passes before it is used."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haversack_solver.errors import BadPlan
from haversack_solver.knapsack.problem import FEW_ITEMS, TOLERANCE, Problem
from haversack_solver.stats import Stats

BYTES_PER_ITEM = 32 + 8 + 10
"""A plan holds an int object and a tuple slot for each item. Building it takes two more arrays."""
_BATCH = 1 << 15
_PYTHONS_OWN = 256
"""Python keeps an object for each integer up to this."""


@dataclass(frozen=True)
class Plan:
    """Which items to save and which to recompute."""

    saved: tuple[int, ...]
    """Indices of the items to keep, ascending."""
    recomputed: tuple[int, ...]
    """Indices of all the other items, ascending."""
    memory_used: int | float
    """The saved items' total memory, in the caller's units."""
    runtime_saved: int | float
    """The saved items' total runtime, in the caller's units."""
    optimal: bool
    """Whether it is proven that no plan within the budget saves more runtime."""
    upper_bound: int | float
    """No plan within the budget saves more runtime than this."""
    stats: Stats = field(compare=False)


def checked_plan(
    problem: Problem,
    saved: Sequence[int] | NDArray[Any],
    *,
    optimal: bool,
    upper_bound: int | float,
    stats: Stats,
    pause: Callable[[], None] | None = None,
) -> Plan:
    """The plan that saves `saved`. Raises `BadPlan` unless that is a valid answer to `problem`.

    On a large problem `pause` is called every few milliseconds, and may raise to stop the work.
    """
    indices = _indices(saved, len(problem.memory))
    runtime_saved = total(_runtimes(problem, indices), pause)
    memory_used = total(problem.memory[indices], pause)
    _check_fit(memory_used, problem.budget)
    bound = _bound(upper_bound, runtime_saved, optimal)
    is_saved = np.zeros(len(problem.memory), np.bool_)
    is_saved[indices] = True
    return Plan(
        saved=tuple(_numbers(indices, pause)),
        recomputed=tuple(_numbers((~is_saved).nonzero()[0], pause)),
        memory_used=memory_used,
        runtime_saved=runtime_saved,
        optimal=bool(optimal),
        upper_bound=bound,
        stats=stats,
    )


def proven_plan(
    problem: Problem, indices: NDArray[Any], found: Sequence[int], stats: Stats
) -> Plan:
    """`checked_plan` for a kernel that has listed the saved items and then the others.

    It has `found` the optimum, and from the columns the saved items' number, memory and runtime.
    """
    optimum, count, memory_used, runtime_saved = found
    _check_fit(memory_used, problem.budget)
    _check_bound(optimum, runtime_saved, optimal=True)
    if len(indices) > _PYTHONS_OWN:
        indices = _int_objects((len(indices) - 1).bit_length()).take(indices)
        saved, recomputed = indices[:count].tolist(), indices[count:].tolist()
    else:
        listed = indices.tolist()
        saved, recomputed = listed[:count], listed[count:]
    return Plan(tuple(saved), tuple(recomputed), memory_used, runtime_saved, True, optimum, stats)


@functools.cache
def _int_objects(bits: int) -> NDArray[Any]:
    """Indices for plans to share: making and freeing them takes longer than an easy solve.

    Only the shortcut's plans use them, so all sizes together hold about 5 MB.
    """
    return np.arange(1 << bits).astype(object)


def _check_fit(used: int | float, budget: int | float) -> None:
    if used > budget and (isinstance(used, int) or used - budget > budget * TOLERANCE):
        raise BadPlan(f"the plan uses {used} of memory, over the budget of {budget}")


def total(values: NDArray[Any], pause: Callable[[], None] | None) -> int | float:
    """The sum, correctly rounded: NumPy's float sum may differ from one CPU to the next."""
    if values.dtype.kind != "i":
        return math.fsum(_numbers(values, pause))
    return int(sum(values.tolist()) if len(values) <= FEW_ITEMS else values.sum())


def _numbers(array: NDArray[Any], pause: Callable[[], None] | None) -> Iterable[Any]:
    """The elements as Python numbers, in batches so that other threads get the GIL in between."""
    if len(array) <= _BATCH:
        whole: list[Any] = array.tolist()
        return whole

    def batches() -> Iterator[list[Any]]:
        for start in range(0, len(array), _BATCH):
            if pause is not None:
                pause()
            yield array[start : start + _BATCH].tolist()

    return chain.from_iterable(batches())


def _indices(saved: Sequence[int] | NDArray[Any], items: int) -> NDArray[Any]:
    indices = np.asarray(saved)
    if indices.size == 0:
        return np.empty(0, np.int64)
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise BadPlan("saved is not a list of item indices")
    if np.count_nonzero(indices[1:] <= indices[:-1]):
        raise BadPlan("saved is not strictly ascending")
    for index in (int(indices[0]), int(indices[-1])):
        if not 0 <= index < items:
            raise BadPlan(f"saved names item {index}, which is out of range for {items} items")
    return indices


def _runtimes(problem: Problem, indices: NDArray[Any]) -> NDArray[Any]:
    runtimes: NDArray[Any] = problem.runtime[indices]
    if np.count_nonzero(runtimes) < len(runtimes):
        raise BadPlan(f"the plan saves item {indices[runtimes.argmin()]}, which is worth nothing")
    return runtimes


def _bound(upper_bound: int | float, runtime_saved: int | float, optimal: bool) -> int | float:
    if not math.isfinite(upper_bound):
        raise BadPlan(f"upper_bound is {upper_bound}")
    bound = math.floor(upper_bound) if isinstance(runtime_saved, int) else float(upper_bound)
    _check_bound(bound, runtime_saved, optimal)
    return bound


def _check_bound(bound: int | float, runtime_saved: int | float, optimal: bool) -> None:
    if bound < runtime_saved:
        raise BadPlan(f"upper_bound is {bound}, below the {runtime_saved} that the plan saves")
    if optimal and bound != runtime_saved:
        raise BadPlan(f"the plan is called optimal, but saves {runtime_saved} of up to {bound}")
