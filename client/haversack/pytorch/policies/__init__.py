"""Chooses a compiled graph's plan: which tensors it saves, and whether it is rewritten first.

A policy is made for one graph. Its `choose` decides, and leaves the graph's nodes as they are. Its
`apply` then edits them, and returns what to save. `budget` only answers PyTorch's own knapsack.
Under `peak` and `memory`, a plan is chosen like this, here for a model that may hold 20 GiB:

1. Set a goal. `peak` takes the limit from the user, and `memory` from the controller's request.
2. Try PyTorch's own plan. If it fits, it is used. Say that it needs 50 GiB.
3. Rank the forms. A form is the graph as it was traced, or after rewrites, such as with its loss in
   8 chunks. For each, the solver finds the cheapest plan within 20 GiB on a cost model.
4. Check the best one. The backend generates its code, which runs on fake tensors.
5. Correct. If that held 21 GiB, the cost model is corrected and solved again, up to three times.
6. If it still does not fit, check one more form, and last search for a plan that offloads.

An **offer** is a form with the peak and the cost that the cost model promises for it.

Where to make a change:

the limit that a request stands for     `memory.MemoryPolicy.find`
which of two unchecked forms is better  `haversack.offers.is_better`
which checked plan wins                 `search.search`
which forms are ranked                  `forms.Forms.offers`
how many forms are checked              `max_forms` in `training` and in `forward_only`
the margins, and the rounds of a form   the constants at the top of `training`
when a plan offloads                    `training.find_plan`
an operator's price                     `pytorch.analysis.prices`
what may never be recomputed            `pytorch.analysis.pins`

The modules:

budget        the policy for a share of the bytes that PyTorch would save
peak          the policy for the most that the graph may hold at once
memory        the policy for a request of the step controller
forward_only  the policy for a graph that has no backward pass
base          what `peak` and `memory` share: the report, and applying the plan
goal          what one search is to achieve, and its result
limit         how a plan's memory is held against a limit
search        the search over forms
training      its steps for a training graph: solve, check and correct
solver        asks the peak planner, in this process or on a server
candidates    a form of a training graph, and a checked plan of it
forms         goes through the forms that the rewrites offer
expected      the share of an expected room that each call gets
estimates     unchecked plans from lean to cheap, among which the controller chooses
figures       what the controller is told of a plan
advice        why a peak may not hold, or is out of reach
"""

from dataclasses import dataclass, field

from haversack.pytorch.report import GraphReport


@dataclass(frozen=True)
class Decision:
    """What a policy has decided for a graph, as the user is told of it."""

    report: GraphReport
    warnings: list[str] = field(default_factory=list)
    """Each warning is the rest of a sentence that begins with "graph NAME"."""
