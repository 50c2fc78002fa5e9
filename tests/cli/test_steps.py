"""A step that an earlier release recorded still opens, whole."""

import json

from haversack.recordings import steps
from tests.cli.command import ROOT, parsed

FOLDER = ROOT / "tests/data/recordings/v1-step"


def test_a_version_1_step_is_planned_as_when_it_was_written():
    plan = parsed("solve", FOLDER)
    assert (plan["planned_bytes"], plan["unplanned_bytes"]) == (10_802_673_664, 14_611_101_696)
    assert plan["graphs"] == [{"name": "0/0", "calls": 4, "saved_bytes": 711_331_840}]
    assert parsed("solve", FOLDER, "--memory=10GiB")["planned_bytes"] == 10_198_693_888


def test_a_version_1_step_loses_nothing_when_it_is_written_again(tmp_path):
    old, new = FOLDER / "step-0.json", tmp_path / "step-0.json"
    steps.write(steps.load(old), new)
    assert json.loads(new.read_text()) == json.loads(old.read_text())
