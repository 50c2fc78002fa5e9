"""One training graph on its way to the compilers, which can be tried on its halves beforehand.

The hook makes a `Compilation` for each graph. A policy takes a `TrialLowering` for each plan that
it wants to check, and lowers that plan's halves in it. It then calls `adopt` with the best trial.
When PyTorch goes on to compile the graph, the compilers take over the code that this trial has
made.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch._functorch import config
from torch._functorch._aot_autograd.logging_utils import track_graph_compiling
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._functorch._aot_autograd.utils import unlift_tokens
from torch._guards import CompileContext, TracingContext

from haversack.errors import warn
from haversack.pytorch.analysis.reruns import Reruns
from haversack.pytorch.compat import dynamo, nodes, patches
from haversack.pytorch.compat.partition import BACKWARD, FORWARD, EditHalves, Halves, Joint
from haversack.pytorch.compat.patching import replaced
from haversack.pytorch.compat.programs import Interpreted, Program
from haversack.step.requests import CompileRequest

if TYPE_CHECKING:
    from haversack.pytorch.compat.lowering import Lowerings

Notes = list[dict[str, Any]]
"""Plain values that stay with a graph in the compile cache: one entry for each partition."""


def notes_of(metadata: Any) -> Notes:
    """The notes on AOTAutograd's metadata, which PyTorch caches with all its attributes."""
    notes: Notes = vars(metadata).setdefault("haversack_notes", [])
    return notes


@dataclass
class PendingCompile:
    """A request on its way to the policy, and the answer on its way back."""

    request: CompileRequest
    is_retained: bool = False
    """Whether the backward pass must allow `retain_graph=True`, and so leave what was saved."""
    job_holds_logits: bool = False
    """Whether the logits that the graph returns beside its loss were seen to outlive backward."""
    model_error: int = 0
    """The thousandths by which the graph's last plan held more than the cost model said."""
    dims: dict[Any, int] = field(default_factory=dict)
    """The symbols that the graph's tensors grow with, and their values."""
    has_grad_mode: bool = True
    reads_attributes: bool = False
    """Whether some tensors are not among a call's arguments, so that no copy could replace them."""
    keeps_checkpoints: bool = False
    """Whether the script's checkpoints must stay, since its calls could not give memory back."""
    name: str = ""
    figures: dict[str, Any] | None = None
    """The plan's `GraphFigures`, in built-in types. None if it was not planned."""

    def cache_tag(self) -> str:
        """All of the request that changes the plan, for the key of the compile cache."""
        parts = [repr(self.request)]
        if self.job_holds_logits:
            parts.append("logits held")
        if self.is_retained:
            parts.append("retained")
        if self.keeps_checkpoints:
            parts.append("checkpoints kept")
        return ", ".join(parts)

    def attach(self, context: TracingContext) -> None:
        """Put this request on the compilation's context, as the backend has no argument for it."""
        vars(context)["haversack_pending"] = self

    @staticmethod
    def current() -> PendingCompile | None:
        return getattr(TracingContext.try_get(), "haversack_pending", None)


