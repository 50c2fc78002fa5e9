"""A validated step as plain arrays: its moments, its graph calls, and each graph's options."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from haversack_solver.columns import Column, check_lengths, column, require
from haversack_solver.errors import BadPlan, LimitExceeded
from haversack_solver.stats import Stats

METHOD = "step"
MAX_ENTRIES = {"moment": 40_000, "call": 10_000, "option": 40_000}
MAX_CELLS = 50_000_000
"""Options times moments."""
MAX_AMOUNT = 2**48

_LENGTHS = {
    "moment": ("rooms",),
    "call": ("call_graphs", "forward_moments", "backward_moments"),
    "option": ("graphs", "forward_bytes", "saved_bytes", "backward_bytes", "costs", "ready"),
}


@dataclass(frozen=True, eq=False)
class StepProblem:
    """Build one with `StepProblem.of`. solver.proto describes the fields."""

    rooms: Column
    call_graphs: Column
    forward_moments: Column
    backward_moments: Column
    graphs: Column
    forward_bytes: Column
    saved_bytes: Column
    backward_bytes: Column
    costs: Column
    ready: Column

    @classmethod
    def of(cls, **columns: Any) -> "StepProblem":
        problem = cls(*(column(name, columns[name], signed=name == "rooms") for name in COLUMNS))
        check_lengths(problem, _LENGTHS, MAX_ENTRIES)
        if len(problem.graphs) * len(problem.rooms) > MAX_CELLS:
            raise LimitExceeded(f"options times moments are past the limit of {MAX_CELLS}")
        for name in ("rooms", "forward_bytes", "saved_bytes", "backward_bytes", "costs"):
            values = getattr(problem, name)
            require(name, (values >= -MAX_AMOUNT) & (values <= MAX_AMOUNT), "is past 2**48")
        require("call_graphs", np.isin(problem.call_graphs, problem.graphs), "has no option")
        starts, ends = problem.forward_moments, problem.backward_moments
        require("backward_moments", (starts < ends) & (ends <= len(problem.rooms)), "is misplaced")
        return problem

    def usage(self, options: Column, calls: Column | slice = slice(None)) -> Column:
        """What these calls hold at each moment, with an option for each."""
        starts, ends = self.forward_moments[calls], self.backward_moments[calls]
        held = np.zeros(len(self.rooms) + 1, np.int64)
        np.add.at(held, starts + 1, self.saved_bytes[options])
        np.subtract.at(held, ends, self.saved_bytes[options])
        held = np.cumsum(held)
        np.add.at(held, starts, self.forward_bytes[options])
        np.add.at(held, ends, self.backward_bytes[options])
        return held[:-1]

    def overrun(self, options: Column) -> int:
        return int((self.usage(options) - self.rooms).max(initial=0))


COLUMNS = tuple(each.name for each in fields(StepProblem))


@dataclass(frozen=True)
class Allocation:
    options: tuple[int, ...]
    """One for each call."""
    fits: bool
    stats: Stats = field(compare=False)


def check(problem: StepProblem, allocation: Allocation) -> None:
    """Raise `BadPlan` unless all that it claims is true."""
    options = np.array(allocation.options, np.int64)
    if len(options) != len(problem.call_graphs) or (options >= len(problem.graphs)).any():
        raise BadPlan("it does not give each call an option")
    if (problem.graphs[options] != problem.call_graphs).any():
        raise BadPlan("a call has the option of another graph")
    new = np.unique(options[problem.ready[options] == 0])
    if len(np.unique(problem.graphs[new])) < len(new):
        raise BadPlan("a graph has two options that are not ready")
    if allocation.fits != (problem.overrun(options) == 0):
        raise BadPlan("fits disagrees with what the calls hold")
