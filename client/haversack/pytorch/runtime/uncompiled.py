"""Decides where a job's uncompiled passes begin and end.

A pass is one forward pass with its backward pass. It begins at the first call of a module, a
checkpoint or a compiled graph in which something takes a gradient. It ends after `backward()`, or
at the optimizer's step. In between, `eager` records its operators.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from haversack.pytorch.compat import autograd_state, dispatch, modules, nodes, wrappers
from haversack.pytorch.eager.plans import PassStart
from haversack.pytorch.runtime import module_calls
from haversack.pytorch.runtime.devices import is_capturing
from haversack.pytorch.runtime.explanations import batch_of
from haversack.pytorch.runtime.state import JobState
from haversack.pytorch.runtime.variants import CompiledGraph
from haversack.pytorch.runtime.whole_model import WholeModels, is_wrapper
from haversack.step.running import RunningCall

# Code without gradients is watched if this many bytes for each element of a result would not fit.
_WATCHED_BYTES_PER_ELEMENT = 32
# Smaller results, as when text is generated token by token, are not worth asking for the room.
_MIN_WATCHED_ELEMENTS = 1 << 16


class _CheckpointDepth(threading.local):
    """How many calls of `checkpoint` are running on this thread."""

    depth = 0


class UncompiledCode:
    """The part of a job that hears of the script's module calls and backward passes."""

    def __init__(self, state: JobState) -> None:
        self._state = state
        self._owner = state.owner
        self._passes = state.passes
        self._compiles_model = state.settings.compile
        self._whole_models: WholeModels | None = None
        self._checkpoints = _CheckpointDepth()
        self._has_modules = False
        """Whether the script has trained a module, or compiled anything."""
        self._needs_only_sizes = False
        """Whether the open pass needs nothing of further module calls but their inputs' sizes."""
        self._backward_device: torch.device | None = None
        """The device of the latest backward pass."""

    @property
    def is_in_checkpoint(self) -> bool:
        return self._checkpoints.depth > 0

    # Forward passes.

    def call_module(self, stock: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._passes.counts_calls:
            self._passes.module_called(args)
            if self._needs_only_sizes:
                return stock(module, *args, **kwargs)
        if modules.is_compiled(module) or not modules.is_plain_forward():
            return stock(module, *args, **kwargs)
        if self._compiles_model:
            if self._whole_models is None:
                self._whole_models = WholeModels()
            if self._whole_models.should_compile(module):
                return self._whole_models.call(module, args, kwargs)
            if is_wrapper(module):
                return stock(module, *args, **kwargs)
        self._begin(type(module).__name__, module, (args, kwargs))
        return stock(module, *args, **kwargs)

    def call_checkpoint(self, stock: Any, function: Any, args: Any, kwargs: Any) -> Any:
        may_begin = not self._passes.is_open and not modules.is_under_dynamo()
        if may_begin and modules.is_plain_forward():
            self._begin("checkpoint", function if isinstance(function, nn.Module) else None, args)
        self._checkpoints.depth += 1
        try:
            return self._passes.call_checkpoint(stock, function, args, kwargs)
        finally:
            self._checkpoints.depth -= 1

    def before_wide_module(self, module: nn.Linear | nn.Embedding, args: Any) -> None:
        """Outside any pass, as in an evaluation: watch for a head that is too wide for the room."""
        state = self._state
        if not state.settings.chunk or self._passes.is_open:
            return
        if not args or type(args[0]) is not Tensor:
            return
        given = args[0]
        elements = _result_elements(module, given)
        if elements < _MIN_WATCHED_ELEMENTS or state.interceptor.is_on():
            return
        is_trained = torch.is_grad_enabled() and _training_device(module, [given]) is not None
        if is_trained or autograd_state.is_in_backward() or dispatch.is_transformed():
            return
        with state.forgiving():
            room = state.room_without_backward(given.device)
            if 0 < room < _WATCHED_BYTES_PER_ELEMENT * elements:
                target_bytes = self._owner.target_bytes(given.device)
                start = PassStart("", (), given.device, target_bytes - room, target_bytes)
                self._passes.watch_without_gradients(start)
                self._owner.count_chunks_between_passes()

    def before_compiled_call(
        self, graph: CompiledGraph, args: Any, call: RunningCall, is_measured: bool
    ) -> None:
        """Open a pass: what the call saves can be given back only while one watches the rest."""
        state = self._state
        controller = self._owner.controller
        controller.note_batch(batch_of(args))
        if graph.undoes_checkpoints:
            self._owner.has_undone_checkpoints = True
        # A plan that recomputes has to hear of any write to its parameters.
        recomputes = call.option.cost > 0
        must_record = recomputes or graph.undoes_checkpoints or controller.expects_crowding
        if self._passes.is_open and must_record:
            self._passes.start_recording(args)
        needs_pass = is_measured or must_record
        if needs_pass and not self._passes.is_open and not autograd_state.is_in_backward():
            reading = state.meter.read()
            live_bytes = controller.start_bytes if reading is None else reading.start
            self._needs_only_sizes = False
            shapes = (call.size.dims,)
            start = PassStart(graph.key, shapes, state.device, live_bytes, controller.target_bytes)
            self._passes.open(start, not must_record)
        running = state.interceptor.running
        if running is not None:
            running.coming_bytes = controller.coming_bytes

    @contextlib.contextmanager
    def compiling_frame(self) -> Iterator[None]:
        self._has_modules = True
        self._owner.outlook.wants_trace = False
        if torch.is_grad_enabled():
            self._state.store.fetch()  # The server's plans can arrive while Dynamo traces.
        try:
            with self._state.interceptor.hidden(), wrappers.plain_for_dynamo():
                yield
        except Exception as error:
            model = self._whole_models.note_failure(error) if self._whole_models else None
            if model is not None:
                self._begin(type(model).__name__, model, ())
            raise

    # Backward passes, and the end of a pass.

    def before_backward(self, call: autograd_state.Backward) -> None:
        state = self._state
        if _is_outermost_backward():
            self._backward_device = autograd_state.device_of(call.roots)
            self._begin_without_modules("backward")
            with state.forgiving():
                state.interceptor.backward.begin(*call)
        elif not dispatch.is_transformed():
            with state.forgiving():
                state.interceptor.backward.hook_nodes(call.roots)

    def after_backward(self, call: autograd_state.Backward) -> None:
        if not _is_outermost_backward():
            return
        with self._state.forgiving():
            self._owner.has_new_gradients = True
            self._state.interceptor.backward.end()
            self._passes.backward_ends(call.keeps_graph)
        self.await_next_pass()

    def await_next_pass(self) -> None:
        if not self._passes.is_open:
            module_calls.watch()
            self._begin_without_modules("function")

    def end_pass(self) -> None:
        """Another registration takes over, or this one closes."""
        with self._state.forgiving():
            self._passes.end()

    # The beginning of a pass.

    def _begin(self, name: str, module: nn.Module | None, arguments: Any) -> None:
        """Begin a pass if something in the call takes a gradient."""
        if self._passes.is_open and self._has_modules and not self._job_may_move:
            return
        with self._state.forgiving():
            tensors = nodes.tensors_in(arguments)
            device = _training_device(module, tensors)
            if device is None or is_capturing(device):
                return
            self._has_modules = True
            if self._job_may_move and self._state.meter.gives_way_to(device):
                self._passes.end()
            if not self._passes.is_open:
                self._passes.begin(name, tensors, device)
                if self._passes.is_open:
                    self._owner.controller.note_batch(batch_of(tensors))
        needs_modules = self._compiles_model or self._job_may_move
        self._needs_only_sizes = self._passes.is_open and not needs_modules
        if self._needs_only_sizes and not self._passes.counts_calls:
            module_calls.stop_watching()

    @property
    def _job_may_move(self) -> bool:
        """A script may try its model on the CPU, with no backward pass, and then move it."""
        controller = self._state.controller
        is_first_step = controller is not None and controller.phase.is_first_step
        return self._state.meter.is_provisional and is_first_step

    def _begin_without_modules(self, name: str) -> None:
        """In a script that calls no module, each pass begins as soon as the last one has ended."""
        if self._has_modules or self._passes.is_open or self._backward_device is None:
            return
        # `AllocatorSettings` may run a small backward pass meanwhile, which must not come here.
        self._has_modules = True
        with self._state.forgiving():
            self._passes.begin(name, (), self._backward_device)
        self._has_modules = False


def _result_elements(module: nn.Linear | nn.Embedding, given: Tensor) -> int:
    """For an embedding, it is the result of a tied head, which may be no module of its own."""
    if isinstance(module, nn.Embedding):
        return given.numel() * module.num_embeddings
    return given.numel() // max(module.in_features, 1) * module.out_features


def _is_outermost_backward() -> bool:
    """A backward pass inside a reentrant checkpoint or `torch.func.grad` ends no pass."""
    return not (autograd_state.is_in_backward() or dispatch.is_transformed())


def _training_device(module: nn.Module | None, tensors: Sequence[Tensor]) -> torch.device | None:
    """The device on which a call trains. None if no argument or parameter takes a gradient."""
    trained = next((each for each in tensors if each.requires_grad), None)
    if trained is None and module is not None:
        parameters = nn.Module.parameters(module)  # A model may override it to return groups.
        trained = next((each for each in parameters if each.requires_grad), None)
    if trained is None:
        return None
    # A sharded or offloaded model may keep its parameters elsewhere, so an input's GPU comes first.
    return next((each.device for each in tensors if each.is_cuda), trained.device)
