"""The `Solve` RPC: knapsack problems and their plans on the wire."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from haversack.errors import InvalidReply
from haversack.v1 import solver_pb2 as pb
from haversack.wire import rpc
from haversack_solver import REVISION
from haversack_solver.errors import BadPlan, InvalidProblem
from haversack_solver.knapsack.plan import Plan, checked_plan
from haversack_solver.knapsack.problem import Problem

_METHOD_CODES = {"auto": pb.METHOD_AUTO, "hirschberg": pb.METHOD_HIRSCHBERG}
_METHOD_NAMES = {pb.METHOD_UNSPECIFIED: "auto"} | {
    code: name for name, code in _METHOD_CODES.items()
}


def _encode_request(problem: Problem, required_revision: int) -> bytes:
    return pb.SolveRequest(
        memory=_encode_numbers(problem.memory),
        runtime=_encode_numbers(problem.runtime),
        budget=_encode_number(problem.budget),
        method=_METHOD_CODES[problem.method],
        effort=problem.effort,
        scale=problem.scale,
        required_revision=required_revision,
    ).SerializeToString()


def _decode_request(data: bytes) -> Problem:
    request = rpc.parse_request(pb.SolveRequest, data)
    # First, because another revision's client may know methods and limits that this one does not.
    rpc.check_revision(request.required_revision)
    budget = _decode_number(request.budget)
    if budget is None:
        raise InvalidProblem("budget is missing")
    if request.method not in _METHOD_NAMES:
        raise InvalidProblem(f"method {request.method} is not known to this server")
    return Problem.of(
        _decode_numbers(request.memory, "memory"),
        _decode_numbers(request.runtime, "runtime"),
        budget,
        method=_METHOD_NAMES[request.method],
        effort=request.effort if request.HasField("effort") else None,
        scale=request.scale if request.HasField("scale") else None,
    )


def _encode_reply(plan: Plan) -> bytes:
    return pb.SolveResponse(
        saved=plan.saved,
        memory_used=_encode_number(plan.memory_used),
        runtime_saved=_encode_number(plan.runtime_saved),
        optimal=plan.optimal,
        upper_bound=_encode_number(plan.upper_bound),
        stats=rpc.encode_stats(plan.stats),
        revision=REVISION,
    ).SerializeToString()


def _decode_reply(data: bytes, problem: Problem, required_revision: int) -> Plan:
    """The totals are computed here from the problem. The server's own are not relied on."""
    reply = rpc.parse_reply(pb.SolveResponse, data)
    upper_bound = _decode_number(reply.upper_bound)
    if upper_bound is None:
        raise InvalidReply("the reply has no upper_bound")
    rpc.check_revision(required_revision, reply.revision)
    try:
        return checked_plan(
            problem,
            np.array(reply.saved, dtype=np.int64),
            optimal=reply.optimal,
            upper_bound=upper_bound,
            stats=rpc.decode_stats(reply.stats),
        )
    except BadPlan as error:
        raise InvalidReply(f"the reply is not a valid plan: {error}") from None


def _encode_number(value: float) -> pb.Number:
    return pb.Number(integer=value) if isinstance(value, int) else pb.Number(real=value)


def _decode_number(number: pb.Number) -> float | None:
    field = number.WhichOneof("value")
    return None if field is None else getattr(number, field)


def _encode_numbers(values: NDArray[Any]) -> pb.Numbers:
    if values.dtype.kind == "i":
        return pb.Numbers(integers=values.tolist())
    return pb.Numbers(reals=values.tolist())


def _decode_numbers(numbers: pb.Numbers, field: str) -> NDArray[Any]:
    if not numbers.reals:
        return np.array(numbers.integers, dtype=np.int64)
    if numbers.integers:
        raise InvalidProblem(f"{field} has both integers and reals")
    return np.array(numbers.reals, dtype=np.float64)


SOLVE: rpc.Rpc[Problem, Plan] = rpc.Rpc(
    name="Solve",
    solver_module="haversack_solver.knapsack.solver",
    encode_request=_encode_request,
    decode_request=_decode_request,
    encode_reply=_encode_reply,
    decode_reply=_decode_reply,
    size=lambda problem: len(problem.memory),
    unproven=lambda plan: not plan.optimal,
    gap=lambda plan: 0.0 if plan.optimal else 1 - plan.runtime_saved / (plan.upper_bound or 1),
)
