"""Compiles a step for the fake device, and meters the generated code. It shares no code with the
product's own check, which it is there to judge.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch._inductor import scheduler
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._library import custom_ops
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree, flop_counter
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.dry import h100

ModuleT = TypeVar("ModuleT", bound=nn.Module)

h100.install()


@dataclass
class Figures:
    peak_bytes: int = 0
    """The most that forward and backward hold, without inputs and weights."""
    flops: int = 0
    seconds: float = 0.0
    """A roofline estimate: each kernel takes its flops or its bytes, whichever is slower."""

    def add_kernel(self, flops: int, moved: int) -> None:
        self.flops += flops
        busy = max(flops / h100.FLOPS_PER_SECOND, moved / h100.BYTES_PER_SECOND)
        self.seconds += h100.LAUNCH_SECONDS + busy


def place(build: Callable[[], ModuleT]) -> ModuleT:
    """Build a module without memory, and put its weights and buffers on the fake device."""
    with torch.device("meta"):
        model = build()
    placed: dict[Tensor, Tensor] = {}  # Tied weights stay tied.
    with FakeTensorMode(allow_non_fake_inputs=True):
        for weight in model.parameters():
            placed[weight] = nn.Parameter(_like(weight, "cuda"), weight.requires_grad)
        placed |= {buffer: _like(buffer, "cuda") for buffer in model.buffers()}
    for module in model.modules():
        tables: tuple[Any, ...] = module._parameters, module._buffers
        for table in tables:
            table.update({name: placed[each] for name, each in table.items() if each is not None})
    return model


def measure(function: Callable[[], Tensor]) -> Figures:
    """Compile `function`, which returns a loss, under the settings in force."""
    figures = Figures()
    halves: list[tuple[Any, list[torch.fx.Node]]] = []
    load = GraphLowering._compile_to_module_lines

    def keep(lowering: Any, code: Any) -> Any:
        module, own = _with_fakes(load(lowering, code)), Figures()
        _add_generated(own, lowering)
        # The body of a loop over chunks is compiled for one length, and serves any.
        length = lowering.example_inputs[0].node.hint if lowering.is_inference else None
        module.call = functools.partial(_timed, module.call, own.seconds, length)
        if not lowering.is_inference:
            halves.append((module, lowering.orig_gm.graph.find_nodes(op="placeholder")))
        return module

    def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        compile_fx(module, inputs)
        return mock.Mock(side_effect=_Compiled)

    torch.compiler.reset()
    with (
        mock.patch.object(GraphLowering, "_compile_to_module_lines", keep),
        contextlib.suppress(_Compiled),
    ):
        torch.compile(function, backend=backend, fullgraph=True)()
    _run(figures, *halves[0], *halves[1])
    return figures


def _timed(call: Any, seconds: float, length: int | None, arguments: list[Any]) -> Any:
    """Its generated kernels do not run, so the meter is told of them."""
    _Meter.current.seconds += seconds * (arguments[0] / length if length else 1)
    return call(arguments)


def _with_fakes(module: Any) -> Any:
    module.empty_strided_cuda = lambda s, t, d: torch.empty_strided(s, t, dtype=d, device="cuda")
    module.reinterpret_tensor = lambda x, s, t, o=0: x.as_strided(s, t, x.storage_offset() + o)
    module.get_raw_stream = h100.always(0)
    module.copy_misaligned = module.copy_if_misaligned = lambda tensor: tensor
    return module


class _Compiled(Exception):
    pass


def _add_generated(figures: Figures, lowering: Any) -> None:
    for node in lowering.scheduler.nodes:
        if body := getattr(node.node, "subgraph", None):
            with V.set_graph_handler(body.graph):
                _add_generated(figures, body.graph)
        elif not node.is_extern() and not isinstance(node, scheduler.NopKernelSchedulerNode):
            figures.add_kernel(0, _moved_bytes(node))


def _moved_bytes(kernel: Any) -> int:
    """A lookup in a table touches no more of it than the kernel has elements."""
    sizes: Any = V.graph.sizevars
    ranges = ([*node.get_ranges()[0], *node.get_ranges()[1]] for node in kernel.get_nodes())
    most = max(sizes.optimization_hint(math.prod(each)) for each in ranges)
    accesses = kernel.get_read_write_buffer_accesses(include_reads=True, include_writes=True)
    return sum(min(n, most * V.graph.get_dtype(name).itemsize) for name, n in accesses.items())


def _like(tensor: Tensor, device: Any) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _run(figures: Figures, forward: Any, inputs: Any, backward: Any, handed: Any) -> None:
    def made(nodes: list[torch.fx.Node]) -> list[Tensor]:
        return [_like(node.meta["val"], node.meta["val"].device) for node in nodes]

    tangents = [node for node in handed if "tangents" in node.name]
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        given = made(inputs)
        with _Meter(figures, given):
            results = list(forward.call(list(given)))
            first = len(results) - len(handed) + len(tangents)
            arguments, results[first:] = results[first:] + made(tangents), []
            backward.call(arguments)


class _Meter(TorchDispatchMode):
    supports_higher_order_operators = True
    current: Figures

    def __init__(self, figures: Figures, inputs: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._figures = _Meter.current = figures
        self._live: dict[StorageWeakRef, int] = {}
        self._inputs = {StorageWeakRef(tensor.untyped_storage()) for tensor in inputs}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A random operator inside a checkpoint.
        if str(func) == "run_and_save_rng_state":
            return torch.cuda.get_rng_state(), self.__torch_dispatch__(
                args[0], (), args[1:], kwargs
            )
        if str(func) == "run_with_rng_state":
            return self.__torch_dispatch__(args[1], (), args[2:], kwargs)
        # A loop in Python, over chunks.
        if getattr(func, "namespace", None) == "torch_nn" or "in_chunks" in str(func):
            with self:
                return custom_ops.OPDEFS[func.name()]._init_fn(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.prim.device.default:
            return result
        self._live = {key: size for key, size in self._live.items() if not key.expired()}
        for tensor in _tensors(result):
            if (key := StorageWeakRef(tensor.untyped_storage())) not in self._inputs:
                self._live[key] = -(-tensor.untyped_storage().nbytes() // 512) * 512
        self._figures.peak_bytes = max(self._figures.peak_bytes, sum(self._live.values()))
        if not func.is_view and "empty" not in str(func):
            named = {name: value for name, value in (kwargs or {}).items() if name != "out"}
            written = args[0] if result is None and func._schema.is_mutable else result
            read = (args[1:], result) if "pick" in str(func) else (args, named)  # A gather.
            moved = sum(t.numel() * t.element_size() for t in _tensors((read, written)))
            self._figures.add_kernel(_flops(func, args, named, result), moved)
        return result


def _flops(operator: Any, args: Any, named: Any, result: Any) -> int:
    if operator.overloadpacket is torch.ops.aten._grouped_mm:
        return int(2 * args[0].numel() * args[1].shape[-1])
    if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
        return int(2 * result.numel() * _tensors(args)[-1].shape[0])
    formula = flop_counter.flop_registry.get(operator.overloadpacket)
    flops = formula(*args, **named, out_val=result) if formula else 0
    is_causal = "flash" in str(operator) and any(argument is True for argument in args)
    return int(flops // 2 if is_causal else flops)


def _tensors(values: Any) -> list[Tensor]:
    return [v for v in _pytree.tree_leaves(values) if isinstance(v, Tensor) and v.is_cuda]
