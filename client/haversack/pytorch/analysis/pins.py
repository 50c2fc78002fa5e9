"""The pin rules: which forward operations might give another result if they were recomputed.

Such an operation is **pinned**: every plan saves its result, if the backward pass needs it. Take a
router with noise:

    scores = mm(x, w)             [tokens, experts]  may be recomputed
    noise = randn_like(scores)    [tokens, experts]  pinned: it would draw other numbers
    noisy = scores + noise        [tokens, experts]  may be recomputed, from the saved noise
    _, chosen = topk(noisy, 2)    [tokens, 2]        pinned: a near tie might go the other way

Under a memory budget PyTorch might recompute all four, and the gradients would be silently wrong.
An operation is pinned if it

- draws random numbers (`is_random`),
- is a custom kernel that does not say what it does (`is_undeclared`),
- makes indices or a mask from floats (`makes_discrete_choice`),
- has an ordered effect, such as printing (`_has_ordered_effect`), or
- reads an input that the graph overwrites, such as a running average (`overwritten_storages`).

Nothing inside `torch.utils.checkpoint` is pinned: the user has asked for it to be recomputed, and
PyTorch restores the generator.

To pin another kind of operation:

- In a graph, add a rule to `may_differ`. No plan then recomputes the operation, and `reruns.py`
  never lets its graph be called a second time.
- Uncompiled code asks `makes_discrete_choice` and `is_undeclared` too, so a change to those two
  applies there as well.
"""

from __future__ import annotations

from collections.abc import Iterable
from operator import getitem

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from haversack.pytorch.analysis.calls import OperatorCall
from haversack.pytorch.compat import draws, nodes
from haversack.pytorch.compat.partition import Joint

OFFERED_COPY = "haversack_offered_copy"
"""A key of `node.meta`: the node copies what the job might change, and runs only if it is saved."""
STORAGELESS = "haversack_storageless"
"""A key of `node.meta`: this incoming gradient takes no memory, if the loss ignores its result."""
DROPOUT_ARGUMENTS = ("dropout_p", "dropout", "p_dropout")
"""The names that kernels give to their probability of dropout."""

_RECOMPUTE_TAGS = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
# The last two stand for `x.data = y`, in older and in newer releases of torch.
_WRITES = {"aten.copy_.default", "aten.set_.source_Tensor", "aten.shallow_copy_data_.default"}


def is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def must_recompute(node: fx.Node) -> bool:
    """Whether the node lies inside one of the script's own checkpoints."""
    return node.meta.get("recompute") in _RECOMPUTE_TAGS


def is_tagged_to_save(node: fx.Node) -> bool:
    """Whether a `MUST_SAVE` tag binds. On a view or a tuple's element it only permits saving."""
    is_operation = node.op == "call_function" and node.target is not getitem and not is_view(node)
    return is_operation and node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE


def unrepeatable(joint: Joint, forward: Iterable[fx.Node]) -> list[fx.Node]:
    """The nodes among `forward` that have to be pinned."""
    overwritten = overwritten_storages(joint)
    return [
        node
        for node in forward
        if node.op == "call_function"
        and not must_recompute(node)
        and (OFFERED_COPY in node.meta or may_differ(node) or _reads_overwritten(node, overwritten))
    ]


def is_random(node: fx.Node) -> bool:
    """Whether the node draws random numbers, itself or in an operator or subgraph that it runs."""
    if draws.is_unproven(node):
        return True
    call = OperatorCall.at(node)
    is_tagged = _has_tag(call, torch.Tag.nondeterministic_seeded)
    if is_tagged and not call.is_from_torch:
        return True
    # Extension kernels, such as flash-attn's, have the argument but not the tag.
    if is_tagged or _has_dropout_argument(call):
        # Attention carries the tag even without dropout, and must stay free to be recomputed.
        names = (*DROPOUT_ARGUMENTS, "p") if call.is_builtin else DROPOUT_ARGUMENTS
        has_no_dropout = any(_is_zero(call.arguments.get(name)) for name in names)
        is_evaluating = any(call.arguments.get(name) is False for name in ("train", "training"))
        return not (has_no_dropout or is_evaluating)
    return any(is_random(inner) for inner in _inner_nodes(node))


def may_use_own_generator(node: fx.Node) -> bool:
    """Whether it may draw from elsewhere than PyTorch's default generator, as from NumPy's."""
    if not is_random(node):
        return False
    if not OperatorCall.at(node).is_from_torch or node.kwargs.get("generator") is not None:
        return True
    return any(map(may_use_own_generator, _inner_nodes(node)))


