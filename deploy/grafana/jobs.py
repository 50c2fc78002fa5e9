"""The panels that show training jobs.

Every replica exports every job, so a query takes the highest value of the replicas before it adds
anything up. A job that has ended keeps its last figures for a day, so graphs ask for its state.
"""

from panels import Column, Panel, lines, number, series, table

JOB = "training_job, team"
NAME = "{{training_job}} {{team}}"
LIVE = 'state=~"starting|running"'
OVER_LIMIT = {0: "text", 0.95: "orange", 1.001: "red"}
STATE_COLORS = {"running": "green", "failed": "orange", "lost": "orange", "out_of_memory": "red"}


def training(metric: str, *matchers: str) -> str:
    chosen = ('team=~"$team"', 'training_job=~"$training_job"')
    return series(f"haversack_training_{metric}", *chosen, *matchers)


def figure(metric: str) -> str:
    return f"max by ({JOB}) ({training(metric)})"


def share_of_limit(metric: str) -> str:
    return f"max by ({JOB}) ({training(metric)} / {training('limit_bytes')})"


def labels_of(metric: str, labels: str, *matchers: str) -> str:
    """From the replica with the latest news, so that a job has one state even if they differ."""
    latest = f"topk by ({JOB}) (1, {training('last_report_timestamp_seconds')})"
    chosen = f"{training(metric, *matchers)} == 1 and on (job, instance, {JOB}) {latest}"
    return f"max by ({JOB}, {labels}) ({chosen})"


def while_live(query: str) -> str:
    return f"({query}) and on ({JOB}) {labels_of('state', 'state', LIVE)}"


def hours_by_team(counter: str) -> str:
    """`increase` would miss what a new job has spent before its first scrape."""

    def extreme(kind: str, metric: str) -> str:
        return f"{kind} by ({JOB}) ({kind}_over_time({training(metric)}[$__range]))"

    is_new = (
        f"{extreme('min', 'restarts_total')} == 0 "
        f"and {extreme('min', 'start_timestamp_seconds')} > time() - $__range_s"
    )
    last, first = extreme("max", counter), extreme("min", counter)
    return f"sum by (team) (({last} and {is_new}) or ({last} - {first})) / 3600"


def counts() -> list[Panel]:
    def count(query: str) -> str:
        return f"count({query}) or vector(0)"

    over_limit = while_live(f"{share_of_limit('recent_peak_bytes')} > 1")
    return [
        number(
            "Jobs running",
            "Jobs that are starting or running.",
            "none",
            count(labels_of("state", "state", LIVE)),
        ),
        number(
            "Ranks running",
            "The ranks of those jobs.",
            "none",
            f"sum({while_live(figure('ranks'))}) or vector(0)",
        ),
        number(
            "Over their limit",
            "Running jobs whose latest step held more than their limit.",
            "none",
            count(over_limit),
            {0: "green", 1: "orange"},
        ),
        number(
            "Out of memory",
            "Jobs that ran out of memory in the time range, also if the script went on.",
            "none",
            count(
                f"max by ({JOB}) (max_over_time("
                f"{training('last_out_of_memory_timestamp_seconds')}[$__range]"
                ")) > time() - $__range_s"
            ),
            {0: "green", 1: "red"},
        ),
        number(
            "Lost",
            "Jobs that fell silent in the last day, as when they are killed or their node fails.",
            "none",
            count(labels_of("state", "state", 'state="lost"')),
            {0: "green", 1: "orange"},
        ),
        number(
            "GPU hours on fitting",
            "An estimate of what recomputing, offloading and planning took in the time range.",
            "none",
            f"sum({hours_by_team('fitting_gpu_seconds_total')}) or vector(0)",
        ).decimals(1),
    ]


def every_job() -> Panel:
    columns = [
        Column("Ranks", "none", figure("ranks")),
        Column("Peak", "bytes", figure("peak_bytes")),
        Column("Limit", "bytes", figure("limit_bytes")),
        Column("Of limit", "percentunit", share_of_limit("peak_bytes"), OVER_LIMIT),
        Column("Out of memory", "none", figure("out_of_memory_errors_total"), {1: "red"}),
        Column("Without Haversack", "bytes", figure("unplanned_bytes")),
        Column("Lowest", "bytes", figure("lowest_bytes")),
        Column("Device size", "bytes", figure("device_bytes")),
        Column("Step", "s", figure("step_seconds")),
        Column("Recomputing", "percentunit", figure("recompute_ratio")),
        Column("Offloading", "percentunit", figure("offload_ratio")),
        Column("Surprises", "none", figure("surprises")),
        Column("Fallbacks", "none", figure("fallbacks")),
        Column("Silent for", "s", f"time() - {figure('last_report_timestamp_seconds')}"),
    ]
    return table(
        "Jobs",
        "Each job that has reported in the last day. Sizes are those of the rank nearest to its "
        "limit. Without Haversack and Lowest are estimated peaks, and the highest of any rank. "
        "Recomputing and Offloading are the time that they add. `haversack jobs NAME` says why a "
        "job failed.",
        {
            "training_job": "Job",
            "team": "Team",
            "state": "State",
            "mode": "Mode",
            "device": "Device",
        },
        columns,
        sorted_by="Of limit",
        label_queries=[labels_of("state", "state"), labels_of("info", "mode, device")],
        text_colors={"State": STATE_COLORS},
    )


def panels() -> list[Panel]:
    spent, fitting = map(hours_by_team, ("gpu_seconds_total", "fitting_gpu_seconds_total"))
    return [
        *counts(),
        every_job().span(24).height(10),
        lines(
            "Peak against limit",
            "The peak of each running job's latest step, and its limit as a dashed line.",
            "bytes",
            {
                f"{NAME} peak": while_live(figure("recent_peak_bytes")),
                f"{NAME} limit": while_live(figure("limit_bytes")),
            },
            dashed="B",
        ).span(12),
        lines(
            "Share of the limit",
            "The same peak over the limit. Above 100%, the job does not fit.",
            "percentunit",
            {NAME: while_live(share_of_limit("recent_peak_bytes"))},
        ).span(12),
        lines(
            "Step time",
            "The measured time of a step, on each running job's slowest rank.",
            "s",
            {NAME: while_live(figure("step_seconds"))},
        ).span(12),
        table(
            "GPU hours by team",
            "The time of all ranks in the time range, and an estimate of the part that went to "
            "recomputing, offloading and planning. Jobs without HAVERSACK_TEAM share one row.",
            {"team": "Team"},
            [
                Column("GPU hours", "none", spent),
                Column("On fitting", "none", fitting),
                Column("Share", "percentunit", f"({fitting}) / ({spent} > 0)"),
            ],
            sorted_by="On fitting",
        ).span(12),
    ]
