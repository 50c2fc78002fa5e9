"""Admission: when a solve may run, on how many threads, and in how much memory.

Nothing in a request says how long a search will take, or how much it will hold. So a solve climbs:

1. A trial in the express lane, whose threads and memory long solves never get. Almost every real
   problem ends here.
2. The main lane, on a small reservation that grows into whatever is free.
3. The main lane again, at the ceiling that the request implies, which it cannot outgrow.

A solve that moves up releases everything and starts over. Plans do not depend on memory or time, so
the answer is the same.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from haversack import __version__
from haversack.errors import Unavailable
from haversack.sizes import format_size
from haversack.v1.solver_pb2 import StatusResponse
from haversack.wire.rpc import Rpc
from haversack_server.answer import Answer
from haversack_server.config import Config
from haversack_server.errors import Overloaded
from haversack_server.lane import Lane, Lease
from haversack_server.memory import Shares
from haversack_server.metrics import Metrics
from haversack_solver import REVISION
from haversack_solver.errors import Error, LimitExceeded, OutOfWorkspace
from haversack_solver.workspace import Footprint, Workspace

_TRIAL_CPU_SECONDS = 0.025
# Handing a real graph's knapsack to a thread and back takes longer than solving it. So a problem of
# about that size is first tried on the event loop itself.
_INSTANT_CPU_SECONDS = 0.001
_INSTANT_BYTES = 128 << 10
STOPPING = "the server is stopping"


class _TrialOver(Error):
    pass


class _TrialWorkspace(Workspace):
    """Counts the solving thread's own CPU time, so that a busy machine ends no trial early."""

    def __init__(self, limit: int, seconds: float) -> None:
        super().__init__(limit)
        self._seconds = seconds
        self._ends_at: float | None = None

    def check(self) -> None:
        super().check()
        if self._ends_at is None:
            self._ends_at = time.thread_time() + self._seconds
        elif time.thread_time() > self._ends_at:
            raise _TrialOver


