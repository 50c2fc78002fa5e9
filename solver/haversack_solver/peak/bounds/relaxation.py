"""A simpler problem that every plan solves too, and that at given prices is a minimum cut.

Memory is counted only at a few moments, each the run of one operation. At a moment of the backward
pass, a tensor that is still needed is either held, or remade later from others that are then needed
in turn. Its producer is paid for once, however many moments count on it. That is the relaxation: a
real plan remakes a tensor once, and holds it from then on.

The network has one layer that says what is rerun at all, and one for each backward moment that says
what is rerun after it. A node is on the source's side if it is needed, or rerun.
"""

from typing import NamedTuple

import numpy as np

from haversack_solver.jit import Array, Record, helper, kernel, record
from haversack_solver.peak.bounds.flow import (
    INFINITE,
    NONE,
    SINK,
    SOURCE,
    Network,
    add_arc,
    add_node,
    clear,
    is_cut_off,
)

NEVER = 2**31 - 1
SAVED = -1
"""In place of a moment: all that is saved."""
COST_BITS = 45
"""All costs add up to less than this many bits."""

OPERATION = record(
    cost=np.int64,
    made=np.int64,  # The bytes of its results.
    reads_from=np.int32,
    reads_to=np.int32,
    writes_from=np.int32,
    writes_to=np.int32,
    rerun=np.int32,  # Its node in the first layer, or NONE.
    must=np.bool_,  # Whether it is assumed to be rerun, or not to be.
    may_not=np.bool_,
)
TENSOR = record(
    memory=np.int64,  # 0 for an output, which every plan holds.
    save_cost=np.int64,
    first_read=np.int32,  # The first backward operation that reads it, or NEVER.
    last_read=np.int32,  # Until when the backward pass's own operations need it, or NONE.
    extra_from=np.int32,  # From this forward operation on, it is held only if it is saved.
    need=np.int32,  # Its node in the layer being built, or NONE.
    first=np.int32,  # As `first_read` and `last_read`, with the reruns of one cut.
    last=np.int32,
    must_save=np.bool_,
    never_save=np.bool_,
    fused=np.bool_,  # When it is rerun.
    pulled=np.bool_,  # At this moment a fused tensor is in use, which may be made from it.
)
CHARGE = record(tail=np.int32, head=np.int32, tensor=np.int32, moment=np.int32)
"""An arc that is cut if a tensor is held at one of the backward moments."""


class Forward(NamedTuple):
    """The forward pass, with costs and bytes in the units of the network."""

    operations: Array
    tensors: Array
    reads: Array
    charges: Array


@kernel
def build(forward: Forward, network: Network, moments: Array, prices: Array) -> int:
    """Its cuts cost what a plan does, plus each moment's price for each byte held then.

    Returns the number of charges.
    """
    clear(network)
    charges = 0
    _add_first_layer(forward, network, moments, prices)
    for number in range(len(moments)):
        if moments[number] >= len(forward.operations):
            charges = _add_layer(forward, network, moments[number], prices[number], charges)
    network.counts[0].work += network.counts[0].arcs + len(moments) * len(forward.tensors)
    return charges


@helper
def _add_first_layer(forward: Forward, network: Network, moments: Array, prices: Array) -> None:
    """It also prices the forward pass's moments, where only what is saved differs by plan."""
    operations, tensors = forward.operations, forward.tensors
    for index in range(len(tensors)):
        tensors[index].need = NONE if tensors[index].last_read == NONE else SOURCE
    for index in range(len(operations) - 1, -1, -1):
        operation = operations[index]
        operation.rerun = _node_for(forward, network, operation)
        for written in range(operation.writes_from, operation.writes_to):
            tensor = tensors[written]
            if tensor.need == NONE:
                continue
            room = tensor.save_cost
            for number in range(len(moments)):
                is_held = tensor.extra_from <= moments[number] < len(operations)
                if is_held or moments[number] == SAVED:
                    room += prices[number] * tensor.memory
            if tensor.never_save:
                room = 0 if tensor.need == SOURCE else INFINITE
            add_arc(network, tensor.need, SINK if tensor.must_save else operation.rerun, room)
        if operation.rerun != NONE:
            add_arc(network, operation.rerun, SINK, _cost(operation))
            for read in range(operation.reads_from, operation.reads_to):
                _require(network, operation.rerun, tensors[forward.reads[read]])


@helper
def _cost(operation: Record) -> int:
    """What is assumed not to be rerun costs more than any plan."""
    return int(operation.cost + (2 << COST_BITS if operation.may_not else 0))


@helper
def _node_for(forward: Forward, network: Network, operation: Record) -> int:
    """The source if every plan reruns the operation, and NONE if none does."""
    if operation.must:
        return SOURCE
    may = False
    for written in range(operation.writes_from, operation.writes_to):
        tensor = forward.tensors[written]
        if tensor.need == SOURCE and tensor.never_save:
            return SOURCE
        may = may or (tensor.need != NONE and not tensor.must_save)
    return add_node(network) if may else NONE


