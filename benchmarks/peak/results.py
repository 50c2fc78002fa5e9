"""The benchmark's measurements, which a file keeps between runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks import journal

HAVERSACK, STOCK, CHECKPOINT = "Haversack", "Stock PyTorch", "Checkpoint on every block"
AMPLE, LOWEST = "ample", "min"
DEVICES = ("dry", "cpu", "cuda")
_SOME, _OTHERS = ("llama", "moe", "bert", "t5", "unet"), ("qwen", "gpt2", "vit", "resnet")
JOBS = {
    "dry": [f"{m}:bfloat16" for m in _SOME] + [f"{m}:autocast" for m in _OTHERS],
    "cpu": [f"{m}:bfloat16" for m in ("llama", *_OTHERS[1:])]
    + [f"{m}:autocast" for m in _SOME[1:]],
}
"""Between the dry run and the CPU, most models get both precisions."""
JOBS["cuda"] = JOBS["dry"]


@dataclass(frozen=True)
class Point:
    """One compiled training step."""

    device: str
    model: str
    precision: str
    way: str
    setting: str
    """Stock PyTorch's budget, or for Haversack where the peak that it was asked for comes from."""
    peak_bytes: int
    seconds: float
    code: str
    """A digest of the generated code."""
    asked_bytes: int | None = None
    reported_bytes: int | None = None
    fits: bool | None = None

    @property
    def label(self) -> str:
        return f"{self.way} {self.setting}".strip()


@dataclass(frozen=True)
class Compile:
    """Seconds to the end of the first step, in a new process: with an empty cache, and again."""

    device: str
    model: str
    setting: str
    cold_seconds: float
    cached_seconds: float


def frontier(points: Iterable[Point]) -> list[Point]:
    """Those that no other beats in both memory and time, from the lowest peak up."""
    kept: list[Point] = []
    for point in sorted(points, key=lambda point: (point.peak_bytes, point.seconds)):
        if not kept or point.seconds < kept[-1].seconds:
            kept.append(point)
    return kept


class Sweep(NamedTuple):
    """All the points of one model, in one precision on one device."""

    points: list[Point]

    @property
    def name(self) -> str:
        return f"{self.points[0].model}, {self.points[0].precision}"

    def of(self, way: str) -> list[Point]:
        return [point for point in self.points if point.way == way]

    def one(self, way: str, setting: str = "") -> Point:
        return next(point for point in self.of(way) if point.setting == setting)


class Results(NamedTuple):
    points: list[Point]
    compiles: list[Compile]

    def of(self, *job: str) -> list[Point]:
        """By device, model and precision."""
        return [
            point for point in self.points if (point.device, point.model, point.precision) == job
        ]

    def sweeps(self, device: str) -> list[Sweep]:
        """The complete ones."""
        jobs = sorted(
            {
                (p.model, p.precision)
                for p in self.points
                if (p.way, p.device) == (HAVERSACK, device)
            }
        )
        return [Sweep(self.of(device, *job)) for job in jobs]


def load(path: Path) -> Results:
    """The latest of each measurement."""
    rows = journal.rows(path) if path.exists() else []
    points = (Point(**row) for row in rows if "way" in row)
    compiles = (Compile(**row) for row in rows if "cold_seconds" in row)
    return Results(
        list({(p.device, p.model, p.precision, p.label): p for p in points}.values()),
        list({(c.device, c.model, c.setting): c for c in compiles}.values()),
    )
