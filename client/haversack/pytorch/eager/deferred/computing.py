"""Computes terms: in a loop wherever that spares memory, and otherwise as PyTorch would have."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from haversack.pytorch.compat import dispatch
from haversack.pytorch.eager.deferred.context import Context
from haversack.pytorch.eager.deferred.layouts import Layouts
from haversack.pytorch.eager.deferred.leaves import Leaf
from haversack.pytorch.eager.deferred.loops import Laid, LoopBuilder
from haversack.pytorch.eager.deferred.seeds import Seed
from haversack.pytorch.eager.deferred.terms import Expression, Term, in_order

aten = torch.ops.aten


def whole(expression: Expression, seed: Seed, context: Context) -> Tensor:
    """Compute a wide term into a plain tensor, for an operator that needs all of it."""
    if 2 * expression.value.numel() >= seed.elements:
        seed.width.misses += 1
    with context.computing(), _on_its_stream(seed) as made:
        result = _Computation(seed, context).whole(expression)
        made.append(result)
    return result


def narrow(term: Term, seed: Seed, context: Context) -> Any:
    """The result of an operator that reads wide terms. It is a tensor or a tuple of them."""
    with context.computing(), _on_its_stream(seed) as made:
        result = _Computation(seed, context).of(term, is_narrow=True)
        made += [result] if isinstance(result, Tensor) else result
    return result


def narrow_together(outs: dict[Term, Tensor], seed: Seed, context: Context) -> None:
    """Compute each term into its tensor. Those with equally many rows share one loop."""
    computation = _Computation(seed, context)
    layouts = Layouts([*outs], seed.columns, seed.rows)
    groups: dict[int, dict[Laid, Tensor]] = defaultdict(dict)
    with context.computing(), _on_its_stream(seed):
        for term, out in outs.items():
            node = layouts.nodes[term]
            layout = layouts.best(node)
            if layout is None:
                out.copy_(computation.directly(term))
            else:
                groups[layout.rows][node, layout] = out
        for group in groups.values():
            computation.in_loop(layouts, list(group), is_narrow=True, outs=list(group.values()))


class _Computation:
    """Computes terms for one operator. Any term that is needed whole is computed once."""

    def __init__(self, seed: Seed, context: Context) -> None:
        self._seed = seed
        self._context = context
        self._made: dict[Expression, Tensor] = {}

    def whole(self, expression: Expression) -> Tensor:
        if expression not in self._made:
            if isinstance(expression, Leaf):
                self._made[expression] = expression.read()
            elif self._is_one_operator(expression):
                self._made[expression] = self.directly(expression)
            else:
                self._made[expression] = self.of(expression, is_narrow=False)
        return self._made[expression]

    def of(self, term: Term, is_narrow: bool) -> Any:
        """A term's result, from a loop if that spares memory."""
        layouts = Layouts([term], self._seed.columns, self._seed.rows)
        node = layouts.nodes[term]
        layout = layouts.best(node)
        if layout is None:
            return self.directly(term)
        results = self.in_loop(layouts, [(node, layout)], is_narrow)
        return results[0] if isinstance(term.value, Tensor) else tuple(results)

    def directly(self, term: Term) -> Any:
        """A term's result, from its operator on whole operands."""
        args, kwargs = term.call(self.whole)
        if term.operator is aten.index_select.default:  # Its index is noted as a NumPy array.
            args = (*args[:2], torch.from_numpy(args[2]).to(self._seed.device))
        return term.operator(*args, **kwargs)

    def in_loop(
        self, layouts: Layouts, ends: list[Laid], is_narrow: bool, outs: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        seed = self._seed
        builder = LoopBuilder(layouts, self._seed.device)
        with dispatch.WithoutModes():
            loop = builder.build(ends, seed.chunk_elements)
        operands = [self.whole(each) for each in builder.operands]
        results: list[Tensor] = self._context.interceptor.run_own(loop, operands, list(outs))
        terms = [layouts.expressions[node] for node, _ in ends]
        work = max(each.work for each in terms if isinstance(each, Term))
        seed.times_computed += work * builder.elements / seed.elements
        chunking = self._context.chunking
        chunking.repeated_flops += builder.repeated_flops
        if is_narrow:
            seed.width.misses = 0
            chunks = math.ceil(seed.elements / seed.chunk_elements)
            chunking.note_loop(chunks, seed.width.is_inner)
        return results

    def _is_one_operator(self, term: Term) -> bool:
        """Whether it takes no more memory in one piece, and then gives PyTorch's own bits.

        A seed that has been computed in chunks keeps to those, since the script may compare.
        """
        terms = [each for each in in_order([term]) if isinstance(each, Term)]
        allocating = [each for each in terms if not each.operator.is_view]
        if self._seed.times_computed or len(allocating) > 1:
            return not allocating
        return all(2 * term.value.numel() >= each.value.numel() for each in allocating)


@contextlib.contextmanager
def _on_its_stream(seed: Seed) -> Iterator[list[Tensor]]:
    """Run on the seed's stream, to which the leaves belong. The caller lists what it makes."""
    made: list[Tensor] = []
    current = None if seed.stream is None else torch.cuda.current_stream(seed.device)
    if current is None or current == seed.stream:
        yield made
        return
    seed.stream.wait_stream(current)
    with torch.cuda.stream(seed.stream):
        yield made
    current.wait_stream(seed.stream)
    for tensor in made:
        tensor.record_stream(current)
