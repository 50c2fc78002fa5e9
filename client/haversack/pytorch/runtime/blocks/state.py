"""The Python state that a block's code can reach, as it was before the block ran.

A second run sees that state again, and whatever it changes is undone. So a counter counts once, a
list is appended to once, and batch norm's statistics move once. The search starts at modules and
functions, and follows attributes, closures and the globals that the code names, its own or those of
an import. It stops at PyTorch's and Python's own objects, such as FSDP's state or a logger.
"""

from __future__ import annotations

import enum
import functools
import inspect
import io
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from haversack.pytorch.compat import modules, runtime
from haversack.pytorch.runtime.blocks import ambient

# The steps from a module or a hook to a value, as in `self.config.limits["low"]`.
_MOST_DEPTH = 5
# The steps to a global that `forward` names. What lies further away, the block may never touch.
_OWN_DEPTH = 2
# A longer container is taken for the script's data. It is restored, and its members are not.
MOST_MEMBERS = 256
_MOST_RESTORED = 100_000
# A tensor up to this size is copied, since batch norm changes its own without a new version.
_MOST_COPIED_BYTES = 1 << 18
_ATOMS = {type(None), bool, int, float, str, bytes, types.ModuleType}
_LIBRARIES = "torch", "triton", "numpy", "haversack"
_CODE = type, types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial
_UNSET = object()


class _Place(NamedTuple):
    """A holder of values, such as a dict or a closure, with ways to read and write them."""

    owner: Any
    read: Callable[[Any], list[Any]]
    write: Callable[[Any, list[Any]], None]


