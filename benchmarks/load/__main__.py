"""The load test: a real server on loopback, against an echo RPC in the same run."""

import argparse
import itertools
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import grpc

import haversack
from benchmarks.load import echo, overload
from haversack.wire.knapsack import SOLVE
from haversack.wire.rpc import REQUEST_BYTES_KEY
from haversack_solver.knapsack.problem import Problem
from tests import calls
from tests.instances import Case, cases
from tests.servers import Server, wait_until

Call = Callable[[], object]

MODELS = cases("models")
LLAMA = [case for case in MODELS if case.name.startswith("llama8b-")]
ROUNDS = 10
CALLERS = 8
_serial = itertools.count()


def fresh_problem(family: list[Case] = LLAMA) -> tuple[list[int], list[int], int]:
    """Each of the family's budgets in turn, moved by some bytes so that no plan is cached."""
    number = next(_serial)
    case = family[number % len(family)]
    return case.memory, case.runtime, case.budget + number


def encode(problem: tuple[list[int], list[int], int], method: str = "auto") -> bytes:
    return SOLVE.encode_request(Problem.of(*problem, method=method), 0)


def sender(stub: Callable[..., bytes], count: int) -> Call:
    """Sends requests that were encoded beforehand, so that only the server is measured."""
    requests = [encode(fresh_problem()) for _ in range(count)]
    metadata = [(REQUEST_BYTES_KEY, str(2 * len(requests[0])))]
    return lambda: stub(requests.pop(), timeout=60, metadata=metadata)


def latencies(call: Call, count: int) -> list[float]:
    found = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        found.append(time.perf_counter() - start)
    return found


def throughput(call: Call, count: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(CALLERS) as threads:
        list(threads.map(lambda _: latencies(call, count // CALLERS), range(CALLERS)))
    return count // CALLERS * CALLERS / (time.perf_counter() - start)


@contextmanager
def echo_stub() -> Iterator[Callable[..., bytes]]:
    command = [sys.executable, echo.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        target = f"127.0.0.1:{int(process.stdout.readline())}"
        with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
            yield channel.unary_unary(echo.METHOD)


def compare_with_echo(stub: Callable[..., bytes], client: haversack.Client) -> None:
    """The contestants take turns, so that a change in the machine's speed strikes them alike."""
    times: dict[str, list[float]] = {"echo": [], "Solve RPC": [], "Client.solve": []}
    rates: dict[str, list[float]] = {"echo": [], "Solve RPC": []}
    with echo_stub() as peer:
        for _ in range(ROUNDS):
            for name, target in (("echo", peer), ("Solve RPC", stub)):
                times[name] += latencies(sender(target, 300), 300)
                rates[name].append(throughput(sender(target, 800), 800))
            times["Client.solve"] += latencies(lambda: client.solve(*fresh_problem()), 300)
    for name, values in times.items():
        median = statistics.median(values)
        ratio = median / statistics.median(times["echo"])
        print(f"median latency, {name}: {median * 1e3:.2f} ms, {ratio:.2f}x the echo's")
    for name, values in rates.items():
        median = statistics.median(values)
        ratio = median / statistics.median(rates["echo"])
        print(f"throughput, {name}: {median:.0f} calls/s, {ratio:.2f}x the echo's")


def beside_long_solves(server: Server, channel: grpc.Channel, client: haversack.Client) -> None:
    solve = calls.solve_stub(channel)
    count = 2 * server.events("ready")[0]["threads"] + 2
    long_calls = [solve.future(calls.request(**calls.endless(seed))) for seed in range(count)]
    wait_until(lambda: server.metric("haversack_queue_depth", lane="main"))
    times = latencies(lambda: client.solve(*fresh_problem()), 3000)
    if any(call.done() for call in long_calls):
        sys.exit("a long solve ended early, so the server was not full")
    p99 = statistics.quantiles(times, n=100)[98]
    print(f"p99 while long solves fill the server: {p99 * 1e3:.1f} ms")
    for call in long_calls:
        call.cancel()
    server.await_metric("haversack_solves_running", 0)


def cancellation(server: Server, channel: grpc.Channel) -> None:
    idle, times = server.memory(), []
    for seed in range(5):
        call = calls.solve_stub(channel).future(
            calls.request(**calls.dense(100, 380_000_000, seed))
        )
        while server.memory() < idle + 2e9 and not call.done():
            time.sleep(0.05)
        start = time.perf_counter()
        call.cancel()
        while server.memory() > idle + 50e6:
            time.sleep(0.001)
        times.append(time.perf_counter() - start)
    print(f"cancel until 2 GB are back with the system, slowest of 5: {max(times) * 1e3:.0f} ms")


def soak(server: Server, stub: Callable[..., bytes], count: int) -> None:
    rng = random.Random(0)
    repeated = encode(fresh_problem())

    def hirschberg() -> bytes:
        return bytes(calls.request(**calls.dense(50, 300_000, next(_serial))).SerializeToString())

    mix = {
        lambda: stub(encode(fresh_problem(MODELS)), timeout=60): 70,
        lambda: stub(repeated, timeout=60): 20,
        lambda: stub(repeated[:-7], timeout=60): 5,
        lambda: stub(hirschberg(), timeout=60): 3,
        lambda: stub(hirschberg(), timeout=0.002): 2,
    }

    def call() -> None:
        with suppress(grpc.RpcError):
            rng.choices(list(mix), list(mix.values()))[0]()

    throughput(call, count // 10)
    sizes = [server.memory()]
    for _ in range(10):
        throughput(call, count // 10)
        sizes.append(server.memory())
    growth = max(sizes) / sizes[0] - 1
    print(f"RSS over {count} mixed requests: from {sizes[0] / 1e6:.1f} MB, at most {growth:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soak", type=int, default=100_000, help="mixed requests; 0 skips them")
    soak_requests = parser.parse_args().soak
    with ExitStack() as stack:
        server = Server()
        stack.callback(server.kill)
        channel = stack.enter_context(calls.channel(server))
        client = stack.enter_context(haversack.Client(server.target))
        stub = calls.bytes_stub(channel)
        compare_with_echo(stub, client)
        beside_long_solves(server, channel, client)
        cancellation(server, channel)
        if server.metric("haversack_cache_hits_total"):
            sys.exit("some requests were answered from the cache")
        if soak_requests:
            soak(server, stub, soak_requests)
    overload.overload()
    overload.bursts()


if __name__ == "__main__":
    main()
