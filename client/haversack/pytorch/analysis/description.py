"""A joint graph as the planner's torch-free `Graph`, and the way back from a plan to nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from haversack.pytorch.analysis import fusion, own_operators, pins
from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.analysis.numbering import Numbering, is_always_handed
from haversack.pytorch.analysis.prices import Prices
from haversack.pytorch.analysis.scratch import allocated_bytes, in_channels_last, scratch_bytes
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.partition import Joint
from haversack_solver.peak.problem import Graph


@dataclass(frozen=True)
class Description:
    """Nodes go by their names, which are the same in every copy of the joint graph."""

    graph: Graph
    device: torch.device
    """The one whose memory is counted."""
    tensors: Sequence[fx.Node]
    operations: Sequence[fx.Node]
    held: Mapping[str, Sequence[int]]
    pinned: Sequence[int]
    """The tensors of `must_save` that are there for safety, and not by the user's tags."""
    tangents: Sequence[int]
    costs: Sequence[int]
    """Of running each operation, in either pass."""
    _joint: Joint
    _forward: Sequence[fx.Node]

    @property
    def work(self) -> int:
        return sum(self.costs)

    def tensors_of(self, names: Iterable[str]) -> list[int]:
        return sorted({tensor for name in names for tensor in self.held.get(name, ())})

    def handed(self, saved: Iterable[int]) -> list[str]:
        """All that the backward pass must be handed: these tensors, and inputs and sizes."""
        chosen = {self.tensors[tensor] for tensor in saved}
        chosen.update(filter(is_always_handed, self._forward))
        seen = set(pending := [*self._joint.backward])
        while pending:
            if (node := pending.pop()) not in chosen:
                sources = [source for source in node.all_input_nodes if source not in seen]
                seen.update(sources)
                pending += sources
        return [node.name for node in self._forward if node in chosen and node in seen]


@dataclass(frozen=True)
class Backend:
    """What the back end will do that changes memory: fuse kernels, or convert to channels-last."""

    fuses: bool = False
    channels_last: bool = False


def describe(joint: Joint, early: Collection[fx.Node], backend: Backend) -> Description:
    """`early` are nodes of the backward pass that the forward pass may compute and save."""
    copied = set(filter(fusion.is_converted_input, joint.inputs)) if backend.channels_last else ()
    step = Numbering(joint, early, copied)
    device = main_device(step.tensors)
    values = [node.meta["val"] for node in step.tensors]
    sizes = [allocated_bytes(v) if getattr(v, "device", None) == device else 0 for v in values]
    sizes = [
        0 if pins.STORAGELESS in n.meta else size
        for n, size in zip(step.tensors, sizes, strict=True)
    ]
    calls = [Call.at(node) for node in step.operations]
    # The backward pass's own work is paid for wherever it runs.
    required = set(joint.forward)
    all_flops = [flops_of(node) for node in step.operations]
    flops = [
        count * (node in required) for node, count in zip(step.operations, all_flops, strict=True)
    ]

    pinned, tagged, never_save = _rules(joint, step)
    fused, fused_again = _fused(step) if backend.fuses else (set(), set())
    offered = {t for t, node in enumerate(step.tensors) if pins.OFFERED_COPY in node.meta}
    fused, fused_again = fused | offered, fused_again | offered
    # Without fusion too, a chain of elementwise operations is priced by its one result. Otherwise
    # a narrow model would repeat its matmuls rather than its activation functions.
    inlined = fused_again if backend.fuses else _fused(step)[1]
    moved = _moved_bytes(step, sizes, inlined)
    prices = Prices.on(device)
    costs = [
        _cost(prices, node, call, count, size)
        for node, call, count, size in zip(step.operations, calls, all_flops, moved, strict=True)
    ]
    graph = Graph.of(
        step.forward_operations,
        flops=flops,
        moved_bytes=moved,
        costs=[
            cost * (node in required) for node, cost in zip(step.operations, costs, strict=True)
        ],
        # Writing what fusion would not have, and reading what no reader is yet charged for.
        save_costs=[
            prices.of_access(value, size) * ((tensor in fused) + (tensor in fused_again))
            for tensor, (value, size) in enumerate(zip(values, sizes, strict=True))
        ],
        scratch_bytes=[
            _scratch(node, in_channels_last(call) if backend.channels_last else call, backend)
            for node, call in zip(step.operations, calls, strict=True)
        ],
        sizes=sizes,
        producers=step.producers,
        readers=[reader for reader, reads in enumerate(step.reads) for _ in reads],
        read_tensors=[tensor for reads in step.reads for tensor in reads],
        outputs=step.outputs,
        must_save=sorted(pinned | tagged),
        never_save=sorted(never_save),
        fused=sorted(fused),
        fused_differently=sorted(t for t in fused ^ fused_again if t < step.forward_tensors),
        in_place=sorted(
            producer
            for producer in set(step.producers)
            if backend.fuses and fusion.may_overwrite(step.operations[producer])
        ),
    )
    held = {node.name: tensors for node, tensors in step.held.items()}
    tangents = step.tensors_of(step.tangents)
    return Description(
        *(graph, device, step.tensors, step.operations, held),
        *(sorted(pinned), tangents, costs, joint, step.forward),
    )


def flops_of(node: fx.Node) -> int:
    """With those of the graphs that it runs, once each."""
    if node.op != "call_function":
        return 0
    if own_operators.FORWARD_FLOPS in node.meta:
        return int(node.meta[own_operators.FORWARD_FLOPS])
    call = Call.at(node)
    bodies = () if call.is_attention else nodes.subgraphs(node)
    return call.flops + sum(flops_of(inner) for body in bodies for inner in body.graph.nodes)


