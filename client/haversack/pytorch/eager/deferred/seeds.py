"""Which results are deferred.

A **seed** is a matmul whose result has at least twice the columns of its input. If a further
matmul narrows such a result again, it is **inner**, as an MLP's is. Otherwise it is a **head**.

- A head costs one more matmul in chunks. It is deferred if it is large, and if the step would
  otherwise have to recompute other matmuls.
- An inner result costs several more. It is deferred only if a few of its like would not fit,
  even with all else recomputed or offloaded.

A head's loss may hold more than was thought. The first of its operators that then finds no room
is deferred, and later passes defer that head from its matmul on.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from haversack.pytorch.compat import dispatch, modules
from haversack.pytorch.eager.deferred.room import (
    bytes_if_all_were_kept,
    fits_after_evicting,
    fits_as_it_is,
    room_beside_matmuls,
)
from haversack.pytorch.eager.passes import Pass
from haversack.pytorch.instances import instances_of
from haversack.pytorch.rewrites.rowwise.rewrite import CHUNK_COUNTS, MIN_CHUNK_ROWS
from haversack.pytorch.rewrites.rowwise.search import MIN_WIDENING

# For each element of a head's result, its loss holds at least three in float32 at once.
HEAD_BYTES = 12
# A gated MLP's backward pass holds five in 16 bits, and an adapter adds some in float32.
_INNER_TENSORS = 5
_INNER_BYTES = 16
# An MLP that takes less than this share of the room is never cut.
_MIN_INNER_SHARE = 0.5
# Queries, keys and values together are up to this many times as wide as their input.
_ATTENTION_WIDENING = 3
# A head whose loss takes less than this share of the room is not worth cutting.
_MIN_HEAD_SHARE = 0.25
# A layer holds about so many tensors as large as its input, besides its inner ones.
_NARROW_TENSORS = 4
# The share of the room that a chunk takes.
_CHUNK_SHARE = 1 / 8
# The share that it may take, if its matmuls would otherwise be too small.
_MAX_CHUNK_SHARE = 1 / 3
# A loss that is deferred late has little room left, and gets so many times the chunks.
_LATE_CHUNKS = 4
# The bytes that are kept free for each element of such a chunk.
_LATE_CHUNK_BYTES = 24
# With fewer rows than this, a matmul hardly does more than read its weight.
_ROWS_FLOOR = 32
# With more rows than this, it gets no faster.
_ROWS_CEILING = 4096
# After so many results in a row were needed whole, no more of their width are deferred.
_MAX_MISSES = 4
# The first few large widths each take a search of Python's objects, for the layers that exist.
_MAX_SEARCHES = 4
# A plan also serves passes that are this much smaller than the one that it was made for.
_SMALLER_IN_A_PLAN = 0.8


@dataclass
class Width:
    """What a job has shown of the results with one number of columns."""

    is_inner: bool = False
    is_refused: bool = False
    misses: int = 0
    """How many in a row were needed whole."""
    min_share: float = math.inf
    """The lowest ratio of elements to bytes of room, at which a training pass has deferred it."""
    is_tried: bool = False
    """Whether a whole pass has deferred it."""

    def give_up(self) -> None:
        """The script needs such a result's memory."""
        self.is_refused = True

    @property
    def may_defer(self) -> bool:
        return not self.is_refused and self.misses < _MAX_MISSES


@dataclass(eq=False)
class Seed:
    """Where a deferred tensor's noted operators begin."""

    width: Width
    rows: int
    columns: int
    chunk_elements: int
    """The size of a chunk. All its loops use it, so that those over the same rows round alike."""
    device: torch.device
    stream: Any
    is_deferred: bool = False
    times_computed: float = 0
    """How many matmuls of its size the loops over it have taken."""
    buffer: weakref.ref[Any] | None = None

    @property
    def elements(self) -> int:
        return self.rows * self.columns

    @property
    def is_worth_going_on(self) -> bool:
        """Whether to defer what follows from its result, once that has been made whole."""
        return not self.width.is_inner and self.width.may_defer

    def another(self) -> Seed:
        """For a further result of the same shape."""
        return replace(self, times_computed=0, buffer=None)


class Head(NamedTuple):
    """A head that was computed whole. What follows from it may still be deferred."""

    seed: Seed
    max_bytes: int
    """What the pass could hold if all were kept, and still fit by evicting."""
    max_cheap_bytes: int
    """What it could hold, and still fit by evicting at less cost than cutting the loss."""


