"""What happened to a training step, as a record and as the line that the user sees."""

from dataclasses import dataclass

from haversack.recordings.forms import about_logits, in_words
from haversack.sizes import format_size
from haversack.step.assignment import Assignment


@dataclass(frozen=True)
class StepReport:
    """The latest step that was measured."""

    limit_bytes: int
    planned_bytes: int
    measured_bytes: int
    resident_bytes: int
    """Held when the step starts: weights, optimizer state and the like."""
    recomputed_share: float
    """Of the flops of the compiled graphs' forward passes."""
    settled: bool
    """Whether its plans stay as they are, for batches of its size."""
    fits: bool
    loss_chunks: int = 0
    """The chunks of rows that the loss is computed in, or 0 if it is left as it is."""

    def __str__(self) -> str:
        line = (
            f"step {'settled' if self.settled else 'measured'}: "
            f"peak {format_size(self.measured_bytes)} of {format_size(self.limit_bytes)} "
            f"({format_size(self.planned_bytes)} planned), "
            f"of which {format_size(self.resident_bytes)} is weights and optimizer, "
            f"recomputes {self.recomputed_share:.0%}"
        )
        return ", ".join([line, *in_words(self.loss_chunks)])


def shortfall(assignment: Assignment, limit: int) -> str:
    """What takes the memory at the peak of the lowest plans, and what would help."""
    profile, moment = assignment.profile, int(assignment.totals().argmax())
    graphs = sum(int(kind[moment]) for kind in assignment.by_kind())
    rest = profile.carried_bytes + assignment.seen.outside[moment]
    text = out_of_reach(limit, profile.resident_bytes, max(rest, 0), graphs + min(rest, 0))
    return text + about_logits(assignment.returned_bytes)


def out_of_reach(limit: int, resident: int, outside: int, graphs: int) -> str:
    parts = {
        "weights and optimizer state": (resident, "shard them, or use a smaller optimizer"),
        "gradients and uncompiled code": (outside, "compile the loss, or use a fused optimizer"),
        "the compiled graphs": (graphs, "use a smaller batch, and accumulate gradients"),
    }
    sizes = ", ".join(f"{format_size(size)} for {name}" for name, (size, _) in parts.items())
    return (
        f"the step cannot fit in {format_size(limit)}: with the lowest plans it needs about "
        f"{format_size(resident + outside + graphs)} ({sizes}). Give it more memory, or "
        f"{max(parts.values())[1]}"
    )