class Compilation:
    """One graph's passage through AOTAutograd, with its compilers and its notes for the cache.

    Without arguments, it stands for a call of the partitioner that no compiler follows.
    """

    def __init__(
        self, state: Any = None, capture: Any = None, compilers: Sequence[Any] = ()
    ) -> None:
        self._state = state
        self._capture = capture
        self._compilers = compilers
        self._chosen: Lowerings | None = None
        """The code of the trial that was adopted."""
        self._edit_halves: EditHalves | None = None
        self.notes = [] if state is None else notes_of(state.fw_metadata)
        pending = PendingCompile.current()
        # A function that is called without gradients may switch them on for itself.
        if pending and not pending.has_grad_mode and (state is None or state.needs_autograd):
            pending = None
        self.pending = pending
        self.for_inductor = state is not None and _is_inductor(compilers[FORWARD])
        self.undoes_checkpoints = False
        self.reruns = Reruns()

    def compilers(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """The job's forward and backward compilers, which are unchanged until a trial is adopted.

        PyTorch calls the second at the first `backward()`, when the registration may have closed.
        """

        def wrapped(half: int) -> Callable[..., Any]:
            @dynamo.untraced
            def compile_half(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
                if self._chosen is None:
                    return self._compilers[half](module, inputs)
                return self._chosen.compile(half, module, inputs)

            return compile_half

        return wrapped(FORWARD), wrapped(BACKWARD)

    def partitioner(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """The job's partitioner, followed by an adopted trial's edit of the halves."""

        def split(*args: Any, **kwargs: Any) -> Any:
            halves = stock(*args, **kwargs)
            if self._edit_halves:
                self._edit_halves(*halves)
            return halves

        return split

    def identity(self, joint: Joint) -> str | None:
        """All that a plan depends on, or None if the job does not cache its graphs."""
        inductor = torch._inductor.config
        has_cache = config.enable_autograd_cache and not torch.compiler.config.force_disable_caches
        if not (self.for_inductor and has_cache):
            return None
        if config._sync_decision_cross_ranks:  # Ranks that must agree have to plan together.
            return None
        code = joint.module.print_readable(False, include_stride=True, include_device=True)
        tags = [str(node.meta.get("recompute")) for node in joint.graph.nodes]
        inputs = nodes.tensors_in([node.meta.get("val") for node in joint.inputs])
        devices = sorted({str(tensor.device) for tensor in inputs if tensor.is_cuda})
        machine = (
            torch.__version__,
            torch.get_num_threads(),
            [torch.cuda.get_device_name(device) for device in devices],
        )
        settings = inductor.save_config_portable(), config.save_config_portable()
        sizes = [nodes.hints(tensor.shape) for tensor in inputs]
        return f"{code}{tags}{sizes}{machine}{settings}{config.activation_memory_budget_solver}"

    def trial(self, is_planned: bool, edit_halves: EditHalves | None = None) -> TrialLowering:
        """A new trial.

        Args:
            is_planned: Whether to apply Haversack's changes to inductor: see `inductor.py`.
            edit_halves: Edits the two halves after the split, if the trial is adopted.
        """
        if not self.for_inductor:
            return TrialLowering(self, None, edit_halves)
        from haversack.pytorch.compat.lowering import Lowerings  # It takes a second to import.

        return TrialLowering(self, Lowerings(self._compilers, is_planned), edit_halves)

    def adopt(self, trial: TrialLowering) -> None:
        """Compile the graph as in this trial."""
        self._chosen = trial.lowerings
        self._edit_halves = trial.edit_halves

    def give_up(self) -> None:
        """Compile the graph as PyTorch would, and keep it out of the cache: the fault may pass."""
        self._chosen = None
        self._edit_halves = None
        self.keep_out_of_cache()

    def keep_out_of_cache(self) -> None:
        """Bypass AOTAutograd's cache, whose key would not cover all that the plan depends on."""
        if self._state is not None:
            vars(self._state.aot_config)["cache_info"] = None

    def without_tokens(self, halves: Halves) -> Halves:
        """Take the effect tokens out of the halves, as AOTAutograd does for inductor."""
        if not (self.for_inductor and config.unlift_effect_tokens):
            return halves
        metadata = self._state.fw_metadata
        if metadata.tokens or metadata.num_backward_tokens:
            own_metadata = copy.copy(metadata)  # `unlift_tokens` removes the tokens from it too.
            unlift_tokens(halves.forward, own_metadata, self._state.aot_config, halves.backward)
        return halves._replace(results=halves.results - len(metadata.tokens))

    @contextmanager
    def as_if_compiling(self, name: str, halves: Halves) -> Iterator[None]:
        """Set up what AOTAutograd tells a compiler besides the graph. `name` is the half's."""
        subclasses = self._capture.maybe_subclass_meta
        metadata = copy.copy((subclasses or self._state).fw_metadata)
        metadata.bw_donated_idxs = _donated(halves) if config.donated_buffer else None
        with (
            replaced(TracingContext.get(), "fw_metadata", metadata),
            track_graph_compiling(self._state.aot_config, name),
        ):
            yield


class TrialLowering:
    """One way to split a graph, taken as far as the backend can go without running anything.

    Without `lowerings`, the backend is not inductor, and each half is interpreted.
    """

    def __init__(
        self, compilation: Compilation, lowerings: Lowerings | None, edit_halves: EditHalves | None
    ) -> None:
        self._compilation = compilation
        self.lowerings = lowerings
        self.edit_halves = edit_halves

    def forward(self, halves: Halves) -> Program:
        if self.lowerings is None:
            return Interpreted(halves.forward)
        with self._compilation.as_if_compiling("forward", halves):
            return self.lowerings.lower(FORWARD, halves.forward, _fake_inputs(halves.forward))

    def without_backward(self, module: fx.GraphModule) -> Program:
        if self.lowerings is None:
            return Interpreted(module)
        return self.lowerings.lower(FORWARD, module, _fake_inputs(module))

    def backward(self, halves: Halves, strides: Sequence[Sequence[int] | None]) -> Program:
        """The backward half, for inputs with these `strides`, which the forward half has chosen."""
        if self.lowerings is None:
            return Interpreted(halves.backward)
        inputs = []
        for value, chosen in zip(_fake_inputs(halves.backward), strides, strict=True):
            if chosen is not None and list(chosen) != nodes.hints(value.stride()):
                value = value.as_strided(value.shape, chosen)
            inputs.append(value)
        with self._compilation.as_if_compiling("backward", halves):
            return self.lowerings.lower(BACKWARD, halves.backward, inputs)


def next_name() -> tuple[str, bool]:
    """A name for one more graph of this compilation, and whether there have been others.

    The name is PyTorch's own, such as "3/0" for the first compilation of frame 3. DDP's buckets and
    nested regions share that, so those after the first get "3/0.2" and so on.
    """
    context = CompileContext.try_get()
    if context is None or context.compile_id is None:
        return "-", False
    count = vars(context).get("haversack_graphs", 0) + 1
    vars(context)["haversack_graphs"] = count
    if count == 1:
        return f"{context.compile_id}", False
    return f"{context.compile_id}.{count}", True


def takes_activations() -> bool:
    """Whether the graph being compiled is called on a result of differentiable code outside it."""
    entry = patches.AOT_ENTRY.innermost()
    inputs = () if entry is None else entry.f_locals.get("args", ())
    return any(isinstance(value, torch.Tensor) and not value.is_leaf for value in inputs)


def _is_inductor(compiler: Any) -> bool:
    if patches.INDUCTOR.innermost():
        return True
    if isinstance(compiler, SerializableAOTDispatchCompiler):
        warn("a graph reaches inductor by an unknown route, so its peak is only an estimate")
    return False


def _fake_inputs(module: fx.GraphModule) -> list[Any]:
    return [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]


def _donated(halves: Halves) -> list[int]:
    """The backward half's inputs that nothing else can see, and that it may overwrite."""
    meta = halves.backward.meta
    if "haversack_donated" not in meta:  # It is kept there, because lowering changes the halves.
        meta["haversack_donated"] = _find_donated(halves)
    return list(meta["haversack_donated"])


def _find_donated(halves: Halves) -> list[int]:
    forward = halves.forward.graph
    backward = halves.backward.graph
    outputs: Any = forward.output_node().args[0]
    visible = [
        *forward.find_nodes(op="placeholder"),
        *outputs[: halves.results],
        *backward.output_node().all_input_nodes,
    ]
    visible_storages = {nodes.storage_of(node) for node in visible if isinstance(node, fx.Node)}
    donated = []
    for index, node in enumerate(backward.find_nodes(op="placeholder")):
        storage = nodes.storage_of(node)
        if storage is not None and storage not in visible_storages and "tangents" not in node.name:
            donated.append(index)
    return donated
