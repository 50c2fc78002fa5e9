"""Whether a block can safely run twice, as far as its first call shows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from haversack.errors import brief
from haversack.pytorch.compat import modules, runtime
from haversack.pytorch.runtime.blocks.arguments import tensors_in
from haversack.pytorch.runtime.blocks.rerun import Rerun
from haversack.pytorch.runtime.blocks.state import any_of, differences

CHANGES_TENSORS = "it changes an input, a weight or a large buffer in place"
# The share of a result's norm by which a second run may differ. Kernels that sum in no fixed order
# differ by less, even in 16 bits.
_MOST_DRIFT = 0.02


class Vetting:
    """Looks for a reason not to checkpoint a block. Make it before the block's first call."""

    def __init__(self, rerun: Rerun) -> None:
        self._rerun, self._collectives = rerun, modules.collectives_so_far()
        # A change through `.data` leaves the version as it is.
        self._sums = _sums(rerun.state.tensors)

    def objection(self, results: Any, with_trial: bool) -> str | None:
        rerun = self._rerun
        if modules.collectives_so_far() != self._collectives:
            return "it communicates with other ranks"
        if rerun.hooks and rerun.hooks.move_weights:
            return "its parts are sharded one by one"
        if rerun.state.reads_an_iterator:
            return "it may draw from an iterator"
        if any_of(map(differences, self._sums, _sums(rerun.state.tensors))):
            return CHANGES_TENSORS
        return self._try(tensors_in(results)) if with_trial else None

    def _try(self, first: list[Tensor]) -> str | None:
        try:
            results, saves_the_same = self._rerun.trial_run()
        except torch.OutOfMemoryError:
            return None  # With so little room, the block needs its checkpoint.
        except Exception as error:
            return f"a second run fails with {brief(error)}"
        second = tensors_in(results)
        pairs = [(a, b) for a, b in zip(first, second, strict=False) if _can_sum(a)]
        is_same = len(first) == len(second) and all(a.shape == b.shape for a, b in pairs)
        with torch.no_grad():
            is_same = is_same and not any_of(a.dist(b) > _MOST_DRIFT * a.norm() for a, b in pairs)
        return None if saves_the_same and is_same else "a second run gives other results"


def _sums(tensors: Sequence[Tensor]) -> list[Tensor]:
    sums: dict[object, list[Tensor]] = {}
    with torch.no_grad():
        for tensor in tensors:
            if _can_sum(plain := tensor.data):
                sums.setdefault((plain.device, plain.dtype), []).append(plain.sum())
        return [torch.stack(each) for each in sums.values()]


def _can_sum(tensor: Tensor) -> bool:
    """Whether to checksum a tensor. Not if 8 bits wide (a sum widens it) or freed by FSDP."""
    is_there = runtime.is_ordinary(tensor) and bool(runtime.storages_of(tensor, tensor.device))
    return is_there and tensor.is_floating_point() and tensor.element_size() > 1
