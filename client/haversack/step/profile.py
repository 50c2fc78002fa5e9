"""What is known of a job's graphs and microbatches. `recordings.steps` keeps it in a file."""

from __future__ import annotations

from dataclasses import dataclass, field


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
    if that many fit in `room.backward`, and otherwise the one with which they hold least.
    """


@dataclass(frozen=True)
class PlanOption:
    """A plan of a graph, at one extent."""

    held: CallMemory
    extent: int
    """The bytes of all the graph's values that have symbolic sizes, or 1."""
    cost: int
    """Beyond that of PyTorch's own plan, which alone has 0."""
    recomputed_flops: int
    request: CompileRequest | None = None
    """None for an estimate, which has not been compiled."""
    loss_chunks: int = 0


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

    def held(self, option: PlanOption, extent: int) -> CallMemory:
        """At another extent, on the safe side: the weights' gradients may grow, but not shrink."""
        own, fixed = option.held, 0
        if extent < option.extent:
            fixed = min(self.gradient_bytes, own.backward)
        forward, saved = (size * extent // option.extent for size in (own.forward, own.saved))
        return CallMemory(forward, saved, fixed + (own.backward - fixed) * extent // option.extent)


@dataclass(frozen=True)
class Call:
    graph: str
    extent: int
    forward: int
    backward: int
    """Its two moments. Without a backward pass, the second is the number of moments."""


@dataclass(frozen=True)
class Microbatch:
    calls: tuple[Call, ...]
    outside: tuple[int, ...]
    """Per moment: the most that was held beyond the pass's start, besides what the calls held."""


@dataclass
class Profile:
    limit_bytes: int = 0
    overhead: int = 0
    """The thousandths of a limit that are left to the allocator, and to the error of a plan."""
    resident_bytes: int = 0
    """Held when a step starts: weights, optimizer state and the like."""
    carried_bytes: int = 0
    """Held besides when a later pass of a step starts: mostly gradients."""
    graphs: dict[str, GraphProfile] = field(default_factory=dict)
    microbatches: list[Microbatch] = field(default_factory=list)

    @property
    def base_bytes(self) -> int:
        return self.resident_bytes + self.carried_bytes

    def add(self, key: str, compiled: GraphProfile) -> PlanOption:
        """Takes in a compilation of a graph, whose own option is its last, and returns that."""
        *estimates, own = compiled.options
        graph = self.graphs.setdefault(key, compiled)
        graph.returned_bytes = compiled.returned_bytes
        kept = [option for option in graph.options if option.request not in (None, own.request)]
        # The latest estimates are those of the most likely sizes.
        estimates = estimates or [option for option in graph.options if not option.request]
        graph.options = [*kept, *estimates, own]
        return own

    def target_for(self, limit: int) -> int:
        return limit * (1000 - self.overhead) // 1000

    def limit_for(self, target: int) -> int:
        return -(-target * 1000 // (1000 - self.overhead))
