"""A queue for memory and slots that neither deadlocks nor starves.

A lease gets all that it asks for at once, and a holder never waits for more: it grows at once or
not at all. So there is no deadlock.

Waiters are served in order of arrival, with one exception. A later one may go first if everyone
ahead of it would still fit beside it and the other overtakers. A waiter therefore waits only for
leases older than itself, and never starves, while modest work keeps flowing past an enormous one.
A lane whose leases are brief may rank its waiters instead, and then the lowest rank goes first.

A lane belongs to the event loop's thread.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter


@dataclass(eq=False)
class Lease:
    ticket: int
    """Order of arrival."""
    size: int
    slots: int
    rank: float = 0


class Lane:
    def __init__(self, capacity: int, slots: int) -> None:
        self.capacity = capacity
        self.reserved = 0
        self._free_slots = slots
        self._tickets = itertools.count()
        self._held: set[Lease] = set()
        self._waiting: dict[Lease, asyncio.Future[None]] = {}

    @property
    def running(self) -> int:
        return len(self._held)

    @property
    def depth(self) -> int:
        return len(self._waiting)

    def try_acquire(self, size: int, slots: int = 1) -> Lease | None:
        """Lease `size` bytes, one slot, and up to `slots` if more are free, without waiting."""
        lease = Lease(next(self._tickets), size, slots)
        if not self._free_slots or size > self._room(lease):
            return None
        self._grant(lease)
        return lease

    async def acquire(
        self,
        size: int,
        slots: int = 1,
        *,
        rank: float = 0,
        until: Callable[[], float] = lambda: math.inf,
    ) -> Lease:
        """Like `try_acquire`, but wait. `size` is at most the capacity.

        Raises `TimeoutError` when the monotonic clock passes `until()`, which may move later.
        """
        if (lease := self.try_acquire(size, slots)) is not None:
            return lease
        lease = Lease(next(self._tickets), size, slots, rank)
        granted = self._waiting[lease] = asyncio.get_running_loop().create_future()
        try:
            while not granted.done() and (left := until() - time.monotonic()) < math.inf:
                if left <= 0:
                    raise TimeoutError
                await asyncio.wait([granted], timeout=left)
            await granted
        except BaseException:
            granted.cancel()
            self.release(lease)
            raise
        return lease

    def try_resize(self, lease: Lease, size: int) -> bool:
        """Change a lease's size if that is possible now. Shrinking always is."""
        growth = size - lease.size
        if growth > 0 and growth > self._room(lease):
            return False
        self.reserved += growth
        lease.size = size
        if growth < 0:
            self._dispatch()
        return True

    def release(self, lease: Lease) -> None:
        self._waiting.pop(lease, None)
        if lease in self._held:
            self._held.remove(lease)
            self.reserved -= lease.size
            self._free_slots += lease.slots
        self._dispatch()

    def dismiss_waiters(self, error: type[Exception], message: str) -> None:
        waiting, self._waiting = self._waiting, {}
        for granted in waiting.values():
            if not granted.done():
                granted.set_exception(error(message))

    def _room(self, lease: Lease) -> int:
        """The bytes that `lease` may take without delaying anyone who came before it."""
        ahead = (waiter for waiter in self._waiting if waiter.ticket < lease.ticket)
        return min([self.capacity - self.reserved, *map(self._spare_beside, ahead)])

    def _spare_beside(self, waiter: Lease) -> int:
        overtakers = sum(held.size for held in self._held if held.ticket > waiter.ticket)
        return self.capacity - waiter.size - overtakers

    def _dispatch(self) -> None:
        room = self.capacity - self.reserved
        for lease in sorted(self._waiting, key=attrgetter("rank")):
            if not self._free_slots or room < 0:
                break
            granted = self._waiting[lease]
            if granted.done():  # Cancelled, and about to leave the queue.
                continue
            if lease.size <= room:
                room -= lease.size
                del self._waiting[lease]
                self._grant(lease)
                granted.set_result(None)
            else:
                room = min(room, self._spare_beside(lease))

    def _grant(self, lease: Lease) -> None:
        lease.slots = min(lease.slots, self._free_slots)
        self._free_slots -= lease.slots
        self.reserved += lease.size
        self._held.add(lease)
