"""Ranks that disagree about what to recompute can hang a job."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def two_ranks(tmp_path, pytestconfig):
    """Runs a job of this folder, and returns what each rank wrote."""

    def run(job, *arguments):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        subprocess.run(
            [*torchrun, *loopback, "-m", f"tests.pytorch.{job}", tmp_path, *arguments],
            cwd=pytestconfig.rootpath,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
            check=True,
        )
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]

    return run


def test_ranks_with_other_batches_agree_on_a_peak_plan_when_told_to(two_ranks):
    (large_alone, large), (small_alone, small) = two_ranks("sync_job")
    assert large_alone["saved"] != small_alone["saved"]
    assert large_alone["share"] > 0
    assert large["saved"] == small["saved"] == large_alone["saved"]
    assert large["error"] == small["error"] == 0


def test_two_ranks_get_the_same_plan_though_one_has_lost_the_server(server, dead_target, two_ranks):
    first, second = two_ranks("rank_job", server.target, dead_target)
    assert (first["solved_by"], second["solved_by"]) == ([server.target], ["in-process"])
    [(saved, recomputed)] = first["plans"]
    assert saved
    assert recomputed
    assert first["plans"] == second["plans"]
    assert first["gradients"] == second["gradients"]
