"""Whether a whole graph may be called a second time, in place of what its first call has saved.

When memory runs short, a job can drop all that a call has saved, and call the graph again just
before its backward pass. That is right only if the graph

- has no side effects,
- draws the same random numbers once the default generator is put back, and
- makes no discrete choice that both its results and its gradients follow from. A second call may
  round differently, and the gradients would then go to another expert than the loss came from.

A second call is also ruled out by any other operation for which `pins.may_differ` is true.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from itertools import pairwise
from operator import getitem
from typing import NamedTuple

from torch import fx

from haversack.pytorch.analysis import pins
from haversack.pytorch.compat import draws, nodes


class Reruns(NamedTuple):
    """Which second calls change nothing, and give the results of the first."""

    with_same_plan: bool = False
    """Whether the same compiled code may run again."""
    with_any_plan: bool = False
    """Whether code for another plan may. It assumes that floats are drawn by `draws.repeatable`."""
    has_draws: bool = False
    """Whether the graph draws any random numbers."""
    has_draws_in_kernels: bool = False
    """Whether inductor computes random numbers inside a GPU's kernels."""
    digest: str = ""
    """Stands for the graph's operations. Each plan traces them anew, and might get others."""


def analyze(graph: fx.Graph, for_inductor: bool) -> Reruns:
    """Which second calls are safe, for a joint graph that no compiler has changed yet."""
    calls = [n for n in graph.nodes if n.op == "call_function" and n.target is not getitem]
    if nodes.overwritten_afterwards(graph) or any(map(pins.has_side_effect, calls)):
        return Reruns()
    if _reads_past_an_input(graph, calls):
        return Reruns()
    pinned = [node for node in calls if pins.may_differ(node)]
    random = [node for node in pinned if pins.is_random(node)]
    choices = [node for node in pinned if pins.has_discrete_choice(node)]
    if not {*random, *choices}.issuperset(pinned):
        return Reruns()
    if any(map(pins.may_use_own_generator, random)) or _is_any_in_both_passes(choices, graph):
        return Reruns()
    from_seeds = [node for node in random if for_inductor and draws.will_use_seed(node)]
    from_generator = [node for node in random if node not in from_seeds]
    # On a GPU, PyTorch gives a checkpoint's random operator a generator that cannot be put back.
    if any(pins.must_recompute(node) and _is_on_gpu(node) for node in from_generator):
        return Reruns()
    has_fixed_order = not for_inductor or _draw_in_fixed_order(from_seeds, from_generator)
    return Reruns(
        with_same_plan=True,
        with_any_plan=has_fixed_order and (draws.are_proven() or not from_seeds),
        has_draws=bool(random),
        has_draws_in_kernels=any(map(_is_on_gpu, from_seeds)),
        digest=_digest(calls),
    )


def _digest(calls: list[fx.Node]) -> str:
    """Hashes the operators and their scalars. It omits sizes, which a trace may specialise."""
    operations = [
        (str(node.target), [each for each in node.args if isinstance(each, int | float)])
        for node in calls
        if nodes.is_operator(node.target) and nodes.tensors_in(node.meta.get("val"))
    ]
    return hashlib.sha256(repr(operations).encode()).hexdigest()[:16]


def _reads_past_an_input(graph: fx.Graph, calls: list[fx.Node]) -> bool:
    """`as_strided` may read all of an input's storage, which a copy of the input does not have."""
    inputs = {nodes.storage_of(node) for node in graph.find_nodes(op="placeholder")}
    strided = (node for node in calls if str(node.target) == "aten.as_strided.default")
    return any(nodes.storage_of(node) in inputs for node in strided)


def _is_any_in_both_passes(choices: list[fx.Node], graph: fx.Graph) -> bool:
    """A choice inside a checkpoint does not count: the script itself has it made twice."""
    choices = [node for node in choices if not pins.must_recompute(node)]
    if not choices:
        return False
    gradients = set(nodes.gradients_of_inputs(graph).values())
    results = set(graph.output_node().all_input_nodes) - gradients
    in_both_passes = _with_ancestors(results) & _with_ancestors(gradients)
    return not in_both_passes.isdisjoint(choices)


def _with_ancestors(starts: Iterable[fx.Node]) -> set[fx.Node]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return found


def _draw_in_fixed_order(from_seeds: list[fx.Node], from_generator: list[fx.Node]) -> bool:
    """Whether the generator is used in the same order under every plan.

    Inductor may reorder kernels, unless each needs the result of the one before. All its seeds come
    from a single draw from the generator, which precedes every node that uses one.
    """
    if from_seeds and from_generator and not _depends_on(from_generator[0], set(from_seeds)):
        return False
    return all(_depends_on(later, {earlier}) for earlier, later in pairwise(from_generator))


def _depends_on(node: fx.Node, sources: set[fx.Node]) -> bool:
    """Whether any of `sources` is the node itself or one of its ancestors."""
    earliest = min(sources)  # FX nodes compare by their order in the graph.
    pending = [node]
    seen = {node}
    while pending and sources.isdisjoint(seen):
        new = [each for each in pending.pop().all_input_nodes if each not in seen]
        seen.update(new)
        pending += [each for each in new if each > earliest]
    return not sources.isdisjoint(seen)


def _is_on_gpu(node: fx.Node) -> bool:
    return not all(each.is_cpu for each in nodes.tensors_in(node.meta.get("val")))
