"""The peak planner's constants. Changing one changes plans, and needs a new `REVISION`.

Work is counted in units of about 3 ns. A choice is a tensor that a plan may save or not.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Params:
    work_per_choice: int = 130_000
    usual_choices: int = 700
    work_per_further_choice: int = 20_000
    """Large graphs are mostly equal blocks, which learn from each other."""
    most_work: int = 600_000_000
    slice_work: int = 500_000
    """Between two looks at the cancel flag."""

    # Shares of the effort, in percent.
    pricing_share: int = 20
    branching_share: int = 25
    lowering_share: int = 100
    after_lowering_share: int = 60
    frontier_share: int = 45
    """For each point."""

    closed_gap: int = 300
    """The search stops within one part in this many of the bound..."""
    open_gap: int = 60
    """...and the bound is raised by branching if it is further off than this."""
    blend_slack: int = 400
    blend_overrun: int = 1000
    most_moments: int = 24
    most_cuts: int = 120
    most_arcs: int = 2_000_000
    """Of a network. Very large graphs get fewer moments and cuts."""

    price_rise: int = 6
    price_fall: int = 12
    """While annealing, a price changes by one part in this many..."""
    least_price: int = 8
    """...and stays above this fraction of the bound's price, of which it starts at half."""
    crossings: int = 16
    """The plans tried between the cheapest cut of a blend and the leanest."""
    imitations: int = 7
    """Of 16 moves."""
    tiny: int = 32
    lots: int = 5
    """A move starts this much more often from a tensor above 1/`tiny` of the typical size."""
    cooling_steps: int = 64
    # Each round's heat at the start, in percent of a typical choice, and its fall at each step in
    # percent. A round of lowering also aims at one part in so many below the best peak.
    lowering: tuple[tuple[int, int, int], ...] = (
        (100, 6, 16),
        (100, 6, 16),
        (50, 8, 100),
        (10, 9, 10_000),
    )
    cheapening: tuple[tuple[int, int], ...] = ((50, 6), (200, 6), (100, 6), (16, 6))

    frontier_peaks: int = 13
    frontier_retries: int = 3
    frontier_savings: int = 12

    def default_work(self, choices: int) -> int:
        usual = min(choices, self.usual_choices)
        further = (choices - usual) * self.work_per_further_choice
        return min(usual * self.work_per_choice + further, self.most_work)


PARAMS = Params()
