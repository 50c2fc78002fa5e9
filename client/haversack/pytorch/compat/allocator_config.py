"""The settings of CUDA's allocator, as the text of PYTORCH_ALLOC_CONF."""

from __future__ import annotations

import torch


def current() -> str:
    """From the environment, or as the script has set them since."""
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    text = str(settings["PYTORCH_CUDA_ALLOC_CONF"])
    # This one setting outlasts a later text that leaves it out.
    is_kept = settings["expandable_segments"] and "expandable_segments" not in text
    return _joined(text, "expandable_segments:True") if is_kept else text


def apply(chosen: str, more: str) -> str:
    """Each text resets what it leaves out, so the user's own settings are repeated."""
    torch._C._accelerator_setAllocatorSettings(text := _joined(chosen, more))
    return text


def _joined(*texts: str) -> str:
    return ",".join(filter(None, (text.strip(" ,") for text in texts)))
