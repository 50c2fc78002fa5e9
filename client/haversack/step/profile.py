"""What is known of a job's graphs and microbatches. `recordings.steps` keeps it in a file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from haversack.step.requests import CallMemory, CompileRequest
from haversack.tensors import PlanTensors
from haversack_solver.columns import Column
from haversack_solver.peak.stages import TRAFFIC

Rows = tuple[tuple[int, ...], ...]
"""A small matrix of integers, as `Growth` has them."""
Bytes = TypeVar("Bytes", int, Column)
MAX_POWER = 8
"""The highest power of a dim in the size of a tensor."""


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class Size(NamedTuple):
    """How large a call is."""

    extent: int
    """The bytes of all the graph's values that have symbolic sizes, or 1."""
    dims: tuple[int, ...] = ()
    """The values of the symbols that `extent` depends on. Empty if they are not known."""

    def is_within(self, other: Size, slack: float = 0) -> bool:
        """Whether the extent and each dim are at most `other`'s, plus the share `slack`."""
        pairs = [(self.extent, other.extent), *zip(self.dims, other.dims, strict=False)]
        return all(own <= theirs * (1 + slack) for own, theirs in pairs)

    def joined(self, other: Size) -> Size:
        """The smallest size that both are within."""
        dims = tuple(map(max, self.dims, other.dims))
        return Size(max(self.extent, other.extent), dims)

    def ratio_to(self, other: Size) -> float:
        """The larger ratio, by extent or by dims. Code outside a graph often follows the tokens."""
        extent_ratio = self.extent / other.extent
        dim_ratios = [own / theirs for own, theirs in zip(self.dims, other.dims, strict=False)]
        return max(extent_ratio, math.prod(dim_ratios)) if dim_ratios else extent_ratio


@dataclass(frozen=True)
class HostRoom:
    """What plans may offload, and how fast."""

    limit_bytes: int = 0
    gigabytes_per_second: int = 1
    is_last_resort: bool = True
    """Whether plans offload only if nothing else fits, and not wherever it is cheaper."""

    def time_for(self, size: Bytes) -> Bytes:
        """The picoseconds that one copy of `size` bytes takes."""
        return size * 1000 // self.gigabytes_per_second

    def offload_cost(self, nbytes: int, work: int, recompute_cost: int = 0) -> int:
        """The picoseconds that offloading `nbytes` adds, if the copies overlap other passes.

        A copy is waited for only where it takes longer than the pass beside it. It also slows that
        pass a little, by its traffic in the device's memory.

        Args:
            nbytes: What is copied to the host, and back.
            work: The time of both passes, of which the forward pass takes a third.
            recompute_cost: What recomputing adds to the backward pass.
        """
        copy = self.time_for(nbytes)
        forward = work // 3
        backward = 2 * forward + recompute_cost
        return max(copy - forward, 0) + max(copy - backward, 0) + copy // TRAFFIC


@dataclass(frozen=True)
class Growth:
    """How a plan's memory follows the dims of a call.

    Tensors fall into classes by their powers of the dims. With the dims (batch, length), a hidden
    state has the powers (1, 1), attention's scores have (1, 2), and a weight's gradient (0, 0).
    A row has the bytes of each class at one instant. So at twice the length, the row (10, 4, 3)
    stands for 2 * 10 + 4 * 4 + 3 bytes.
    """

    dims: tuple[int, ...]
    """Those at which the rows were counted."""
    powers: Rows
    """For each class: its power of each dim."""
    forward: Rows
    saved: Rows
    backward: Rows
    """Each of these three has a row for every instant that is its peak at some size."""

    def scaled(self, held: CallMemory, dims: tuple[int, ...]) -> CallMemory:
        """What a plan holds at `dims`, if it holds `held` at `self.dims`."""
        ratios = [new / old for new, old in zip(dims, self.dims, strict=True)]
        factors = [math.prod(map(pow, ratios, powers)) for powers in self.powers]
        return CallMemory(
            forward=_scaled_bytes(held.forward, self.forward, factors),
            saved=_scaled_bytes(held.saved, self.saved, factors),
            backward=_scaled_bytes(held.backward, self.backward, factors),
        )


def _scaled_bytes(nbytes: int, rows: Rows, factors: Sequence[float]) -> int:
    """`factors` says how much each class of tensors grows."""
    old_peak = max(sum(row) for row in rows)
    new_peak = max(
        sum(size * factor for size, factor in zip(row, factors, strict=True)) for row in rows
    )
    # The rows lack scratch memory, and what the compiler's schedule has added or spared.
    rest = nbytes - old_peak
    rest_factor = max(factors) if rest > 0 else max(new_peak, 0) / max(old_peak, 1)
    return max(round(new_peak + rest * rest_factor), 0)