class Matmul(NamedTuple):
    """A matmul that may be a seed: [rows, depth] times a weight of [depth, columns]."""

    operator: Any
    rows: int
    depth: int
    columns: int
    itemsize: int
    weight: Tensor
    has_parameter: bool
    """Whether the weight is a parameter, and so takes no memory of its own."""


class Seeds:
    """Decides which matmuls are deferred. It may cut layers, losses or both into chunks."""

    def __init__(self, cuts_layers: bool, cuts_losses: bool) -> None:
        self.cuts_layers = cuts_layers
        self._cuts_losses = cuts_losses
        self._widths: dict[int, Width] = {}
        self._inner_widths: set[int] = set()
        self._searches = 0
        self._narrow: set[tuple[int, int]] = set()
        """The rows and columns of what passes from layer to layer."""
        self.shapes: dict[tuple[int, ...], Seed] = {}
        """The shapes of the pass's deferred tensors. Gradients of these shapes are deferred too."""
        self.heads: dict[int, Head] = {}
        """The heads that the pass has computed whole, by their columns."""

    def pass_begins(self) -> None:
        for seed in self.shapes.values():
            seed.width.is_tried = True
        self._narrow.clear()
        self.shapes.clear()
        self.heads.clear()

    def seed_for(self, matmul: Matmul, running: Pass) -> Seed | None:
        """The seed to defer a matmul with. None if the matmul is to run as it is."""
        rows = matmul.rows
        columns = matmul.columns
        is_widening = columns >= MIN_WIDENING * matmul.depth
        if not running.is_in_backward:
            self._inner_widths.add(matmul.depth)
            if not is_widening:
                self._narrow.add((rows, columns))
        if not is_widening or (rows, columns) in self._narrow:
            return None
        if not matmul.has_parameter and rows < matmul.depth:
            return None
        width = self._width(columns)
        if not (width.may_defer and self._may_cut(width, matmul)):
            return None
        earlier = self.shapes.get((rows, columns))
        if earlier is not None:
            return earlier.another()
        if running.is_in_backward:
            return None

        device = running.start.device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        chunk_rows = _chunk_rows(rows, columns, max(running.start.room, 1))
        seed = Seed(width, rows, columns, chunk_rows * columns, device, stream)
        if self._is_needed(seed, matmul, running):
            return seed
        if not width.is_inner and running.follower is None:
            self.heads.setdefault(columns, _whole_head(seed, matmul, running))
        return None

    def _width(self, columns: int) -> Width:
        if columns not in self._widths and self._searches < _MAX_SEARCHES:
            self._searches += 1
            self._inner_widths |= _inner_widths_of_layers()
        width = self._widths.setdefault(columns, Width())
        if columns in self._inner_widths:
            width.is_inner = True
        return width

    def may_be_deferred(self, shape: tuple[int, ...]) -> bool:
        """Whether a gradient of this shape may be deferred."""
        return shape in self.shapes or any(size in self.heads for size in shape)

    def late_seed_for(self, shape: tuple[int, ...], nbytes: int, running: Pass) -> Seed | None:
        """The seed for a result that is about as large as a whole head's, if it finds no room."""
        head = next((self.heads[size] for size in shape if size in self.heads), None)
        if head is None or head.seed.width.is_inner or running.follower is not None:
            return None
        seed = head.seed
        if 2 * math.prod(shape) < seed.elements or not seed.width.may_defer:
            return None
        if not seed.is_deferred:
            needed_bytes = nbytes + _LATE_CHUNK_BYTES * seed.chunk_elements
            if fits_as_it_is(running, needed_bytes):
                return None
            # If a wide tensor is dropped, its replay takes as much again for a while.
            whole_bytes = bytes_if_all_were_kept(running) + nbytes
            if whole_bytes <= head.max_cheap_bytes and whole_bytes + needed_bytes <= head.max_bytes:
                return None
            self._note_needed(seed, running)
        return seed

    @staticmethod
    def is_large(elements: int, running: Pass) -> bool:
        """Whether a result with so many is worth a look."""
        return HEAD_BYTES * elements > _CHUNK_SHARE * running.start.room

    def _may_cut(self, width: Width, matmul: Matmul) -> bool:
        if width.is_inner:
            return self.cuts_layers and matmul.rows >= 2 * MIN_CHUNK_ROWS
        is_head = matmul.columns > _ATTENTION_WIDENING * matmul.depth
        return self._cuts_losses and is_head and matmul.rows >= 2 * CHUNK_COUNTS[0]

    def _is_needed(self, seed: Seed, matmul: Matmul, running: Pass) -> bool:
        """Whether the result has to be deferred, for lack of room."""
        share = seed.elements / max(running.start.room, 1)
        if running.is_recording and share >= seed.width.min_share:
            return True
        follower = running.follower
        if follower is not None:
            entry = follower.next_entry(matmul.operator)
            if entry is not None and entry.elements >= seed.elements > entry.elements // 2:
                return False  # The plan has room for it whole.
            if share >= _SMALLER_IN_A_PLAN * seed.width.min_share:
                return True
        if seed.width.is_inner:
            is_needed = _inner_lacks_room(matmul, running)
        else:
            is_needed = _head_lacks_room(matmul, running)
        if is_needed:
            self._note_needed(seed, running)
        return is_needed

    @staticmethod
    def _note_needed(seed: Seed, running: Pass) -> None:
        if running.is_recording or running.is_in_backward:
            share = seed.elements / max(running.start.room, 1)
            seed.width.min_share = min(seed.width.min_share, share)


