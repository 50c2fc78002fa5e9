"""From a choice of saved tensors to the graph, and what that graph will really hold.

edits         the changes that a plan needs
dropout       one of them: lets a dropout's result be recomputed from its mask
check         runs both halves on fake tensors, as the back end will schedule them
meter         counts the memory meanwhile
surroundings  watches a running job for what defeats a plan
"""
