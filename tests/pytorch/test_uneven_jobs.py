"""Unchanged scripts whose steps differ, beside their unplanned runs and measured from outside."""

import re

import pytest

from tests.marks import long
from tests.pytorch.metered import run

pytestmark = pytest.mark.slow


def limited(folder, job, share, backend="aot_eager", is_long=False):
    """Its peaks as shares of the limit, and its warnings."""
    plain = run(folder, "uneven_jobs.py", job, backend)
    limit = int(share * max(plain.of("peak")))
    flags = [f"--memory={limit}"]
    planned = run(folder, "uneven_jobs.py", job, backend, flags=flags, is_long=is_long)
    assert planned.of("number") == pytest.approx(plain.of("number"), rel=1e-3)
    used = [peak / limit for peak in planned.of("peak")]
    return used, re.findall(r"HaversackWarning: (.*)", planned.log)


@pytest.mark.parametrize(
    ("job", "share", "backend"),
    [
        ("changes_its_input_and_result", 0.9, "aot_eager"),
        long("changes_its_input_and_result", 0.9, "inductor"),
        long("profiles_itself", 0.6, "aot_eager"),
        long("keeps_predictions", 0.7, "aot_eager"),
        ("varies_rows_and_length", 0.65, "aot_eager"),
        long("accumulates_late_and_lets_go_of_a_checkpoint", 0.6, "aot_eager"),
        long("calls_from_a_hook", 0.6, "aot_eager"),
        ("forks_a_worker_in_a_step", 0.6, "aot_eager"),
    ],
)
def test_what_can_be_foreseen_keeps_to_the_limit_and_uses_it(tmp_path, job, share, backend):
    used, warnings = limited(tmp_path, job, share, backend)
    assert warnings == []
    assert 0.75 < max(used[-3:]) <= max(used) <= 1


@pytest.mark.long
def test_a_long_run_that_retains_its_graph_now_and_then_keeps_to_the_limit_and_uses_it(tmp_path):
    used, warnings = limited(tmp_path, "retains_sometimes", 0.65, "inductor", is_long=True)
    assert warnings == []
    assert 0.75 < max(used[-3:]) <= max(used) <= 1


@pytest.mark.parametrize(
    ("job", "share"),
    [
        long("calls_twice_sometimes", 0.45),
        ("adds_a_penalty_sometimes", 0.55),
        long("calls_an_uncompiled_critic_sometimes", 0.55),
        long("skips_a_backward_pass", 0.45),
        long("drops_layers", 0.55),
    ],
)
def test_what_cannot_be_foreseen_gets_memory_back(tmp_path, job, share):
    used, warnings = limited(tmp_path, job, share)
    assert warnings == []
    assert max(used) <= 1
