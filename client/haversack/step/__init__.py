"""Holds a whole training step to one memory limit. Nothing here imports torch.

This package decides how much memory each call of a compiled graph may hold. It asks for that with
a `CompileRequest`, and `pytorch.policies` finds the graph's plan for the request.

Take a model whose 32 compiled blocks share one graph, under a limit of 40 GiB:

1. Forecast. The parameters' shapes suggest 32 calls. If 16 GiB are expected to be free, the graph
   is compiled to save a little under 0.5 GiB in each call. See `forecast`.
2. Measure. A microbatch runs, and `tracker` finds what is held outside the calls at each moment.
3. Assign. `assignment` gives each call one of its graph's options, so that every moment fits at
   the least cost. Twenty calls may get a lean plan, and twelve PyTorch's own.
4. Compile again, if no option fits or a faster one would pay for its compilation. See `ranges`.

If memory runs short all the same, the calls that wait give back what they have saved.

To change a threshold, edit `params`. To change the room that a new graph is planned for, edit
`forecast`. To change when a graph is compiled again, edit `SizeRanges._graphs_to_recompile`.

The terms:

call        one forward run of a compiled graph. It waits until its backward pass begins
microbatch  a round of calls with their backward pass. Gradient accumulation has several in a step
step        ends at an optimizer's step, when the parameters change, or after 256 microbatches.
            Without an optimizer, each microbatch is a step
moment      a call's forward or backward pass, or the time between two of those. One call makes
            five: before it, its forward pass, in between, its backward pass, and after it
plan        which tensors a graph saves. It recomputes or offloads the rest. A lean one saves little
option      a plan with its memory and its cost in time. It is compiled, or only an estimate
extent      a call's size as one number: the bytes of the tensors that have symbolic sizes
limit       the most that the job may hold
target      what plans aim at: the limit, less a margin for the allocator
room        the bytes that something may take without exceeding the target

The controller and what it is given:

controller     takes the job's events, and passes them to the parts below. Start here
state          the step and the microbatch that are running
phases         how far the controller has come with the job
interfaces     the meter, the compiler, the store and the host
params         the limit, and the main thresholds
limit          parses the user's `memory` and `offload`
profile        what is known of the job's graphs and microbatches
remembered     takes over an earlier run's profile
uncompiled     the summary of a pass of uncompiled code, which plans for itself

Choosing a plan:

choosing       gives each call its plan
requests       what a graph is compiled for
options        compiles a graph for a request
unforeseen     the plan of a call that no measured microbatch covers
forecast       the room that such a call is expected to have
fallback       the lowest plans, for when the forecast fails
planner        keeps the assignments up to date with the measurements
kinds          predicts the next microbatch from the measured ones
ranges         one assignment for each range of sizes, and when to compile again
assignment     an option for each call of a microbatch
fitting        gives the room that is left to the graphs that may be compiled again
payback        whether it pays to compile a faster plan
forward_only   the plan of a call that has no backward pass
capture        when CUDA graphs may be captured

Running a microbatch:

room           the limit on the device and on the host
fragmentation  the margin that the allocator needs
sampling       which microbatches need no profiling
tracker        follows and measures the calls
running        the state of one call
observation    what the measurements show
offloading     copies saved tensors to the host, and back
giving_back    frees saved tensors when memory is short
shortage       what else is done then

Telling the user:

learning       passes a finished microbatch to the planner, and makes the step's report
review         compares a microbatch with the limit
report         what happened to a step
notices        the warnings
findings       the tensors that are alive when a warning is due
graph_tensors  adds those of compiled calls
advice         the tensors to blame, and what would help
tally          adds up the microbatches and steps
curve          what other limits would cost
summary        how the job went
"""
