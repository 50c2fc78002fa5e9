"""A validated knapsack problem, in the caller's own units.

Every way into the solver passes through `Problem.of`, so nothing later checks its input again.
Building a problem from the fields of another gives the same problem.
"""

import array as stdlib_array
import math
import numbers
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haversack_solver.errors import InvalidProblem, LimitExceeded

METHODS = ("auto", "hirschberg")
MAX_ITEMS = 2_000_000
MAX_TOTAL = 2**62
"""The most that integer `memory`, or integer `runtime`, may add up to."""
MAX_FLOAT_TOTAL = 1e308
"""The same for floats. It leaves room to round a bound up without reaching infinity."""
DEFAULT_EFFORT = 5_000_000_000
"""A unit of effort is one search state visited, which takes about 10 ns. The default keeps the
hardest published problems to about a minute."""
MAX_EFFORT = 1_000_000_000_000
DEFAULT_SCALE = 10_000
"""Cells per unit of float memory under `hirschberg`, as in PyTorch."""
TOLERANCE = 1e-9
"""The share by which a plan over floats may pass the budget, or fall short of the optimum."""
FEW_ITEMS = 64
"""Python adds up this many integers in less time than NumPy takes to start."""

INT64_MAX = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Problem:
    """Items, a budget and the options that can change the plan. Build one with `Problem.of`."""

    memory: NDArray[Any]
    """Each item's size: a read-only int64 or float64 array."""
    runtime: NDArray[Any]
    """What saving each item is worth: a read-only int64 or float64 array."""
    budget: int | float
    method: str
    effort: int | None
    scale: int | None

    @classmethod
    def of(
        cls,
        memory: Any,
        runtime: Any,
        budget: Any,
        *,
        method: str = "auto",
        effort: int | None = None,
        scale: int | None = None,
    ) -> "Problem":
        """Copy and check the arguments. Raises `InvalidProblem` or `LimitExceeded`."""
        if not isinstance(method, str) or method not in METHODS:
            raise InvalidProblem(f"method must be 'auto' or 'hirschberg', not {method!r:.40}")
        if effort is not None:
            effort = _option("effort", effort, least=0)
            if effort > MAX_EFFORT:
                raise LimitExceeded(f"effort is past the limit of {MAX_EFFORT}")
        if scale is not None:
            scale = _option("scale", scale, least=1)
            if scale > INT64_MAX:
                raise InvalidProblem("scale does not fit in 64 bits")
        sizes, gains = _column("memory", memory), _column("runtime", runtime)
        if len(sizes) != len(gains):
            raise InvalidProblem(f"memory has {len(sizes)} items, but runtime has {len(gains)}")
        return cls(sizes, gains, _budget(budget, sizes), str(method), effort, scale)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Problem) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        columns = [(column.dtype.kind, column.tobytes()) for column in (self.memory, self.runtime)]
        return (*columns, self.budget, self.method, self.effort, self.scale)


def _option(field: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidProblem(f"{field} must be an integer, not {type(value).__name__}")
    if int(value) < least:
        raise InvalidProblem(f"{field} must be at least {least}")
    return int(value)


def _budget(value: Any, memory: NDArray[Any]) -> int | float:
    budget = _number("budget", value)
    if isinstance(budget, float) or budget <= INT64_MAX:
        return budget
    # Integer sizes all fit in the clamped budget. Float sizes can add up to more than that.
    return INT64_MAX if memory.dtype.kind == "i" else float(min(budget, MAX_FLOAT_TOTAL))


def _number(name: str, value: Any) -> int | float:
    """One finite, non-negative Python number."""
    if type(value) is not int and type(value) is not float:
        value = _plain(name, value)
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidProblem(f"{name} is {'NaN' if math.isnan(value) else 'infinite'}")
    if value < 0:
        raise InvalidProblem(f"{name} is negative")
    number: int | float = value + 0  # Turns -0.0 into 0.0, so that equal problems look alike.
    return number


def _plain(name: str, value: Any) -> int | float:
    try:
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, numbers.Real | Decimal):
            return float(value)
    except (ArithmeticError, RuntimeError, ValueError) as error:
        raise InvalidProblem(f"{name} cannot be read as a number: {error}") from None
    raise InvalidProblem(f"{name} must be a number, not {type(value).__name__}")


