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
IN_FLIGHT = 2
"""The moments that a call's copy to the host takes, or back: a gap and the call next to it."""

_OFFLOADING = "offloaded_bytes", "host_bytes"
_AMOUNTS = "forward_bytes", "saved_bytes", "backward_bytes", "costs", *_OFFLOADING
_LENGTHS = {
    "moment": ("rooms",),
    "call": ("call_graphs", "forward_moments", "backward_moments"),
    "option": ("graphs", *_AMOUNTS, "ready"),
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
    offloaded_bytes: Column
    host_bytes: Column
    host_limit_bytes: int

    @classmethod
    def of(cls, host_limit_bytes: int = 0, **columns: Any) -> "StepProblem":
        for name in _OFFLOADING:
            if not len(columns.get(name, ())):
                columns[name] = np.zeros(len(columns["graphs"]), np.int64)
        checked = {name: column(name, columns[name], signed=name == "rooms") for name in COLUMNS}
        problem = cls(**checked, host_limit_bytes=min(host_limit_bytes, MAX_AMOUNT))
        check_lengths(problem, _LENGTHS, MAX_ENTRIES)
        if len(problem.graphs) * len(problem.rooms) > MAX_CELLS:
            raise LimitExceeded(f"options times moments are past the limit of {MAX_CELLS}")
        for name in ("rooms", *_AMOUNTS):
            values = getattr(problem, name)
            require(name, (values >= -MAX_AMOUNT) & (values <= MAX_AMOUNT), "is past 2**48")
        require("call_graphs", np.isin(problem.call_graphs, problem.graphs), "has no option")
        starts, ends = problem.forward_moments, problem.backward_moments
        require("backward_moments", (starts < ends) & (ends <= len(problem.rooms)), "is misplaced")
        return problem

    @property
    def offloads(self) -> bool:
        return bool(self.offloaded_bytes.any() or self.host_bytes.any())

    def usage(self, options: Column, calls: Column | slice = slice(None)) -> Column:
        """What these calls hold at each moment, with an option for each."""
        starts, ends = self.forward_moments[calls], self.backward_moments[calls]
        held = np.zeros(len(self.rooms) + 1, np.int64)
        np.add.at(held, starts + 1, self.saved_bytes[options])
        np.subtract.at(held, ends, self.saved_bytes[options])
        if (away := self.offloaded_bytes[options] * (ends - starts > 2 * IN_FLIGHT + 1)).any():
            np.subtract.at(held, np.minimum(starts + 1 + IN_FLIGHT, ends), away)
            np.add.at(held, ends - IN_FLIGHT, away)
        held = np.cumsum(held)
        np.add.at(held, starts, self.forward_bytes[options])
        np.add.at(held, ends, self.backward_bytes[options])
        return held[:-1]

    def overrun(self, options: Column) -> int:
        """Of the device at its fullest, or of the host."""
        return int((self.usage(options) - self.rooms).max(initial=self.host_overrun(options)))

    def host_overrun(self, options: Column) -> int:
        return max(int(self.host_bytes[options].sum()) - self.host_limit_bytes, 0)


COLUMNS = tuple(each.name for each in fields(StepProblem))[:-1]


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
