"""What a controller is asked for, and every threshold that it decides by."""

from dataclasses import dataclass

from haversack.step.limit import Memory


@dataclass(frozen=True)
class Params:
    memory: Memory
    raises: bool = False
    """Whether a limit that is out of reach is an error, and not a warning."""

    # Before the step is known.
    ample_share: float = 1 / 3
    """PyTorch's own plan is used only if it takes at most this share of the room."""
    outgrown_ratio: float = 1.5
    """That plan had room to spare only up to this multiple of its own size."""
    repeats_without_weights: int = 8
    """The calls to expect of a graph whose share of the model cannot be told from its weights."""
    same_limit: float = 0.02
    """A stored profile serves a limit this close to its own, since what is free varies by run."""

    # Ranges of sizes.
    range_depth: float = 0.17
    """A range reaches this far below its top. Deeper wastes memory, and shallower compiles more."""
    range_headroom: float = 0.06
    """If sizes vary, a range's top is this far above the batch that opened it."""
    same_extent: float = 0.01
    """A call may be this much larger than the one that its plan was chosen for."""
    measurable_extent: float = 0.02
    """Further from its plan's size than this, a graph's figures are scaled, and may be too high."""

    # Compiling again.
    most_compilations: int = 3
    """Of a graph for one range. The first uses the room, and the last needs a step that is over."""
    wasteful_share: float = 0.9
    """Plans that take less of the target than this are worth a second compilation."""
    full_share: float = 0.97
    """A graph that has the step to itself gains nothing by compiling once it takes this much."""
    tolerated_excess: float = 0.005
    """Plans that were measured stay, up to this far over the target."""
    tolerated_cost: float = 0.03
    """They also stay while they cost at most this much more than the best."""

    # A job that changes.
    growth_to_plan: float = 0.005
    """The plans are chosen again when this share of the limit more is held between steps."""
    growth_to_measure: float = 0.01
    """A settled job is measured again at this share."""

    # Bounds on the controller's own memory.
    most_microbatches_a_step: int = 256
    most_remembered: int = 64
