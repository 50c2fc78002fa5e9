"""What an operator will allocate and cost, before it runs.

PyTorch's own operators are run on the meta device, once for each set of shapes. A custom operator
may be the script's Python, so it is never run for that: its first call is a guess from its inputs.
What a kernel allocates besides its results is estimated at first, and measured where that can be.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from haversack.pytorch.analysis import pins, scratch
from haversack.pytorch.analysis.calls import OperatorCall
from haversack.pytorch.analysis.prices import Prices
from haversack.pytorch.compat import nodes, tensor_info
from haversack.pytorch.eager.operators import PURE_LIBRARIES

_MAX_ENTRIES = 50_000
_META = torch.device("meta")
# These arguments can change a result's size or type. A float cannot, and may differ in each call.
_KEYED_TYPES = {int, bool, str, type(None), torch.dtype, torch.device, torch.memory_format}
# The exceptions: their floats are a length or a scale.
_SIZED_BY_FLOATS = ("arange", "range", "upsample", "_upsample")
_TAKING_MASKS = ("where", "masked_fill")
_RANDOM_TAG = torch.Tag.nondeterministic_seeded


class Footprint(NamedTuple):
    device: torch.device
    result_bytes: int
    """What the results newly allocate."""
    scratch_bytes: int
    """An estimate of what the kernel allocates besides, while it runs."""
    cost: int
    """In picoseconds."""
    flops: int
    makes_discrete_choice: bool
    """Whether it makes indices or a mask from floats, which a replay might round differently."""
    is_library: bool = False
    """Whether it is a matmul, a convolution, attention or a recurrent layer."""


class OwnOperator:
    """A function of Haversack's that is recorded like an operator, and knows its footprint."""

    footprint: Footprint

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError


