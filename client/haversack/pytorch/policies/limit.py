"""How a plan's memory is held against a limit.

The solver knows one limit, on the peak. A call within a step has three: on its forward pass, on
what it saves, and on its backward pass. They become one by adding offsets to the first two. For a
room of 8 GiB forward, 3 saved and 10 backward, the limit is 10 and the offsets are 2 and 7.

A plan's need is the lowest limit that it keeps to with those offsets. One that holds 7, 4 and 9 GiB
needs max(7 + 2, 4 + 7, 9) = 11 GiB, and so does not fit. Without offsets, the need is the peak.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from haversack.pytorch.policies.candidates import Candidate, TrainingForm
from haversack.step.requests import CallMemory
from haversack_solver.columns import Column
from haversack_solver.peak.timeline import Timeline, simulate


@dataclass(frozen=True)
class CallLimit:
    peak_bytes: int = 0
    """0 asks for the lowest plan."""
    forward_offset: int = 0
    """The forward pass must stay this far below `peak_bytes`."""
    saved_offset: int = 0
    """The same for the saved tensors."""
    logit_bytes: int = 0
    """Of returned logits that the job frees, but that the original form saves for its loss."""
    output_and_tangent_bytes: int = 0
    """Of the results and their incoming gradients, which a step counts as outside the call."""

    def for_room(self, room: CallMemory) -> CallLimit:
        """The limit that keeps a call within all three figures of its room."""
        peak_bytes = room.backward + self.output_and_tangent_bytes
        return replace(
            self,
            peak_bytes=peak_bytes,
            forward_offset=peak_bytes - room.forward,
            saved_offset=peak_bytes - room.saved,
        )

    def need(self, candidate: Candidate) -> int:
        """By the check if the plan has a complete one, and else by the cost model."""
        form = candidate.form
        logit_bytes = self._saved_logit_bytes(form)
        if not (self.forward_offset or self.saved_offset or logit_bytes):
            return candidate.peak_bytes
        checked = candidate.checked
        if checked is None or checked.is_partial:
            return self.estimated_need(form, candidate.timeline)
        return max(
            checked.forward.peak_bytes + self.forward_offset,
            form.saved_on_device_bytes(candidate.timeline) + logit_bytes + self.saved_offset,
            checked.backward.peak_bytes + logit_bytes,
        )

    def estimated_need(self, form: TrainingForm, plan: Timeline) -> int:
        """By the cost model alone, with no margin and no corrections."""
        graph = form.description.graph.with_room(self.offsets(form, margin_bytes=0))
        return simulate(graph, plan.saved, plan.offloaded).peak_bytes

    def min_need_of_default(self, original: TrainingForm) -> int:
        """What PyTorch's own plan needs between the passes, which is known without a check."""
        description = original.description
        saved = description.tensors_of(original.default_names)
        held = list({*saved, *original.results.tolist(), *description.tangents})
        held_bytes = int(description.graph.sizes[held].sum())
        return max(
            held_bytes,
            original.saved_on_device_bytes(original.default_timeline) + self.saved_offset,
        )

    def held(self, candidate: Candidate) -> CallMemory:
        """What a call holds: by the check if there is a complete one, else by the cost model."""
        form = candidate.form
        plan = candidate.timeline
        without_margins = simulate(form.description.graph, plan.saved, plan.offloaded)
        estimated = self.estimated_held(form, without_margins)
        checked = candidate.checked
        if checked is None or checked.is_partial:
            return estimated
        return CallMemory(
            forward=checked.forward.peak_bytes,
            saved=estimated.saved,
            backward=self._backward_bytes(form, checked.backward.peak_bytes),
        )

    def estimated_held(self, form: TrainingForm, plan: Timeline) -> CallMemory:
        """What a call holds with this plan, by the cost model."""
        first_backward = form.description.graph.forward_operations
        return CallMemory(
            forward=max(plan.live_bytes[:first_backward], default=0),
            saved=form.saved_on_device_bytes(plan) + self._saved_logit_bytes(form),
            backward=self._backward_bytes(form, max(plan.live_bytes[first_backward:], default=0)),
        )

    def offsets(self, form: TrainingForm, margin_bytes: int) -> Column:
        """Per operation: the bytes by which a plan must stay below `peak_bytes`.

        The margin is for the cost model's error. What is saved is known exactly, and needs none.
        """
        graph = form.description.graph
        tangents = form.description.tangents
        first_backward = graph.forward_operations
        offsets = np.full(graph.operations, margin_bytes, np.int64)
        offsets[:first_backward] += self.forward_offset
        if tangents:
            # The first incoming gradient arrives when only results and saved tensors are held. So
            # that operation carries the limit on what is saved.
            unsaved_bytes = int(graph.sizes[[*form.results, tangents[0]]].sum())
            offsets[first_backward] = max(self.saved_offset - unsaved_bytes, margin_bytes)
        offsets[first_backward:] += self._saved_logit_bytes(form)
        return offsets

    def _saved_logit_bytes(self, form: TrainingForm) -> int:
        return 0 if form.choices else self.logit_bytes

    def _backward_bytes(self, form: TrainingForm, peak_bytes: int) -> int:
        return max(peak_bytes - self.output_and_tangent_bytes, 0) + self._saved_logit_bytes(form)
