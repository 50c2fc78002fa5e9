"""The `PlanPeak` RPC: graphs and the tensors chosen from them on the wire."""

import numpy as np

from haversack.errors import InvalidReply, RevisionMismatch
from haversack.v1 import solver_pb2 as pb
from haversack.wire import rpc
from haversack_solver import REVISION
from haversack_solver.errors import BadPlan
from haversack_solver.peak.plan import Selection, checked_timeline
from haversack_solver.peak.problem import COLUMNS, Graph, GraphProblem


def _encode_request(problem: GraphProblem, required_revision: int) -> bytes:
    graph = problem.graph
    columns = {name: getattr(graph, name).tolist() for name in COLUMNS}
    return pb.PlanPeakRequest(
        graph=pb.Graph(forward_operations=graph.forward_operations, **columns),
        peak_bytes=problem.peak_bytes,
        effort=problem.effort,
        required_revision=required_revision,
    ).SerializeToString()


def _decode_request(data: bytes) -> GraphProblem:
    request = rpc.parse_request(pb.PlanPeakRequest, data)
    rpc.check_revision(request.required_revision)
    columns = {name: np.array(getattr(request.graph, name)) for name in COLUMNS}
    return GraphProblem.of(
        Graph.of(request.graph.forward_operations, **columns),
        request.peak_bytes,
        effort=request.effort if request.HasField("effort") else None,
    )


def _encode_reply(selection: Selection) -> bytes:
    return pb.PlanPeakResponse(
        saved=selection.saved,
        peak_bytes=selection.peak_bytes,
        fits=selection.fits,
        stats=rpc.encode_stats(selection.stats),
        revision=REVISION,
    ).SerializeToString()


def _decode_reply(data: bytes, problem: GraphProblem, required_revision: int) -> Selection:
    reply = rpc.parse_reply(pb.PlanPeakResponse, data)
    if not reply.revision:
        raise InvalidReply("the reply has no revision")
    rpc.check_revision(required_revision, reply.revision)
    if reply.revision == 1 and not problem.graph.is_plain:
        raise RevisionMismatch("the server has solver revision 1, which cannot read this graph")
    stats = rpc.decode_stats(reply.stats)
    selection = Selection(tuple(reply.saved), reply.peak_bytes, reply.fits, stats)
    try:
        checked_timeline(problem, selection)
    except BadPlan as error:
        raise InvalidReply(f"the reply is not a valid plan: {error}") from None
    return selection


PLAN_PEAK: rpc.Rpc[GraphProblem, Selection] = rpc.Rpc(
    name="PlanPeak",
    solver_module="haversack_solver.peak.solver",
    encode_request=_encode_request,
    decode_request=_decode_request,
    encode_reply=_encode_reply,
    decode_reply=_decode_reply,
    size=lambda problem: problem.graph.operations,
    unproven=lambda selection: not selection.fits,
)
