"""From a choice of saved tensors to the graph, and what that graph will really hold.

edits         the changes that a plan needs
  dropout       lets a dropout's result be recomputed from its mask
  regions       writes nested regions out in their parent
  loss/         computes a language model's loss in chunks of rows
  buffers       copies what the job might update before the backward pass
check         runs both halves on fake tensors, as the back end will schedule them
meter         counts the memory meanwhile
surroundings  watches a running job for what defeats a plan
"""
