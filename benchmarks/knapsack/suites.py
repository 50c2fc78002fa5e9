"""What is measured: the cases of each suite, its solvers and their time."""

import dataclasses
import itertools
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.knapsack.solvers import AUTO, EXACT_PEERS, HIRSCHBERG, PEERS
from tests import instances
from tests.instances import Case

PROOF_SECONDS = 5
_PAPERS_LARGEST = (2000, 380_000_000)
_GROWTH_ITEMS = (10**4, 10**5, 10**6)
_GROWTH_LARGEST = 10**7
_PYTORCH_CELLS_PER_UNIT = 10_000


class Suite(NamedTuple):
    cases: Callable[[Path | None], list[Case]]
    """Takes the folder of public instances."""
    solvers: tuple[str, ...] = (AUTO, *PEERS)
    peer_seconds: float = 0.5
    own_seconds: float = 120


def _paper(n: int, capacity: int, seeds: int = 1) -> list[Case]:
    """In units that make PyTorch's table exactly W + 1 cells wide."""
    cases = (instances.paper_problem(n, capacity, seed) for seed in range(seeds))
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
    problem = instances.pisinger_problem
    return [problem("uncorrelated", n, _GROWTH_LARGEST, 0.5) for n in _GROWTH_ITEMS]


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
    "models": Suite(lambda _: instances.cases("models")),
    "ties": Suite(lambda _: instances.cases("ties")),
    "classical": Suite(lambda folder: _public(folder, jooken=False)),
    "jooken": Suite(lambda folder: _public(folder, jooken=True)),
    "paper": Suite(lambda _: _paper(*_PAPERS_LARGEST, seeds=3), (AUTO, *EXACT_PEERS)),
    "generated-classical": Suite(
        lambda _: _generated_classical(), (AUTO,), own_seconds=PROOF_SECONDS
    ),
    "generated-jooken": Suite(lambda _: _generated_jooken(), (AUTO,), own_seconds=PROOF_SECONDS),
    "growth": Suite(lambda _: _growth(), (AUTO,)),
    "hirschberg": Suite(
        lambda _: _paper(100, 38_000_000),
        (HIRSCHBERG, AUTO, "torch-hirschberg", "torch-dp"),
        peer_seconds=300,
    ),
    "largest": Suite(lambda _: _paper(*_PAPERS_LARGEST), (HIRSCHBERG, AUTO), own_seconds=900),
}
COMPARED = ("models", "ties", "classical", "jooken")
"""The suites that every solver runs."""
