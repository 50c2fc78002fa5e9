"""Leaves the tiniest tensors as PyTorch's default plan has them.

Choosing otherwise gains nothing, and can cost much, because inductor decides what to store by
counting loads. One label or constant more, and it stores a float32 copy of the logits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from haversack.pytorch.analysis.description import Description
from haversack_solver.peak.timeline import simulate

# Together, the tiny tensors that are saved take at most this fraction of the largest tensor.
_FRACTION = 200


def settled(description: Description, default: Iterable[str]) -> Description:
    graph = description.graph
    timeline = simulate(graph, description.tensors_of(default))
    most = graph.sizes.max(initial=0) // _FRACTION
    saved = np.array(sorted(timeline.saved, key=graph.sizes.__getitem__), np.int64)
    must_save = {*graph.must_save.tolist(), *saved[np.cumsum(graph.sizes[saved]) <= most].tolist()}

    reads = defaultdict(list)
    for reader, tensor in zip(graph.readers.tolist(), graph.read_tensors.tolist(), strict=True):
        reads[reader].append(tensor)
    # What the default recomputes from nothing else is never saved.
    at_hand, rerun, outputs = set(must_save), set(timeline.rerun), set(graph.outputs.tolist())
    for tensor, producer in enumerate(graph.producers[: graph.forward_tensors].tolist()):
        is_tiny = graph.sizes[tensor] <= most and tensor not in outputs
        if is_tiny and producer in rerun and at_hand.issuperset(reads[producer]):
            at_hand.add(tensor)
    never_save = (at_hand - must_save).union(graph.never_save.tolist())
    graph = graph.changed(must_save=sorted(must_save), never_save=sorted(never_save))
    return replace(description, graph=graph)
