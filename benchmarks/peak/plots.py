"""Each model's peak against the time of its step."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peak.results import CHECKPOINT, HAVERSACK, STOCK, Results, Sweep, frontier

_STYLES = {STOCK: "C1o--", CHECKPOINT: "C2D", HAVERSACK: "C0o-"}


def draw(results: Results, folder: Path) -> None:
    if not (sweeps := results.sweeps("dry")):
        return
    rows = (len(sweeps) + 2) // 3
    figure = Figure((11, 0.8 + 2.5 * rows), layout="constrained")
    for number, sweep in enumerate(sweeps, 1):
        axes = figure.add_subplot(rows, 3, number)
        _curves(axes, sweep)
    figure.legend(handles=axes.get_lines(), loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel("Peak memory of the code generated for an H100 (GB)")
    figure.supylabel("Estimated time of a step (ms)")
    folder.mkdir(exist_ok=True)
    figure.savefig(folder / "peak-models.png", dpi=100)


def _curves(axes: Axes, sweep: Sweep) -> None:
    for way, style in _STYLES.items():
        points = sweep.of(way)
        if way == HAVERSACK:
            points = [*frontier(points[1:]), points[0]]
        # Stock PyTorch's points stay in the order of their budgets, so its curve turns back.
        x, y = [p.peak_bytes / 1e9 for p in points], [p.seconds * 1e3 for p in points]
        axes.plot(x, y, style, label=way, markersize=4)
    axes.set(title=sweep.name, xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
