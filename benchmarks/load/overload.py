"""More work than a server with one thread can do: a steady overload, and sudden bursts."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc

from benchmarks.planner.graphs import full_size
from haversack.remote.channel import Channel
from haversack.v1 import solver_pb2 as pb
from haversack.wire.knapsack import SOLVE
from haversack.wire.peak import PLAN_PEAK
from haversack.wire.rpc import REQUEST_BYTES_KEY, SERVICE
from haversack_solver.knapsack.problem import Problem
from haversack_solver.peak.problem import GraphProblem
from tests import calls
from tests.servers import Server

ARRIVALS = 120
DEADLINE_IN_SOLVES = 8
BURSTS = (0, 8, 32, 128)
_serial = itertools.count(1)
_GRAPH = full_size("bert-large")

Send = Callable[[str, bytes, float], bytes]
_REPLIES: dict[str, type[pb.SolveResponse | pb.PlanPeakResponse]]
_REPLIES = {SOLVE.name: pb.SolveResponse, PLAN_PEAK.name: pb.PlanPeakResponse}


def peak_plan() -> bytes:
    """A peak that is out of reach, so that each request is new and takes the same work."""
    return PLAN_PEAK.encode_request(GraphProblem.of(_GRAPH, next(_serial)), 0)


def long_knapsack() -> bytes:
    return SOLVE.encode_request(Problem.of(**calls.dense(150, 5_000_000, next(_serial))), 0)


def small_knapsack() -> bytes:
    return SOLVE.encode_request(Problem.of([3, 4, 5], [4, 5, 7 + next(_serial)], 8), 0)


@contextmanager
def one_thread() -> Iterator[Server]:
    server = Server("--threads=1")
    try:
        yield server
    finally:
        server.kill()


def overload() -> None:
    with (
        one_thread() as server,
        calls.channel(server) as plain,
        closing(Channel(server.target, None)) as ours,
    ):

        def once(rpc: str, request: bytes, timeout: float) -> bytes:
            return bytes(calls.bytes_stub(plain, rpc)(request, timeout=timeout))

        def with_retries(rpc: str, request: bytes, timeout: float) -> bytes:
            metadata = [(REQUEST_BYTES_KEY, str(len(request)))]
            return ours.call(f"/{SERVICE}/{rpc}", request, timeout, metadata)

        _at_twice_capacity("knapsacks, plain stub", once, SOLVE.name, long_knapsack)
        _at_twice_capacity("peak plans, plain stub", once, PLAN_PEAK.name, peak_plan)
        _at_twice_capacity("peak plans, with retries", with_retries, PLAN_PEAK.name, peak_plan)


def _at_twice_capacity(name: str, send: Send, rpc: str, make: Callable[[], bytes]) -> None:
    """Capacity is given two ways, since the second misleads if the machine's speed changes."""
    served: list[float] = []
    refused: list[float] = []

    def call(request: bytes, timeout: float) -> None:
        start = time.perf_counter()
        try:
            served.append(_REPLIES[rpc].FromString(send(rpc, request, timeout)).stats.seconds)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                refused.append(time.perf_counter() - start)

    for _ in range(7):
        call(make(), 60)
    alone, requests = statistics.median(served), [make() for _ in range(ARRIVALS)]
    served.clear()
    start = time.perf_counter()
    with ThreadPoolExecutor(ARRIVALS) as threads:
        for number, request in enumerate(requests):
            time.sleep(max(0, start + number * alone / 2 - time.perf_counter()))
            threads.submit(call, request, DEADLINE_IN_SOLVES * alone)
    seconds = time.perf_counter() - start
    print(
        f"overload, {name}, {alone:.2f} s each: {len(served)} served in time, in "
        f"{sum(served) / seconds:.0%} of the thread's time, at "
        f"{len(served) * alone / seconds:.0%} of the unloaded rate; {len(refused)} refused, after "
        f"a median of {statistics.median(refused or [0]) * 1e3:.0f} ms; "
        f"{ARRIVALS - len(served) - len(refused)} late or failed"
    )


def bursts() -> None:
    """The small solve is sent straight after the last plan, on a connection of its own."""
    for count in BURSTS:
        with one_thread() as server, calls.channel(server) as many, calls.channel(server) as one:
            solve, plan = calls.bytes_stub(one), calls.bytes_stub(many, PLAN_PEAK.name)
            solve(small_knapsack())
            first, later = [], []
            for _ in range(5):
                requests = [peak_plan() for _ in range(count)]
                burst = [plan.future(request) for request in requests]
                times = []
                for _ in range(21):
                    start = time.perf_counter()
                    solve(small_knapsack(), timeout=60)
                    times.append(time.perf_counter() - start)
                    time.sleep(0.01)
                first.append(times[0])
                later += times[1:]
                for call in burst:
                    call.cancel()
                server.await_metric("haversack_solves_running", 0)
        print(
            f"a small solve after a burst of {count} peak plans, median of 5: "
            f"{statistics.median(first) * 1e3:.1f} ms; the next 20, 10 ms apart: "
            f"{statistics.median(later) * 1e3:.1f} ms"
        )
