"""Keeps uncompiled code under a memory limit, by dropping activations and recomputing them.

The script's Python runs only once. A dispatch mode records each operator of the forward pass, and
a dropped tensor comes back by replaying the operators that made it. Take this forward pass:

    h = x @ w1
    g = gelu(h)      # Autograd saves h.
    y = g @ w2       # Autograd saves g.

1. **Record.** `interception.py` gives each operator to `per_operator.py`. There the `Recorder`
   makes a `Value` for the contents of g's storage, and an `Operation` that holds the call of
   `gelu`. The recording does not keep g alive.
2. **Take over.** Once memory is short, `SavedTensorFinder.search` finds g in the autograd node of
   the second matmul. It gives that node a `Handle` in g's place, and `Activations` holds the
   storage.
3. **Drop.** The script lets go of g, so only Haversack holds it. `Guard.make_room` finds that the
   next operator would not fit, `Evictor.drop` picks g, and `Activations.drop` frees its storage.
   The `gelu` operation now **waits** to be replayed, and keeps h alive for that. Dropping h too
   makes the first matmul wait. What cannot be recomputed is offloaded to the host.
4. **Come back.** In the backward pass, the node calls `Handle.unpack`. That reaches
   `replay.unpack`, which runs the waiting operations in their original order, and returns g.

A **pass** is one forward pass with its backward pass. A **guarded** pass makes room before each
operator, as above. When a pass of the same size recurs, its trace goes to the peak planner. Later
passes **follow the plan**: `PlanFollower.evict_released` then decides step 3, which costs the host
less time. A pass that is expected to have ample room is not recorded at all.

To **evict** is to drop or to offload. The **meter** reads the bytes in use on a device, and the
**ledger** counts them between readings. `values.py` defines a **source** and a **recipe**.

Where to make a change:

    which operators may be replayed         `operators.traits_of`
    whether one call may be replayed        `call.is_replayable` in `Recorder.begin`
    whether one value may be dropped        `Activations.recipe_for`, and for plans also
                                            `must_save` in `_GraphBuilder.finish` in `trace.py`
    which saved tensors are taken over      `SavedTensorFinder._value_of` in `saved.py`
    when a guarded pass evicts              `Guard.make_room`
    which tensor it drops first             `eviction._score`, which plans do not use
    what a drop or an offload does          `Activations.drop`, `Activations.offload`
    how a tensor comes back                 `replay.py`
    what happens after that                 `Pass.came_back`, `Pass.replayed`
    what recomputing costs in a plan        `_GraphBuilder._add_operation` in `trace.py`
    when a plan is made or given up         `plan_cache.py`

The tests are in `tests/pytorch/eager/`. `interception.py`, `per_operator.py` and `recorder.py` run
for every operator, so each further call or allocation there slows the whole job.

Seeing what the script does:

    boundaries     begins and ends the passes; the entry point for `pytorch.runtime`
    interception   the dispatch mode, which brings each operator to the running pass
    state          what the interceptor shares with the next four modules
    backward       turns the mode on and off in a backward pass
    unrecorded     runs compiled graphs, whose operators are not recorded
    write_watch    hears of writes that are no operator, such as a fused optimizer's
    recovery       frees memory after an allocation has failed
    retry          runs an unrecorded operator again after that
    other_threads  does the same on the script's other threads, and sees their writes
    checkpoints    undoes the script's own checkpoints, where that is safe
    reentrant      what that takes for a reentrant checkpoint

Recording, dropping and replaying:

    passes         the state of one pass
    per_operator   what a pass does before and after each operator
    values         the recording's data: `Value`, `Operation` and `Save`
    recorder       turns an operator into an operation on values
    operators      what an operator writes or draws
    randomness     lets a random operator draw the same numbers again
    ledger         counts the bytes in use on each device
    saved          finds what autograd has saved, and gives it handles
    holdings       keeps values alive while they are needed
    activations    drops and offloads them
    replay         brings them back
    samples        detects a write that nothing else has seen
    stale          frees the graphs that have outlived an optimizer's step
    collector      keeps the recording from setting off full garbage collections

Choosing what to drop in a guarded pass:

    guard          makes room before each operator
    footprints     predicts what an operator allocates and costs
    eviction       chooses what to drop
    spares         holds values that a replay may want to begin from

Choosing it by a plan:

    review         chooses between guard and plan, and learns from each pass
    trace          turns a pass into a graph for the peak planner
    solving        turns the planner's answer into a plan
    plans          a plan, and the passes that it serves
    entries        a plan's entry for each operator
    plan_cache     keeps the plans, and decides when to make one
    follower       carries out a plan

Figures for reports:

    unplanned      what the pass would have taken without Haversack
    outlook        what it would take under other limits, for the server
    pass_profile   the same for a recording
    chunking       what it has computed in chunks

`deferred/` computes a result that is too wide for any plan, such as logits, in chunks of rows.
"""
