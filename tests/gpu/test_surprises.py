"""No job that finishes without Haversack, or with checkpoints, runs out of memory under it.

`make sweep-surprises` runs many more.
"""

import os
from pathlib import Path

import pytest

from haversack.estimate.null import CONTEXT_MIB
from tests.gpu.runs import AMPLE_MIB, LONG_RUN, MIB, run

LIBRARIES = Path(__file__).with_name("libraries")
SWEEP = os.environ.get("SWEEP_SURPRISES", "").split()
SWEEP_WITH_VALUES = os.environ.get("SWEEP_SURPRISES_WITH_VALUES", "").split()
LINE = "needed more memory than was planned"


def swept(cache, numbers, values):
    arguments = "-m", "tests.gpu.surprises", *numbers.split()
    done = run(cache, 8000, *arguments, flags=(), env={"NULLGPU_VALUES": values}).checked()
    assert not "".join(f"{job['step']}: {job['error']}\n" for job in done.steps if job["error"])
    for job in done.steps if values != "0" else ():
        # A compiled plan may sum in another order, and then rounds bfloat16 differently.
        tolerance = 0 if job["compiled"] == "none" else 2e-2 if job["autocast"] else 1e-4
        assert job["difference"] <= tolerance, job
    return done


def test_a_few_random_jobs(tmp_path):
    done = swept(tmp_path, "1-4 6 10", "0")
    assert {job["compiled"] for job in done.steps} == {"none", "model"}
    assert done.log.count(LINE) >= len(done.steps) // 2


def test_a_random_job_with_values(tmp_path):
    assert LINE in swept(tmp_path, "2", "operators").log


@pytest.mark.slow
@pytest.mark.timeout(7200)
@pytest.mark.parametrize(
    ("numbers", "values"),
    [*((each, "0") for each in SWEEP), *((each, "operators") for each in SWEEP_WITH_VALUES)],
)
def test_many(tmp_path, numbers, values):
    assert swept(tmp_path, numbers, values).steps


def watched(cache, mib, script, *arguments, **options):
    job = LIBRARIES / "watched.py", LIBRARIES / script, *arguments
    return run(cache, mib, *job, env={"HF_HUB_OFFLINE": "1"}, **options).checked()


@pytest.mark.parametrize(
    ("script", "mib"),
    [
        pytest.param("whisper.py", 24_000, marks=pytest.mark.slow),
        ("graph_network.py", 9000),
        pytest.param("graph_network.py --checkpoints", 9000, marks=pytest.mark.slow),
    ],
)
def test_one_large_batch_in_step_7(tmp_path, script, mib):
    job = watched(tmp_path, mib - CONTEXT_MIB, *script.split())
    assert len(job.steps) == 8
    assert not job.warnings
    assert job.log.count(f"step 7 {LINE}") == 1
    assert job.of("allocated")[7] == pytest.approx(job.of("allocated")[5], rel=0.1)


@pytest.mark.slow
def test_trls_own_checkpoints_with_six_long_rows_fit_from_the_first_step(tmp_path):
    assert len(watched(tmp_path, 24_000 - CONTEXT_MIB, "sft_8b.py").steps) == 4


@pytest.mark.parametrize("compiled", ["uncompiled", "blocks"])
def test_a_job_that_just_fits_by_itself_is_not_offloaded(tmp_path, compiled):
    job = LIBRARIES.with_name("deep_job.py"), compiled
    own = max(run(tmp_path, AMPLE_MIB, *job, flags=()).checked().of("allocated"))
    planned = run(tmp_path, 1.04 * own / MIB, *job).checked()
    assert planned.of("pinned") == [0] * len(planned.steps)
    assert not planned.warnings


