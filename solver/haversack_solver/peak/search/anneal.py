"""Simulated annealing over the marks, in integers, for a counted amount of work.

`cheapen` minimises cost plus a price for each byte over the limit. Each span of the step has a
price of its own, which rises while the plan is over there and falls while it is not. So it settles
at what memory is worth at that time. `lower` ignores cost, and chases a limit below its best peak.
"""

import numpy as np

from haversack_solver.jit import Array, Record, inlined, kernel, record
from haversack_solver.peak.search.ledger import excess
from haversack_solver.peak.search.moves import below, propose, undo
from haversack_solver.peak.search.state import State

SEARCH = record(
    limit=np.int64,
    heat=np.int64,
    least_price=np.int64,  # In units of cost per 2**byte_shift bytes.
    byte_shift=np.int64,
    cost_shift=np.int64,  # Costs are multiplied by 2**cost_shift, which may be below 1.
    moves=np.int64,  # Since the prices last changed.
    rise=np.int64,  # A price changes by one part in this many.
    fall=np.int64,
    period=np.int64,
    below=np.int64,  # `lower` aims at one part in this many below its best peak.
    best_peak=np.int64,
    best_cost=np.int64,
)
ENERGY_BITS = 44
"""Scaled costs add up to about this many bits, and scaled bytes to `BYTE_BITS`."""
BYTE_BITS = 26
HIGHEST_PRICE = 1 << 28


@kernel
def cheapen(
    state: State, search: Record, choices: Array, pending: Array, best: Array, until: int
) -> None:
    """`best` stays the cheapest marks seen within the limit."""
    totals = state.totals[0]
    over = excess(state, search.limit, search.byte_shift)
    while totals.work < until:
        cost = totals.cost
        if not propose(state, choices, pending):
            continue
        new_over = excess(state, search.limit, search.byte_shift)
        if new_over == 0 and totals.cost < search.best_cost:
            _keep(state, search, best)
        rise = _scaled(totals.cost - cost, search.cost_shift) + new_over - over
        if _accepts(state, rise, search.heat):
            over = new_over
        else:
            undo(state)
        if _adjusts_prices(state, search):
            over = excess(state, search.limit, search.byte_shift)


@kernel
def lower(
    state: State, search: Record, choices: Array, pending: Array, best: Array, until: int
) -> None:
    """`best` stays the marks of the lowest peak seen. Stops early once that is within the limit."""
    totals = state.totals[0]
    aim = _aim(search)
    over = excess(state, aim, search.byte_shift)
    while totals.work < until and search.best_peak > search.limit:
        if not propose(state, choices, pending):
            continue
        new_over = excess(state, aim, search.byte_shift)
        if totals.peak < search.best_peak:
            _keep(state, search, best)
            aim = _aim(search)
            over = excess(state, aim, search.byte_shift)
        elif _accepts(state, new_over - over, search.heat):
            over = new_over
        else:
            undo(state)


@inlined
def _aim(search: Record) -> int:
    return int(search.best_peak - search.best_peak // search.below - 1)


@inlined
def _keep(state: State, search: Record, best: Array) -> None:
    totals = state.totals[0]
    search.best_peak, search.best_cost = totals.peak, totals.cost
    for index in range(len(best)):
        best[index] = state.marks[index]
    totals.work += len(best) // 32


@inlined
def _accepts(state: State, rise: int, heat: int) -> bool:
    """The chance halves with each `heat` of rise."""
    if rise <= 0:
        return True
    while rise > heat:
        if below(state, 2):
            return False
        rise -= heat
    return bool(rise * 512 <= heat * below(state, 1024))


@inlined
def _adjusts_prices(state: State, search: Record) -> bool:
    """Once in a period."""
    search.moves += 1
    if search.moves < search.period:
        return False
    search.moves = live = 0
    for number in range(len(state.prices)):
        span, price = state.tree[state.totals[0].top + number], state.prices[number]
        if live + span.high > search.limit:
            state.prices[number] = min(price + price // search.rise + 1, HIGHEST_PRICE)
        else:
            state.prices[number] = max(price - price // search.fall - 1, search.least_price)
        live += span.net
    return True


@inlined
def _scaled(value: int, shift: int) -> int:
    """`value * 2**shift`, rounded up."""
    return value << shift if shift >= 0 else -(-value >> -shift)
