"""The stack of dispatch modes, and what an operator's schema says about its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from haversack.pytorch.compat import dynamo, nodes, patches, patching

_C: Any = torch._C
# PyTorch's own modes, for fake tensors and tracing, lie at the bottom of the stack by these keys.
_INFRA_KEYS = tuple(_C._TorchDispatchModeKey.__members__.values())
_count_modes = _C._len_torch_dispatch_stack
_is_included = _C._dispatch_tls_is_dispatch_key_included
_PYTHON_KEY = _C.DispatchKey.Python
_ABOVE_MODES = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(
    _C.DispatchKey.ADInplaceOrView
)
# Some releases, such as 2.11, assert that this key has run before a mode or a subclass is called.
_ABOVE_MODES = _ABOVE_MODES.remove(_C.DispatchKey.PythonTLSSnapshot)
# Part of the error for a Python number in a tensor's place: see `_with_tensors`.
_REFUSED_NUMBER = "Expected a value of type 'Tensor'"
_NUMBER_DTYPES = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}

DispatchMode = TorchDispatchMode

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class HandlerMode(TorchDispatchMode):
    """Gives `handle` each operator on plain tensors, other than those in `skipped`.

    It stays below the script's own modes. So it sees the operators that really run, and the script
    may enter and leave its modes while this one is on.
    """

    supports_higher_order_operators = True

    def __init__(self, handle: Handler, skipped: set[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle
        self._skipped = skipped
        self.on_error: Callable[[RuntimeError], None] = lambda _: None
        """Hears of each error that an operator ends with, while its arguments are alive."""
        skipped.add(torch.ops.aten.detach.default)  # It arrives with `Tensor` among its types.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `untraced` does the same, without a wrapper around each operator.

    @dynamo.untraced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if func in self._skipped or (_count_modes() and is_faked()):
                return func(*args, **kwargs) if kwargs else func(*args)
            if types and not nodes.is_higher_order(func):
                return NotImplemented  # The subclass runs, and its own operators come here.
            return self._handle(func, args, kwargs or {})
        except RuntimeError as error:
            mended = _with_tensors(func, args) if _REFUSED_NUMBER in str(error) else args
            if mended is args:
                self.on_error(error)
                raise
        return self.__torch_dispatch__(func, types, mended, kwargs)

    def is_on(self) -> bool:
        """Whether this thread has the mode. It has not while the mode handles an operator."""
        return any(_C._get_dispatch_stack_at(place) is self for place in range(_count_modes()))

    def turn_on(self) -> None:
        """Put the mode on this thread's stack, below the script's own modes."""
        _patch_to_repair_flag()
        above = _pop_modes()
        _push_modes([*(mode for mode in above if mode is not self), self])

    def turn_off(self) -> None:
        """Take the mode off this thread's stack, wherever it lies."""
        _push_modes([mode for mode in _pop_modes() if mode is not self])


class WithoutModes:
    """A context in which no mode sees an operator."""

    def __enter__(self) -> None:
        self._modes = _pop_modes() if _count_modes() else []

    def __exit__(self, *_: object) -> None:
        _push_modes(self._modes)


class BelowAutograd:
    """Runs operators as a dispatch mode sees them: with no autograd, autocast or torch function."""

    def __enter__(self) -> None:
        self._keys = torch._C._ExcludeDispatchKeyGuard(_ABOVE_MODES)
        self._functions = torch._C.DisableTorchFunction()
        self._keys.__enter__()
        self._functions.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._functions.__exit__(*error)
        self._keys.__exit__(*error)


class BelowModes(BelowAutograd):
    """Runs operators on plain tensors, where no dispatch mode sees them either."""

    def __enter__(self) -> None:
        super().__enter__()
        self._dispatch = torch._C._DisableTorchDispatch()
        self._dispatch.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._dispatch.__exit__(*error)
        super().__exit__(*error)


def without_torch_functions() -> AbstractContextManager[None]:
    """A context in which no `__torch_function__` runs, of a subclass or of a mode."""
    return torch._C.DisableTorchFunction()


def new_fake_mode() -> FakeTensorMode:
    """A fake tensor mode that shares nothing with the compilation's."""
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)


@contextmanager
def only_mode(mode: AbstractContextManager[Any]) -> Iterator[None]:
    """A context with this mode and no other, and without gradients."""
    with unset_fake_temporarily(), _disable_current_modes(), mode, torch.no_grad():
        yield


