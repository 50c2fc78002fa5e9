"""The one way to a plan: in this process, from a server, or from a server with a fallback.

The fallback is the promise that the service is never why training fails. A job believes only a
server of its own solver revision, so a plan is the same wherever it was computed, on every rank.
"""

import contextlib
import os
import time

from haversack import local, resources, warm_up
from haversack.errors import OffloadingUnknown, warn
from haversack.remote.connection import Connection, resolve_timeout
from haversack.remote.credentials import TLS, Token
from haversack.step.report import StepReport
from haversack.v1 import solver_pb2 as pb
from haversack.wire.knapsack import SOLVE
from haversack.wire.peak import PLAN_PEAK
from haversack.wire.rpc import REPORT_STEP, PlanT, ProblemT, Rpc
from haversack.wire.step import ALLOCATE
from haversack_solver import REVISION
from haversack_solver.errors import Error, InvalidProblem, LimitExceeded
from haversack_solver.knapsack.plan import Plan
from haversack_solver.knapsack.problem import Problem
from haversack_solver.peak.plan import Selection
from haversack_solver.peak.problem import GraphProblem

IN_PROCESS = "in-process"

# Every rank on a node may fall back at the same moment, beside the job's own memory.
_LOCAL_MEMORY_LIMIT = 2 << 30
# Seconds that a failed server is left alone. It doubles with each further failure.
_FIRST_PAUSE = 300.0
_TELLING_SECONDS = 2.0


class Planner:
    """Safe across threads and forks."""

    def __init__(
        self,
        target: str | None,
        *,
        on_error: str = "local",
        tls: TLS | bool | None = None,
        token: Token | None = None,
        timeout: float | None = None,
        for_job: bool = True,
    ) -> None:
        """The command is no job: it takes any revision, and all the memory that there is."""
        if on_error not in ("local", "raise"):
            raise ValueError(f"on_error must be 'local' or 'raise', not {on_error!r}")
        if target is None:
            target = os.environ.get("HAVERSACK_TARGET")
        self._connection = Connection(target, tls, token) if target else None
        self._falls_back = on_error == "local"
        self._revision = REVISION if for_job else 0
        self._timeout = resolve_timeout(timeout)
        self._memory_limit = local.memory_limit(
            _LOCAL_MEMORY_LIMIT if for_job else resources.memory_limit()
        )
        self._pause = _FIRST_PAUSE
        self._paused_until = float("-inf")
        self._warned: dict[type[Error], object] = {}

    def solve(self, problem: Problem) -> tuple[Plan, str]:
        """The plan, and where it was solved."""
        return self.ask(SOLVE, problem)

    def plan_peak(self, problem: GraphProblem) -> tuple[Selection, str]:
        return self.ask(PLAN_PEAK, problem)

    def expect_graphs(self) -> None:
        if self._connection is None:
            warm_up.start()

    def tell(self, step: StepReport) -> None:
        """Give the server a step's figures, if it is there and takes them at once."""
        if self._connection is None or time.monotonic() < self._paused_until:
            return
        figures = {"limit_bytes": step.limit_bytes, "measured_bytes": step.measured_bytes}
        figures |= {"offloaded_bytes": step.offloaded_bytes}
        request = pb.ReportStepRequest(recomputed_share=step.recomputed_share, **figures)
        with contextlib.suppress(Error):
            self._connection.call(REPORT_STEP, request.SerializeToString(), _TELLING_SECONDS)
        self._connection.channel.close_if_idle()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.channel.close()

    def ask(self, rpc: Rpc[ProblemT, PlanT], problem: ProblemT) -> tuple[PlanT, str]:
        if self._connection is not None and time.monotonic() >= self._paused_until:
            try:
                plan = self._connection.ask(rpc, problem, self._timeout, self._revision)
            except Error as error:
                may_fall_back = self._falls_back or isinstance(error, OffloadingUnknown)
                if isinstance(error, InvalidProblem) or not may_fall_back:
                    raise
                self._remember(error)
            else:
                self._pause = _FIRST_PAUSE
                self._warned = {k: v for k, v in self._warned.items() if k is OffloadingUnknown}
                return plan, self._connection.target
            finally:
                # Connecting takes a millisecond. A job should not train with gRPC's threads in it.
                self._connection.channel.close_if_idle()
        if rpc is not ALLOCATE:
            warm_up.wait()
        return local.solve_in_process(rpc, problem, self._memory_limit), IN_PROCESS

    def _remember(self, error: Error) -> None:
        # These concern one problem. Any other failure would strike the next graph too.
        now = time.monotonic()
        if not isinstance(error, LimitExceeded | OffloadingUnknown) and now >= self._paused_until:
            self._paused_until = now + self._pause
            self._pause *= 2
        # setdefault is atomic, so one thread warns without a lock that a fork could leave held.
        # The error itself is not kept, since its traceback holds the job's tensors.
        if self._warned.setdefault(type(error), token := object()) is token:
            warn(f"{error}. Haversack computes the same plan in-process instead.")
