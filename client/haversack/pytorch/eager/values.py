"""The recording: values, the operations that made them, and the storages that they live in.

    h = x @ w        Operation 0 reads the values of x and w, and makes value A
    v = h.view(-1)   no operation: v is another `View` of A
    v.relu_()        Operation 1 reads A, and makes value B in the same storage

A value is in one of three states. It is **held** on the device (`held`), **offloaded** to the host
(`host_copy`), or **absent**, which means that Haversack has no copy. The script may still have one.
An absent value that is needed comes back by replaying its `operation`, and the operations of any
absent inputs. Together those are its **recipe**.

A replay is right only if its inputs are unchanged. `compat/storages.py` explains the two means for
that: a **seal** detects a write, and a **snapshot** keeps the contents from before one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from haversack.pytorch.compat import kernel_settings
from haversack.pytorch.eager.footprints import Footprint
from haversack.pytorch.offload.host_copy import HostCopy

Layout = tuple[torch.dtype, int, torch.Size, tuple[int, ...]]
"""A tensor's dtype, offset, shape and strides. A named tuple would slow down every operator."""
OUTSIDE = -1
"""The operation number of a value that no recorded operator has made. It precedes all others."""


def layout_of(tensor: Tensor) -> Layout:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()  # type: ignore[return-value]


class Label(NamedTuple):
    """Where a tensor comes from, for messages."""

    module: weakref.ref[nn.Module] | None
    operator: Any
    shape: torch.Size
    dtype: torch.dtype


class Value:
    """The contents of one storage, from one write to the next.

    A value with an `operation` can be computed again. One without is a **source**: a parameter, an
    input, or the result of something that may not be replayed.
    """

    __slots__ = (
        "device",
        "held",
        "host_copy",
        "is_movable",
        "is_parameter",
        "is_sealed",
        "is_sharded",
        "label",
        "nbytes",
        "number",
        "operation",
        "readers",
        "result_index",
        "saves",
        "snapshot",
        "spare_score",
        "storage_ref",
        "version",
        "version_counter",
    )

    def __init__(self, nbytes: int, device: torch.device, number: int, result_index: int) -> None:
        self.nbytes = nbytes
        self.device = device
        self.number = number
        """The number of the operation that made it, or that first read it."""
        self.result_index = result_index
        """Its position among that operation's results. Negative if the operation only read it."""
        self.operation: Operation | None = None
        self.label: Label | None = None

        self.storage_ref: StorageRef | None = None
        """The storage that has these contents now, whoever keeps it alive."""
        self.held: UntypedStorage | None = None
        """That storage, while Haversack keeps it alive."""
        self.snapshot: Tensor | None = None
        """Keeps the contents for `readers`, while others could overwrite them unseen."""
        self.host_copy: HostCopy | None = None
        """Its copy on the host, if it is offloaded."""

        self.saves: list[Save] = []
        """Where autograd has saved it."""
        self.readers: set[Operation] = set()
        """The operations that wait to be replayed, and will read it."""
        self.spare_score: float | None = None
        """Its score for eviction, if it is held only as a spare: see `spares.py`."""

        self.is_sealed = False
        """Whether a write to its storage would be noticed, whoever makes it."""
        self.is_movable = True
        """Whether it may be offloaded. False if another stream may be using it."""

        self.is_parameter = False
        """A parameter is never sealed. Its version shows a write instead."""
        self.version_counter: Tensor | None = None
        """For a parameter: an empty tensor that shares its version counter."""
        self.version = 0
        """For a parameter: its version when it had these contents."""
        self.is_sharded = False
        """Whether it is a parameter that FSDP frees, and gathers again for the backward pass."""

    @property
    def is_needed(self) -> bool:
        return bool(self.saves or self.readers)

    @property
    def is_absent(self) -> bool:
        """Whether Haversack has no copy of it. If the script has one, `storage_ref` is set."""
        return self.held is None and self.host_copy is None


class StorageRef(weakref.ref[UntypedStorage]):
    """A weak reference to a storage, with what is known of it."""

    __slots__ = ("device", "identity", "label", "nbytes", "trace", "value")

    device: torch.device
    identity: int
    """See `storages.identity`."""
    label: Label | None
    nbytes: int
    value: Value | None
    """Its contents. None for a storage that is only counted, such as a gradient's."""
    trace: object
    """The trace that counts it as one of its tensors."""


class Save:
    """One tensor that autograd has saved for one node."""

    __slots__ = ("alias", "is_discarded", "layout", "value", "version", "was_modified")

    def __init__(self, value: Value, alias: Tensor, version: int) -> None:
        self.value = value
        self.layout = layout_of(alias)
        self.alias: Tensor | None = alias
        """The tensor itself, until its value is dropped or offloaded."""
        self.version = version
        """The tensor's version when it was saved."""
        self.is_discarded = False
        self.was_modified = False
        """Whether it was changed in place before it was dropped. Unpacking it must then fail."""


class View(NamedTuple):
    """A tensor among an operation's arguments."""

    value: Value
    layout: Layout


class Operation:
    """One call of an operator, with all that it takes to repeat it."""

    __slots__ = (
        "args",
        "footprint",
        "function",
        "inputs",
        "kwargs",
        "layouts",
        "missing_results",
        "number",
        "overwritten",
        "settings",
    )

    def __init__(
        self,
        number: int,
        function: Callable[..., Any],
        args: list[Any],
        kwargs: dict[str, Any],
        inputs: tuple[Value, ...],
        footprint: Footprint,
    ) -> None:
        self.number = number
        self.function = function
        self.args = args
        self.kwargs = kwargs
        """Like `args`, it has a `View` in the place of each tensor."""
        self.inputs = inputs
        self.footprint = footprint
        self.settings = kernel_settings.current(footprint.is_library)
        self.overwritten: tuple[Value, ...] = ()
        """The inputs that it writes in place. Their new contents are its first results."""
        self.layouts: dict[int, Layout] = {}
        """The layouts of the tensors that it has allocated, by result index."""
        self.missing_results: dict[int, Value] = {}
        """Its results that are needed and absent, by index. With any, it waits to be replayed."""
