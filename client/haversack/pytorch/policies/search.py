"""Finds the cheapest form and plan of a graph that really fits a limit.

The cost model ranks the forms, which is quick. The best one is then checked against the backend's
own code, which takes about as long as compiling it. So the next form is checked only if the
first has missed the limit, and the cost model promises clearly less for it.

`Trials` ranks and checks for one kind of graph: `training` and `forward_only` have one each.
A graph may be searched several times, such as without offloading and then with it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from haversack.offers import Offer

FormT = TypeVar("FormT")
PlanT = TypeVar("PlanT")


@dataclass(frozen=True)
class CheckedPlan(Generic[PlanT]):
    """A plan, with the figures that a search compares."""

    plan: PlanT
    need_bytes: int
    """The lowest limit that it keeps to."""
    step_bytes: int
    """What all the graph's calls hold together. If no plan fits, the lowest by this is taken."""
    cost: int
    """As in `Offer`."""


class Trials(Protocol[FormT, PlanT]):
    max_forms: int
    """A search ends after checking so many forms. One that is unusable does not count."""

    def offers(self) -> list[Offer[FormT]]:
        """The forms that may be checked, as `offers.ranked` orders them by what is known so far."""

    def check(self, form: FormT) -> list[CheckedPlan[PlanT]]:
        """The plans that were tried. None at all if the form turns out to be unusable."""

    def is_worth_checking(self, promised_bytes: int, reached_bytes: int) -> bool:
        """Whether to check a form that promises one need, when a check has reached the other."""


def search(trials: Trials[FormT, PlanT], limit_bytes: int) -> CheckedPlan[PlanT]:
    """The cheapest fitting plan of the first form that has one. If none fits, the lowest plan.

    Of two plans that cost the same, the one that was checked first wins.
    """
    tried_forms: list[FormT] = []
    checked: list[CheckedPlan[PlanT]] = []
    usable_forms = 0
    while usable_forms < trials.max_forms:
        offers = [offer for offer in trials.offers() if offer.form not in tried_forms]
        if checked:
            reached_bytes = min(each.need_bytes for each in checked)
            offers = [
                offer
                for offer in offers
                if trials.is_worth_checking(offer.peak_bytes, reached_bytes)
            ]
        if not offers:
            break

        form = offers[0].form
        tried_forms.append(form)
        plans = trials.check(form)
        if plans:
            usable_forms += 1
        checked += plans
        fitting = [each for each in checked if each.need_bytes <= limit_bytes]
        if fitting:
            return min(fitting, key=lambda each: each.cost)
    return min(checked, key=lambda each: (each.step_bytes, each.cost))
