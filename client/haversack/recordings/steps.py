"""A job's profile as JSON. The keys are the format, so they stay when a field is renamed."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from haversack.recordings.recording import parse_rewrites, read_json, write_whole
from haversack.step.profile import (
    MOST_POWER,
    Call,
    CallMemory,
    CompileRequest,
    GraphProfile,
    Growth,
    HostRoom,
    Microbatch,
    PlanOption,
    Profile,
    Rows,
    Size,
)
from haversack_solver.errors import InvalidProblem
from haversack_solver.step.problem import MAX_AMOUNT

FORMAT = "haversack-step"
VERSION = 1
_PARTS = "forward", "saved", "backward"


def write(profile: Profile, path: Path) -> None:
    write_whole(path, dumps(profile))


def dumps(profile: Profile) -> str:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "limit_bytes": profile.limit_bytes,
        "overhead": profile.overhead,
        "resident_bytes": profile.resident_bytes,
        "carried_bytes": profile.carried_bytes,
        "graphs": {key: _graph_entry(graph) for key, graph in profile.graphs.items()},
        "passes": [_pass_entry(seen) for seen in profile.microbatches],
    }
    if (host := profile.host).limit_bytes:
        document["host"] = {
            "limit_bytes": host.limit_bytes,
            "gigabytes_per_second": host.gigabytes_per_second,
            "is_last_resort": host.is_last_resort,
        }
    return json.dumps(document, separators=(",", ":")) + "\n"


def _bytes_entry(held: CallMemory) -> dict[str, int]:
    return {"forward": held.forward, "saved": held.saved, "backward": held.backward}


def _request_entry(request: CompileRequest) -> dict[str, Any]:
    return {"room": _bytes_entry(request.room), "sizes": request.sizes, "repeats": request.repeats}


def _option_entry(option: PlanOption) -> dict[str, Any]:
    return {
        "held": _bytes_entry(option.held),
        "extent": option.extent,
        "cost": option.cost,
        "recomputed_flops": option.recomputed_flops,
        "order": option.request and _request_entry(option.request),
        "loss_chunks": option.loss_chunks,
        **({"rewrites": list(option.rewrites)} if option.rewrites else {}),
        **({"offloaded_bytes": option.offloaded_bytes} if option.offloaded_bytes else {}),
        **({"growth": _growth_entry(option.growth)} if option.growth else {}),
    }


def _growth_entry(growth: Growth) -> dict[str, Any]:
    rows = {"forward": growth.forward, "saved": growth.saved, "backward": growth.backward}
    return {"dims": growth.dims, "powers": growth.powers, **rows}


def _graph_entry(graph: GraphProfile) -> dict[str, Any]:
    return {
        "name": graph.name,
        "gradient_bytes": graph.gradient_bytes,
        "options": [_option_entry(option) for option in graph.options],
        "flops": graph.flops,
        "extent": graph.extent,
        "returned_bytes": graph.returned_bytes,
        **({"work": graph.work} if graph.work else {}),
        **({"input_bytes": graph.input_bytes} if graph.input_bytes else {}),
    }


def _pass_entry(seen: Microbatch) -> dict[str, Any]:
    calls = [
        {"graph": c.graph, "extent": c.size.extent, "forward": c.forward, "backward": c.backward}
        | ({"dims": c.size.dims} if c.size.dims else {})
        for c in seen.calls
    ]
    # What it carries is part of `outside`, where a reader that knows only `calls` expects it.
    return {"calls": calls, "outside": [size + seen.carried_bytes for size in seen.outside]}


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
        if host := document.get("host"):
            rate = _count(host["gigabytes_per_second"], 1)
            size = _count(host["limit_bytes"], 0, MAX_AMOUNT)
            profile.host = HostRoom(size, rate, bool(host["is_last_resort"]))
        profile.graphs = {key: _graph(each) for key, each in document["graphs"].items()}
        profile.microbatches = [_pass(each, profile) for each in document["passes"]]
    except (AttributeError, KeyError, TypeError) as error:
        raise InvalidProblem(f"the step is damaged: {error!r:.80}") from None
    return profile


def _count(value: object, least: int = 0, most: int = 2**63) -> int:
    if type(value) is not int:
        raise InvalidProblem(f"the step is damaged: {value!r:.40} stands where an integer belongs")
    if not least <= value <= most:
        raise InvalidProblem(f"the step is damaged: {value!r:.40} is out of range")
    return value


def _bytes(entry: dict[str, Any]) -> CallMemory:
    return CallMemory(*(_count(entry[name], 0, MAX_AMOUNT) for name in _PARTS))


def _option(entry: dict[str, Any]) -> PlanOption:
    if (order := entry["order"]) is not None:
        sizes = tuple(_count(size, -(2**63)) for size in order["sizes"])
        order = CompileRequest(_bytes(order["room"]), sizes, _count(order["repeats"]))
    growth = _growth(entry["growth"]) if "growth" in entry else None
    figures = _count(entry["extent"], 1), _count(entry["cost"]), _count(entry["recomputed_flops"])
    chunks, rewrites = _count(entry["loss_chunks"]), parse_rewrites(entry)
    offloaded = _count(entry.get("offloaded_bytes", 0), 0, MAX_AMOUNT)
    return PlanOption(_bytes(entry["held"]), *figures, order, chunks, growth, rewrites, offloaded)


def _growth(entry: dict[str, Any]) -> Growth:
    def rows(name: str, width: int, least: int, most: int) -> Rows:
        _count(len(entry[name]), 1)
        for row in entry[name]:
            _count(len(row), width, width)
        return tuple(tuple(_count(each, least, most) for each in row) for row in entry[name])

    dims = _dims(entry)
    powers = rows("powers", len(dims), 0, MOST_POWER)
    parts = (rows(name, len(powers), -MAX_AMOUNT, MAX_AMOUNT) for name in _PARTS)
    return Growth(dims, powers, *parts)


def _dims(entry: dict[str, Any]) -> tuple[int, ...]:
    return tuple(_count(dim, 1, MAX_AMOUNT) for dim in entry.get("dims", ()))


def _graph(entry: dict[str, Any]) -> GraphProfile:
    options = [_option(each) for each in entry["options"]]
    _count(sum(option.request is not None for option in options), 1)
    figures = _count(entry["flops"]), _count(entry["extent"], 1), _count(entry["returned_bytes"])
    name, work = str(entry["name"]), _count(entry.get("work", 0))
    given = _count(entry.get("input_bytes", 0), 0, MAX_AMOUNT)
    return GraphProfile(name, _count(entry["gradient_bytes"]), options, *figures, work, given)


def _pass(entry: dict[str, Any], profile: Profile) -> Microbatch:
    outside = tuple(_count(size, -MAX_AMOUNT, MAX_AMOUNT) for size in entry["outside"])
    calls = []
    for call in entry["calls"]:
        profile.graphs[call["graph"]]
        start = _count(call["forward"])
        end = _count(call["backward"], start + 1, len(outside))
        calls.append(Call(call["graph"], Size(_count(call["extent"], 1), _dims(call)), start, end))
    _count(len(calls), 1)
    return Microbatch(tuple(calls), outside)
