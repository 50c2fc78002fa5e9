"""From a choice of saved tensors to the graph.

checkpoints  takes the script's own out, before there is a choice
edits        the changes that a plan needs, in order
dropout      lets a dropout's result be recomputed from its mask
regions      writes nested regions out in their parent
loss/        computes a language model's loss in chunks of rows
buffers      copies what the job might change before the backward pass
"""
