"""Plans hold in the code that inductor generates for a GPU. `make test-dry` runs these."""

import benchmarks.dry  # noqa: F401 - before torch

# isort: split
import pytest
import torch
import transformers as hf
import triton
import triton.language as tl
from torch import nn
from torch.utils.flop_counter import register_flop_formula

import haversack
from benchmarks.dry import step as dry
from benchmarks.peak.models import Job
from benchmarks.peak.sweep import generated_code

pytestmark = pytest.mark.filterwarnings("error::haversack.HaversackWarning")


def llama():
    """Two layers of Llama 3.2 1B."""
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
    config = hf.LlamaConfig(
        vocab_size=128_256, num_hidden_layers=2, tie_word_embeddings=True, use_cache=False, **shape
    )
    tokens = torch.zeros(4, 2048, dtype=torch.long)
    model = hf.LlamaForCausalLM(config).bfloat16()
    return Job(model, "", input_ids=tokens, labels=tokens.clone())


class Convolutions(nn.Sequential):
    def forward(self, images):
        return super().forward(images).float().square().mean()


def convolutions():
    def block(before):
        return nn.Conv2d(before, 128, 3, padding=1, bias=False), nn.BatchNorm2d(128), nn.ReLU()

    model = Convolutions(*(layer for before in (3, *[128] * 5) for layer in block(before)))
    job = Job(model, "", images=torch.zeros(64, 3, 112, 112))
    job.autocast = True
    return job


def compiled(build, **limit):
    with generated_code() as code:
        if not limit:
            return dry.measure(dry.place(build)), code, None
        with haversack.register(**limit) as registration:
            return dry.measure(dry.place(build)), code, registration.plans[0]


@pytest.mark.parametrize("build", [llama, convolutions])
def test_stocks_code_where_it_fits_and_the_limit_where_it_does_not(build):
    stock, stock_code, _ = compiled(build)
    _, code, plan = compiled(build, peak=stock.peak_bytes * 21 // 20)
    assert code == stock_code
    assert plan.peak_bytes == pytest.approx(stock.peak_bytes, rel=0.03)

    limit = stock.peak_bytes * 4 // 5
    figures, _, plan = compiled(build, peak=limit, chunk=False)
    assert plan.fits
    assert 0.85 * limit <= figures.peak_bytes <= limit
    assert plan.peak_bytes == pytest.approx(figures.peak_bytes, rel=0.03)
    assert figures.seconds <= 1.2 * stock.seconds


def test_a_loss_in_chunks_takes_no_more_flops_and_little_more_time():
    stock = compiled(llama)[0]
    figures, _, plan = compiled(llama, peak=(limit := stock.peak_bytes * 3 // 5))
    assert plan.loss_chunks
    assert figures.peak_bytes <= limit
    assert plan.peak_bytes == pytest.approx(figures.peak_bytes, rel=0.03)
    assert figures.flops <= 1.03 * stock.flops
    assert figures.seconds <= 1.1 * stock.seconds


@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, 2 * tl.load(source + places, places < count), places < count)


register_flop_formula(double)(lambda kwargs, **_: 10**6 * kwargs["source"].numel())


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        double[(x.numel() // 1024,)](x, result, x.numel(), 1024)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Kernels(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = Doubled.apply(layer(x)).sin()
        return x.square().mean()


def test_a_triton_kernel_writes_in_place_and_is_priced_by_its_formula(monkeypatch):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda *_, **__: True)

    def build():
        return Job(Kernels(*(nn.Linear(512, 512) for _ in range(8))), "", x=torch.zeros(65536, 512))

    figures, _, plan = compiled(build, peak="min")
    assert plan.peak_bytes == pytest.approx(figures.peak_bytes, rel=0.01)
    # Nearly all the flops are the kernel's.
    assert 8 * plan.recomputed_share == pytest.approx(round(8 * plan.recomputed_share), abs=0.01)
    assert plan.recomputed_share > 0.1
