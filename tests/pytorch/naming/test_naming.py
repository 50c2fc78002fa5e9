"""Messages name the largest tensors, and naming them harms nothing."""

import gc
import re
import weakref
from dataclasses import asdict
from functools import partial

import pytest
import torch
from torch import nn

import haversack
from haversack.pytorch.compat import modules
from haversack.pytorch.naming.model import Models
from haversack.tensors import NamedTensor
from tests.cli.command import parsed, printed
from tests.pytorch.advised import MIB, Lm, compiled, loss_of, train, train_lm, warnings_of

LOGITS = r"15\.6 MiB  float32\[1024, 4000\], "


def rows_of(message):
    return [line.strip() for line in message.splitlines()[2:]]


def test_an_uncompiled_job_is_told_of_its_logits_before_they_are_made_and_at_its_peak():
    said, _ = warnings_of(train_lm, memory=14 * MIB, chunk=False)
    early, *_, last = said
    assert early.startswith("the step is unlikely to fit in 14.0 MiB with a batch of [8, 128]")
    assert re.fullmatch(LOGITS + r"mm in head \(no room for this one\)", rows_of(early)[0])
    assert re.search(r"\(1\.\d MiB for weights and optimizer state, 46\.\d MiB for logits", last)
    assert {row.split()[-1] for row in rows_of(last)} == {
        "_log_softmax",
        "nll_loss_backward",
        "_log_softmax_backward_data",
    }
    assert all(re.match(LOGITS, row) for row in rows_of(last))


@pytest.mark.parametrize("finish", [compiled, lambda loss: loss], ids=["compiled", "uncompiled"])
def test_the_tensors_of_an_mlp_have_their_modules_also_in_the_backward_pass(finish):
    job = partial(train_lm, lambda model: finish(loss_of(model)), words=16, inner=4096, depth=1)
    said, _ = warnings_of(job, memory=24 * MIB, chunk=False)
    names = [row.partition("], ")[2] for row in rows_of(said[-1]) if row.startswith("16.0 MiB")]
    assert {"addmm in blocks.0.up", "mm in blocks.0.down", "gelu_backward in blocks.0"} == {*names}


def test_a_graph_with_dynamic_sizes_shows_its_tensors_at_the_size_of_the_batch(caplog):
    def job():
        model = Lm(depth=0)
        loss = torch.compile(loss_of(model), backend="aot_eager", dynamic=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        train(loss, optimizer, (8, 32), steps=3)
        train(loss, optimizer, (8, 47), steps=1)

    said, _ = warnings_of(job, memory=15 * MIB, chunk=False)
    assert "with a batch of [8, 47]" in said[0]
    assert re.match(r"5\.7 MiB  float32\[376, 4000\]", rows_of(said[0])[0])
    assert "for dynamic sizes of [8, 32]" in caplog.text


def test_a_model_that_is_too_large_has_its_weights_named_and_alike_ones_counted_together():
    said, _ = warnings_of(partial(train_lm, words=16, inner=4096, depth=4), memory=MIB)
    assert "2.0 MiB  4 x float32[4096, 32], weight of blocks.*.up" in rows_of(said[0])


def test_an_allocation_that_a_cpu_refuses_is_named_on_the_error_that_the_script_catches():
    class Greedy(nn.Module):
        def forward(self, x):
            return x.new_empty(1 << 30, 1 << 25)

    model = nn.Sequential(nn.Linear(512, 512), Greedy())
    with (
        haversack.register(memory="1GiB"),
        pytest.warns(haversack.HaversackWarning),
        pytest.raises(RuntimeError, match="can't allocate memory") as caught,
    ):
        model(torch.ones(64, 512))
    note = str(caught.value).partition("Haversack: ")[2]
    assert note.startswith("step 1 with a batch of [64, 512] held")
    assert "float32[1073741824, 33554432], new_empty in 1 (no room for this one)" in note


def test_naming_keeps_no_tensor_alive_and_runs_none_of_the_scripts_code():
    calls, logits = [], []

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            calls.append(func)

        def untyped_storage(self):
            calls.append("storage")

    class Watched(Lm):
        def forward(self, tokens):
            calls.append("forward")
            logits.append(weakref.ref((result := super().forward(tokens)).untyped_storage()))
            return result

        def named_children(self):
            calls.append("children")
            return super().named_children()

    def job():
        wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (1 << 30,))
        model = Watched()
        gc.disable()
        try:
            train(loss_of(model), torch.optim.SGD(model.head.parameters(), lr=0))
            assert not any(each() for each in logits)
        finally:
            gc.enable()
        del wrapper

    said, _ = warnings_of(job, memory=14 * MIB, chunk=False)
    assert re.match(LOGITS, rows_of(said[-1])[0])
    assert calls == ["forward"] * 4


def test_a_fault_in_naming_leaves_the_warning_and_the_limit(monkeypatch):
    monkeypatch.setattr(Models, "describe", None)
    said, summary = warnings_of(train_lm, memory=14 * MIB, chunk=False)
    assert said[-1].endswith("use a smaller batch, and accumulate gradients")
    assert summary.is_complete


def test_a_step_that_follows_its_plan_names_nothing(monkeypatch):
    looks = []
    look = modules.innermost_running
    monkeypatch.setattr(modules, "innermost_running", lambda: looks.append(1) or look())
    model = Lm(words=16, inner=512, depth=6)
    job = partial(train, loss_of(model), torch.optim.SGD(model.parameters(), lr=0))
    with haversack.register(memory=16 * MIB, chunk=False) as registration:
        job()
        assert looks
        looks.clear()
        job()
    assert registration.summary.fitting_share > 0
    assert not looks


@pytest.mark.slow
@pytest.mark.parametrize("finish", [compiled, lambda loss: loss], ids=["compiled", "uncompiled"])
def test_solve_shows_the_largest_tensors_of_a_recorded_step(finish, tmp_path):
    job = partial(train_lm, lambda model: finish(loss_of(model)), words=16, inner=512, depth=4)
    warnings_of(job, memory="1GiB", record=tmp_path, chunk=False)
    tensors = parsed("solve", tmp_path)["largest_tensors"]
    expected = NamedTensor("blocks.*.up", "addmm", [1024, 512], "float32", 2 * MIB, 4)
    assert asdict(expected) in tensors
    for graph in tmp_path.glob("graph-*.json"):
        table = printed("solve", graph, "--peak=100%").partition("Largest at the peak")[2]
        assert re.search(r"addmm +blocks\.\*\.up +4 x float32\[1024, 512\] +8\.0 MiB", table)
