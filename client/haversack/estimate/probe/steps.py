"""Tells where each training step ends.

Usually that is where an optimizer has stepped. A compiled optimizer calls no hook, and a script
may have none. Its step is then noticed late, when the next backward pass begins.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import optimizer as optimizers

from haversack.pytorch.compat import autograd_state, tensor_info
from haversack.pytorch.instances import instances_of


class Steps:
    def __init__(self, before_update: Callable[[list[Tensor]], None], on_end: Callable[[], None]):
        """`before_update` is given the parameters of an optimizer that is about to step."""
        self._before_update = before_update
        self._on_end = on_end
        self._was_in_backward = False
        self._has_gradients = False
        """Whether the running step has had a backward pass."""
        self._leader: int | None = None
        """The optimizer whose update ends a step. A GAN has two, which take turns."""
        self._followers: set[int] = set()
        self._parameters: list[Tensor] = []
        self._versions: list[int] = []

    @property
    def is_in_step(self) -> bool:
        return self._has_gradients

    def install(self) -> None:
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)

    def note_launch(self) -> None:
        is_in_backward = autograd_state.is_in_backward()
        if is_in_backward and not self._was_in_backward:
            if self._leader is None and self._has_stepped_unseen():
                self._on_end()
            self._has_gradients = True
        self._was_in_backward = is_in_backward

    def _before_step(self, optimizer: optimizers.Optimizer, *_: object) -> None:
        if not (torch.compiler.is_compiling() or autograd_state.is_in_backward()):
            self._before_update(parameters_of(optimizer))

    def _after_step(self, optimizer: optimizers.Optimizer, *_: object) -> None:
        if (
            torch.compiler.is_compiling()
            or autograd_state.is_in_backward()
            or not self._has_gradients
        ):
            return
        # One that steps twice before the leader has taken over from it.
        if self._leader is None or id(optimizer) in self._followers:
            self._leader = id(optimizer)
        if id(optimizer) != self._leader:
            self._followers.add(id(optimizer))
            return
        self._followers.clear()
        self._has_gradients = False
        self._on_end()

    def _has_stepped_unseen(self) -> bool:
        """Without an optimizer, each backward pass is a step."""
        if not self._parameters:
            found = instances_of(optimizers.Optimizer)
            self._parameters = [each for optimizer in found for each in parameters_of(optimizer)]
        earlier = self._versions
        self._versions = [tensor_info.version_of(each) for each in self._parameters]
        has_changed = bool(earlier) and self._versions != earlier
        return self._has_gradients and (has_changed or not self._parameters)


def parameters_of(optimizer: optimizers.Optimizer) -> list[Tensor]:
    groups = vars(optimizer).get("param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]
