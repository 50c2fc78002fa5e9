"""A few ATen operations as text, which can stand in generated code and so in the compile cache."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from haversack.pytorch.compat import nodes


def write(
    inputs: Sequence[fx.Node], steps: Sequence[fx.Node], same: Mapping[fx.Node, fx.Node]
) -> str:
    """The last step gives the result. A node in `same` is read as its value there."""
    places = {node: place for place, node in enumerate([*inputs, *steps])}

    def plain(value: Any) -> dict[str, Any]:
        if isinstance(value, fx.Node):
            while value in same:
                value = same[value]
            return {"@value": places[value]}
        if isinstance(value, torch.device):
            return {"@device": str(value)}
        return {"@constant": str(value).removeprefix("torch.")}

    return json.dumps([[str(n.target), n.args, n.kwargs] for n in steps], default=plain)


def run(program: str, inputs: Sequence[Any]) -> Any:
    def revived(entry: dict[str, Any]) -> Any:
        if "@value" in entry:
            return _Place(entry["@value"])
        if "@device" in entry:
            return torch.device(entry["@device"])
        return getattr(torch, entry["@constant"]) if "@constant" in entry else entry

    steps = json.loads(program, object_hook=revived)
    values: dict[int, Any] = dict(enumerate(inputs))
    last_use: dict[int, int] = {
        each: number
        for number, step in enumerate(steps)
        for each in nodes.tree_leaves(step)
        if isinstance(each, _Place)
    }
    for number, (name, *given) in enumerate(steps):
        args, kwargs = nodes.tree_map(lambda v: values[v] if isinstance(v, _Place) else v, given)
        library, operator, overload = name.split(".")
        target = getattr(getattr(getattr(torch.ops, library), operator), overload)
        values[len(inputs) + number] = target(*args, **kwargs)
        for place in [place for place in values if last_use.get(place) == number]:
            del values[place]
    return values[len(inputs) + len(steps) - 1]


class _Place(int):
    """Among the inputs, and then the steps."""
