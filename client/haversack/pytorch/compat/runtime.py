"""Autograd's state while a job runs, fake tensors, and storages."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.utils import chromium_event_timed, get_metrics_context, preserve_rng_state
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)

from haversack.pytorch.compat import patches

DispatchMode = TorchDispatchMode
Hook = TypeVar("Hook", bound=Callable[..., Any])

FREES_INCOMING_GRADIENTS = hasattr(torch.autograd.Function, "boxed_grads_call")
"""Older releases hold incoming gradients until the whole compiled backward pass has run."""


def keeps_graph() -> bool:
    """During a backward pass: whether it was given `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def has_saved_tensor_hooks() -> bool:
    return saved_tensor_hooks() is not None


def saved_tensor_hooks() -> tuple[Callable[[torch.Tensor], Any], Callable[[Any], Any]] | None:
    """The innermost pair that is in force, to pack and to unpack."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def uses_cuda_graphs() -> bool:
    return bool(torch._inductor.config.triton.cudagraphs)


def fake_mode() -> FakeTensorMode:
    """A new fake tensor mode, which shares nothing with the compilation's."""
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)


@contextmanager
def only(mode: AbstractContextManager[Any]) -> Iterator[None]:
    with unset_fake_temporarily(), _disable_current_modes(), mode, torch.no_grad():
        yield


@contextmanager
def as_a_compilation() -> Iterator[None]:
    """What Dynamo sets up around a back end, for a compilation that it has not begun."""
    with ExitStack() as stack:
        stack.enter_context(compile_lock)
        stack.enter_context(preserve_rng_state())
        if not get_metrics_context().in_progress():
            stack.enter_context(get_metrics_context())
            # Outside an event, loading from the compile cache fails, and counts as a miss.
            stack.enter_context(chromium_event_timed("haversack"))
        yield


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    """During a backward pass: queue `callback` to run once all of that pass has."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def untraced(function: Hook) -> Hook:
    """For a hook that may fire inside a compiled function, where Dynamo would compile it too.

    Unlike `torch.compiler.disable`, this does not break the graphs of compiled autograd.
    """
    skip = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    set_code_exec_strategy(function.__code__, skip)
    return function


def around_backward(
    before: Callable[[], None], after: Callable[[BaseException | None], None]
) -> AbstractContextManager[None]:
    """Call `before` and `after` around each `backward()` and `grad`. `after` gets any error."""
    stock = patches.RUN_BACKWARD.stock
    # A script may call `backward()` inside a compiled function, where Dynamo would trace these.
    before, after = torch.compiler.disable(before), torch.compiler.disable(after)

    def run(*args: Any, **kwargs: Any) -> Any:
        before()
        try:
            results = stock(*args, **kwargs)
        except BaseException as error:
            after(error)
            raise
        after(None)
        return results

    skip_code(run.__code__)
    return patches.RUN_BACKWARD.by(run)


def next_nodes(node: Any) -> list[Any]:
    """The autograd nodes that may run right after `node`. One `AccumulateGrad` stands for all."""
    found = [each for each, _ in node.next_functions if each is not None]
    leaves = [each for each in found if type(each).__name__ == "AccumulateGrad"]
    return [each for each in found if type(each).__name__ != "AccumulateGrad"] + leaves[:1]


def next_node_number() -> int:
    """Autograd numbers each thread's nodes in the order in which they are made."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def is_node_since(node: Any, since: int) -> bool:
    return bool(node._sequence_nr() >= since)


def compiled_node(results: Any, since: int) -> Any:
    """Autograd's node for the compiled call that began at node number `since`, or None."""
    now = next_node_number()
    pending, seen = [getattr(each, "grad_fn", None) for each in results], set()
    while pending:
        # A result may be a view that is made after the graph has run.
        if (
            (node := pending.pop()) is None
            or node in seen
            or not since <= node._sequence_nr() < now
        ):
            continue
        if patches.AUTOGRAD_NODE.name in node.name():
            return node
        seen.add(node)
        pending += [each for each, _ in node.next_functions]
    return None


def version_of(tensor: torch.Tensor | None) -> int:
    """The tensor's version counter, which rises with each change in place. -1 if it has none."""
    return -1 if tensor is None or tensor.is_inference() else int(tensor._version)


def modified_in_place(tensor: torch.Tensor) -> RuntimeError:
    """The error for a changed saved tensor, in autograd's own words, which people search for."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of shape {list(tensor.shape)}"
    )


def empty_host_cache() -> None:
    """Unpins what PyTorch has cached. A build for no accelerator has nothing to unpin."""
    getattr(torch._C, "_host_emptyCache", lambda: None)()


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether the tensor is of no subclass, and has its values in memory at fixed strides."""
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_inference()
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not is_special


def is_view_of_leaf(tensor: torch.Tensor) -> bool:
    """As each weight is of its flat parameter, under the first FSDP."""
    return tensor._base is not None and tensor._base.grad_fn is None


def is_alias(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one is other or bool(torch._C._is_alias_of(one, other))  # type: ignore[attr-defined]


def is_real(tensor: torch.Tensor) -> bool:
    return not (is_fake(tensor) or torch._is_functional_tensor(tensor))


def storages_of(tensor: torch.Tensor, device: torch.device) -> list[Any]:
    """The storages on the device, of the tensor itself or, as for a DTensor, of its parts."""
    if is_traceable_wrapper_subclass(tensor):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [s for p in parts if isinstance(p, torch.Tensor) for s in storages_of(p, device)]
    try:
        storage = tensor.untyped_storage()
        return [storage] if tensor.device == device and storage.data_ptr() else []
    except (RuntimeError, NotImplementedError):  # Sparse, or a wrapper with no memory of its own.
        return []


def cache_folder() -> Path:
    return Path(cache_dir())
