"""Keeps each test's compilations to itself."""

import logging

import pytest
import torch

from tests.caches import with_shared_kernels


@pytest.fixture(scope="session")
def compile_cache(tmp_path_factory):
    with_shared_kernels(cache := tmp_path_factory.mktemp("compile-cache"))
    return cache


@pytest.fixture(autouse=True)
def _fresh_compiler(compile_cache, monkeypatch):
    # Kernels are shared, for speed. Whole graphs are not: a hit skips the hook.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(compile_cache))
    monkeypatch.setenv("TORCHINDUCTOR_AUTOGRAD_CACHE", "0")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.delenv("HAVERSACK_TARGET", raising=False)
    # With pytest's handlers on this logger, PyTorch would print every graph for it.
    monkeypatch.setattr("torch._logging._internal.trace_log", logging.Logger("unheard"))
    torch.compiler.reset()
