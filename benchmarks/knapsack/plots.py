"""Results as a picture, which is drawn only if each of its suites has results."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from benchmarks.knapsack.solvers import AUTO, SOLVERS
from benchmarks.knapsack.tables import Data

_TITLES = {"models": "Real models", "ties": "Ties", "classical": "Classical", "jooken": "Jooken"}


def draw(data: Data, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    if all(data.of(suite) for suite in _TITLES):
        figure = Figure((10, 6.5), layout="constrained")
        for axes, suite in zip(figure.subplots(2, 2).flat, _TITLES, strict=True):
            _optima(axes, data, suite)
        _save(figure, folder / "knapsack-optima.png")


def _save(figure: Figure, path: Path) -> None:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
    figure.legend(lines.values(), lines.keys(), loc="outside right upper", frameon=False)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _colour(solver: str) -> str:
    return "black" if solver == AUTO else f"C{list(SOLVERS).index(solver) - 2}"


def _optima(axes: Axes, data: Data, suite: str) -> None:
    """For each time, how many cases each solver answers optimally within it."""
    for solver in SOLVERS:
        times = [result.seconds for result in data.optimal(data.of(suite, solver))]
        _steps(axes, times, solver, _colour(solver))
    cases = [result.case for result in data.of(suite, AUTO)]
    _steps(axes, [time for case in cases if (time := data.combo.get(case))], "COMBO", "C9")
    axes.set(xscale="log", xlim=(0.005, 1000), ylim=(0, len(cases) * 1.04))
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    title = f"{_TITLES[suite]}: {len(cases)} cases"
    axes.set(title=title, xlabel="Time (ms)", ylabel="Cases solved optimally")


def _steps(axes: Axes, seconds: list[float], label: str, colour: str) -> None:
    if seconds:
        times = [1e3 * each for each in sorted(seconds)]
        counts = [0, *range(1, len(times) + 1), len(times)]
        axes.step([times[0], *times, 1e6], counts, where="post", label=label, color=colour)
