"""Maximum flow by push and relabel, in rounds that each start from exact distances.

Flow that cannot reach the sink is left where it is, since only the cut is wanted. What has reached
the sink is a lower bound on the cut at any time.
"""

from typing import NamedTuple

import numpy as np

from haversack_solver.jit import Array, helper, kernel, record

SINK, SOURCE, NONE = 0, 1, -1
INFINITE = 2**62

NODE = record(excess=np.int64, first=np.int32, distance=np.int32)
ARC = record(room=np.int64, head=np.int32, next=np.int32)
"""Arcs come in pairs: `arc ^ 1` is the reverse of `arc`."""
COUNTS = record(nodes=np.int64, arcs=np.int64, work=np.int64)


class Network(NamedTuple):
    nodes: Array
    arcs: Array
    queue: Array
    counts: Array


def bytes_needed(nodes: int, arcs: int) -> int:
    return (nodes + 2) * (NODE.itemsize + 4) + 2 * arcs * ARC.itemsize


def empty(nodes: int, arcs: int) -> Network:
    places = np.empty(nodes + 2, NODE), np.empty(2 * arcs, ARC), np.empty(nodes + 2, np.int32)
    return Network(*places, np.zeros(1, COUNTS))


@helper
def clear(network: Network) -> None:
    network.counts[0].nodes = network.counts[0].arcs = 0
    add_node(network)
    add_node(network)


@helper
def add_node(network: Network) -> int:
    index = int(network.counts[0].nodes)
    network.nodes[index].excess, network.nodes[index].first = 0, NONE
    network.counts[0].nodes += 1
    return index


@helper
def add_arc(network: Network, tail: int, head: int, room: int) -> None:
    """An arc from the source is full from the start, so it must be finite."""
    if tail == SOURCE:
        network.nodes[head].excess += room
    elif head != SOURCE and room:
        _add_half(network, tail, head, room)
        _add_half(network, head, tail, 0)


@helper
def is_cut_off(network: Network, node: int) -> bool:
    """Once `advance` has finished: whether the node is on the source's side."""
    return bool(network.nodes[node].distance == network.counts[0].nodes)


@kernel
def advance(network: Network) -> bool:
    """One round, in time about linear in the network. True when the flow is maximal."""
    nodes, queue, count = network.nodes, network.queue, network.counts[0].nodes
    reached, waiting = _measure_distances(network), 0
    for position in range(1, reached):
        if nodes[queue[position]].excess:
            queue[waiting] = queue[position]
            waiting += 1
    if not waiting:
        return True
    # Each node waits at most once at a time, so the ring never overflows. The farthest go first.
    start, stop = waiting - 1, network.counts[0].work + 2 * network.counts[0].arcs + count
    while waiting and network.counts[0].work < stop:
        waiting = _discharge(network, queue[start], start, waiting) - 1
        start = start - 1 if start else count - 1
    return False


@helper
def _discharge(network: Network, index: int, start: int, waiting: int) -> int:
    """Push a node's excess on, until it is gone or cut off. Returns how many nodes then wait."""
    nodes, arcs, count = network.nodes, network.arcs, network.counts[0].nodes
    node = nodes[index]
    while node.excess and node.distance < count:
        nearest, position = count, node.first
        while position != NONE and node.excess:
            arc = arcs[position]
            if arc.room and nodes[arc.head].distance < node.distance:
                if arc.head != SINK and not nodes[arc.head].excess:
                    place = start - waiting
                    network.queue[place + count if place < 0 else place] = arc.head
                    waiting += 1
                amount = min(node.excess, arc.room)
                arc.room -= amount
                arcs[position ^ 1].room += amount
                node.excess -= amount
                nodes[arc.head].excess += amount
            elif arc.room:
                nearest = min(nearest, nodes[arc.head].distance + 1)
            position = arc.next
            network.counts[0].work += 1
        if node.excess:
            node.distance = nearest
    return waiting


@helper
def _measure_distances(network: Network) -> int:
    """To the sink. Leaves the nodes that reach it in the queue, and returns their number."""
    nodes, arcs, queue, count = network.nodes, network.arcs, network.queue, network.counts[0].nodes
    for index in range(count):
        nodes[index].distance = count
    nodes[SINK].distance, queue[0], done, reached = 0, SINK, 0, 1
    while done < reached:
        node = nodes[queue[done]]
        done += 1
        position = node.first
        while position != NONE:
            tail = arcs[position].head
            if arcs[position ^ 1].room and nodes[tail].distance == count:
                nodes[tail].distance, queue[reached] = node.distance + 1, tail
                reached += 1
            position = arcs[position].next
    network.counts[0].work += count + network.counts[0].arcs // 2
    return reached


@helper
def _add_half(network: Network, tail: int, head: int, room: int) -> None:
    position = network.counts[0].arcs
    arc = network.arcs[position]
    arc.room, arc.head, arc.next = room, head, network.nodes[tail].first
    network.nodes[tail].first = position
    network.counts[0].arcs += 1
