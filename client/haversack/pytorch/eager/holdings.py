"""Keeps a value's storage alive for as long as autograd or a waiting operation needs it."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, UntypedStorage

from haversack.pytorch.compat import storages, tensor_info
from haversack.pytorch.eager.ledger import Ledger
from haversack.pytorch.eager.stale import StaleGraphs
from haversack.pytorch.eager.values import Operation, Save, Value


class Holdings:
    """The values that Haversack holds.

    Enter it with `with` around any change. That takes a lock. It also postpones what finalizers
    `discard` until the outermost block ends, since they can run in the middle of a change.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.held: dict[Value, None] = {}
        """The values that are held, other than parameters, in the order in which they came."""
        self.held_bytes = 0
        self.held_parameters: set[Value] = set()
        self.shared: dict[Value, None] = {}
        """The held values that the script or autograd may be using too. They cannot be freed."""
        self.saved_bytes = 0
        """The size of all the values that autograd has saved, whether or not they are held."""
        self.in_use: tuple[Value, ...] = ()
        """The inputs of the operation that is about to be replayed."""
        self.stale = StaleGraphs()
        self._lock = threading.RLock()
        self._depth = 0
        self._discarded: deque[Save | Operation] = deque()

    @property
    def evicted_bytes(self) -> int:
        """The bytes that autograd has saved, less those that are held on the device."""
        return max(self.saved_bytes - self.held_bytes, 0)

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        try:
            while self._depth == 1 and self._discarded:
                discarded = self._discarded.popleft()
                if isinstance(discarded, Save):
                    self.remove(discarded)
                else:
                    self._remove_reader(discarded)
        finally:
            self._depth -= 1
            self._lock.release()

    @contextmanager
    def entered_within(self, seconds: float) -> Iterator[bool]:
        """Enter it, unless another thread stays inside for so long. Yields whether it has."""
        if not self._lock.acquire(timeout=seconds):
            yield False
            return
        try:
            with self:
                yield True
        finally:
            self._lock.release()

    # What autograd has saved.

    def add_save(self, value: Value, tensor: Tensor) -> Save:
        """Hold a value because autograd has saved this tensor on it."""
        alias = storages.alias_with_version(tensor)
        save = Save(value, alias, tensor_info.version_of(alias))
        if not value.saves:
            self.saved_bytes += value.nbytes
        value.saves.append(save)
        value.spare_score = None
        self.hold(value, alias.untyped_storage())
        return save

    def discard(self, save: Save | Operation) -> None:
        """Remove a `Handle`'s save or a `Loan`'s reader, as soon as is safe. For finalizers."""
        self._discarded.append(save)
        if self._lock.acquire(blocking=False):  # Otherwise the thread that has it removes the save.
            self._depth += 1
            self.__exit__()

    def remove(self, save: Save) -> None:
        """Remove a save now, and free what only that save needed."""
        if save.is_discarded:
            return
        save.is_discarded = True
        save.alias = None
        value = save.value
        value.saves.remove(save)
        if not value.saves:
            self.saved_bytes -= value.nbytes
            self.stop_holding_if_unneeded(value)

    # What deferred tensors read.

    def add_reader(self, reader: Operation, storage: UntypedStorage) -> None:
        """Keep the reader's one input needed until the reader is discarded. It is not replayed."""
        [value] = reader.inputs
        value.readers.add(reader)
        value.spare_score = None
        self.hold(value, storage)

    def _remove_reader(self, reader: Operation) -> None:
        [value] = reader.inputs
        value.readers.discard(reader)
        if not value.readers:
            value.snapshot = None
        self.stop_holding_if_unneeded(value)

    # Holding and releasing.

    def hold(self, value: Value, storage: UntypedStorage) -> None:
        """Keep the value's storage alive."""
        if value.is_parameter:
            self.held_parameters.add(value)
        else:
            if value.held is None:
                self.held[value] = None
                self.held_bytes += value.nbytes
            self.shared[value] = None
        value.held = storage

    def adopt(self, value: Value, storage: UntypedStorage) -> None:
        """Hold a new storage that has the value's contents."""
        ref = self.ledger.find(storage) or self.ledger.add(storage, value.device, is_new=True)
        if ref.value is not None:  # A replay has overwritten its input.
            self._detach_storage(ref.value)
        self._detach_storage(value)
        ref.value = value
        value.storage_ref = ref
        value.snapshot = None
        self.hold(value, storage)

    def can_free(self, value: Value) -> bool:
        """Whether letting go of a held value would free its memory."""
        assert value.held is not None
        others = storages.count_tensors(value.held)
        for save in value.saves:
            if save.alias is not None:
                others -= 1
        return others <= 0 and value not in self.in_use

    def take_released(self, latest: int | None = None) -> list[Value]:
        """Remove the values that the script has let go of from `shared`, and return them.

        With `latest`, only so many of the newest are looked at. Older ones mostly stay shared.
        """
        candidates = list(itertools.islice(reversed(self.shared), latest))
        released = [value for value in reversed(candidates) if self.can_free(value)]
        for value in released:
            del self.shared[value]
        return released

    def stop_holding_if_unneeded(self, value: Value) -> None:
        """Let go of it, and of whatever was needed only to compute it again."""
        pending = [value]
        while pending:
            value = pending.pop()
            if value.is_needed:
                continue
            self._stop_holding(value)
            value.host_copy = None
            value.spare_score = None
            pending += self.stop_waiting(value)

    def stop_waiting(self, value: Value) -> tuple[Value, ...]:
        """The value needs no replay any more. Returns the inputs that thereby lose a reader."""
        operation = value.operation
        if operation is None or value.result_index not in operation.missing_results:
            return ()
        del operation.missing_results[value.result_index]
        if operation.missing_results:  # It still waits, for its other results.
            return ()
        for operand in operation.inputs:
            operand.readers.discard(operation)
            if not operand.readers:
                operand.snapshot = None
        return operation.inputs

    def _stop_holding(self, value: Value) -> None:
        """Give up all our references to its storage. This is the moment when memory is freed."""
        if value in self.held:
            del self.held[value]
            self.shared.pop(value, None)
            self.held_bytes -= value.nbytes
        self.held_parameters.discard(value)
        for save in value.saves:
            if save.alias is not None:
                save.was_modified = tensor_info.version_of(save.alias) != save.version
                save.alias = None
        value.snapshot = None
        value.held = None

    @staticmethod
    def _detach_storage(value: Value) -> None:
        """The value no longer has a storage on the device."""
        if value.storage_ref is not None:
            value.storage_ref.value = None
            value.storage_ref = None
        value.is_sealed = False
