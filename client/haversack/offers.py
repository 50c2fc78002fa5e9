"""Which form of a graph to plan. A job's policies and the plans of a recording share this rule.

Each form offers its best plan for a limit. One that fits beats one that does not. Of those that
fit the cheaper wins, and of those that do not, the clearly lower one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

FormT = TypeVar("FormT")

# A further rewrite must lower the peak by this many percent, since it takes longer to run.
_MIN_GAIN_PERCENT = 2


@dataclass(frozen=True)
class Offer(Generic[FormT]):
    """A form's best plan for a limit."""

    form: FormT
    peak_bytes: int
    cost: int
    """Estimated picoseconds, to compare only among one graph's offers.

    For a training graph, it is the time that the form and its plan add. For a graph without
    gradients, it is the whole time. It is 0 in `Estimates` and in `pytorch.recording`, which rank
    the forms by their peaks alone.
    """


def is_better(new: Offer[FormT], old: Offer[FormT], limit: int) -> bool:
    """Whether `new` beats `old`. A tie keeps `old`, and a `limit` of 0 seeks the lowest."""
    if old.peak_bytes <= limit:
        return new.peak_bytes <= limit and new.cost < old.cost
    return new.peak_bytes <= limit or is_clearly_lower(new.peak_bytes, old.peak_bytes)


def is_clearly_lower(new_bytes: int, old_bytes: int) -> bool:
    return new_bytes <= old_bytes * (100 - _MIN_GAIN_PERCENT) // 100


def ranked(offers: Sequence[Offer[FormT]], limit: int) -> list[Offer[FormT]]:
    """The best, and then the others from the lowest peak up. The earlier offer wins a tie."""
    best = offers[0]
    for offer in offers:
        if is_better(offer, best, limit):
            best = offer
    others = (offer for offer in offers if offer is not best)
    return [best, *sorted(others, key=lambda offer: offer.peak_bytes)]
