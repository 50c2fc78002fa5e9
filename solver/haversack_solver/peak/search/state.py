"""The arrays that the search works on, and how they are filled from a graph.

A moment is `step << 32 | operation`. Each operation of either pass is a step of its own, and a
forward operation that is rerun joins the step of the first backward operation that needs it. So
moments compare as integers, in the order of `timeline`.
"""

from typing import NamedTuple

import numpy as np

from haversack_solver.jit import Array, record
from haversack_solver.peak.lifetimes import ranges
from haversack_solver.peak.params import PARAMS
from haversack_solver.peak.problem import Graph
from haversack_solver.peak.search.twins import groups
from haversack_solver.peak.stages import Stages
from haversack_solver.workspace import Workspace

NEVER = 2**62
NONE = -1
SPANS = 128
"""The steps are summarised in at most this many spans."""

OPERATION = record(
    cost=np.int64,
    scratch=np.int64,
    correction=np.int64,
    reusable=np.int64,  # The size of the tensors that its result may overwrite, or 0.
    begin=np.int64,  # The moment when it runs in the backward pass, or NEVER.
    until=np.int64,  # The moment up to which it needs its inputs there. Later, if it is fused.
    taken=np.int64,  # Bytes allocated and freed by its run in its own step...
    given=np.int64,
    retaken=np.int64,  # ...and by its rerun.
    regiven=np.int64,
    arriving=np.int64,  # Bytes that set out from the host before its step...
    leaving=np.int64,  # ...and those that have reached the host after it.
    stage=np.int32,
    dying=np.int32,  # How many of that size are freed by its run, and by its rerun.
    redying=np.int32,
    reads_from=np.int32,
    reads_to=np.int32,
    writes_from=np.int32,
    writes_to=np.int32,
    first_rerun=np.int32,  # Heads the ascending list of the reruns in its step...
    next_rerun=np.int32,
    first_arrival=np.int32,  # ...and of those about to join that list.
    next_arrival=np.int32,
    queued=np.bool_,
    stale=np.bool_,
)
TENSOR = record(
    memory=np.int64,  # Not `size`, which is an attribute of every NumPy record.
    save_cost=np.int64,
    own_end=np.int64,  # The moment of its last use in the pass that makes it.
    last=np.int64,  # For a forward tensor, the moment of its last use in backward, or NONE.
    transfer=np.int64,  # This and the next are described in `stages`.
    offload_cost=np.int64,
    inbound=np.int32,  # The stage in which it comes back, or NONE if it is not offloaded.
    producer=np.int32,
    readers_from=np.int32,
    readers_to=np.int32,
    kind=np.int32,  # This and the next two are described in `twins`.
    twins_from=np.int32,
    twins_to=np.int32,
    output=np.bool_,
    fused=np.bool_,
    fused_again=np.bool_,  # When it is rerun.
    free=np.bool_,  # Whether the search may choose its mark.
    saved=np.bool_,  # Marked, and read by the backward pass.
)
STAGE = record(spare=np.int64, first=np.int64, last=np.int64)
"""The time that its copies leave unused, which may be negative, and its operations."""
SPAN = record(net=np.int64, high=np.int64)
"""Over a run of steps: the change in live bytes, and the highest that it got on the way."""
TOTALS = record(
    forward=np.int64,
    made=np.int64,  # The number of forward tensors.
    host_room=np.int64,  # The bytes that the host can still take.
    top=np.int64,  # The spans are `tree[top : 2 * top]`, and step s is `tree[leaves + s]`.
    leaves=np.int64,
    queued=np.int64,
    stale=np.int64,
    flipped=np.int64,
    cost=np.int64,
    peak=np.int64,
    work=np.int64,
    imitations=np.int64,
    random=np.int64,
)


