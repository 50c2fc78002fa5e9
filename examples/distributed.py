"""An ordinary DDP or FSDP2 script on the CPU, which knows nothing of Haversack.

    torchrun --nproc-per-node 2 -m haversack run --peak 50% examples/distributed.py ddp
    torchrun --nproc-per-node 2 -m haversack run --budget 0.3 examples/distributed.py fsdp

DDP compiles the whole model. FSDP2 compiles block by block, as torchtitan does: all the blocks then
share one graph, and a budget or a peak applies to each block.
"""

import argparse
import time

import torch
import torch.distributed as dist
from reference_model import Shape, build
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("strategy", choices=["ddp", "fsdp"])
parser.add_argument("--blocks", type=int, default=4)
parser.add_argument("--backend", choices=["inductor", "aot_eager"], default="aot_eager")
options = parser.parse_args()

dist.init_process_group("gloo")
model, tokens = build(Shape(blocks=options.blocks, dropout=0.1))
tokens = tokens.roll(dist.get_rank(), dims=1)
if options.strategy == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
    model.compile(backend=options.backend)
else:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        block.compile(backend=options.backend)
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)

optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
for step in range(1, 4):
    loss = model(tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.6f}", flush=True)
dist.destroy_process_group()
time.sleep(0.5)  # A gloo thread that frees a tensor while Python exits aborts the process.
