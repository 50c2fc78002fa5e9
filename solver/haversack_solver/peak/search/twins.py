"""Finds the tensors that play the same part in blocks of the same shape, whatever their sizes."""

import numpy as np

from haversack_solver.jit import Array
from haversack_solver.peak.problem import Graph

_REACH = 4
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def groups(graph: Graph) -> tuple[Array, Array, Array, Array]:
    """Per forward tensor: its kind, and where its twins start and end in the last array.

    Twins have the same kind, as have their neighbours in the forward pass.
    """
    count = graph.forward_tensors
    producers = graph.producers[:count]
    fused = np.zeros(len(graph.sizes), np.int64)
    fused[graph.fused] = 1
    forward_reads = graph.read_tensors[graph.readers < graph.forward_operations]
    kinds = fused[:count] + 2 * (graph.flops[producers] > 0)
    for numbers in (
        np.bincount(graph.readers, minlength=graph.operations)[producers],
        np.bincount(graph.producers, minlength=graph.operations)[producers],
        np.bincount(forward_reads, minlength=count)[:count],
    ):
        kinds = kinds * 8 + np.minimum(numbers, 7)
    padded, keys = np.pad(kinds, _REACH).astype(np.uint64), np.zeros(count, np.uint64)
    for shift in range(2 * _REACH + 1):
        keys = (keys + padded[shift : shift + count]) * _MULTIPLIER
    order = np.argsort(keys, kind="stable")
    starts, ends = (np.searchsorted(keys[order], keys, side) for side in ("left", "right"))
    return kinds, starts, ends, order.astype(np.int32)