class FootprintCache:
    """Remembers the footprint of each operator, for each set of shapes."""

    def __init__(self) -> None:
        self._known: dict[Any, Footprint] = {}
        self._new_key: Any = None
        self._is_guess = False
        """Whether the latest new prediction could not be run on the meta device."""

    @property
    def is_new(self) -> bool:
        """Whether the latest prediction was the first of its kind, and awaits `correct`."""
        return self._new_key is not None

    def forget_latest(self) -> None:
        """No `correct` will follow, as when the call has failed."""
        self._new_key = None

    def predict(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Footprint:
        """For a call that is about to run."""
        if isinstance(operator, OwnOperator):
            self._new_key = None
            return operator.footprint
        key: tuple[Any, ...] = operator, _key(args), _key(kwargs.values())
        if nodes.is_operator(operator) and operator.__name__.startswith(_SIZED_BY_FLOATS):
            key += (repr([each for each in args if not isinstance(each, Tensor)]),)
        known = self._known.get(key)
        if known is not None:
            self._new_key = None
            return known
        self._new_key = key
        self._is_guess = False
        device = device_of(args, kwargs)
        if getattr(operator, "namespace", None) == "aten":
            # An operator has no meta kernel if its result's size depends on data.
            with contextlib.suppress(Exception):
                return _footprint(on_meta(operator, args, kwargs), device)
        self._is_guess = True
        largest = max(map(spanned_bytes, _tensors((args, kwargs))), default=0)
        return Footprint(
            device, largest, largest, Prices.on(device).launch, 0, makes_discrete_choice=False
        )

    def correct(
        self, predicted: Footprint, call: OperatorCall, scratch_bytes: int | None
    ) -> Footprint:
        """After a call that `is_new`, with the scratch memory that was measured, if any."""
        footprint = _footprint(call, predicted.device) if self._is_guess else predicted
        # In its first call at each size, cuDNN's benchmark takes all the memory that it can get.
        is_benchmark = "conv" in call.name and torch.backends.cudnn.benchmark
        if scratch_bytes is not None and not is_benchmark:
            footprint = footprint._replace(scratch_bytes=scratch_bytes)
        elif self._is_guess:
            footprint = footprint._replace(scratch_bytes=footprint.result_bytes)
        if len(self._known) >= _MAX_ENTRIES:
            self._known.clear()
        self._known[self._new_key] = footprint
        self._new_key = None
        return footprint


def of_launch(arguments: dict[str, Any], written: Iterable[str]) -> Footprint:
    """For a Triton kernel, which allocates nothing. It is taken to do little arithmetic."""
    device = device_of((), arguments)
    prices = Prices.on(device)
    moved_bytes = sum(map(spanned_bytes, _tensors(arguments)))
    results = _tensors([arguments[name] for name in written])
    makes_discrete_choice = not all(each.is_floating_point() for each in results)
    return Footprint(
        device, 0, 0, prices.launch + prices.of_bytes(moved_bytes), 0, makes_discrete_choice
    )


def device_of(args: Any, kwargs: dict[str, Any]) -> torch.device:
    """Where a call's results will be."""
    device = kwargs.get("device")
    if not isinstance(device, torch.device):
        devices = (each.device for each in nodes.tensors_in((args, kwargs)) if not each.is_cpu)
        device = next(devices, torch.device("cpu"))
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _key(values: Iterable[Any]) -> tuple[Any, ...]:
    """What of some arguments can change a footprint."""
    parts: list[Any] = []
    for each in values:
        kind = type(each)
        if kind in _KEYED_TYPES:
            parts.append(each)
        elif isinstance(each, Tensor) and _is_dense(each):
            parts.append((each.shape, each.stride(), each.dtype, each.device))
        elif kind is list or kind is tuple:
            parts.append(_key(each))
        else:
            parts.append(kind)
    return tuple(parts)


def on_meta(operator: Any, args: Any, kwargs: dict[str, Any]) -> OperatorCall:
    """Run the operator on the meta device, which gives its results' shapes and takes no memory."""

    def converted(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
        return None if isinstance(value, torch.Generator) else value

    args, kwargs = nodes.tree_map(converted, (args, kwargs))
    if "device" in nodes.by_name(operator, args, kwargs):
        kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
        kwargs["device"] = _META
    return OperatorCall(operator, args, kwargs, operator(*args, **kwargs))


def _footprint(call: OperatorCall, device: torch.device) -> Footprint:
    operands = _tensors(call.operands)
    results = _tensors(call.result)
    given = {id(each) for each in operands}
    made = [each for each in results if id(each) not in given]
    result_bytes = sum(scratch.round_to_block(spanned_bytes(each), device) for each in made)
    prices = Prices.on(device)
    moved_bytes = sum(map(spanned_bytes, operands)) + sum(map(spanned_bytes, results))
    if "empty" in call.name:
        moved_bytes = 0
    if len(operands) < len(call.operands):  # A sparse or nested tensor has no plain shape.
        return Footprint(
            device, result_bytes, 0, prices.of_bytes(moved_bytes), 0, makes_discrete_choice=False
        )
    flops = call.flops or _quantized_flops(call, operands, results)
    cost = prices.of_kernel(call, flops, moved_bytes)
    if results and _RANDOM_TAG in getattr(call.operator, "tags", ()) and not call.is_attention:
        cost += results[0].numel() * prices.random_number
    temporary = _scratch_bytes(call, device, result_bytes)
    is_recurrent = call.is_builtin and "rnn" in call.name
    if is_recurrent:
        cost += prices.of_flops(_recurrent_flops(operands), operands[0].element_size(), False)
    # A recurrent layer returns a tensor of bytes, but that is a workspace and no mask.
    makes_discrete_choice = pins.makes_discrete_choice(call) and not is_recurrent
    is_library = call.is_library or is_recurrent
    return Footprint(
        device, result_bytes, temporary, cost, flops, makes_discrete_choice, is_library
    )


def _quantized_flops(call: OperatorCall, operands: list[Tensor], results: list[Tensor]) -> int:
    """The flops of a matmul with packed weights, for which its library has no formula."""
    is_known = getattr(call.operator, "namespace", None) in PURE_LIBRARIES
    if is_known and results and call.name.endswith(("gemm_4bit", "scaled_mm", "matmul")):
        return 2 * results[0].numel() * operands[0].shape[-1]
    return 0


def _recurrent_flops(operands: list[Tensor]) -> int:
    """Each row of the input is multiplied by each matrix of weights."""
    rows = operands[0].numel() // max(operands[0].shape[-1], 1)
    return 2 * rows * sum(each.numel() for each in operands[1:] if each.dim() == 2)


def _scratch_bytes(call: OperatorCall, device: torch.device, result_bytes: int) -> int:
    if not (call.is_builtin and nodes.is_operator(call.operator) and call.operands):
        return 0
    if device.type != "cpu":
        return scratch.accelerator_scratch_bytes(call) + _copies_of_operands(
            call, converts_types=False
        )
    if "conv" in call.name:
        # Its operands and its result are all reordered into blocks.
        return sum(map(spanned_bytes, call.operands)) + result_bytes
    if call.is_matmul and call.result.element_size() < 4:
        return 2 * result_bytes  # The sums are in float32.
    return _copies_of_operands(call, converts_types=True)


def _copies_of_operands(call: OperatorCall, converts_types: bool) -> int:
    """A CPU converts operands to the result's type, and most kernels make them contiguous."""
    results = _tensors(call.result)
    if not results:
        return 0
    if torch.Tag.pointwise in call.operator.tags:
        dtype = results[0].dtype
        types = (dtype, torch.bool) if call.name.startswith(_TAKING_MASKS) else (dtype,)
        if dtype is torch.bool or not converts_types:
            return 0
        other = [each for each in call.operands if each.dtype not in types]
        return sum(each.numel() * dtype.itemsize for each in other)
    if call.is_matmul:
        copied = [each for each in call.operands if each.dim() > 1 and 1 not in each.stride()[-2:]]
    elif "softmax" in call.name or "norm" in call.name:
        copied = [each for each in call.operands if not each.is_contiguous()]
    else:
        copied = []
    return sum(each.numel() * each.element_size() for each in copied)


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in nodes.tensors_in(value) if _is_dense(each)]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def spanned_bytes(tensor: Tensor) -> int:
    """What its elements span, so that a broadcast is not counted in full."""
    return min(tensor_info.spanned_elements(tensor), tensor.numel()) * tensor.element_size()
