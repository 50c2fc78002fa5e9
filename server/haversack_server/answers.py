"""Answers that need no new solve: those in the cache, and those already being computed.

Hundreds of ranks send the same bytes in the same second. Requests are therefore known by a hash of
their bytes, and only the first is ever decoded.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass

from cachetools import LRUCache

from haversack_server.answer import Answer
from haversack_server.metrics import Metrics

# The key, the Answer and its Stats, and the cache's own three tables.
_ENTRY_OVERHEAD_BYTES = 768

Key = tuple[str, bytes]
Solve = Callable[[Callable[[], float]], Coroutine[None, None, Answer]]
"""It is given a function that tells the latest deadline among those who wait for it."""


@dataclass
class _Flight:
    task: asyncio.Task[Answer]
    deadlines: list[float]
    """One for each caller."""


class Answers:
    def __init__(self, cache_bytes: int, metrics: Metrics) -> None:
        self._cache: LRUCache[Key, Answer] = LRUCache(cache_bytes, getsizeof=_weight)
        self._flights: dict[Key, _Flight] = {}
        self._metrics = metrics
        metrics.cache_bytes.set_function(lambda: self._cache.currsize)

    def __contains__(self, key: Key) -> bool:
        return key in self._cache or key in self._flights

    async def get(self, key: Key, solve: Solve, deadline: float) -> tuple[Answer, str]:
        """The answer and its source. A solve goes on for as long as anyone is waiting for it."""
        if (answer := self._cache.get(key)) is not None:
            self._metrics.cache_hits.inc()
            return answer, "cache"
        if (flight := self._flights.get(key)) is not None:
            self._metrics.shared_hits.inc()
            source = "shared"
        else:
            self._metrics.cache_misses.inc()
            source = "solved"
            deadlines: list[float] = []
            task = asyncio.create_task(self._fly(key, solve, deadlines))
            flight = self._flights[key] = _Flight(task, deadlines)
        flight.deadlines.append(deadline)
        try:
            return await asyncio.shield(flight.task), source
        finally:
            flight.deadlines.remove(deadline)
            if not flight.deadlines:
                del self._flights[key]
                flight.task.cancel()

    async def _fly(self, key: Key, solve: Solve, deadlines: list[float]) -> Answer:
        answer = await solve(lambda: max(deadlines, default=0.0))
        if _weight(answer) <= self._cache.maxsize:
            self._cache[key] = answer
        return answer


def _weight(answer: Answer) -> int:
    return len(answer.reply) + _ENTRY_OVERHEAD_BYTES
