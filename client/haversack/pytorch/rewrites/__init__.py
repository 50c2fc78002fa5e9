"""From a choice of saved tensors to the graph.

checkpoints  takes the script's own out, before there is a choice
interface    what a rewrite is
edits        the list of rewrites, which are:
regions      writes nested regions out in their parent
rowwise/     computes losses, MLPs and other row-wise parts in chunks of rows
dropout      lets a dropout's result be recomputed from its mask
masks        lets a plan save a mask instead of its source
buffers      copies what the job might change before the backward pass
"""
