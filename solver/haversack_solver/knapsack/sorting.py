"""An exact sort of items that is nearly as fast as NumPy's, and can be cancelled.

NumPy sorts them by a rounded key, and once more by weight where many ratios tie. A merge sort with
exact comparisons then repairs that order, which costs little where it was right. The rounding has
no effect on the result.
"""

from typing import Any

import numpy as np

from haversack_solver.jit import Array, Record, helper, kernel, product_less
from haversack_solver.knapsack.items import ITEM
from haversack_solver.workspace import Workspace

_FEW_ITEMS = 64
"""Up to this many, the merge sort alone is quicker than the calls that would prepare for it."""
_ITEMS_PER_MISPLACED_TIE = 16
"""With fewer items than this for each tie that is out of order, NumPy sorts the ties too."""
_SLICE = 1 << 19
_KEY_BITS = 63
# Less the bits of 1.0, those of a weight as a float are a number of this length.
_BITS_OF_ONE = 1023 << 52
_WEIGHT_BITS = 58


def sort_bytes(items: int) -> int:
    key_bytes = np.dtype(np.int64).itemsize if items > _FEW_ITEMS else 0
    return items * (ITEM.itemsize + key_bytes)


def sort(items: Array, workspace: Workspace, *, by_ratio: bool) -> None:
    """Sort by falling value per weight if asked, then by rising weight, then by index."""
    spare = workspace.empty(len(items), ITEM)
    if len(items) > _FEW_ITEMS:
        _sort_roughly(items, spare, by_ratio, workspace)
    width = 1
    while width < len(items):
        workspace.check()
        width = _merge_passes(items, spare, width, by_ratio)
    workspace.release(spare)


@helper
def sort_few(items: Array, spare: Array) -> None:
    """Sort by ratio inside a kernel, where nothing can cancel it."""
    # Literals would compile the passes once more.
    width: Any = np.int64(1)
    by_ratio: Any = np.bool_(True)
    while width < len(items):
        width = _merge_passes(items, spare, width, by_ratio)


def warm_up() -> None:
    """Sort enough items of one ratio, in the wrong order, to run every kernel."""
    items = np.array([(size, size, 0) for size in range(2 * _FEW_ITEMS, 0, -1)], ITEM)
    sort(items, Workspace(), by_ratio=True)


def _sort_roughly(items: Array, spare: Array, by_ratio: bool, workspace: Workspace) -> None:
    keys = workspace.empty(len(items), np.int64)
    floats, place_bits = keys.view(np.float64), len(items).bit_length()
    _make_keys(items, by_ratio, place_bits, floats, keys, spare)
    misplaced = _sort_by_keys(spare, keys, place_bits, items, workspace)
    if by_ratio and misplaced * _ITEMS_PER_MISPLACED_TIE > len(items):
        _make_keys_for_ties(items, place_bits, floats, keys, spare)
        _sort_by_keys(spare, keys, place_bits, items, workspace)
    workspace.release(keys)


def _sort_by_keys(
    source: Array, keys: Array, place_bits: int, target: Array, workspace: Workspace
) -> int:
    """Returns how many items follow a heavier one with the same rounded key."""
    workspace.check()
    keys.sort()
    misplaced = 0
    for start in range(0, len(keys), _SLICE):
        workspace.check()
        misplaced += _fetch(source, keys, place_bits, target, start, min(start + _SLICE, len(keys)))
    return misplaced


@kernel
def _make_keys(
    items: Array, by_ratio: bool, place_bits: int, floats: Array, keys: Array, copy: Array
) -> None:
    """Positive floats sort like their bits. The lowest bits give way to the item's place."""
    for i in range(len(items)):
        floats[i] = items[i].weight / (items[i].value if by_ratio else 1)
        keys[i] = keys[i] >> place_bits << place_bits | i
        copy[i] = items[i]


@kernel
def _make_keys_for_ties(
    items: Array, place_bits: int, floats: Array, keys: Array, copy: Array
) -> None:
    """Replace each sorted key by the rank of its ratio, then the rounded weight, then the place."""
    weight_bits = _KEY_BITS - 2 * place_bits
    rank, previous = 0, keys[0] >> place_bits
    for i in range(len(items)):
        ratio = keys[i] >> place_bits
        rank, previous = rank + int(ratio != previous), ratio
        floats[i] = items[i].weight
        weight = (keys[i] - _BITS_OF_ONE) >> (_WEIGHT_BITS - weight_bits)
        keys[i] = (rank << weight_bits | weight) << place_bits | i
        copy[i] = items[i]


@kernel
def _fetch(source: Array, keys: Array, place_bits: int, target: Array, start: int, end: int) -> int:
    misplaced, last_key, last_weight = 0, -1, 0
    for i in range(start, end):
        key, item = keys[i] >> place_bits, source[keys[i] & ((1 << place_bits) - 1)]
        misplaced += int((key == last_key) & (item.weight < last_weight))
        last_key, last_weight = key, item.weight
        target[i] = item
    return misplaced


@kernel
def _merge_passes(items: Array, spare: Array, width: int, by_ratio: bool) -> int:
    """Given sorted runs of `width` items, lengthen them for a while. Returns the new width."""
    work = 0
    while width < len(items) and work < _SLICE:
        for middle in range(width, len(items), 2 * width):
            work += 1
            if _precedes(items[middle], items[middle - 1], by_ratio):
                work += _merge(items[middle - width : middle + width], width, spare, by_ratio)
        width *= 2
    return width


@helper
def _merge(items: Array, middle: int, spare: Array, by_ratio: bool) -> int:
    """Merge the runs on either side of `middle`, moving only their overlap. Returns its length."""
    first = middle
    while first > 0 and _precedes(items[middle], items[first - 1], by_ratio):
        first -= 1
        spare[first] = items[first]
    left, right, out = first, middle, first
    while left < middle:
        if right < len(items) and _precedes(items[right], spare[left], by_ratio):
            items[out] = items[right]
            right += 1
        else:
            items[out] = spare[left]
            left += 1
        out += 1
    return out - first


@helper
def _precedes(a: Record, b: Record, by_ratio: bool) -> bool:
    if by_ratio and product_less(b.value, a.weight, a.value, b.weight):
        return True
    if by_ratio and product_less(a.value, b.weight, b.value, a.weight):
        return False
    return bool(a.weight < b.weight if a.weight != b.weight else a.index < b.index)
