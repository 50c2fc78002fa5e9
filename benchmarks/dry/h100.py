"""Answers for an H100 wherever torch would ask the device."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._triton
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import async_compile, config, scheduler
from torch._subclasses import fake_tensor

# The SXM part: about two thirds of its dense bfloat16 rate, and 90% of its memory bandwidth.
FLOPS_PER_SECOND, BYTES_PER_SECOND, LAUNCH_SECONDS = 660e12, 3.0e12, 2e-6

_PROPERTIES = types.SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    warp_size=32,
    gcnArchName="",
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)


def always(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


def install() -> None:
    shared = {"get_device_properties": _PROPERTIES, "current_device": 0, "is_bf16_supported": True}
    cuda = {
        "get_device_capability": (9, 0),
        "get_device_name": _PROPERTIES.name,
        "set_device": None,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "_DeviceGuard": contextlib.nullcontext(),
    }
    kernel = types.SimpleNamespace(run=always(None))
    answers: list[tuple[object, dict[str, Any]]] = [
        (torch.cuda, shared | cuda),
        (torch.cuda.amp.common, {"amp_definitely_not_available": False}),
        (CudaInterface, shared | {"get_compute_capability": 90}),
        (CudaInterface.Worker, shared),
        (fake_tensor, {"init_gpu_context": None}),
        (scheduler, {"has_triton": True}),
        (torch.utils._triton, {"triton_hash_with_backend": "dry"}),
        (async_compile.AsyncCompile, {"triton": kernel, "wait": None, "use_process_pool": False}),
    ]
    for owner, values in answers:
        for name, value in values.items():
            setattr(owner, name, always(value))
    vars(torch.nn.functional)["scaled_dot_product_attention"] = _attention
    config.force_disable_caches = True
    config.size_asserts = config.alignment_asserts = False
    config.shape_padding = config.joint_graph_constant_folding = False
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch._functorch.config.graphsafe_rng_functionalization = False  # It needs a generator.


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The real function asks the device which kernel to use."""
    query, key, value = (tensor.to(torch.bfloat16) for tensor in (query, key, value))
    if attn_mask is None:
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, float("-inf"))
    bias = attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, bias, True, dropout_p, is_causal, scale=scale)[0]
