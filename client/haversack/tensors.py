"""A tensor by name, as warnings, errors and recordings show it."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from haversack.sizes import format_size

SHOWN = 5
"""How many rows a message has."""
WEIGHT = "weight"
GRADIENT = "gradient"
OPTIMIZER_STATE = "optimizer state"
"""These three stand in the place of an operator."""

Shape = tuple[int, ...]
Powers = tuple[tuple[int, ...], ...]

_INDEX = re.compile(r"(?<![^._/ -])\d+(?![^._/ -])")


@dataclass(frozen=True)
class NamedTensor:
    """One tensor, or several that are alike. What is not known is empty or None."""

    module: str
    """The path of the module that made or owns it, like `layers.*.mlp`."""
    operator: str
    """The operator that made it, or what it is to the model."""
    shape: Shape | None
    dtype: str
    nbytes: int
    """The size of each one."""
    count: int = 1

    @property
    def total_bytes(self) -> int:
        return self.count * self.nbytes

    @property
    def layout(self) -> str:
        """Like `2 x float32[8, 512]`."""
        shape = "" if self.shape is None else str(list(self.shape))
        text = f"{self.dtype}{shape}" or "unknown shape"
        return text if self.count == 1 else f"{self.count} x {text}"

    @property
    def origin(self) -> str:
        """Like `mm in lm_head`."""
        # The layers of a model that is a `Sequential` have only numbers for names.
        module = "several layers" if self.module == "*" else self.module
        if not self.operator:
            return f"in {module}" if module else "unknown origin"
        if not module:
            return self.operator
        if self.operator in (WEIGHT, GRADIENT, OPTIMIZER_STATE):
            return f"{self.operator} of {module}"
        return f"{self.operator} in {module}"

    def __str__(self) -> str:
        return f"{format_size(self.total_bytes):>10}  {self.layout}, {self.origin}"


@dataclass(frozen=True)
class PlanTensors:
    """The largest tensors of one plan of a graph, at the size that it was planned for."""

    at_peak: tuple[NamedTensor, ...] = ()
    saved: tuple[NamedTensor, ...] = ()
    """Those that wait on the device between its passes."""
    results: tuple[NamedTensor, ...] = ()
    growth: tuple[tuple[Shape, Powers], ...] = ()
    """For each of their shapes that is symbolic: each axis's powers of the graph's dims."""

    def scaled(self, ratios: Sequence[float]) -> PlanTensors:
        """For a call whose dims are these multiples of those that it was planned for."""
        growth = dict(self.growth)

        def scale(tensor: NamedTensor) -> NamedTensor:
            if tensor.shape is None or tensor.shape not in growth:
                return tensor
            factors = [math.prod(map(pow, ratios, powers)) for powers in growth[tensor.shape]]
            shape = tuple(round(a * b) for a, b in zip(tensor.shape, factors, strict=False))
            return replace(tensor, shape=shape, nbytes=round(tensor.nbytes * math.prod(factors)))

        groups = self.at_peak, self.saved, self.results
        at_peak, saved, results = (tuple(map(scale, tensors)) for tensors in groups)
        return PlanTensors(at_peak, saved, results)


def largest(tensors: Iterable[NamedTensor], rows: int | None = SHOWN) -> tuple[NamedTensor, ...]:
    """The rows with the most bytes, in which a model's repeated blocks count together."""
    groups: dict[NamedTensor, list[NamedTensor]] = defaultdict(list)
    for tensor in tensors:
        groups[replace(tensor, module=any_index(tensor.module), count=1)].append(tensor)
    joined = []
    for key, group in groups.items():
        is_one_module = len({each.module for each in group}) == 1
        module = group[0].module if is_one_module else key.module
        joined.append(replace(key, module=module, count=sum(each.count for each in group)))
    joined.sort(key=lambda tensor: tensor.total_bytes, reverse=True)
    return tuple(joined[:rows])


def any_index(path: str) -> str:
    """`blocks.3.fc1` is `blocks.*.fc1`."""
    return _INDEX.sub("*", path)