@helper
def _require(network: Network, node: int, tensor: Record) -> None:
    """If `node` is on the source's side, the tensor is needed."""
    if node == SOURCE:
        tensor.need = SOURCE  # A node that it had is left without a way on.
    elif tensor.need != SOURCE:
        if tensor.need == NONE:
            tensor.need = add_node(network)
        add_arc(network, node, tensor.need, INFINITE)


@helper
def _add_layer(forward: Forward, network: Network, moment: int, price: int, charges: int) -> int:
    operations, tensors = forward.operations, forward.tensors
    for index in range(len(tensors)):
        tensor = tensors[index]
        tensor.need = SOURCE if tensor.last_read >= moment else NONE
        tensor.pulled = tensor.first_read <= moment <= tensor.last_read
    _mark_pulled(forward, moment)
    for index in range(len(operations) - 1, -1, -1):
        operation = operations[index]
        is_through, later = _is_through(forward, operation), NONE
        for written in range(operation.writes_from, operation.writes_to):
            tensor = tensors[written]
            if tensor.need == NONE:
                continue
            has_existed = tensor.pulled or tensor.first_read <= moment
            if tensor.must_save or (has_existed and not tensor.fused):
                head = SINK
            elif is_through and not tensor.pulled:
                head = operation.rerun
            else:
                head = later = add_node(network) if later == NONE else later
            add_arc(network, tensor.need, head, price * tensor.memory)
            charge = forward.charges[charges]
            charge.tail, charge.head = tensor.need, head
            charge.tensor, charge.moment = written, moment
            charges += 1
        if later != NONE:
            add_arc(network, later, operation.rerun, INFINITE)
            for read in range(operation.reads_from, operation.reads_to):
                source = tensors[forward.reads[read]]
                # Only a need that comes through a fused tensor shows that its source has existed.
                if is_through or not source.pulled or source.first_read <= moment:
                    _require(network, later, source)
    return charges


@helper
def _mark_pulled(forward: Forward, moment: int) -> None:
    for index in range(len(forward.operations) - 1, -1, -1):
        operation = forward.operations[index]
        if _is_through(forward, operation):
            for read in range(operation.reads_from, operation.reads_to):
                source = forward.tensors[forward.reads[read]]
                # It counts either as in use now or as needed later, whichever says more.
                if not source.pulled and (source.need == NONE or source.memory <= operation.made):
                    source.pulled = True
                    source.need = source.need if source.first_read <= moment else NONE


@helper
def _is_through(forward: Forward, operation: Record) -> bool:
    """Whether a fused result of it may be in use, so that its inputs must be in memory."""
    for written in range(operation.writes_from, operation.writes_to):
        tensor = forward.tensors[written]
        if tensor.pulled and tensor.fused and not tensor.must_save:
            return True
    return False


@kernel
def read_cut(forward: Forward, network: Network, marks: Array) -> None:
    """Mark the tensors whose producers the minimum cut does not rerun."""
    for index in range(len(forward.operations)):
        operation = forward.operations[index]
        is_rerun = operation.rerun != NONE and is_cut_off(network, operation.rerun)
        for written in range(operation.writes_from, operation.writes_to):
            marks[written] = not is_rerun


@kernel
def read_charges(forward: Forward, network: Network, charges: int, held: Array) -> None:
    """Add what the minimum cut holds at each backward moment."""
    for number in range(charges):
        charge = forward.charges[number]
        if is_cut_off(network, charge.tail) and not is_cut_off(network, charge.head):
            held[charge.moment] += forward.tensors[charge.tensor].memory


@kernel
def profile(forward: Forward, marks: Array, reruns: Array, changes: Array) -> int:
    """Add to `changes` where what the marks hold begins and ends. Returns their cost.

    All that is rerun is taken to be rerun as late as the relaxation allows.
    """
    operations, tensors, cost = forward.operations, forward.tensors, 0
    for index in range(len(tensors)):
        tensor = tensors[index]
        tensor.first, tensor.last = tensor.first_read, tensor.last_read
    for index in range(len(operations) - 1, -1, -1):
        operation = operations[index]
        first, last = NEVER, len(operations) - 1 if operation.must else NONE
        for written in range(operation.writes_from, operation.writes_to):
            tensor = tensors[written]
            if tensor.last == NONE:
                continue
            is_marked = (marks[written] or operation.may_not) and not operation.must
            if tensor.must_save or (is_marked and not tensor.never_save):
                cost += tensor.save_cost
                _hold(changes, tensor.extra_from, tensor.last, tensor.memory)
            elif tensor.fused:
                first, last = min(first, tensor.first), max(last, tensor.last)
            else:
                _hold(changes, tensor.first, tensor.last, tensor.memory)
                last = max(last, min(tensor.last, tensor.first - 1))
        reruns[index] = last != NONE
        if last != NONE:
            cost += _cost(operation)
            for read in range(operation.reads_from, operation.reads_to):
                source = tensors[forward.reads[read]]
                source.first, source.last = min(source.first, first), max(source.last, last)
    return cost


@helper
def _hold(changes: Array, first: int, last: int, size: int) -> None:
    if first <= last:
        changes[first] += size
        changes[last + 1] -= size
