"""What one search for a graph's plan is to achieve, and what it has found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from haversack.pytorch.offload.host import HostPool
from haversack.pytorch.policies.candidates import Candidate, TrainingForm
from haversack.pytorch.policies.forms import NEVER_ENOUGH, Enough
from haversack.pytorch.policies.limit import CallLimit


@dataclass(frozen=True)
class OffloadRule:
    """When a search turns to the host, and for which peak."""

    host: HostPool
    above_bytes: int
    """Nothing is offloaded if a plan on the device needs at most this. 0 tries no such plan."""
    peak_bytes: int
    """The limit for a plan that offloads."""


@dataclass(frozen=True)
class Goal:
    """The cheapest plan within `limit`, or else the lowest."""

    limit: CallLimit
    calls: int = 1
    """How many calls of the graph share the device and the host."""
    offload: OffloadRule | None = None
    """None forbids offloading."""

    # Leaving room, which may spare a compilation when the job needs more later.
    leaner_limits: Sequence[CallLimit] = ()
    """From the leanest on. The solver aims at the first that costs little more than `limit`."""
    max_extra_cost: int = 0
    """How much more that may be."""

    # What is known beforehand.
    cost_model_error: int = 0
    """The thousandths by which a plan is expected to hold more than the cost model says."""
    starts: Mapping[TrainingForm, Sequence[int]] = field(default_factory=dict)
    """For some forms, the saved tensors of a good plan for the solver to start from."""
    min_need_bytes: int = 0
    """An earlier search has shown that no plan on the device needs less."""

    # Ending early, since each check takes about as long as a compilation.
    enough: Enough = NEVER_ENOUGH
    low_enough_bytes: int = 0
    """If the lowest plan is sought, one within this need is not worth another check."""
    takes_first_fit: bool = False
    """Whether the first plan that fits is good enough, even if it leaves some room unused."""
    trusts_cost_model: bool = False
    """Whether PyTorch's own plan goes unchecked, if the cost model says that it does not fit."""


@dataclass(frozen=True)
class Found:
    """The answer to a goal."""

    candidate: Candidate
    limit_bytes: int = 0
    """The limit that it was chosen for, or 0 if there was none."""
    cost_model_error: int = 0
    """The thousandths by which a plan held more than the cost model said, before any correction."""
    is_forecast: bool = False
    """As in `PlanOption`."""
    depends_on_host: bool = False
    """Whether the plan follows from how much of the host's memory was free."""
    is_final: bool = True
    """False if a run with more of the host's memory might fit, where this one does not."""


@dataclass(frozen=True)
class NotFound:
    """The answer of a search that gives up, rather than settle for a plan that does not fit."""

    min_need_bytes: int = 0
    """As in `Goal`, for the search that follows."""