class State:
    """A snapshot of the Python values and small tensors that these modules and roots can reach."""

    def __init__(self, own: Sequence[nn.Module], roots: Iterable[Any] = ()) -> None:
        self._places: list[_Place] = []
        self._was: list[list[Any]] = []
        self._seen = set(map(id, own))
        self.generators: list[Any] = []
        self.tensors: list[Tensor] = []
        """Weights and other large tensors, which are not copied."""
        self._small: list[Tensor] = []
        pending = [value for module in own for value in self._enter_module(module)]
        pending += [*roots, *{type(module) for module in own}]
        self.reads_an_iterator = False
        """Whether the block can reach an iterator, whose position could not be put back."""
        for depth in range(_MOST_DEPTH):
            self.reads_an_iterator |= depth <= _OWN_DEPTH and any(
                map(_is_iterator, {*map(type, pending)})
            )
            pending = [v for each in pending if type(each) not in _ATOMS for v in self._enter(each)]
        self._copies = [each.clone() for each in self._small]
        weights = [each for each in (*self.tensors, *self._small) if isinstance(each, nn.Parameter)]
        self._keep(weights, _read_trained, _write_trained)

    def now(self) -> list[Any]:
        """The current values of all places, to give to `is_same` later."""
        return [value for place in self._places for value in place.read(place.owner)]

    def is_same(self, earlier: list[Any]) -> bool:
        return _is_same(self.now(), earlier)

    def has_changed_a_tensor(self) -> bool:
        """Whether a small tensor was changed in place or replaced. This syncs with the device."""
        pairs = (
            zip(was, place.read(place.owner), strict=False)
            for place, was in zip(self._places, self._was, strict=True)
        )
        small = set(map(id, self._small))
        is_replaced = any(a is not b and id(a) in small for each in pairs for a, b in each)
        return is_replaced or any_of(map(differences, self._small, self._copies))

    def let_go_of_graphs(self) -> None:
        """A result that a module has kept would otherwise chain each step's graph to the last."""
        for values in self._was:
            for index, value in enumerate(values):
                if isinstance(value, Tensor) and value.grad_fn is not None:
                    values[index] = value.detach().requires_grad_()
        self.tensors = [each for each in self.tensors if each.grad_fn is None]

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        now = [place.read(place.owner) for place in self._places]
        self._write(self._was)
        try:
            with modules.with_values(self._small, [each.clone() for each in self._copies]):
                yield
        finally:
            self._write(now)

    def go_back(self) -> None:
        """Restore the snapshot, and leave it in place."""
        self._write(self._was)
        for tensor, copy in zip(self._small, self._copies, strict=True):
            tensor.data.copy_(copy)

    def _write(self, contents: list[list[Any]]) -> None:
        for place, values in zip(self._places, contents, strict=True):
            if not _is_same(place.read(place.owner), values):
                place.write(place.owner, values)

    def _keep(self, owner: Any, read: Any, write: Any) -> list[Any]:
        self._places.append(_Place(owner, read, write))
        self._was.append(read(owner))
        return self._was[-1]

    def _enter_module(self, module: nn.Module) -> list[Any]:
        self._keep(vars(module), _read_dict, _write_dict)
        return [*modules.own_attributes(module), *filter(None, modules.tables(module))]

    def _enter(self, value: Any) -> Sequence[Any]:
        """Add a value to the snapshot. Returns the values that it holds, to be visited next."""
        if id(value) in self._seen:
            return ()
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self._note_tensor(value)
        elif isinstance(value, dict | list | set | deque | tuple):
            return self._enter_container(value)
        elif isinstance(value, ambient.GENERATORS):
            self.generators.append(value)
        elif isinstance(value, nn.Module):  # Not a part of the block, such as its owner.
            return self._enter_module(value) if modules.is_plain(value) else ()
        elif isinstance(value, _CODE):
            return self._enter_code(value)
        elif is_scripts_object(value):
            return [vars(value), type(value)] if callable(value) else self._enter(vars(value))
        return ()

    def _note_tensor(self, tensor: Tensor) -> None:
        if runtime.is_ordinary(tensor) and not tensor.requires_grad:
            (self._small if tensor.nbytes <= _MOST_COPIED_BYTES else self.tensors).append(tensor)
        else:
            self.tensors.append(tensor)

    def _enter_container(self, held: Any) -> Sequence[Any]:
        if isinstance(held, dict) and len(held) <= _MOST_RESTORED:
            # A subclass may refuse to be cleared.
            is_plain = is_library(type(held))
            held = self._keep(held, _read_dict, _write_dict) if is_plain else [*held.values()]
        elif not isinstance(held, tuple) and len(held) <= _MOST_RESTORED:
            held = self._keep(held, list, _write_members)
        return held if len(held) <= MOST_MEMBERS else ()

    def _enter_code(self, code: Any) -> Sequence[Any]:
        if isinstance(code, functools.partial):
            return [code.func, *code.args, *code.keywords.values()]
        if isinstance(code, types.MethodType):
            return [code.__func__, code.__self__]
        if isinstance(code, types.BuiltinMethodType):
            return [code.__self__]
        if is_library(code):
            return [vars(code).get("__wrapped__")]
        return self._enter_class(code) if isinstance(code, type) else self._enter_function(code)

    def _enter_class(self, kind: type) -> list[Any]:
        """What a call of an instance names, in the class and in its bases."""
        tables = {base: vars(base) for base in kind.__mro__ if not is_library(base)}
        names, pending = set[str](), {"forward", "__call__"}
        while pending:
            names |= pending
            members = (table[name] for table in tables.values() for name in table.keys() & pending)
            pending = {name for each in members for name in _names_in(_function(each))} - names
        return [
            value.__func__ if isinstance(value, staticmethod | classmethod) else value
            for base, table in tables.items()
            for value in self._keep((base, [*table.keys() & names]), _read_class, _write_class)
        ]

    def _enter_function(self, function: types.FunctionType) -> list[Any]:
        names = _names(function.__code__)

        def named_in(scope: dict[str, Any]) -> list[Any]:
            own = [name for name in names if name in scope]
            return self._keep((scope, own), _read_globals, _write_globals)

        cells = self._keep(function.__closure__ or (), _read_cells, _write_cells)
        values, imports = [*named_in(function.__globals__), *cells], set()
        for value in values:  # It grows, as for `package.module.name`.
            if _is_scripts_import(value) and id(value) not in imports:
                imports.add(id(value))
                values.extend(named_in(vars(value)))
        return values


