"""What all the deferred tensors of a job share."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from haversack.pytorch.compat import autograd_state
from haversack.pytorch.eager.activations import Activations
from haversack.pytorch.eager.chunking import Chunking
from haversack.pytorch.eager.deferred.extensions import ExtensionWatch
from haversack.pytorch.eager.deferred.leaves import Leaf, Leaves
from haversack.pytorch.eager.deferred.loops import InChunks
from haversack.pytorch.eager.deferred.seeds import Seed, Seeds
from haversack.pytorch.eager.deferred.terms import Expression, Term, in_order
from haversack.pytorch.eager.passes import Pass
from haversack.pytorch.eager.values import Save
from haversack.pytorch.rewrites.interface import UnsupportedError

# A leaf is simply copied if its seed has at least so many elements for each of the leaf's bytes.
_SMALL_LEAF_RATIO = 256
# The longest chain of terms. That bounds each recursion over them.
_MAX_DEPTH = 128
# Each loop over a term that takes more matmuls than this would be too slow.
_MAX_WORK = 16

Run = Callable[[Any, Any, dict[str, Any]], Any]


class Intercepting(Protocol):
    """What deferred tensors need from the `Interceptor`."""

    @property
    def running(self) -> Pass | None: ...

    def unpack(self, save: Save) -> Tensor: ...

    def is_watching(self) -> bool:
        """Whether this thread's operators are seen."""

    def recording(self) -> AbstractContextManager[None]:
        """Inside the dispatch mode: a context whose operators come to the mode again."""

    def run_own(self, operator: InChunks, *args: Any) -> Any: ...


class _Thread(threading.local):
    is_computing = False
    """Whether this thread is inside `Context.computing`."""
    waiting: dict[Term, tuple[Tensor, Seed]] | None = None
    """Inside a matmul's node: the results that it has been given, and that are not filled yet."""
    node = -1
    """That node's number."""


class Context:
    def __init__(
        self, interceptor: Intercepting, activations: Activations, seeds: Seeds, run: Run
    ) -> None:
        """`run` takes an operator on deferred tensors, with its args and kwargs."""
        self.interceptor = interceptor
        self.seeds = seeds
        self.run = run
        self.leaves = Leaves(activations, interceptor.unpack)
        self.buffers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.thread = _Thread()
        self.extensions = ExtensionWatch()
        self.lock = threading.RLock()

    @property
    def chunking(self) -> Chunking:
        assert self.interceptor.running is not None
        return self.interceptor.running.chunking

    def watch_extensions(self, tensor_type: type) -> None:
        """Begin to watch for calls of C++ extensions. In a backward pass, `gradients.py` does."""
        if self.interceptor.is_watching() and not autograd_state.is_in_backward():
            self.extensions.start(tensor_type)

    def keep(self, end: Expression, seed: Seed) -> None:
        """Make a term's leaves safe from later writes.

        Raises `UnsupportedError` if it is to be computed now.
        """
        if isinstance(end, Term) and (end.depth > _MAX_DEPTH or end.work > _MAX_WORK):
            raise UnsupportedError("too much was noted")
        for expression in in_order([end], stops=lambda term: term.is_kept):
            if isinstance(expression, Leaf) and not expression.is_kept:
                is_small = _SMALL_LEAF_RATIO * expression.nbytes <= seed.elements
                with self.computing():
                    self.leaves.keep(expression, is_small or not self.interceptor.is_watching())
            expression.is_kept = True

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """A context in which no operator on plain tensors is deferred."""
        was_computing = self.thread.is_computing
        self.thread.is_computing = True
        try:
            yield
        finally:
            self.thread.is_computing = was_computing
