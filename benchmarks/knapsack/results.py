"""One measurement, and the file that keeps them between runs."""

import csv
from dataclasses import dataclass
from pathlib import Path

from benchmarks import journal

FINISHED, TOO_SLOW, TOO_LARGE, FAILED = "finished", "too slow", "too large", "failed"


@dataclass(frozen=True)
class Result:
    suite: str
    case: str
    solver: str
    outcome: str = FINISHED
    seconds: float = 0.0
    solving_seconds: float = 0.0
    """Haversack's `stats.seconds`, which leaves out reading the lists and building the plan."""
    peak_bytes: int = 0
    """The growth of resident memory."""
    value: int = 0
    """The runtime saved."""
    excess: int = 0
    """Memory over the budget."""
    bound: int | None = None
    """Haversack's `upper_bound`."""
    optimum: int | None = None
    """The published optimum, if there is one."""


def load(path: Path) -> list[Result]:
    """The latest result for each case and solver."""
    results = (Result(**row) for row in journal.rows(path))
    return list({(each.suite, each.case, each.solver): each for each in results}.values())


def load_combo(path: Path) -> dict[str, float | None]:
    """COMBO's seconds on each instance in a tab-separated file, or None where it timed out."""
    with path.open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["solver"] == "combo"]
    return {r["instance"]: float(r["cpu_ms"]) / 1e3 if r["verdict"] == "ok" else None for r in rows}
