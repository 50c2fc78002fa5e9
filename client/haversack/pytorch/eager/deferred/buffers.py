"""What a deferred tensor and all its views share, in place of a storage."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from haversack.pytorch.compat import dispatch, dynamo, tensor_info
from haversack.pytorch.compat.wrappers import Wrapper
from haversack.pytorch.eager.deferred import computing
from haversack.pytorch.eager.deferred.context import Context
from haversack.pytorch.eager.deferred.leaves import Leaf
from haversack.pytorch.eager.deferred.loops import empty_like
from haversack.pytorch.eager.deferred.seeds import Seed
from haversack.pytorch.eager.deferred.terms import Expression
from haversack.pytorch.eager.deferred.views import ViewStep


class Buffer:
    """It has a `term` until something needs its memory. From then on it is `whole`."""

    def __init__(self, term: Expression, seed: Seed, context: Context) -> None:
        self.like: Tensor = term.value
        """Its shape, type and strides, as a tensor on the meta device."""
        self.term: Expression | None = term
        self.whole: Tensor | None = None
        self.seed = seed
        self.context = context
        self.tensors: weakref.WeakValueDictionary[int, Wrapper] = weakref.WeakValueDictionary()
        self.stand_ins: list[Tensor] = []
        """The version counters of the plain tensors that have stood in for these in autograd."""
        self._viewed: weakref.WeakKeyDictionary[ViewStep, Expression] = weakref.WeakKeyDictionary()
        """Each view has one term, so that a chunk computes it once."""
        context.buffers.add(self)
        self._chunking = context.chunking
        self._chunking.add_deferred(self.like.nbytes)

    def through(self, views: Sequence[ViewStep]) -> Expression:
        """The term for a chain of views of this buffer."""
        assert self.term is not None
        term = self.term
        for view in views:
            if view not in self._viewed:
                self._viewed[view] = view.of(term)
            term = self._viewed[view]
        return term

    def fix(self, view: ViewStep, values: Leaf) -> None:
        """Read this view from these values, until the next write."""
        self.context.keep(values, self.seed)
        self._viewed[view] = values

    def overwrite(self, term: Expression) -> None:
        self.term = term
        self._viewed.clear()

    def check_stand_ins(self) -> None:
        """Autograd does not know that they are views, and so would miss a write to one."""
        if torch.is_grad_enabled() and any(tensor_info.version_of(each) for each in self.stand_ins):
            raise RuntimeError(
                "Haversack has deferred a wide tensor, which a compiled function has changed in "
                "place. Use what that function returns, or --no-chunk"
            )

    def make_whole(self) -> Tensor:
        with self.context.lock:
            if self.term is not None:
                with dispatch.BelowAutograd():
                    self._fill(computing.whole(self.term, self.seed, self.context))
        assert self.whole is not None
        return self.whole

    def _fill(self, whole: Tensor) -> None:
        is_laid_out = whole.stride() == self.like.stride() and not whole.storage_offset()
        self.whole = whole if is_laid_out else empty_like(self.like, whole.device).copy_(whole)
        for view, values in list(self._viewed.items()):
            if isinstance(values, Leaf):
                self._part_at(view).copy_(values.read())
        self.term = None
        self._viewed.clear()
        self._chunking.add_deferred(-self.like.nbytes)
        for tensor in list(self.tensors.values()):
            tensor.give_storage(self.whole)

    def _part_at(self, view: ViewStep) -> Tensor:
        assert self.whole is not None
        like = view.value
        return self.whole.as_strided(like.shape, like.stride(), like.storage_offset())

    @dynamo.untraced
    def __del__(self) -> None:
        if self.term is not None:
            self._chunking.add_deferred(-self.like.nbytes)