@dataclass(frozen=True)
class PlanOption:
    """A plan of a graph, at one size."""

    held: CallMemory
    extent: int
    """The `Size.extent` that the figures are for."""
    cost: int
    """The estimated picoseconds beyond those of PyTorch's own plan, which alone has 0."""
    recomputed_flops: int
    request: CompileRequest | None = None
    """What the option was compiled for. None for an estimate, which has not been compiled."""
    loss_chunks: int = 0
    growth: Growth | None = None
    rewrites: tuple[str, ...] = ()
    """What is changed in the graph besides its loss, in words."""
    offloaded_bytes: int = 0
    """What the graph itself moves to the host and back, as it runs."""
    offloads_saved: bool = False
    """Whether the call's saved tensors and input are moved to the host after its forward pass."""
    is_forecast: bool = False
    """Whether it was planned for an expected room, which the graph's calls may not find."""
    tensors: PlanTensors = field(default=PlanTensors(), compare=False, repr=False)

    @property
    def is_compiled(self) -> bool:
        return self.request is not None

    def cost_at(self, size: Size) -> int:
        return self.cost * size.extent // self.extent


@dataclass
class GraphProfile:
    """What is known of one graph: its options, and the figures that they share."""

    name: str
    gradient_bytes: int
    options: list[PlanOption]
    flops: int
    extent: int
    """The `Size.extent` that `flops` were counted at."""
    returned_bytes: int = 0
    """The bytes of the logits that the graph returns beside a loss that could be chunked."""
    work: int = 0
    """The estimated picoseconds of both passes at `extent`, with no limit. 0 if unknown."""
    input_bytes: int = 0
    """The bytes of a call's input activations, at `extent`. They count as outside the call."""
    compile_seconds: float = 0.0
    """The longest that a compilation of the graph has taken."""
    outlook: list[PlanOption] = field(default_factory=list)
    """Rough estimates, which only tell a server what other limits would cost. None is ever run."""

    @property
    def can_give_back(self) -> bool:
        """Whether its calls can run again with a leaner plan. No other graph gets a forecast."""
        return any(option.is_forecast for option in self.options)

    def work_at(self, size: Size) -> int:
        return self.work * size.extent // self.extent

    def option_for(self, request: CompileRequest | None) -> PlanOption:
        return next(option for option in self.options if option.request == request)

    def movable_bytes(self, option: PlanOption, size: Size) -> int:
        """What could be moved to the host after a call: its input, and all that it has saved."""
        return self.input_bytes * size.extent // self.extent + self.held(option, size).saved

    def offloaded_saved_bytes(self, option: PlanOption, size: Size) -> int:
        """The bytes that this option moves to the host between a call's passes."""
        return self.movable_bytes(option, size) if option.offloads_saved else 0

    def host_bytes(self, option: PlanOption, size: Size) -> int:
        """All that a call with this option keeps on the host."""
        by_graph = option.offloaded_bytes * size.extent // option.extent
        return by_graph + self.offloaded_saved_bytes(option, size)

    def with_offload(self, option: PlanOption, host: HostRoom) -> PlanOption:
        """The option with `offloads_saved`, priced as if its copies overlap a call like itself."""
        size = Size(option.extent)
        copies = host.offload_cost(
            self.movable_bytes(option, size), self.work_at(size), option.cost
        )
        cost = option.cost + copies + 1  # Only PyTorch's own plan is free.
        return replace(option, cost=cost, offloads_saved=True)

    def held(self, option: PlanOption, size: Size) -> CallMemory:
        """What the option holds at this size.

        Without dims it errs on the safe side: the weights' gradients grow, but never shrink.
        """
        if option.growth and len(size.dims) == len(option.growth.dims):
            return option.growth.scaled(option.held, size.dims)
        held = option.held
        fixed_bytes = min(self.gradient_bytes, held.backward) if size.extent < option.extent else 0
        return CallMemory(
            forward=held.forward * size.extent // option.extent,
            saved=held.saved * size.extent // option.extent,
            backward=fixed_bytes + (held.backward - fixed_bytes) * size.extent // option.extent,
        )


