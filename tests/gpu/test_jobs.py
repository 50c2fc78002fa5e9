"""Unedited jobs of a realistic size, on a null device that is too small for them.

Inductor takes minutes for each. So CI runs small forms, under `aot_eager`.
"""

import json

import pytest

from haversack.estimate.null import CONTEXT_MIB
from tests.gpu.runs import AMPLE_MIB, JOB, LONG_RUN, MIB, NO_EXPANDING, run

EXAMPLE = JOB.parents[2] / "examples/hugging_face.py"
# It runs the example as it is, and then prints the allocator's peak.
WITH_PEAK = """
import json, runpy, sys, torch
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
print(json.dumps({"step": 0, "allocated": torch.cuda.max_memory_allocated()}))
"""


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(["--layers=2", "--backend=aot_eager"], id="small"),
        pytest.param([], id="large", marks=pytest.mark.slow),
    ],
)
def test_the_trainer_example_runs_in_60_percent_of_what_it_needs_alone(tmp_path, form):
    (script := tmp_path / "with_peak.py").write_text(WITH_PEAK)
    job = script, EXAMPLE, "--width=1024", "--batch=16", "--length=2048", *form
    device = 0.6 * (run(tmp_path, AMPLE_MIB, *job, flags=()).checked().peak / MIB + CONTEXT_MIB)
    planned = run(tmp_path, device - CONTEXT_MIB, *job).checked()
    assert not planned.warnings
    assert 0.88 * planned.settled["limit"] < planned.peak <= planned.settled["limit"]


def check_decoder(folder, device, arguments, env=None):
    """With its fullest plan. An ordinary run keeps a leaner one, unless the faster one pays."""
    script = LONG_RUN, "--any-gain", JOB, "--layers=4"
    job = run(folder, device - CONTEXT_MIB, *script, *arguments, env=env).checked()
    limit = 12_000 * MIB if "--fraction=0.5" in arguments else (device - CONTEXT_MIB - 1024) * MIB
    print(f"allocated {job.peak / limit:.1%}, reserved {max(job.of('reserved')) / limit:.1%}")
    assert not job.warnings
    assert job.peak <= limit
    if "--vary=1" not in arguments:
        assert job.peak >= (0.8 if env else 0.88) * limit
        assert job.settled["peak"] == pytest.approx(job.of("allocated")[1], rel=0.01)


def test_a_small_decoder_fills_its_fraction_of_the_device_and_no_more(tmp_path):
    check_decoder(tmp_path, 24_000, ["--backend=aot_eager", "--fraction=0.5"])


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("device", "arguments", "env"),
    [
        (81_559, ["--batch=144"], None),
        (81_559, ["--batch=144"], NO_EXPANDING),
        (16_000, ["--vary=1", "--steps=14"], None),
        (16_000, ["--vary=1", "--steps=14"], NO_EXPANDING),
        (24_000, ["--fraction=0.5"], None),
        (40_960, ["--batch=64", "--mode=reduce-overhead"], None),
        (10_000, [], None),
    ],
    ids=json.dumps,
)
def test_a_four_block_decoder_fills_its_device_and_no_more(tmp_path, device, arguments, env):
    check_decoder(tmp_path, device, arguments, env)
