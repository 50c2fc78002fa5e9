"""What a controller is given. `pytorch.runtime` has the real ones, and the tests simulate them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from haversack.step.profile import CompileRequest, GraphProfile, HostRoom, Profile, Size


class Reading(NamedTuple):
    """The bytes that tensors take, from one mark to the next."""

    start: int
    peak: int


class Capacity(NamedTuple):
    total: int
    offered: int
    """What this process's allocator can have now, with what it has."""
    reserve: int
    """What "auto" leaves of that to libraries, which take memory at their first use."""


class Usage(NamedTuple):
    """What an allocator took from the device in one microbatch."""

    reserved_bytes: int
    """At its highest."""
    has_retried: bool
    """Whether it had to free its cache to go on, which is slow."""


@dataclass(frozen=True)
class Inventory:
    """What a job holds, and what it is about to."""

    live_bytes: int
    model_bytes: int
    """The part of that which is weights, their gradients and optimizer state."""
    weights: int
    """Their number of elements, before any sharding."""
    gradient_bytes: int
    """What the weights that have no gradient yet will get."""
    state_bytes: int
    """The least that the optimizers that have not run yet will allocate."""


class Allocator(Protocol):
    """A device's caching allocator."""

    def usage(self) -> Usage:
        """Of the microbatch that the meter has just stopped measuring."""

    def prepare(self, is_steady: bool, is_crowded: bool) -> None:
        """Before a microbatch. Whether it repeats the last one, and fills much of the limit."""

    def release(self) -> None:
        """Give the device back all that is cached."""

    def restart_reading(self) -> None:
        """After saved tensors have left the device, before the call that needed their room."""

    def claim(self, size: int | None) -> None:
        """Tell others on the device what is enough for this job. None asks for all it can get."""


class Meter(Protocol):
    overhead: int
    """As in `Profile`."""

    @property
    def allocator(self) -> Allocator | None:
        """None on a CPU, whose capacity is then read only once."""

    @property
    def tries_algorithms(self) -> bool:
        """Whether a library takes all the memory that it can get, when it first sees a size."""

    def capacity(self) -> Capacity: ...

    def inventory(self) -> Inventory:
        """It takes about as long as a full garbage collection."""

    def start(self, limit: int) -> Reading:
        """Set the first mark. Returns the bytes in use, and their peak since the last `stop`.

        `limit` says how exact they have to be.
        """

    def mark(self) -> int | None:
        """Returns the bytes in use, if they can be known now."""

    def stop(self) -> list[Reading]:
        """Empty if it could not measure all the time."""


class Graph(Protocol):
    """A graph of the job. Several may have one key, and then share what is known of them."""

    key: str
    weights: int

    def size(self, sizes: tuple[int, ...]) -> Size:
        """Of a call whose symbols have these values."""

    def extent(self, dims: tuple[int, ...]) -> int: ...


GraphT = TypeVar("GraphT", bound=Graph, contravariant=True)


class Captures(Protocol):
    """The switch for the CUDA graphs that a script has asked for."""

    @property
    def are_wanted(self) -> bool: ...

    def switch(self, is_on: bool) -> None:
        """While it is off, the same kernels are launched one by one."""

    def release(self) -> None:
        """Drop what was captured, and its private pool."""


class Compiler(Protocol[GraphT]):
    @property
    def captures(self) -> Captures: ...

    def compile(self, graph: GraphT, request: CompileRequest) -> GraphProfile | None:
        """The new option, after any estimates of others. None if it has no plan, or is not new."""

    def usable(
        self, graph: GraphT, request: CompileRequest, sizes: tuple[int, ...]
    ) -> CompileRequest:
        """The request itself if its code is valid for these sizes, or else the graph's first."""


class Saved(Protocol):
    """What a call has saved for its backward pass."""

    def is_held(self) -> bool: ...

    def send(self) -> bool:
        """Begin to copy it to the host. Returns whether any of it goes."""

    def release(self) -> None:
        """Free it on the device, as soon as the copy has ended."""

    def fetch(self) -> None:
        """Begin the copy back. Otherwise that begins when it is read."""


class Host(Protocol):
    """The memory that a device offloads to."""

    @property
    def room(self) -> HostRoom: ...

    def take_peak(self) -> int:
        """The most that was offloaded at once, since this was last asked."""

    def release(self) -> None:
        """Give the system back what is pinned, if none of it is in use."""


class Store(Protocol):
    def load(self) -> Profile | None:
        """What an earlier run of the same job has left."""

    def save(self, profile: Profile, is_final: bool) -> None:
        """Only a final one is for later runs."""
