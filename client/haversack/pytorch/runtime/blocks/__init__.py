"""Uncompiled blocks as calls with options: as written, or checkpointed in whole or in part.

    structure     which of a model's modules are blocks
    intercept     how their calls, and the script's own checkpoints, come here
    runner        one call: asks for its plan, runs it, and measures it
    sites         what is known of one block, and of the blocks that are like it
    own_checkpoints
                  the script's own calls of `checkpoint`
    checkpointing a call that is checkpointed, and what it shows
    waiting       the moments of a call's backward pass
    rerun         the checkpoint itself
    state, arguments, ambient, hooks
                  what a second run must see as it was, and leave as it is
    vetting       whether a block can safely run twice
    whole_model   `compile=True`

`torch.utils.checkpoint` would not do: it repeats a block's side effects, cannot say what it saves,
and has let go of all that by the time a block turns out to be unsafe.
"""
