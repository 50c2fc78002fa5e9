"""An ordinary training script, which knows nothing of Haversack.

haversack run --memory 48MiB examples/plain.py
"""

import torch
from reference_model import Shape, build

model, tokens = build(Shape())
compiled = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(1, 5):
    loss = compiled(tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"  step {step}: loss {loss.item():.4f}", flush=True)
