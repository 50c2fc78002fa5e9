"""The benchmark's own machinery, without its peers."""

import pytest

from benchmarks.knapsack import results, worker
from benchmarks.knapsack.solvers import AUTO, HIRSCHBERG
from benchmarks.knapsack.tables import TABLES, Data
from benchmarks.pages import fill_in
from tests.instances import cases, paper_problem


@pytest.mark.slow
def test_results_reach_the_page_and_cases_past_a_cap_are_named(tmp_path):
    out = tmp_path / "results.jsonl"
    worker.measure("models", AUTO, cases("models")[:2], 60, tmp_path, out)
    worker.measure("hirschberg", HIRSCHBERG, [paper_problem(100_000, 10**7)], 0.1, tmp_path, out)
    file, data = tmp_path / "page.md", Data(results.load(out), {})
    file.write_text("".join(f"<!-- {name} -->old {name}<!-- end -->" for name in TABLES))
    fill_in(file, {name: table(data) for name, table in TABLES.items()})
    page = file.read_text()
    assert "| `haversack` | 2 | 2 |" in page
    assert "| too slow |" in page
    assert "old ties" in page
    assert "old models" not in page
