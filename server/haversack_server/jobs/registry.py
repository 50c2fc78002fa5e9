"""Every job's records, in memory and within limits. Only the event loop's thread changes them."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from haversack.sizes import format_size
from haversack.v1 import jobs_pb2 as pb
from haversack.wire.jobs import MAX_FIGURE
from haversack_server.jobs import launches
from haversack_server.jobs.launches import Clock
from haversack_server.jobs.pace import Pace
from haversack_server.jobs.records import JobId, Past, RankRecord, Record, Totals
from haversack_server.jobs.summary import Snapshot
from haversack_solver.errors import LimitExceeded

# A job that is over stays this long even on a full server, so that its alerts can fire.
PROTECTED_SECONDS = 15 * 60.0
# Until every replica has read that a job is forgotten.
_FORGOTTEN_SECONDS = 10 * 60.0
# Python's objects for a record. Its text is held twice: as fields, and in its report.
_RECORD_BYTES = 850
_TEXT_COPIES = 2

_Slot = tuple[JobId, str | None]
"""A job and a process, or None for its past."""


@dataclass(frozen=True)
class Limits:
    jobs: int
    ranks: int
    memory_bytes: int
    keep_seconds: float


@dataclass
class _Job:
    past: Past
    ranks: dict[str, RankRecord] = field(default_factory=dict)
    """By process."""


class Registry:
    def __init__(self, limits: Limits, pace: Pace, now: Callable[[], float] = time.time) -> None:
        self.limits = limits
        self.pace = pace
        self.now = now
        self.job_count = 0
        self.rank_count = 0
        self._bytes = 0
        self._jobs: dict[JobId, _Job] = {}
        self._evictable: list[tuple[float, JobId]] = []
        """Jobs that are over, with their last reports, newest first."""
        self._deaf = -math.inf, -math.inf
        self._unsaved: dict[_Slot, Record] = {}
        self._dropped: dict[_Slot, Record] = {}

    def report(self, report: pb.ReportRequest) -> tuple[float, bool]:
        """Take a checked report. Returns the rank's next interval, and whether the report is news.

        A report is news if it is a process's first, or has a new state or out-of-memory error.
        """
        job = JobId(report.team, report.name)
        known = self._jobs.get(job)
        previous = None if known is None else known.ranks.get(report.process)
        if previous is None:
            self._make_room(job)
            self.pace.count(report.rank)
        interval = self.pace.interval(report.rank)
        if previous is not None and report.sequence < previous.sequence:
            return interval, False

        if self._bytes > self.limits.memory_bytes:
            report.ClearField("curve")
            if report.HasField("out_of_memory"):
                report.out_of_memory.ClearField("tensors")
        record = _record_of(job, report, previous, self.now(), self.pace.patience(interval))
        self._put_rank(record)
        self._unsaved[job, record.process] = record
        if previous is None or previous.state != record.state:
            return interval, True
        return interval, previous.out_of_memory_at != record.out_of_memory_at

    def merge(self, record: Record) -> None:
        """Take a record from the store, unless a later one is known."""
        job = self._jobs.get(record.job) or _Job(Past(record.job))
        if isinstance(record, Past):
            if record.until > job.past.until:
                self._put_past(record)
            return
        known = job.ranks.get(record.process)
        if known is None:
            if record.reported_at < job.past.until:
                self._drop(record)
            else:
                self._put_rank(record)
        elif (record.sequence, record.reported_at) > (known.sequence, known.reported_at):
            self._put_rank(record)

    def clock(self) -> Clock:
        return Clock(self.now(), *self._deaf)

    def was_deaf(self, since: float, until: float) -> None:
        """Silence in that time is not held against a rank. `until` is infinite while it lasts."""
        self._deaf = since, until

    def snapshots(self, name: str | None = None) -> list[Snapshot]:
        """By team and name."""
        jobs = sorted(key for key in self._jobs if name in (None, key.name))
        found = (self._jobs[key] for key in jobs)
        return [Snapshot(job.past, list(job.ranks.values())) for job in found if job.ranks]

    def take_unsaved(self, count: int) -> tuple[list[Record], list[Record]]:
        """Up to `count` records to write to the store, and as many to delete from it."""
        unsaved = _take(self._unsaved, count)
        # A past must reach the store no later than the records that it replaces leave it.
        return unsaved, [] if self._unsaved else _take(self._dropped, count)

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved or self._dropped)

    def mark_all_unsaved(self) -> None:
        for key, job in self._jobs.items():
            if job.past.until:
                self._unsaved[key, None] = job.past
            self._unsaved.update(((key, process), rank) for process, rank in job.ranks.items())

    def tidy(self) -> Iterator[int]:
        """Expire, retire and count. Yields the ranks of each job, so that the caller can pause."""
        live = Pace(self.pace.shortest_seconds, self.pace.reports_per_second)
        over = []
        for key in list(self._jobs):
            if (job := self._jobs.get(key)) is None:
                continue
            clock = self.clock()
            live_ranks = [record.rank for record in job.ranks.values() if clock.is_live(record)]
            for rank in live_ranks:
                live.count(rank)
            self._tidy_job(job, clock, is_live=bool(live_ranks))
            if job.ranks and not live_ranks:
                over.append((launches.last_report(job.ranks.values()), key))
            yield len(job.ranks)
        self.pace = live
        self._evictable = sorted(over, reverse=True)

    def _tidy_job(self, job: _Job, clock: Clock, is_live: bool) -> None:
        if not job.ranks:
            # A past with launches may have come from the store ahead of its job's ranks.
            seconds = self.limits.keep_seconds if job.past.launches else _FORGOTTEN_SECONDS
            if clock.now > job.past.until + seconds:
                del self._jobs[job.past.job]
                self._drop(job.past)
            return
        if clock.deaf_until == math.inf:
            return  # Other replicas may know more.
        last_report = launches.last_report(job.ranks.values())
        if not is_live and clock.now > last_report + self.limits.keep_seconds:
            self._forget(job.past.job)
            return
        # By then every replica has the same records, so that each would retire them alike.
        settled = clock.now - 3 * self.pace.slack_seconds
        every_launch = launches.launches_of(job.ranks.values())
        if past := launches.retired(job.past, every_launch, clock, before=settled):
            self._save_past(past)

    def _make_room(self, job: JobId) -> None:
        """For a new process. Jobs that are over make way, oldest first."""
        while problem := self._shortage(job):
            if not self._evictable or self._evictable[-1][0] > self.now() - PROTECTED_SECONDS:
                raise LimitExceeded(f"the server has its limit of {problem}")
            last_report, oldest = self._evictable.pop()
            ranks = self._jobs[oldest].ranks if oldest in self._jobs else {}
            if ranks and launches.last_report(ranks.values()) == last_report:
                self._forget(oldest)

    def _shortage(self, job: JobId) -> str | None:
        is_new = job not in self._jobs or not self._jobs[job].ranks
        if is_new and self.job_count >= self.limits.jobs:
            return f"{self.limits.jobs} jobs: raise its --max-jobs"
        if self.rank_count >= self.limits.ranks:
            return f"{self.limits.ranks} ranks: raise its --max-ranks"
        if self._bytes >= self.limits.memory_bytes:
            return f"{format_size(self.limits.memory_bytes)} of reports: raise its --memory-limit"
        return None

    def _forget(self, job: JobId) -> None:
        self._save_past(Past(job, until=self.now()))

    def _save_past(self, past: Past) -> None:
        self._put_past(past)
        self._unsaved[past.job, None] = past

    def _put_past(self, past: Past) -> None:
        job = self._jobs.setdefault(past.job, _Job(past))
        job.past = past
        for record in [each for each in job.ranks.values() if each.reported_at < past.until]:
            del job.ranks[record.process]
            self.rank_count -= 1
            self._bytes -= _size(record)
            if not job.ranks:
                self.job_count -= 1
            self._drop(record)

    def _put_rank(self, record: RankRecord) -> None:
        if record.job not in self._jobs:
            self._jobs[record.job] = _Job(Past(record.job))
        ranks = self._jobs[record.job].ranks
        if not ranks:
            self.job_count += 1
        if record.process in ranks:
            self._bytes -= _size(ranks[record.process])
        else:
            self.rank_count += 1
        self._bytes += _size(record)
        ranks[record.process] = record

    def _drop(self, record: Record) -> None:
        slot = record.job, record.process if isinstance(record, RankRecord) else None
        self._unsaved.pop(slot, None)
        # What a long outage leaves out here is dropped again when the store is next read in full.
        if len(self._dropped) < self.limits.ranks:
            self._dropped[slot] = record


def _take(records: dict[_Slot, Record], count: int) -> list[Record]:
    return [records.popitem()[1] for _ in range(min(count, len(records)))]


def _size(record: RankRecord) -> int:
    text = len(record.job.name) + len(record.job.team) + len(record.process) + len(record.run)
    return _RECORD_BYTES + len(record.report) + _TEXT_COPIES * text


def _record_of(
    job: JobId, report: pb.ReportRequest, previous: RankRecord | None, now: float, patience: float
) -> RankRecord:
    figures = report.figures
    errors = figures.out_of_memory_errors
    if report.state == pb.STATE_OUT_OF_MEMORY or report.HasField("out_of_memory"):
        errors = max(errors, 1)
    before = Totals() if previous is None else previous.totals
    # They become counters, which must never fall.
    totals = Totals(
        out_of_memory_errors=max(before.out_of_memory_errors, errors),
        elapsed_ms=max(before.elapsed_ms, min(round(1000 * figures.elapsed_seconds), MAX_FIGURE)),
        fitting_ms=max(before.fitting_ms, min(round(1000 * figures.fitting_seconds), MAX_FIGURE)),
    )
    out_of_memory_at = 0.0 if previous is None else previous.out_of_memory_at
    if totals.out_of_memory_errors > before.out_of_memory_errors:
        out_of_memory_at = now

    report.ClearField("name")
    report.ClearField("team")
    report.DiscardUnknownFields()
    return RankRecord(
        job=job,
        process=report.process,
        run=report.run,
        rank=report.rank,
        sequence=report.sequence,
        state=report.state,
        first_heard_at=now if previous is None else previous.first_heard_at,
        started_at=max(now - figures.elapsed_seconds, 0)
        if previous is None
        else previous.started_at,
        reported_at=now,
        patience_seconds=patience,
        out_of_memory_at=out_of_memory_at,
        totals=totals,
        report=report.SerializeToString(),
    )
