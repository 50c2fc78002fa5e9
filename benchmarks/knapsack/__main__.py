"""`run` measures and appends to a file of results. `report` turns that file into docs."""

from pathlib import Path

import click

from benchmarks import journal
from benchmarks.knapsack import results, worker
from benchmarks.knapsack.solvers import PEERS, SOLVERS
from benchmarks.knapsack.startup import START_UP, start_up
from benchmarks.knapsack.suites import SUITES
from benchmarks.knapsack.tables import TABLES, Data
from benchmarks.pages import fill_in

_NAMES = [*SUITES, START_UP]
_EXISTING = click.Path(exists=True, path_type=Path)
_results_option = click.option(
    "--results", "path", type=Path, default="build/knapsack.jsonl", show_default=True
)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("suites", nargs=-1, type=click.Choice(_NAMES))
@click.option("--solver", "only", multiple=True, type=click.Choice(list(SOLVERS)))
@click.option("--peers", type=_EXISTING, required=True, help="Holds requirements/bench.txt.")
@click.option("--public", type=_EXISTING, help="The classical and Jooken instances, as JSON.")
@_results_option
def run(
    suites: tuple[str, ...], only: tuple[str, ...], peers: Path, public: Path | None, path: Path
) -> None:
    """Measure the given suites, or all of them, and print their tables."""
    for name in suites or _NAMES:
        if name == START_UP:
            for result in start_up():
                journal.append(path, result)
            continue
        suite = SUITES[name]
        if not (cases := suite.cases(public)):
            click.echo(f"{name}: skipped, because it needs its instances in --public")
            continue
        for solver in suite.solvers:
            if not only or solver in only:
                cap = suite.peer_seconds if solver in PEERS else suite.own_seconds
                worker.measure(name, solver, cases, cap, peers, path)
    _print_tables(Data(results.load(path) if path.exists() else [], {}))


def _print_tables(data: Data) -> None:
    for name, table in TABLES.items():
        if rows := table(data):
            click.echo(f"\n{name}\n\n{rows}")


@main.command()
@click.option("--combo", type=_EXISTING, help="COMBO's times: instance, solver, verdict, cpu_ms.")
@click.option("--docs", type=_EXISTING, default="docs", show_default=True)
@_results_option
def report(combo: Path | None, docs: Path, path: Path) -> None:
    """Rewrite the tables in benchmarks.md, and the plot, that there are results for."""
    from benchmarks.knapsack import plots

    if not path.exists():
        raise click.ClickException(f"{path} does not exist: run the benchmark first")
    data = Data(results.load(path), results.load_combo(combo) if combo else {})
    fill_in(docs / "benchmarks.md", {name: table(data) for name, table in TABLES.items()})
    plots.draw(data, docs / "images")
    _print_tables(data)


if __name__ == "__main__":
    main()
