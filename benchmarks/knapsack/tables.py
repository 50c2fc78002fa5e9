"""Results as Markdown tables. A table is empty if it has no results."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean, mean, median
from typing import NamedTuple

from benchmarks.knapsack.results import FINISHED, Result
from benchmarks.knapsack.solvers import AUTO, SOLVERS
from benchmarks.knapsack.suites import CORRELATED, CORRELATED_SIZES
from benchmarks.pages import duration, markdown, size

_PROOF_SECONDS = 5
_BYTES_MOVED_PER_CELL = 12


class Data(NamedTuple):
    results: list[Result]
    combo: dict[str, float | None]

    def of(self, suite: str, solver: str | None = None, prefix: str = "") -> list[Result]:
        return [
            result
            for result in self.results
            if result.suite == suite and solver in (None, result.solver)
            if result.case.startswith(prefix)
        ]

    def gaps(self, results: Iterable[Result]) -> list[float]:
        """Shortfalls from the published optimum, or else from Haversack's bound."""
        bounds = {r.case: r.bound for r in self.results if r.solver == AUTO}
        pairs = ((r.value, r.optimum or bounds.get(r.case)) for r in results)
        return [(best - value) / best if best else 0 for value, best in pairs]


def finished(results: Iterable[Result]) -> list[Result]:
    return [result for result in results if result.outcome == FINISHED]


def _share(share: float) -> str:
    return "0" if share <= 0 else f"{share:.2%}" if share >= 1e-4 else f"{share:.0e}"


def _outcomes(results: list[Result]) -> str:
    others = Counter(result.outcome for result in results if result.outcome != FINISHED)
    return ", ".join([str(len(finished(results))), *(f"{n} {why}" for why, n in others.items())])


def _by_solver(suite: str, data: Data, prefix: str = "") -> str:
    rows = []
    for solver in SOLVERS:
        results = data.of(suite, solver, prefix)
        if done := finished(results):
            times, gaps = [result.seconds for result in done], data.gaps(done)
            over = [result.excess for result in done if result.excess]
            row = [
                sum(gap == 0 and not result.excess for gap, result in zip(gaps, done, strict=True)),
                *(duration(average(times)) for average in (geometric_mean, median, max)),
                size(max(result.peak_bytes for result in done)),
                _share(max(gaps)),
                f"{len(over)}, by up to {max(over):,}" if over else 0,
            ]
        else:
            row = [""] * 7
        if results:
            rows.append([f"`{solver}`", _outcomes(results), *row])
    times_header = ["Geometric mean", "Median", "Slowest"]
    header = [
        "Solver",
        "Finished",
        "Optimal",
        *times_header,
        "Peak RSS",
        "Worst gap",
        "Over budget",
    ]
    return markdown(header, rows)


def _by_case(suites: Sequence[str], data: Data) -> str:
    results = [result for suite in suites for result in data.of(suite)]
    rows = []
    for result in sorted(results, key=lambda result: shape(result.case)):
        n, capacity = shape(result.case)
        cells = [result.outcome, "", ""]
        if result.outcome == FINISHED:
            cells = [
                duration(result.seconds),
                size(result.peak_bytes),
                _share(*data.gaps([result])),
            ]
        rows.append([f"{n:,}", f"{capacity:,}", f"`{result.solver}`", *cells])
    return markdown(["n", "W", "Solver", "Time", "Peak RSS", "Gap"], rows)


def shape(case: str) -> tuple[int, int]:
    """The two sizes in the name of a generated case."""
    n, largest = case.split("-")[1:3]
    return int(n), int(largest)


def _growth(data: Data) -> str:
    rows = [
        [*(f"{n:,}" for n in shape(r.case)), duration(r.seconds), size(r.peak_bytes)]
        for r in finished(data.of("growth"))
    ]
    return markdown(["n", "Sizes and runtimes up to", "Time", "Peak RSS"], rows)