def _column(field: str, values: Any) -> NDArray[Any]:
    if (array := _plain_integers(values)) is not None:
        return array
    array = _array(field, values)
    if len(array) == 0:
        array = np.empty(0, np.int64)
    elif array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            array = np.add(array, 0.0, dtype=np.float64)  # A copy without -0.0.
        _check_range(field, array, MAX_FLOAT_TOTAL)
    else:
        _check_range(field, array, MAX_TOTAL)
        array = array.astype(np.int64)
    array.setflags(write=False)
    return array


def _plain_integers(values: Any) -> NDArray[Any] | None:
    """A list of integers that are well within the limits, read four times as fast as NumPy does.

    For anything else it returns None, and the general way reads it or names the fault.
    """
    if type(values) not in (list, tuple) or not 0 < len(values) <= MAX_ITEMS:
        return None
    try:
        unsigned = stdlib_array.array("Q", values)
    except (OverflowError, RuntimeError, TypeError, ValueError):
        return None
    if len(unsigned) <= FEW_ITEMS:
        return np.frombuffer(unsigned.tobytes(), np.int64) if sum(unsigned) <= MAX_TOTAL else None
    column = np.frombuffer(unsigned, np.uint64)
    if unsigned[column.argmax()] * len(unsigned) > MAX_TOTAL:
        return None
    column.setflags(write=False)
    return column.view(np.int64)


def _array(field: str, values: Any) -> NDArray[Any]:
    """A flat array of integers or floats, which may still share the caller's memory."""
    if hasattr(values, "detach"):
        values = _tensor(field, values)
    if isinstance(values, np.ndarray):
        flat = values.ndim == 1
    else:
        flat = hasattr(values, "__len__") and hasattr(values, "__getitem__")
    if not flat or isinstance(values, str | bytes | dict):
        raise InvalidProblem(f"{field} must be a one-dimensional sequence of numbers")
    if len(values) > MAX_ITEMS:
        raise LimitExceeded(f"{field} has {len(values)} items, and the limit is {MAX_ITEMS}")
    try:
        array = np.asarray(values)
    except (RuntimeError, TypeError, ValueError):
        return _item_by_item(field, values)
    kind = array.dtype.kind
    if array.ndim != 1 or kind not in "biuf":
        return _item_by_item(field, values)
    # NumPy reads [1, 2**63] as floats, which would round what the caller gave exactly.
    if kind == "f" and array is not values and len(array) and array.max() >= 2.0**53:
        return _item_by_item(field, values)
    return array


def _tensor(field: str, tensor: Any) -> Any:
    try:
        tensor = tensor.detach()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    except (RuntimeError, TypeError) as error:
        raise InvalidProblem(f"{field} must be a dense CPU tensor: {error}") from None


def _item_by_item(field: str, values: Any) -> NDArray[Any]:
    """The slow way, for what NumPy cannot read by itself."""
    items = [_number(f"{field}[{index}]", value) for index, value in enumerate(values)]
    integers = all(isinstance(item, int) for item in items)
    limit = MAX_TOTAL if integers else MAX_FLOAT_TOTAL
    for index, item in enumerate(items):
        if item > limit:
            raise _past_total(field, index, limit)
    return np.array(items, np.int64 if integers else np.float64)


def _check_range(field: str, array: NDArray[Any], limit: int | float) -> None:
    # argmin and argmax stop at a NaN, and cost a fraction of min and max on a short array.
    least, most = array[array.argmin()].item(), array[array.argmax()].item()
    if not (least >= 0 and most < math.inf):
        index = int(np.argmin(np.isfinite(array) & (array >= 0)))
        _number(f"{field}[{index}]", array[index])
    if most * len(array) <= limit:
        return
    if isinstance(limit, int):
        # Clipped, the running total passes the limit before it can wrap.
        clipped = np.minimum(array.astype(np.uint64), np.uint64(limit + 1))
        past = np.cumsum(clipped) > np.uint64(limit)
    else:
        with np.errstate(over="ignore"):
            past = np.cumsum(array) > limit
    if past.any():
        raise _past_total(field, int(past.argmax()), limit)


def _past_total(field: str, index: int, limit: int | float) -> InvalidProblem:
    shown = "2**62" if limit == MAX_TOTAL else limit
    return InvalidProblem(f"{field}[{index}] takes the total of {field} past the limit of {shown}")
