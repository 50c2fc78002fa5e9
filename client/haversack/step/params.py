"""What a controller is asked for, and every threshold that it decides by.

A share is of the limit, unless its comment names another whole.
"""

from dataclasses import dataclass

from haversack.step.limit import Memory


@dataclass(frozen=True)
class Params:
    """A controller's limit and thresholds."""

    memory: Memory
    raises: bool = False
    """Whether a limit that is out of reach is an error, and not a warning."""

    # The device.
    same_limit: float = 0.02
    """What is free varies a little. A rise below this is no new limit, in a run or between two."""
    tolerated_loss: float = 0.25
    """Other processes may take this share of `Capacity.reserve` before the limit falls."""
    steps_to_regain: int = 20
    """Memory that others gave back must stay free this long, since they may want it again."""
    steps_to_unpin: int = 20
    """The host's pinned memory is given back after so many steps without offloading."""
    crowded_share: float = 0.5
    """If a job peaks below this share, neither fragmentation nor a CUDA graph's pool can end it."""
    fragmentation_margin: float = 0.01
    """What is left to the allocator beyond what it was seen to need."""
    retry_margin: float = 0.03
    """The margin after the allocator has retried, when its need cannot be seen."""
    max_extra_margin: float = 0.02
    """Plans give up this much more, if that keeps even the allocator's cache within the limit."""
    max_fragmentation: float = 0.25
    """Plans give up at most this much in all, if the allocator has to retry in every step."""

    # Before the step is known.
    ample_share: float = 1 / 3
    """A call that cannot give memory back has PyTorch's plan only within this share of its room."""
    spare_share: float = 0.5
    """If sizes vary, a plan leaves up to this share of its room for larger batches to come."""
    max_forecasts: int = 3
    """A graph that has outgrown so many plans for an expected room gets its lowest plan."""
    outgrown_ratio: float = 1.5
    """PyTorch's own plan is kept for calls up to this multiple of the size it was chosen at."""
    unlike_ratio: int = 8
    """The lowest plan at one size says nothing of a call that is this many times as large."""
    calls_without_weights: int = 8
    """The calls to expect of a graph whose share of the model cannot be told from its weights."""
    offloading_aim: float = 0.85
    """A first plan that offloads aims at this share of its room, since more is still to come."""
    heavy_result_share: float = 0.1
    """An uncompiled result that takes less than this share is not why a job does not fit."""

    # Running a compiled call again.
    held_input_share: float = 1 / 16
    """A call's inputs are kept alive up to this share of what a leaner plan would not save."""
    held_input_share_if_undone: float = 0.5
    """The same if the graph's checkpoints are undone, since the job may depend on them."""
    held_gradient_share: float = 0.01
    """A backward pass keeps inputs and incoming gradients up to this share, for a second try."""

    # Calls without a backward pass.
    forward_only_aim: float = 0.9
    """A forward-only graph is compiled for this share of its room: later calls may have less."""
    max_forward_plans: int = 7
    """Such a graph is compiled at most this often."""

    # Ranges of sizes.
    range_depth: float = 0.17
    """A range reaches this far below its largest size. More wastes memory, less compiles more."""
    range_headroom: float = 0.06
    """If sizes vary, a range's largest size is this far above the batch that opened it."""
    same_size: float = 0.01
    """A call may be this much larger than the one that its plan was chosen for."""
    measurable_extent: float = 0.02
    """Further from its plan's size than this, a graph's figures are scaled, and may be too high."""

    # Compiling again.
    max_compilations: int = 3
    """Per graph, range and room, while the plans do not fit. Plans that fit get one or two.

    It also limits how often the plan of an uncompiled pass is corrected.
    """
    min_gain: float = 0.005
    """A plan that would save less than this share of the time is never compiled."""
    prompt_compilations: int = 10
    """A graph that is over the limit is compiled again without any wait this many times."""
    first_wait: int = 8
    """The next compilation waits this many steps, and each further one twice as long."""
    quiet_steps: int = 5
    """If sizes vary, a job has settled only after so many steps without a compilation."""
    wasteful_share: float = 0.9
    """Plans that take less of the target than this are worth a second compilation."""
    full_share: float = 0.97
    """A graph that has the step to itself gains nothing by compiling once it takes this much."""
    reach_slack: float = 0.01
    """A plan that holds this much more than it was compiled for shows that less is out of reach."""
    new_room: float = 0.05
    """A range's compilations are counted afresh once its room has changed by this share."""
    idle_share: float = 0.85
    """If its plans take less of the target than this, any noticeable change of room will do."""
    tolerated_excess: float = 0.005
    """Plans that were measured stay, up to this far over the target."""
    tolerated_cost: float = 0.03
    """Measured plans also stay while they cost at most this much more than the best."""

    # Steps that differ.
    ample_profiling_period: int = 16
    """With ample memory, only one microbatch in so many is profiled call by call."""
    unprofiled_cpu_share: float = 0.125
    """A CPU shows no peak for unmeasured microbatches, so it skips them only below this share."""
    noticeable_share: float = 0.005
    """A step that holds this much more than expected changes the plans. Less fits the overhead."""
    regained_share: float = 0.02
    """A step that has this much more room than expected changes the plans too."""
    steps_to_forget: int = 3
    """What was held between steps counts for this many steps, since a job may alternate."""
    steps_to_measure: int = 3
    """A job that could not be measured for this long is told so."""
    common_share: float = 0.5
    """A kind of microbatch is common if it occurs this often, relative to the most frequent."""
    max_missed: int = 4
    """A kind is no longer common after this many others in a row, as when weights get frozen."""
    max_captures: int = 3
    """CUDA graphs are captured at most this often, since each capture takes two slow steps."""

    # Bounds on the controller's own memory and time.
    max_calls: int = 4096
    max_microbatches_per_step: int = 256
    """So many count as a step, so that a job whose updates are never seen still settles."""
    max_kinds: int = 32
    max_sizes_per_kind: int = 64
    max_ranges: int = 256
