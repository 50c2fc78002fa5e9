"""How a module is called, and what it keeps in private attributes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import pairwise
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch._dynamo.exc import TorchDynamoException
from torch.nn.modules import module as all_modules

from haversack.pytorch.compat import patches

CompileError = TorchDynamoException
Call = Callable[..., Any]
F = TypeVar("F", bound=Call)

# `Module.compile` puts its function here. It is left out when a module is copied or pickled.
_SLOT = "_compiled_call_impl"
_HOOKS = "_forward_pre_hooks", "_forward_hooks"
_BOOKKEEPING = {*vars(nn.Module()), _SLOT}


def not_compiled(function: F) -> F:
    """Make Dynamo skip the function's frame. It may still inline it, or compile what it calls."""
    skip_code(function.__code__)
    return function


def not_traced(function: F) -> F:
    """Make Dynamo skip the function, and all that it calls."""
    return cast(F, torch.compiler.disable(function))


def is_plain(module: nn.Module) -> bool:
    """Whether the module is neither half built nor a `ScriptModule`."""
    return "_modules" in vars(module) and not isinstance(module, torch.jit.ScriptModule)


def is_compiled_wrapper(module: nn.Module) -> bool:
    return isinstance(module, OptimizedModule)


def unwrapped(module: nn.Module) -> nn.Module:
    """What is inside the first FSDP's wrapper, or `checkpoint_wrapper`'s."""
    inner = (each for name, each in module.named_children() if name.endswith("_wrapped_module"))
    return next(map(unwrapped, inner), module)


def diversion(module: nn.Module) -> Call | None:
    return vars(module).get(_SLOT)


def divert(module: nn.Module, call: Call | None) -> None:
    """Send the module's calls to `call`, before its hooks run. None undoes that."""
    if call is None:
        vars(module).pop(_SLOT, None)
    else:
        vars(module)[_SLOT] = call


@not_compiled
def undiverted(module: nn.Module) -> Call:
    return module._call_impl


def call_with_forward(module: nn.Module, around: Call, args: Any, kwargs: Any) -> Any:
    """Calls `around(forward, args, kwargs)` between the module's own hooks."""
    attributes, forward = vars(module), module.forward
    own = {"forward": forward} if "forward" in attributes else {}

    pending = [attributes]

    def restore() -> None:
        if pending:
            del pending.pop()["forward"]
            attributes.update(own)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        restore()
        return around(forward, args, kwargs)

    attributes["forward"] = replacement
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        restore()


def own_attributes(module: nn.Module) -> list[Any]:
    attributes = vars(module)
    return [attributes[name] for name in attributes.keys() - _BOOKKEEPING]


def weight_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def tables(module: nn.Module) -> list[dict[Any, Any]]:
    """The module's dicts of weights and buffers, and of the hooks that take keywords."""
    with_keywords = module._forward_hooks_with_kwargs, module._forward_pre_hooks_with_kwargs
    return [module._parameters, module._buffers, *with_keywords]


def hook_tables(module: nn.Module | None) -> list[dict[int, Call]]:
    """The module's dicts of forward hooks and pre-hooks. With None, the global ones."""
    if module is None:
        return [getattr(all_modules, f"_global{name}") for name in _HOOKS]
    return [vars(module)[name] for name in _HOOKS]


@not_compiled
def is_under_dynamo() -> bool:
    """Whether a compiled function is running, and will compile the frames that it meets."""
    return callable(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def is_transformed() -> bool:
    """Whether a tracer, a dispatch mode or `torch.func` is active, which a second run would lack.

    The stream sanitizer is a dispatch mode too, but it only watches, and does so to the end.
    """
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return bool(
        any(type(mode).__module__ != "torch.cuda._sanitizer" for mode in modes)
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    )


def may_raise_in_hooks() -> bool:
    """Whether a hook may raise. The stream sanitizer loses an exception that crosses autograd."""
    return "torch.cuda._sanitizer" not in sys.modules


def replacing_checkpoint(replacement: Call) -> AbstractContextManager[None]:
    """Replace `checkpoint`, even where imported by name. Dynamo still traces it as its own."""
    return patches.CHECKPOINT.by(not_traced(replacement))


def collectives_so_far() -> int:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0
    groups: Any = torch.distributed.distributed_c10d._world.pg_map
    count = 0
    for group in groups:
        with suppress(RuntimeError):  # Gloo and NCCL count them, and not every back end does.
            count += group._get_sequence_number_for_group()
    return count


@contextmanager
def with_values(tensors: list[Tensor], values: list[Tensor]) -> Iterator[None]:
    """Swap `values` in as the tensors' data, so that writes go there and raise no version."""
    earlier, versions = [each.data for each in tensors], [each._version for each in tensors]
    for tensor, value in zip(tensors, values, strict=True):
        tensor.data = value
    try:
        yield
    finally:
        for tensor, value in zip(tensors, earlier, strict=True):
            tensor.data = value
        torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


def tracing_through_checkpoints() -> AbstractContextManager[Any]:
    """Dynamo otherwise leaves a checkpoint uncompiled if it sets a global, as `transformers` does.

    Such an effect then happens once, as it would without the checkpoint.
    """
    patch: AbstractContextManager[Any] = torch._dynamo.config.patch(
        skip_fwd_side_effects_in_bwd_under_checkpoint=True
    )
    return patch


def drop_repeated_hooks(model: nn.Module) -> None:
    """Remove repeats of a forward hook that only calls `requires_grad_`, since one is enough.

    TRL's trainers add one in every step. Dynamo would compile the model again each time, and soon
    give up and leave it uncompiled.
    """
    for hooks in (each._forward_hooks for each in model.modules() if len(each._forward_hooks) > 1):
        codes = [(key, getattr(hook, "__code__", None)) for key, hook in hooks.items()]
        for (_, earlier), (key, code) in pairwise(codes):
            if code is earlier and getattr(code, "co_names", None) == ("requires_grad_",):
                del hooks[key]
