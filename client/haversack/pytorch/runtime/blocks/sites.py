"""What is known of one block, and of all the blocks that are like it."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from haversack.pytorch.analysis.prices import Prices
from haversack.pytorch.compat import modules
from haversack.pytorch.report import log
from haversack.pytorch.runtime.blocks.rerun import Freed
from haversack.step.blocks import BlockFigures, Sample
from haversack.step.profile import CHECKPOINTED, CompileRequest, Size

# Each byte that a block saves is written once, and read at least once.
_TRAFFIC = 2


class BlockGraph:
    """Blocks of one structure, called in one way. To the controller they are one graph."""

    def __init__(self, key: str, name: str, site: Site, inputs: Sequence[Tensor]) -> None:
        self.key, self.figures, self.device = key, BlockFigures(name), inputs[0].device
        self._rank, self._item_bytes = inputs[0].dim(), inputs[0].element_size()
        matrices = [weight for weight in site.weights() if weight.dim() > 1]
        self.weights = sum(weight.numel() for weight in matrices)
        self._is_convolution = self._rank > 2 and any(w.dim() == self._rank for w in matrices)
        self.needs_measuring = self.needs_trial = True
        """`needs_measuring` is set anew for each block that is called. One trial serves for all."""

    def size(self, sizes: tuple[int, ...]) -> Size:
        return Size(self.extent(sizes), sizes)

    def extent(self, dims: tuple[int, ...]) -> int:
        """The bytes of the main input. Other inputs' lengths count as further copies of it."""
        own, others = dims[: self._rank], dims[self._rank :]
        per_length = math.prod(own) // math.prod(own[1:-1])
        return max(self._item_bytes * (math.prod(own) + per_length * sum(others)), 2)

    def compile(self, request: CompileRequest, apart: object) -> None:
        """Nothing to compile, since a block has all its options from the start."""

    def usable(self, request: CompileRequest, sizes: tuple[int, ...]) -> CompileRequest:
        is_known = not self.needs_measuring and self.figures.explains(self.size(sizes))
        return request if is_known else CHECKPOINTED

    def sample(self, size: Size, freed: Freed, copied: int, input_bytes: int) -> Sample:
        """What a call has shown. Its cost is estimated as each weight multiplied with each row."""
        own = size.dims[: self._rank] or (1,)
        rows = math.prod(own) // own[1 if self._is_convolution else -1]
        flops, prices = max(2 * self.weights * rows, 1), Prices.on(self.device)
        width = 2 if torch.is_autocast_enabled(self.device.type) else self._item_bytes
        arithmetic = prices.of_flops(flops, width, self._is_convolution)
        cost = arithmetic + prices.of_bytes(_TRAFFIC * sum(freed.storages))
        return Sample(size, freed.storages, freed.places, copied, flops, max(cost, 1), input_bytes)


class Site:
    """A block, or a function that the script passes to `checkpoint`. It holds no module."""

    def __init__(self, name: str, module: nn.Module | None, is_scripts: bool) -> None:
        self.name, self.is_scripts = name, is_scripts
        parts = [] if module is None else list(module.modules())
        self._tables = [table for part in parts if (table := modules.weight_table(part))]
        self._structure = re.sub(r" at 0x\w+", "", repr(module)) if parts else name
        self._graphs: dict[Hashable, BlockGraph] = {}
        self.vetted: set[BlockGraph] = set()
        self.is_left_alone = False
        self.has_checkpoints = False
        """Whether the script calls `checkpoint` inside it."""

    def weights(self) -> list[Tensor]:
        return [w for table in self._tables for w in table.values() if w is not None]

    def leave_alone(self, reason: str) -> None:
        if not self.is_left_alone:
            self.is_left_alone = True
            how = "keeps the script's checkpoint" if self.is_scripts else "is never checkpointed"
            log(f"block {self.name} {how}, because {reason}")

    def hand_over(self) -> None:
        """If the script has checkpoints inside it, those become the choices in its place."""
        self.is_left_alone |= self.has_checkpoints and not self.is_scripts

    def graph(
        self, way: Hashable, inputs: Sequence[Tensor], known: dict[str, BlockGraph]
    ) -> BlockGraph:
        """The graph for this way of calling the block.

        A U-Net has equal blocks at several resolutions, which their first shapes tell apart.
        """
        if way not in self._graphs:
            text = f"{self._structure}{way}{[tuple(each.shape) for each in inputs]}"
            key = hashlib.sha256(text.encode()).hexdigest()[:16]
            if key not in known:
                known[key] = BlockGraph(key, self.name, self, inputs)
            self._graphs[way] = known[key]
        return self._graphs[way]


def sizing_inputs(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A call's main input, and others like it with lengths of their own, such as an encoder's."""
    usable = [t for t in tensors if not (t.is_nested or isinstance(t, nn.Parameter))]
    if not usable:
        return []
    main = max(usable, key=lambda each: (each.requires_grad, each.is_floating_point()))
    return [main] + [
        each
        for each in usable
        if each.requires_grad
        and each.dim() == main.dim() > 2
        and each.shape[-1] == main.shape[-1]
        and each.shape[1:-1] != main.shape[1:-1]
    ]


def dims_of(inputs: Sequence[Tensor]) -> tuple[int, ...]:
    main, *others = inputs
    dims = *main.shape, *(math.prod(each.shape[1:-1]) for each in others)
    return tuple(max(dim, 1) for dim in dims) or (1,)


def way_of(value: Any) -> Hashable:
    """All of an argument that may change what a block saves, apart from its size."""
    if isinstance(value, Tensor):
        return value.dtype, value.dim(), value.requires_grad
    return value if value is None or isinstance(value, bool) else type(value).__name__
