"""What is kept of a job, in memory and in the store: a record for each process, and its past.

Records never change, so any thread may read them. A change to their fields that an older server
could not read needs a new `stores.interface.FORMAT`.
"""

import hashlib
import json
from typing import NamedTuple

import msgspec

from haversack.v1 import jobs_pb2 as pb
from haversack.wire.jobs import MAX_FIGURE
from haversack_server.jobs.stores.interface import Row

ENDED = frozenset({pb.STATE_FINISHED, pb.STATE_FAILED, pb.STATE_OUT_OF_MEMORY})


class JobId(NamedTuple):
    team: str
    name: str

    def digest(self) -> str:
        """Stands for the job in a store's keys, which then hold no caller's text."""
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:32]


class Totals(msgspec.Struct, frozen=True, gc=False):
    """Integers, because a counter that falls by a rounding error looks like one that was reset."""

    out_of_memory_errors: int = 0
    elapsed_ms: int = 0
    fitting_ms: int = 0

    @classmethod
    def sum(cls, parts: "list[Totals]") -> "Totals":
        return cls(
            out_of_memory_errors=min(sum(part.out_of_memory_errors for part in parts), MAX_FIGURE),
            elapsed_ms=min(sum(part.elapsed_ms for part in parts), MAX_FIGURE),
            fitting_ms=min(sum(part.fitting_ms for part in parts), MAX_FIGURE),
        )


class RankRecord(msgspec.Struct, frozen=True, gc=False, tag="rank"):
    """The latest report of one process. Times are the server's, in seconds since 1970."""

    job: JobId
    process: str
    run: str
    rank: int
    sequence: int
    state: int
    first_heard_at: float
    started_at: float
    reported_at: float
    patience_seconds: float
    """How long it may be silent before it is lost."""
    out_of_memory_at: float
    """When its latest out-of-memory error was first reported, or 0."""
    totals: Totals
    report: bytes
    """A `ReportRequest` without the job's name and team."""

    @property
    def key(self) -> str:
        process = hashlib.sha256(self.process.encode()).hexdigest()[:24]
        return f"{self.job.digest()}:{process}"

    @property
    def version(self) -> str:
        return _version(self.sequence, self.reported_at)


class Past(msgspec.Struct, frozen=True, gc=False, tag="past"):
    """What remains of a job's earlier launches. With only `until` set, it forgets the job."""

    job: JobId
    until: float = 0.0
    """It takes the place of all the job's records that were last reported before this."""
    launches: int = 0
    totals: Totals = Totals()
    out_of_memory_at: float = 0.0
    last_failure: bytes = b""
    """A `Failure`, or empty."""

    @property
    def key(self) -> str:
        return f"{self.job.digest()}:past"

    @property
    def version(self) -> str:
        return _version(0, self.until)


Record = RankRecord | Past
_DECODER: msgspec.msgpack.Decoder[Record] = msgspec.msgpack.Decoder(Record)


def to_row(record: Record) -> Row:
    return Row(record.key, record.version, msgspec.msgpack.encode(record))


def from_bytes(data: bytes) -> Record:
    """Raises `ValueError` for anything else."""
    try:
        return _DECODER.decode(data)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None


def _version(sequence: int, at: float) -> str:
    return f"{sequence:020d}{round(at * 1e6):020d}"
