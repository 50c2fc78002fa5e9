"""What is known of a job under one limit, what follows from it, and what the user is told."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import weakref
from pathlib import Path

import torch

from haversack.errors import warn
from haversack.planning import Planner
from haversack.pytorch.compat import runtime
from haversack.pytorch.compat.backends import DynamoGraph
from haversack.pytorch.report import log
from haversack.pytorch.runtime.live_tensors import LiveTensors
from haversack.pytorch.runtime.meters import meter_for
from haversack.pytorch.runtime.passes import Observation
from haversack.recordings import steps as profiles
from haversack.recordings.forms import about_logits
from haversack.settings import Settings
from haversack.sizes import format_size
from haversack.step.assignment import Assignment
from haversack.step.profile import CallMemory, CompileRequest, PlanOption, Profile
from haversack.step.ranges import SizeRange, SizeRanges
from haversack.step.report import StepReport, out_of_reach, shortfall
from haversack.wire.step import ALLOCATE
from haversack_solver.errors import Error, LimitExceeded

# Before the step is known, PyTorch's own plan is used only in this fraction of the room.
_AMPLE = 3
_REPEATS_WITHOUT_WEIGHTS = 8


class Job:
    def __init__(self, settings: Settings, planner: Planner, device: torch.device) -> None:
        assert settings.memory is not None
        self._settings, self._planner, self._device = settings, planner, device
        self.meter = meter_for(device)
        self.limit = settings.memory.size
        if not self.limit:
            total, free = self.meter.capacity()
            self.limit = max(int(total * share) if (share := settings.memory.share) else free, 1)
        self._file = _profile_file(settings)
        self.profile = self._remembered()
        self._target = self.profile.target_for(self.limit)
        self.is_remembered = bool(self.profile.microbatches)
        self.schedules = SizeRanges(
            self.profile, self._target, lambda p: planner.ask(ALLOCATE, p)[0]
        )
        self.report: StepReport | None = None
        self._has_optimizer = False
        self._weights: list[weakref.ref[torch.Tensor]] = []
        self._versions: list[int] = []
        self._census: LiveTensors | None = None
        self._first_baseline, self._record = 0, (self.meter.glance() or (0, 0))[1]
        self._said: set[str] = set()

    def first_order(self, source: DynamoGraph) -> CompileRequest:
        """What it ended with in an earlier run, or else the order for a step that is unknown."""
        self._census = census = LiveTensors.take(self._device)
        self._has_optimizer, self._weights = census.has_optimizer, self._weights or census.trained
        if graph := self.profile.graphs.get(source.key):
            return [option.request for option in graph.options if option.request][-1]
        repeats = (
            round(census.weights / source.weights) if source.weights else _REPEATS_WITHOUT_WEIGHTS
        )
        room = max(self._target - self._coming_bytes(census) - census.gradient_bytes, 0) // _AMPLE
        # Rounded down, so that it is the same in the next run's cache key.
        return CompileRequest(CallMemory(0, 0, 1 << room.bit_length() >> 1), (), max(repeats, 1))

    def check_early(self, option: PlanOption) -> None:
        """Before the job's first graph runs: whether even this much is over the limit."""
        if (census := self._census) and not self.is_remembered:
            resident, self._census = self._coming_bytes(census), None
            logits = sum(graph.returned_bytes for graph in self.profile.graphs.values())
            # Its chunks suit a job that keeps the logits. More may lower the forward pass.
            forward = logits if logits and option.loss_chunks else option.held.forward
            own = max(forward, option.held.backward)
            if resident + max(own, census.gradient_bytes) > self.limit:
                text = out_of_reach(self.limit, resident, max(census.gradient_bytes - own, 0), own)
                self._fail(text + about_logits(logits))

    def leanest(self, key: str, extent: int) -> CompileRequest:
        """Of its orders so far, the one for a call of which nothing is known."""
        graph = self.profile.graphs[key]
        options = {
            option.request: graph.held(option, extent) for option in graph.options if option.request
        }
        repeats = max(order.repeats for order in options)
        order = min(
            options, key=lambda each: repeats * options[each].saved + options[each].backward
        )
        option = next(each for each in graph.options if each.request == order)
        # PyTorch's own plan had room to spare, but only at about its own size.
        has_outgrown = not option.cost and 2 * extent > 3 * option.extent
        return CompileRequest(CallMemory(0, 0, 0), (), max(repeats, 1)) if has_outgrown else order

    def note_baseline(self, baseline: int, is_first: bool, knows_state: bool) -> None:
        """The bytes in use at the start of a pass. In the first step there is no state yet."""
        profile = self.profile
        if is_first:
            profile.resident_bytes = max(baseline, 0 if knows_state else profile.resident_bytes)
            self._first_baseline = baseline
        else:
            profile.carried_bytes = max(profile.carried_bytes, baseline - self._first_baseline)

    def has_stepped(self) -> bool:
        """Since the last pass began: for an optimizer that is compiled, or the job's own."""
        before, self._versions = self._versions, [runtime.version_of(w()) for w in self._weights]
        return bool(before) and (before != self._versions or not self._has_optimizer)

    def has_grown(self, schedule: SizeRange) -> bool:
        return self.profile.base_bytes > schedule.base_bytes + self.limit // 200

    def is_as_expected(self, schedule: SizeRange) -> bool:
        """The watch on a settled job. Only an accelerator has counts that cost nothing to read."""
        if not schedule.is_verified or (counts := self.meter.glance()) is None:
            return True
        (live, record), before = counts, self._record
        self._record = record
        if has_passed := record > max(before, self.limit):
            # The next step would only equal this record, and so could not be measured.
            self._warn_of_passing(record)
            self.schedules.tighten(record - self._target)
        return not has_passed and live <= schedule.base_bytes + self.limit // 100

    def check(self, schedule: SizeRange) -> None:
        """After a pass has been measured: whether even the lowest plans are over the limit."""
        assignment = schedule.assignment
        is_final = assignment is not None and all(option.request for option in assignment.options)
        if assignment and is_final and assignment.planned_peak_bytes > self.limit:
            self._fail(shortfall(assignment, self.limit))

    def conclude(self, highest: Observation, planned_bytes: int, is_settled: bool) -> None:
        """After an observed step."""
        assignment = Assignment(self.profile, highest.seen, highest.options)
        fits = highest.peak_bytes <= self.limit
        self.report = report = StepReport(
            self.limit,
            planned_bytes or assignment.peak_bytes,
            highest.peak_bytes,
            self.profile.resident_bytes,
            assignment.recomputed_share,
            is_settled,
            fits,
            assignment.loss_chunks,
        )
        self._record = (self.meter.glance() or (0, 0))[1]
        if not fits and assignment.planned_peak_bytes < assignment.peak_bytes:
            self._fail(
                shortfall(assignment, self.limit)
            )  # It was over where no graph runs or waits.
        elif not fits:
            self._warn_of_passing(highest.peak_bytes)
        if is_settled and "settled" not in self._said:
            self._said.add("settled")
            log(report)
            self._planner.tell(report)
        self._save(is_settled)

    def warn_once(self, text: str) -> None:
        if (kind := text.partition(":")[0]) not in self._said:
            self._said.add(kind)
            warn(text)

    def _warn_of_passing(self, peak: int) -> None:
        if "cannot fit" not in self._said:
            held, limit = format_size(peak), format_size(self.limit)
            self.warn_once(f"a step has passed its limit: it held {held} of {limit}")

    def _fail(self, text: str) -> None:
        if self._settings.raises:
            raise LimitExceeded(text)
        if "cannot fit" not in self._said:
            self._said.add("cannot fit")
            warn(text)

    def _coming_bytes(self, census: LiveTensors) -> int:
        """What will be held between steps, once the optimizer has its state."""
        counts = self.meter.glance()
        return (census.live_bytes if counts is None else counts[0]) + census.state_bytes

    def _remembered(self) -> Profile:
        with contextlib.suppress(OSError, Error):
            stored = profiles.load(self._file)
            # What is free differs a little from run to run.
            if (
                50 * abs(stored.limit_bytes - self.limit) <= self.limit
                and not self._settings.record
            ):
                stored.limit_bytes = self.limit
                return stored
        return Profile(self.limit, self.meter.overhead)

    def _save(self, is_settled: bool) -> None:
        if is_settled:
            with contextlib.suppress(OSError):
                profiles.write(self.profile, self._file)
        if folder := self._settings.record:
            try:
                profiles.write(self.profile, folder / f"step-{os.environ.get('RANK', 0)}.json")
            except OSError as error:
                self.warn_once(f"the step could not be recorded: {error}")


def _profile_file(settings: Settings) -> Path:
    """Beside PyTorch's compile cache, and named by all that tells one job from another."""
    script = b""
    with contextlib.suppress(OSError, IndexError):
        script = Path(sys.argv[0]).read_bytes()
    ranks = [os.environ.get(name) for name in ("RANK", "WORLD_SIZE")]
    job = repr((settings.cache_key(), settings.memory, torch.__version__, sys.argv, ranks, script))
    return (
        runtime.cache_folder()
        / "haversack"
        / f"{hashlib.sha256(job.encode()).hexdigest()[:24]}.json"
    )