class Scheduler:
    def __init__(self, config: Config, shares: Shares, capacity: int, metrics: Metrics) -> None:
        """`capacity` is the memory of the main lane."""
        self._express = Lane(shares.express_threads * shares.express_bytes, shares.express_threads)
        self._main = Lane(capacity, config.threads)
        self._express_bytes = shares.express_bytes
        self._max_message = shares.max_message
        self._config = config
        self._metrics = metrics
        self._stopping = False
        self._threads = ThreadPoolExecutor(shares.express_threads + config.threads, "solve")
        self._queue_waits = {
            self._express: metrics.watch_lane("express", self._express),
            self._main: metrics.watch_lane("main", self._main),
        }

    async def solve(self, rpc: Rpc[Any, Any], problem: object, footprint: Footprint) -> Answer:
        def work(workspace: Workspace) -> Answer:
            plan = rpc.solver.solve(problem, workspace)
            facts = rpc.size(problem), rpc.unproven(plan), rpc.gap(plan)
            return Answer(rpc.encode_reply(plan), *facts, plan.stats)

        try:
            answer = await self._climb(work, footprint)
        except OutOfWorkspace as error:
            raise LimitExceeded(
                f"memory: the solve needs at least {error.needed} bytes "
                f"({format_size(error.needed)}), and this server can give one solve "
                f"{self._main.capacity} bytes ({format_size(self._main.capacity)})"
            ) from None
        self._metrics.solved(answer)
        return answer

    def status(self) -> StatusResponse:
        lanes = (self._express, self._main)
        return StatusResponse(
            version=__version__,
            revision=REVISION,
            memory_limit_bytes=self._config.memory_limit,
            max_solve_bytes=self._main.capacity,
            max_message_bytes=self._max_message,
            threads=self._config.threads,
            max_queue=self._config.max_queue,
            solves_running=sum(lane.running for lane in lanes),
            solves_waiting=sum(lane.depth for lane in lanes),
            reserved_bytes=sum(lane.reserved for lane in lanes),
        )

    def drain(self) -> None:
        """Send away the long solves that have not begun: another replica can start them sooner."""
        self._stopping = True
        self._main.dismiss_waiters(Unavailable, STOPPING)

    async def join(self) -> None:
        await asyncio.to_thread(self._threads.shutdown)

    async def _climb(self, work: Callable[[Workspace], Answer], footprint: Footprint) -> Answer:
        if footprint.least <= self._express_bytes and footprint.threads == 1:
            lease = await self._wait(self._express, self._express_bytes, 1)
            with contextlib.suppress(OutOfWorkspace, _TrialOver):
                return await self._try(work, lease, footprint.least <= _INSTANT_BYTES)

        capacity = self._main.capacity
        if footprint.least > capacity:
            raise OutOfWorkspace(footprint.least, capacity)
        ceiling = min(footprint.most, capacity)
        small = min(max(footprint.least, self._express_bytes), ceiling)
        try:
            return await self._run_long(work, small, footprint.threads, self._config.max_queue)
        except OutOfWorkspace as error:
            if error.needed > capacity:
                raise
        # It was admitted once, so a full queue does not turn it away now.
        return await self._run_long(work, ceiling, footprint.threads, None)

    async def _try(self, work: Callable[[Workspace], Answer], lease: Lease, tiny: bool) -> Answer:
        if tiny:
            outcome = _outcome(work, _TrialWorkspace(lease.size, _INSTANT_CPU_SECONDS))
            if not isinstance(outcome, _TrialOver):
                self._express.release(lease)
                if isinstance(outcome, Exception):
                    raise outcome
                return outcome
        workspace = _TrialWorkspace(lease.size, _TRIAL_CPU_SECONDS)
        return await self._run(work, self._express, lease, workspace)

    async def _run_long(
        self, work: Callable[[Workspace], Answer], size: int, threads: int, max_queue: int | None
    ) -> Answer:
        if self._stopping:
            raise Unavailable(STOPPING)
        lease: Lease | None
        if max_queue is None or self._main.depth < max_queue:
            lease = await self._wait(self._main, size, threads)
        elif (lease := self._main.try_acquire(size, threads)) is None:
            raise Overloaded(f"the server is full, with {self._main.depth} solves waiting")
        loop = asyncio.get_running_loop()

        async def resize(needed: int) -> int:
            # Some slack, so that a run of small allocations does not ask once for each.
            if not self._main.try_resize(lease, needed + self._express_bytes):
                self._main.try_resize(lease, needed)
            return lease.size

        def grow(needed: int) -> int:
            return asyncio.run_coroutine_threadsafe(resize(needed), loop).result()

        workspace = Workspace(size, threads=lease.slots, grow=grow)
        return await self._run(work, self._main, lease, workspace)

    async def _wait(self, lane: Lane, size: int, threads: int) -> Lease:
        start = time.perf_counter()
        try:
            return await lane.acquire(size, threads)
        finally:
            self._queue_waits[lane](time.perf_counter() - start)

    async def _run(
        self, work: Callable[[Workspace], Answer], lane: Lane, lease: Lease, workspace: Workspace
    ) -> Answer:
        loop = asyncio.get_running_loop()
        result: asyncio.Future[Answer | Exception] = loop.create_future()

        def finish(outcome: Answer | Exception) -> None:
            # Only now, and not when the caller leaves, is the memory really free.
            lane.release(lease)
            if not result.done():
                result.set_result(outcome)

        self._threads.submit(lambda: loop.call_soon_threadsafe(finish, _outcome(work, workspace)))
        try:
            outcome = await result
        except asyncio.CancelledError:
            workspace.cancel()
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def _outcome(work: Callable[[Workspace], Answer], workspace: Workspace) -> Answer | Exception:
    try:
        return work(workspace)
    except Error as error:
        # A traceback would keep the solver's frames, and their arrays, alive.
        error.__context__ = error.__cause__ = None
        return error.with_traceback(None)
    except MemoryError:
        return Overloaded("the operating system refused memory that is within --memory-limit")
    except Exception as error:
        return error
