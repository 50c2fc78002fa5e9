"""Reads a table of items. A row that is left out, or kept in doubt, gets a note.

A last row labelled `Total`, `Subtotal` or `Grand total` is left out if it is within 1% of both
columns' sums, or fills only one of them. Those labels are an error in earlier rows. Below two or
more items, `Sum`, `All`, a few translations and a missing name also mark a total. A last row with
only the label, or only the sums, is kept.
"""

import csv
import functools
import io
import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from haversack.cli import numerals
from haversack.cli.numerals import Cell
from haversack.sizes import parse_size
from haversack_solver.errors import InvalidProblem, LimitExceeded
from haversack_solver.knapsack.problem import MAX_ITEMS, MAX_TOTAL

_MOST_TITLE_LINES = 100
_UNIT = r"(?P<unit>[KMGTP]i?B|B|bytes?)"
# A word, and perhaps a unit: `Memory (MB)`, `runtime_ms`.
_HEADING = re.compile(
    rf"(?i)[#*\s]*(?:(?P<memory>memory(?:[\s_]*[(\[]?\s*(?:in )?{_UNIT}\s*[)\]]?)?)"
    r"|(?P<runtime>runtime(?:\s*[(\[].*[)\]]|[\s_]+(?:[mun]?s|seconds|[KMGT]?flops?))?)"
    r"|(?P<name>names?))[*:\s]*"
)
_SIZE = re.compile(rf"(?i)(.*\d)\s*{_UNIT}")
_FAILED = re.compile(r"#[^\sa-z]+[!?]|#\w/\w|#NV|##+")
_TOTAL = re.compile(r"(?i)(grand |sub)?totals?:?( ?\(.*\))?")
# These may also name an item, so they count only where the row adds up several others.
_SUM = re.compile(r"(?i)(sum|all|summe|gesamt|somme|suma|totale|totaal|итого|合计|合計):?")

_lines = functools.partial(io.StringIO, newline="")
_Row = tuple[int, list[str]]


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    columns: dict[str, int]


def parse(text: str, notes: list[str]) -> tuple[dict[str, Any], int | None]:
    """The lists `memory`, `runtime` and `names`, and the bytes in a unit of memory, if known."""
    # A header in a comment, as NumPy writes it, counts only if there is no other.
    header = min(_headers(text), key=lambda h: bool(re.match("#.", h.cells[0])), default=None)
    if header is None:
        raise InvalidProblem("no header line names the columns memory and runtime")
    # This refuses before the slow part. A line without a digit is no item, and nor is a total.
    lines = filter(re.compile(r"\d").search, islice(_lines(text), header.line, None))
    if not all(map(_TOTAL.search, islice(lines, MAX_ITEMS, None))):
        raise LimitExceeded(f"the table is past the limit of {MAX_ITEMS} items")
    if not (rows := list(_rows(text, header, notes))):
        raise InvalidProblem(f"line {header.line}: no item follows this header")
    for line, row in rows[:-1]:
        if any(map(_TOTAL.fullmatch, row)):
            raise InvalidProblem(f"line {line}: only the last row may be a total: remove this one")
    names = [row[header.columns["name"]] for _, row in rows] if "name" in header.columns else []
    (line, last), count = rows[-1], len(rows)
    is_total = any(map(_TOTAL.fullmatch, last))
    is_sum = any(map(_SUM.fullmatch, last)) or (names[-1:] == [""] and all(names[:-1]))
    # Often only one column is summed up, and then the row cannot be an item.
    has_gap = not (last[header.columns["memory"]] and last[header.columns["runtime"]])
    is_partial = (is_total or is_sum) and has_gap and count > 1
    memory, runtime, unit = _numbers(rows[: count - is_partial], header)
    adds_up = all(math.isclose(sum(x[:-1]), x[-1], rel_tol=0.01) for x in (memory, runtime))
    if is_partial or (adds_up and (is_total or (is_sum and count > 2))):
        notes.append(_note(line, last, "is left out as a total"))
        count -= 1
    elif is_total or (adds_up and (is_sum or count > 2)):
        notes.append(_note(line, last, "is kept as an item: remove it if it is a total"))
    return {"memory": memory[:count], "runtime": runtime[:count], "names": names[:count]}, unit


