"""A graph from Dynamo, which its backend can compile again later with another plan.

This sits below Dynamo, so changing plans needs no guard and no reset, and counts towards no limit
on recompilations. DDP's buckets each come here alone.

With dynamic shapes, a call's size is described in three ways. For an input of [batch, length]:

- Its **sizes** are the values of all the graph's symbolic integers, including any strides.
- Its **dims** are those sizes that the graph's tensors grow with, here batch and length.
- Its **extent** is the bytes of all the tensors that depend on them, as one figure to scale by.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import sympy
import torch
import torch._inductor.config
from torch import Tensor, fx
from torch._functorch import config
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch.fx.experimental.symbolic_shapes import is_nested_int

from haversack.errors import warn
from haversack.pytorch.compat import dynamo, nodes, patches
from haversack.pytorch.compat.compilation import PendingCompile
from haversack.pytorch.compat.input_writes import InputWrites
from haversack.pytorch.compat.partition import SolverSetting
from haversack.pytorch.compat.patching import holding, replaced

Compiled = Callable[..., Any]

# With these, inductor gathers from all ranks while it compiles.
_GATHERING_SETTINGS = (
    "distributed_max_autotune_gemm",
    "aten_distributed_optimizations.enable_overlap_scheduling",
    "aten_distributed_optimizations.spmd_check",
)


def install(
    adopt: Callable[[DynamoGraph], Compiled] | None,
    before: Callable[[torch.device, Sequence[Any]], None] = lambda *_: None,
    forgiving: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> AbstractContextManager[None]:
    """Route Dynamo's graphs to `adopt`, until the context ends.

    Args:
        adopt: Returns what Dynamo is to call for a graph. None puts PyTorch's own way back.
        before: Is given each graph's device and example inputs first.
        forgiving: Makes a context that swallows an error. The graph then goes PyTorch's own way.
    """
    stock: Callable[..., Compiled] = patches.CALL_BACKEND.stock

    def call(backend: Any, module: fx.GraphModule, inputs: list[Any], **options: Any) -> Compiled:
        assert adopt is not None
        before(_device_of(inputs), inputs)
        compile_stock = functools.partial(stock, backend, **options)
        graph = None
        if is_tracing():
            with forgiving():
                graph = DynamoGraph(compile_stock, module, inputs)
        return compile_stock(module, inputs) if graph is None else adopt(graph)

    return patches.CALL_BACKEND.by(stock if adopt is None else call)


def is_tracing() -> bool:
    """Whether Dynamo is compiling. DDP then calls each bucket's code on fake tensors."""
    return TracingContext.try_get() is not None


