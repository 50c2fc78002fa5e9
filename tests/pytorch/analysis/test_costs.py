"""No matmul, convolution or attention looks free, and time is priced by the device and the type."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._inductor import inductor_prims
from torch.utils.flop_counter import register_flop_formula

import haversack
from haversack.pytorch.analysis import devices, prices, scratch
from haversack.pytorch.analysis.calls import OperatorCall
from tests.pytorch.steps import Apply, Loss, assert_recomputes, error, gradients, measured, mlp

aten = torch.ops.aten


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


GROUPED_QUERIES = meta(2, 8, 100, 64), meta(2, 2, 300, 64), meta(2, 2, 300, 64)
ATTENTION = 4 * 2 * 8 * 100 * 300 * 64
FP8 = meta(32, 64, dtype=torch.float8_e4m3fn), meta(64, 16, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("operator", "arguments", "flops"),
    [
        (aten._grouped_mm.default, (meta(32, 64), meta(4, 64, 16)), 2 * 32 * 64 * 16),
        (aten._grouped_mm.default, (meta(4, 32, 64), meta(4, 64, 16)), 8 * 32 * 64 * 16),
        (aten._scaled_mm.default, FP8, 2 * 32 * 64 * 16),
        (aten._scaled_mm_v2.default, FP8, 2 * 32 * 64 * 16),
        (aten._scaled_grouped_mm.default, FP8, 2 * 32 * 64 * 16),
        (aten._scaled_dot_product_flash_attention.default, GROUPED_QUERIES, ATTENTION),
        (aten._scaled_dot_product_cudnn_attention.default, GROUPED_QUERIES, ATTENTION),
        (aten._scaled_dot_product_flash_attention_for_cpu.default, GROUPED_QUERIES, ATTENTION),
        (torch.ops.higher_order.flex_attention, GROUPED_QUERIES, ATTENTION),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_flops(operator, arguments, flops):
    assert OperatorCall.of(operator, arguments, {}, None).flops == flops


@pytest.mark.parametrize(
    ("device", "dtype", "flops_per_byte"),
    [
        (prices._CPU, torch.float32, 10),
        (prices._CPU, torch.bfloat16, 20),
        (prices.Prices.reached_of(devices.A100), torch.float32, 7.2),
        (prices.Prices.reached_of(devices.A100), torch.bfloat16, 116),
        (prices.Prices.reached_of(devices.H100), torch.bfloat16, 220),
        (prices.Prices.reached_of(devices.H100), torch.float8_e4m3fn, 440),
    ],
)
def test_the_price_of_a_byte(device, dtype, flops_per_byte):
    call = OperatorCall.of(aten.mm.default, (meta(8, 8, dtype=dtype),) * 2, {}, None)
    ratio = device.of_bytes(10**15) / device.of_kernel(call, 10**15, 0)
    assert ratio == pytest.approx(flops_per_byte, rel=0.01)


@pytest.mark.parametrize("window", [[3], [3, 3]])
def test_a_cpu_pools_one_comparison_at_a_time_and_a_gpu_at_the_rate_of_its_memory(window):
    image, result = meta(8, 64, 64, 64), meta(8, 64, 32, 32)
    call = OperatorCall.of(
        aten.max_pool2d_with_indices.default, (image, window), {}, (result, result)
    )
    cpu, gpu = prices._CPU, prices.Prices.reached_of(devices.H100)
    assert cpu.of_kernel(call, 0, image.nbytes) == cpu.launch + 9 * result.numel() * 1500
    assert gpu.of_kernel(call, 0, image.nbytes) == gpu.launch + gpu.of_bytes(image.nbytes)


def test_only_a_cpu_draws_a_mask_again_sooner_than_it_writes_and_reads_one():
    drawn, mask = meta(1 << 24, dtype=torch.float32), meta(1 << 24, dtype=torch.bool)
    call = OperatorCall.of(inductor_prims.random, (drawn.shape, meta(), "rand"), {}, drawn)

    def ratio(device):
        return device.of_kernel(call, 0, drawn.nbytes) / (2 * device.of_access(mask, mask.nbytes))

    assert 0.5 < ratio(prices._CPU) < 1 < ratio(prices.Prices.reached_of(devices.H100))


@pytest.mark.parametrize(
    ("name", "capability", "processors", "megahertz", "bus", "data_sheet"),
    [
        ("NVIDIA GeForce RTX 3090", (8, 6), 82, (1695, 9751), 384, (71, 35.6, 35.6, 936)),
        ("NVIDIA GeForce RTX 4090", (8, 9), 128, (2520, 10501), 384, (165, 82.6, 82.6, 1008)),
        ("NVIDIA GeForce RTX 5090", (12, 0), 170, (2407, 14001), 512, (210, 105, 105, 1792)),
        ("NVIDIA RTX A6000", (8, 6), 84, (1800, 8001), 384, (155, 77.4, 38.7, 768)),
        ("NVIDIA RTX A1000", (8, 6), 18, (1462, 6001), 128, (27, 13.5, 6.7, 192)),
        ("NVIDIA L40S", (8, 9), 142, (2520, 9001), 384, (362, 183, 91.6, 864)),
        ("NVIDIA H20", (9, 0), 78, (1980, 2619), 6144, (148, 74, 44, 4000)),
        ("NVIDIA H200", (9, 0), 132, (1980, 3201), 6016, (990, 495, 67, 4800)),
        ("NVIDIA A100-SXM4-40GB", (8, 0), 108, (1410, 1215), 5120, (312, 156, 19.5, 1555)),
    ],
)
def test_a_gpu_is_rated_as_its_data_sheet_says(
    name, capability, processors, megahertz, bus, data_sheet
):
    device = SimpleNamespace(name=name, multi_processor_count=processors, memory_bus_width=bus)
    device.major, device.minor = capability
    device.clock_rate, device.memory_clock_rate = (1000 * each for each in megahertz)
    assert devices.rates_of(device) == pytest.approx(data_sheet, rel=0.02)


@pytest.mark.parametrize(
    ("name", "architecture", "version", "half_tflops", "link"),
    [
        ("AMD Instinct MI210", "gfx90a:sramecc+:xnack-", (9, 0), 181, 24),
        ("AMD Instinct MI325X", "gfx942:sramecc+:xnack-", (9, 4), 1307, 48),
        ("AMD Radeon Graphics", "gfx1100", (11, 0), 123, 24),
        ("NVIDIA H200", "NVIDIA H200", (9, 0), 990, 48),
        ("NVIDIA GH200 480GB", "NVIDIA GH200 480GB", (9, 0), 990, 337),
    ],
)
def test_version_numbers_alone_name_neither_a_chip_nor_its_link(
    name, architecture, version, half_tflops, link
):
    device = SimpleNamespace(name=name, gcnArchName=architecture)
    device.major, device.minor = version
    assert devices.rates_of(device).half_tflops == pytest.approx(half_tflops, rel=0.06)
    assert devices.link_rate(device) == link


def test_attentions_backward_pass_sums_in_float32_and_once_for_each_head():
    query, key, value = meta(2, 8, 256, 64), meta(2, 2, 256, 64), meta(2, 2, 256, 64)
    operator = aten._scaled_dot_product_flash_attention_backward.default
    call = OperatorCall.of(operator, (query, query, key, value), {}, None)
    assert scratch.scratch_bytes(call) == pytest.approx(4 * query.nbytes, rel=0.01)


def test_a_bfloat16_matmuls_scratch_is_that_of_this_processor():
    torch.manual_seed(0)
    model, batch = Loss(nn.Linear(16, 4096, bias=False)).bfloat16(), torch.randn(512, 16).bfloat16()
    model.forward = lambda x: model.layers(x)[0, 0]
    with haversack.register(peak="1GiB") as registration:
        step = measured(model, batch)
    assert step.peak_bytes == pytest.approx(registration.plans[0].peak_bytes, rel=0.005)


@torch.library.custom_op("haversack_test::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ (x.T @ x) / len(x)


gram.register_fake(torch.empty_like)
gram.register_autograd(lambda _, gradient: gradient)
register_flop_formula(torch.ops.haversack_test.gram)(lambda shape, **_: 10**9)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 16, 16) / 4)
        self.register_buffer("ends", torch.tensor([96, 256], dtype=torch.int32))

    def forward(self, x):
        return torch._grouped_mm(x.bfloat16(), self.weight.bfloat16(), self.ends).float()


class TransformersExperts(Experts):
    """With float32 weights, `transformers` compiles them to a custom operator of its own."""

    def __init__(self):
        super().__init__()
        from transformers.integrations import moe

        self.multiply = moe._grouped_mm

    def forward(self, x):
        return self.multiply(x, self.weight, self.ends)


def attention(x):
    heads = x.view(2, 2, -1, 16)
    return nn.functional.scaled_dot_product_attention(heads, heads, heads).reshape(x.shape)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"peak": "min"}, {"budget": 0.1}], ids=str)
@pytest.mark.parametrize(
    "costly",
    [Experts, TransformersExperts, lambda: Apply(gram), lambda: Apply(attention)],
    ids=["moe", "transformers-moe", "custom", "sdpa"],
)
def test_what_pytorch_takes_for_free_is_logged_when_it_is_recomputed(costly, limit):
    def job():
        return mlp(nn.PReLU, costly, depth=6)

    expected = gradients(*job())
    with haversack.register(**limit) as registration:
        assert error(gradients(*job()), expected) < 1e-5
    assert_recomputes(registration)
