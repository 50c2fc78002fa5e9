"""Runs a compiled call again in its backward pass, so that what it has saved can be dropped.

The second call makes an autograd node of its own, which may have a leaner plan. That node is never
a part of the script's graph. It only computes the gradients that the first node then returns.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from haversack.pytorch.compat import (
    autograd_state,
    dispatch,
    dynamo,
    nodes,
    saved_tensors,
    tensor_info,
)
from haversack.pytorch.compat.backends import Compiled
from haversack.pytorch.runtime import failures
from haversack.pytorch.runtime.call_context import CallContext
from haversack.pytorch.runtime.first_calls import FirstCall
from haversack.step.params import Params
from haversack.step.running import RunningCall

_dropped: weakref.WeakSet[FirstCall] = weakref.WeakSet()


def are_due() -> bool:
    """Whether any call has been dropped, and has yet to run again."""
    return bool(_dropped)


class SecondRun:
    """The means to run one call again."""

    def __init__(
        self, context: CallContext, call: RunningCall, first: FirstCall, node: Callable[[], Any]
    ) -> None:
        """`node` is a weak reference to the first call's node."""
        self._context = context
        self._call = call
        self._node = node
        self._first: FirstCall | None = first
        """None once the backward pass has no more use for it."""
        self._code = context.graph.code[call.option.request]
        self._is_dropped = False

    def drop(self) -> bool:
        """Free what the first call has saved. Returns False if it could not be run again."""
        if self._is_dropped:
            return True
        first = self._first
        node = self._node()
        if first is None or node is None or not first.is_repeatable:
            return False
        with dispatch.WithoutModes():
            if saved_tensors.will_refuse(node):
                return False
            first.hold()
            saved = saved_tensors.drop_saved(node)
            self._is_dropped = True
            saved_tensors.replace_backward(node, self._backward_after_drop)
            _dropped.add(first)
            first.dropped(saved)
        return True

    def use_leaner_plan(self) -> None:
        """The backward pass is about to begin, and would not fit with the call's own plan."""
        first = self._first
        context = self._context
        if first is None or not (context.graph.reruns.with_any_plan and first.is_repeatable):
            return
        leaner = None
        with context.forgiving(), first.with_settings():
            shortage = context.controller.shortage
            leaner = shortage.leaner_option(context.graph, self._call, context.sizes)
        # Compiling that plan may have shown that it computes something else.
        if leaner is not None and context.graph.reruns.with_any_plan and self.drop():
            self._code = context.graph.code[leaner.request]
            context.tracker.call_dropped(self._call)

    def backward_begins(self, gradients: Any) -> None:
        """Prepare a retry of the backward pass, in case it runs out of memory.

        A retry needs the call's inputs and incoming gradients, which are then not freed early. So
        it is prepared only if those are small.
        """
        first = self._first
        context = self._context
        if first is None or self._is_dropped:
            return
        self._first = None
        if context.graph.undoes_checkpoints and self._was_undroppable(first):
            context.graph.keep_checkpoints()
        if not context.meter.can_retry_allocations or not context.graph.reruns.with_any_plan:
            return
        dense = filter(tensor_info.is_dense, nodes.tensors_in(gradients))
        held_bytes = first.activation_bytes + sum(each.nbytes for each in dense)
        max_bytes = Params.held_gradient_share * context.controller.limit_bytes
        if held_bytes <= max_bytes and first.is_repeatable:
            with dispatch.WithoutModes():
                first.hold()
            self._first = first
            saved_tensors.replace_backward(self._node(), self._backward_with_second_try)

    def _was_undroppable(self, first: FirstCall) -> bool:
        """Whether the call has kept more than it had to, and could not have been dropped."""
        if self._call.released_at is not None or first.is_repeatable:
            return False
        return self._context.tracker.optional_saved_bytes(self._call) > 0

    @dynamo.untraced
    def _backward_with_second_try(self, gradients: list[Any]) -> Any:
        first = self._first
        if first is None:
            raise autograd_state.freed_by_backward()
        self._first = None
        try:
            return saved_tensors.run_backward(self._node(), list(gradients))
        except RuntimeError as error:
            choose_plan = functools.partial(self._choose_second_plan, first)
            return failures.try_again(
                error, lambda: self._run(first, self._code, gradients), choose_plan
            )

    def _choose_second_plan(self, first: FirstCall, tries: int) -> bool:
        """After a backward pass has run out of memory. Returns whether another try needs less."""
        context = self._context
        context.interceptor.recovery.after_failure()
        if tries:
            return False
        context.tracker.stop_profiling()
        option = None
        with context.forgiving(), first.with_settings():
            shortage = context.controller.shortage
            option = shortage.option_after_failure(context.graph, self._call, context.sizes)
        if option is None or not context.graph.reruns.with_any_plan:
            return False
        self._code = context.graph.code[option.request]
        return True

    @dynamo.untraced
    def _backward_after_drop(self, gradients: list[Any]) -> Any:
        first = self._first
        if first is None:
            raise autograd_state.freed_by_backward()
        if not autograd_state.keeps_graph():
            self._first = None
        return self._run(first, self._code, gradients)

    def _run(self, first: FirstCall, code: Compiled, gradients: list[Any]) -> Any:
        """The gradients of a second call. Its results are freed before its backward pass."""
        first_node_number = autograd_state.next_node_number()
        with first.with_settings(), first.with_draws():
            results = code(*first.arguments())
            node = autograd_state.compiled_node(results, first_node_number)
            # These keep the node alive, without the results' memory.
            owners = [each.view_as(each).grad_fn for each in nodes.tensors_in(results)]
        del results
        if autograd_state.keeps_graph():
            self._context.graph.allow_retaining(node)
        input_gradients = saved_tensors.run_backward(node, gradients)
        del owners
        return input_gradients
