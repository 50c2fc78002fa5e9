"""Runs each call of a block with the option that the job's controller gives it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from haversack.pytorch.compat import modules, patches, runtime
from haversack.pytorch.offload import host as hosts
from haversack.pytorch.offload.saved import Shipment, is_movable_input
from haversack.pytorch.runtime.blocks import own_checkpoints, sites, structure
from haversack.pytorch.runtime.blocks.arguments import tensors_in
from haversack.pytorch.runtime.blocks.checkpointing import Call, Checkpointing
from haversack.pytorch.runtime.blocks.intercept import Entry
from haversack.pytorch.runtime.blocks.rerun import Rerun, in_block, is_in_block
from haversack.pytorch.runtime.blocks.sites import BlockGraph, Site
from haversack.pytorch.runtime.blocks.waiting import Waiting, nodes_of
from haversack.pytorch.runtime.blocks.whole_model import WholeModels
from haversack.settings import Settings
from haversack.step.profile import AS_WRITTEN
from haversack.step.running import RunningCall
from haversack.step.tracker import Tracker


class Host(Protocol):
    """What blocks need from the `Job`."""

    def forgiving(self) -> AbstractContextManager[None]: ...

    def compiler_starts(self) -> None: ...

    def logits_made(self, logits: int) -> None: ...

    def block_begins(
        self, graph: BlockGraph, dims: tuple[int, ...]
    ) -> tuple[Tracker, RunningCall] | None:
        """The call's tracker and plan, or None if the call is not to be followed."""

    def block_measured(self, graph: BlockGraph, call: RunningCall) -> None: ...

    def block_left(self) -> None:
        """A block that was followed in this microbatch no longer will be."""


