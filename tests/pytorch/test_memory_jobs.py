"""Unchanged scripts under `haversack run --memory`, measured from outside."""

import json
import re
import shutil

import pytest

from tests.cli.command import parsed, printed
from tests.marks import long
from tests.pytorch.metered import run

pytestmark = pytest.mark.slow


def limited(folder, *arguments, script="memory_job.py", ranks=1, flags=(), least=0.9):
    """Runs it unplanned, and as a long run at 55% of that, and checks what holds for every job."""
    plain = run(folder, script, *arguments, ranks=ranks)
    limit = max(step["peak"] for step in plain.steps) * 55 // 100
    flags = [f"--memory={limit}", *flags]
    planned = run(folder, script, *arguments, ranks=ranks, flags=flags, is_long=True)
    for rank in range(ranks):
        peaks = planned.of("peak", rank)
        assert len(peaks) >= 8
        assert max(peaks) <= limit
        assert min(peaks[4:]) >= least * limit
        assert planned.of("loss", rank) == pytest.approx(plain.of("loss", rank), rel=1e-4)
    assert planned.log.count("step settled") == ranks
    assert "HaversackWarning" not in planned.log
    return planned, limit


def test_a_loss_outside_the_graph_with_gradient_accumulation(tmp_path, server):
    before = server.metric("haversack_job_used_ratio_count")
    planned, _ = limited(tmp_path, "outside", "accumulate", flags=[f"--target={server.target}"])
    assert planned.compilations == 2, planned.log
    assert server.metric("haversack_job_used_ratio_count") == before + 1


@pytest.mark.parametrize(("job", "graphs"), [long(["outside", "accumulate"], 1), (["breaks"], 2)])
def test_a_short_run_compiles_each_graph_once_and_is_nearly_as_fast(tmp_path, job, graphs):
    limit = max(run(tmp_path, "memory_job.py", *job).of("peak")) * 55 // 100
    planned = run(tmp_path, "memory_job.py", *job, flags=[f"--memory={limit}"])
    assert planned.compilations == graphs
    assert max(planned.of("peak")) <= limit
    gains = re.findall(r"A plan that is about (\S+)% faster", planned.log)
    assert all(float(gain) <= 3 for gain in gains)


@pytest.mark.long
def test_blocks_of_two_shapes_under_inductor_and_a_second_run(tmp_path, monkeypatch):
    job = "blocks", "shapes", "--backend=inductor"
    first, limit = limited(tmp_path, *job)
    assert first.compilations <= 4
    monkeypatch.setenv("TORCH_LOGS", "torch._functorch._aot_autograd.autograd_cache")
    second = run(tmp_path, "memory_job.py", *job, flags=[f"--memory={limit}"], is_long=True)
    assert second.compilations == second.log.count("did not ask the solver") > 0
    assert second.compilations == second.log.count("AOTAutograd cache hit")
    assert second.of("peak")[1:] == pytest.approx(first.of("peak")[1:], rel=0.02)


def test_graph_breaks_are_recorded_as_one_step(tmp_path):
    folder = tmp_path / "graphs"
    planned, limit = limited(tmp_path, "breaks", flags=[f"--record={folder}"])
    plan = parsed("solve", folder, f"--plot={tmp_path / 'step.svg'}")
    assert (plan["limit_bytes"], len(plan["graphs"])) == (limit, 2)
    assert plan["planned_bytes"] == pytest.approx(planned.of("peak")[-1], rel=0.05)
    assert plan["unplanned_bytes"] == pytest.approx(limit / 0.55, rel=0.05)
    assert "Weights, optimizer" in (tmp_path / "step.svg").read_text()
    assert "The knee is at --memory" in printed("curve", folder, f"--plot={tmp_path / 'curve.png'}")
    assert json.loads((folder / "step-0.json").read_text())["version"] == 1


@pytest.mark.long
def test_lengths_that_vary_with_the_longest_coming_late(tmp_path):
    """The plan for the longest batch first leaves room for longer ones, and is then replaced."""
    planned, limit = limited(tmp_path, "lengths", "--steps=15", least=0.7)
    peaks = planned.of("peak")
    assert planned.of("length")[6] == max(planned.of("length"))
    assert min(peaks[4:6] + peaks[7:12]) >= 0.9 * limit
    assert planned.compilations <= 8


@pytest.mark.parametrize("job", [long(["ddp"]), ["fsdp", "blocks"]], ids=["ddp", "fsdp"])
def test_two_ranks_with_different_lengths(tmp_path, job):
    planned, _ = limited(tmp_path, *job, ranks=2)
    assert job != ["ddp"] or "/0.2:" in planned.log


def test_ddps_buckets_keep_their_own_donated_buffers_in_a_second_run(tmp_path):
    plain = run(tmp_path, "ddp_job.py")
    flags = [f"--memory={max(plain.of('peak')) * 80 // 100}"]
    for _ in range(2):
        planned = run(tmp_path, "ddp_job.py", flags=flags)
        assert "/0.4:" in planned.log
        for got, expected in zip(planned.of("gradients"), plain.of("gradients"), strict=True):
            assert got == pytest.approx(expected, rel=1e-5)
        lists = planned.of("donated")[-1].values()
        assert lists
        assert all(each == same[0] for same in lists for each in same)
        # Only the profile stays, so some buckets are compiled for a plan that never runs.
        for cache in ("aotautograd", "fxgraph", "haversack/graphs"):
            shutil.rmtree(tmp_path / "cache" / cache, ignore_errors=True)


@pytest.mark.long
@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_the_trainer_with_evaluation_between_steps(tmp_path, tuning):
    planned, _ = limited(tmp_path, tuning, script="trainer_job.py")
    assert planned.compilations <= 2 * len({*re.findall(r"graph (\S+):", planned.log)})
