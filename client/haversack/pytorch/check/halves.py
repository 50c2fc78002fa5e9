"""Finds what a choice of saved tensors will really hold, before the step first runs.

A copy of the graph is split as PyTorch will split it, and under inductor the code of each half is
generated. Both then run on fake tensors, with autograd's part between them played by hand: the
results stay alive, and each gets an incoming gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from haversack.pytorch.analysis.corrections import CheckedMemory, Half
from haversack.pytorch.analysis.pins import STORAGELESS
from haversack.pytorch.analysis.scratch import allocated_bytes
from haversack.pytorch.check.meter import Meter
from haversack.pytorch.compat import nodes, runtime
from haversack.pytorch.compat.compilation import Compilation, Trial
from haversack.pytorch.compat.partition import Choose, Partition


def check(
    partition: Partition,
    compilation: Compilation,
    trial: Trial,
    choose: Choose,
    device: torch.device,
) -> CheckedMemory:
    halves = partition.halves(choose)
    if trial.edit_halves:
        trial.edit_halves(halves.forward, halves.backward)
    halves = compilation.without_tokens(halves)
    # Lowering changes the halves, so all that is needed of them is read first.
    given, taken = (half.graph.find_nodes(op="placeholder") for half in halves[:2])
    examples = {node.name: node.meta["val"] for node in (*given, *taken)}
    outputs: Any = halves.forward.graph.output_node().args[0]
    names = [node.name for node in outputs[halves.results :]]
    fake = runtime.fake_mode()

    program = trial.forward(halves)
    with runtime.only(fake):
        inputs = [_like(examples[node.name]) for node in given]
        meter = Meter(device, inputs)
        results, forward = meter.run(program, list(inputs))
        saved = dict(zip(names, results[halves.results :], strict=True))
        del results[halves.results :]
        saved_bytes = meter.bytes_of(list(saved.values()))
        strides = [_strides(saved.get(node.name)) for node in taken]

    program = trial.backward(halves, strides)
    with runtime.only(fake):
        handed = [saved[n.name] if n.name in saved else _like(examples[n.name]) for n in taken]
        storageless = [v for node, v in zip(taken, handed, strict=True) if STORAGELESS in node.meta]
        meter.ignore(storageless)
        meter.count(handed)
        kept = [] if runtime.FREES_INCOMING_GRADIENTS else _tangents(taken, handed)
        # Inductor may recompute early, counting on frees that `retain_graph=True` puts off.
        if compilation.pending and compilation.pending.is_retained:
            kept += saved.values()
        saved.clear()
        gradients, backward = meter.run(program, handed)
        kept.clear()
        end = meter.live + _largest_copy(inputs, gradients)
    *marks, (_, last) = backward.marks
    backward = Half([*marks, (None, max(last, end))], backward.stored)
    return CheckedMemory(forward, backward, saved_bytes, meter.is_partial)


def check_forward(module: fx.GraphModule, trial: Trial, device: torch.device) -> int | None:
    """The peak of a graph with no backward pass. None if a branch or a loop was left out."""
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    program = trial.without_backward(module)
    with runtime.only(runtime.fake_mode()):
        meter = Meter(device, inputs := [*map(_like, examples)])
        peak = meter.run(program, list(inputs))[1].peak_bytes
    return None if meter.is_partial else peak


def _like(value: Any) -> Any:
    """An empty tensor like the example, or a plain integer, with this call's concrete sizes."""
    if isinstance(value, Tensor):
        shape, strides = nodes.hints(value.shape), nodes.hints(value.stride())
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
    return nodes.hint(value) if isinstance(value, torch.SymInt) else value


def _strides(value: object) -> tuple[int, ...] | None:
    return value.stride() if isinstance(value, Tensor) else None


def _tangents(placeholders: list[fx.Node], values: list[Any]) -> list[Any]:
    return [v for node, v in zip(placeholders, values, strict=True) if "tangents" in node.name]


def _largest_copy(inputs: list[Any], gradients: list[Any]) -> int:
    """Autograd copies a gradient that is not laid out as its weight is, one at a time."""

    def layout(tensor: Tensor) -> list[int]:
        return [step for step, n in zip(tensor.stride(), tensor.shape, strict=True) if n != 1]

    return max(
        (
            allocated_bytes(weight)
            for weight, gradient in zip(inputs, gradients, strict=False)
            if isinstance(weight, Tensor) and isinstance(gradient, Tensor)
            if weight.shape == gradient.shape and layout(weight) != layout(gradient)
        ),
        default=0,
    )
