"""Holds a running job to one memory limit. `haversack.step` has the parts that need no torch.

census      the tensors, weights and optimizers that exist
meters      the bytes in use on a device, and their peaks between marks
variants    a graph, compiled once for each plan that it needs
passes      follows the calls of one pass, and measures it
schedules   the plans of a pass, for each range of sizes
job         what is known of the job, its stored profile, and what the user is told
controller  ties those to the job's calls and steps
"""
