"""Switches off what the null runtime cannot answer for, before the script starts."""

import os
import sys
import types
import warnings

# `haversack run` only replaces itself by the script, so it is spared the import of torch.
if sys.orig_argv[1:3] != ["-m", "haversack"]:
    import torch

    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Its kernel is compiled at first use, which crashes here. Older releases draw weights with it.
    torch.Tensor.erfinv_ = lambda tensor: tensor
    # A mask has no values here, so it is taken to select everything, which needs the most memory.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        masks = torch.library.Library("aten", "IMPL")
        masks.impl("nonzero", lambda m: m.new_empty(m.numel(), m.dim(), dtype=torch.long), "CUDA")
    if os.environ.get("NULLGPU_QUICK"):
        from torch._inductor import async_compile, config

        kernel = types.SimpleNamespace(run=lambda *_, **__: None)
        async_compile.AsyncCompile.triton = lambda *_, **__: kernel
        config.shape_padding, config.compile_threads = False, 1
