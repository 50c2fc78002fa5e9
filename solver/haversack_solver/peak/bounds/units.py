"""A graph in the relaxation's units, in which prices times bytes stay within 64 bits.

Costs and bytes are rounded down, so a bound in these units is a bound in the graph's own.
"""

from fractions import Fraction
from typing import TypeVar

import numpy as np

from haversack_solver.jit import Array
from haversack_solver.peak.bounds.flow import NONE
from haversack_solver.peak.bounds.relaxation import (
    CHARGE,
    COST_BITS,
    NEVER,
    OPERATION,
    TENSOR,
    Forward,
)
from haversack_solver.peak.lifetimes import own_ends, ranges
from haversack_solver.peak.problem import Graph

_BYTE_BITS = 28
HIGHEST_PRICE = 1 << 28

Numbers = TypeVar("Numbers", int, Array)


class Units:
    def __init__(self, graph: Graph, moments: int) -> None:
        count, made = graph.forward_operations, graph.forward_tensors
        costs, save_costs = graph.rerun_costs()[:count], graph.saving_costs()[:made]
        self._cost_shift = COST_BITS - (int(costs.sum()) + int(save_costs.sum())).bit_length()
        ends, untils = own_ends(graph)
        fixed = _fixed_bytes(graph, ends)
        most = int(graph.sizes[:made].sum()) + int(abs(fixed).max(initial=0))
        self._byte_shift = _BYTE_BITS - most.bit_length()
        self.fixed = _scaled(fixed, self._byte_shift)
        """What every plan holds while each operation runs."""

        operations = np.zeros(count, OPERATION)
        operations["cost"] = _scaled(costs, self._cost_shift)
        for name, owners in (("reads", graph.readers), ("writes", graph.producers)):
            starts, stops = ranges(owners, graph.operations)
            operations[f"{name}_from"], operations[f"{name}_to"] = starts[:count], stops[:count]

        tensors = np.zeros(len(graph.sizes), TENSOR)
        tensors["memory"][:made] = _scaled(graph.sizes[:made], self._byte_shift)
        tensors["memory"][graph.outputs] = 0
        np.add.at(operations["made"], graph.producers[:made], tensors["memory"][:made])
        tensors["save_cost"][:made] = _scaled(save_costs, self._cost_shift)
        tensors["first_read"], tensors["last_read"] = NEVER, NONE
        backward = graph.readers >= count
        readers, read = graph.readers[backward], graph.read_tensors[backward]
        np.minimum.at(tensors["first_read"], read, readers.astype(np.int32))
        np.maximum.at(tensors["last_read"], read, untils[readers].astype(np.int32))
        tensors["extra_from"] = ends + 1
        tensors["extra_from"][graph.fused] = graph.producers[graph.fused]
        tensors["must_save"][graph.must_save] = tensors["must_save"][graph.outputs] = True
        tensors["never_save"][graph.never_save] = tensors["fused"][graph.fused_when_rerun()] = True
        reads, charges = graph.read_tensors.astype(np.int32), np.empty(moments * made, CHARGE)
        self.forward = Forward(operations, tensors[:made], reads, charges)
        self.total = int(operations["cost"].sum()) + int(tensors["save_cost"].sum())
        """No plan costs more."""
        self.step = self.total >> 16
        """Whole prices cannot tell costs apart that are much closer than this."""

    def of_bytes(self, count: int) -> int:
        return min(_scaled(count, self._byte_shift), 2 << _BYTE_BITS)

    def of_cost(self, cost: int) -> int:
        return -_scaled(-cost, self._cost_shift)

    def to_cost(self, value: int) -> int:
        return -_scaled(-value, -self._cost_shift)

    def to_price(self, price: int) -> Fraction:
        return price / Fraction(2) ** (self._cost_shift - self._byte_shift)


def _scaled(values: Numbers, shift: int) -> Numbers:
    """Times `2**shift`, rounded down."""
    return values << shift if shift >= 0 else values >> -shift


def _fixed_bytes(graph: Graph, ends: Array) -> Array:
    """Each tensor for as long as its own pass needs it. What may work in place is taken to."""
    sizes, reusable = graph.sizes.copy(), graph.reusable_bytes()
    sizes[graph.fused] = 0
    changes = np.zeros(graph.operations + 1, np.int64)
    np.add.at(changes, graph.producers, sizes)
    turn = graph.forward_operations
    reusable[turn:] *= reusable[turn:] <= changes[turn:-1]
    sizes[graph.outputs] = 0
    np.subtract.at(changes, ends + 1, sizes)
    held = np.cumsum(changes[:-1]) + graph.scratch_bytes - reusable
    return held + graph.corrections if len(graph.corrections) else held
