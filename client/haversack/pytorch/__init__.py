"""All of Haversack that runs inside a job and needs torch.

A compiled graph is described, planned and checked. If the check disagrees with the plan, it is
corrected and planned again. The final plan is then applied to the graph.

    registration  `register`: the hook, and its undo
    graphs        takes each graph through its policy, and says what happened
    runtime/      measures the running job and, under `memory`, gives each call its plan
    eager/        under `memory`: records uncompiled operators, and replays them
    naming/       the tensors that take the memory, for warnings and errors
    store         keeps each graph's choice and the step's profile for the next run
    recording     writes one graph's problems and plan, for `record=`
    policies/     `budget`, `peak` and `memory`: from a graph to a choice of saved tensors
    check/        what a choice will really hold
    rewrites/     a choice as edits to the graph
    offload/      saved tensors on the host
    analysis/     a graph as an immutable description. It changes nothing
    report        what happened to one graph, and its log line
    instances     all objects of a type, found through the garbage collector
    compat/       every private torch name
"""

from haversack.pytorch.registration import Registration, register
from haversack.pytorch.report import GraphReport, Outcome
from haversack.step.report import StepReport
from haversack.step.summary import Ending, JobSummary

__all__ = [
    "Ending",
    "GraphReport",
    "JobSummary",
    "Outcome",
    "Registration",
    "StepReport",
    "register",
]
