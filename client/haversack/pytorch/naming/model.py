"""The paths of a process's modules, and its weights, gradients and optimizer state by name."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from haversack.pytorch.compat import dispatch, modules, nodes, storages, tensor_info
from haversack.pytorch.eager.recorder import ZERO_3_MARK
from haversack.pytorch.eager.values import Label
from haversack.pytorch.instances import instances_of
from haversack.step.findings import Model
from haversack.step.interfaces import Inventory
from haversack.tensors import GRADIENT, OPTIMIZER_STATE, WEIGHT, NamedTensor, largest

# Logits and an MLP's inner tensors are at least this many times as wide as what they come from.
_WIDENING = 2
# Sharded weights are of these types, under FSDP2 and the first FSDP.
_SHARDED_TYPES = ("DTensor", "FlatParameter")


class Models:
    """The modules and optimizers that exist. It holds them, so keep it only for one look."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        found = instances_of(nn.Module, Optimizer)
        self._optimizers = [each for each in found if isinstance(each, Optimizer)]
        self._paths: dict[int, str] = {}
        self._parameters: dict[int, tuple[str, Tensor]] = {}
        self._ends: list[tuple[nn.Module, Tensor]] = []
        """The first and the last matrix of each model, with their modules."""
        roots = _roots([each for each in found if isinstance(each, nn.Module)])
        for root in roots:
            self._add(root)
        self._parameter_shapes = {parameter.shape for _, parameter in self._parameters.values()}
        self.identities: set[int] = set()
        """Those of the storages of weights, gradients and state, once `describe` has run."""

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for _, parameter in self._parameters.values()]

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers)

    def path(self, reference: weakref.ref[nn.Module] | None) -> str:
        module = None if reference is None else reference()
        return "" if module is None else self._paths.get(id(module), type(module).__name__)

    def name(self, label: Label | None, nbytes: int) -> NamedTensor:
        if label is None:
            return NamedTensor("", "", None, "", nbytes)
        path = self.path(label.module)
        dtype = str(label.dtype).removeprefix("torch.")
        return NamedTensor(path, operator_name(label.operator), tuple(label.shape), dtype, nbytes)

    def describe(self, inventory: Inventory) -> Model:
        """The parameters, gradients and optimizer state by name, and what advice depends on."""
        tensors = largest(self._model_tensors(), rows=None)
        total_bytes = inventory.model_bytes + inventory.gradient_bytes + inventory.state_bytes
        has_state = any(each.operator == OPTIMIZER_STATE for each in tensors)
        is_sharded = any(_is_sharded(parameter) for _, parameter in self._parameters.values())
        groups = [
            group for each in self._optimizers for group in vars(each).get("param_groups", ())
        ]
        could_fuse = any("fused" in group and not group["fused"] for group in groups)
        head_widths, mlp_widths = self._widths()
        return Model(
            tensors,
            total_bytes,
            has_state or inventory.state_bytes > 0,
            is_sharded,
            could_fuse,
            head_widths,
            mlp_widths,
        )

    def _add(self, root: nn.Module) -> None:
        matrices = []
        for path, module in modules.walk(root):
            path = self._paths.setdefault(id(module), path or type(module).__name__)
            for parameter in modules.own_parameters(module):
                if not is_lazy(parameter) and tensor_info.is_real(parameter):
                    self._parameters.setdefault(id(parameter), (path, parameter))
                    if parameter.dim() == 2:
                        matrices.append((module, parameter))
        self._ends += matrices[:1] + matrices[-1:]

    def _model_tensors(self) -> Iterator[NamedTensor]:
        for path, parameter in self._parameters.values():
            yield from self._name_new(path, WEIGHT, [parameter])
            if parameter.is_leaf and parameter.grad is not None:
                yield from self._name_new(path, GRADIENT, [parameter.grad])
        for optimizer in self._optimizers:
            for parameter, state in list(vars(optimizer).get("state", {}).items()):
                path, _ = self._parameters.get(id(parameter), ("", None))
                yield from self._name_new(path, OPTIMIZER_STATE, nodes.tensors_in(state))

    def _name_new(self, path: str, role: str, tensors: Iterable[Tensor]) -> Iterator[NamedTensor]:
        """Name those whose storages are not named yet.

        A sharded tensor has its whole shape, and the bytes of this rank's part.
        """
        for tensor in tensors:
            found = {
                storages.identity(each): each
                for each in tensor_info.storages_of(tensor, self._device)
            }
            nbytes = sum(each.nbytes() for key, each in found.items() if key not in self.identities)
            self.identities.update(found)
            if nbytes:
                dtype = str(tensor.dtype).removeprefix("torch.")
                yield NamedTensor(path, role, tuple(tensor.shape), dtype, nbytes)

    def _widths(self) -> tuple[frozenset[int], frozenset[int]]:
        """The widths of heads, and the inner widths of MLPs.

        An MLP has a matrix that widens and one that narrows again, like [8192, 2048] and
        [2048, 8192]. A vocabulary lies at an end of the model, and nothing narrows it.
        """
        shapes = {(shape[0], shape[1]) for shape in self._parameter_shapes if len(shape) == 2}
        wide = {max(shape) for shape in shapes if max(shape) >= _WIDENING * min(shape)}
        wide -= {min(shape) for shape in shapes}
        inner = {max(shape) for shape in shapes if shape[::-1] in shapes} & wide
        end_widths = {max(parameter.shape) for _, parameter in self._ends}
        vocabularies = {
            parameter.shape[0]
            for module, parameter in self._ends
            if isinstance(module, nn.Embedding)
        }
        heads = (end_widths & (wide - inner)) | (vocabularies & wide)
        return frozenset(heads), frozenset(inner - heads)


def names_of(
    labels: list[Label | None], sizes: list[int], device: torch.device
) -> list[NamedTensor]:
    """A name for each label, with the bytes that `sizes` has in the same place."""
    with dispatch.without_torch_functions():
        return list(map(Models(device).name, labels, sizes))


def operator_name(operator: Any) -> str:
    """`aten.add.Tensor` is `add`, and a Triton launch has its kernel's name."""
    if isinstance(operator, str):
        return operator
    operator = getattr(operator, "overloadpacket", None) or getattr(operator, "kernel", operator)
    return str(getattr(operator, "__name__", ""))


def _roots(found: list[nn.Module]) -> list[nn.Module]:
    """The modules that lie in no other, from the largest down."""
    children = {id(child) for each in found for _, child in modules.own_children(each)}
    roots = [each for each in found if id(each) not in children]
    return sorted(roots, key=lambda root: len(modules.walk(root)), reverse=True)


def _is_sharded(parameter: Tensor) -> bool:
    return type(parameter).__name__ in _SHARDED_TYPES or ZERO_3_MARK in vars(parameter)
