"""What happened to a training step, as a record and in the words that the user sees."""

import math
from dataclasses import dataclass, field

from haversack.forms import about_logits, in_words
from haversack.sizes import format_size
from haversack.step import advice
from haversack.step.assignment import Assignment
from haversack.step.findings import Findings, Look, Parts, nothing_found
from haversack.step.graph_tensors import findings_at_peak
from haversack.step.profile import HostRoom
from haversack.step.summary import with_batch


@dataclass(frozen=True)
class StepReport:
    """The latest step that was measured."""

    limit_bytes: int
    planned_bytes: int
    measured_bytes: int
    resident_bytes: int
    """The most held at the start of a recent step: weights, optimizer state and the like."""
    recomputed_share: float
    """The share of the forward flops that is run again."""
    settled: bool
    """Whether its plans stay as they are, for batches of its size."""
    fits: bool
    loss_chunks: int = 0
    """The chunks of rows that the loss is computed in, or 0 if it is left as it is."""
    reserved_bytes: int | None = None
    """The most that the allocator had taken from the device, or None on a CPU."""
    rewrites: tuple[str, ...] = ()
    """What else is changed in its graphs, in words, such as an MLP that is computed in chunks."""
    offloaded_bytes: int = 0
    """The most that the step kept on the host at once."""
    number: int = field(default=0, compare=False)
    """Which step it was, from 1 on."""
    batch: tuple[int, ...] = field(default=(), compare=False)
    """The shape of the model's first input, in the microbatch with the highest peak."""
    later_gain: float = field(default=0.0, compare=False)
    """The estimated share of its time that a further compilation would save, if one is planned."""
    later_seconds: float = field(default=0.0, compare=False)
    """How much longer the job has to train before that compilation pays, by the same estimate."""

    def __str__(self) -> str:
        reserved = f", {format_size(self.reserved_bytes)} reserved" if self.reserved_bytes else ""
        line = (
            f"step {'settled' if self.settled else 'measured'}: "
            f"peak {format_size(self.measured_bytes)} of {format_size(self.limit_bytes)} "
            f"({format_size(self.planned_bytes)} planned{reserved}), "
            f"of which {format_size(self.resident_bytes)} is held between steps, "
            f"recomputes {self.recomputed_share:.0%}"
        )
        changes = in_words(self.loss_chunks, self.rewrites, self.offloaded_bytes)
        if self.number:
            changes.append(f"in step {self.number}{with_batch(self.batch)}")
        line = ", ".join([line, *changes])
        if not self.fits:
            return f"{line}. That is over the limit"
        if self.later_gain:
            minutes = math.ceil(self.later_seconds / 60)
            line += (
                f". A plan that is about {self.later_gain:.1%} faster will be compiled once that "
                f"pays, after about {minutes:,} min of training"
            )
        return line


def shortfall(
    assignment: Assignment, limit: int, model_bytes: int | None = None, look: Look = nothing_found
) -> str:
    """The message for a limit that is out of reach: what takes the memory, and what would help.

    Args:
        assignment: The lowest plans.
        limit: The bytes that they exceed.
        model_bytes: The weights and optimizer state. By default, all that is held between steps.
        look: Finds the tensors of uncompiled code.
    """
    profile = assignment.profile
    microbatch = assignment.microbatch
    moment = int(assignment.totals().argmax())
    saved, running = assignment.saved_and_running_bytes
    graphs = int(saved[moment] + running[moment])
    outside = profile.carried_bytes + microbatch.carried_bytes + microbatch.outside[moment]
    if outside < 0:  # The calls held less than their plans say.
        graphs += outside
        outside = 0
    model = min(model_bytes or profile.resident_bytes, profile.resident_bytes)
    parts = Parts(model=model, kept=profile.resident_bytes - model, outside=outside, graphs=graphs)
    host = about_host(assignment.host_bytes, profile.host)
    return out_of_reach(limit, parts, findings_at_peak(assignment, look), host)


def about_host(offloaded_bytes: int, host: HostRoom) -> str:
    """A sentence on offloading, to append to the message that a limit is out of reach."""
    if not offloaded_bytes:
        return ""
    return (
        f". That is with {format_size(offloaded_bytes)} offloaded, of the "
        f"{format_size(host.limit_bytes)} of host memory that this rank may take (see --offload)"
    )


def out_of_reach(limit: int, parts: Parts, findings: Findings, remarks: str = "") -> str:
    """`remarks` are further sentences, each with the full stop that comes before it."""
    needs = f"it needs about {format_size(sum(parts))} ({advice.in_words(parts, findings)})"
    return (
        f"the step cannot fit in {format_size(limit)}{with_batch(findings.batch)}: with the lowest "
        f"plans {needs}. Give it more memory, or {advice.advise(parts, limit, findings)}"
        f"{about_logits(findings.returned_logit_bytes)}{remarks}"
        f"{advice.table(parts, limit, findings)}"
    )
