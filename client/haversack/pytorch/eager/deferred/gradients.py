"""Hooks the autograd nodes that may be given a deferred gradient.

A matmul's node asks for the gradients of its input, its weight and its bias one after another. So
that they share one loop, each gets an empty tensor, and all are filled when the node ends. Nothing
but PyTorch's own derivative runs in between.

A custom function's node may hand its gradient to a kernel, and so gets a plain tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from haversack.pytorch.compat import (
    autograd_state,
    dispatch,
    dynamo,
    saved_tensors,
    tensor_info,
    wrappers,
)
from haversack.pytorch.eager.deferred import computing
from haversack.pytorch.eager.deferred.context import Context
from haversack.pytorch.eager.deferred.loops import empty_like
from haversack.pytorch.eager.deferred.seeds import Seed
from haversack.pytorch.eager.deferred.tensor import Deferred, deferred_in
from haversack.pytorch.eager.deferred.terms import Term, mapped

_MATMUL_NODES = "MmBackward0", "AddmmBackward0"


def hook_nodes(roots: Iterable[Any], context: Context) -> list[Any]:
    """Hook the nodes behind these roots, and return the hooks' handles."""
    handles = []
    for node, _ in saved_tensors.nodes_behind(list(roots), set()):
        if not any(map(context.seeds.may_be_deferred, wrappers.shapes_of_gradients(node))):
            continue
        if node.name() in _MATMUL_NODES:
            handles.append(node.register_hook(functools.partial(_after_matmul, context)))
            # An earlier hook would see the gradients before they are filled.
            if len(handles[-1].hooks_dict_ref()) == 1:
                handles.append(node.register_prehook(functools.partial(_before_matmul, context)))
        elif not _accepts_deferred(node):
            handles.append(node.register_prehook(_made_plain))
    return handles


def has_deferred_input(node: Any, context: Context) -> bool:
    """Whether the node's first input, and so the gradient that it makes, was deferred."""
    producer, place = node.next_functions[0]
    shapes = [] if producer is None else wrappers.shapes_of_gradients(producer)
    return any(shape in context.seeds.shapes for shape in shapes[place : place + 1])


def filled_later(term: Term, seed: Seed, context: Context) -> Tensor | None:
    """An empty tensor for a narrow result, which `fill` computes. None outside a matmul's node."""
    waiting = context.thread.waiting
    if waiting is None or not isinstance(term.value, Tensor):
        return None
    if autograd_state.current_node_number() != context.thread.node:  # That node has failed.
        context.thread.waiting = None
        return None
    with context.computing():
        result = empty_like(term.value, seed.device)
    waiting[term] = result, seed
    return result


def fill(context: Context) -> None:
    """Compute the results that `filled_later` has given out, since they may be read now."""
    thread = context.thread
    if not thread.waiting or thread.is_computing:
        return
    if autograd_state.current_node_number() == thread.node:
        results = {term: result for term, (result, _) in thread.waiting.items()}
        _, seed = next(iter(thread.waiting.values()))
        with dispatch.BelowAutograd():
            computing.narrow_together(results, seed, context)
    thread.waiting = {}


@dynamo.untraced
def _before_matmul(context: Context, gradients: Any) -> tuple[Tensor] | None:
    if torch.is_grad_enabled() or torch.is_anomaly_enabled():
        return None
    context.thread.waiting = {}
    context.thread.node = autograd_state.current_node_number()
    [gradient] = gradients
    is_plain = type(gradient) is Tensor and tensor_info.is_dense(gradient)
    if is_plain and gradient.shape in context.seeds.shapes and 0 in gradient.stride():
        # It is a broadcast, as from a sum. A matmul would copy it whole, but this copy is deferred.
        return (gradient.clone(memory_format=torch.contiguous_format),)
    return None


@dynamo.untraced
def _after_matmul(context: Context, _made: Any, _given: Any) -> None:
    fill(context)  # If an earlier try has failed, this fails the backward pass.
    context.thread.waiting = None


def _accepts_deferred(node: Any) -> bool:
    """PyTorch's own functions, such as DDP's, use only operators. Compiled ones do not."""
    if wrappers.is_builtin(node):
        return True
    function = wrappers.function_of(node)
    is_torchs = function is not None and function.__module__.startswith("torch.")
    return is_torchs and not autograd_state.is_compiled_node(node)


@dynamo.untraced
def _made_plain(gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...] | None:
    if not deferred_in(gradients):
        return None
    plain: tuple[Tensor | None, ...] = mapped(
        tuple(gradients), Deferred, lambda each: each.with_graph
    )
    return plain
