"""Solves with whichever `haversack_solver` is on the path: a question a line, and an answer."""

import json
import sys
import time

from benchmarks.planner.graphs import full_size
from haversack_solver.peak import solver
from haversack_solver.peak.problem import GraphProblem
from haversack_solver.peak.timeline import simulate
from haversack_solver.workspace import Workspace

if __name__ == "__main__":
    solver.warm_up()
    for line in sys.stdin:
        name, limit = json.loads(line)
        problem = GraphProblem.of(full_size(name), limit)
        started = time.process_time()
        selection = solver.solve(problem, Workspace())
        seconds = time.process_time() - started
        cost = simulate(problem.graph, selection.saved).cost
        print(json.dumps([selection.peak_bytes, cost, seconds]), flush=True)
