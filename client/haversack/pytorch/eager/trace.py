"""One pass as it ran, which becomes a graph for the peak planner.

The planner's tensors are the recording's values. Its forward operations are the recorded ones, and
its backward operations are the autograd nodes that unpack something. All other memory, such as
parameters, gradients and what compiled graphs hold, is measured at each operation, and given to the
planner as that operation's correction.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from haversack.pytorch.eager.footprints import Footprint
from haversack.pytorch.eager.ledger import Ledger
from haversack.pytorch.eager.recorder import CurrentCall
from haversack.pytorch.eager.values import Label, StorageRef, Value
from haversack_solver.peak.problem import Graph

ValueKey = tuple[int, int]
"""Names a value alike in every pass of the same code.

It is its operation's **position**, counted from the pass's first operator, and its result index.
"""

# In picoseconds: about what recording and replaying an operator takes on the host.
_HOST_COST = 100_000_000
# Matmuls count this many times, so that the planner recomputes them last. The host's cost mostly
# overlaps with kernels, but a repeated matmul always adds time.
MATMUL_WEIGHT = 4


@dataclass(slots=True)
class _TraceEntry:
    """One of the planner's operations."""

    reads: list[Value]
    makes: list[Value]
    other_bytes: int
    """The peak of what was in use meanwhile, besides the traced values."""
    cost: int = 0
    flops: int = 0
    scratch_bytes: int = 0
    is_replayable: bool = False
    is_in_place: bool = False
    released: list[Value] = field(default_factory=list)
    """The values that the script let go of before the next entry."""


class FoundSave(NamedTuple):
    """When a search has found that autograd saved a value."""

    key: ValueKey
    position: int
    """The position of the operator that came next."""
    depth: int
    """How many of the latest nodes a search has to cover then."""


class TracedGraph(NamedTuple):
    """A pass as the planner's graph, with what is needed to turn its answer into a plan."""

    graph: Graph
    keys: list[ValueKey]
    """One for each of the graph's tensors."""
    costs: list[int]
    """The kernels' time for each operation, without the weights that steer the planner."""
    nodes: dict[int, int]
    """For each backward operation: how many nodes had begun to unpack by then."""
    searches: list[FoundSave]
    releases: dict[ValueKey, int]
    """The position before which the script let go of each tensor."""
    labels: list[Label | None]


class Trace:
    """Collects the events of one guarded pass. It is a `WriteListener`."""

    def __init__(self, ledger: Ledger, device: torch.device, first_number: int) -> None:
        self._ledger = ledger
        self._device = device
        self._first_number = first_number
        self._entries: list[_TraceEntry] = []
        self._forward_entries: int | None = None
        """None until the backward pass begins."""
        self._made: set[Value] = set()
        self._position = 0
        self._released: dict[Value, int] = {}
        """The position before which the script let go of each value."""
        self._searches: list[tuple[Value, int, int]] = []
        """Each saved value, with the position and the depth of a `FoundSave`."""
        self._overwritten: set[Value] = set()
        """The values that were overwritten in the forward pass, and so cannot be saved."""
        self._traced_bytes = 0
        """The size of the traced values that are on the device now."""
        self._renamed: dict[Value, Value] = {}
        """For a value that arose in the backward pass: the one whose storage it has taken."""
        self._node: Any = None

    def add(self, call: CurrentCall, is_replayable: bool) -> None:
        """After an operator of the forward pass."""
        if call.first_seen:
            self._append([], call.first_seen)
        for value in call.inputs:  # A deferred tensor reads what the script has let go of.
            self._released.pop(value, None)
        entry = self._append(list(call.inputs), [value for value, _ in call.results])
        entry.cost = call.footprint.cost
        entry.flops = call.footprint.flops
        entry.scratch_bytes = call.footprint.scratch_bytes
        entry.is_replayable = is_replayable
        entry.is_in_place = bool(call.overwritten)
        self._position += 1
        self._released |= dict.fromkeys(call.overwritten, self._position)

    def found(self, value: Value, depth: int) -> None:
        """A search has found this in the node that is `depth` before the next one."""
        if self._forward_entries is None:
            self._searches.append((value, self._position, depth))

    def add_to_backward(self, footprint: Footprint) -> None:
        """After an operator of the backward pass."""
        self._entries[-1].cost += footprint.cost
        self.reserve(footprint.scratch_bytes)

    def reserve(self, nbytes: int) -> None:
        """Something that is not recorded is about to take this much more, for a while."""
        other_bytes = self._other_bytes + nbytes
        if self._forward_entries is None:
            self._append([], []).other_bytes = other_bytes
        else:
            self._entries[-1].other_bytes = max(self._entries[-1].other_bytes, other_bytes)

    def backward_begins(self) -> None:
        self._forward_entries = len(self._entries)
        self._append([], [])

    def unpacked(self, value: Value, node: int) -> None:
        if self._forward_entries is None:
            return
        if node != self._node:
            self._node = node
            self._append([], [])
        self._entries[-1].reads.append(value)

    def released(self, value: Value) -> None:
        """The script has let go of it."""
        if value in self._made and value not in self._released:
            self._released[value] = self._position
            self._entries[-1].released.append(value)

    def count(self, value: Value) -> None:
        """Count its storage as one of the planner's tensors, and not as other memory."""
        ref = value.storage_ref
        if ref is not None and ref.trace is not self and value in self._made:
            ref.trace = self
            self._traced_bytes += ref.nbytes

    def freed(self, ref: StorageRef) -> None:
        if ref.trace is self:
            self._traced_bytes -= ref.nbytes
        if ref.value is not None:
            self.released(ref.value)

    def made_opaque(self, old: Value, new: Value) -> None:
        if old not in self._made:
            return
        if self._forward_entries is not None:
            self._made.add(new)
            self._renamed[new] = self._renamed.get(old, old)
            if old in self._released:
                self._released[new] = self._released[old]
            return
        self._append([old], [new]).is_in_place = True
        self._released[old] = self._position

    def lost(self, value: Value) -> None:
        if self._forward_entries is None:
            self._overwritten.add(value)

    @property
    def _other_bytes(self) -> int:
        return self._ledger.live_bytes[self._device] - self._traced_bytes

    def _append(self, reads: list[Value], makes: list[Value]) -> _TraceEntry:
        self._made.update(makes)
        for value in makes:
            self.count(value)
        entry = _TraceEntry(reads, makes, self._other_bytes)
        self._entries.append(entry)
        return entry

    @property
    def unused_bytes(self) -> int:
        """What autograd has saved and never unpacked. The planner's graph cannot show that."""
        unpacked = {
            each for entry in self._entries[self._forward_entries :] for each in entry.reads
        }
        unpacked |= {self._renamed.get(each, each) for each in unpacked}
        found = {value for value, _, _ in self._searches if value in self._made}
        return sum(value.nbytes for value in found - unpacked - self._overwritten)

    def to_graph(self) -> TracedGraph:
        """The planner's graph. Call it after the backward pass."""
        assert self._forward_entries is not None
        builder = _GraphBuilder(self._overwritten, self._renamed)
        for entry in self._entries[: self._forward_entries]:
            builder.add(entry, is_forward=True)
        forward_operations = len(builder.costs)
        nodes: dict[int, int] = {}
        for count, entry in enumerate(self._entries[self._forward_entries :]):
            first = len(builder.costs)
            builder.add(entry, is_forward=False)
            nodes |= dict.fromkeys(range(first, len(builder.costs)), count)
        return TracedGraph(
            graph=builder.finish(forward_operations, set(self._released)),
            keys=[self._key(value) for value in builder.tensors],
            costs=builder.costs,
            nodes=nodes,
            searches=[
                FoundSave(self._key(value), position, depth)
                for value, position, depth in self._searches
            ],
            releases={self._key(value): position for value, position in self._released.items()},
            labels=[value.label for value in builder.tensors],
        )

    def _key(self, value: Value) -> ValueKey:
        value = self._renamed.get(value, value)
        return value.number - self._first_number, value.result_index


