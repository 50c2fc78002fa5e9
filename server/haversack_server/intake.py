"""Reads requests off the wire, no faster than there is memory to hold them.

gRPC would read every unary request in full before calling its handler, so that a few hundred large
ones could exhaust any limit. The handlers are therefore registered as client streams, which look
the same on the wire. HTTP/2 flow control then keeps a request on its sender's side until we ask.

Once asked, gRPC delivers the whole request, and only then do we learn its size. So a request has
three separate shares of memory:

1. One of a few readers, each with room for the largest request, whatever was announced. Nothing
   waits for other memory while it has a reader, so small requests always get through.
2. Room to be held in until it is answered. A request that announces its size waits for that room
   before it is read. Any other is refused if there is none.
3. Room for the copies that decoding makes.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from haversack.errors import Unavailable
from haversack.wire.rpc import REQUEST_BYTES_KEY
from haversack_server.errors import CutOff, Overloaded
from haversack_server.forecast import latest_start
from haversack_server.lane import Lane, Lease
from haversack_server.memory import DECODING_FACTOR, READERS, SMALL_REQUEST_BYTES, Shares
from haversack_server.metrics import Metrics
from haversack_solver.errors import InvalidProblem, LimitExceeded

T = TypeVar("T")

# A sender that stalls must not keep a reader from others.
_READ_SECONDS = 15.0
_CONTENDED_READ_SECONDS = 2.0
# Those are counted in ticks, so that a pause of the server's own is not held against the sender.
_TICK_SECONDS = 0.25
# How long gRPC may take to end a call whose request it has refused.
_CUT_OFF_SECONDS = 1.0
# A request is held as its bytes and its arrays, and in the end as a smaller reply.
_HELD_FACTOR = 2
_REPLY_SHARE = 4
_NO_ROOM = "the server is full, with no room for another large request"


class Intake:
    def __init__(self, shares: Shares, metrics: Metrics) -> None:
        self.max_message = shares.max_message
        self.readers = Lane(0, READERS)
        self.large_readers = Lane(0, READERS // 2)
        """Requests that announce a large size may be slow, so they get only half the readers."""
        self.held = Lane(shares.held, shares.max_calls)
        self._decoders = Lane(DECODING_FACTOR * shares.max_message, 2)
        metrics.intake_bytes.set_function(lambda: self.held.reserved + self._decoders.reserved)

    def upload(self, announced: str | None) -> "Upload":
        """Prepare to read a request, whose sender may have announced its size."""
        if announced is None:
            return Upload(self, None)
        if not (announced.isascii() and announced.isdigit() and len(announced) < 20):
            raise InvalidProblem(f"{REQUEST_BYTES_KEY} is not a number of bytes")
        if int(announced) > self.max_message:
            raise LimitExceeded(
                f"message size: the request has {announced} bytes, "
                f"and this server accepts {self.max_message}"
            )
        return Upload(self, int(announced))

    async def decode(self, decoder: Callable[[bytes], T], data: bytes) -> T:
        """On a thread, smallest first, if the request is large enough to hold up other calls."""
        if len(data) <= SMALL_REQUEST_BYTES:
            return decoder(data)
        lease = await self._decoders.acquire(DECODING_FACTOR * len(data), rank=len(data))
        decoding = asyncio.get_running_loop().run_in_executor(None, decoder, data)
        # The thread goes on, with its memory, even if the caller leaves.
        decoding.add_done_callback(lambda _: self._decoders.release(lease))
        return await asyncio.shield(decoding)


class Upload:
    """One request, and the memory that is reserved for it until `close`."""

    def __init__(self, intake: Intake, announced: int | None) -> None:
        self._intake = intake
        self._announced = announced
        self._is_announced_large = (announced or 0) > SMALL_REQUEST_BYTES
        self._leases: dict[Lane, Lease] = {}
        self._users = 1

    async def read(self, receive: Callable[[], Awaitable[object]], deadline: float) -> bytes:
        """The request. It keeps its reader until `hold` or `close`."""
        intake, announced = self._intake, self._announced
        if announced is not None and self._is_announced_large:
            until = latest_start(time.monotonic(), deadline)
            try:
                held = await intake.held.acquire(_HELD_FACTOR * announced, until=lambda: until)
            except TimeoutError:
                raise Overloaded(_NO_ROOM) from None
            self._leases[intake.held] = held
            self._leases[intake.large_readers] = await intake.large_readers.acquire(0)
        # Newest first, so that a small request does not wait for a whole burst of unknown sizes.
        self._leases[intake.readers] = await intake.readers.acquire(0, rank=-time.monotonic())
        try:
            data = await self._receive(receive)
        except asyncio.CancelledError:
            if self._is_announced_large:
                raise
            raise CutOff(
                f"message size: the request is past the {intake.max_message} bytes that this "
                "server accepts, unless its caller left while sending it"
            ) from None
        if announced is not None and len(data) > announced:
            raise InvalidProblem(f"the request is larger than its {REQUEST_BYTES_KEY} says")
        return data

    def hold(self, size: int, is_repeat: bool) -> None:
        """Swap the reader for room to stay in. A repeat of a known request needs only its reply."""
        held = self._intake.held
        needed = size // _REPLY_SHARE if is_repeat else size * _HELD_FACTOR
        if held in self._leases:
            held.try_resize(self._leases[held], needed)
        elif size > SMALL_REQUEST_BYTES:
            if (lease := held.try_acquire(needed)) is None:
                raise Overloaded(_NO_ROOM)
            self._leases[held] = lease
        self._release(self._intake.readers, self._intake.large_readers)

    @contextlib.contextmanager
    def retained(self) -> Iterator[None]:
        """Put off `close`, for a solve that other callers may keep going."""
        self._users += 1
        try:
            yield
        finally:
            self.close()

    def close(self) -> None:
        self._users -= 1
        if not self._users:
            self._release(*self._leases)

    async def _receive(self, receive: Callable[[], Awaitable[object]]) -> bytes:
        receiving, waited = asyncio.ensure_future(receive()), 0.0
        try:
            while not (await asyncio.wait([receiving], timeout=_TICK_SECONDS))[0]:
                waited += _TICK_SECONDS
                is_in_the_way = self._intake.readers.depth and not self._is_announced_large
                if waited >= (_CONTENDED_READ_SECONDS if is_in_the_way else _READ_SECONDS):
                    raise Unavailable(f"the request took over {waited:g} s to arrive")
        finally:
            receiving.cancel()
        if isinstance(data := receiving.result(), bytes):
            return data
        # gRPC reports an oversized request as no request, and then cancels this task.
        self._release(*self._leases)
        await asyncio.sleep(_CUT_OFF_SECONDS)
        raise InvalidProblem("the call holds no request")

    def _release(self, *lanes: Lane) -> None:
        for lane in lanes:
            if lane in self._leases:
                lane.release(self._leases.pop(lane))
