"""Goes through the forms that the rewrites offer for a graph, for as long as they help.

Each rewrite offers choices from the mildest to the strongest, such as a loss in 4, 8 and 16 chunks.
The forms are built in that order, and each is planned on the cost model. The walk ends when one
fits and the next is no better. Milder variants of the best one are then tried, since it may rewrite
more than the limit needs.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from haversack.offers import Offer, is_better, ranked
from haversack.pytorch.compat.partition import Joint
from haversack.pytorch.rewrites.edits import REWRITES, Choices
from haversack.pytorch.rewrites.interface import Choice, RewriteContext, UnsupportedError
from haversack.settings import Settings

FormT = TypeVar("FormT")

# A part of a graph is worth rewriting only while it holds more than 1/20 of the peak.
_MIN_PART_DIVISOR = 20
# How often a milder form may take the best one's place.
_MAX_CHUNK_REDUCTIONS = 3


class Enough(NamedTuple):
    """The peaks at which the walk over the forms need not go lower."""

    for_any: int = 0
    """At or below this, no further choice is tried."""
    for_costly: int = 0
    """At or below this, no choice is tried that makes the graph noticeably slower."""


NEVER_ENOUGH = Enough()


class _Proposal(NamedTuple):
    """One rewrite's choice, on top of those of the rewrites before it."""

    choices: Choices
    """All of them, by the rewrites' names."""
    rewrite: str
    choice: Choice


class Forms(Generic[FormT]):
    """The forms of one graph, each built at most once."""

    def __init__(
        self, joint: Joint, for_inductor: bool, original: FormT, build: Callable[[Choices], FormT]
    ) -> None:
        """`build` makes the form for some choices, and may raise `UnsupportedError`."""
        self._joint = joint
        self._for_inductor = for_inductor
        self._original = original
        self._build = build
        self._built: dict[str, FormT | None] = {}
        self.failure: Exception | None = None
        """A fault in a rewrite, which leaves the graph's other forms usable."""

    @property
    def built(self) -> list[FormT]:
        return [self._original, *(form for form in self._built.values() if form is not None)]

    def first(self, settings: Settings, peak_bytes: int) -> FormT:
        """The mildest rewritten form of a graph with this peak, or else the original one."""
        for proposal in self._proposals(settings, lambda: peak_bytes):
            form = self._accept(proposal)
            if form is not None:
                return form
        return self._original

    def offers(
        self,
        settings: Settings,
        offer: Callable[[FormT], Offer[FormT]],
        limit: int,
        enough: Enough = NEVER_ENOUGH,
    ) -> list[Offer[FormT]]:
        """The offer of each form that is worth trying: the best, and then the lowest ones.

        Args:
            settings: Says which rewrites are allowed.
            offer: Plans one form.
            limit: The peak to fit, or 0 for the lowest.
            enough: Ends the walk early.
        """
        best = offer(self._original)
        offers = [best]
        best_proposal = None
        is_stalled = False

        for proposal in self._proposals(settings, lambda: ranked(offers, limit)[0].peak_bytes):
            choice = proposal.choice
            if best.peak_bytes <= enough.for_any or (is_stalled and best.peak_bytes <= limit):
                break
            if choice.is_costly and best.peak_bytes <= enough.for_costly:
                choice.is_refused = True
                continue
            if is_stalled and not choice.is_new:
                continue  # The peak is elsewhere, so more of the same cannot lower it.
            form = self._accept(proposal)
            if form is None:
                continue

            latest = offer(form)
            offers.append(latest)
            if is_better(latest, best, limit):
                best = latest
                best_proposal = proposal
                is_stalled = False
            else:
                # Try a second rewritten form even if the first has not helped.
                is_stalled = len(offers) > 2

        if best_proposal is not None and limit and best.peak_bytes <= limit:
            offers += self._milder_offers(best, best_proposal, offer, limit)
        return ranked(offers, limit)

    def _milder_offers(
        self,
        best: Offer[FormT],
        proposal: _Proposal,
        offer: Callable[[FormT], Offer[FormT]],
        limit: int,
    ) -> list[Offer[FormT]]:
        """Offers with milder values of the best choice, each better than the one before."""
        better_offers = []
        value = proposal.choices[proposal.rewrite]
        for _ in range(_MAX_CHUNK_REDUCTIONS):
            for milder_value in proposal.choice.milder(value):
                form = self._form({**proposal.choices, proposal.rewrite: milder_value})
                if form is None:
                    continue
                milder = offer(form)
                if is_better(milder, best, limit):
                    better_offers.append(milder)
                    best = milder
                    value = milder_value
                    break
            else:
                break  # No milder value is better.
        return better_offers

    def _proposals(self, settings: Settings, peak_bytes: Callable[[], int]) -> Iterator[_Proposal]:
        """Every rewrite's choices, each on top of the last accepted one of the rewrites before."""

        def min_bytes() -> int:
            return peak_bytes() // _MIN_PART_DIVISOR

        accepted: Choices = {}
        try:
            for rewrite in REWRITES:
                context = RewriteContext(self._joint, self._for_inductor, settings, min_bytes)
                for choice in rewrite.choices(context):
                    choices = {**accepted, rewrite.name: choice.value}
                    yield _Proposal(choices, rewrite.name, choice)
                    if not choice.is_refused:
                        accepted = choices
        except Exception as error:  # The graph can still be left as it is.
            self.failure = error

    def _accept(self, proposal: _Proposal) -> FormT | None:
        """The proposal's form. If that cannot be built, its choice is marked as refused."""
        form = self._form(proposal.choices)
        proposal.choice.is_refused = form is None
        return form

    def _form(self, choices: Choices) -> FormT | None:
        key = json.dumps(choices)
        if key not in self._built:
            self._built[key] = None
            try:
                self._built[key] = self._build(choices)
            except UnsupportedError:
                pass
            except Exception as error:
                self.failure = error
        return self._built[key]
