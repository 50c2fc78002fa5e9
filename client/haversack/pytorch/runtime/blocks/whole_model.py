"""Compiles a model whose script does not, for as long as that works."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from haversack.errors import brief, warn
from haversack.pytorch.compat import modules
from haversack.pytorch.report import log
from haversack.pytorch.runtime.blocks import arguments, intercept
from haversack.pytorch.runtime.blocks.ambient import Ambient
from haversack.pytorch.runtime.blocks.state import State


class WholeModels:
    """Only calls with gradients are compiled. Evaluation and generation run as they are written."""

    def __init__(self) -> None:
        self._has_run: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._compiled = torch.compile(_call)

    def call(self, model: nn.Module, entry: intercept.Entry, args: Any, kwargs: Any) -> Any:
        entry.is_used = True
        weight = next((each for each in model.parameters() if each.requires_grad), None)
        if weight is None:
            return _call(model, args, kwargs)
        modules.drop_repeated_hooks(model)
        # After a graph break, a part of the model has already run when the rest fails to compile.
        state = State([] if model in self._has_run else list(model.modules()))
        ambient, given = Ambient(weight.device), arguments.copied((args, kwargs), lambda t: t)
        if model not in self._has_run:
            self._has_run.add(model)
            log(f"compiling {entry.name}")
        try:
            with modules.tracing_through_checkpoints():
                return self._compiled(model, args, kwargs)
        except modules.CompileError as error:
            cause = brief(getattr(error, "inner_exception", error))
        warn(f"{entry.name} could not be compiled, and goes on with its blocks: {cause}")
        state.go_back()
        ambient.go_back()
        entry.is_model = not entry.is_flat
        intercept.forget_tracing(model)
        return model(*given[0], **given[1])


def _call(model: nn.Module, args: Any, kwargs: Any) -> Any:
    return modules.undiverted(model)(*args, **kwargs)
