"""Compiles a small graph by inductor, apart from any other, with all its sizes symbolic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx, config
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from haversack.pytorch.compat import runtime
from haversack.pytorch.compat.lowering import Lowerings
from haversack.pytorch.compat.programs import Program

# The graph that calls it captures it, if anything does, and decides how its wrapper is written.
_SETTINGS = {"triton.cudagraphs": False, "cpp_wrapper": False, "fx_wrapper": False}
# A buffer that waits to be used again holds as much as one that is in use.
_SETTINGS |= {"allow_buffer_reuse": False}


class CompiledBody:
    """The body of a loop over chunks, compiled once for all the sizes that its guards allow."""

    def __init__(
        self,
        module: Callable[[list[Any]], fx.GraphModule],
        examples: Callable[..., list[Any]],
        sizes: Sequence[int],
    ) -> None:
        """`examples` makes the arguments from `sizes`, which come first. `module` traces them."""
        self._module, self._shapes = module, ShapeEnv()
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self._shapes)
        self._sizes = [self._symbol(size, f"size{n}") for n, size in enumerate(sizes)]
        self._symbols = [sympy.sympify(size) for size in self._sizes]
        with runtime.only(self._mode):
            self._inputs = examples(*self._sizes)
        compiler = functools.partial(compile_fx.compile_fx_inner, is_inference=True)
        self._lowerings = Lowerings([compiler], is_planned=False)
        self._built: Any = None
        self._served: dict[tuple[int, ...], bool] = {tuple(sizes): True}

    def serves(self, sizes: Sequence[int]) -> bool:
        """Whether these sizes meet all that inductor assumes, such as that indices fit 32 bits."""
        if (key := tuple(sizes)) not in self._served:
            _ = self._built or self.program  # The guards are known once it is lowered.
            pairs = list(zip(self._symbols, map(sympy.Integer, sizes), strict=True))
            values = {symbol: size for symbol, size in pairs if symbol.is_Symbol}
            self._served[key] = all(
                size > 1 if symbol.is_Symbol else size == symbol for symbol, size in pairs
            ) and all(guard.expr.xreplace(values) is sympy.true for guard in self._shapes.guards)
        return self._served[key]

    @functools.cached_property
    def program(self) -> Program:
        """The body's generated code, without a kernel having been compiled."""
        with self._compiling() as module:
            return self._lowerings.lower(0, module, self._inputs)

    def build(self) -> Any:
        """Returns a function that takes a list of the arguments."""
        if self._built is None:
            with self._compiling() as module:
                self._built = self._lowerings.compile(0, module, self._inputs)
        return self._built

    def _symbol(self, size: int, name: str) -> Any:
        if size < 2:  # PyTorch takes a symbol to be neither 0 nor 1.
            return size
        source = LocalSource(name)
        symbol = self._shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
        return self._shapes.create_symintnode(symbol, hint=size, source=source)

    @contextmanager
    def _compiling(self) -> Iterator[fx.GraphModule]:
        with ExitStack() as stack:
            stack.enter_context(runtime.only(enable_python_dispatcher()))
            stack.enter_context(runtime.as_a_compilation())
            stack.enter_context(tracing(TracingContext(self._mode)))
            stack.enter_context(V.set_fake_mode(self._mode))
            stack.enter_context(config.patch(_SETTINGS))
            stack.enter_context(torch._C._DisableAutocast())
            yield self._module(self._inputs)