class _GraphBuilder:
    """Turns a trace's entries into the columns of the planner's `Graph`."""

    def __init__(self, overwritten: set[Value], renamed: dict[Value, Value]) -> None:
        self._overwritten = overwritten
        self._renamed = renamed
        self.tensors: dict[Value, int] = {}
        """Each value's number in the graph."""
        self.costs: list[int] = []
        self._pinned: set[Value] = set()
        """The values that cannot be recomputed."""
        self._held_late: set[Value] = set()
        """The values that the script still held when the backward pass began."""

        self._replay_costs: list[int] = []
        self._flops: list[int] = []
        self._scratch_bytes: list[int] = []
        self._corrections: list[int] = []
        self._producers: list[int] = []
        self._readers: list[int] = []
        self._read_tensors: list[int] = []
        self._in_place: list[int] = []

    def add(self, entry: _TraceEntry, is_forward: bool) -> None:
        reads = [self._renamed.get(each, each) for each in entry.reads]
        has_overwritten_input = any(
            each in self._overwritten and each in self._pinned for each in reads
        )
        for value in entry.makes:
            if has_overwritten_input or not entry.is_replayable or value.operation is None:
                self._pinned.add(value)
        self._add_operation(entry, reads, is_forward)

        # The script's hold on a value is an operation that reads it, and that is never replayed.
        released = [self._renamed.get(each, each) for each in entry.released]
        if not is_forward:
            self._held_late.update(released)
        only_held = [each for each in released if each not in reads and each not in entry.makes]
        if only_held:
            self._add_operation(_TraceEntry([], [], entry.other_bytes), only_held, is_forward)

    def _add_operation(self, entry: _TraceEntry, reads: list[Value], is_forward: bool) -> None:
        number = len(self.costs)
        self.costs.append(entry.cost)
        replay_cost = entry.cost + _HOST_COST
        if entry.flops:
            replay_cost *= MATMUL_WEIGHT
        self._replay_costs.append(replay_cost if is_forward else 0)
        self._flops.append(entry.flops)
        self._scratch_bytes.append(entry.scratch_bytes)
        self._corrections.append(max(entry.other_bytes, 0))
        for tensor in self._numbers(set(reads)):
            self._readers.append(number)
            self._read_tensors.append(tensor)
        for value in entry.makes:
            self.tensors[value] = len(self.tensors)
            self._producers.append(number)
        if entry.is_in_place and entry.makes:
            self._in_place.append(number)

    def finish(self, forward_operations: int, released: set[Value]) -> Graph:
        released = {self._renamed.get(each, each) for each in released}
        outputs = self.tensors.keys() - released - self._overwritten
        # A further rule for `must_save` has to leave out the overwritten values.
        must_save = self._pinned | self._held_late
        return Graph.of(
            forward_operations,
            flops=self._flops,
            costs=self._replay_costs,
            moved_bytes=[0] * len(self.costs),
            scratch_bytes=self._scratch_bytes,
            corrections=self._corrections,
            in_place=self._in_place,
            sizes=[value.nbytes for value in self.tensors],
            producers=self._producers,
            save_costs=[0] * len(self.tensors),
            readers=self._readers,
            read_tensors=self._read_tensors,
            outputs=self._numbers(outputs),
            must_save=self._numbers(must_save),
            never_save=self._numbers(self._overwritten - must_save),
        )

    def _numbers(self, values: set[Value]) -> list[int]:
        return sorted(self.tensors[each] for each in values if each in self.tensors)
