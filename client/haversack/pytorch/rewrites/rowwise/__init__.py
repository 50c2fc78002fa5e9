"""Computes the row-wise parts of a graph in chunks of rows, so that their wide tensors never exist.

Take a language model's loss on 8192 tokens, in float32. Each token is a **row**, and no row needs
any other:

    logits = mm(hidden, weight.T)           [8192, 32000]   1 GB
    logp = log_softmax(logits, 1)           [8192, 32000]   1 GB
    losses = -gather(logp, 1, labels)       [8192, 1]
    grad_logits = ...                       [8192, 32000]   1 GB
    grad_hidden = mm(grad_logits, weight)   [8192, 1024]
    grad_weight = mm(grad_logits.T, hidden) [32000, 1024]

The rewrite replaces these nodes by one `haversack.in_chunks`, which runs the same operations on 512
rows at a time. Each chunk fills in its rows of `losses` and `grad_hidden`, and adds to
`grad_weight`. The wide tensors shrink to [512, 32000], or 66 MB each. Since the graph's own
operations are repeated, nothing here knows a formula for any loss or layer: an MLP is chunked in
the same way.

The words that this package uses:

    seed    a result that is much larger than its input, such as `logits`. A region begins there
    wide    about as large as the seed: `logits`, `logp` and `grad_logits`
    region  the wide tensors that hang together, with their readers, in both passes
    end     a member of a region that is not wide, and so may exist whole: `losses`, `grad_hidden`
    thin    at most an eighth of the seed, such as `losses`
    total   an end that sums over the rows, or takes their maximum or minimum: `grad_weight`
    body    the graph that a loop runs on each chunk

Finding regions:
    rewrite          the `Rewrite`: the choices that the planner is offered
    search           finds the seeds, and groups the regions that are alike
    region           grows a region from its seed
    layout           says where in a tensor the rows lie
    axes             follows the rows through an operator
    simplify         replaces an operator by simpler ones, if the rows cannot be followed through it
    indexing         does that for operators that pick by index
    matmuls          does that for batched or padded matmuls

Replacing a region by loops:
    chunking         puts the loops in the region's place
    stages           decides which results one loop can make together
    linearity        decides whether a loss's gradients may be made in the forward pass
    returned_logits  handles logits that the graph returns beside its loss
    translation      turns operations on whole tensors into operations on one chunk
    body             uses that to build a loop's body
    rows             moves a tensor's rows to its first axis, and back
    builder          adds nodes to a joint graph, and removes unused ones

Running a loop:
    loop             the operator `in_chunks`
    programs         stores a body as text
    overwriting      lets a chunk's gradient be written over its logits
    matmul_sums      adds up the chunks' matmuls in float32
    ignored_logits   spares the zeros that are the gradient of unused logits
    estimates        the time and memory of a loop
"""