@dataclass(frozen=True)
class MeasuredCall:
    """One call of a graph, in a microbatch that was measured."""

    graph: str
    size: Size
    forward: int
    """The moment of the forward pass."""
    backward: int
    """The moment of the backward pass. Without one, it is the number of moments."""
    abandoned_at: int | None = None
    """The last moment with its saved tensors, if the job freed them without a backward pass."""

    @property
    def end_of_wait(self) -> int:
        """The first moment in which the call no longer waits."""
        return self.backward if self.abandoned_at is None else self.abandoned_at + 1


@dataclass(frozen=True)
class Microbatch:
    """A measured or expected microbatch: its calls in order, and the memory outside them."""

    calls: tuple[MeasuredCall, ...]
    outside: tuple[int, ...]
    """Per moment: the most that was held beyond its start, besides what the calls held."""
    carried_bytes: int = 0
    """Held at its start beyond the step's start: mostly the gradients of earlier microbatches."""

    @property
    def first(self) -> MeasuredCall:
        return self.calls[0]

    @cached_property
    def graph_sizes(self) -> dict[str, Size]:
        """For each graph: the size of its largest call, which all its calls are planned for."""
        sizes: dict[str, Size] = {}
        for call in self.calls:
            sizes[call.graph] = sizes.get(call.graph, call.size).joined(call.size)
        return sizes

    @property
    def max_outside_bytes(self) -> int:
        """Within the planned moments."""
        return max(self.outside[: self.planned_moments])

    @property
    def planned_moments(self) -> int:
        """The number of moments up to the last backward pass. No plan affects later ones."""
        return min(max(call.backward for call in self.calls) + 1, len(self.outside))


@dataclass
class Profile:
    """All that is known of a job: its limit, what it always holds, its graphs and microbatches."""

    limit_bytes: int = 0
    overhead: int = 0
    """The thousandths of a limit that are left to the allocator, and to the error of a plan."""
    resident_bytes: int = 0
    """Held when a step starts: weights, optimizer state and the like."""
    carried_bytes: int = 0
    """What this microbatch carries at its start, beyond the most that any measured one did."""
    graphs: dict[str, GraphProfile] = field(default_factory=dict)
    microbatches: list[Microbatch] = field(default_factory=list)
    compilations: int = 0
    """The compilations of this run that gave an option, even from a cache.

    `Tally` and `StepPlanner` compare it with an earlier count, to notice new options.
    """
    host: HostRoom = HostRoom()
    reserve_bytes: int = 0
    """What the device offers beyond a limit of "auto". The job would have it without Haversack."""
    needs_offload: bool = False
    """Whether the job has been seen not to fit on the device alone."""

    @property
    def max_bytes_without_offload(self) -> int:
        """How much the lowest plans may hold before anything is offloaded."""
        if self.needs_offload or not self.host.is_last_resort:
            return self.target_bytes
        return self.limit_bytes + self.reserve_bytes

    @property
    def has_dims(self) -> bool:
        """Whether any graph has symbolic sizes."""
        return any(graph.extent > 1 for graph in self.graphs.values())

    @property
    def base_bytes(self) -> int:
        """What is held in every moment of the running microbatch."""
        return self.resident_bytes + self.carried_bytes

    @property
    def target_bytes(self) -> int:
        """What plans aim at: the limit, less the overhead."""
        return self.target_for(self.limit_bytes)

    def add(self, key: str, compiled: GraphProfile) -> PlanOption:
        """Take in a compilation of a graph. Returns its new option, which is its last."""
        *estimates, new = compiled.options
        self.compilations += 1
        graph = self.graphs.setdefault(key, compiled)
        graph.returned_bytes = compiled.returned_bytes
        graph.outlook = compiled.outlook or graph.outlook
        graph.compile_seconds = max(graph.compile_seconds, compiled.compile_seconds)
        kept = [each for each in graph.options if each.is_compiled and each.request != new.request]
        # New estimates replace the old ones, since their sizes are more likely to come again.
        if not estimates:
            estimates = [each for each in graph.options if not each.is_compiled]
        graph.options = [*kept, *estimates, new]
        return new

    def current(self, key: str, option: PlanOption) -> PlanOption:
        """The option with its latest figures, since it may have been compiled again."""
        graph = self.graphs[key]
        own = graph.option_for(option.request)
        return graph.with_offload(own, self.host) if option.offloads_saved else own

    def target_for(self, limit: int) -> int:
        return limit * (1000 - self.overhead) // 1000

    def limit_for(self, target: int) -> int:
        return ceil_div(target * 1000, 1000 - self.overhead)