def differences(one: Tensor, other: Tensor) -> Tensor:
    return (one != other) & (one == one)


def any_of(masks: Iterable[Tensor]) -> bool:
    """Whether any mask has a true element, with only one sync for each device."""
    flags: dict[torch.device, Tensor] = {}
    for mask in masks:
        if mask.device not in flags:
            flags[mask.device] = torch.tensor(False, device=mask.device)
        flags[mask.device].logical_or_(mask.any())
    return any(flags.values())


def is_scripts_object(value: Any) -> bool:
    """Whether its attributes are plain data, of the script or of a library that is not PyTorch."""
    kind = type(value)
    is_own = kind is types.SimpleNamespace or not (is_library(kind) or issubclass(kind, enum.Enum))
    return is_own and not issubclass(kind, type | types.ModuleType) and kind.__dictoffset__ != 0


def is_library(code: Any) -> bool:
    return _is_library_name(code.__module__ or "")


def _is_library_name(name: str) -> bool:
    package = name.partition(".")[0]
    return package in sys.stdlib_module_names or package in _LIBRARIES


def _is_scripts_import(value: Any) -> bool:
    return type(value) is types.ModuleType and not _is_library_name(value.__name__)


def _function(member: Any) -> Any:
    """The function behind a member of a class, without its decorators. None for other members."""
    is_code = isinstance(member, types.FunctionType | staticmethod | classmethod)
    return inspect.unwrap(member) if is_code else None


def _is_iterator(kind: type) -> bool:
    return issubclass(kind, Iterator) and not issubclass(kind, io.IOBase)


def _names_in(function: Any) -> tuple[str, ...]:
    return _names(function.__code__) if isinstance(function, types.FunctionType) else ()


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return (*code.co_names, *(name for each in inner for name in _names(each)))


def _is_same(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _read_dict(owner: dict[Any, Any]) -> list[Any]:
    return [*owner, *owner.values()]


def _write_dict(owner: dict[Any, Any], values: list[Any]) -> None:
    wanted = dict(zip(values, values[len(values) // 2 :], strict=False))
    for key in owner.keys() - wanted.keys():
        del owner[key]
    for key, value in wanted.items():
        owner[key] = value


def _write_members(owner: Any, values: list[Any]) -> None:
    owner.clear()
    (owner.update if isinstance(owner, set) else owner.extend)(values)


def _read_trained(weights: list[Tensor]) -> list[Any]:
    return [weight.requires_grad for weight in weights]


def _write_trained(weights: list[Tensor], values: list[Any]) -> None:
    for weight, value in zip(weights, values, strict=True):
        if weight.requires_grad != value and weight.is_leaf:
            weight.requires_grad = value


def _read_globals(owner: tuple[dict[str, Any], list[str]]) -> list[Any]:
    scope, names = owner
    return [scope.get(name, _UNSET) for name in names]


def _write_globals(owner: tuple[dict[str, Any], list[str]], values: list[Any]) -> None:
    scope, names = owner
    for name, value in zip(names, values, strict=True):
        scope[name] = value
        if value is _UNSET:
            del scope[name]


def _read_class(owner: tuple[type, list[str]]) -> list[Any]:
    return [vars(owner[0])[name] for name in owner[1]]


def _write_class(owner: tuple[type, list[str]], values: list[Any]) -> None:
    for name, value in zip(owner[1], values, strict=True):
        setattr(owner[0], name, value)


def _read_cells(cells: tuple[types.CellType, ...]) -> list[Any]:
    def content(cell: types.CellType) -> Any:
        try:
            return cell.cell_contents
        except ValueError:  # Its variable has no value yet.
            return _UNSET

    return list(map(content, cells))


def _write_cells(cells: tuple[types.CellType, ...], values: list[Any]) -> None:
    for cell, value in zip(cells, values, strict=True):
        cell.cell_contents = value
        if value is _UNSET:
            del cell.cell_contents
