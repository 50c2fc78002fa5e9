"""Runs one call of a block checkpointed, and learns from it what the block saves and may do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from haversack.pytorch.offload.saved import is_movable_input
from haversack.pytorch.runtime.blocks.rerun import Rerun
from haversack.pytorch.runtime.blocks.sites import BlockGraph, Site
from haversack.pytorch.runtime.blocks.state import State
from haversack.pytorch.runtime.blocks.vetting import CHANGES_TENSORS, Vetting
from haversack.step.running import RunningCall


class Call(NamedTuple):
    """A call of a block, or of a function that the script checkpoints, with its arguments."""

    site: Site
    module: nn.Module | None
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Checkpointing:
    """One checkpointed call. Make this first, then call `rerun.first_run`, and then `finish`."""

    def __init__(self, call: Call, graph: BlockGraph) -> None:
        site = call.site
        self._call, self._graph, self._is_first = call, graph, graph not in site.vetted
        self._vetting: Vetting | None = None
        self._before: State | None = None
        own, given = [] if site.is_scripts else self._parts(), (call.args, call.kwargs)
        self.rerun = Rerun(call.function, given, own, graph.device, site.leave_alone)
        if site.is_scripts:  # The script has vouched for a second run.
            self._before = State(self._parts(), [call.function]) if self._is_first else None
        else:
            self._vetting = Vetting(self.rerun) if self._is_first else None

    def finish(self, planned: RunningCall, main: Tensor, results: Any) -> bool:
        """Vet the block, and free what it saved. Returns whether its figures have changed.

        `main` is the call's main input.
        """
        call, site, figures = self._call, self._call.site, self._graph.figures
        site.vetted.add(self._graph)
        if self._before and self._before.has_changed_a_tensor():
            site.leave_alone("its buffers change in each of its runs")
        if objection := self._objection(results):
            site.leave_alone(objection)
            if not site.is_scripts:
                self.rerun.keep()
                return False
        share = figures.shares[planned.option.request]
        freed = self.rerun.let_go(share, call.args, call.kwargs, results)
        main_bytes = main.numel() * main.element_size()
        if sum(freed.storages) <= main_bytes:  # The script's checkpoints may cover all of it.
            site.hand_over()
        if not self._is_first and figures.explains(planned.size):
            return False
        copied = main_bytes if id(main) in freed.copied else 0
        movable = main_bytes * is_movable_input(main)
        return figures.add(self._graph.sample(planned.size, freed, copied, movable))

    def _parts(self) -> list[nn.Module]:
        return [] if self._call.module is None else list(self._call.module.modules())

    def _objection(self, results: Any) -> str | None:
        if self.rerun.changed():
            return CHANGES_TENSORS
        if self._vetting is None:
            return None
        objection = self._vetting.objection(results, self._graph.needs_trial)
        self._graph.needs_trial = objection is not None
        return objection
