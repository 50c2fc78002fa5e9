"""Runs one call of a graph, and tells its tracker when its two passes begin and end.

The forward pass leaves one autograd node, which holds all that the call has saved. Until that
node's backward pass, a `_WaitingCall` stands for it. Through that object the controller can offload
the saved tensors, or drop them and have `second_runs` compute them again.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from haversack.pytorch.compat import (
    autograd_state,
    dispatch,
    dynamo,
    nodes,
    saved_tensors,
    tensor_info,
)
from haversack.pytorch.offload import host
from haversack.pytorch.offload.saved import OffloadedCall, is_movable_input
from haversack.pytorch.runtime import failures
from haversack.pytorch.runtime.call_context import CallContext
from haversack.pytorch.runtime.first_calls import FirstCall
from haversack.pytorch.runtime.saved_parameters import SavedParameters
from haversack.pytorch.runtime.second_runs import SecondRun
from haversack.step.params import Params
from haversack.step.running import RunningCall


def run(context: CallContext, call: RunningCall, args: tuple[Any, ...]) -> Any:
    """Run the forward pass with the call's plan, and return the graph's results.

    If memory runs out although all else was given back, the call is repeated with a leaner plan.
    """
    rewind = failures.rewinder(context.device) if context.graph.may_run_again else None

    def use_leaner_plan(_tries: int) -> bool:
        nonlocal call
        context.interceptor.recovery.after_failure()
        next_try = None
        with context.forgiving():
            next_try = context.controller.shortage.call_failed(context.graph, context.sizes)
        call = next_try or call
        return next_try is not None

    try:
        return _forward(context, call, args)
    except RuntimeError as error:
        if rewind is None:
            raise
        return failures.try_again(
            error, lambda: _forward(context, call, args), use_leaner_plan, rewind
        )


def _forward(context: CallContext, call: RunningCall, args: tuple[Any, ...]) -> Any:
    graph = context.graph
    _reserve(context, call.held.forward, call.held.saved)
    first = _first_call(context, call, args)
    first_node_number = autograd_state.next_node_number()
    results = graph.code[call.option.request](*args)
    node = autograd_state.compiled_node(results, first_node_number)
    if not node:  # A graph may hand on its result only by changing an input.
        node = autograd_state.compiled_node(args, first_node_number)
    waiting = None
    if node:
        waiting = _WaitingCall(context, call, node, first)
        if call.option.cost:
            waiting.keep_old_parameters([*args, *graph.dynamo_graph.attributes])
        if pool := host.of(context.device):
            waiting.allow_offloading(OffloadedCall(pool), args, results)
        if graph.returns_logits:
            waiting.logits = weakref.ref(max(nodes.tensors_in(results), key=torch.Tensor.numel))
    context.tracker.forward_ends(call, waiting)
    return results


def _reserve(context: CallContext, nbytes: int, kept_bytes: int) -> int | None:
    """Have the uncompiled code make room for a pass of this call.

    The pass takes `nbytes` at its peak, and leaves `kept_bytes` more than it found.
    """
    controller = context.controller
    slack_bytes = 0
    if not context.tracker.is_unforeseen:
        # The step's plans count on what the uncompiled code was seen to hold. Evicting some of that
        # would mislead them, so it happens only if the limit itself is at risk.
        slack_bytes = controller.limit_bytes - controller.target_bytes
    return context.interceptor.unrecorded.reserve(context.device, nbytes, kept_bytes, slack_bytes)


def _first_call(context: CallContext, call: RunningCall, args: tuple[Any, ...]) -> FirstCall | None:
    """Note what a second run of the call would need. None if it is never to be dropped."""
    reruns = context.graph.reruns
    if not (reruns.with_same_plan and context.may_drop):
        return None
    share = Params.held_input_share
    if context.graph.undoes_checkpoints:
        share = Params.held_input_share_if_undone
    max_held_bytes = 0
    if not call.option.offloads_saved:
        max_held_bytes = int(share * context.tracker.optional_saved_bytes(call))
    with dispatch.WithoutModes():
        return FirstCall(args, context.device, reruns.has_draws, call.held.saved, max_held_bytes)


def input_bytes(args: Iterable[Any]) -> int:
    """The bytes of the activations among a call's arguments."""
    given = [each for each in args if isinstance(each, Tensor) and _is_activation(each)]
    return sum(storage.nbytes() for storage in {each.untyped_storage() for each in given})


