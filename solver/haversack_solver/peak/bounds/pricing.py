"""A lower bound by Lagrangian relaxation: a price for each byte at each of a few moments.

At any prices, the minimum cut less the price of the limit is a bound. The cuts so far are blended
into the cheapest mixture that fits. Where that overruns most is the next moment, and its dual gives
the next prices.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import mul

import numpy as np

from haversack_solver.jit import Array
from haversack_solver.peak.bounds.cuts import Cut, Cuts
from haversack_solver.peak.bounds.mixture import Mixture
from haversack_solver.peak.bounds.units import HIGHEST_PRICE
from haversack_solver.peak.params import PARAMS

WHOLE = 1 << 20
_WORK_PER_ENTRY = 150


@dataclass(frozen=True)
class Blend:
    """In the relaxation's units."""

    bound: int
    prices: Mapping[int, int]
    """By moment."""
    shares: Mapping[Cut, int]
    """Of `WHOLE`, the cheapest cut first."""


def blend(cuts: Cuts, room: int, goal: int, until: int, earlier: Blend | None = None) -> Blend:
    """Raise the bound to nearly the relaxation's best or to `goal`, while work is below `until`."""
    everything = np.ones(len(cuts.units.forward.tensors), bool)
    known = [everything, *(cut.marks for cut in (earlier.shares if earlier else ()))]
    return _Pricing(cuts, room, known, earlier.prices if earlier else {}).run(goal, until)


class _Pricing:
    def __init__(
        self, cuts: Cuts, room: int, known: Iterable[Array], prices: Mapping[int, int]
    ) -> None:
        self._cuts, self._room = cuts, room
        self._found = [cuts.of(marks) for marks in list(known)[: cuts.most_kept // 2]]
        self._mixture = Mixture([cut.cost for cut in self._found], HIGHEST_PRICE)
        self._moments: list[int] = []
        self._bound, self._best_prices = 0, dict[int, int]()
        for moment in list(prices)[: cuts.most_moments // 2]:
            self._watch(moment)

    def run(self, goal: int, until: int) -> Blend:
        cuts = self._cuts
        smooths = may_watch = True
        while True:
            cost, duals = self._mixture.solve()
            cuts.spend(_WORK_PER_ENTRY * len(self._found) * (len(duals) + 1))
            if self._bound >= goal or cuts.work >= until or len(self._found) >= cuts.most_kept:
                break
            is_close = cost - self._bound <= cost // PARAMS.blend_slack + cuts.units.step
            is_due = is_close or (may_watch and HIGHEST_PRICE not in duals)
            if is_due and (moment := self._worst_moment()) is not None:
                self._watch(moment)
                may_watch = False
            elif is_close or not ((helps := self._price(duals, smooths, cost, until)) or smooths):
                break
            else:
                smooths, may_watch = helps, True
        shares = {self._found[plan]: share for plan, share in self._mixture.shares(WHOLE).items()}
        prices = {m: price for m, price in zip(self._moments, duals, strict=True) if price}
        return Blend(self._bound, prices, dict(sorted(shares.items(), key=lambda s: s[0].cost)))

    def _price(self, duals: list[int], smooths: bool, cost: int, until: int) -> bool:
        """Add the minimum cut, and return whether it makes the mixture cheaper."""
        prices, best = dict(zip(self._moments, duals, strict=True)), self._best_prices
        # Halfway from the best prices so far. Otherwise they swing from one extreme to another.
        if smooths and best:
            prices = {m: (price + best.get(m, 0)) // 2 for m, price in prices.items()}
        prices = {moment: price for moment, price in prices.items() if price}
        cut, value = self._cuts.cheapest(prices, until)
        if (bound := value - sum(prices.values()) * self._room) > self._bound:
            self._bound, self._best_prices = bound, prices
        overruns = [int(cut.held[moment]) - self._room for moment in self._moments]
        self._found.append(cut)
        self._mixture.add_plan(cut.cost, overruns)
        return bool(cut.cost + sum(map(mul, duals, overruns)) < cost)

    def _watch(self, moment: int) -> None:
        self._moments.append(moment)
        self._mixture.add_moment([int(cut.held[moment]) - self._room for cut in self._found])

    def _worst_moment(self) -> int | None:
        if len(self._moments) == self._cuts.most_moments:
            return None
        shares = self._mixture.shares(WHOLE).items()
        held = np.sum([self._found[plan].held * share for plan, share in shares], axis=0)
        held[self._moments] = 0
        most = self._room + self._room // PARAMS.blend_overrun
        return int(held.argmax()) if held.max(initial=0) > most * WHOLE else None
