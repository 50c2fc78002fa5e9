"""The flags that several commands share."""

import functools
from pathlib import Path

import click

from haversack.extras import require
from haversack.flags import checked
from haversack.peak import Peak
from haversack.step.limit import Memory, Offload
from haversack_solver.knapsack.problem import MAX_EFFORT

_PICTURES = (".png", ".svg", ".pdf")


def _peak(text: str) -> str:
    """It stays text, because `run` hands it on to `register`."""
    Peak.parse(text)
    return text


def _memory(text: str) -> str:
    Memory.parse(text)
    return text


def _offload(text: str) -> str:
    Offload.parse(text)
    return text


def _picture(text: str) -> Path:
    """Checked before the work, which may be long."""
    path = Path(text)
    if path.suffix.lower() not in _PICTURES:
        raise ValueError(f"{text!r} must end in one of {', '.join(_PICTURES)}")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {str(path.parent)!r}")
    require("plot", "matplotlib")
    return path


paths = click.argument(
    "paths", nargs=-1, required=True, metavar="FILE", type=click.Path(exists=True, allow_dash=True)
)
graph = click.option(
    "--graph",
    type=click.IntRange(min=1),
    metavar="N",
    help="Which graph to read, from 1, if FILE is a TORCH_TRACE log that holds several.",
)
peak = click.option(
    "--peak",
    type=checked(_peak),
    metavar="PEAK",
    help="The most memory that a graph may hold: 20GiB, 40% of the peak without a budget, or min.",
)
memory = functools.partial(click.option, "--memory", type=checked(_memory), metavar="MEMORY")
offload = click.option(
    "--offload",
    type=checked(_offload),
    default="auto",
    show_default=True,
    metavar="HOST",
    help="The host memory for activations: auto (only if nothing else fits), 200GiB, or never.",
)
target = click.option(
    "--target",
    envvar="HAVERSACK_TARGET",
    show_envvar=True,
    metavar="HOST:PORT",
    help="The server. Without one, problems are solved in-process.",
)
effort = click.option(
    "--effort",
    type=click.IntRange(0, MAX_EFFORT),
    metavar="N",
    help="A limit on the solver's counted work.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
plot = click.option(
    "--plot", type=checked(_picture), metavar="PICTURE", help="Also draw a .png, .svg or .pdf file."
)


def check_one_limit(budget: object, peak: object, memory: object) -> None:
    if memory is not None and (budget is not None or peak is not None):
        raise click.UsageError("--memory limits the whole step, so give no --budget or --peak")
    if budget is not None and peak is not None:
        raise click.UsageError("give --budget or --peak, not both")


def check_fit_for_a_step(graph: int | None, effort: int | None) -> None:
    if graph is not None or effort is not None:
        flag = "--effort" if graph is None else "--graph"
        raise click.UsageError(
            f"{flag} is for one file: a step's plans are those that its job made"
        )
