"""Random jobs, each on devices from just above its lowest plan to just below what stock needs.

`make sweep-null` runs twelve jobs on five devices each.
"""

import os
import random

import pytest

from tests.gpu.runs import AMPLE_MIB, JOB, LONG_RUN, MIB, NO_EXPANDING, as_flags, run

FIRST, JOBS = int(os.environ.get("SWEEP_FIRST", 1)), int(os.environ.get("SWEEP_JOBS", 1))
RESERVE = "of what is left for libraries"
DEVICES = int(os.environ.get("SWEEP_DEVICES", 2))


def drawn(number):
    """Twelve in a row have each model, whole and by block, with fixed and with varying lengths."""
    draw, by_block, varies = random.Random(number), number % 2, number // 6 % 2
    return {
        "model": ("decoder", "vit", "seq2seq")[number // 2 % 3],
        "compile": "blocks" if by_block else "model",
        "layers": draw.choice([8, 10, 12]) if by_block else 1,
        # Inductor takes minutes for each such job.
        "backend": "aot_eager" if varies and not by_block else "inductor",
        "width": draw.choice([1024, 1536, 2048]),
        "batch": draw.randrange(12, 48),
        "length": draw.choice([1024, 2048]),
        "accumulate": draw.choice([1, 1, 2, 3]),
        "vary": varies,
        "steps": 5,
    }


def lowest_need(folder, job, env):
    """With no room, each graph gets its lowest plan. Chunks would go lower still."""
    flags = "--memory=1MiB", "--offload=never", "--no-chunk"
    return run(folder, AMPLE_MIB, *job, flags=flags, env=env).checked().peak


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("number", range(FIRST, FIRST + JOBS))
def test_no_job_runs_out_of_memory_once_its_first_step_has_fitted(number, tmp_path):
    options, expands = drawn(number), number % 4 != 3 and number % 12 != 4
    job, env = [JOB, *as_flags(options)], None if expands else NO_EXPANDING
    highest = 0.97 * run(tmp_path, AMPLE_MIB, *job, flags=()).checked().peak
    lowest = min(1.04 * lowest_need(tmp_path, job, env), 0.9 * highest)
    used_shares = []
    for place in range(DEVICES):
        offered = (highest - (highest - lowest) * place / (DEVICES - 1)) // MIB
        triton = os.environ.get("SWEEP_TRITON") and number % 12 in (1, 3, 5) and place == 2
        planned = run(tmp_path, offered, LONG_RUN, *job, env=env, triton=triton)
        peaks = [size // MIB for size in planned.of("allocated")]
        print(f"\n{number} {options} {expands=} {triton=} {offered=} {peaks} {planned.warnings}")
        planned.checked()
        limit = (offered - min(1024, offered / 8)) * MIB  # The reserve is as in docs/cuda.md.
        # Under "auto", the lowest plans may take the reserve, and the log then says so.
        assert planned.peak <= 1.01 * limit or RESERVE in planned.log
        if not (planned.warnings or options["vary"] or "steps, recomputes 0%" in planned.log):
            used_shares.append(planned.of("allocated")[-1] / limit)
    print(f"used {[round(share, 3) for share in used_shares]}")
    assert min(used_shares, default=1) >= (0.88 if expands else 0.8)
