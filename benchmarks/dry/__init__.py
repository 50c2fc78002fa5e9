"""The dry run: what a training step would hold and cost on an H100, on a machine with no GPU.

The step is traced on fake CUDA tensors, so its sizes may be real. Inductor lowers, fuses and
schedules it as it would for the device, and the code that it generates then runs on fake tensors,
without the Triton kernels. Nothing is computed, and no library's workspace is seen.

Import this package before torch. It needs a C++ compiler and the environment of
requirements/dry.txt. It takes one graph with static shapes. Shape padding and constant folding need
the device, and are off.
"""

from benchmarks.dry import accelerator

accelerator.load()
