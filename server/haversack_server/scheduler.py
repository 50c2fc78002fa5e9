"""Admission: when a solve may run, on how many threads, and in how much memory.

Nothing in a request says how long a search will take, or how much it will hold. So a solve climbs:

1. A trial in the express lane, whose threads and memory long solves never get. The smallest problem
   goes first. Almost every real knapsack ends here.
2. The main lane, on a small reservation that grows into whatever is free.
3. The main lane again, at the ceiling that the request implies, which it cannot outgrow.

A solve that moves up releases everything and starts over. Plans do not depend on memory or time, so
the answer is the same. One that would wait too long for its deadline is refused instead.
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
from haversack_server.forecast import Forecast, Job, latest_start
from haversack_server.lane import Lane, Lease
from haversack_server.memory import Shares
from haversack_server.metrics import Metrics
from haversack_solver import REVISION
from haversack_solver.errors import Error, LimitExceeded, OutOfWorkspace
from haversack_solver.workspace import Footprint, Workspace

_TRIAL_CPU_SECONDS = 0.025
# Handing a real graph's knapsack to a thread and back takes longer than solving it. So a problem of
# about that size is first tried on the event loop itself, where it waits for no other trial.
_INSTANT_CPU_SECONDS = 0.001
_INSTANT_BYTES = 128 << 10
STOPPING = "the server is stopping"

_Work = Callable[[Workspace], Answer]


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
        self._forecast = Forecast(config.threads)
        self._stopping = False
        self._threads = ThreadPoolExecutor(shares.express_threads + config.threads, "solve")
        self._queue_waits = {
            self._express: metrics.watch_lane("express", self._express),
            self._main: metrics.watch_lane("main", self._main),
        }

    async def solve(
        self,
        rpc: Rpc[Any, Any],
        problem: object,
        footprint: Footprint,
        deadline: Callable[[], float],
    ) -> Answer:
        def work(workspace: Workspace) -> Answer:
            plan = rpc.solver.solve(problem, workspace)
            facts = rpc.size(problem), rpc.unproven(plan), rpc.gap(plan)
            return Answer(rpc.encode_reply(plan), *facts, plan.stats)

        kind = rpc.name, rpc.size(problem).bit_length(), footprint.least.bit_length()
        is_search = footprint.least < footprint.most
        try:
            answer = await self._climb(work, footprint, Job((*kind, is_search), deadline))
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

    async def _climb(self, work: _Work, footprint: Footprint, job: Job) -> Answer:
        if footprint.least <= self._express_bytes and footprint.threads == 1:
            with contextlib.suppress(OutOfWorkspace, _TrialOver):
                return await self._try(work, footprint, job)

        capacity = self._main.capacity
        if footprint.least > capacity:
            raise OutOfWorkspace(footprint.least, capacity)
        ceiling = min(footprint.most, capacity)
        small = min(max(footprint.least, self._express_bytes), ceiling)
        try:
            return await self._run_long(work, job, small, footprint.threads, self._config.max_queue)
        except OutOfWorkspace as error:
            if error.needed > capacity:
                raise
        # It was admitted once, so a full queue does not turn it away now.
        return await self._run_long(work, job, ceiling, footprint.threads, None)

    async def _try(self, work: _Work, footprint: Footprint, job: Job) -> Answer:
        if not self._forecast.is_worth_a_trial(job.kind):
            raise _TrialOver
        if footprint.least <= _INSTANT_BYTES:
            outcome = _outcome(work, _TrialWorkspace(self._express_bytes, _INSTANT_CPU_SECONDS))
            if not isinstance(outcome, _TrialOver):
                self._queue_waits[self._express](0)
                if isinstance(outcome, Exception):
                    raise outcome
                return outcome
        lease = await self._wait(self._express, job, self._express_bytes, rank=footprint.least)
        if not self._forecast.is_worth_a_trial(job.kind):
            self._express.release(lease)
            raise _TrialOver
        start, workspace = time.monotonic(), _TrialWorkspace(lease.size, _TRIAL_CPU_SECONDS)
        try:
            return await self._run(work, self._express, lease, workspace)
        except _TrialOver:
            # The size of a search says little of its time, so an easy one never loses its trial.
            if footprint.least == footprint.most:
                self._forecast.trial_ran_out(job.kind, time.monotonic() - start)
            raise

    async def _run_long(
        self, work: _Work, job: Job, size: int, threads: int, max_queue: int | None
    ) -> Answer:
        if self._stopping:
            raise Unavailable(STOPPING)
        seconds = self._forecast.seconds(job.kind)
        if (lease := self._main.try_acquire(size, threads)) is not None:
            self._queue_waits[self._main](0)
        elif max_queue is not None and self._main.depth >= max_queue:
            raise Overloaded(f"the server is full, with {self._main.depth} solves waiting")
        else:
            now, wait = time.monotonic(), self._forecast.wait_seconds()
            if now + wait > latest_start(now, job.deadline(), seconds):
                raise Overloaded(
                    f"the server is too busy for this deadline: the solve would wait about "
                    f"{wait:.1f} s, and then take about {seconds:.1f} s"
                )
        with self._forecast.admitted(job):
            lease = lease or await self._wait(self._main, job, size, threads, seconds=seconds)
            job.began, job.threads = time.monotonic(), lease.slots
            return await self._run(work, self._main, lease, self._growing_workspace(lease))

    def _growing_workspace(self, lease: Lease) -> Workspace:
        loop = asyncio.get_running_loop()

        async def resize(needed: int) -> int:
            # Some slack, so that a run of small allocations does not ask once for each.
            if not self._main.try_resize(lease, needed + self._express_bytes):
                self._main.try_resize(lease, needed)
            return lease.size

        def grow(needed: int) -> int:
            return asyncio.run_coroutine_threadsafe(resize(needed), loop).result()

        return Workspace(lease.size, threads=lease.slots, grow=grow)

    async def _wait(
        self, lane: Lane, job: Job, size: int, threads: int = 1, rank: int = 0, seconds: float = 0
    ) -> Lease:
        """`seconds` is what the solve is expected to take once it has the lease."""
        start = time.monotonic()
        try:
            return await lane.acquire(
                size, threads, rank=rank, until=lambda: latest_start(start, job.deadline(), seconds)
            )
        except TimeoutError:
            raise Overloaded(
                "the server is too busy for this deadline: the solve has waited "
                f"{time.monotonic() - start:.1f} s"
            ) from None
        finally:
            self._queue_waits[lane](time.monotonic() - start)

    async def _run(self, work: _Work, lane: Lane, lease: Lease, workspace: Workspace) -> Answer:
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


def _outcome(work: _Work, workspace: Workspace) -> Answer | Exception:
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
