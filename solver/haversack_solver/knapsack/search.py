"""One search over the moves that reduction leaves: its memory, and the calls into its kernels."""

import enum
from collections.abc import Callable

import numpy as np

from haversack_solver.jit import Array, Record
from haversack_solver.knapsack import pairing, states, trail
from haversack_solver.knapsack.items import ITEM
from haversack_solver.knapsack.moves import (
    MOVE,
    count_moves,
    list_moves,
    order_heaviest_first,
    order_outwards,
)
from haversack_solver.knapsack.sorting import sort_bytes
from haversack_solver.knapsack.states import FRONT, STATE
from haversack_solver.knapsack.trail import BLOCK_STEPS, NODE
from haversack_solver.workspace import Workspace

_FIRST_LENGTH = 1024
_SHORT = 1 << 14
_SLICE = 1 << 19
_UNLIMITED = 1 << 62
_INDEX_BYTES = np.dtype(np.int32).itemsize
_BITS = np.arange(pairing.MAX_MOVES)


class Order(enum.Enum):
    OUTWARDS = enum.auto()
    HEAVIEST_FIRST = enum.auto()


def fixed_bytes(moves: int) -> int:
    """What a new search holds."""
    lists = _FIRST_LENGTH * (2 * STATE.itemsize + NODE.itemsize) + FRONT.itemsize
    return lists + (moves + 1) * (MOVE.itemsize + _INDEX_BYTES)


def ordering_bytes(moves: int) -> int:
    """The most that is held in passing for a list of moves: to sort them by weight."""
    return moves * (_INDEX_BYTES + ITEM.itemsize) + sort_bytes(moves)


