"""How long solves will take, judged by recent ones of their kind, and how long one may wait.

A queue that admits everyone serves no one under overload, because each solve starts just before its
deadline. A forecast lets the server refuse at once what it would only start too late.
"""

import contextlib
import statistics
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from cachetools import TTLCache

_SAMPLES = 5
_KINDS = 1024
# A kind that is always refused is never measured again, so its figures must lapse.
_MEMORY_SECONDS = 600
_MARGIN = 1.25
# Trials that run out then take at most a twentieth of a thread for each kind.
_REST_FACTOR = 20


def latest_start(now: float, deadline: float, expected_seconds: float = 0.0) -> float:
    """Half of the time left is kept for the solve, or more if it is expected to need more."""
    return min((now + deadline) / 2, deadline - expected_seconds)


@dataclass(eq=False)
class Job:
    """One solve, on its way through the lanes."""

    kind: Hashable
    """Solves of one kind are expected to take about as long as each other."""
    deadline: Callable[[], float]
    """The latest among its callers, on the monotonic clock. It is infinite if one has none."""
    began: float | None = None
    threads: int = 1

    def thread_seconds(self) -> float:
        return 0.0 if self.began is None else (time.monotonic() - self.began) * self.threads


class Forecast:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._recent: TTLCache[Hashable, list[float]] = TTLCache(_KINDS, _MEMORY_SECONDS)
        self._rests_until: dict[Hashable, float] = {}
        self._admitted: set[Job] = set()

    def seconds(self, kind: Hashable) -> float:
        """On one thread, with a margin. It is 0 for a kind that has not been seen."""
        return _MARGIN * statistics.median(self._recent.get(kind, [0.0]))

    def wait_seconds(self) -> float:
        """Until the main lane has worked through all that it has admitted."""
        expected = {kind: self.seconds(kind) for kind in {job.kind for job in self._admitted}}
        left = (max(expected[job.kind] - job.thread_seconds(), 0) for job in self._admitted)
        return sum(left) / self._threads

    @contextlib.contextmanager
    def admitted(self, job: Job) -> Iterator[None]:
        """Count the job as work ahead of others, and learn its time if it finishes."""
        job.began = None
        self._admitted.add(job)
        try:
            yield
        finally:
            self._admitted.remove(job)
        recent = [*self._recent.get(job.kind, []), job.thread_seconds()]
        self._recent[job.kind] = recent[-_SAMPLES:]

    def trial_ran_out(self, kind: Hashable, seconds: float) -> None:
        self._rests_until[kind] = time.monotonic() + _REST_FACTOR * seconds

    def is_worth_a_trial(self, kind: Hashable) -> bool:
        return time.monotonic() >= self._rests_until.get(kind, 0.0)
