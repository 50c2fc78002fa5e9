"""Counts the bytes that fake tensors would take on one device."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from haversack.pytorch.analysis import own_operators
from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.analysis.corrections import Half
from haversack.pytorch.analysis.scratch import rounded, scratch_bytes
from haversack.pytorch.compat import nodes, runtime
from haversack.pytorch.compat.programs import Program


class Meter(runtime.DispatchMode):
    """A dispatch mode that counts live storages and scratch memory while a program runs."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, inputs: Iterable[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = 0
        self.is_partial = False
        self._device = device
        self._sizes: dict[int, int] = {}
        self.ignore(inputs)
        self._highest = 0
        self._marks: list[tuple[str | None, int]] = []
        self._program: Program | None = None

    @property
    def peak_bytes(self) -> int:
        return max([self._highest, *(held for _, held in self._marks)])

    def run(self, program: Program, inputs: list[Any]) -> tuple[list[Any], Half]:
        self._program, self._marks, self._highest = program, [], self.live
        with self:
            results = list(program(inputs))
        return results, Half([*self._marks, (None, self._highest)], program.stored)

    def ignore(self, values: Iterable[Any]) -> None:
        """Count these tensors as 0 bytes. They must outlive the meter's use, as ids are reused."""
        self._sizes |= {id(each.untyped_storage()): 0 for each in nodes.tensors_in(list(values))}

    def count(self, values: Any) -> None:
        """Take note of new storages, until each is freed."""
        for tensor in nodes.tensors_in(values):
            storage = tensor.untyped_storage()
            if id(storage) not in self._sizes and tensor.device == self._device:
                self._sizes[id(storage)] = size = rounded(
                    nodes.hint(storage.nbytes()), self._device
                )
                self.live += size
                weakref.finalize(storage, self._free, id(storage))

    def bytes_of(self, values: Any) -> int:
        storages = {id(tensor.untyped_storage()) for tensor in nodes.tensors_in(values)}
        return sum(self._sizes.get(storage, 0) for storage in storages)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default:
            # False ends a loop. No size depends on it, or the graph would not be checked.
            dtype = args[0].dtype
            self.is_partial |= dtype is torch.bool
            return False if dtype is torch.bool else 1.0 if dtype.is_floating_point else 1
        if str(func) == "invoke_subgraph":
            with self:
                return args[0](*args[2:])
        if str(func) == nodes.WAIT:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.prim.device.default or getattr(func, "is_view", False):
            return result
        self.count(result)
        call = Call.of(func, args, kwargs or {}, result)
        self.live += own_operators.holding(call)
        runs_graph = any(isinstance(each, torch.fx.GraphModule) for each in args)
        self.is_partial |= runs_graph and not call.is_attention
        is_here = any(operand.device == self._device for operand in call.operands)
        own = own_operators.checked_scratch(call)
        scratch = scratch_bytes(call) if own is None else own
        self._highest = max(self._highest, self.live + scratch * is_here)
        if self._program and (call.is_library or own is not None):
            self._marks.append((self._program.running(), self._highest))
            self._highest = 0
        return result

    def _free(self, storage: int) -> None:
        self.live -= self._sizes.pop(storage)
