"""Times the planner beside PyTorch's own choice, on Llamas of full width and on fake tensors."""

from __future__ import annotations

import time
from typing import Any
from unittest import mock

import torch
import transformers as hf
from torch._functorch import partitioners
from torch._subclasses import FakeTensorMode

import haversack
from benchmarks.peak.results import Timing
from haversack_solver.peak.solver import warm_up

LAYERS = (8, 32, 80)
_STOCK_BUDGET = 0.3


def measure(layers: int) -> Timing:
    warm_up()
    stock_seconds: list[float] = []

    def compare(joint_graph: torch.fx.Graph, node_info: Any, memory_budget: float) -> Any:
        if not stock_seconds:  # Later calls come from Haversack's check.
            for budget in (1, _STOCK_BUDGET):
                started = time.perf_counter()
                with torch._functorch.config.patch(activation_memory_budget_solver="dp"):
                    stock(joint_graph, node_info, budget)
                stock_seconds.append(time.perf_counter() - started)
        return ours(joint_graph, node_info, memory_budget)

    config = hf.LlamaConfig(num_hidden_layers=layers, use_cache=False)
    stock = partitioners.choose_saved_values_set
    torch.compiler.reset()
    with FakeTensorMode(allow_non_fake_inputs=True), haversack.register(peak="min") as registration:
        ours = partitioners.choose_saved_values_set
        model, tokens = hf.LlamaForCausalLM(config), torch.zeros(1, 4096, dtype=torch.long)
        with mock.patch.object(partitioners, "choose_saved_values_set", compare):
            torch.compile(lambda: model(tokens, labels=tokens).loss, backend="aot_eager")()
    [graph] = registration.graphs
    return Timing(layers, graph.seconds or 0, registration.plans[0].stats.seconds, *stock_seconds)