def running_operator() -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The operator that a `HandlerMode` is handling on this thread, with its args and kwargs."""
    for frame in patching.callers():
        if frame.f_code is HandlerMode.__torch_dispatch__.__code__:
            given = frame.f_locals
            if type(given) is dict:  # Before Python 3.13 it is a copy, which the frame keeps.
                given.pop("error", None)  # That would be a cycle, and hold the script's tensors.
            return given["func"], given["args"], given["kwargs"] or {}
    return None


def is_faked() -> bool:
    """Whether this thread traces operators, or runs them on fake tensors."""
    return any(_C._get_dispatch_mode(key) is not None for key in _INFRA_KEYS)


def is_transformed() -> bool:
    """Whether a tracer or a transform of `torch.func` is active."""
    return bool(is_faked() or _C._are_functorch_transforms_active() or _C._get_tracing_state())


def is_in_custom_function() -> bool:
    """Whether the forward method of an `autograd.Function` is running, unlike under `no_grad`."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def current_stream(device: torch.device) -> int:
    """A number that tells a GPU's streams apart. Other devices have only 0."""
    return int(_C._cuda_getCurrentRawStream(device.index)) if device.type == "cuda" else 0


class Argument(NamedTuple):
    """One of an operator's arguments, as its schema has it."""

    position: int
    name: str
    is_written: bool
    default: Any

    def of(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its value in a call."""
        if self.position < len(args):
            return args[self.position]
        return kwargs.get(self.name, self.default)


def arguments_of(operator: Any) -> list[Argument]:
    arguments = [
        Argument(
            position,
            each.name,
            each.alias_info is not None and each.alias_info.is_write,
            each.default_value,
        )
        for position, each in enumerate(operator._schema.arguments)
    ]
    # A collective such as `c10d::allreduce_` writes its first argument, but its schema omits that.
    name = operator._schema.name
    if name.startswith("c10d::") and name.endswith("_"):
        arguments[0] = arguments[0]._replace(is_written=True)
    return arguments


def takes_keyword(operator: Any, name: str) -> bool:
    """Whether it has an argument of this name that can only be given as a keyword."""
    return any(each.name == name and each.kwarg_only for each in operator._schema.arguments)


def call(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator with the arguments that `__torch_dispatch__` was given."""
    try:
        return operator(*args, **kwargs)
    except RuntimeError as error:
        if _REFUSED_NUMBER not in str(error):
            raise
    return operator(*_with_tensors(operator, args), **kwargs)


def _with_tensors(operator: Any, args: Any) -> Any:
    """The arguments with a tensor for each number in a tensor's place, or else `args` itself.

    A mode is given a Python number for a tensor that wraps one, which few operators take back.
    """
    if not nodes.is_operator(operator):
        return args
    mended = []
    for argument, value in zip(operator._schema.arguments, args, strict=False):
        if type(value) in _NUMBER_DTYPES and str(argument.type) == "Tensor":
            value = torch.tensor(value, dtype=_NUMBER_DTYPES[type(value)], device="cpu")
        mended.append(value)
    return tuple(mended) if any(map(is_not, mended, args)) else args


@functools.cache
def _patch_to_repair_flag() -> None:
    """Keep the dispatcher's flag, which says whether any mode is on, true to the stack.

    When `inference_mode` or a compiled function ends, it restores the flag that it began with. A
    mode that came in between would then see nothing, and one that went would make every operator
    fail. The patches stay for good, since a registration may be closed inside either.
    """
    leave_inference_mode = patches.LEAVE_INFERENCE_MODE.stock
    set_frame_callback = patches.SET_FRAME_CALLBACK.stock

    @dynamo.untraced
    def leave(context: Any, *error: Any) -> Any:
        result = leave_inference_mode(context, *error)
        _repair_flag()
        return result

    @dynamo.untraced
    def set_callback(callback: Any) -> Any:
        """This is the last thing that a compiled function does."""
        _repair_flag()
        return set_frame_callback(callback)

    patches.LEAVE_INFERENCE_MODE.for_good(leave)
    patches.SET_FRAME_CALLBACK.for_good(set_callback)


@dynamo.untraced
def _repair_flag() -> None:
    if torch.compiler.is_compiling() or _is_included(_PYTHON_KEY) == bool(_count_modes()):
        return
    if not is_faked():
        # PyTorch sets the flag anew whenever the stack becomes empty, or stops being so.
        modes = _pop_modes()
        _push_modes([TorchDispatchMode()])
        _pop_modes()
        _push_modes(modes)


def _pop_modes() -> list[Any]:
    """Take the modes off this thread's stack, and return them from the top down."""
    below = 0
    for key in _INFRA_KEYS:
        if _C._get_dispatch_mode(key) is not None:
            below += 1
    # They are held first, since torch 2.10 frees a mode that only the stack holds as it pops it.
    modes = [_C._get_dispatch_stack_at(place) for place in reversed(range(below, _count_modes()))]
    for _ in modes:
        _C._pop_torch_dispatch_stack(None)
    return modes


def _push_modes(modes: list[Any]) -> None:
    for mode in reversed(modes):
        _C._push_on_torch_dispatch_stack(mode)
