"""Finds a model's blocks from its structure alone.

A stack is a `ModuleList`, `ModuleDict` or `Sequential` with several members of one class. Its
members are blocks, unless they are stages that hold stacks of their own.
"""

from __future__ import annotations

import gc
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn
from torch.nn.parameter import is_lazy

from haversack.pytorch.compat import modules

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential
# So many equal members are a model's layers, even if each holds a stack, such as one of experts.
_LEAST_LAYERS = 3
# A `Sequential` with so many plain layers that have weights is worth cutting into runs of them.
_LEAST_FLAT_LAYERS = 4


@dataclass(frozen=True)
class Found:
    """A block that was found in a model, named by its path."""

    name: str
    module: nn.Module
    owners: tuple[nn.Module, ...]
    """The modules that it is a part of, from the outermost."""
    is_flat: bool = False
    """Whether it is a `Sequential` of plain layers, whose blocks are runs of them."""


def all_blocks() -> list[Found]:
    """The blocks of every live model. A script may call its blocks and never the model itself."""
    # Not isinstance, which would wake lazy proxies.
    found = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    whole = [each for each in found if modules.is_plain(each)]
    parts = {id(child) for each in whole for child in each.children()}
    return [block for each in whole if id(each) not in parts for block in blocks_of(each)]


def blocks_of(model: nn.Module) -> list[Found]:
    return list(_blocks(model, type(model).__name__, ()))


def heads_of(blocks: Sequence[Found]) -> list[nn.Linear]:
    """The wide layers beside the blocks and their stacks, which may make a model's logits."""
    owners = {id(owner): owner for block in blocks for owner in block.owners}
    layers = (each for owner in owners.values() for each in owner.children())
    linear = (each for each in layers if isinstance(each, nn.Linear))
    return [each for each in linear if each.out_features > each.in_features]


def runs_of(flat: nn.Sequential) -> list[slice]:
    """Cut n layers with weights into about sqrt(n) runs, since that keeps the least in all."""
    starts = [i for i, layer in enumerate(flat) if _matrices(layer)]
    cuts = [0, *starts[:: max(round(len(starts) ** 0.5), 1)][1:], len(flat)]
    return [slice(start, end) for start, end in itertools.pairwise(cuts)]


def _blocks(parent: nn.Module, path: str, owners: tuple[nn.Module, ...]) -> Iterator[Found]:
    if any(parent is owner for owner in owners) or modules.is_compiled_wrapper(parent):
        return
    if _is_flat(parent):
        yield Found(path, parent, owners, is_flat=True)
        return
    members = _members(parent)
    classes = Counter(type(each) for each in members.values())
    twins = Counter(_likeness(each) for each in members.values())
    in_container = isinstance(parent, _CONTAINERS)
    for name, member in members.items():
        is_layer = in_container and twins[_likeness(member)] >= _LEAST_LAYERS
        is_unit = (in_container or classes[type(member)] > 1) and not (
            _holds_stack(member) or _is_flat(member)
        )
        if (is_layer or is_unit) and type(member).forward is not nn.Module.forward:
            yield Found(f"{path}.{name}", member, (*owners, parent))
        else:
            yield from _blocks(member, f"{path}.{name}", (*owners, parent))


def _members(parent: nn.Module) -> dict[str, nn.Module]:
    """The children that have weights, and do more than one plain layer does."""
    children = {name: modules.unwrapped(child) for name, child in parent.named_children()}
    return {name: child for name, child in children.items() if _is_composite(child)}


def _is_composite(module: nn.Module) -> bool:
    has_parts = next(module.children(), None) is not None
    is_own = not type(module).__module__.startswith("torch.")
    return bool(_weights(module)) and (has_parts or (is_own and _matrices(module) > 1))


def _is_flat(module: nn.Module) -> bool:
    if not isinstance(module, nn.Sequential) or type(module).forward is not nn.Sequential.forward:
        return False
    layers = sum(_matrices(layer) > 0 for layer in module)
    return layers >= _LEAST_FLAT_LAYERS and not _members(module)


def _holds_stack(module: nn.Module) -> bool:
    containers = (each for each in module.modules() if isinstance(each, _CONTAINERS))
    # A convolution with its norm and activation is too little to count.
    kinds = (Counter(type(m) for m in each.children() if _matrices(m) > 1) for each in containers)
    return any(count > 1 for each in kinds for count in each.values())


def _likeness(module: nn.Module) -> tuple[type, int]:
    return type(module), sum(weight.numel() for weight in _weights(module))


def _matrices(module: nn.Module) -> int:
    return sum(weight.dim() > 1 for weight in _weights(module))


def _weights(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if not is_lazy(weight)]
