"""Shares a solve's effort between the searches, the costly reductions and the table.

The search outwards from the pivot ends almost every problem in its first few rounds. If it does
not, a search from the heaviest move down joins it, and each round goes to the one that looks
closer to its end. Between rounds come pairing, reduction, the charged knapsacks and a thinned
search.

Every choice follows from counted work and the constants here, never from the workspace's limit.
"""

from haversack_solver.jit import Array, Record
from haversack_solver.knapsack import charged, dense, hirschberg, pairing, search
from haversack_solver.knapsack.counting import Case
from haversack_solver.knapsack.moves import count_moves
from haversack_solver.knapsack.reduction import proven, reduce_cheaply, reduce_deeply
from haversack_solver.knapsack.search import Order, Search
from haversack_solver.workspace import Workspace

MAX_LIST_BYTES = 5 << 28
"""The ceiling on what the searches' lists grow to, together."""
_SHARED_BYTES = 1 << 26
"""Past this, only the more promising search goes on."""
_FIRST_ROUND = 1 << 12
"""The work of the first round: about what the steps between rounds cost in Python."""
_ORDERS = (Order.OUTWARDS, Order.HEAVIEST_FIRST)
_RIVAL_START = 1 << 17
"""The work after which the second search joins."""
_CHARGED_FACTOR = 8
"""The charged knapsacks get this many times the work so far, since they usually end the race."""
_MIN_WIDTH = 1 << 6
_MAX_WIDTH = 1 << 18
"""The shortest and the longest list of a thinned search."""


def race_bytes(moves: int, most_states: int) -> int:
    """The most that a race holds over `moves` moves, if no list can pass `most_states`."""
    # Two searches can be alive together with a thinned one, or with one on a charged knapsack.
    lists = min(3 * search.growing_bytes(moves, most_states), MAX_LIST_BYTES)
    passing = max(pairing.pairing_bytes(most_states), search.ordering_bytes(moves))
    return 3 * search.fixed_bytes(moves) + charged.charged_bytes(moves) + lists + passing


