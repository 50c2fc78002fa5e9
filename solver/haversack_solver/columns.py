"""Lists of integers from a caller, as checked arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from haversack_solver.errors import InvalidProblem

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


def require(name: str, holds: NDArray[np.bool_], complaint: str) -> None:
    if not holds.all():
        raise InvalidProblem(f"{name}[{int(holds.argmin())}] {complaint}")
