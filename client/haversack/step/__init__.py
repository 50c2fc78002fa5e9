"""One memory limit for a whole training step, as far as that needs no torch.

A pass is one round of forward calls and their backward pass. With gradient accumulation, a step has
several. A moment is the time that a graph runs, or the time between two such.

limit    the forms in which a user gives it
profile  what is known of a job's graphs and passes, and its file
assignment  from a profile and a limit, an option for each call
report   what the user is told
"""
