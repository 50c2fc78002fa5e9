"""What is known of a job's graphs and passes, and the JSON of docs/recordings.md that keeps it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from haversack.recording import read_json, write_whole
from haversack_solver.errors import InvalidProblem
from haversack_solver.step.problem import MAX_AMOUNT

FORMAT = "haversack-step"
VERSION = 1


@dataclass(frozen=True)
class Bytes:
    """What a call holds beyond what is there anyway."""

    forward: int
    saved: int
    """Between its passes, besides its results."""
    backward: int
    """With what it saved, and without its results and incoming gradients."""


@dataclass(frozen=True)
class Order:
    """What a graph is compiled for."""

    room: Bytes
    sizes: tuple[int, ...] = ()
    """The values of its symbols. Empty for those that it was traced with."""
    repeats: int = 0
    """While the step is unknown: how many calls like it to expect. PyTorch's own plan is then used
    if that many fit in `room.backward`, and otherwise the one with which they hold least.
    """


@dataclass(frozen=True)
class Option:
    """A plan of a graph, at one extent."""

    held: Bytes
    extent: int
    """The bytes of all the graph's values that have symbolic sizes, or 1."""
    cost: int
    """Beyond that of PyTorch's own plan, which alone has 0."""
    recomputed_flops: int
    order: Order | None = None
    """None for an estimate, which has not been compiled."""
    loss_chunks: int = 0


@dataclass
class GraphProfile:
    name: str
    gradient_bytes: int
    options: list[Option]
    flops: int
    extent: int
    """The one that `flops` were counted at."""
    returned_bytes: int = 0
    """Of the logits that it returns beside a loss that could be cut into chunks."""

    def held(self, option: Option, extent: int) -> Bytes:
        """At another extent, on the safe side: the weights' gradients may grow, but not shrink."""
        own, fixed = option.held, 0
        if extent < option.extent:
            fixed = min(self.gradient_bytes, own.backward)
        forward, saved = (size * extent // option.extent for size in (own.forward, own.saved))
        return Bytes(forward, saved, fixed + (own.backward - fixed) * extent // option.extent)


@dataclass(frozen=True)
class Call:
    graph: str
    extent: int
    forward: int
    backward: int
    """Its two moments. Without a backward pass, the second is the number of moments."""


@dataclass(frozen=True)
class Pass:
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
    passes: list[Pass] = field(default_factory=list)

    @property
    def base_bytes(self) -> int:
        return self.resident_bytes + self.carried_bytes

    def target_for(self, limit: int) -> int:
        return limit * (1000 - self.overhead) // 1000

    def limit_for(self, target: int) -> int:
        return -(-target * 1000 // (1000 - self.overhead))


def write(profile: Profile, path: Path) -> None:
    document = {"format": FORMAT, "version": VERSION, **asdict(profile)}
    write_whole(path, json.dumps(document, separators=(",", ":")) + "\n")


def load(path: Path) -> Profile:
    """Raises `OSError`, or `InvalidProblem` or `LimitExceeded` with the file's name."""
    return read_json(path, FORMAT, parse)


def parse(document: dict[str, Any]) -> Profile:
    try:
        if (version := _count(document["version"])) > VERSION:
            raise InvalidProblem(f"this is a version {version} step: upgrade Haversack")
        limit, resident, carried = (
            _count(document[f"{name}_bytes"], 0, MAX_AMOUNT // 4)
            for name in ("limit", "resident", "carried")
        )
        profile = Profile(limit, _count(document["overhead"], 0, 500), resident, carried)
        profile.graphs = {key: _graph(each) for key, each in document["graphs"].items()}
        profile.passes = [_pass(each, profile) for each in document["passes"]]
    except (AttributeError, KeyError, TypeError) as error:
        raise InvalidProblem(f"the step is damaged: {error!r:.80}") from None
    return profile


def _count(value: object, least: int = 0, most: int = 2**63) -> int:
    if type(value) is not int:
        raise InvalidProblem(f"the step is damaged: {value!r:.40} stands where an integer belongs")
    if not least <= value <= most:
        raise InvalidProblem(f"the step is damaged: {value!r:.40} is out of range")
    return value


def _bytes(entry: dict[str, Any]) -> Bytes:
    return Bytes(*(_count(entry[name], 0, MAX_AMOUNT) for name in ("forward", "saved", "backward")))


def _option(entry: dict[str, Any]) -> Option:
    if (order := entry["order"]) is not None:
        sizes = tuple(_count(size, -(2**63)) for size in order["sizes"])
        order = Order(_bytes(order["room"]), sizes, _count(order["repeats"]))
    figures = _count(entry["extent"], 1), _count(entry["cost"]), _count(entry["recomputed_flops"])
    return Option(_bytes(entry["held"]), *figures, order, _count(entry["loss_chunks"]))


def _graph(entry: dict[str, Any]) -> GraphProfile:
    options = [_option(each) for each in entry["options"]]
    _count(sum(option.order is not None for option in options), 1)
    figures = _count(entry["flops"]), _count(entry["extent"], 1), _count(entry["returned_bytes"])
    return GraphProfile(str(entry["name"]), _count(entry["gradient_bytes"]), options, *figures)


def _pass(entry: dict[str, Any], profile: Profile) -> Pass:
    outside = tuple(_count(size, -MAX_AMOUNT, MAX_AMOUNT) for size in entry["outside"])
    calls = []
    for call in entry["calls"]:
        profile.graphs[call["graph"]]
        start = _count(call["forward"])
        end = _count(call["backward"], start + 1, len(outside))
        calls.append(Call(call["graph"], _count(call["extent"], 1), start, end))
    _count(len(calls), 1)
    return Pass(tuple(calls), outside)
