"""Lists of integers from a caller, as checked arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haversack_solver.errors import InvalidProblem, LimitExceeded

Column = NDArray[np.int64]


def column(name: str, values: Any, signed: bool = False) -> Column:
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
        raise InvalidProblem(f"{name} must be a list of 64-bit integers")
    checked = array.astype(np.int64)
    if not signed:
        require(name, checked >= 0, "is negative")
    checked.setflags(write=False)
    return checked


def check_lengths(
    owner: object, groups: Mapping[str, Sequence[str]], limits: Mapping[str, int]
) -> None:
    """Each kind of entry has a limit, and a group of the owner's columns that are equally long."""
    for entry, (first, *others) in groups.items():
        count, limit = len(getattr(owner, first)), limits[entry]
        if count > limit:
            raise LimitExceeded(f"{first} has {count} {entry}s, and the limit is {limit}")
        for name in others:
            if (length := len(getattr(owner, name))) != count:
                raise InvalidProblem(f"{first} has {count} entries, but {name} has {length}")


def require(name: str, holds: NDArray[np.bool_], complaint: str) -> None:
    if not holds.all():
        raise InvalidProblem(f"{name}[{int(holds.argmin())}] {complaint}")