class State(NamedTuple):
    operations: Array
    tensors: Array
    marks: Array
    """For each forward tensor: save it, if the backward pass turns out to need it.

    If the graph offloads, as many again follow: offload it, if it is saved.
    """
    stages: Array
    reads: Array
    readers: Array
    twins: Array
    tree: Array
    prices: Array
    """Per span: the price of passing the limit there."""
    queue: Array
    stale: Array
    flipped: Array
    totals: Array


def bytes_needed(graph: Graph) -> int:
    """For the state, the search beside it, and NumPy's temporaries while they are filled."""
    per_operation = OPERATION.itemsize + STAGE.itemsize + 4 * SPAN.itemsize + 96
    per_tensor = TENSOR.itemsize + 256
    arrays = graph.operations * per_operation + len(graph.sizes) * per_tensor
    return arrays + len(graph.readers) * 32 + 4096


def build(graph: Graph, workspace: Workspace) -> State:
    """A state with nothing booked yet, in which only what must be saved is marked."""
    count, forward = graph.operations, graph.forward_operations
    by_tensor = np.argsort(graph.read_tensors, kind="stable")
    workspace.check()

    operations = np.zeros(count, OPERATION)
    operations["cost"] = graph.rerun_costs()
    operations["reusable"] = graph.reusable_bytes()
    operations["correction"][: len(graph.corrections)] = graph.corrections
    operations["scratch"] = graph.scratch_bytes
    operations["begin"] = NEVER
    operations["first_rerun"] = operations["first_arrival"] = NONE
    operations["reads_from"], operations["reads_to"] = ranges(graph.readers, count)
    operations["writes_from"], operations["writes_to"] = ranges(graph.producers, count)

    tensors = np.zeros(len(graph.sizes), TENSOR)
    tensors["memory"], tensors["producer"], tensors["last"] = graph.sizes, graph.producers, NONE
    tensors["readers_from"], tensors["readers_to"] = ranges(graph.read_tensors, len(tensors))
    tensors["output"][graph.outputs] = tensors["fused"][graph.fused] = True
    tensors["fused_again"][graph.fused_when_rerun()] = True
    tensors["save_cost"] = graph.saving_costs()
    made = tensors[: graph.forward_tensors]
    made["kind"], made["twins_from"], made["twins_to"], twins = groups(graph)
    marks = tensors["output"].copy()
    marks[graph.must_save] = True
    tensors["free"] = ~marks & (graph.producers < forward)
    tensors["free"][graph.never_save] = False
    stages = _stages(graph, operations, tensors)
    marks = marks[: graph.forward_tensors]

    leaves = 1 << max(count - 1, 0).bit_length()
    totals = np.zeros(1, TOTALS)
    totals["forward"], totals["leaves"], totals["top"] = forward, leaves, min(leaves, SPANS)
    totals["imitations"] = PARAMS.imitations
    totals["made"], totals["host_room"] = graph.forward_tensors, graph.host_bytes
    return State(
        operations,
        tensors,
        np.append(marks, np.zeros_like(marks)) if graph.offloads else marks,
        stages,
        graph.read_tensors.astype(np.int32),
        graph.readers[by_tensor].astype(np.int32),
        twins,
        np.zeros(2 * leaves, SPAN),
        np.ones(-(-count * min(leaves, SPANS) // leaves), np.int64),
        np.zeros(forward + 1, np.int32),
        np.zeros(count, np.int32),
        np.zeros(len(tensors) * (1 + graph.offloads), np.int32),
        totals,
    )


def _stages(graph: Graph, operations: Array, tensors: Array) -> Array:
    """It also fills in what the operations and tensors need to know of them."""
    known = Stages(graph)
    operations["stage"], tensors["inbound"] = known.of_operation, NONE
    tensors["transfer"], tensors["offload_cost"] = known.transfers, known.fixed_costs()
    stages = np.zeros(len(known.starts), STAGE)
    stages["first"], stages["last"] = known.starts, known.lasts
    stages["spare"] = graph.stage_costs if graph.offloads else 0
    return stages
