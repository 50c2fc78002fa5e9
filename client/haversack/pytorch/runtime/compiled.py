"""Compiles each graph that Dynamo traces, and finds the plan for each of its calls.

Dynamo hands a graph to `adopt`, and from then on calls the function that `adopt` has returned. For
a training graph, that function asks the controller for a plan at each call, and runs the code that
was compiled for that plan. A call that is no part of the job's step runs with the first plan.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from haversack.pytorch.compat import autograd_state, backends, dispatch
from haversack.pytorch.compat.backends import Compiled, DynamoGraph
from haversack.pytorch.runtime import calls, forward_calls
from haversack.pytorch.runtime.call_context import CallContext
from haversack.pytorch.runtime.devices import is_capturing
from haversack.pytorch.runtime.state import JobState
from haversack.pytorch.runtime.uncompiled import UncompiledCode
from haversack.pytorch.runtime.variants import CompiledGraph
from haversack.step.controller import Controller
from haversack.step.interfaces import Inventory
from haversack.step.phases import Phase
from haversack.step.requests import CompileRequest, StockPlan


class _FirstCompilation(NamedTuple):
    """What is known before a graph is compiled for the first time."""

    controller: Controller[CompiledGraph]
    inventory: Inventory
    request: CompileRequest | None


class CompiledCode:
    """The part of a job that deals with `torch.compile`."""

    def __init__(self, state: JobState, uncompiled: UncompiledCode) -> None:
        self._state = state
        self._uncompiled = uncompiled
        self.has_compiled_autograd = False
        """Whether a backward pass has run under compiled autograd."""
        self.has_calls_in_backward = False
        """Whether a graph has been called inside a backward pass, as by a reentrant checkpoint."""

    def before_compiling(self, device: torch.device, inputs: Sequence[Any]) -> None:
        state = self._state
        with state.forgiving():
            if device.type == "cuda":
                state.cuda_graphs.install(state.undo_at_close)
                state.interceptor.retry.install(state.undo_at_close)

    def adopt(self, dynamo_graph: DynamoGraph) -> Compiled:
        """Compile a graph with its first plan. Returns what Dynamo is to call."""
        return dynamo_graph.writes.announced(
            self._compile(dynamo_graph), self._state.interceptor.writes.before_export
        )

    def _compile(self, dynamo_graph: DynamoGraph) -> Compiled:
        state = self._state
        graph = CompiledGraph(dynamo_graph)
        if not dynamo_graph.has_grad_mode:
            return self._unrecorded(forward_calls.adopt(state, graph))

        first = None
        if not state.has_failed:
            with state.forgiving():
                first = self._prepare(graph)
        if first is None or first.request is None:
            return self._unrecorded(graph.compile_without_plan())

        profile = state.compiler.compile(graph, first.request)
        if profile is None or not graph.has_backward:
            return self._unrecorded(forward_calls.with_plans(state, graph, profile, first.request))

        option = first.controller.add_compiled(graph, profile)
        with state.forgiving():
            dynamo_graph.keep()
            if state.controller is None:
                state.use_controller(first.controller)
                first.controller.check_early(option, first.inventory)
        return self._with_plans(first.controller, graph, graph.code[first.request])

    def _prepare(self, graph: CompiledGraph) -> _FirstCompilation:
        state = self._state
        state.move_if_needed(graph.dynamo_graph.device)
        controller = state.controller or state.new_controller(graph.dynamo_graph.device)
        live = state.meter.live_tensors()
        state.weight_watch.note(live)
        self._recall_or_warm_up(controller, graph.dynamo_graph, live.inventory)

        is_checkpointed = self._uncompiled.is_in_checkpoint
        has_hooks = autograd_state.saved_tensor_hooks() is not None
        graph.keeps_checkpoints = is_checkpointed or state.trains_on_another_thread or has_hooks
        if is_checkpointed:
            # A checkpoint around the graph frees what it saves, so it gets PyTorch's own plan.
            return _FirstCompilation(controller, live.inventory, StockPlan())
        request = controller.first_request(graph, live.inventory)
        return _FirstCompilation(controller, live.inventory, request)

    def _recall_or_warm_up(
        self, controller: Controller[CompiledGraph], dynamo_graph: DynamoGraph, held: Inventory
    ) -> None:
        """Load an earlier run's profile, and get the planner ready if it is likely to be needed."""
        state = self._state
        assert state.profiles is not None
        if dynamo_graph.trains:
            state.on_training(state.device)
        if not state.profiles.has_graph:
            state.profiles.note_first_graph(dynamo_graph.key, held.weights, dynamo_graph.device)
            controller.recall()
        # Numba's kernels compile meanwhile. A whole model with ample room needs none of them.
        room = controller.target_bytes - held.live_bytes - held.state_bytes - held.gradient_bytes
        is_whole_model = 2 * dynamo_graph.parameter_count > held.weights
        is_ample = (
            is_whole_model and dynamo_graph.activation_bytes <= state.params.ample_share * room
        )
        if dynamo_graph.trains and not is_ample and controller.phase is not Phase.REMEMBERED:
            state.planner.expect_graphs()

    def _unrecorded(self, compiled: Compiled) -> Compiled:
        """Wrap compiled code, so that `eager` does not record the operators inside it."""

        @functools.wraps(compiled, assigned=(), updated=())
        def run(*args: Any) -> Any:
            return self._state.interceptor.unrecorded.run(compiled, *args)

        return run

    def _with_plans(
        self, controller: Controller[CompiledGraph], graph: CompiledGraph, first_code: Compiled
    ) -> Compiled:
        state = self._state

        def run(*args: Any) -> Any:
            is_current = controller is state.controller and not state.has_failed
            if not is_current or backends.is_tracing() or not self._is_part_of_microbatch():
                return state.interceptor.unrecorded.run(first_code, *args)
            try:
                return self._run_with_plan(controller, graph, args, first_code)
            except RuntimeError as error:
                state.note_error(error)
                raise

        return run

    def _is_part_of_microbatch(self) -> bool:
        """Whether a call that is made now gets a plan."""
        state = self._state
        # A checkpoint around the graph runs it again, and expects the same to be saved.
        if autograd_state.saved_tensor_hooks() is not None or is_capturing(state.device):
            return False
        if state.is_on_own_thread:
            return True
        return state.meter.backward_has_own_thread and autograd_state.is_in_backward()

    def _run_with_plan(
        self,
        controller: Controller[CompiledGraph],
        graph: CompiledGraph,
        args: Any,
        first_code: Compiled,
    ) -> Any:
        state = self._state
        sizes = graph.dynamo_graph.sizes(args)
        call = None
        with state.forgiving():
            with dispatch.WithoutModes():
                is_in_backward = autograd_state.is_in_backward()
                if is_in_backward:
                    self.has_calls_in_backward = True
                if not graph.has_run:
                    graph.has_run = True
                    controller.set_input(graph, sizes, calls.input_bytes(args))
                has_stepped = None if is_in_backward else state.weight_watch.has_stepped
                tracker, call = controller.call_begins(graph, sizes, has_stepped)
                state.announce_if_settled()
            self._uncompiled.before_compiled_call(graph, args, call, tracker.is_measuring)
        if call is None:  # The controller has failed.
            return state.interceptor.unrecorded.run(first_code, *args)

        context = CallContext(
            forgiving=state.forgiving,
            controller=controller,
            interceptor=state.interceptor,
            meter=state.meter,
            device=state.device,
            graph=graph,
            tracker=tracker,
            sizes=sizes,
            # Compiled autograd would trace the call's node, whatever has been dropped from it.
            may_drop=state.passes.is_recorded and not self.has_compiled_autograd,
        )
        return state.interceptor.unrecorded.run(calls.run, context, call, args)