class DynamoGraph:
    """A graph that Dynamo has traced, with all that its backend needs to compile it again."""

    def __init__(
        self, backend: Callable[..., Any], module: fx.GraphModule, inputs: list[Any]
    ) -> None:
        self._backend = backend
        self._module = module
        self._inputs = list(inputs)
        self._fake_mode: Any = TracingContext.get().fake_mode
        self._compile_id = CompileContext.current_compile_id()
        self._known_guards: int | None = None
        """How many guards on sizes the first compilation has left. None before that."""
        self._inductor_settings = torch._inductor.config.save_config_portable()
        self.writes = InputWrites(module)
        self.attributes = _attributes_of(module)
        """The tensors that it reads without being given them, as after `mark_static_address`."""
        self.has_grad_mode = torch.is_grad_enabled()
        self.device = _device_of(inputs)
        self.key = _key_of(module)
        """Names the graph by its code and inputs, so it is the same in every run of the job."""

        tensors = nodes.tensors_in(self._inputs)
        parameters = [each for each in tensors if isinstance(each, torch.nn.Parameter)]
        self.parameter_count = sum(nodes.hint(each.numel()) for each in parameters)
        """The elements of all its parameters."""
        self.parameter_shapes = [
            (tuple(nodes.hints(each.shape)), each.requires_grad) for each in parameters
        ]
        """Each parameter's shape, and whether it is trained."""

        values = nodes.tensors_in([node.meta.get("example_value") for node in module.graph.nodes])
        self.trains = any(tensor.requires_grad for tensor in values)
        self.activation_bytes = sum(
            nodes.hint(tensor.numel()) * tensor.element_size()
            for tensor in values
            if tensor.grad_fn is not None and tensor._base is None
        )
        """The size of all that its forward pass computes from what takes a gradient."""

        self._symbols = {
            position: value.node.expr
            for position, value in enumerate(inputs)
            if _is_symbolic_size(value)
        }
        """The symbolic sizes, by their position among the inputs."""
        self._extent_formula = _extent_formula(values, set(self._symbols.values()))
        self._dims = {
            symbol: index
            for index, symbol in enumerate(self._symbols.values())
            if symbol in self._extent_formula.free_symbols
        }
        """The symbols that its tensors grow with, each with its index among the sizes."""
        self.traced_sizes = tuple(nodes.hint(inputs[position]) for position in self._symbols)
        self.extent = functools.lru_cache(maxsize=4096)(self._extent_at)

    def sizes(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """The values of the graph's symbolic sizes in one call."""
        return tuple(arguments[position] for position in self._symbols)

    def dims(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """The values among `sizes` that the graph's tensors grow with."""
        return tuple(max(sizes[index], 1) for index in self._dims.values())

    def compile(self, pending: PendingCompile | None) -> tuple[Compiled, Callable[..., bool]]:
        """Run the backend. Returns the code, and a test of the sizes that it is valid for.

        Args:
            pending: What to plan the graph for. It gets the plan's figures. With None, the graph
                is not planned.
        """
        sizes: tuple[int, ...] = ()
        if pending is not None:
            sizes = pending.request.sizes
            pending.has_grad_mode = self.has_grad_mode
            pending.reads_attributes = bool(self.attributes)
            pending.dims = dict(zip(self._dims, self.dims(sizes or self.traced_sizes), strict=True))
        is_first = self._known_guards is None
        shape_env = self._fake_mode.shape_env
        settings = _aot_settings(pending)
        with (
            nullcontext() if is_first else self._as_in_dynamo(),
            _own_context(pending),
            config.patch(settings),
            _without_collectives(),
            _same_key_for_fake_inputs(),
            holding(nodes.symbol_values, self._values(sizes)),
        ):
            compiled = self._backend(self._module, list(self._inputs))
        if is_first:
            self._known_guards = len(shape_env.guards)
            return compiled, lambda _: True

        # Dynamo knows nothing of what a later compilation assumes, so those guards are tested here.
        symbols = set(self._symbols.values())
        new_guards = [guard.expr for guard in shape_env.guards[self._known_guards :]]
        own_guards = [each for each in new_guards if each.free_symbols & symbols]

        @functools.lru_cache(maxsize=4096)
        def is_valid(sizes: tuple[int, ...]) -> bool:
            return all(guard.xreplace(self._values(sizes)) is sympy.true for guard in own_guards)

        return compiled, is_valid

    def keep(self) -> None:
        """Prepare to be compiled again. Dynamo must still be running.

        The real inputs must be freed, so they are swapped for fake tensors.
        """
        contexts = TracingContext.get().tensor_to_context

        def fake(value: Any) -> Any:
            if not isinstance(value, Tensor) or torch._subclasses.fake_tensor.is_fake(value):
                return value
            context = contexts.get(value)
            if context is None:
                return self._fake_mode.from_tensor(value, static_shapes=True)
            source = context.tensor_source
            return self._fake_mode.from_tensor(value, symbolic_context=context, source=source)

        self._inputs = [fake(each) for each in self._inputs]

    def release(self) -> None:
        """Drop the example inputs, since the graph will not be compiled again."""
        self._inputs = []

    def _values(self, sizes: tuple[int, ...]) -> dict[Any, Any]:
        """Each symbol's value, for `xreplace`."""
        return dict(zip(self._symbols.values(), map(sympy.Integer, sizes), strict=False))

    def _extent_at(self, dims: tuple[int, ...]) -> int:
        values = dict(zip(self._dims, map(sympy.Integer, dims), strict=True))
        return max(int(self._extent_formula.xreplace(values)), 1)

    @contextmanager
    def _as_in_dynamo(self) -> Iterator[None]:
        """Restore what Dynamo and the script had set up around the first compilation."""
        settings: Any = torch._inductor.config
        now = settings.save_config_portable()
        first = self._inductor_settings
        with (
            settings.patch({name: value for name, value in first.items() if value != now[name]}),
            compile_context(CompileContext(self._compile_id)),
            tracing(TracingContext(self._fake_mode)),
            dynamo.as_a_compilation(),
            replaced(self._fake_mode.shape_env, "frozen", False),
        ):
            yield


def _is_symbolic_size(value: Any) -> bool:
    """The ragged size of a nested tensor is a symbol too, but stands for no number."""
    return (
        isinstance(value, torch.SymInt) and not is_nested_int(value) and value.node.expr.is_Symbol
    )


def _attributes_of(module: fx.GraphModule) -> list[Tensor]:
    read = [attrgetter(str(each.target))(module) for each in module.graph.find_nodes(op="get_attr")]
    return nodes.tensors_in([read, list(module.parameters()), list(module.buffers())])


def _key_of(module: fx.GraphModule) -> str:
    placeholders = module.graph.find_nodes(op="placeholder")
    inputs = nodes.tensors_in([node.meta.get("example_value") for node in placeholders])
    layouts = [(each.shape, each.dtype, each.requires_grad) for each in inputs]
    return hashlib.sha256(f"{module.code}{layouts}".encode()).hexdigest()[:16]


def _aot_settings(pending: PendingCompile | None) -> dict[str, Any]:
    """AOTAutograd's settings for one compilation."""
    solver = config.activation_memory_budget_solver
    if isinstance(solver, SolverSetting):
        solver = solver.with_tag("" if pending is None else pending.cache_tag())
    is_retained = pending is not None and pending.is_retained
    return {
        "activation_memory_budget_solver": solver,
        # Ranks compile at times of their own, so they cannot wait for each other here.
        "_sync_decision_cross_ranks": False,
        "donated_buffer": config.donated_buffer and not is_retained,
    }


def _same_key_for_fake_inputs() -> AbstractContextManager[None]:
    """Let a plan's code be found in AOTAutograd's cache, in whichever order a run compiles plans.

    The key has `dynamic_shapes`, which only says whether an example input is fake. Here they are
    real in a graph's first compilation, and fake in the later ones.
    """
    stock = patches.CONFIG_IN_CACHE_KEY.stock

    def reduce(pickler: Any, aot_config: Any) -> Any:
        return stock(pickler, dataclasses.replace(aot_config, dynamic_shapes=True))

    return patches.CONFIG_IN_CACHE_KEY.by(reduce)


def _device_of(inputs: Sequence[Any]) -> torch.device:
    """The device of the first input that is not on the CPU, or else the CPU."""
    devices = (each.device for each in nodes.tensors_in(inputs) if not each.is_cpu)
    return next(devices, torch.device("cpu"))


def _without_collectives() -> AbstractContextManager[Any]:
    """Turn off inductor's collectives, on which ranks that compile unequally often would hang."""
    settings: Any = torch._inductor.config
    enabled = [
        name
        for name in _GATHERING_SETTINGS
        if name in settings._config and attrgetter(name)(settings)
    ]
    if not (enabled and torch.distributed.is_available() and torch.distributed.is_initialized()):
        return nullcontext()
    names = " and ".join(enabled)
    warn(f"under memory each rank compiles on its own, so inductor's {names} stays off")
    patch: AbstractContextManager[Any] = settings.patch(dict.fromkeys(enabled, False))
    return patch


@contextmanager
def _own_context(pending: PendingCompile | None) -> Iterator[None]:
    """Give a compilation its own `TracingContext`, in which its backward half is compiled later.

    DDP's buckets share a context, which hands out lists of donated buffers by counting backward
    compilations. If a bucket's code never runs, the others would get a neighbour's list, and
    overwrite tensors that are still in use.
    """
    shared = TracingContext.get()
    own = copy.copy(shared)
    own.ddp_optimizer_ctx = None
    if pending:
        pending.attach(own)
    with tracing(own):
        yield
    shared.fw_metadata = own.fw_metadata


def _extent_formula(tensors: Sequence[Tensor], symbols: set[Any]) -> Any:
    """The bytes of all the tensors whose sizes depend on these symbols, and on no others."""
    total = sympy.Integer(0)
    for tensor in tensors:
        count = tensor.numel()
        if not isinstance(count, torch.SymInt):
            continue
        used = count.node.expr.free_symbols
        if used and used <= symbols:
            total += count.node.expr * tensor.element_size()
    return total
