"""What is measured: the cases of each suite, its solvers and their time."""

import dataclasses
import itertools
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.knapsack.solvers import AUTO, HIRSCHBERG, PEERS
from tests import instances
from tests.instances import Case

PAPER_SIZES = ((100, 140_000_000), (500, 200_000_000), (1000, 300_000_000), (2000, 380_000_000))
GROWTH_ITEMS = (10**4, 10**5, 10**6)
GROWTH_SIZES = (10**4, 10**7)
CORRELATED = ("strongly-correlated", "almost-strongly-correlated")
CORRELATED_SIZES = ((200, 10**7), (1500, 10**4), (1500, 10**6), (10_000, 10**5))
_PYTORCH_CELLS_PER_UNIT = 10_000


class Suite(NamedTuple):
    cases: Callable[[Path | None], list[Case]]
    """Takes the folder of public instances."""
    solvers: tuple[str, ...] = (AUTO, *PEERS)
    peer_seconds: float = 5
    own_seconds: float = 120


def _paper(*sizes: tuple[int, int], seeds: int = 1) -> list[Case]:
    """In units that make PyTorch's table exactly W + 1 cells wide."""
    cases = (instances.paper_problem(*size, seed) for size in sizes for seed in range(seeds))
    return [dataclasses.replace(case, bytes_per_unit=_PYTORCH_CELLS_PER_UNIT) for case in cases]


def _public(folder: Path | None, *, jooken: bool) -> list[Case]:
    cases = []
    for path in sorted(folder.glob("*.json")) if folder else []:
        if path.stem.startswith("jooken") == jooken:
            data = json.loads(path.read_text())
            (case,) = data["cases"]
            columns = data["memory"], data["runtime"]
            cases.append(Case(path.stem, *columns, case["budget"], case["optimum"]))
    return cases


def _growth() -> list[Case]:
    sizes = itertools.product(GROWTH_ITEMS, GROWTH_SIZES)
    return [instances.pisinger_problem("uncorrelated", n, largest, 0.5) for n, largest in sizes]


def _correlated() -> list[Case]:
    """The two families take turns, so that a change in the machine's speed affects both."""
    return [
        instances.pisinger_problem(family, n, largest, (seed + 0.5) / 20, seed)
        for n, largest in CORRELATED_SIZES
        for seed in range(20)
        for family in CORRELATED
    ]


def _generated_classical() -> list[Case]:
    sizes = ((200, 10**7), (1000, 10**5), (2000, 10**4), (10_000, 1000))
    return [
        instances.pisinger_problem(family, n, largest, share, seed)
        for family in instances.PISINGER
        for n, largest in sizes
        for seed, share in enumerate((0.3, 0.7))
        # The last four families are published with sizes up to 1,000 only.
        for largest in [largest if family in instances.PISINGER[:-4] else 1000]
    ]


def _generated_jooken() -> list[Case]:
    """A sample of the published grid of parameters."""
    grid: list[tuple[Any, ...]] = [
        (400, 600, 800, 1000, 1200),
        (10**6, 10**8, 10**10),
        (2, 6, 10, 14),
        (0.1, 0.2, 0.3),
        (0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1),
        (100, 200, 300),
    ]
    sample = random.Random(0).sample(list(itertools.product(*grid)), 60)
    return [instances.jooken_problem(*parameters) for parameters in sample]


SUITES = {
    "paper": Suite(lambda _: _paper(*PAPER_SIZES, seeds=3)),
    "hirschberg": Suite(
        lambda _: _paper((100, 38_000_000), (100, 380_000_000)),
        (HIRSCHBERG, AUTO, "torch-hirschberg", "torch-dp"),
        peer_seconds=300,
    ),
    "largest": Suite(lambda _: _paper(PAPER_SIZES[-1]), (HIRSCHBERG, AUTO), own_seconds=900),
    "models": Suite(lambda _: instances.cases("models"), peer_seconds=1),
    "ties": Suite(lambda _: instances.cases("ties"), peer_seconds=2),
    "classical": Suite(lambda folder: _public(folder, jooken=False), peer_seconds=2),
    "jooken": Suite(lambda folder: _public(folder, jooken=True), peer_seconds=2),
    "generated-classical": Suite(lambda _: _generated_classical(), (AUTO,), own_seconds=5),
    "generated-jooken": Suite(lambda _: _generated_jooken(), (AUTO,), own_seconds=5),
    "correlated": Suite(lambda _: _correlated(), (AUTO,)),
    "growth": Suite(lambda _: _growth(), (AUTO,)),
}