def _is_activation(tensor: Tensor) -> bool:
    return tensor.grad_fn is not None and is_movable_input(tensor)


class _Producer(NamedTuple):
    """An earlier compiled call that has made one of a call's inputs."""

    node: weakref.ref[Any]
    address: int
    """The address of that input's storage."""


class _WaitingCall:
    """A compiled call between its passes. It hooks autograd's node, and is the call's `Saved`."""

    def __init__(
        self, context: CallContext, call: RunningCall, node: Any, first: FirstCall | None
    ) -> None:
        self._context = context
        self._graph = context.graph
        self._tracker = context.tracker
        self._call = call
        self._offloaded_call: OffloadedCall | None = None
        self._parameters: list[weakref.ref[Tensor]] = []
        self._staying: list[weakref.ref[Any]] = []
        """The other storages that offloading could not free."""
        self._producers: list[_Producer] = []
        self._node = weakref.ref(node, dynamo.untraced(lambda _: self._abandoned()))
        self._second_run = SecondRun(context, call, first, self._node) if first else None
        self._saved_parameters: SavedParameters | None = None
        self._hooks: list[Any] = []
        self.logits: Callable[[], object] = lambda: None
        """A weak reference to the logits, if the call has returned any."""
        node.register_prehook(self._before_backward)
        if context.may_drop:
            context.interceptor.stale.watch(self)

    @property
    def device(self) -> torch.device:
        return self._context.device

    @property
    def is_waiting(self) -> bool:
        return self._call.is_waiting

    def keep_old_parameters(self, args: Iterable[Any]) -> None:
        """The call's plan recomputes, so it needs its parameters as they are now."""
        with dispatch.WithoutModes():
            self._saved_parameters = SavedParameters(self._node, args)

    def offload_once(self) -> bool:
        """Offload the saved tensors, unless that is done. Returns whether any have gone."""
        has_sent_before = bool(self._offloaded_call)
        if has_sent_before or not self.fits_on_host(self._call.movable_bytes):
            return False
        if not self.send():
            return False
        self.release()
        return True

    def discard(self) -> None:
        """Free all that it holds. Its backward pass will fail."""
        self._second_run = None
        self._saved_parameters = None
        with dispatch.WithoutModes():
            node = self._node()
            saved_tensors.drop_saved(node)
            saved_tensors.replace_backward(node, _refuse)

    def is_held(self) -> bool:
        return self._node() is not None

    def _abandoned(self) -> None:
        self._second_run = None
        self._saved_parameters = None
        self._tracker.call_abandoned(self._call)

    def drop(self) -> bool:
        return self._second_run is not None and self._second_run.drop()

    def fits_on_host(self, nbytes: int) -> bool:
        return self._offloaded_call is not None and self._offloaded_call.has_room_for(nbytes)

    def allow_offloading(
        self, offloaded_call: OffloadedCall, args: Iterable[Any], results: Any
    ) -> None:
        """Parameters, masks and the call's own results will stay, since others hold them anyway."""
        self._offloaded_call = offloaded_call
        staying = [each for each in results if isinstance(each, Tensor)]
        for each in args:
            if not isinstance(each, Tensor):
                continue
            if isinstance(each, nn.Parameter):
                # They are many, so their storages are looked up only if the call is offloaded.
                self._parameters.append(weakref.ref(each))
            elif not _is_activation(each):
                staying.append(each)
            elif autograd_state.is_compiled_node(each.grad_fn):
                producer = _Producer(weakref.ref(each.grad_fn), tensor_info.address_of(each))
                self._producers.append(producer)
        # A slice may be gone by the time that its storage matters.
        for tensor in staying:
            self._staying.extend(
                map(weakref.ref, tensor_info.storages_of(tensor, offloaded_call.device))
            )

    def _staying_addresses(self, device: torch.device) -> set[int]:
        storages = [reference() for reference in self._staying]
        for reference in self._parameters:
            if (parameter := reference()) is not None:
                storages += tensor_info.storages_of(parameter, device)
        return {storage.data_ptr() for storage in storages if storage is not None}

    def send(self) -> bool:
        offloaded_call = self._offloaded_call
        node = self._node()
        if offloaded_call is None or not node:
            return False
        staying = self._staying_addresses(offloaded_call.device)

        def replacement(tensor: Tensor) -> Callable[[], Tensor] | None:
            storages = tensor_info.storages_of(tensor, offloaded_call.device)
            if any(storage.data_ptr() in staying for storage in storages):
                return None
            offloaded = offloaded_call.send(tensor)
            return offloaded.take if offloaded else None

        saved_tensors.replace_saved(node, replacement)
        # An input is freed only if the call before, which may have saved it too, lets go as well.
        for producer in self._producers:
            earlier_node = producer.node()
            if earlier_node is not None and offloaded_call.has(producer.address):
                share = functools.partial(offloaded_call.share, producer.address)
                saved_tensors.replace_saved(earlier_node, share)
        return bool(offloaded_call)

    def release(self) -> None:
        if self._offloaded_call:
            self._offloaded_call.release()

    def fetch(self) -> None:
        if self._offloaded_call:
            self._offloaded_call.fetch()

    @dynamo.untraced
    def _before_backward(self, gradients: Any) -> None:
        # Compiled autograd traces hooks.
        if torch.compiler.is_compiling() or self._call.backward is not None:
            return
        node: Any = self._node()
        self._graph.job_holds_logits = self.logits() is not None
        keeps_graph = autograd_state.keeps_graph()
        if keeps_graph:
            self._graph.allow_retaining(node)
        self._call.allows_retaining = self._graph.is_retained
        second_run = self._second_run
        live_bytes = self._reserve_for_backward()
        if self._saved_parameters:
            with dispatch.WithoutModes():
                self._saved_parameters.restore_swapped()
        if not keeps_graph:
            self._saved_parameters = None
        when_short = second_run.use_leaner_plan if second_run else None
        self._tracker.backward_begins(self._call, keeps_graph, live_bytes, when_short)
        if second_run and not keeps_graph:
            second_run.backward_begins(gradients)
        if self._tracker.is_measuring and not keeps_graph:
            # A hook after the node itself would hold its incoming gradients until then.
            next_nodes = autograd_state.next_nodes(node)
            self._hooks = [each.register_prehook(self._after_backward) for each in next_nodes]
            autograd_state.after_backward(self._unhook)

    def _reserve_for_backward(self) -> int | None:
        held = self._call.held
        # What was offloaded or dropped has to come back first.
        returning_bytes = 0 if self._call.released_at is None else held.saved
        needed_bytes = max(held.backward - held.saved, 0) + returning_bytes
        kept_bytes = self._graph.gradient_bytes - held.saved + returning_bytes
        return _reserve(self._context, needed_bytes, kept_bytes)

    @dynamo.untraced
    def _after_backward(self, _gradients: object = None) -> None:
        self._tracker.backward_ends(self._call)

    @dynamo.untraced
    def _unhook(self) -> None:
        self._after_backward()
        while self._hooks:
            self._hooks.pop().remove()


@dynamo.untraced
def _refuse(_gradients: list[Any]) -> Any:
    raise failures.discarded()
