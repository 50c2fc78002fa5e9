"""A finished solve, in the form that is shared, cached and sent."""

from dataclasses import dataclass

from haversack_solver.stats import Stats


@dataclass(frozen=True, slots=True)
class Answer:
    reply: bytes
    size: int
    """Items or nodes in the problem."""
    unproven: bool
    gap: float | None
    stats: Stats