def _note(line: int, row: list[str], verdict: str) -> str:
    return f"line {line}: {' '.join(row).strip()!r:.60} {verdict}"


def _headers(text: str) -> Iterator[_Header]:
    for line, content in enumerate(islice(_lines(text), _MOST_TITLE_LINES), 1):
        for delimiter in ",;\t|" if len(content) < csv.field_size_limit() else ():
            row = next(csv.reader([content], delimiter=delimiter, skipinitialspace=True))
            cells = [cell.strip() for cell in row]
            kinds = [match and match.lastgroup for match in map(_HEADING.fullmatch, cells)]
            if "memory" in kinds and "runtime" in kinds:
                if twice := [kind for kind in kinds if kind and kinds.count(kind) > 1]:
                    raise InvalidProblem(f"line {line}: two columns are called {twice[0]}")
                yield _Header(line, delimiter, cells, {k: i for i, k in enumerate(kinds) if k})


def _rows(text: str, header: _Header, notes: list[str]) -> Iterator[_Row]:
    """Each row with its line, without a title, empty rows, comments and repeats of the header."""
    lines, width, end = _lines(text), len(header.cells), header.line
    for line, title in enumerate(list(islice(lines, end))[:-1], 1):
        if re.search(r"\w", title):
            notes.append(_note(line, [title], "is left out, since it is above the header"))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            line, end = end + 1, header.line + reader.line_num
            row = [cell.strip() for cell in cells] + [""] * (width - len(cells))
            if end > line and any(cell.count(header.delimiter) >= width - 1 for cell in row):
                raise InvalidProblem(f"line {line}: a quote opens here, and takes in later rows")
            if row == header.cells or _is_comment(row, header):
                notes.append(_note(line, row, "is left out as a comment or a second header"))
            elif any(row[width:]):
                raise InvalidProblem(
                    f"line {line}: the row has {len(row)} cells, and the header has {width}. "
                    f"A value that holds {header.delimiter!r} needs quotes"
                )
            elif any(row):
                yield line, row
    except csv.Error as error:
        raise InvalidProblem(f"line {end + 1}: {error}") from None


def _is_comment(row: list[str], header: _Header) -> bool:
    """A label like `#12` is none, and nor is what a spreadsheet shows in place of a value."""
    is_label = row[0][1:2].isdigit() and header.columns["memory"] and header.columns["runtime"]
    return row[0][:1] == "#" and not (any(row[1:]) and (is_label or _FAILED.fullmatch(row[0])))


def _numbers(rows: list[_Row], header: _Header) -> tuple[list[float], list[float], int | None]:
    """The memory, the runtime and the unit. A cell like `2 MB` turns all memory into bytes."""
    memory, runtime = header.columns["memory"], header.columns["runtime"]
    unit = _bytes_in(_HEADING.fullmatch(header.cells[memory]))
    sizes, has_units = [], False
    for line, row in rows:
        size = _SIZE.fullmatch(row[memory])
        number = size[1] if size else row[memory]
        sizes.append(Cell(line, "memory", number, _bytes_in(size) or unit))
        has_units |= bool(size)
    cells = sizes + [Cell(line, "runtime", row[runtime]) for line, row in rows]
    # Those who separate by semicolons do so because their decimal mark is the comma.
    values = numerals.read(cells, "," if header.delimiter == ";" else ".")
    for position, cell in enumerate(sizes if has_units else ()):
        if values[position] and not cell.unit:
            raise cell.refusal("has no unit, though other rows have one")
        values[position] = (values[position] * (cell.unit or 1)).to_integral_value("ROUND_DOWN")
    # Whole numbers stay exact, unless they are too large to be solved as integers.
    plain = [int(x) if x <= MAX_TOTAL and x % 1 == 0 else float(x) for x in values]
    if math.inf in plain:
        raise cells[plain.index(math.inf)].refusal("is too large")
    return plain[: len(rows)], plain[len(rows) :], 1 if has_units else unit


def _bytes_in(match: re.Match[str] | None) -> int | None:
    if not (match and match["unit"]):
        return None
    return 1 if match["unit"][0] in "bB" else parse_size("1" + match["unit"])