@pytest.mark.slow
def test_a_blocks_lowest_plan_holds_no_more_than_its_own_checkpoint(tmp_path):
    job = LIBRARIES.with_name("gated_job.py")
    own = run(tmp_path, AMPLE_MIB, job, flags=()).checked().peak
    flags = "--memory=1GiB", "--offload=never", "--no-chunk", "--effort=100000000"
    assert run(tmp_path, AMPLE_MIB, job, flags=flags).checked().peak <= 1.01 * own


def test_a_model_beside_another_fits_where_its_own_checkpoints_do(tmp_path):
    job = LIBRARIES.with_name("two_models_job.py")
    own = run(tmp_path, AMPLE_MIB, job, flags=()).checked().peak
    flags = "--memory=auto", "--offload=never", "--no-chunk", "--effort=10000000"
    assert len(run(tmp_path, 1.05 * own / MIB, job, flags=flags).checked().steps) == 3


@pytest.mark.slow
def test_a_tensor_that_two_calls_have_saved_is_offloaded_from_both(tmp_path):
    job = run(tmp_path, 2000, LIBRARIES.with_name("deep_job.py"), "blocks", "saves its result")
    assert job.checked().offloaded
    assert job.of("pinned")[2] == job.of("pinned")[-1]


def test_a_script_that_looks_for_its_batch_size_gets_its_error_and_goes_on(tmp_path):
    job = run(tmp_path, 3000, LIBRARIES.with_name("deep_job.py"), "uncompiled", "halves").checked()
    assert 1 <= job.of("failures")[0] == job.of("failures")[-1]
    assert job.has_settled


def short(cache, *troubles):
    script = LIBRARIES.with_name("short_job.py")
    flags = "--memory=auto", "--no-chunk", "--effort=10000000"
    # Leaving out Triton's compiler imports Dynamo, and so registers sooner than on a real device.
    triton = "cuda graphs" not in troubles
    # Compiled blocks fill the device only once a faster plan has paid for its compilation.
    launcher = [LONG_RUN] if "blocks" in troubles else []
    return run(cache, 4000, *launcher, script, *troubles, flags=flags, triton=triton).checked()


@pytest.mark.parametrize(
    "troubles",
    [
        "library",
        "thread",
        pytest.param("thread meanwhile", marks=pytest.mark.slow),
        pytest.param("thread blocks", marks=pytest.mark.slow),
    ],
)
def test_memory_is_given_back_for_a_library_and_for_another_thread(tmp_path, troubles):
    job = short(tmp_path, *troubles.split())
    assert job.of("failures")[4] == 0 < job.of("failures")[5] == job.of("failures")[6]
    assert job.log.count(f"step 6 {LINE}") == 1
    assert not job.warnings


def test_tensors_that_only_garbage_holds_are_freed_when_nothing_else_is_left(tmp_path):
    assert len(short(tmp_path, "garbage").steps) == 7


def test_uncompiled_code_that_runs_short_gets_the_pool_of_cuda_graphs(tmp_path):
    job = short(tmp_path, "cuda graphs")
    assert job.of("pools")[4:] == [2, 1, 1]
    assert "CUDA graphs are not used for this job, because memory ran short" in job.log


FAILED_COPY = """
import json, torch
from haversack.pytorch.compat import storages
tensor = torch.empty(600 << 20, dtype=torch.uint8, device="cuda")
snapshot = storages.snapshot(tensor)
if %s:
    try:
        tensor.data_ptr()
    except torch.OutOfMemoryError:
        pass
storages.separate(tensor, snapshot)
del snapshot
held = torch.cuda.memory_allocated()
del tensor
print(json.dumps({"step": 0, "held": held, "left": torch.cuda.memory_allocated()}))
"""


@pytest.mark.parametrize(("mib", "has_failed"), [(1000, True), (1000, False), (2000, False)])
def test_a_copy_on_write_that_fails_frees_nothing_early_or_twice(tmp_path, mib, has_failed):
    [step] = run(tmp_path, mib, "-c", FAILED_COPY % has_failed, flags=()).checked().steps
    assert (step["held"], step["left"]) == (600 * MIB, 0)
