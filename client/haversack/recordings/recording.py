"""A recording: one graph's problems and what was chosen, as the JSON of docs/recordings.md.

Other files that the command reads are turned into the same classes, with the rest left empty.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from haversack.recordings.forms import RewriteChoice
from haversack.sizes import format_size
from haversack_solver.columns import column
from haversack_solver.errors import InvalidProblem, LimitExceeded
from haversack_solver.knapsack.problem import Problem
from haversack_solver.peak.problem import COLUMNS, Graph

T = TypeVar("T")

FORMAT = "haversack-recording"
VERSION = 1
MAX_FILE_BYTES = 256 << 20
_MOST_FORMS = 64


@dataclass(frozen=True)
class RecordedKnapsack:
    memory: Sequence[float]
    runtime: Sequence[float]
    names: Sequence[str] = ()
    """This and the next two hold one text per item, or are empty."""
    operators: Sequence[str] = ()
    modules: Sequence[str] = ()
    full_bytes: int | None = None
    """What `register(budget=1)` stands for. It is known only where memory is in bytes."""
    pinned_bytes: int = 0
    budget: float | None = None
    saved: Sequence[int] | None = None


@dataclass(frozen=True)
class RecordedGraph:
    graph: Graph
    names: Sequence[str]
    """One per forward tensor."""
    operators: Sequence[str]
    """This and the next hold one text per forward operation."""
    modules: Sequence[str]
    unplanned_peak_bytes: int
    peak_bytes: int | None
    """What the planner was asked for, if it was asked. 0 is the lowest."""
    saved: Sequence[int]
    """What the job saved in the end, whoever chose it."""
    default_saved: Sequence[int] | None = None
    """What PyTorch saves without a budget. Older recordings lack it."""
    start: Sequence[int] | None = None
    """The earlier plan that the job's own started from."""
    room: Sequence[int] | None = None
    """Per operation: the bytes by which the job planned to stay below its peak."""
    form: RewriteChoice = field(default_factory=RewriteChoice)
    offloaded: Sequence[int] = ()
    start_offloaded: Sequence[int] = ()
    """Those of `saved`, and of `start`, that wait on the host."""


@dataclass(frozen=True)
class Recording:
    knapsack: RecordedKnapsack | None = None
    graph: RecordedGraph | None = None
    effort: int | None = None
    about: dict[str, object] = field(default_factory=dict)
    """For people: the graph's name, the outcome and the versions."""
    chunked: Sequence[RecordedGraph] = ()
    """Other forms of the graph, as rewrites change it. One that the job chose has its peak."""


def write(recording: Recording, folder: Path, name: str) -> Path:
    """Name the file by its content, so that ranks that agree write one file, and others two."""
    content = json.dumps(_document(recording), separators=(",", ":"), allow_nan=False) + "\n"
    digest = hashlib.sha256(content.encode()).hexdigest()[:8]
    path = folder / f"{'-'.join(['graph', *re.findall('[0-9]+', name), digest])}.json"
    write_whole(path, content)
    return path


def write_whole(path: Path, content: str) -> None:
    """The file appears whole, or not at all."""
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("x", encoding="utf-8") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _document(recording: Recording) -> dict[str, Any]:
    document = {"format": FORMAT, "version": VERSION, "about": recording.about, **asdict(recording)}
    for section in filter(None, [document["graph"], *document["chunked"]]):
        arrays = section.pop("graph")
        section["forward_operations"] = arrays["forward_operations"]
        section["host_bytes"] = arrays["host_bytes"]
        section.update({name: arrays[name].tolist() for name in COLUMNS})
    return document


def load(path: Path) -> Recording:
    return read_json(path, FORMAT, parse)


def read_json(path: Path, kind: str, parser: Callable[[dict[str, Any]], T]) -> T:
    """Raises `OSError`, or `InvalidProblem` or `LimitExceeded` with the file's name."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    try:
        if len(content) > MAX_FILE_BYTES:
            raise LimitExceeded(f"the file is past the limit of {format_size(MAX_FILE_BYTES)}")
        document = json.loads(content)
        if not isinstance(document, dict) or document.get("format") != kind:
            raise InvalidProblem("this is not a recording: make one with `haversack run --record`")
        return parser(document)
    except (InvalidProblem, LimitExceeded) as error:
        raise type(error)(f"{path}: {error}") from None
    except (RecursionError, ValueError) as error:
        raise InvalidProblem(f"{path}: this is not valid JSON: {error}") from None


def parse(document: dict[str, Any]) -> Recording:
    """Check a recording's JSON. Raises `InvalidProblem` or `LimitExceeded`."""
    version = _count(document, "version")
    if version > VERSION:
        raise InvalidProblem(
            f"this is a version {version} recording, and this Haversack reads up to version "
            f"{VERSION}: upgrade Haversack"
        )
    knapsack, graph = _section(document, "knapsack"), _section(document, "graph")
    if knapsack is None and graph is None:
        raise InvalidProblem("the recording holds neither a knapsack nor a graph")
    chunked = document.get("chunked") or []
    if not isinstance(chunked, list) or not all(isinstance(each, dict) for each in chunked):
        raise InvalidProblem("chunked must be a list of objects")
    if len(chunked) > _MOST_FORMS:
        raise LimitExceeded(f"chunked is past the limit of {_MOST_FORMS} graphs")
    return Recording(
        None if knapsack is None else parse_knapsack(knapsack),
        None if graph is None else _parse_graph(graph),
        _optional_count(document, "effort"),
        _section(document, "about") or {},
        tuple(map(_parse_graph, chunked)),
    )


