"""The rewrites in their order. A form of a graph is a choice for each of those that offer any."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from haversack.pytorch.analysis.at_risk import AtRisk
from haversack.pytorch.compat.partition import Joint
from haversack.pytorch.rewrites.buffers import Buffers
from haversack.pytorch.rewrites.dropout import Dropout
from haversack.pytorch.rewrites.interface import Compiled, Edit, Rewrite
from haversack.pytorch.rewrites.masks import Masks
from haversack.pytorch.rewrites.regions import NestedRegions
from haversack.pytorch.rewrites.rowwise.rewrite import RowWise

REWRITES: tuple[Rewrite, ...] = (
    NestedRegions(),
    RowWise(),
    Dropout(),
    Masks(),
    Buffers(),
)

Form = Mapping[str, Any]
"""By the name of a rewrite: the value of its choice."""


def has_forms(joint: Joint, for_inductor: bool) -> bool:
    return any(rewrite.may_offer(joint, for_inductor) for rewrite in REWRITES)


def edited(joint: Joint, form: Form, for_inductor: bool, risky: AtRisk) -> Edit:
    """Makes every edit that a plan might want. Raises `UnsupportedError`."""
    edit = Edit(joint, for_inductor, risky)
    for rewrite in REWRITES:
        rewrite.apply(edit, form.get(rewrite.name))
    return edit


def finished(edit: Edit, saved: Sequence[str]) -> list[fx.Node]:
    """Takes back the edits that this plan does without, and returns what to save."""
    chosen = edit.joint.named(saved)
    for finish in reversed(edit.finishers):
        chosen = finish(chosen)
    return chosen


def wrapped(compiled: Compiled, graph_name: str, notes: Mapping[str, Any]) -> Compiled:
    for rewrite in REWRITES:
        if rewrite.name in notes:
            compiled = rewrite.wrap(compiled, graph_name, notes[rewrite.name])
    return compiled


def pin(operations: Iterable[fx.Node]) -> None:
    """Tell PyTorch's own min-cut not to rerun these."""
    for node in operations:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
