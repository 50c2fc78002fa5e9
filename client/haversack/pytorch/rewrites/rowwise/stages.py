"""Which of a region's results one loop can make together.

A result that needs the whole of another, as an MLP's gradients need all that follows the MLP, is
made by a later loop, which computes the wide tensors again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from torch import fx

from haversack.pytorch.rewrites.interface import UnsupportedError
from haversack.pytorch.rewrites.rowwise import axes
from haversack.pytorch.rewrites.rowwise.axes import Kind, kind_of
from haversack.pytorch.rewrites.rowwise.builder import bytes_of, elements, value_of
from haversack.pytorch.rewrites.rowwise.layout import Layout
from haversack.pytorch.rewrites.rowwise.region import Region


class Stage(NamedTuple):
    level: int
    """The most loops that have to run, one after another, before it can."""
    is_backward: bool
    results: list[fx.Node]


class Stages:
    def __init__(self, region: Region) -> None:
        self._region, self._gradients = region, region.builder.joint.gradient_nodes
        self.members = dict(region.members)
        """The region's, and what combines their results."""
        self._add_combinations()
        self._thin = self._thin_descendants()

    def is_inside(self, node: fx.Node, layout: Layout) -> bool:
        """Whether a chunk computes this operand, and does not read it from a whole tensor."""
        if self.members.get(node) == layout:
            # An index might come out otherwise the second time.
            return self._region.is_wide(node) or value_of(node).is_floating_point()
        return self._thin.get(node) == layout or (node, layout) in self._region.inlined

    def in_order(self, constant: fx.Node | None = None) -> list[Stage]:
        """`constant` is a node that is taken not to depend on the region."""
        ready: dict[fx.Node, int] = {}  # The first level at which each whole tensor can be read.
        levels: dict[tuple[fx.Node, Layout], int] = {}
        read_whole: set[fx.Node] = set()

        def level(node: fx.Node, layout: Layout) -> int:
            if (node, layout) not in levels:
                inside = dict(self._inside_operands(node, layout))
                read_whole.update(whole := [n for n in node.all_input_nodes if n not in inside])
                found = [*(ready.get(n, 0) for n in whole), *(level(*e) for e in inside.items())]
                levels[node, layout] = max(found, default=0)
            return levels[node, layout]

        node, last = min(self.members), max(self.members)
        while node <= last:
            if node in self.members:
                ready[node] = level(node, self.members[node]) + 1
            elif node is not constant:
                ready[node] = max((ready.get(n, 0) for n in node.all_input_nodes), default=0)
            node = node.next

        unused = set(self.members)
        for node in sorted({node for node, _ in levels} - unused - read_whole, reverse=True):
            if unused.issuperset(node.users):
                unused.add(node)
        stages = defaultdict(list)
        for node in sorted(self.members):
            if not self._is_wide(node) and (node in read_whole or not unused >= {*node.users}):
                stages[ready[node] - 1, node in self._gradients].append(node)
        return [Stage(*key, results) for key, results in sorted(stages.items())]

    def _is_wide(self, node: fx.Node) -> bool:
        return node in self._region.members and self._region.is_wide(node)

    def _inside_operands(self, node: fx.Node, layout: Layout) -> Iterator[tuple[fx.Node, Layout]]:
        for operand, read in axes.before(node, layout).items():
            if read.broadcast is None and self.is_inside(operand, read.layout):
                yield operand, read.layout

    def _add_combinations(self) -> None:
        """Such as the sum of two gradients of the same input, which then never exist whole."""
        pending = [n for n in self._region.ends if not self.members[n].is_total]
        for node in pending:
            if len(node.users) != 1 or (user := next(iter(node.users))) in self.members:
                continue
            operands = axes.tensor_operands(user)
            if (
                kind_of(user) in (Kind.RESHAPE, Kind.ELEMENTWISE)
                and not self._region.is_thin(node)
                and all(each in pending and len(each.users) == 1 for each in operands)
                and bytes_of(user) <= sum(map(bytes_of, operands))
                and (user in self._gradients) == (node in self._gradients)
                and (layout := self._following(user, self.members))
            ):
                self.members[user] = layout
                pending.append(user)

    def _thin_descendants(self) -> dict[fx.Node, Layout]:
        """Such as the logarithm of a softmax's sum, which a wide tensor may read in its turn."""
        region = self._region
        ends = (n for n in region.ends if region.is_thin(n) and kind_of(n) is not Kind.PRODUCT)
        found = {n: self.members[n] for n in ends if not self.members[n].is_total}
        for node in (pending := list(found)):
            for user in node.users:
                is_new = user not in found and user not in self.members
                is_cheap = is_new and kind_of(user) is not Kind.PRODUCT and region.is_thin(user)
                if is_cheap and elements(user) and (layout := self._following(user, found)):
                    found[user] = layout
                    pending.append(user)
        return {node: layout for node, layout in found.items() if node not in self.members}

    @staticmethod
    def _following(node: fx.Node, known: dict[fx.Node, Layout]) -> Layout | None:
        """The node's layout, if it works row by row on the operands whose layout is `known`."""
        operands = [each for each in node.all_input_nodes if each in known]
        with suppress(UnsupportedError):
            layout = axes.after(node, operands[0], known[operands[0]])
            read = axes.before(node, layout)
            if not layout.is_total and all(read.get(n) == (known[n], None) for n in operands):
                return layout
        return None