def growing_bytes(moves: int, most_states: int) -> int:
    """The most that a search adds to that, apart from pairing, if no list passes `most_states`."""
    nodes = most_states * (moves // BLOCK_STEPS + 1) + 1
    # The trail is held twice while it grows.
    return 2 * _roomy(2 * most_states + 1) * STATE.itemsize + 2 * _roomy(nodes) * NODE.itemsize


def _roomy(length: int) -> int:
    """Short arrays grow fast to save calls, and long ones slowly so that they are nearly full."""
    return length + length // 8 + min(2 * length, _SHORT)


class Search:
    """Improves the best plan in `kinds` and `goal`. Make and use it inside one workspace scope."""

    def __init__(
        self,
        kinds: Array,
        goal: Record,
        order: Order,
        workspace: Workspace,
        ceiling: int,
        width: int = _UNLIMITED,
    ) -> None:
        """Its lists grow while the workspace holds under `ceiling`, and are thinned to `width`."""
        self.order = order
        self._kinds, self._goal, self._workspace, self._ceiling = kinds, goal, workspace, ceiling
        drops, adds, _ = count_moves(kinds)
        self._moves = workspace.empty(drops + adds + 1, MOVE)
        self._order = workspace.empty(drops + adds, np.int32)
        list_moves(kinds, goal, self._moves, drops)
        if order is Order.OUTWARDS:
            order_outwards(kinds, goal, self._moves, drops, self._order)
        else:
            order_heaviest_first(self._moves, self._order, workspace)
        self._states = workspace.empty(_FIRST_LENGTH, STATE)
        self._spare = workspace.empty(_FIRST_LENGTH, STATE)
        self._trail = workspace.empty(_FIRST_LENGTH, NODE)
        self._fronts = workspace.empty(1, FRONT)
        self._front = self._fronts[0]
        self.finished = False
        """Nothing is left to try. Unless the list was thinned, the best plan is optimal."""
        self.full = False
        """Another step would pass the ceiling."""
        states.begin(self._front, goal, self._moves, self._order, self._states, self._trail, width)

    @property
    def work(self) -> int:
        return int(self._front["work"])

    @property
    def count(self) -> int:
        """States in the list."""
        return int(self._front["count"])

    @property
    def ahead(self) -> int:
        """The work that is left, if the list stays as long as it is."""
        return 2 * self.count * (len(self._order) - int(self._front["turn"]))

    def run(self, work_limit: int) -> None:
        """Take steps until the search is finished or full, or its work reaches the limit."""
        while not (self.finished or self.full):
            self._workspace.check()
            status = states.advance(
                self._front,
                self._goal,
                self._kinds,
                self._moves,
                self._order,
                self._states,
                self._spare,
                self._trail,
                work_limit,
            )
            if self._front["swapped"]:
                self._states, self._spare = self._spare, self._states
            if status == states.PAUSED:
                continue
            states.keep_found(self._front, self._kinds, self._moves, self._order, self._trail)
            if status == states.WORK_DONE:
                break
            if status == states.NEEDS_STATES:
                self._grow_spare()
            elif status == states.NEEDS_NODES:
                self._make_room_in_trail()
            self.finished = status == states.FINISHED

    def pair(self) -> None:
        """Look for a better plan by meeting in the middle."""
        self.finished = self._pair_with(self._undecided())

    def pair_spread(self) -> None:
        """The same with moves from near and far, whose sums cover a wider range of weights."""
        undecided = self._undecided()
        if places := pairing.spread(len(undecided), self.count):
            self._pair_with(undecided[places])

    def pair_far(self) -> None:
        """Look for a better plan that is one state and any one undecided move."""
        workspace = self._workspace
        with workspace.scope():
            by_weight = workspace.empty(len(self._order), np.int32)
            order_heaviest_first(self._moves, by_weight, workspace)
            singles = workspace.empty(len(by_weight), STATE)
            count = pairing.list_singles(self._front, self._moves, by_weight, singles)
            self._keep_best_pair(singles[:count], lambda link: np.array([link], np.int32))
        self._front["work"] += 4 * len(self._order)

    def bound(self) -> int:
        """No plan is worth more than this, unless the list was thinned."""
        bound = int(self._goal["best"])
        for some in self._slices():
            self._workspace.check()
            bound = states.highest_bound(some, self._front, self._moves, bound)
        return int(bound)

    def release(self) -> None:
        """Give back its memory before the scope ends."""
        arrays = self._moves, self._order, self._states, self._spare, self._trail, self._fronts
        for array in arrays:
            self._workspace.release(array)

    def _undecided(self) -> Array:
        return self._order[int(self._front["turn"]) :]

    def _pair_with(self, candidates: Array) -> bool:
        """Returns whether the partners covered every set of these moves."""
        workspace = self._workspace
        with workspace.scope():
            buffer = workspace.empty(pairing.buffer_length(self.count), STATE)
            used = workspace.empty(pairing.MAX_MOVES, np.int32)
            start, end, complete = pairing.list_partners(
                self._front, self._goal, self._kinds, self._moves, candidates, used, buffer
            )
            self._keep_best_pair(
                buffer[start:end], lambda link: used[(link >> _BITS & 1).nonzero()]
            )
        return complete

    def _keep_best_pair(self, partners: Array, moves_of: Callable[[int], Array]) -> None:
        front, kinds = self._front, self._kinds
        for some in self._slices():
            self._workspace.check()
            link, partner = pairing.best_pair(some, partners, self._goal)
            if link >= 0:
                extra = moves_of(partner)
                pairing.keep_pair(link, extra, front, kinds, self._moves, self._order, self._trail)
        front["work"] += self.count

    def _slices(self) -> list[Array]:
        listed = self._states[: self.count]
        return [listed[start : start + _SLICE] for start in range(0, len(listed), _SLICE)]

    def _free(self) -> int:
        return self._ceiling - self._workspace.held_bytes

    def _grow_spare(self) -> None:
        wanted = int(self._front["wanted"])
        length = min(_roomy(wanted), len(self._spare) + self._free() // STATE.itemsize)
        self.full = length < wanted
        if not self.full:
            self._workspace.release(self._spare)
            self._spare = self._workspace.empty(length, STATE)

    def _make_room_in_trail(self) -> None:
        front, count, old = self._front, self.count, self._trail
        front["work"] += front["nodes"] + count
        nodes = trail.collect(self._states[:count], old, int(front["nodes"]), self._workspace)
        front["nodes"] = nodes
        if nodes + count + nodes // 16 <= len(old):
            return
        length = _roomy(nodes + count)
        self.full = length * NODE.itemsize > self._free()
        if not self.full:
            self._trail = self._workspace.empty(length, NODE)
            # Bytes copy without the GIL, and far faster than records.
            source, target = old[:nodes].view(np.uint8), self._trail[:nodes].view(np.uint8)
            for start in range(0, len(source), 16 * _SLICE):
                self._workspace.check()
                some = source[start : start + 16 * _SLICE]
                target[start : start + len(some)] = some
            self._workspace.release(old)