def _correlated(data: Data) -> str:
    """Means, so that a few slow cases show."""
    rows = []
    for n, largest in CORRELATED_SIZES:
        families = [data.of("correlated", AUTO, f"{each}-{n}-{largest}-") for each in CORRELATED]
        if all(results and results == finished(results) for results in families):
            plain, noisy = (mean(result.seconds for result in results) for results in families)
            times = duration(plain), duration(noisy)
            rows.append([f"{n:,}", f"{largest:,}", *times, f"{noisy / plain:.2g}"])
    return markdown(["n", "Sizes up to", "Without noise", "With noise", "Ratio"], rows)


def _proofs(data: Data) -> str:
    """Haversack's proofs in every suite of many cases."""
    rows = []
    for suite in (
        "models",
        "ties",
        "classical",
        "jooken",
        "generated-classical",
        "generated-jooken",
    ):
        results = data.of(suite, AUTO)
        done = finished(results)
        proven = [result.seconds for result in done if result.bound == result.value]
        wrong = [
            r for r in done if r.excess or not r.value <= (r.optimum or r.value) <= (r.bound or 0)
        ]
        if proven:
            quick = sum(seconds <= _PROOF_SECONDS for seconds in proven)
            rows.append([f"`{suite}`", len(results), quick, len(wrong), duration(median(proven))])
    return markdown(
        ["Suite", "Cases", "Proven within 5 s", "Wrong", "Median time of a proof"], rows
    )


def _against_combo(data: Data) -> str:
    rows = []
    for suite in ("classical", "jooken"):
        results = [r for r in finished(data.of(suite, AUTO)) if r.case in data.combo]
        pairs = [(r.seconds, theirs) for r in results if (theirs := data.combo[r.case])]
        if pairs:
            ratio = geometric_mean((ours + 1e-3) / (theirs + 1e-3) for ours, theirs in pairs)
            rows.append([f"`{suite}`", f"{len(pairs)} of {len(results)}", f"{ratio:.2g}"])
    ratio_header = "Geometric mean of (Haversack + 1 ms) / (COMBO + 1 ms) on those"
    return markdown(["Suite", "COMBO proves within 5 s", ratio_header], rows)


def _hardest(data: Data) -> str:
    slow = [
        result for result in finished(data.of("jooken", AUTO)) if result.seconds > _PROOF_SECONDS
    ]
    rows = [
        [
            f"`{result.case.removeprefix('jooken_')}`",
            duration(result.seconds),
            size(result.peak_bytes),
            _share(1 - result.value / (result.bound or 1)),
        ]
        for result in slow
    ]
    return markdown(["Instance", "Time", "Peak RSS", "Gap to `upper_bound`"], rows)


def _start_up(data: Data) -> str:
    return markdown(
        ["New process", "Time"], [[r.case, duration(r.seconds)] for r in data.of("start-up")]
    )


def _bandwidth(data: Data) -> str:
    rows = []
    for ours, plain in zip(data.of("bandwidth", AUTO), data.of("bandwidth", "numpy"), strict=True):
        rates = [result.value / result.seconds / 1e9 for result in (ours, plain)]
        moved = [f"{rate * _BYTES_MOVED_PER_CELL:.0f} GB/s" for rate in rates]
        rows.append([ours.case, f"{rates[0]:.1f}e9", *moved])
    return markdown(["Threads", "Cells per second", "Memory traffic", "NumPy's traffic"], rows)


TABLES: dict[str, Callable[[Data], str]] = {
    "proofs": _proofs,
    "paper": functools.partial(_by_solver, "paper", prefix="paper-2000-"),
    "hirschberg": functools.partial(_by_case, ("hirschberg", "largest")),
    "bandwidth": _bandwidth,
    **{s: functools.partial(_by_solver, s) for s in ("models", "ties", "classical", "jooken")},
    "combo": _against_combo,
    "hardest": _hardest,
    "correlated": _correlated,
    "growth": _growth,
    "start-up": _start_up,
}