class Race:
    """Improves the plan and the bound in `kinds` and `goal` until they meet or effort runs out."""

    def __init__(self, kinds: Array, goal: Record, effort: int, workspace: Workspace) -> None:
        self._kinds, self._goal, self._effort, self._workspace = kinds, goal, effort, workspace
        self._ceiling = workspace.held_bytes + MAX_LIST_BYTES
        self._shared = workspace.held_bytes + _SHARED_BYTES
        self._orders = list(_ORDERS)
        """Those that have not yet run out of memory."""
        self._crowded = False
        """Memory has run short, so the searches take turns to have all of it."""
        self._spreading = False
        """Counting has halved the gap, so moves far from the pivot are as good as near ones."""
        self._cases: list[Case] = []
        """Those that the latest counting left open."""
        self._charging = True
        self._first_bound = int(goal["bound"])
        self._spent = 0
        self._reduced_at = self._thinned_at = 0
        """What had been spent at the last costly reduction, and at the last thinned search."""

    def run(self) -> None:
        while self._orders and self._left > 0 and not proven(self._goal):
            with self._workspace.scope():
                table = self._heat()
            if table is not None:
                dense.finish(self._kinds, self._goal, table, self._workspace)
                self._goal["bound"] = self._goal["best"]
        if not self._orders:
            self._search_thinly(self._left)

    @property
    def _left(self) -> int:
        return self._effort - self._spent

    def _heat(self) -> hirschberg.Table | None:
        """Search until there is a proof, a reason to start again, or no effort or memory left.

        Returns a table if that should take over.
        """
        searches = [self._search(self._orders[0])]
        while True:
            leader = min(searches, key=_outlook) if len(searches) > 1 else searches[0]
            self._round(leader)
            if leader.finished:
                self._goal["bound"] = self._goal["best"]
                return None
            stuck = leader.full or self._left <= 0
            if stuck:
                bounds = [each.bound() for each in searches]
                self._goal["bound"] = min(int(self._goal["bound"]), *bounds)
            if self._between_rounds() or proven(self._goal):
                return None
            table = dense.table_for(self._kinds, self._goal, leader.count)
            if table is not None and self._table_is_cheaper(table, leader):
                return table
            if stuck:
                self._orders.remove(leader.order)
                return None
            self._change_field(searches)

    def _search(self, order: Order) -> Search:
        return Search(self._kinds, self._goal, order, self._workspace, self._ceiling)

    def _round(self, leader: Search) -> None:
        before = leader.work
        leader.run(before + min(before + _FIRST_ROUND + 4 * len(self._kinds), self._left))
        pairings = [leader.pair]
        # The plans of an outward search are nearly full, and often one far move from the optimum.
        if leader.order is Order.OUTWARDS:
            pairings = [leader.pair_far, leader.pair]
            pairings += [leader.pair_spread] if self._spreading else []
        for pair in pairings:
            if not (leader.finished or proven(self._goal)):
                pair()
        self._spent += leader.work - before

    def _change_field(self, searches: list[Search]) -> None:
        """Bring in the second search when it is time, and drop one when memory gets scarce."""
        if len(searches) > 1 and self._workspace.held_bytes > self._shared:
            searches.sort(key=_outlook)
            searches.pop().release()
            self._orders.sort(key=lambda order: order is not searches[0].order)
            self._crowded = True
        elif len(searches) < len(self._orders) and self._spent > _RIVAL_START and not self._crowded:
            searches.append(self._search(self._orders[1]))

    def _between_rounds(self) -> bool:
        """Returns whether the searches have to start again."""
        kinds, goal, workspace = self._kinds, self._goal, self._workspace
        if self._spent > max(_RIVAL_START, 3 * self._thinned_at):
            self._search_thinly(min(self._spent // 4, self._left))
            self._thinned_at = self._spent
        restart = reduce_cheaply(kinds, goal, workspace)
        if self._spent > 2 * self._reduced_at and not proven(goal):
            gap = goal["bound"] - goal["best"]
            restart |= self._reduce_deeply()
            self._spreading |= goal["bound"] - goal["best"] < gap // 2
            if self._solve_charged():
                restart |= reduce_cheaply(kinds, goal, workspace) | self._reduce_deeply()
        return restart

    def _reduce_deeply(self) -> bool:
        allowance = min(self._spent, self._left)
        work, restart, self._cases = reduce_deeply(
            self._kinds, self._goal, allowance, self._workspace
        )
        if work:
            self._spent = self._reduced_at = self._spent + work
        return restart

    def _solve_charged(self) -> bool:
        """Returns whether that gave a better plan. If not, it is not tried again."""
        kinds, goal, best = self._kinds, self._goal, self._goal["best"]
        if not (self._charging and charged.may_help(kinds, goal, self._cases, self._first_bound)):
            return False
        allowance = min(_CHARGED_FACTOR * self._spent, self._left)
        self._spent += charged.solve(
            kinds, goal, self._cases, allowance, self._ceiling, self._workspace
        )
        self._charging = bool(goal["best"] > best)
        return self._charging

    def _search_thinly(self, work: int) -> None:
        """Look for a better plan with a list short enough to get through every move in `work`."""
        drops, adds, _ = count_moves(self._kinds)
        width = min(work // (2 * (drops + adds) + 1), _MAX_WIDTH)
        if width < _MIN_WIDTH or proven(self._goal):
            return
        order = Order.HEAVIEST_FIRST
        thin = Search(self._kinds, self._goal, order, self._workspace, self._ceiling, width)
        thin.run(self._left)
        self._spent += thin.work
        thin.release()

    def _table_is_cheaper(self, table: hirschberg.Table, leader: Search) -> bool:
        cost, spent = table.updates // dense.CELLS_PER_EFFORT, self._spent
        if cost > self._left:
            return False
        # The list may yet collapse, so the search first gets a share of what the table would cost.
        return leader.full or spent > cost or (leader.ahead > cost and 8 * spent > cost)


def _outlook(search: Search) -> int:
    """A guess at a search's whole work. Most end early, so what lies ahead is discounted."""
    return search.work + search.ahead // 4