def main_device(values: Iterable[fx.Node]) -> torch.device:
    """The accelerator that holds the most or, without any, the CPU."""
    sizes: Counter[torch.device] = Counter()
    for tensor in nodes.tensors_in([node.meta.get("val") for node in values]):
        if not tensor.is_cpu:
            sizes[tensor.device] += allocated_bytes(tensor)
    return sizes.most_common(1)[0][0] if sizes else torch.device("cpu")


def is_opaque(node: fx.Node) -> bool:
    """Whether the node runs a graph of its own, whose time and memory cannot be seen from here."""
    return bool(nodes.subgraphs(node)) and "flex_attention" not in str(node.target)


def _cost(prices: Prices, node: fx.Node, call: Call, flops: int, moved_bytes: int) -> int:
    if estimate := own_operators.estimate(call):
        return estimate.cost
    if fusion.is_generated(node):
        return prices.of_bytes(moved_bytes)
    return prices.of_kernel(call, flops, moved_bytes)


def _rules(joint: Joint, step: Numbering) -> tuple[set[int], set[int], set[int]]:
    """The tensors that are pinned, those tagged to be saved, and those that cannot be saved."""
    unrepeatable = set(pins.unrepeatable(joint, step.forward))
    # PyTorch may save any view of a tensor, if that lies outside the checkpoint or at its end.
    savable = set(step.tensors_of(n for n in step.forward if _may_be_saved(n))) | {*step.outputs}
    pinned, tagged, never_save = set(), set(), set()
    for tensor in range(step.forward_tensors):
        producer = step.operations[step.producers[tensor]]
        if producer in unrepeatable:
            pinned.add(tensor)
        elif pins.is_tagged_to_save(producer):
            tagged.add(tensor)
        elif producer.op == "placeholder" or (
            is_opaque(producer) and not pins.must_recompute(producer)
        ):
            pinned.add(tensor)
        elif tensor not in savable:
            never_save.add(tensor)
    return pinned, tagged, never_save


def _may_be_saved(node: fx.Node) -> bool:
    # PyTorch saves no symbolic float or boolean if it can help it.
    return isinstance(node.meta.get("val"), torch.Tensor) and not pins.must_recompute(node)


def _fused(step: Numbering) -> tuple[set[int], set[int]]:
    """The tensors that are fused in the pass that makes them, and those that are when rerun."""
    operations, tensors = step.forward_operations, step.forward_tensors
    forward = fusion.fused_tensors(
        step.operations[:operations], step.reads[:operations], step.producers[:tensors]
    )
    # The backward half that reruns the most is the whole joint graph.
    backward = fusion.fused_tensors(step.operations, step.reads, step.producers)
    backward.difference_update(step.outputs)
    own = forward.difference(step.outputs) | {tensor for tensor in backward if tensor >= tensors}
    return own, backward


def _moved_bytes(step: Numbering, sizes: Sequence[int], fused: Collection[int]) -> list[int]:
    """Per operation: the stored tensors that it reads and writes, inputs and weights included."""
    moved = [sum(sizes[tensor] for tensor in reads if tensor not in fused) for reads in step.reads]
    for index, node in enumerate(step.operations):
        if not fusion.is_generated(node):
            inputs = (source for source in node.all_input_nodes if not step.held.get(source))
            moved[index] += sum(allocated_bytes(source.meta.get("val")) for source in inputs)
    for tensor, producer in enumerate(step.producers):
        moved[producer] += 0 if tensor in fused else sizes[tensor]
    for index, node in enumerate(step.operations):
        if any(pins.STORAGELESS in source.meta for source in node.all_input_nodes):
            moved[index] = 0  # It seldom has anything to do.
    return moved


def _body_peak(body: fx.GraphModule) -> int:
    """An estimate on the safe side: nothing in it is fused."""
    held: dict[int | None, int] = {}
    last_use = {
        nodes.storage_of(s): node for node in body.graph.nodes for s in node.all_input_nodes
    }
    inputs = {None, *map(nodes.storage_of, body.graph.find_nodes(op="placeholder"))}
    peak = 0
    for node in body.graph.nodes:
        if (storage := nodes.storage_of(node)) not in inputs:
            held.setdefault(storage, allocated_bytes(node.meta["val"]))
        peak = max(peak, sum(held.values()) + _scratch(node, Call.at(node), Backend()))
        held = {
            storage: size for storage, size in held.items() if last_use.get(storage) is not node
        }
    return peak


def _scratch(node: fx.Node, call: Call, backend: Backend) -> int:
    """A result that nothing reads is scratch too."""
    if node.op != "call_function" or (backend.fuses and fusion.is_generated(node)):
        return 0
    if is_opaque(node):
        # Uncompiled, a loop may collect its results before it stacks them.
        results = nodes.tensors_in(call.result) if call.name == "scan" and not backend.fuses else ()
        return max(map(_body_peak, nodes.subgraphs(node))) + sum(map(allocated_bytes, results))
    unread = 0
    if isinstance(call.result, tuple | list) and not nodes.aliased_input(node):
        read = {user.args[1] for user in node.users if len(user.args) == 2}
        unread = sum(allocated_bytes(v) for i, v in enumerate(call.result) if i not in read)
    if estimate := own_operators.estimate(call):
        return estimate.scratch_bytes + unread
    return scratch_bytes(call) + (0 if pins.is_view(node) else unread)
