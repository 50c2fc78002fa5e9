"""Every place where Haversack replaces a part of torch, or reads one of its stack frames.

A patch is applied through its entry here, so the table is complete. It is checked at registration:
a release of torch that has moved an entry gets a warning, and not a plan that is silently wrong.
Such an entry is then not patched, so its users need no check of their own.

    stock = patches.RUN_BACKWARD.stock      # PyTorch's own function
    with patches.RUN_BACKWARD.by(wrapper):  # until the block ends, torch calls `wrapper`
        ...
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.utils.checkpoint import checkpoint

from haversack.errors import warn
from haversack.pytorch.compat.patching import callers, replaced
from haversack_solver.errors import Error

# What comes before a name, on a line of source that defines, imports or assigns it.
_BINDING = r"^ *(def |class |from \S+ import .*\b)?"


@dataclass(frozen=True)
class Patch:
    """A function of torch's that Haversack replaces, named by its module and path."""

    module: str
    name: str
    """A function, or `Class.method`."""

    @property
    def stock(self) -> Any:
        """PyTorch's own function, even while it is replaced. If it has moved, one that raises."""
        current = self._current()
        if current is None:
            return self._raise_moved
        return getattr(current, "haversack_wraps", current)

    def by(self, function: Any) -> AbstractContextManager[None]:
        """Replace the function with this one until the context ends."""
        if self._current() is None:
            return nullcontext()
        if function is not self.stock:
            vars(function)["haversack_wraps"] = self.stock
        return replaced(*self._place(), function)

    def for_good(self, function: Any) -> None:
        """Replace the function with this one for the rest of the process."""
        if self._current() is not None:
            vars(function)["haversack_wraps"] = self.stock
            setattr(*self._place(), function)

    def is_there(self) -> bool:
        """Whether this release of torch has the function."""
        # Inductor takes a second to import, and may start its workers. So only its source is read.
        if self.module not in sys.modules:
            return _mentions(self.module, *(_BINDING + name for name in self.name.split(".")))
        return self._current() is not None

    def _current(self) -> Any:
        """The function that is in its place now, or None."""
        try:
            owner, name = self._place()
        except (AttributeError, ModuleNotFoundError):
            return None
        # `dir` leaves out a metaclass's methods: every class has a `__call__` from there.
        if isinstance(owner, type) and name not in dir(owner):
            return None
        function = getattr(owner, name, None)
        return function if callable(function) else None

    def _raise_moved(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Error(_about_moved([self]))

    def _place(self) -> tuple[Any, str]:
        """The module or class that has the function, and the attribute's name."""
        *owners, name = self.name.split(".")
        return functools.reduce(getattr, owners, importlib.import_module(self.module)), name


@dataclass(frozen=True)
class Frame:
    """A function that is looked for among the callers, or a class that is known by its name."""

    module: str
    name: str
    variables: tuple[str, ...] = ()
    """The local variables that are read from its frame."""

    def innermost(self) -> FrameType | None:
        """Its latest call among this thread's callers, if there is one."""
        for frame in callers():
            if frame.f_code.co_name == self.name and frame.f_globals.get("__name__") == self.module:
                return frame
        return None

    def is_there(self) -> bool:
        return _mentions(self.module, f"(def|class) {self.name}", *self.variables)


_PARTITIONERS = "torch._functorch.partitioners"
_AOT = "torch._functorch.aot_autograd"
_WRAPPERS = "torch._functorch._aot_autograd.runtime_wrappers"
_LOWERING = "torch._inductor.graph"

# While registered.
CHOOSE_SAVED = Patch(_PARTITIONERS, "choose_saved_values_set")
SYNC_RANKS = Patch(_PARTITIONERS, "_sync_decision_cross_ranks")
COMPILE_JOINT = Patch(_AOT, "aot_stage2_compile")
LOAD_CACHED = Patch(
    "torch._functorch._aot_autograd.aot_autograd_result",
    "GenericAOTAutogradResult.wrap_post_compile",
)
CALL_BACKEND = Patch("torch._dynamo.repro.after_dynamo", "WrapBackendDebug.__call__")
START_PROFILER = Patch("torch.autograd.profiler", "_enable_profiler")
START_LEGACY_PROFILER = Patch("torch.autograd.profiler_legacy", "_enable_profiler_legacy")
RUN_BACKWARD = Patch("torch.autograd", "_engine_run_backward")
COMPILE_FRAME = Patch("torch._dynamo.convert_frame", "_compile")
GUARD_FUNCTION = Patch("torch._dynamo.guards", "GuardBuilder.CLOSURE_MATCH")
CHECKPOINT = Patch("torch.utils.checkpoint", "checkpoint.__wrapped__.__dynamo_disable")
EXPORT_NUMPY = Patch("torch._tensor", "Tensor.numpy")
EXPORT_DLPACK = Patch("torch._tensor", "Tensor.__dlpack__")
# While no pass of uncompiled code is open.
MODULE_CALL = Patch("torch.nn.modules.module", "Module.__call__")
# While such a pass is recorded.
RESIZE_STORAGE = Patch("torch.storage", "UntypedStorage.resize_")
RECORD_STREAM = Patch("torch._tensor", "Tensor.record_stream")
# From a job's first graph on a GPU, until it closes.
CUDAGRAPHIFY = Patch("torch._inductor.compile_fx", "cudagraphify")
INDUCTOR_ALLOCATE = Patch("torch._C._dynamo.guards", "_empty_strided_cuda")
AUTOTUNE = Patch("torch._inductor.runtime.triton_heuristics", "CachingAutotuner.bench")
# While Dynamo traces a frame.
WRAP_VARIABLE = Patch("torch._dynamo.variables.builder", "VariableBuilder.__call__")
# While a graph's backend runs.
CONFIG_IN_CACHE_KEY = Patch(
    "torch._functorch._aot_autograd.autograd_cache", "AOTAutogradCachePickler._reduce_aot_config"
)
# While PyTorch's own cut is computed.
SIZE_OF = Patch(_PARTITIONERS, "_size_of")
OPERATOR_LIST = Patch(_PARTITIONERS, "get_default_op_list")
ESTIMATE_RUNTIME = Patch(_PARTITIONERS, "estimate_runtime")
# While inductor lowers a half.
LOWER = Patch(_LOWERING, "GraphLowering.run")
BUILD = Patch(_LOWERING, "GraphLowering.compile_to_module")
CHANNELS_LAST = Patch(_LOWERING, "GraphLowering.find_nodes_prefer_channels_last")
UNFUSED_ADDMM = Patch("torch._inductor.fx_passes.post_grad", "should_prefer_unfused_addmm")
COMPILES_IN_POOL = Patch("torch._inductor.async_compile", "AsyncCompile.use_process_pool")
# For good, since graphs, the allocator's settings and the script's record of its peak outlive
# their registration.
SHARE_STORAGE = Patch("torch.storage", "UntypedStorage._share_cuda_")
READ_STATS = Patch("torch._C", "_accelerator_getDeviceStats")
RESET_PEAKS = Patch("torch._C", "_accelerator_resetPeakStats")
COERCE_TANGENT = Patch(_WRAPPERS, "coerce_to_expected_memory_format")
SET_FRAME_CALLBACK = Patch("torch._dynamo.eval_frame", "_maybe_set_eval_frame")
LEAVE_INFERENCE_MODE = Patch("torch.autograd.grad_mode", "inference_mode.__exit__")

INDUCTOR = Frame("torch._inductor.compile_fx", "compile_fx")
AOT_ENTRY = Frame(_AOT, "aot_module_simplified", ("args",))
PARTITIONER = Frame(
    _PARTITIONERS,
    "min_cut_rematerialization_partition",
    ("_joint_inputs", "num_fwd_outputs", "static_lifetime_input_indices"),
)
SOLVER_CALLER = Frame(_PARTITIONERS, "_optimize_runtime_with_given_memory", ("runtimes",))
NESTED_REGION = Frame(
    "torch._functorch._aot_autograd.graph_compile", "run_joint_graph_passes_on_hops"
)
NESTED_OPERATOR = Frame("torch._higher_order_ops.partitioner", "create_partitioned_graph")
AUTOGRAD_NODE = Frame(_WRAPPERS, "CompiledFunction")

TABLE = [entry for entry in list(globals().values()) if isinstance(entry, Patch | Frame)]


def peak_statistics(device_type: str) -> tuple[list[Patch], list[Patch]]:
    """The functions that read and reset peak statistics. A build has only its own device's."""
    read = Patch("torch._C", f"_{device_type}_memoryStats")
    reset = Patch("torch._C", f"_{device_type}_resetPeakMemoryStats")
    return [read, READ_STATS], [reset, RESET_PEAKS]


def raw_allocation() -> Patch:
    """What `torch.cuda.caching_allocator_alloc` calls. Only a build for a GPU has it."""
    return Patch("torch._C", "_cuda_cudaCachingAllocator_raw_alloc")


def check() -> None:
    """Warn if this release of torch lacks any entry of the table."""
    # The first call of `checkpoint` makes the function that is patched. This one then fails at its
    # arguments. Going further would start CUDA's driver, which then fails in any fork, and ignores
    # the script's changes to CUDA_VISIBLE_DEVICES.
    with suppress(TypeError):
        checkpoint(tuple, function=tuple)  # type: ignore[misc]
    moved = [entry for entry in TABLE if not entry.is_there()]
    if moved:
        warn(f"{_about_moved(moved)}, so limits may not hold: upgrade Haversack")


def _about_moved(entries: Iterable[Patch | Frame]) -> str:
    names = ", ".join(f"{entry.module}.{entry.name}" for entry in entries)
    return f"torch {torch.__version__} no longer has {names}"


@functools.cache
def _mentions(module: str, *words: str) -> bool:
    """Whether the module's source matches each of these regular expressions."""
    try:
        spec: Any = importlib.util.find_spec(module)
        source = spec.loader.get_source(module) or ""
    except (AttributeError, ImportError):
        return False
    return all(re.search(rf"{word}\b", source, re.MULTILINE) for word in words)
