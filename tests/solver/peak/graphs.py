"""Random training steps, and the oracle that tries every plan of a small one."""

import itertools
import random

from haversack_solver.peak import frontier
from haversack_solver.peak.plan import checked_timeline
from haversack_solver.peak.problem import FrontierProblem, Graph, GraphProblem
from haversack_solver.peak.solver import solve
from haversack_solver.peak.timeline import simulate
from haversack_solver.workspace import Workspace


def columns(forward_operations, seed, unit=1000):
    """A chain with skips, several results to some operations, and a backward pass to match."""
    rng = random.Random(seed)
    sizes, producers, reads = [], [], []

    def add(sources, results):
        reads.append(sorted(set(sources)))
        for _ in range(results):
            sizes.append(unit * rng.choice([1, 4, 4, 8, 16]) + rng.randrange(unit))
            producers.append(len(reads) - 1)
        return range(len(sizes) - results, len(sizes))

    writes = []
    for _ in range(forward_operations):
        recent = range(max(len(sizes) - 5, 0), len(sizes))
        sources = [*recent[-1:], *rng.sample(recent, min(len(recent), rng.randint(0, 2)))]
        writes.append(add(sources, rng.choice([1, 1, 1, 1, 2])))
    forward_tensors = len(sizes)
    outputs, gradient = {forward_tensors - 1}, []
    for operation in reversed(range(forward_operations)):
        used = [t for t in (*reads[operation], *writes[operation]) if rng.random() < 0.5]
        gradient = add([*gradient[:1], *used], rng.choice([1, 1, 1, 2]))
        outputs.update(gradient[1:])

    def some(tensors, chance):
        return {tensor for tensor in sorted(tensors) if rng.random() < chance}

    inner = set(range(forward_tensors)) - outputs
    must_save = some(inner, 0.07)
    return {
        "forward_operations": forward_operations,
        "flops": [unit * rng.choice([0, 0, rng.randrange(5000)]) for _ in reads],
        "moved_bytes": [unit * rng.randint(1, 30) for _ in reads],
        "scratch_bytes": [rng.choice([0, 0, 0, 3 * unit]) for _ in reads],
        "sizes": sizes,
        "producers": producers,
        "readers": [reader for reader, tensors in enumerate(reads) for _ in tensors],
        "read_tensors": [tensor for tensors in reads for tensor in tensors],
        "outputs": sorted(outputs),
        "must_save": sorted(must_save),
        "never_save": sorted(some(inner - must_save, 0.07)),
        "fused": sorted(some(set(range(len(sizes))) - outputs, rng.choice([0, 0.3]))),
    }


def random_graph(forward_operations, seed, unit=1000, **changes):
    return Graph.of(**columns(forward_operations, seed, unit) | changes)


def priced_columns(forward_operations, seed, unit=1000):
    """A random graph with costs of its own, and with all that a compiler's schedule can add."""
    rng = random.Random(-seed)
    plain = columns(forward_operations, seed, unit)
    graph = Graph.of(**plain)
    operations = range(graph.operations)
    return plain | {
        "sizes": [size // unit * unit for size in plain["sizes"]],
        "costs": [unit * rng.randrange(3000) for _ in operations],
        "save_costs": [unit * rng.choice([0, rng.randrange(300)]) for _ in graph.sizes],
        "fused_differently": [t for t in range(graph.forward_tensors) if rng.random() < 0.2],
        "in_place": [operation for operation in operations if rng.random() < 0.6],
        "corrections": [unit * rng.choice([0, 0, -5, 3]) for _ in operations[1:]] + [0],
    }


def priced_graph(forward_operations, seed, unit=1000):
    return Graph.of(**priced_columns(forward_operations, seed, unit))


def offloading_graph(forward_operations, seed, unit=1000):
    """With stages of random lengths, a link that some of them outlast, and a host of any size."""
    rng, priced = random.Random(f"host {seed}"), priced_columns(forward_operations, seed, unit)
    operations, sizes = range(len(priced["flops"])), priced["sizes"]
    starts = sorted({0, forward_operations, *(op for op in operations if rng.random() < 0.7)})
    rate = rng.choice([20, 100, 400])
    return Graph.of(
        **priced,
        host_bytes=unit * rng.choice([10, 25, 1000]),
        transfer_costs=[size * rate * (rng.random() < 0.9) for size in sizes],
        stage_starts=starts,
        stage_costs=[unit * rng.randrange(1500) for _ in starts],
    )


def planned(graph, peak_bytes, effort=None):
    """The checked timeline of the planner's answer."""
    problem = GraphProblem.of(graph, peak_bytes, effort=effort)
    return checked_timeline(problem, solve(problem, Workspace()))


def plans():
    """A seeded run through the planner, for comparing processes and revisions."""
    for seed in range(6):
        graph = (priced_graph if seed % 2 else random_graph)(25, seed)
        lowest = planned(graph, 0, effort=60_000)
        problem = GraphProblem.of(graph, lowest.peak_bytes * 6 // 5, effort=600_000)
        selection = solve(problem, Workspace())
        yield lowest.saved, selection.saved, selection.lower_bound
    points = frontier.solve(FrontierProblem.of(graph, effort=30_000), Workspace()).points
    yield [(point.saved, point.lower_bound) for point in points]


def every_plan(graph):
    """The (peak, cost) of each choice of saved tensors, and of offloaded ones."""
    return {(timeline.peak_bytes, timeline.cost) for timeline in every_timeline(graph)}


def every_timeline(graph):
    fixed = {*graph.outputs, *graph.must_save, *graph.never_save}
    free = [tensor for tensor in range(graph.forward_tensors) if tensor not in fixed]
    choices = (itertools.combinations(free, count) for count in range(len(free) + 1))
    for saved in {tuple(simulate(graph, each).saved) for each in itertools.chain(*choices)}:
        movable = simulate(graph, saved, saved).offloaded
        for count in range(len(movable) + 1):
            for offloaded in itertools.combinations(movable, count):
                if graph.sizes[list(offloaded)].sum() <= graph.host_bytes:
                    yield simulate(graph, saved, offloaded)
