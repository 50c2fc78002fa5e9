"""Live memory over one step, for a given set of saved tensors. This defines "peak".

The forward pass runs in order. Then each backward operation first reruns, in forward order, the
operations whose results it still lacks, as PyTorch's partitioner arranges. Nothing is rerun twice.
A tensor is freed after its last reader, and an output never is. A fused tensor takes no memory
unless it is saved, but keeps alive what it is computed from. An operation that works in place
allocates nothing if a tensor of its result's size is freed after it. `stages` says when an
offloaded tensor is away.

This is plain Python, so that a client can check a plan without Numba. `ledger` computes the same
peak incrementally.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from haversack_solver.peak.problem import Graph
from haversack_solver.peak.stages import NONE, Stages


@dataclass(frozen=True)
class Timeline:
    operations: list[int]
    """In the order they run. A forward operation that appears again is rerun."""
    live_bytes: list[int]
    """While each of them runs."""
    saved: list[int]
    """The tensors that the backward pass takes from the forward pass, ascending."""
    rerun: list[int]
    cost: int
    """What the planner minimises: the costs of what is rerun, saved and offloaded."""
    inbound: dict[int, int] = field(default_factory=dict)
    """For each saved tensor that is offloaded, ascending: the stage in which it comes back."""
    waiting: int = 0
    """The part of `cost` in which the device waits for a copy."""

    @property
    def offloaded(self) -> list[int]:
        return list(self.inbound)

    @property
    def peak_bytes(self) -> int:
        return max(self.live_bytes, default=0)


def simulate(graph: Graph, saved: Iterable[int], offloaded: Iterable[int] = ()) -> Timeline:
    """Outputs and `must_save` count as saved, `never_save` does not, and the unread are dropped.

    Of `offloaded`, those that are not saved, or that cannot be away, are left out.
    """
    forward, sizes = graph.forward_operations, graph.sizes.tolist()
    outputs = set(graph.outputs.tolist())
    fusions = set(graph.fused.tolist()), set(graph.fused_when_rerun().tolist())
    kept = {*saved, *outputs, *graph.must_save.tolist()}.difference(graph.never_save.tolist())
    reads = _grouped(graph.readers.tolist(), graph.read_tensors.tolist(), graph.operations)
    writes = _grouped(graph.producers.tolist(), range(len(sizes)), graph.operations)
    order = [*range(forward), *_backward_order(graph, reads, kept)]
    taken = {t for op in order[forward:] for t in reads[op]}.intersection(kept)
    taken.difference_update(range(graph.forward_tensors, len(sizes)))
    copies = _Copies(graph, order, reads, taken.intersection(offloaded))

    allocated = [0] * len(order)
    freed: dict[int, list[int]] = defaultdict(list)
    last_read: dict[int, int] = {}
    for time in reversed(range(len(order))):
        if time == forward - 1:
            saved_until, last_read = last_read, {}
        needed_until = time
        is_rerun = order[time] < forward <= time
        fused = fusions[is_rerun]
        for tensor in writes[order[time]]:
            # A rerun makes a second copy of a saved result, which nothing reads.
            spare = is_rerun and tensor in kept
            end = time if spare else last_read.get(tensor, time)
            is_saved = time < forward and tensor in taken
            if tensor in fused:
                needed_until = max(needed_until, end)
            if tensor not in fused or is_saved:
                allocated[time] += sizes[tensor]
                if spare or tensor not in outputs:
                    freed[saved_until[tensor] if is_saved else end].append(sizes[tensor])
                if is_saved and copies.leaves_at_last_read(tensor, end):
                    freed[end].append(sizes[tensor])
        for tensor in reads[order[time]]:
            last_read[tensor] = max(last_read.get(tensor, 0), needed_until)

    rerun = sorted(op for op in order[forward:] if op < forward)
    cost = int(graph.rerun_costs()[rerun].sum()) + int(graph.saving_costs()[list(taken)].sum())
    live = _live_bytes(graph, order, allocated, freed, copies.moved)
    return Timeline(
        order, live, sorted(taken), rerun, cost + copies.cost, copies.inbound, copies.waiting
    )


class _Copies:
    """Those of a plan's offloaded tensors."""

    def __init__(
        self, graph: Graph, order: list[int], reads: list[list[int]], wanted: set[int]
    ) -> None:
        self._sizes, self.cost, self.waiting = graph.sizes, 0, 0
        self.inbound: dict[int, int] = {}
        self.moved: dict[int, int] = defaultdict(int)
        """By time: the bytes that arrive before it, less those that leave."""
        if not wanted:
            return
        self._stages = stages = Stages(graph)
        first_time, first_reader, steps = {}, {}, hosts(graph, order)
        for time in reversed(range(graph.forward_operations, len(order))):
            first_time[steps[time]] = time
            first_reader.update(dict.fromkeys(reads[order[time]], steps[time]))
        spare = graph.stage_costs.copy()
        for tensor in sorted(wanted):
            if stages.transfers[tensor] and (stage := stages.inbound(first_reader[tensor])) != NONE:
                self.inbound[tensor] = stage
                self.moved[first_time[int(stages.starts[stage])]] += int(graph.sizes[tensor])
                spare[[stages.outbound[tensor], stage]] -= stages.transfers[tensor]
        self.waiting = -int(spare[spare < 0].sum())
        self.cost = self.waiting + int(stages.fixed_costs()[list(self.inbound)].sum())

    def leaves_at_last_read(self, tensor: int, last_read: int) -> bool:
        """Otherwise it leaves when its copy ends, or not at all. Nothing may overwrite it then."""
        if tensor not in self.inbound:
            return False
        if last_read <= (sent := int(self._stages.lasts[self._stages.outbound[tensor]])):
            self.moved[sent + 1] -= int(self._sizes[tensor])
        return last_read > sent


def hosts(graph: Graph, order: list[int]) -> list[int]:
    """For each operation in `order`: itself or, for a rerun, the operation that pulled it in."""
    found = list(order)
    for time in reversed(range(graph.forward_operations, len(order))):
        if order[time] < graph.forward_operations:
            found[time] = found[time + 1]
    return found


def _live_bytes(
    graph: Graph,
    order: list[int],
    allocated: list[int],
    freed: dict[int, list[int]],
    moved: dict[int, int],
) -> list[int]:
    scratch, reusable = graph.scratch_bytes.tolist(), graph.reusable_bytes().tolist()
    corrections = graph.corrections.tolist() or [0] * graph.operations
    live, held = [], 0
    for time, (operation, host) in enumerate(zip(order, hosts(graph, order), strict=True)):
        size, dying = reusable[operation], freed.get(time, ())
        reused = size if size <= allocated[time] and size in dying else 0
        held += allocated[time] + moved.get(time, 0)
        live.append(held - reused + scratch[operation] + corrections[host])
        held -= sum(dying)
    return live


def _grouped(operations: list[int], tensors: Iterable[int], count: int) -> list[list[int]]:
    groups: list[list[int]] = [[] for _ in range(count)]
    for operation, tensor in zip(operations, tensors, strict=True):
        groups[operation].append(tensor)
    return groups


def _backward_order(graph: Graph, reads: list[list[int]], kept: Collection[int]) -> list[int]:
    producers = graph.producers.tolist()
    order: list[int] = []
    done: set[int] = set()
    for operation in range(graph.forward_operations, graph.operations):
        found = [operation]
        done.add(operation)
        for reader in found:
            lacking = {producers[t] for t in reads[reader] if t not in kept} - done
            done |= lacking
            found += lacking
        order += sorted(found)
    return order
