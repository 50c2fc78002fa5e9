"""The choices that the planner is offered: which groups of regions to cut, and into how many."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from haversack.pytorch.compat.partition import Joint
from haversack.pytorch.rewrites import regions
from haversack.pytorch.rewrites.interface import Choice, Compiled, Edit, Question, Rewrite
from haversack.pytorch.rewrites.rowwise import figures, search
from haversack.pytorch.rewrites.rowwise.cutting import Cutter
from haversack.pytorch.rewrites.rowwise.loop import Loop
from haversack.pytorch.rewrites.rowwise.returned import with_ignorable
from haversack.pytorch.rewrites.rowwise.search import Group, Search

CHUNKS = (4, 8, 16, 32, 64, 128, 256)
LEAST_ROWS = 128
"""Of a chunk. With fewer, a matmul waits for its weights."""
# Logits are so wide that a loss may have no other way to fit. Its price then shows the waiting.
_LEAST_ROWS_OF_A_LOSS = 2

Value = list[tuple[int, list[search.Start]]]
"""For each group that is cut: its number of chunks, and where its regions begin."""

figures.register()


class RowWise(Rewrite):
    name = "rowwise"

    def may_offer(self, joint: Joint, for_inductor: bool) -> bool:
        return bool(search.seeds(joint, for_inductor))

    def choices(self, question: Question) -> Iterator[Choice]:
        """Each cuts further whatever is widest by then."""
        if not question.settings.chunk:
            return
        found = _search(question)
        chunks: dict[Group, int] = {}
        refused: set[Group] = set()
        before: set[Group] = set()

        def pieces() -> dict[Group, int]:
            return {
                group: group.wide_bytes // chunks.get(group, 1)
                for group in found.groups
                if group not in refused and _next_count(group, chunks.get(group, 0))
                if question.settings.chunk_loss or not group.is_loss
            }

        while True:
            least = question.least_bytes()
            while found.unseen_bytes > max([least, *(size // 2 for size in pieces().values())]):
                found.go_on()
            if (widest := max(pieces().values(), default=0)) <= least:
                return
            further = [group for group, size in pieces().items() if 2 * size > widest]
            tried = chunks | {group: _next_count(group, chunks.get(group, 0)) for group in further}
            value = [(count, [*group.starts]) for group, count in tried.items()]
            new = [group for group in tried if group not in chunks]
            # A loss usually makes its gradients at once. Any other part is computed twice.
            costly = [group for group in new if not group.is_loss]
            yield (choice := Choice(value, not before.issuperset(further), bool(costly), _milder))
            if choice.is_refused:
                refused.update(costly or new or further)
            else:
                chunks, before = tried, set(further)

    def apply(self, edit: Edit, choice: Value | None) -> None:
        if not choice:
            return
        builder = search.new_builder(edit.joint)
        named = {node.name: node for node in builder.graph.nodes}
        cutter, losses, others = Cutter(builder, edit.for_inductor), [0], list[int]()
        for chunks, starts in choice:
            for seed, width in starts:
                region = search.region_at(builder, named[seed], width)
                (losses if region.is_loss else others).append(chunks)
                cutter.cut(region, chunks)
        builder.finish()
        edit.summary = replace(
            edit.summary,
            loss_chunks=max(losses),
            repeated_flops=cutter.repeated_flops,
            returned_bytes=cutter.returned_bytes,
            rewrites=(*edit.summary.rewrites, *_in_words(others)),
        )
        edit.notes[self.name] = {"ignorable": cutter.ignorable, "loops": cutter.loops}

    def wrap(self, compiled: Compiled, graph_name: str, note: Any) -> Compiled:
        # Otherwise the first step would compile them, with all its tensors in memory.
        for text, sizes in note["loops"].items():
            if (loop := Loop.read(text)).compiles:
                loop.compiled(sizes).build()
        places = note["ignorable"]
        return with_ignorable(compiled, graph_name, places) if places else compiled


def _search(question: Question) -> Search:
    def prepared() -> Joint:
        regions.inline(copy := question.joint.copy())
        return copy

    joint = prepared() if regions.has_any(question.joint) else question.joint
    return Search(joint, question.for_inductor, prepared)


def _next_count(group: Group, chunks: int) -> int:
    """0 if it cannot be cut any further."""
    least = _LEAST_ROWS_OF_A_LOSS if group.is_loss else LEAST_ROWS
    return next((count for count in CHUNKS if count > chunks and group.rows >= count * least), 0)


def _milder(value: Value) -> list[Value]:
    """With one group left whole, or in half as many chunks. A sole group has had these already."""
    found = []
    for place, (chunks, starts) in enumerate(value if len(value) > 1 else ()):
        before, after = value[:place], value[place + 1 :]
        found.append([*before, *after])
        if chunks // 2 in CHUNKS:
            found.append([*before, (chunks // 2, starts), *after])
    return found


def _in_words(counts: list[int]) -> list[str]:
    if not counts:
        return []
    parts = f"{len(counts)} row-wise parts" if len(counts) > 1 else "a row-wise part"
    return [f"computes {parts} in {'up to ' * (len({*counts}) > 1)}{max(counts)} chunks"]
