"""Computes a loss or an MLP of uncompiled code in chunks of rows, with no edit and no compiler.

If a matmul's result is too wide for the room, the script gets a **deferred** tensor. That has a
shape and no memory, and notes what is done to it:

    hidden ──mm──▶ logits ──float──▶ ──log_softmax──▶ ──gather──▶ picked
    [rows, 4096]   └─────── deferred, [rows, 128256] ───────┘     [rows, 1]

An operator with a narrow result, such as that `gather`, gets a plain tensor at once. The noted
operators then run on one chunk of rows at a time. Anything that does not work row by row gets the
whole tensor, as it would from PyTorch.

All this happens below autograd, which builds its usual graph and saves deferred tensors in it. So
hooks, `retain_grad` and a second backward pass work as ever. The logits' gradient is deferred in
its turn, until a matmul makes it narrow.

A noted operator is a **term**, and a plain tensor that terms read is a **leaf**. An
**expression** is either. The matmul that begins it all is the **seed**. A deferred tensor is
**whole** once it has been given its memory.

To defer other results, edit `seeds.py`. To keep a further operator from making a tensor whole, give
it a rule in `simpler.py`, or a kind in `rewrites/rowwise/axes.py`.

    deferral    sees the operators on plain tensors, and begins deferred ones
    context     what all deferred tensors share
    seeds       which results are deferred
    room        the memory that a pass has left for a wide result
    buffers     the contents of a deferred tensor, noted or whole
    tensor      the tensor that the script gets
    views       a deferred tensor as a view of another, and writing through that
    operations  what each operator on a deferred tensor gives
    simpler     writes an operator in those that can be deferred
    terms       the noted operators
    leaves      keeps the plain tensors that those read
    writes      copies them before they change
    gradients   hooks the autograd nodes that are given a deferred gradient
    computing   computes terms, in a loop wherever that spares memory
    layouts     finds the rows of the noted operators, by `rewrites.rowwise`
    feeds       give a chunk its rows
    loops       the operator that runs the chunks
    extensions  makes a tensor whole before C++ code asks for its pointer
"""
