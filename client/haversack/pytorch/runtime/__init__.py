"""What a step controller is given, and the hooks that tell it of a running job.

job            ties a controller to the job's graphs, calls and steps
calls          runs one call, and tells its tracker of both passes
forward_calls  runs the calls that have no backward pass
failures       what happens when memory runs out all the same
blocks/        uncompiled blocks, as calls with options of their own
variants       a graph, compiled once for each plan that it needs
step_ends      notices a step that no optimizer's hook announces
cpu_meter      the bytes in use on a CPU, and their peaks between marks
cpu_baseline   those in use there when a microbatch starts
device_meter   the bytes in use on an accelerator, and their peaks
allocator      the settings and the cache of CUDA's allocator
neighbours     the other jobs on the same device
live_tensors   the tensors, weights and optimizers that exist
store          keeps the profile for the next run
"""
