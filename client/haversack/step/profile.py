"""What is known of a job's graphs and microbatches. `recordings.steps` keeps it in a file."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from haversack_solver.columns import Column
from haversack_solver.peak.stages import TRAFFIC

Rows = tuple[tuple[int, ...], ...]
Bytes = TypeVar("Bytes", int, Column)
MOST_POWER = 8
"""Of a dim, in the size of a tensor."""


class Size(NamedTuple):
    """How large a call is."""

    extent: int
    """The bytes of all the graph's values that have symbolic sizes, or 1."""
    dims: tuple[int, ...] = ()
    """The values of the symbols that those depend on. Empty if they are not known."""

    def is_within(self, other: Size, slack: float = 0) -> bool:
        pairs = [(self.extent, other.extent), *zip(self.dims, other.dims, strict=False)]
        return all(own <= most * (1 + slack) for own, most in pairs)

    def joined(self, other: Size) -> Size:
        """One that both are within."""
        dims = tuple(map(max, self.dims, other.dims))
        return Size(max(self.extent, other.extent), dims)

    def ratio_to(self, other: Size) -> float:
        """By the measure that has grown most. Code outside a graph often follows the tokens."""
        dims = [own / was for own, was in zip(self.dims, other.dims, strict=False)]
        return max(self.extent / other.extent, math.prod(dims) if dims else 0)


@dataclass(frozen=True)
class CallMemory:
    """What a call holds beyond what is there anyway."""

    forward: int
    saved: int
    """Between its passes, besides its results."""
    backward: int
    """With what it saved, and without its results and incoming gradients."""


@dataclass(frozen=True)
class CompileRequest:
    """What a graph is compiled for."""

    room: CallMemory
    sizes: tuple[int, ...] = ()
    """The values of its symbols. Empty for those that it was traced with."""
    repeats: int = 0
    """While the step is unknown: how many calls like it to expect. PyTorch's own plan is then used
    if that many fit in `room.backward`, and otherwise the one with which they hold least. That
    one makes no costly rewrite, if they fit in `room.forward` without. It offloads only if it
    does not fit in `room.saved`, and never if that is 0.
    """
    calls: int = field(default=1, compare=False, repr=False)
    """How many calls are to share the host's memory."""


@dataclass(frozen=True)
class HostRoom:
    """What plans may offload, and how fast."""

    limit_bytes: int = 0
    gigabytes_per_second: int = 1
    is_last_resort: bool = True
    """Whether they offload only if nothing else fits, and not wherever it is cheaper."""

    def time_for(self, size: Bytes) -> Bytes:
        """Of one copy, in picoseconds."""
        return size * 1000 // self.gigabytes_per_second


CHECKPOINTED = CompileRequest(CallMemory(0, 0, 0), (), 1)
AS_WRITTEN = CompileRequest(CallMemory(0, 0, 1), (), 0)
"""These stand for the two main options of an uncompiled block."""
AMPLE = CompileRequest(CallMemory(0, 0, 1 << 47), (), 1)
"""For PyTorch's own plan."""


@dataclass(frozen=True)
class Growth:
    """How a plan's memory follows the dims of a call.

    Tensors fall into classes by their powers of the dims: for (rows, length), attention's scores
    have (1, 2) and a weight's gradient (0, 0). A row has the bytes of each class at one instant.
    """

    dims: tuple[int, ...]
    powers: Rows
    forward: Rows
    saved: Rows
    backward: Rows
    """The instants that are the highest at some size."""

    def scaled(self, held: CallMemory, dims: tuple[int, ...]) -> CallMemory:
        ratios = [new / old for new, old in zip(dims, self.dims, strict=True)]
        factors = [math.prod(map(pow, ratios, powers)) for powers in self.powers]

        def scale(size: int, rows: Rows) -> int:
            now = max(sum(a * b for a, b in zip(row, factors, strict=True)) for row in rows)
            was = max(map(sum, rows))
            # The rest is scratch memory, and what the compiler's schedule added or spared.
            rest = (size - was) * (max(factors) if size > was else max(now, 0) / max(was, 1))
            return max(round(now + rest), 0)

        return CallMemory(
            scale(held.forward, self.forward),
            scale(held.saved, self.saved),
            scale(held.backward, self.backward),
        )


@dataclass(frozen=True)
class PlanOption:
    """A plan of a graph, at one size."""

    held: CallMemory
    extent: int
    cost: int
    """Beyond that of PyTorch's own plan, which alone has 0."""
    recomputed_flops: int
    request: CompileRequest | None = None
    """None for an estimate, which has not been compiled."""
    loss_chunks: int = 0
    growth: Growth | None = None
    rewrites: tuple[str, ...] = ()
    """What is changed in the graph besides its loss, in words."""
    offloaded_bytes: int = 0
    """What the graph itself moves to the host and back, as it runs."""
    offloads_saved: bool = False
    """Whether all that it saves, and its input, is moved there after it has run."""


