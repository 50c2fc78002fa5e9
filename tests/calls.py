"""Raw gRPC calls, as a client in another language would make them, and problems to put in them."""

import grpc
import numpy as np

from haversack.v1 import solver_pb2 as pb
from haversack.v1 import solver_pb2_grpc

SMALL = {"memory": [3, 4, 5], "runtime": [4, 5, 7], "budget": 8}
SMALL_SAVED = (0, 2)


def dense(items, budget, seed=0):
    """Arguments of a `hirschberg` solve that fills `items` rows of about `budget` cells."""
    rng = np.random.default_rng(seed)
    return {
        "memory": rng.integers(1, 4 * budget // items, items),
        "runtime": rng.integers(1, 10**4, items),
        "budget": budget,
        "method": "hirschberg",
    }


def slow(seed=0):
    """Long enough to act on while it runs, and short enough to wait for."""
    return dense(2000, 6_000_000, seed)


def brief(seed=0):
    """Too large for the express lane, but soon over unless a `Gate` holds it."""
    return dense(30, 5_000_000, seed)


def endless(seed=0):
    """Runs for minutes, in tens of megabytes."""
    return dense(200_000, 8_000_000, seed)


def request(memory, runtime, budget, method="auto", **fields):
    return pb.SolveRequest(
        memory=pb.Numbers(integers=np.asarray(memory).tolist()),
        runtime=pb.Numbers(integers=np.asarray(runtime).tolist()),
        budget=pb.Number(integer=budget),
        method=f"METHOD_{method.upper()}",
        **fields,
    )


def channel(server):
    """A connection of its own, with no retries."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    return grpc.insecure_channel(server.target, options)


def solve_stub(channel):
    return solver_pb2_grpc.SolverServiceStub(channel).Solve


def bytes_stub(channel, method="Solve"):
    return channel.unary_unary(f"/haversack.v1.SolverService/{method}")
