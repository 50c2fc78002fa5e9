"""Keeps saved tensors on the host until the backward pass needs them.

link       the copies, on a stream of their own
host       the pinned memory that they go to, and its limit
parcel     the bytes of one tensor, on their way out and back
saved      what a whole call has saved, moved after it has ended
stages     a graph's description, with what the planner needs to offload inside it
operators  the copies as nodes of a graph
halves     puts those nodes where a plan has them

PyTorch's own operators for this would not do: they free their operand's storage, which inductor
does not expect, and they let go of the host's copy at its first use, which breaks `retain_graph`.
"""
