"""Computes a language model's loss in chunks of rows, so that the whole logits never exist.

The joint graph's own operations, forward and backward, are repeated on each chunk. So nothing here
knows a formula for any loss, and whatever works row by row is covered.

chunking   the edit as a whole
simplify   spells a few operators in simpler ones beforehand
region     finds the operations that work row by row on a projection's result
axes       follows the vocabulary's axis through an operator
linearity  whether the gradients may be made in the forward pass, and scaled later
loop       writes a region out, chunk by chunk
rows       takes tensors into and out of the projection's rows
returned   logits that the graph returns, and the gradient that they rarely get
programs   a few operations as text, for that gradient
operators  the three operators that the result calls
builder    adds nodes to a joint graph, and tidies it afterwards
"""