@dataclass
class GraphProfile:
    name: str
    gradient_bytes: int
    options: list[PlanOption]
    flops: int
    extent: int
    """The one that `flops` were counted at."""
    returned_bytes: int = 0
    """Of the logits that it returns beside a loss that could be cut into chunks."""
    work: int = 0
    """The estimated picoseconds of both passes at `extent`, with no limit. 0 if unknown."""
    input_bytes: int = 0
    """Of the activations that a call is given, at `extent`. They count as outside the call."""

    @property
    def is_block(self) -> bool:
        """Whether it is uncompiled, and so has all the options that it can have."""
        return any(option.request == AS_WRITTEN for option in self.options)

    def is_part(self, option: PlanOption) -> bool:
        """Whether it checkpoints only a part of a block."""
        return self.is_block and option.request not in (AS_WRITTEN, CHECKPOINTED)

    def option_for(self, request: CompileRequest | None) -> PlanOption:
        return next(option for option in self.options if option.request == request)

    def movable_bytes(self, option: PlanOption, size: Size) -> int:
        """What could be moved to the host after a call. Of a block, that is only its input."""
        given = self.input_bytes * size.extent // self.extent
        if self.is_block:
            return given * (option.request == CHECKPOINTED)
        return given + self.held(option, size).saved

    def away_bytes(self, option: PlanOption, size: Size) -> int:
        """What is moved."""
        return self.movable_bytes(option, size) if option.offloads_saved else 0

    def host_bytes(self, option: PlanOption, size: Size) -> int:
        return option.offloaded_bytes * size.extent // option.extent + self.away_bytes(option, size)

    def offloading(self, option: PlanOption, host: HostRoom) -> PlanOption:
        """With `offloads_saved`. Its copies run beside a call that is taken to be like itself."""
        copy = host.time_for(self.movable_bytes(option, Size(option.extent)))
        forward = self.work * option.extent // self.extent // 3
        waiting = max(copy - forward, 0) + max(copy - 2 * forward - option.cost, 0)
        cost = option.cost + waiting + copy // TRAFFIC + 1
        return replace(option, cost=cost, offloads_saved=True)

    def held(self, option: PlanOption, size: Size) -> CallMemory:
        """Without dims it errs on the safe side: the weights' gradients grow, but never shrink."""
        if option.growth and len(size.dims) == len(option.growth.dims):
            return option.growth.scaled(option.held, size.dims)
        own, extent = option.held, size.extent
        fixed = min(self.gradient_bytes, own.backward) if extent < option.extent else 0
        forward, saved = (each * extent // option.extent for each in (own.forward, own.saved))
        return CallMemory(forward, saved, fixed + (own.backward - fixed) * extent // option.extent)


@dataclass(frozen=True)
class Call:
    graph: str
    size: Size
    forward: int
    backward: int
    """Its two moments. Without a backward pass, the second is the number of moments."""
    dropped: int | None = None
    """The last moment in which it held what it saved, if the job let go of that unused."""


@dataclass(frozen=True)
class Microbatch:
    calls: tuple[Call, ...]
    outside: tuple[int, ...]
    """Per moment: the most that was held beyond its start, besides what the calls held."""
    carried_bytes: int = 0
    """Held at its start beyond the step's start: mostly the gradients of earlier microbatches."""

    @property
    def planned_moments(self) -> int:
        """How many of the first moments a plan has any bearing on."""
        return min(max(call.backward for call in self.calls) + 1, len(self.outside))


@dataclass
class Profile:
    limit_bytes: int = 0
    overhead: int = 0
    """The thousandths of a limit that are left to the allocator, and to the error of a plan."""
    resident_bytes: int = 0
    """Held when a step starts: weights, optimizer state and the like."""
    carried_bytes: int = 0
    """Held besides when a microbatch starts, beyond what any that was measured has carried."""
    graphs: dict[str, GraphProfile] = field(default_factory=dict)
    microbatches: list[Microbatch] = field(default_factory=list)
    compilations: int = 0
    """Those of this run, which tells when the options have changed."""
    host: HostRoom = HostRoom()

    @property
    def base_bytes(self) -> int:
        return self.resident_bytes + self.carried_bytes

    @property
    def target_bytes(self) -> int:
        return self.target_for(self.limit_bytes)

    def add(self, key: str, compiled: GraphProfile) -> PlanOption:
        """Takes in a compilation of a graph, whose own option is its last, and returns that."""
        *estimates, own = compiled.options
        self.compilations += 1
        graph = self.graphs.setdefault(key, compiled)
        graph.returned_bytes = compiled.returned_bytes
        kept = [option for option in graph.options if option.request not in (None, own.request)]
        # The latest estimates are those of the most likely sizes.
        estimates = estimates or [option for option in graph.options if not option.request]
        graph.options = [*kept, *estimates, own]
        return own

    def current(self, key: str, option: PlanOption) -> PlanOption:
        """With its latest figures. A request may have been compiled or measured again since."""
        graph = self.graphs[key]
        own = graph.option_for(option.request)
        return graph.offloading(own, self.host) if option.offloads_saved else own

    def target_for(self, limit: int) -> int:
        return limit * (1000 - self.overhead) // 1000

    def limit_for(self, target: int) -> int:
        return -(-target * 1000 // (1000 - self.overhead))
