"""Training loops whose steps differ. Each yields a number after every step. See memory_job.py."""

import ctypes
import json
import random
import sys

import numpy as np
import torch
from torch import nn

ROWS, WIDTH = 2048, 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        if x.dim() == 3:
            x = x + (x @ x.mT / WIDTH).softmax(-1) @ x
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def prepared(depth=6, front=(), **how):
    model = nn.Sequential(*front, *(Block() for _ in range(depth)))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return model, torch.compile(model, backend=BACKEND, **how), torch.optim.Adam(trained, 1e-4)


def descend(optimizer, result):
    (loss := result.square().mean()).backward()
    size = sum(
        w.grad.norm().item() for w in optimizer.param_groups[0]["params"] if w.grad is not None
    )
    optimizer.step()
    optimizer.zero_grad()
    return loss.item() + size


def batch():
    return torch.randn(ROWS, WIDTH)


def changes_its_input_and_result():
    frozen = nn.Linear(WIDTH, 16 * WIDTH).requires_grad_(False)
    _, compiled, optimizer = prepared(2, [frozen, nn.GELU(), nn.Linear(16 * WIDTH, WIDTH)])
    draw, buffer = np.random.default_rng(0), np.zeros((ROWS, WIDTH), np.float32)
    for _ in range(4):
        x = torch.from_numpy(draw.standard_normal(dtype=np.float32, out=buffer))
        result = compiled(x)
        draw.standard_normal(dtype=np.float32, out=buffer)
        result += x.add_(1)
        yield descend(optimizer, result)


def retains_sometimes():
    _, compiled, optimizer = prepared()
    for step in range(7):
        result = compiled(batch())
        if step % 3 == 0:
            result.tanh().mean().backward(retain_graph=True)
        yield descend(optimizer, result)


def profiles_itself():
    _, compiled, optimizer = prepared()
    schedule, traces = torch.profiler.schedule(wait=1, warmup=1, active=2), []
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=lambda p: traces.append(p.events())
    ) as p:
        for _ in range(5):
            for _ in range(3):
                compiled(batch()).mean().backward()
                p.step()
            yield descend(optimizer, compiled(batch()))
            p.step()
    assert all(any("mm" in event.name for event in trace) for trace in traces[:4])


def calls_twice_sometimes():
    _, compiled, optimizer = prepared()
    for step in range(12):
        yield descend(optimizer, sum(compiled(batch()) for _ in range(1 + (step % 4 == 3))))


def adds_a_penalty_sometimes():
    (_, compiled, optimizer), probe = prepared(), torch.randn(WIDTH, 12 * WIDTH) / WIDTH
    for step in range(12):
        result = compiled(batch())
        yield descend(optimizer, (result @ probe).tanh() @ probe.T if step % 4 == 3 else result)


def calls_an_uncompiled_critic_sometimes():
    (_, compiled, optimizer), critic = prepared(), nn.Sequential(Block(), Block())
    for step in range(12):
        result = compiled(batch())
        yield descend(optimizer, critic(result) if step % 4 == 3 else result)


def skips_a_backward_pass():
    _, compiled, optimizer = prepared()
    for step in range(11):
        result = compiled(batch())
        yield 0 if step % 4 == 3 else descend(optimizer, result)


def keeps_predictions():
    (_, compiled, optimizer), kept = prepared(), []
    for _ in range(10):
        kept.append((result := compiled(batch())).detach().clone())
        yield descend(optimizer, result)


def drops_layers():
    (model, _, optimizer), draw = prepared(8), random.Random(3)
    for block in model:
        block.compile(backend=BACKEND)
    for count in (6, 6, 6, 7, 5, 8, 6, 8, 7, 8):
        x = batch().requires_grad_()
        for index in sorted(draw.sample(range(8), count)):
            x = model[index](x)
        yield descend(optimizer, x)


def varies_rows_and_length():
    (_, compiled, optimizer), draw = prepared(3, dynamic=True), random.Random(0)
    for _ in range(24):
        length = draw.randrange(24, 400)
        rows = max(draw.randrange(1200, ROWS) // length, 2)
        yield descend(optimizer, compiled(torch.randn(rows, length, WIDTH)))


def accumulates_late_and_lets_go_of_a_checkpoint():
    _, compiled, optimizer = prepared()
    checkpoint = torch.zeros(1 << 20)
    for step in range(10):
        for _ in range(2 * (step >= 3)):
            compiled(batch()).mean().backward()
        checkpoint = checkpoint if step < 2 else None
        yield descend(optimizer, compiled(batch()))


def calls_from_a_hook():
    (_, compiled, optimizer), gate = prepared(), torch.ones(1, requires_grad=True)

    def hook(_gradient):
        with torch.enable_grad():
            compiled(batch()).square().mean().backward()

    gate.register_hook(hook)
    for _ in range(6):
        yield descend(optimizer, gate * 2)


def forks_a_worker_in_a_step():
    _, compiled, optimizer = prepared()

    class Probe(torch.utils.data.Dataset):
        def __getitem__(self, _index):
            return torch.autograd._profiler_enabled()

    for _ in range(4):
        result = compiled(batch())
        [is_profiled] = torch.utils.data.DataLoader(Probe(), sampler=[0], num_workers=1)
        assert not is_profiled
        yield descend(optimizer, result)


if __name__ == "__main__":
    BACKEND, take_peak = sys.argv[2], ctypes.CDLL(None).meter_take_peak
    take_peak.restype = ctypes.c_long
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for number in globals()[sys.argv[1]]():
        print(json.dumps({"rank": 0, "peak": take_peak(), "number": number}), flush=True)
