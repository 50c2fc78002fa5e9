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

Send = Callable[[str, bytes, float], object]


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

        def once(rpc: str, request: bytes, timeout: float) -> object:
            return calls.bytes_stub(plain, rpc)(request, timeout=timeout)

        def with_retries(rpc: str, request: bytes, timeout: float) -> object:
            metadata = [(REQUEST_BYTES_KEY, str(len(request)))]
            return ours.call(f"/{SERVICE}/{rpc}", request, timeout, metadata)

        _at_twice_capacity("knapsacks, plain stub", once, SOLVE.name, long_knapsack)
        _at_twice_capacity("peak plans, plain stub", once, PLAN_PEAK.name, peak_plan)
        _at_twice_capacity("peak plans, with retries", with_retries, PLAN_PEAK.name, peak_plan)


def _at_twice_capacity(name: str, send: Send, rpc: str, make: Callable[[], bytes]) -> None:
    def timed(request: bytes, timeout: float = 60) -> tuple[grpc.StatusCode, float]:
        start, code = time.perf_counter(), grpc.StatusCode.OK
        try:
            send(rpc, request, timeout)
        except grpc.RpcError as error:
            code = error.code()
        return code, time.perf_counter() - start

    alone = statistics.median(timed(make())[1] for _ in range(7))
    requests, outcomes = [make() for _ in range(ARRIVALS)], []
    start = time.perf_counter()
    with ThreadPoolExecutor(ARRIVALS) as threads:
        for number, request in enumerate(requests):
            time.sleep(max(0, start + number * alone / 2 - time.perf_counter()))
            outcomes.append(threads.submit(timed, request, DEADLINE_IN_SOLVES * alone))
    capacity = (time.perf_counter() - start) / alone
    results = [outcome.result() for outcome in outcomes]
    served = sum(code is grpc.StatusCode.OK for code, _ in results)
    refusals = [seconds for code, seconds in results if code is grpc.StatusCode.UNAVAILABLE]
    print(
        f"overload, {name}, {alone:.2f} s each: {served} served in time, which is "
        f"{served / capacity:.0%} of capacity; {len(refusals)} refused, after a median of "
        f"{statistics.median(refusals or [0]) * 1e3:.0f} ms; "
        f"{ARRIVALS - served - len(refusals)} late or failed"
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