def writes_input(node: fx.Node) -> bool:
    """Whether the node stores a mutated input's new value."""
    return str(node.target) in _WRITES


def has_side_effects(joint: Joint) -> bool:
    """Whether the forward pass changes anything but the generator, or communicates."""
    if nodes.overwritten_afterwards(joint.graph):
        return True
    calls = (n for n in joint.graph.nodes if n.op == "call_function" and n.target is not getitem)
    return any(has_side_effect(node) for node in calls if node not in joint.gradient_nodes)


def has_side_effect(node: fx.Node) -> bool:
    call = OperatorCall.at(node)
    if writes_input(node) or call.is_collective or _has_ordered_effect(node) or is_undeclared(call):
        return True
    return any(map(has_side_effect, _inner_nodes(node)))


def may_differ(node: fx.Node) -> bool:
    """Whether a second run on the same operands might give another result, or repeat an effect."""
    if node.target is getitem or is_view(node):
        return False
    call = OperatorCall.at(node)
    if is_random(node) or is_undeclared(call) or makes_discrete_choice(call):
        return True
    return _has_ordered_effect(node) or any(map(may_differ, _inner_nodes(node)))


def has_discrete_choice(node: fx.Node) -> bool:
    """Whether the node makes a discrete choice, itself or in a subgraph that it runs."""
    if node.target is getitem or is_view(node):
        return False
    if makes_discrete_choice(OperatorCall.at(node)):
        return True
    return any(map(has_discrete_choice, _inner_nodes(node)))


def _has_ordered_effect(node: fx.Node) -> bool:
    return str(node.target) == "with_effects"


def _inner_nodes(node: fx.Node) -> list[fx.Node]:
    # Flex attention's bodies are the score and the mask of one element.
    bodies = [] if "flex_attention" in str(node.target) else nodes.subgraphs(node)
    return [each for body in bodies for each in body.graph.nodes if each.op == "call_function"]


def is_undeclared(call: OperatorCall) -> bool:
    """Whether it is a custom kernel that might draw random numbers or keep state, unknown to us.

    A flop formula, a dropout argument or the pointwise tag counts as saying what it does.
    """
    if call.is_from_torch:
        return False
    return not (call.formula or _has_dropout_argument(call) or _has_tag(call, torch.Tag.pointwise))


def makes_discrete_choice(call: OperatorCall) -> bool:
    """Whether it makes indices, sizes or a mask from floats, which a rerun may round differently.

    Pooling and comparisons with a constant, as in ReLU, do not count: there a near tie changes the
    gradient no more than the rounding itself does.
    """
    floats = [each for each in call.operands if each.is_floating_point()]
    if not floats or call.is_attention or "pool" in call.name or call.name.endswith("_like"):
        return False
    if call.name == "_local_scalar_dense":
        # This is `item()`. Dynamo also uses it to unwrap a Python float, passed in as float64.
        return bool(floats[0].dtype is not torch.float64)
    dtypes = {each.dtype for each in nodes.tensors_in(call.result)}
    discrete = {dtype for dtype in dtypes if not (dtype.is_floating_point or dtype.is_complex)}
    if discrete == {torch.bool} and _has_tag(call, torch.Tag.pointwise):
        return len(floats) > 1
    # The discrete results of these are no choice: a seed, a workspace, or a random mask.
    is_library = call.flops > 0 or "norm" in call.name or "dropout" in call.name
    return bool(discrete) and not is_library and not call.name.startswith("new_")


def _has_dropout_argument(call: OperatorCall) -> bool:
    return any(name in call.arguments for name in DROPOUT_ARGUMENTS)


def _is_zero(value: object) -> bool:
    return isinstance(value, int | float) and value == 0


def _has_tag(call: OperatorCall, tag: torch.Tag) -> bool:
    return tag in getattr(call.operator, "tags", ())


def overwritten_storages(joint: Joint) -> set[int | None]:
    """The storages of the inputs that the graph mutates.

    The graph itself is functional, so their new values are written back at its end, or after it.
    """
    inputs = [node.all_input_nodes[0] for node in joint.forward if writes_input(node)]
    inputs += nodes.overwritten_afterwards(joint.graph)
    return {nodes.storage_of(node) for node in inputs} - {None}


def _reads_overwritten(node: fx.Node, storages: set[int | None]) -> bool:
    if not storages or is_view(node) or writes_input(node):
        return False
    # Batch norm updates its running statistics, but in training its output ignores them.
    name = str(node.target)
    if "batch_norm" in name:
        is_training = OperatorCall.at(node).arguments.get("training", "no_training" not in name)
        if is_training:
            return False
    return any(nodes.storage_of(source) in storages for source in node.all_input_nodes)
