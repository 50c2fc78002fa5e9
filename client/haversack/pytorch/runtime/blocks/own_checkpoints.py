"""Reads one of the script's own calls of `torch.utils.checkpoint.checkpoint`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.checkpoint import noop_context_fn

# With any other value, the script has asked for more than a plain second run.
_PLAIN = {"context_fn": noop_context_fn, "debug": False, "preserve_rng_state": True}
_OPTIONS = {*_PLAIN, "use_reentrant", "determinism_check", "early_stop"}


class Checkpointed(NamedTuple):
    """The function and arguments of a script's `checkpoint` call, without that call's options."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: nn.Module | None
    """The module that the function most likely runs."""
    name: str


def read(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Checkpointed | None:
    """Unpack a `checkpoint` call. None if calling its function directly could change gradients."""
    own = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
    if any(kwargs.get(name, value) is not value for name, value in _PLAIN.items()):
        return None
    # A reentrant checkpoint gives its weights no gradient unless an input takes one.
    takes_gradient = any(isinstance(each, Tensor) and each.requires_grad for each in args)
    if kwargs.get("use_reentrant") is not False and (own or not takes_gradient):
        return None
    while isinstance(function, functools.partial):
        function, args, own = function.func, (*function.args, *args), function.keywords | own
    nearby = [function, getattr(function, "__self__", None), *args]
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # Its variable has no value yet.
            nearby.append(cell.cell_contents)
    module = next((each for each in nearby if isinstance(each, nn.Module)), None)
    name = getattr(function, "__qualname__", type(function).__name__)
    name = type(module).__name__ if name.startswith("Module.") else name
    code = getattr(function, "__code__", None)
    if code and "<" in name:
        name += f":{code.co_firstlineno}"
    return Checkpointed(function, args, own, module, name)
