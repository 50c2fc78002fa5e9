"""`min_cut_information` as stock PyTorch really logs it."""

import json
import sys

import pytest

from tests.cli.command import ROOT, complaint, execute, haversack, parsed, printed, rows

pytestmark = pytest.mark.slow

JOB = """
import torch._functorch.config
from tests.pytorch.steps import gradients, mlp
torch._functorch.config.activation_memory_budget = 0.5
gradients(*mlp(depth=4))
gradients(*mlp(depth=6))
"""
MARKER = '"name": "min_cut_information"'


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trace")
    env = {"AOT_PARTITIONER_DEBUG": "1", "TORCH_TRACE": str(folder)}
    execute(sys.executable, "-c", JOB, env=env, cwd=ROOT, check=True)
    [log] = folder.iterdir()
    return log


@pytest.fixture
def artifact(trace):
    """The last one in the log."""
    return json.loads(trace.read_text().rpartition(MARKER)[2].splitlines()[1])


def test_the_log_and_the_extracted_artifact_give_the_same_plan(trace, artifact, write, remote):
    extracted = write(json.dumps(artifact, indent=2), "min_cut_information_7.json")
    plan = parsed("solve", extracted, "--budget=50%", remote)
    same = parsed("solve", trace, "--graph=2", "--budget=50%", remote)
    assert plan | {"stats": None} == same | {"stats": None}
    assert plan["names"] == artifact["Recomputable Banned Nodes Order"]
    assert plan["memory_used"] == sum(artifact["Absolute Memories"][i] for i in plan["saved"])
    table = rows(printed("solve", extracted, "--budget=50%", remote))
    assert table[-1][:4] == ["addmm", "16.0", "KiB", "3"]


def test_the_budget_defaults_to_pytorchs_own(trace, artifact, remote):
    if "Memory Budget" not in artifact:
        pytest.skip("this torch logs no budget")
    plan = parsed("solve", trace, "--graph=2", remote)
    full = artifact["Max Activation Size (GB)"] - artifact["Min Activation Size (GB)"]
    assert plan["budget"] == pytest.approx(0.5 * full * 1e9, abs=1)
    assert plan["runtime_saved"] >= artifact["Expected Runtime"] > 0


def test_the_curve_gives_each_budget_as_pytorchs_share(trace, artifact, remote):
    table = printed("curve", trace, "--graph=2", remote)
    assert "run --budget" in table
    share = float(rows(table)[3][3])
    assert 0 <= share - artifact["Knapsack Input Memories"][0] < 0.001


def test_an_artifact_without_bytes_is_solved_in_shares(artifact, write, remote):
    del artifact["Absolute Memories"]
    plan = parsed("solve", write(json.dumps(artifact), "old.json"), "--budget=0.5", remote)
    assert 0.25 < plan["memory_used"] <= 0.5


def test_a_log_says_what_it_lacks(trace, write):
    assert "--graph, from 1 to 2: 1 is 0/0 with 4 items" in complaint(haversack("solve", trace))
    before, marker, after = trace.read_text().partition(MARKER)
    assert "AOT_PARTITIONER_DEBUG=1" in complaint(haversack("solve", write(before, "none.log")))
    cut_off = write(before + marker + after[:500], "cut.log")
    line = before.count("\n") + 2
    assert f"line {line}: the artifact is damaged" in complaint(haversack("solve", cut_off))
