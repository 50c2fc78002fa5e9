"""Figures as Markdown, and their places in the docs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path


def fill_in(page: Path, tables: Mapping[str, str]) -> None:
    """Replace what lies between each `<!-- name -->` and the next `<!-- end -->`, unless empty."""

    def replace(found: re.Match[str]) -> str:
        table = tables.get(found[1])
        return f"<!-- {found[1]} -->\n{table}\n<!-- end -->" if table else found[0]

    page.write_text(re.sub(r"(?s)<!-- ([\w-]+) -->.*?<!-- end -->", replace, page.read_text()))


def markdown(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if rows else ""


def duration(seconds: float) -> str:
    return f"{_digits(seconds)} s" if seconds >= 1 else f"{_digits(seconds * 1e3)} ms"


def size(nbytes: int) -> str:
    if nbytes < 1e5:
        return "< 0.1 MB"
    return f"{_digits(nbytes / 1e9)} GB" if nbytes >= 1e9 else f"{_digits(nbytes / 1e6)} MB"


def _digits(number: float) -> str:
    return (
        f"{number:,.0f}" if number >= 100 else f"{number:.3g}" if number >= 1 else f"{number:.2g}"
    )
