"""What a block's first run took from its surroundings: random numbers, autocast and the like."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
_ATTENTION_KERNELS = "flash", "mem_efficient", "math", "cudnn"


class Ambient:
    """A snapshot of the generators, autocast, attention kernels and default device before a run."""

    def __init__(self, device: torch.device, generators: Sequence[Any] = ()) -> None:
        """`generators` are the block's own."""
        defaults: list[Any] = [torch.default_generator, random, np.random]
        if device.type != "cpu":
            defaults.append(torch.get_device_module(device).default_generators[device.index or 0])
        usable = (each for each in generators if not isinstance(each, random.SystemRandom))
        self._states = [(each, _state_of(each)) for each in (*defaults, *usable)]
        self._autocasts = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in (device.type, "cpu")
        }
        self._kernels, self._default_device = _attention_kernels(), torch.get_default_device()

    def forget_unused(self) -> None:
        """Forget generators that the first run left alone. A loader's thread may draw from them."""
        self._states = [(g, state) for g, state in self._states if not _is_at(g, state)]

    def go_back(self) -> None:
        """Rewind the generators to the snapshot, and leave them there."""
        for generator, state in self._states:
            _set_state(generator, state)

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        with ExitStack() as undo:
            for generator, state in self._states:
                undo.callback(_set_state, generator, _state_of(generator))
                _set_state(generator, state)
            for kind, (dtype, is_on) in self._autocasts.items():
                if is_on or torch.is_autocast_enabled(kind):
                    undo.enter_context(torch.autocast(kind, dtype, is_on))
            if (kernels := _attention_kernels()) != self._kernels:
                undo.callback(_allow_attention_kernels, kernels)
                _allow_attention_kernels(self._kernels)
            if torch.get_default_device() != self._default_device:
                undo.enter_context(self._default_device)
            yield


@contextmanager
def without_cast_cache() -> Iterator[None]:
    """Autocast would otherwise hold the low-precision copy of each weight until it ends."""
    was_on = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_on)


def _attention_kernels() -> list[bool]:
    return [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS]


def _allow_attention_kernels(allowed: list[bool]) -> None:
    for name, is_allowed in zip(_ATTENTION_KERNELS, allowed, strict=True):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_allowed)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _is_at(generator: Any, state: Any) -> bool:
    now = _state_of(generator)
    if isinstance(now, torch.Tensor):
        return torch.equal(now, state)
    if generator is np.random and isinstance(now, tuple):
        return all(map(np.array_equal, now, state))
    return generator is random and bool(now == state)
