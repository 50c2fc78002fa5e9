"""The forward hooks of a block's submodules. The block's own run once, outside the checkpoint.

Hooks that only look on are left out of the second run. If any has a bearing on the results, all of
them run again, and what they change is undone as for the block itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from haversack.pytorch.compat import modules, runtime
from haversack.pytorch.runtime.blocks.arguments import tensors_in
from haversack.pytorch.runtime.blocks.state import State

# These packages' hooks move weights about, by what they know of the pass that is running.
_SHARDING_PACKAGES = "torch.distributed", "deepspeed", "fairscale"


class Hooks:
    """Watches a block's inner hooks in its first run, to decide whether they join the second."""

    def __init__(self, inner: Sequence[nn.Module], state: State) -> None:
        owners: list[nn.Module | None] = [None, *inner]
        self._tables = [table for owner in owners for table in modules.hook_tables(owner)]
        self._hooks = [dict(table) for table in self._tables] if any(self._tables) else []
        functions = [hook for table in self._hooks for hook in table.values()]
        self._state, self._own_state = state, State((), functions)
        self._take_part = False
        packages = (getattr(hook, "__module__", None) or "" for hook in functions)
        self.move_weights = any(name.startswith(_SHARDING_PACKAGES) for name in packages)

    @property
    def generators(self) -> list[Any]:
        return self._own_state.generators

    @contextmanager
    def in_first_run(self) -> Iterator[None]:
        wrapped = [{key: self._watched(h) for key, h in table.items()} for table in self._hooks]
        for table, wrappers in zip(self._tables, wrapped, strict=False):
            table.update(wrappers)
        try:
            yield
        finally:
            for table, hooks in zip(self._tables, self._hooks, strict=False):
                table.update({key: hook for key, hook in hooks.items() if key in table})
            self._own_state.let_go_of_graphs()

    @contextmanager
    def in_second_run(self) -> Iterator[None]:
        """Use the first run's hooks, or none, whatever the script has added or removed since."""
        now = [(table, dict(table)) for table in self._tables]
        for table in filter(None, self._tables):
            table.clear()
        for table, hooks in zip(self._tables, self._hooks * self._take_part, strict=False):
            table.update({key: _apart(hook) for key, hook in hooks.items()})
        try:
            with self._own_state.as_it_was() if self._take_part else nullcontext():
                yield
        finally:
            for table, hooks in now:
                table.clear()
                table.update(hooks)

    def _watched(self, hook: modules.Call) -> modules.Call:
        def watched(*args: Any) -> Any:
            tensors, before = tensors_in(args), self._state.now()
            marks = list(map(runtime.version_of, tensors)), _draws(tensors)
            result = _apart(hook)(*args)
            is_same = marks == (list(map(runtime.version_of, tensors)), _draws(tensors))
            self._take_part |= result is not None or not (is_same and self._state.is_same(before))
            return result

        return watched


def _apart(hook: modules.Call) -> Callable[..., Any]:
    """What a hook saves for the backward pass is kept, since the hook may not run again."""

    def run(*args: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda kept: kept):
            return hook(*args)

    return run


def _draws(tensors: list[Tensor]) -> list[bytes]:
    """A hook that draws random numbers changes those of the layers after it."""
    generators = [torch.default_generator]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        generators.append(torch.cuda.default_generators[device.index])
    return [generator.get_state().numpy().tobytes() for generator in generators]
