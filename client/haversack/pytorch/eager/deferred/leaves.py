"""The plain tensors that noted operators read, and how each keeps its values until then.

The script may overwrite any of them before it reads a deferred tensor, as an optimizer's step does.

- A small tensor is copied at once.
- An activation is lent by `Activations`. So it can still be dropped or offloaded.
- A parameter is copied only when something is about to write it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage, nn

from haversack.pytorch.compat import dispatch, dynamo, storages, tensor_info
from haversack.pytorch.eager.activations import Activations
from haversack.pytorch.eager.footprints import Footprint, spanned_bytes
from haversack.pytorch.eager.recorder import ZERO_3_MARK
from haversack.pytorch.eager.values import OUTSIDE, Operation, Save, Value


class Leaf:
    """A plain tensor among a term's arguments."""

    def __init__(self, tensor: Tensor) -> None:
        with dispatch.WithoutModes():
            self.value = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )
        self.tensor: Tensor | None = tensor
        """None while it is lent."""
        self.loan: Loan | None = None
        self.parameter: weakref.ref[Tensor] | None = None
        """The parameter whose memory it shares, if any."""
        self.version = 0
        self.is_trained = False
        """Whether that parameter takes a gradient, so that an optimizer will write it."""
        self.is_kept = False
        """Whether it is safe from later writes."""

    @property
    def nbytes(self) -> int:
        return spanned_bytes(self.value)

    @property
    def is_shared(self) -> bool:
        """Whether a write to some other tensor could reach it."""
        return self.loan is not None or self.parameter is not None

    @property
    def is_stale(self) -> bool:
        """Whether its parameter was written unseen. One that has got new `data` does not count."""
        if self.parameter is None or tensor_info.version_of(self.tensor) == self.version:
            return False
        parameter = self.parameter()
        if parameter is None or not tensor_info.is_dense(parameter):
            return False
        assert self.tensor is not None
        return parameter.untyped_storage() is self.tensor.untyped_storage()

    def read(self) -> Tensor:
        if self.loan is not None:
            return self.loan.read()
        assert self.tensor is not None
        if self.is_stale:
            raise RuntimeError(
                "Haversack has deferred a wide tensor, and a parameter that it is computed from "
                "has since been changed by another thread. Use --no-chunk"
            )
        return self.tensor

    def copy(self) -> None:
        """Give it memory of its own."""
        tensor = self.read()
        sizes = zip(tensor.shape, tensor.stride(), strict=True)
        unexpanded = tensor[tuple(slice(None if stride else 1) for _, stride in sizes)]
        self.tensor = unexpanded.clone().expand(tensor.shape)
        self.loan = None
        self.parameter = None
        self.is_trained = False


class Loan:
    """Counts as a reader of a value, so `Activations` keeps its contents for as long as this."""

    def __init__(
        self, activations: Activations, value: Value, tensor: Tensor, unpack: Callable[..., Tensor]
    ) -> None:
        self._activations = activations
        self._unpack = unpack
        self._save = Save(value, tensor, 0)
        self._save.alias = None
        no_cost = Footprint(tensor.device, 0, 0, 0, 0, makes_discrete_choice=False)
        self._reader = Operation(OUTSIDE, _never_replayed, [], {}, (value,), no_cost)
        activations.add_reader(self._reader, tensor.untyped_storage())
        activations.protect(value, tensor)

    def read(self) -> Tensor:
        with dispatch.WithoutModes(), self._activations:
            if self._save.value.snapshot is not None:
                self._activations.verify(self._save.value)
        return self._unpack(self._save)

    @dynamo.untraced
    def __del__(self) -> None:
        self._activations.discard(self._reader)


class Leaves:
    """Keeps the leaves of one job."""

    def __init__(self, activations: Activations, unpack: Callable[[Save], Tensor]) -> None:
        self._activations = activations
        self._unpack = unpack
        self.parameters: weakref.WeakKeyDictionary[Leaf, int] = weakref.WeakKeyDictionary()
        """The leaves that share a parameter's memory, each with the identity of its storage."""
        self.has_shards = False
        """Whether the job frees its parameters between their uses, which a copy would undo."""

    def keep(self, leaf: Leaf, is_small: bool) -> None:
        """Make the leaf safe from later writes."""
        tensor = leaf.tensor
        assert tensor is not None
        leaf.is_kept = True
        base = storages.base_of(tensor)
        if hasattr(base, ZERO_3_MARK):
            self.has_shards = True
            leaf.copy()
        elif is_small or storages.has_other_writer(tensor.untyped_storage()):
            leaf.copy()
        elif self.is_parameter(tensor):
            with dispatch.WithoutModes():
                leaf.tensor = storages.alias_with_version(tensor)
            leaf.parameter = weakref.ref(base)
            leaf.version = tensor_info.version_of(leaf.tensor)
            leaf.is_trained = base.requires_grad
            self.parameters[leaf] = storages.identity(tensor.untyped_storage())
        elif not self._lend(leaf, tensor):
            leaf.copy()

    def is_parameter(self, tensor: Tensor) -> bool:
        """Whether it is a parameter, or a view of one."""
        if isinstance(storages.base_of(tensor), nn.Parameter):
            return True
        ref = self._activations.ledger.find(tensor.untyped_storage())
        return ref is not None and ref.value is not None and ref.value.is_parameter

    def on(self, storage: UntypedStorage) -> list[Leaf]:
        """The leaves that share this parameter's memory."""
        identity = storages.identity(storage)
        return [leaf for leaf, own in self.parameters.items() if own == identity]

    def copy(self, leaf: Leaf) -> None:
        leaf.copy()
        self.parameters.pop(leaf, None)

    def _lend(self, leaf: Leaf, tensor: Tensor) -> bool:
        """Returns False if a write to it would go unnoticed."""
        activations = self._activations
        storage = tensor.untyped_storage()
        with dispatch.WithoutModes(), activations:
            ledger = activations.ledger
            ref = ledger.find(storage) or ledger.add(storage, tensor.device, is_new=False)
            if ref.value is None:
                ref.value = Value(ref.nbytes, ref.device, OUTSIDE, OUTSIDE)
                ref.value.storage_ref = ref
            value = activations.verify(ref.value, tensor)
            if not (value.is_movable and storages.may_seal(storage) and storages.seal(tensor)):
                return False
            leaf.loan = Loan(activations, value, tensor, self._unpack)
            leaf.tensor = None
        return True


def _never_replayed() -> None:
    raise AssertionError("a loan has no results")
