"""Ranks that disagree about what to recompute can hang a job."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def test_two_ranks_get_the_same_plan_though_one_has_lost_the_server(
    server, dead_target, tmp_path, pytestconfig
):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = ["-m", "tests.pytorch.rank_job", tmp_path, server.target, dead_target]
    subprocess.run(
        [*torchrun, *loopback, *job],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        check=True,
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert (first["solved_by"], second["solved_by"]) == ([server.target], ["in-process"])
    [(saved, recomputed)] = first["plans"]
    assert saved
    assert recomputed
    assert first["plans"] == second["plans"]
    assert first["gradients"] == second["gradients"]