class Blocks:
    """A job's `intercept.Listener`: runs each block as written or checkpointed, by its plan."""

    def __init__(self, host: Host, settings: Settings) -> None:
        self._host, self._keeps_checkpoints = host, settings.keep_checkpoints
        self.forgiving, self.compiles_models = host.forgiving, settings.compile
        self.compiler_starts, self.logits_made = host.compiler_starts, host.logits_made
        self._sites: weakref.WeakKeyDictionary[Any, dict[str, Site]] = weakref.WeakKeyDictionary()
        self._graphs: dict[str, BlockGraph] = {}
        self._waiting: weakref.WeakSet[Rerun] = weakref.WeakSet()
        self._running: Site | None = None

    @functools.cached_property
    def _models(self) -> WholeModels:
        return WholeModels()

    def call_model(self, module: nn.Module, entry: Entry, args: Any, kwargs: Any) -> Any:
        return self._models.call(module, entry, args, kwargs)

    def call_block(self, module: nn.Module, entry: Entry, args: Any, kwargs: Any) -> Any:
        if not _may_follow():
            return modules.undiverted(module)(*args, **kwargs)
        entry.is_used = True

        def whole(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            site = self._site(module, entry.name, module, is_scripts=False)
            call = Call(site, module, forward, args, kwargs)
            return self._run(call, lambda: forward(*args, **kwargs))

        def in_runs(_: object, args: Any, kwargs: Any) -> Any:
            assert isinstance(module, nn.Sequential)
            value = args[0] if args else kwargs["input"]
            for run in structure.runs_of(module):
                part = nn.Sequential(*list(module)[run])
                site = self._site(
                    module, f"{entry.name}[{run.start}:{run.stop}]", part, is_scripts=False
                )
                call = Call(site, part, part.forward, (value,), {})
                value = self._run(call, functools.partial(part.forward, value))
            return value

        return modules.call_with_forward(module, in_runs if entry.is_flat else whole, args, kwargs)

    def call_checkpoint(self, function: Any, args: Any, kwargs: Any) -> Any:
        as_written = functools.partial(patches.CHECKPOINT.stock, function, *args, **kwargs)
        if is_in_block() and self._running:
            self._running.has_checkpoints = True
        is_choice = not self._keeps_checkpoints and torch.is_grad_enabled() and _may_follow()
        if not (is_choice and (found := own_checkpoints.read(function, args, kwargs))):
            return as_written()
        owner = Blocks if found.module is None else found.module
        site = self._site(owner, found.name, found.module, is_scripts=True)
        call = Call(site, found.module, found.function, found.args, found.kwargs)
        return self._run(call, as_written)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if waiting := list(self._waiting):
            weights = {id(each) for group in optimizer.param_groups for each in group["params"]}
            for rerun in waiting:
                rerun.before_change(weights)

    def _site(self, owner: Any, name: str, module: nn.Module | None, is_scripts: bool) -> Site:
        """The site of this name, which is made at first use and forgotten with its `owner`."""
        if name not in (own := self._sites.setdefault(owner, {})):
            own[name] = Site(name, module, is_scripts)
        return own[name]

    def _run(self, call: Call, as_written: Callable[[], Any]) -> Any:
        given, begun = tensors_in((call.args, call.kwargs)), None
        inputs = sites.sizing_inputs(given)
        with self.forgiving():
            if not call.site.is_left_alone and (graph := self._graph(call, given, inputs)):
                graph.needs_measuring = graph not in call.site.vetted
                begun = self._host.block_begins(graph, sites.dims_of(inputs))
        if begun is None or graph is None:
            return as_written()
        tracker, planned = begun
        before, since, self._running = nodes_of(inputs[:1]), runtime.next_node_number(), call.site
        rerun = None
        with in_block():
            if planned.option.request != AS_WRITTEN:
                results, rerun = self._checkpointed(call, graph, planned, inputs[0])
            else:
                results = call.function(*call.args, **call.kwargs)
                if not self._keeps_checkpoints:  # The block fits, so its checkpoints may go.
                    call.site.hand_over()
        if call.site.is_left_alone:
            self._host.block_left()
        nodes = [n for n in nodes_of(tensors_in(results)) if runtime.is_node_since(n, since)]
        waiting = Waiting(tracker, planned, before, nodes) if nodes else None
        own_host = hosts.of(graph.device) if rerun else None
        if waiting and rerun and own_host and is_movable_input(inputs[0]):
            place = next(n for n, tensor in enumerate(given) if tensor is inputs[0])
            waiting.allow_offloading(rerun, place, Shipment(own_host))
        with self.forgiving():
            tracker.forward_ends(planned, waiting)
        return results

    def _graph(
        self, call: Call, given: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> BlockGraph | None:
        """The call's graph. None if the call saves nothing, or has yet to make its lazy weights."""
        site, weights = call.site, call.site.weights()
        trained = sum(weight.requires_grad for weight in weights)
        if not inputs or not (trained or site.is_scripts or any(t.requires_grad for t in given)):
            return None
        if not site.vetted and any(map(is_lazy, weights)):
            return None
        kind = inputs[0].device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        arguments = tuple(map(sites.way_of, (*call.args, *call.kwargs.values())))
        is_training = call.module is None or call.module.training
        main = inputs[0].dim(), inputs[0].requires_grad
        way = arguments, len(inputs), main, trained, autocast, is_training, kind
        return site.graph(way, inputs, self._graphs)

    def _checkpointed(
        self, call: Call, graph: BlockGraph, planned: RunningCall, main: Tensor
    ) -> tuple[Any, Rerun | None]:
        checkpointing = None
        with self.forgiving():
            checkpointing = Checkpointing(call, graph)
        if checkpointing is None:
            return call.function(*call.args, **call.kwargs), None
        results = checkpointing.rerun.first_run(call.args, call.kwargs)
        self._waiting.add(checkpointing.rerun)
        with self.forgiving():
            if checkpointing.finish(planned, main, results):
                self._host.block_measured(graph, planned)
        return results, checkpointing.rerun


def _may_follow() -> bool:
    """Whether a call may get a plan. Not if something else will rerun it or take what it saves."""
    return not (
        is_in_block()
        or runtime.has_saved_tensor_hooks()
        or runtime.is_in_backward()
        or modules.is_transformed()
    )
