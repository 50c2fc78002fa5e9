"""Results as Markdown tables. A table is empty if it has no results."""

from collections.abc import Callable
from functools import partial
from statistics import median

from benchmarks.pages import duration, markdown, size
from benchmarks.peak.results import (
    AMPLE,
    CHECKPOINT,
    DEVICES,
    HAVERSACK,
    LOWEST,
    STOCK,
    Point,
    Results,
    Sweep,
)


def _cell(point: Point, plain: Point) -> str:
    return f"{size(point.peak_bytes)}, {point.seconds / plain.seconds - 1:+.0%}"


def _lowest(device: str, results: Results) -> str:
    rows = []
    for sweep in results.sweeps(device):
        plain = sweep.one(STOCK, "1")
        stock = min(sweep.of(STOCK), key=lambda point: point.peak_bytes)
        others = stock, sweep.one(CHECKPOINT), sweep.one(HAVERSACK, LOWEST)
        first = f"{size(plain.peak_bytes)}, {duration(plain.seconds)}"
        rows.append([sweep.name, first, *(_cell(point, plain) for point in others)])
    return markdown(["Model", "No budget", "Stock's lowest", CHECKPOINT, '`peak="min"`'], rows)


def _against(sweep: Sweep, rival: Point) -> str:
    """Where PyTorch's default is within the rival's peak, Haversack runs that."""
    ours = next((point for point in sweep.of(HAVERSACK) if point.setting == rival.label), None)
    if ours is None:
        return f"{sweep.one(HAVERSACK, AMPLE).seconds / rival.seconds:.2f}"
    miss = "" if ours.fits else f" at {ours.peak_bytes / rival.peak_bytes:.3f} of the peak"
    return f"{ours.seconds / rival.seconds:.2f}{miss}"


def _times(device: str, results: Results) -> str:
    rows = []
    for sweep in results.sweeps(device):
        asked = {point.setting for point in sweep.of(HAVERSACK)}
        budgets = [point for point in sweep.of(STOCK) if point.label in asked]
        cells = ", ".join(f"{_against(sweep, rival)} ({rival.setting})" for rival in budgets)
        blocks = _against(sweep, sweep.one(CHECKPOINT))
        rows.append([sweep.name, cells or "no budget lowers the peak", blocks])
    return markdown(["Model", "Against stock's frontier (budget)", CHECKPOINT], rows)


def _accuracy(results: Results) -> str:
    rows = []
    for device in DEVICES:
        if not (sweeps := results.sweeps(device)):
            continue
        ours = [point for sweep in sweeps for point in sweep.of(HAVERSACK)]
        same = sum(s.one(HAVERSACK, AMPLE).code == s.one(STOCK, "1").code for s in sweeps)
        over = max(p.peak_bytes / p.asked_bytes for p in ours if p.fits and p.asked_bytes)
        reported = [p.reported_bytes / p.peak_bytes for p in ours if p.reported_bytes]
        spread = f"{min(reported):.3f} to {max(reported):.3f}"
        rows.append([device, len(ours), f"{over:.3f}", spread, f"{same} of {len(sweeps)}"])
    ratios = ["Highest peak / asked, where `fits`", "Reported / real peak"]
    return markdown(["Device", "Plans", *ratios, "Stock's code with ample memory"], rows)


def _compiles(results: Results) -> str:
    stock = {(c.device, c.model): c for c in results.compiles if c.setting == STOCK}
    rows, ratios = [], []
    for each in results.compiles:
        if each.setting != STOCK:
            peer = stock[each.device, each.model]
            cold, cached = (
                each.cold_seconds / peer.cold_seconds,
                each.cached_seconds / peer.cached_seconds,
            )
            ratios.append((cold, cached))
            peak = "ample" if each.setting == AMPLE else "that of the checkpoints"
            times = f"{duration(peer.cold_seconds)}, {duration(peer.cached_seconds)}"
            rows.append([each.device, each.model, peak, times, f"{cold:.2f}", f"{cached:.2f}"])
    if rows:
        rows.append(
            ["Median", "", "", "", *(f"{median(r):.2f}" for r in zip(*ratios, strict=True))]
        )
    return markdown(["Device", "Model", "Peak", "Stock: cold, cached", "Cold", "Cached"], rows)


TABLES: dict[str, Callable[[Results], str]] = {
    **{f"lowest-{device}": partial(_lowest, device) for device in DEVICES},
    **{f"times-{device}": partial(_times, device) for device in DEVICES},
    "accuracy": _accuracy,
    "compiles": _compiles,
}
