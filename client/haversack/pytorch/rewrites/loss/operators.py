"""The operators that a loss in chunks calls. Code in the compile cache calls them too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from haversack.pytorch.analysis.probes import has_wide_matmul
from haversack.pytorch.analysis.scratch import WIDENED_BLOCKS
from haversack.pytorch.rewrites.loss import programs


@torch.library.custom_op("haversack::after", mutates_args=())
def _after(rows: Tensor, earlier: Sequence[Tensor]) -> Tensor:
    """A copy that no compiler can make before `earlier` exists."""
    return rows.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("haversack::add_product", mutates_args={"total"})
def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """Adds `left @ right` in the precision of `total`, with no rounding in between."""
    beta = 0 if is_first else 1
    with torch.autocast(total.device.type, enabled=False):
        if total.dtype is left.dtype:
            total.addmm_(left, right, beta=beta)
        elif has_wide_matmul(total.device, left.dtype):
            torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
        else:
            if left.numel() < right.numel():
                total, left, right = total.T, right.T, left.T
            right = right.to(total.dtype)
            for part, block in zip(*(m.chunk(WIDENED_BLOCKS) for m in (total, left)), strict=True):
                part.addmm_(block.to(total.dtype), right, beta=beta)


@torch.library.custom_op("haversack::add_returned", mutates_args={"total"})
def _add_returned(
    total: Tensor, program: str, gradient: Tensor, operands: Sequence[Tensor], sizes: Sequence[int]
) -> None:
    """Adds what the program makes of the logits' gradient, unless that is storageless."""
    if gradient.untyped_storage().nbytes():
        with torch.autocast(total.device.type, enabled=False):
            total += programs.run(program, [gradient, *operands, *sizes])


_after.register_fake(lambda rows, earlier: rows.new_empty(rows.shape))

AFTER = torch.ops.haversack.after.default
ADD_PRODUCT = torch.ops.haversack.add_product.default
ADD_RETURNED = torch.ops.haversack.add_returned.default


@register_flop_formula(torch.ops.haversack.add_product)
def _flops(total: Any, left: Any, right: Any, *_: Any, **__: Any) -> int:
    return int(2 * left[0] * left[1] * right[1])
