"""Observing, remembered plans and Numba's kernels, for jobs in this process."""

import gc
import sys
import time

import pytest
import torch
from torch._dynamo.utils import counters
from torch._functorch import config

import haversack
from haversack.jobs import Mode, State
from haversack.pytorch import Outcome
from haversack.reporting.plans import PlanStore
from haversack.step.controller import Controller
from haversack.step.phases import Phase
from tests.caches import with_shared_kernels
from tests.pytorch.steps import blocks, gradients, mlp
from tests.server.jobs.ranks import Caller
from tests.servers import wait_until


@pytest.fixture
def new_disk(tmp_path_factory, monkeypatch):
    def new_disk():
        folder = tmp_path_factory.mktemp("pod")
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", with_shared_kernels(folder))

    new_disk()
    return new_disk


@pytest.fixture
def caller(server):
    with Caller(server) as caller:
        yield caller


def train(compiled="", is_done=lambda step: step == 3):
    torch.compiler.reset()
    gc.collect()
    model, batch = blocks()
    for module in {"": [], "whole": [model], "blocks": model.layers}[compiled]:
        module.compile(backend="aot_eager")
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    while not is_done(len(losses)):
        (loss := model(batch.repeat(4, 1))).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_observing_needs_no_server_and_changes_no_loss(caplog):
    expected = train()
    with haversack.register(observe=True) as registration:
        assert train() == expected
    assert (registration.summary.steps, registration.graphs) == (3, [])
    assert "finished 3 steps: peak" in caplog.text


@pytest.mark.parametrize("limit", [{"budget": 0.3}, {"peak": "min"}, {"compile": True}], ids=str)
def test_observing_takes_nothing_that_would_change_the_job(limit):
    with pytest.raises(ValueError, match="observe changes nothing"):
        haversack.register(observe=True, **limit)


@pytest.mark.slow
def test_an_observed_job_has_stocks_compile_cache(new_disk):
    with config.patch(enable_autograd_cache=True):
        expected = gradients(*mlp(), "inductor")
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        with haversack.register(observe=True):
            assert gradients(*mlp(), "inductor").equal(expected)
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1


def test_only_the_latest_registration_that_trains_is_a_job(server, caller):
    hooks = sys.exit, sys.excepthook
    with (
        haversack.register(server.target, memory="auto", job="outer"),
        haversack.register(server.target, observe=True, job="inner"),
    ):
        train()
    job = wait_until(lambda: caller.states().get("inner") is State.FINISHED and caller.job("inner"))
    assert (job.mode, job.device, job.figures.steps) == (Mode.OBSERVE, "cpu", 3)
    assert "outer" not in caller.states()
    assert (sys.exit, sys.excepthook) == hooks
    assert "__init__" not in vars(torch.OutOfMemoryError)


def test_a_script_that_catches_the_error_and_gives_up_has_run_out_of_memory(server, caller):
    with haversack.register(server.target, memory="auto", job="gives up"):
        train()
        with pytest.raises(torch.OutOfMemoryError):
            raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")
    wait_until(lambda: caller.states().get("gives up") is State.OUT_OF_MEMORY)
    assert caller.job("gives up").last_failure.out_of_memory.requested_bytes == 2 << 30


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*in-process instead")
def test_an_uncompiled_job_trains_on_while_its_server_is_frozen_and_settles(start_server):
    with haversack.register(memory="1TB") as ample:
        train()
    limit, server = ample.step.measured_bytes - 3_000_000, start_server()
    frozen = server.frozen()
    with frozen, haversack.register(server.target, memory=limit, chunk=False) as registration:

        def is_done(step):
            assert step < 5000
            time.sleep(0.05)  # It stands for the kernels.
            return step > 3 and registration.step.settled

        losses = train(is_done=is_done)
    assert losses[:3] == train()
    assert registration.step.fits
    assert registration.summary.fitting_share > 0


@pytest.mark.parametrize("compiled", ["", "whole"])
def test_a_job_with_room_compiles_no_kernel(compiled, monkeypatch, new_disk):
    asked = []
    monkeypatch.setattr("haversack.warm_up.start", lambda: asked.append("start"))
    monkeypatch.setattr("haversack.warm_up.wait", lambda: asked.append("wait"))
    with haversack.register(memory="1TB"):
        train(compiled)
    assert not asked


def test_a_new_pod_with_other_arguments_recalls_the_step(server, caller, new_disk, monkeypatch):
    monkeypatch.setattr("haversack.reporting.plans._FETCH_SECONDS", 60)
    phases, recall = [], Controller.recall
    monkeypatch.setattr(Controller, "recall", lambda own: recall(own) or phases.append(own.phase))
    for arguments in ([], ["--resume"]):
        new_disk()
        monkeypatch.setattr("sys.argv", ["train.py", *arguments])
        with haversack.register(server.target, memory="1TB", job="resumed"):
            train("blocks")
        wait_until(lambda: caller.plans("resumed"))
    assert phases == [Phase.UNKNOWN, Phase.REMEMBERED]


@pytest.mark.slow
def test_a_new_pod_gets_a_graphs_plan_from_the_server(server, caller, new_disk, monkeypatch):
    monkeypatch.setattr("haversack.reporting.plans._FETCH_SECONDS", 60)
    runs = []
    for _ in range(2):
        new_disk()
        with (
            config.patch(enable_autograd_cache=True),
            haversack.register(server.target, peak="min", job="pods") as registration,
        ):
            runs.append((gradients(*mlp(depth=6), "inductor"), *registration.graphs))
        wait_until(lambda: caller.plans("pods"))
    (expected, planned), (found, recalled) = runs
    assert (planned.outcome, recalled.outcome) == (Outcome.SOLVED, Outcome.CACHED)
    assert planned.plan == recalled.plan
    assert found.equal(expected)


@pytest.mark.slow
def test_a_plan_from_the_server_that_would_draw_again_is_refused(
    server, caller, new_disk, monkeypatch
):
    monkeypatch.setattr("haversack.reporting.plans._FETCH_SECONDS", 60)
    write = PlanStore.write

    def without_draws(store, key, entry):
        saved = [name for name in entry["saved"] if name.startswith("primals")]
        assert saved != entry["saved"]
        write(store, key, entry | {"saved": saved})

    monkeypatch.setattr(PlanStore, "write", without_draws)
    runs = []
    for _ in range(2):
        new_disk()
        with (
            config.patch(enable_autograd_cache=True),
            haversack.register(server.target, peak="min", job="forged") as registration,
        ):
            runs.append((gradients(*mlp(torch.nn.Dropout), "inductor"), *registration.graphs))
        wait_until(lambda: caller.plans("forged"))
    (expected, _), (found, second) = runs
    assert second.outcome is Outcome.SOLVED
    assert found.equal(expected)
