"""The tensor that the script gets in place of a wide one."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from haversack.pytorch.compat import autograd_state, dispatch, dynamo, storages, wrappers
from haversack.pytorch.compat.wrappers import Wrapper
from haversack.pytorch.eager.deferred import computing
from haversack.pytorch.eager.deferred.buffers import Buffer
from haversack.pytorch.eager.deferred.context import Context
from haversack.pytorch.eager.deferred.leaves import Leaf
from haversack.pytorch.eager.deferred.seeds import Seed
from haversack.pytorch.eager.deferred.terms import Expression
from haversack.pytorch.eager.deferred.views import ViewStep
from haversack.pytorch.eager.footprints import spanned_bytes
from haversack.pytorch.eager.recorder import tensors_in
from haversack.pytorch.rewrites.interface import UnsupportedError
from haversack.pytorch.rewrites.rowwise.region import THIN_RATIO

_MAX_VIEWS = 32


def _on_memory(name: str) -> Any:
    """Wrap a method that reaches a tensor's memory without any operator, to make it whole first."""

    @dynamo.untraced
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        plain = self.as_plain_leaf()
        result = getattr(plain, name)(*args, **kwargs)
        return self if result is plain else result

    return method


class Deferred(Wrapper):
    """A view of a `Buffer`."""

    buffer: Buffer
    views: tuple[ViewStep, ...]
    like: Tensor
    """Its shape, type and strides, as a tensor on the meta device."""
    columns: int
    """The size of the axis that has its seed's columns, or what is left of them."""
    is_narrow: bool
    """Whether it is a view of only a few of the columns."""
    is_rebound = False
    """Whether it has got another storage or shape. It then only passes operators on."""

    @classmethod
    def noting(cls, term: Expression, seed: Seed, context: Context, columns: int) -> Deferred:
        """A deferred tensor for this term, with a buffer of its own."""
        if not _is_compact(term.value):
            raise UnsupportedError("the result has gaps")
        context.keep(term, seed)
        wrappers.watch_assignments_to_data()
        buffer = Buffer(term, seed, context)
        if seed.buffer is None and not seed.width.is_tried:
            context.watch_extensions(cls)
        seed.is_deferred = True
        seed.buffer = seed.buffer or weakref.ref(buffer)
        return cls._on(buffer, term.value, columns, torch.is_inference_mode_enabled())

    def with_contents(self, term: Expression) -> Deferred:
        """A new tensor that follows from this one."""
        return self.noting(term, self.buffer.seed, self.buffer.context, self.columns)

    def viewed(self, views: Sequence[ViewStep], like: Tensor) -> Deferred:
        """This tensor through further views, whose result is `like`."""
        if len(self.views) > _MAX_VIEWS:
            raise UnsupportedError("too many views were noted")
        columns = self.columns
        is_narrow = self.is_narrow
        if views and views[0].operator is torch.ops.aten.slice.Tensor:
            axis = views[0].args[0]
            if self.shape[axis] == columns and columns not in self.shape[axis + 1 :]:
                columns = views[0].value.shape[axis]
                if THIN_RATIO * columns <= self.columns:
                    is_narrow = True
        view = self._on(self.buffer, like, columns, self.is_inference())
        view.views = *self.views, *views
        view.is_narrow = is_narrow
        return view

    @classmethod
    def _on(cls, buffer: Buffer, like: Tensor, columns: int, is_inference: bool) -> Deferred:
        seed = buffer.seed
        shape = tuple(like.shape)
        tensor = cls.shaped_like(like, seed.device, is_inference)
        tensor.buffer = buffer
        tensor.views = ()
        tensor.like = like
        tensor.columns = next((n for n in (seed.columns, columns, *shape[-1:]) if n in shape), 1)
        tensor.is_narrow = False
        buffer.tensors[id(tensor)] = tensor
        buffer.context.extensions.note(tensor)
        is_wide = len(shape) > 1 and THIN_RATIO * tensor.columns > seed.columns
        if buffer.whole is not None:
            tensor.give_storage(buffer.whole)
        elif is_wide and not autograd_state.is_in_backward():
            buffer.context.seeds.shapes[shape] = seed
        return tensor

    @classmethod
    @dynamo.untraced
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        deferred = deferred_in([args, list((kwargs or {}).values())])
        for each in deferred:
            each.buffer.check_stand_ins()
        with wrappers.without_jit_tracing():
            return deferred[0].buffer.context.run(func, args, kwargs or {})

    def expression(self) -> Expression:
        """Its contents now, as an argument of a term."""
        memory = self.memory()
        return self.buffer.through(self.views) if memory is None else Leaf(memory)

    def memory(self) -> Tensor | None:
        if self.buffer.whole is None:
            return None
        layout = self.storage_offset(), self.shape, self.stride()
        with dispatch.BelowModes():
            return storages.tensor_on(Tensor.untyped_storage(self), self.dtype, *layout)

    def make_whole(self) -> Tensor:
        """A plain tensor on its memory, which it gets now if it has none."""
        self.buffer.make_whole()
        memory = self.memory()
        assert memory is not None
        return memory

    def before_rebinding(self) -> None:
        self.make_whole()
        self.is_rebound = True

    @property
    @dynamo.untraced
    def with_graph(self) -> Tensor:
        function: Any = _MadePlain
        with torch.enable_grad():
            plain: Tensor = function.apply(self)
        if plain.requires_grad:
            with dispatch.BelowModes():
                self.buffer.stand_ins.append(storages.version_counter_of(plain))
        return plain

    def as_plain_leaf(self) -> Tensor:
        return self.make_whole().requires_grad_(self.requires_grad)

    def values_to_read(self) -> Tensor:
        """A plain tensor with its values. Unlike `make_whole`, this computes no other rows."""
        memory = self.memory()
        if memory is not None:
            return memory
        with dispatch.BelowAutograd():
            return computing.whole(self.expression(), self.buffer.seed, self.buffer.context)

    def lasting_values(self) -> Tensor:
        """As `values_to_read`, and each later read of this view gets exactly the same bits."""
        is_large = 2 * self.numel() >= self.buffer.like.numel()
        if is_large or not self.views or 0 in self.stride():
            return self.make_whole()
        values = self.values_to_read()
        if self.buffer.whole is None:
            self.buffer.fix(self.views[-1], Leaf(values))
        return values

    numpy = _on_memory("numpy")
    data_ptr = _on_memory("data_ptr")
    untyped_storage = _on_memory("untyped_storage")
    is_shared = _on_memory("is_shared")
    share_memory_ = _on_memory("share_memory_")
    apply_ = _on_memory("apply_")
    map_ = _on_memory("map_")
    __dlpack__ = _on_memory("__dlpack__")
    __reduce_ex__ = _on_memory("__reduce_ex__")

    @property
    def __cuda_array_interface__(self) -> Any:
        if not self.is_cuda:  # `hasattr` must not make it whole.
            raise AttributeError("__cuda_array_interface__")
        return self.as_plain_leaf().__cuda_array_interface__

    def tolist(self) -> Any:
        return self.values_to_read().tolist()

    def as_subclass(self, cls: Any) -> Any:
        return self.with_graph.as_subclass(cls)

    def __format__(self, spec: str) -> str:
        if self.dim() == 0:
            return format(self.detach().item(), spec)
        return object.__format__(self, spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # type: ignore[no-untyped-call]
        return copy.deepcopy(self.as_plain_leaf(), memo)


def _is_compact(like: Tensor) -> bool:
    return spanned_bytes(like) == like.nbytes == like.untyped_storage().nbytes()


def deferred_in(arguments: Any) -> list[Deferred]:
    return [each for each in tensors_in(arguments) if isinstance(each, Deferred)]


# PyTorch prints a subclass under its name.
Deferred.__name__ = "tensor"


class _MadePlain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Deferred) -> Tensor:
        return tensor.make_whole()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
