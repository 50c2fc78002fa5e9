"""A few ATen operations as text, which can stand in generated code and so in the compile cache."""

from __future__ import annotations

import json
import operator
from typing import Any

import torch
from torch import fx

_BUILT_IN = {f.__name__: f for f in (operator.add, operator.mul, operator.floordiv)}
_BUILT_IN["getitem"] = operator.getitem


def write(graph: fx.Graph) -> str:
    """Graphs that do the same give the same text, whatever their nodes are called."""
    places = {node: place for place, node in enumerate(graph.nodes)}

    def plain(value: Any) -> dict[str, Any]:
        if isinstance(value, fx.Node):
            return {"@value": places[value]}
        if isinstance(value, torch.device):
            return {"@device": str(value)}
        return {"@constant": str(value).removeprefix("torch.")}

    def name(node: fx.Node) -> str:
        if node.op != "call_function":
            return node.op
        built_in = (key for key, function in _BUILT_IN.items() if function is node.target)
        return next(built_in, str(node.target))

    steps = [[name(node), node.args, node.kwargs] for node in graph.nodes]
    return json.dumps(steps, default=plain, separators=(",", ":"))


def read(text: str) -> fx.GraphModule:
    graph, made = fx.Graph(), list[fx.Node]()

    def revived(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(revived, value)]
        if not isinstance(value, dict):
            return value
        if "@value" in value:
            return made[value["@value"]]
        if "@device" in value:
            return torch.device(value["@device"])
        return getattr(torch, value["@constant"])

    for name, args, kwargs in json.loads(text):
        if name == "placeholder":
            made.append(graph.placeholder(f"arg{len(made)}"))
        elif name == "output":
            graph.output(tuple(revived(args[0])))
        else:
            target = _BUILT_IN.get(name) or operator.attrgetter(name)(torch.ops)
            named = {key: revived(value) for key, value in kwargs.items()}
            made.append(graph.call_function(target, tuple(revived(args)), named))
    return fx.GraphModule(torch.nn.Module(), graph)
