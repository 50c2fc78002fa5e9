"""A job as callers and Prometheus see it, derived from its records. Safe on any thread."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from haversack.v1 import jobs_pb2 as pb
from haversack.wire.jobs import MAX_FIGURE
from haversack_server.jobs import launches
from haversack_server.jobs.launches import Clock
from haversack_server.jobs.records import Past, RankRecord

_HIGHEST = ("unplanned_bytes", "lowest_bytes", "step_seconds", "steps")
_SUMMED = ("surprises", "fallbacks")


class Snapshot(NamedTuple):
    past: Past
    records: Sequence[RankRecord]
    """At least one."""


def summarize(snapshot: Snapshot, clock: Clock, in_detail: bool = False) -> pb.Job:
    every_launch = launches.launches_of(snapshot.records)
    launch, beside = launches.current(every_launch, clock)
    records = sorted([*launch, *beside], key=attrgetter("rank"))
    reports = [pb.ReportRequest.FromString(record.report) for record in records]
    figures = [report.figures for report in reports]
    fullest = reports[max(range(len(figures)), key=lambda index: _fullness(figures[index]))]
    history = launches.history(snapshot.past, every_launch)

    job = pb.Job(
        name=snapshot.past.job.name,
        team=snapshot.past.job.team,
        state=launches.state_of(launch, clock),
        mode=fullest.mode,
        device=fullest.device,
        world_size=max(fullest.world_size, len(records)),
        lost_ranks=sum(map(clock.is_lost, records)),
        figures=fullest.figures,
        curve=fullest.curve or next((report.curve for report in reports if report.curve), ()),
        restarts=min(history.launches - 1, 2**32 - 1),
        started_at=min(record.started_at for record in launch),
        reported_at=launches.last_report(records),
        out_of_memory_at=history.out_of_memory_at or None,
    )
    _combine(job.figures, figures)
    job.figures.out_of_memory_errors = history.totals.out_of_memory_errors
    job.figures.elapsed_seconds = history.totals.elapsed_ms / 1000
    job.figures.fitting_seconds = history.totals.fitting_ms / 1000
    if history.last_failure:
        job.last_failure.MergeFromString(history.last_failure)

    if in_detail:
        for record, report in zip(records, reports, strict=True):
            rank = job.ranks.add(report=report, reported_at=record.reported_at)
            rank.state = pb.STATE_LOST if clock.is_lost(record) else report.state
            rank.report.ClearField("curve")
            rank.report.ClearField("out_of_memory")
    elif job.last_failure.HasField("out_of_memory"):
        job.last_failure.out_of_memory.ClearField("tensors")
    return job


def _fullness(figures: pb.Figures) -> tuple[float, int, int]:
    peak, limit = figures.peak_bytes, figures.limit_bytes
    return (peak / limit if limit else 0.0), peak, limit


def _combine(combined: pb.Figures, ranks: list[pb.Figures]) -> None:
    for name in _HIGHEST:
        if highest := max(map(attrgetter(name), ranks)):
            setattr(combined, name, highest)
    for name in _SUMMED:
        if total := sum(map(attrgetter(name), ranks)):
            setattr(combined, name, min(total, MAX_FIGURE))
