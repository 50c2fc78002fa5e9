"""`haversack run`: replaces this process by the user's script.

The script so keeps its arguments, signals, tracebacks and exit status. `startup` does the rest.
"""

import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from haversack.cli import options
from haversack.cli.startup import sitecustomize
from haversack.extras import require
from haversack.flags import checked
from haversack.settings import Settings
from haversack.step.limit import Offload


def _share(text: str) -> float:
    try:
        share = float(text)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise ValueError(
            f"{text!r} is not a share from 0 to 1, like 0.3. For a size or a percentage, use --peak"
        )
    return share


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--budget",
    type=checked(_share),
    metavar="SHARE",
    help="The share of activations to keep, like 0.3.",
)
@options.peak
@options.memory(
    help="All that the job's tensors may take on their device: auto, 70GiB, or 90% of the device."
)
@options.offload
@click.option(
    "--compile",
    is_flag=True,
    help="With --memory: compile the whole model, if the script compiles none or only a part.",
)
@click.option(
    "--keep-checkpoints",
    is_flag=True,
    help="With --memory: never undo the script's own checkpoints.",
)
@click.option(
    "--record",
    type=click.Path(file_okay=False, resolve_path=True),
    metavar="DIR",
    help="Write each graph here, for `solve` and `curve`.",
)
@options.target
@options.effort
@click.option(
    "--on-error",
    type=click.Choice(["local", "raise"]),
    default="local",
    show_default=True,
    help="If the server fails or the limit is out of reach: warn and go on, or stop.",
)
@click.option(
    "--no-chunk-loss",
    "keeps_loss_whole",
    is_flag=True,
    help="Never compute a loss in chunks, which changes its rounding.",
)
@click.option(
    "--no-chunk",
    "keeps_all_whole",
    is_flag=True,
    help="Compute nothing in chunks: no loss, MLP or other row-wise part.",
)
@click.option("-m", "as_module", is_flag=True, help="SCRIPT is a module, as in `python -m`.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def run(as_module: bool, script: str, arguments: tuple[str, ...], **settings: Any) -> None:
    """Run a training script, unchanged, with Haversack as its solver.

    Everything after SCRIPT goes to the script, and the exit status is the script's.

    \b
      haversack run --memory auto train.py --lr 3e-4
      haversack run --record graphs -m my_project.train
      torchrun --nproc-per-node 8 -m haversack run --budget 0.3 train.py
    """
    settings["chunk_loss"] = not settings.pop("keeps_loss_whole")
    settings["chunk"] = not settings.pop("keeps_all_whole")
    options.check_one_limit(settings["budget"], settings["peak"], settings["memory"])
    if settings["compile"] and settings["memory"] is None:
        raise click.UsageError("--compile needs a limit for the whole step, like --memory auto")
    if Offload.parse(settings["offload"]).size and not (settings["memory"] or settings["peak"]):
        raise click.UsageError("--offload needs a limit on the device, like --memory auto")
    if not as_module and not Path(script).exists():
        hint = "leave out `python`" if script.startswith("python") else "for a module, use -m"
        raise click.UsageError(f"there is no script {script!r}: {hint}")
    if importlib.util.find_spec("torch") is None:
        require("torch", "torch")
    # This refuses a bad variable now, rather than inside the script.
    planner = Settings.of(**settings).planner()
    if settings["memory"] or settings["peak"]:
        planner.expect_graphs()

    descriptor, notes = tempfile.mkstemp(prefix="haversack-run-")
    os.close(descriptor)
    job = {"settings": settings, "notes": notes, "pid": os.getpid()}
    paths = [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        sitecustomize.VARIABLE: json.dumps(job),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    command = [sys.executable, *_python_flags(), "-m" if as_module else "--", script, *arguments]
    os.execve(sys.executable, command, environment)


def _python_flags() -> list[str]:
    """The interpreter's own flags: torchrun starts a rank with `python -u -m haversack`."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    # Under -E, -I or -S the script would not see `startup`.
    usable = flags[-1:] == ["-m"] and not (sys.flags.ignore_environment or sys.flags.no_site)
    return flags[:-1] if usable else []