def parse_knapsack(section: dict[str, Any]) -> RecordedKnapsack:
    for name in ("memory", "runtime"):
        if not isinstance(section.get(name), list):
            raise InvalidProblem(f"{name} must be a list of numbers")
        if bool in map(type, section[name]):
            raise InvalidProblem(f"{name} must be a list of numbers, without true or false")
    budget = section.get("budget")
    problem = Problem.of(section["memory"], section["runtime"], 0 if budget is None else budget)
    items = len(problem.memory)
    names, operators, modules = (
        _texts(section, name, items) if section.get(name) else ()
        for name in ("names", "operators", "modules")
    )
    return RecordedKnapsack(
        problem.memory.tolist(),
        problem.runtime.tolist(),
        names,
        operators,
        modules,
        _optional_count(section, "full_bytes"),
        _optional_count(section, "pinned_bytes") or 0,
        None if budget is None else problem.budget,
        _optional_indices(section, "saved", items),
    )


def _parse_graph(section: dict[str, Any]) -> RecordedGraph:
    columns = {name: section[name] for name in COLUMNS if name in section}
    host_bytes = _optional_count(section, "host_bytes") or 0
    graph = Graph.of(_count(section, "forward_operations"), host_bytes, **columns)
    form = _section(section, "form")
    return RecordedGraph(
        graph,
        _texts(section, "names", graph.forward_tensors),
        _texts(section, "operators", graph.forward_operations),
        _texts(section, "modules", graph.forward_operations),
        _count(section, "unplanned_peak_bytes"),
        _optional_count(section, "peak_bytes"),
        _indices(section, "saved", graph.forward_tensors),
        _optional_indices(section, "default_saved", graph.forward_tensors),
        _optional_indices(section, "start", graph.forward_tensors),
        _optional_room(section, graph.operations),
        _parse_form(form) if form else RewriteChoice(),
        _optional_indices(section, "offloaded", graph.forward_tensors) or (),
        _optional_indices(section, "start_offloaded", graph.forward_tensors) or (),
    )


def _parse_form(form: dict[str, Any]) -> RewriteChoice:
    names = "loss_chunks", "extra_cost", "repeated_flops", "returned_bytes"
    counts = {name: _count(form, name) for name in names}
    return RewriteChoice(**counts, rewrites=parse_rewrites(form))


def parse_rewrites(section: dict[str, Any]) -> tuple[str, ...]:
    words = section.get("rewrites", [])
    if not (isinstance(words, list) and all(type(w) is str and w.isprintable() for w in words)):
        raise InvalidProblem("rewrites must be a list of lines of text")
    return tuple(words)


def _section(document: dict[str, Any], name: str) -> dict[str, Any] | None:
    section = document.get(name)
    if section is not None and not isinstance(section, dict):
        raise InvalidProblem(f"{name} must be an object")
    return section


def _count(section: dict[str, Any], name: str) -> int:
    value = section.get(name)
    if type(value) is not int or not 0 <= value < 2**63:
        raise InvalidProblem(f"{name} must be a 64-bit integer of at least 0, not {value!r:.40}")
    return value


def _optional_count(section: dict[str, Any], name: str) -> int | None:
    return None if section.get(name) is None else _count(section, name)


def _texts(section: dict[str, Any], name: str, count: int) -> list[str]:
    texts = section.get(name)
    if not (isinstance(texts, list) and len(texts) == count and {*map(type, texts)} <= {str}):
        raise InvalidProblem(f"{name} must be a list of {count} strings")
    return texts


def _optional_room(section: dict[str, Any], operations: int) -> list[int] | None:
    if section.get("room") is None:
        return None
    room: list[int] = column("room", section["room"], signed=True).tolist()
    if len(room) != operations:
        raise InvalidProblem(f"room must have an entry for each of the {operations} operations")
    return room


def _optional_indices(section: dict[str, Any], name: str, count: int) -> list[int] | None:
    return None if section.get(name) is None else _indices(section, name, count)


def _indices(section: dict[str, Any], name: str, count: int) -> list[int]:
    indices = section.get(name)
    if not (isinstance(indices, list) and all(type(i) is int and 0 <= i < count for i in indices)):
        raise InvalidProblem(f"{name} must be a list of indices below {count}")
    return indices
