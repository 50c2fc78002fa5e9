"""The full-size training steps of tests/data/graphs."""

import json
import lzma
from pathlib import Path

from haversack_solver.peak.problem import Graph

_FOLDER = Path(__file__).parents[2] / "tests/data/graphs"
NAMES = sorted(file.name.removesuffix(".json.xz") for file in _FOLDER.glob("*.json.xz"))


def full_size(name: str) -> Graph:
    return Graph.of(**json.loads(lzma.decompress((_FOLDER / f"{name}.json.xz").read_bytes())))