def _whole_head(seed: Seed, matmul: Matmul, running: Pass) -> Head:
    late_chunk_elements = max(seed.chunk_elements // _LATE_CHUNKS, seed.columns)
    max_bytes = room_beside_matmuls(running) + bytes_if_all_were_kept(running)
    evictable_bytes = running.library_bytes // 2 if running.is_recording else 0
    # Replaying other matmuls with as many results costs what cutting this one does.
    cheap_bytes = min(seed.elements * matmul.itemsize, evictable_bytes)
    return Head(
        replace(seed, chunk_elements=late_chunk_elements),
        max_bytes=max_bytes + evictable_bytes,
        max_cheap_bytes=max_bytes + cheap_bytes,
    )


def _head_lacks_room(matmul: Matmul, running: Pass) -> bool:
    loss_bytes = HEAD_BYTES * matmul.rows * matmul.columns
    if loss_bytes <= _MIN_HEAD_SHARE * running.start.room:
        return False
    # A first step that left the loss whole would mislead the plans of its compiled graphs.
    room = room_beside_matmuls(running) - running.coming_bytes
    return loss_bytes + _gradient_bytes(matmul) > room


def _inner_lacks_room(matmul: Matmul, running: Pass) -> bool:
    room = running.start.room
    narrow_bytes = _NARROW_TENSORS * matmul.rows * matmul.depth * matmul.itemsize
    inner_bytes = _INNER_BYTES * matmul.rows * matmul.columns
    if narrow_bytes >= room or inner_bytes <= _MIN_INNER_SHARE * room:
        return False
    if narrow_bytes + inner_bytes > room:
        return True
    # It would fit by itself, but what earlier layers have kept may be unable to make way.
    if running.follower is not None:
        return False
    min_bytes = _INNER_TENSORS * matmul.rows * matmul.columns * matmul.itemsize
    return not fits_after_evicting(running, min(min_bytes, inner_bytes))


def _inner_widths_of_layers() -> set[int]:
    """An MLP's width is the first axis of one layer's weight, and the second of another's."""
    layers = instances_of(nn.Module)
    shapes = [shape for shape in map(_weight_shape, layers) if len(shape) == 2]
    return {shape[0] for shape in shapes} & {shape[1] for shape in shapes}


def _weight_shape(module: nn.Module) -> tuple[int, ...]:
    """A linear layer's weight may be packed or sharded, so its features are read instead."""
    own = vars(module)
    if "in_features" in own and "out_features" in own:
        return own["out_features"], own["in_features"]
    weights = [] if isinstance(module, nn.Embedding) else modules.own_parameters(module)
    return next((tuple(each.shape) for each in weights if not is_lazy(each)), ())


def _gradient_bytes(matmul: Matmul) -> int:
    is_trained = torch.is_grad_enabled() or dispatch.is_in_custom_function()
    return matmul.weight.nbytes if is_trained and matmul.weight.requires_grad else 0


def _chunk_rows(rows: int, columns: int, room: int) -> int:
    """The rows of one chunk of a result of this shape."""
    rows_in_room = room / (HEAD_BYTES * columns)
    efficient_rows = min(MIN_CHUNK_ROWS, _MAX_CHUNK_SHARE * rows_in_room)
    wanted_rows = max(_CHUNK_SHARE * rows_in_room, efficient_rows)
    # In a room that is out of reach, ever smaller chunks would only cost time.
    min_rows = min(rows / CHUNK_COUNTS[-1], MIN_CHUNK_ROWS)
    length = min(max(wanted_rows, min_rows, _ROWS_FLOOR), _ROWS_CEILING)
    # A power of two, so that passes of about the same room round alike.
    chunks = max(2 ** math.ceil(math.log2(max(rows / length, 1))), CHUNK_COUNTS[0])
    return math.ceil(rows / chunks)
