"""The table of what Haversack replaces in torch."""

import re
from pathlib import Path

import pytest
import torch

import haversack
from haversack import HaversackWarning
from haversack.pytorch.compat import patches, runtime


def test_this_torch_has_all_that_the_table_lists():
    patches.check()  # It also makes an entry that torch makes only on first use.
    assert [entry for entry in patches.TABLE if not entry.is_there()] == []


def test_each_entry_is_used():
    source = "".join(file.read_text() for file in Path(haversack.__file__).parent.rglob("*.py"))
    names = [
        name for name, entry in vars(patches).items() if any(entry is e for e in patches.TABLE)
    ]
    assert [name for name in names if len(re.findall(rf"\b{name}\b", source)) < 2] == []


@pytest.mark.parametrize(
    "moved",
    [
        patches.Patch("torch.autograd", "no_such_function"),
        patches.Patch("torch._inductor.no_such_module", "lower"),
        patches.Frame("torch._inductor.compile_fx", "no_such_function"),
        patches.Frame("torch._inductor.compile_fx", "compile_fx", ("no_such_variable",)),
    ],
)
def test_a_release_that_has_moved_one_gets_a_warning_at_registration(moved, monkeypatch):
    monkeypatch.setattr(patches, "TABLE", [*patches.TABLE, moved])
    with pytest.warns(HaversackWarning, match=f"no longer has {moved.module}.{moved.name}"):
        haversack.register().close()


def test_a_calls_node_is_found_behind_a_result_that_is_a_view():
    compiled = torch.compile(lambda x: (x * 2).chunk(2), backend="aot_eager")
    earlier = compiled(torch.ones(4, requires_grad=True))[0]
    since = runtime.next_node_number()
    assert runtime.compiled_node([earlier + 1], since) is None
    assert "CompiledFunction" in runtime.compiled_node(compiled(earlier.repeat(2)), since).name()
