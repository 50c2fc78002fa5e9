"""What a controller is given. `pytorch.runtime` has the real ones, and the tests simulate them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from haversack.step.profile import CompileRequest, GraphProfile, Profile


class Reading(NamedTuple):
    """From one mark to the next."""

    start: int
    peak: int
    is_exact: bool
    """Otherwise `peak` is an upper bound."""


@dataclass(frozen=True)
class Inventory:
    """What a job holds before its first step, and what it is about to."""

    live_bytes: int
    weights: int
    """Their number of elements, before any sharding."""
    gradient_bytes: int
    """What the weights that have no gradient yet will get."""
    state_bytes: int
    """An estimate of what the optimizers that have not run yet will allocate."""


class Meter(Protocol):
    overhead: int
    """As in `Profile`."""

    def capacity(self) -> tuple[int, int]:
        """The device's bytes, and those that this process's tensors could have, less a reserve."""

    def glance(self) -> tuple[int, int] | None:
        """The bytes in use and their highest ever, if that costs next to nothing."""

    def start(self) -> int | None:
        """Set the first mark. Returns the bytes in use, or None if it cannot measure now."""

    def mark(self) -> None: ...

    def stop(self, is_doubted: bool = False) -> list[Reading]:
        """`is_doubted` after a time that was not measured. The list is empty if it lost count."""


class Graph(Protocol):
    """A graph of the job. Several may have one key, and then share what is known of them."""

    key: str
    weights: int

    def extent(self, sizes: tuple[int, ...]) -> int: ...


GraphT = TypeVar("GraphT", bound=Graph, contravariant=True)


class Compiler(Protocol[GraphT]):
    def compile(self, graph: GraphT, request: CompileRequest) -> GraphProfile | None:
        """The new option, after any estimates of others. None if it has no plan, or is not new."""

    def usable(
        self, graph: GraphT, request: CompileRequest, sizes: tuple[int, ...]
    ) -> CompileRequest:
        """The request itself if its code is valid for these sizes, or else the graph's first."""


class Store(Protocol):
    def load(self) -> Profile | None:
        """What an earlier run of the same job has left."""

    def save(self, profile: Profile, is_final: bool) -> None:
        """Only a final one is for later runs."""
