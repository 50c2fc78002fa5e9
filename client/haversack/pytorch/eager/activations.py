"""The saved activations: each is kept, dropped or offloaded, and can be had back.

Two things make a value **needed**: autograd has saved it, or an operation that waits to be replayed
reads it. One rule always holds: *a needed value is held, or is on the host, or its operation
waits*.

    x ──mm──▶ h ──gelu──▶ g          autograd has saved x, h and g

Dropping g makes `gelu` wait, and h gains a reader. Dropping h too makes `mm` wait. When g is
unpacked, both are replayed, and h is held again until its own node has run.

A held value that has readers must keep its contents. A write that the recorder sees copies them
first. For any other write, the value has a snapshot.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from torch import Tensor, UntypedStorage

from haversack.pytorch.compat import storages, tensor_info
from haversack.pytorch.eager.holdings import Holdings
from haversack.pytorch.eager.ledger import Ledger
from haversack.pytorch.eager.samples import Samples
from haversack.pytorch.eager.values import Operation, Value
from haversack.pytorch.offload import host as hosts
from haversack.pytorch.offload.host_copy import HostCopy

# When a storage gets a new value, its result index moves by this much, so that the two values have
# different keys in a plan. No operation has so many results.
_INDEX_STEP = 1 << 20


class WriteListener(Protocol):
    """Hears of values whose storage gets other contents."""

    def made_opaque(self, old: Value, new: Value) -> None:
        """Code that cannot be seen has had access to `old`, whose storage now holds `new`."""

    def lost(self, value: Value) -> None:
        """Its storage is overwritten, and nothing has kept its contents."""


class Recipe(NamedTuple):
    """What dropping a value would add to the operations that wait, and to the values held."""

    operations: dict[Operation, None]
    """The operations that would begin to wait, as an ordered set."""
    storages: dict[Value, UntypedStorage]
    """The inputs that their replay would begin from."""


class Activations(Holdings):
    """Drops and offloads the values that are held, and keeps their contents from writes."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.samples = Samples()
        self.opaque_bytes = 0
        """A running total of the values that have lost their recipe to unseen code."""
        self.write_listener: WriteListener | None = None
        self.copy: Callable[[UntypedStorage], UntypedStorage] = UntypedStorage.clone
        """Copies a storage. The interceptor replaces it with a function that makes room."""
        self.on_write: Callable[[Tensor], None] = lambda _: None
        """Hears of each tensor that an operator is about to overwrite."""

    # Dropping and offloading.

    def recipe_for(self, value: Value) -> Recipe | None:
        """What it would take to drop a held value. None if it could not be computed again."""
        self.verify(value)
        if value.held is None or not value.is_sealed:
            return None
        recipe = Recipe({}, {})
        pending = [value]
        while pending:
            operation = pending.pop().operation
            if operation is None:
                return None
            if operation.missing_results or operation in recipe.operations:
                continue
            recipe.operations[operation] = None
            for operand in operation.inputs:
                if operand.readers:
                    continue  # Another waiting operation already keeps it available.
                self.verify(operand)
                is_watched = operand.is_sealed or operand.is_parameter
                storage = None
                if is_watched and operand.storage_ref is not None:
                    storage = operand.storage_ref()
                if storage is not None:
                    recipe.storages[operand] = storage
                elif operand.held is not None:
                    return None  # A write to it would go unnoticed.
                elif operand.is_absent:
                    pending.append(operand)
        return recipe

    def drop(self, value: Value, recipe: Recipe) -> None:
        """Free a value's storage, and make the operations of its recipe wait to be replayed.

        Args:
            value: A held value for which `can_free` is true.
            recipe: What `recipe_for` has just returned for it.
        """
        self._stop_holding(value)
        self._detach_storage(value)
        self._wait_for(value)
        for operand, storage in recipe.storages.items():
            if operand.held is None:
                self.hold(operand, storage)
        for operation in recipe.operations:
            self.samples.take(operation)
        for operation in recipe.operations:
            for operand in operation.inputs:
                operand.readers.add(operation)
                operand.spare_score = None
                if operand.is_absent:
                    self._wait_for(operand)
                elif operand in self.shared:
                    self.protect(operand)

    def offload(self, value: Value) -> bool:
        """Begin to copy a value that `can_free` to the host. Returns False if it has to stay."""
        host = hosts.of(value.device)
        if host is None or not value.is_movable or value.nbytes < host.link.min_bytes:
            return False
        self.verify(value)
        if value.held is None:
            return False
        value.snapshot = None
        value.host_copy = HostCopy.send(host, storages.tensor_on(value.held))
        if value.host_copy is None:
            return False
        self._stop_holding(value)
        self._detach_storage(value)
        return True

    @staticmethod
    def _wait_for(value: Value) -> None:
        assert value.operation is not None
        value.operation.missing_results[value.result_index] = value

    # Writes.

    def protect(self, value: Value, tensor: Tensor | None = None) -> None:
        """Keep a held value's contents for its readers, whatever others do to its storage."""
        if value.snapshot is None and not value.is_parameter:
            value.snapshot = storages.snapshot(self._tensor_of(value) if tensor is None else tensor)
            value.is_sealed = True

    def renew_snapshots(self) -> None:
        """Take each snapshot anew after an allocation has failed: see `storages.separate`."""
        for value in [each for each in self.held if each.snapshot is not None]:
            tensor = self._tensor_of(value)
            if value.snapshot is not None and storages.is_sealed(tensor):
                storages.separate(tensor, value.snapshot)
                value.snapshot = None
                self.protect(value, tensor)

    def verify(self, value: Value, tensor: Tensor | None = None) -> Value:
        """The value that its storage has now, which is a new source after an unseen write.

        `tensor` is any tensor on that storage, if the caller has one.
        """
        storage = None if value.storage_ref is None else value.storage_ref()
        if storage is None:
            return value
        if value.is_parameter:
            is_intact = (
                value.is_sharded or tensor_info.version_of(value.version_counter) == value.version
            )
        elif value.is_sealed:
            is_intact = storages.is_sealed(self._tensor_of(value) if tensor is None else tensor)
        else:
            is_intact = True  # Nothing relies on it.
        if is_intact:
            return value
        old_contents = None if value.snapshot is None else value.snapshot.untyped_storage()
        new = self._replace(value, storage, old_contents)
        return self._note_opaque(value, new)

    def before_write(self, value: Value, storage: UntypedStorage, keeps_old: bool) -> Value:
        """Returns the value that the storage is about to get, as a source.

        The old contents are copied if they have readers, or with `keeps_old`.
        """
        value.snapshot = None
        is_read = value.held is not None and bool(value.readers)
        old_contents = self.copy(storage) if is_read or keeps_old else None
        if value.is_sealed:
            storages.unseal(storage)
        return self._replace(value, storage, old_contents)

    def before_parameter_update(self, parameters: Iterable[Tensor]) -> None:
        """Give each parameter a new value, and copy the old one if a waiting operation reads it."""
        for parameter in filter(tensor_info.is_dense, parameters):
            storage = parameter.untyped_storage()
            ref = self.ledger.find(storage)
            value = None if ref is None else ref.value
            if value is not None and (value.readers or not value.is_sharded):
                self.before_write(value, storage, keeps_old=False)

    def make_parameter_opaque(self, storage: UntypedStorage) -> None:
        """`make_opaque` for a parameter's storage. It does nothing to any other."""
        ref = self.ledger.find(storage)
        value = None if ref is None else ref.value
        if value is not None and value.is_parameter and not value.is_sharded:
            self.make_opaque(value, storage)

    def make_opaque(self, value: Value, storage: UntypedStorage) -> Value:
        """Before code that may write the storage without saying so.

        Returns the storage's new value. That is **opaque**: it has no recipe.
        """
        new = self.before_write(value, storage, keeps_old=False)
        return self._note_opaque(value, new)

    def _note_opaque(self, old: Value, new: Value) -> Value:
        if old.operation is not None:
            self.opaque_bytes += new.nbytes
        if self.write_listener is not None:
            self.write_listener.made_opaque(old, new)
        return new

    def _replace(
        self, old: Value, storage: UntypedStorage, old_contents: UntypedStorage | None
    ) -> Value:
        """Give the storage a new value. What autograd has saved there follows the storage."""
        ref = old.storage_ref
        assert ref is not None
        step = _INDEX_STEP if old.result_index >= 0 else -_INDEX_STEP
        new = Value(ref.nbytes, old.device, old.number, old.result_index + step)
        new.is_movable = old.is_movable
        new.saves = old.saves
        old.saves = []
        # A parameter that was written unseen keeps its counter, so that its replay can refuse.
        if old_contents is not None or not old.readers:
            self._stop_holding(old)
            old.is_parameter = False
            old.version_counter = None
        self._detach_storage(old)
        ref.value = new
        new.storage_ref = ref
        if new.saves:
            self.saved_bytes += new.nbytes - old.nbytes
            self.hold(new, storage)
        for save in new.saves:
            save.value = new
        if old_contents is not None:
            self.adopt(old, old_contents)
            old.is_sealed = storages.seal(storages.tensor_on(old_contents))
        elif self.write_listener is not None:
            self.write_listener.lost(old)
        return new

    @staticmethod
    def _tensor_of(value: Value) -> Tensor:
        """Any tensor on the value's storage, which must be alive."""
        for save in value.saves:
            if save.alias is not None:
                return save.alias
        storage = value.storage_ref() if value.storage_ref is not None else None
        assert storage is not None
        return storages.tensor_on(storage)

    # The end of a pass.

    def release_spares(self) -> None:
        """Let go of the held values that nothing needs."""
        for value in [each for each in self.held if not each.is_needed]:
            self.stop_holding_if_unneeded(value)

    def forget_unneeded(self) -> None:
        """Leave each storage that no backward pass needs as PyTorch made it."""
        self.release_spares()
        for ref in list(self.ledger.refs.values()):
            value = ref.value
            storage = ref()
            if value is not None and value.is_needed:
                continue
            if value is not None and value.is_sealed and storage is not None:
                storages.unseal(storage)
            self.ledger.forget(ref)
