"""Files as people save them read like clean ones, or are refused with the line and the cause."""

import gzip
import json
import re
from pathlib import Path

import pytest

from haversack import InvalidProblem, LimitExceeded
from haversack.cli import files, spreadsheet
from haversack.recordings import steps
from tests.cli.command import ITEMS, UNDER_BUDGET

EXPECTED = ([3000, 4000, 5000], [4.5, 5, 7.25], ["attention", "mlp", "head"])
EUROPEAN = ITEMS.replace(",", ";").replace(".", ",")
FAILED = ["#N/A", "#DIV/0!", "#REF!", "#NAME?", "#WERT!", "########"]


@pytest.fixture
def read(write):
    return lambda content, name="items.csv": files.read(str(write(content, name)), None)


@pytest.mark.parametrize(
    "content",
    [
        ITEMS,
        EUROPEAN,
        EUROPEAN.replace("000", ".000"),
        EUROPEAN.replace("000", "\u00a0000").encode("cp1252"),
        "sep=;\n" + EUROPEAN,
        ITEMS.replace(",", "\t").encode("utf-16"),
        ITEMS.replace("\n", "\r\n").encode("utf-8-sig"),
        ITEMS.replace("\n", "\r"),
        ITEMS.replace(",", " , "),
        ITEMS.replace("000", ".0E+03"),
        ITEMS.replace("000", " kB"),
        ITEMS.replace("3000", '"3,000"'),
        ITEMS.replace("memory,runtime", "Memory (bytes),RUNTIME_ms"),
        '[draft] Memory, by layer; "v2\n,,\n' + ITEMS.replace("\n", "\n,,\n\n"),
        ITEMS.replace("mlp", "# a comment\nname,memory,runtime\nmlp"),
        ITEMS + "Total,12000,16.75\n",
        ITEMS + "Total,12000,\n",
        ITEMS + "#old,900,50\n# what, bytes, milliseconds\n",
        "# runtime, memory\n" + ITEMS,
        "# " + ITEMS,
        "runtime,note,NAME,memory,\n4.5,,attention,3000,\n5,x,mlp,4000\n7.25,,head,5000,,",
        json.dumps(dict(zip(("Memory", "runtime", "name"), EXPECTED, strict=True))).encode(
            "utf-16"
        ),
    ],
)
def test_every_spelling_gives_the_same_items(content, read):
    knapsack = read(content).knapsack
    assert (knapsack.memory, knapsack.runtime, knapsack.names) == EXPECTED
    assert {type(size) for size in knapsack.memory} == {int}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["é", "Größe", "tête", "€…™", "½¼±§"])
def test_names_survive_each_encoding(name, encoding, read):
    assert read(ITEMS.replace("mlp", name).encode(encoding)).knapsack.names[1] == name


@pytest.mark.parametrize(("name", "encoding"), [("внимание", "cp1251"), ("Ťať", "cp1250")])
def test_numbers_survive_other_code_pages(name, encoding, read):
    assert read(ITEMS.replace("mlp", name).encode(encoding)).knapsack.memory == EXPECTED[0]


@pytest.mark.parametrize(
    ("content", "memory", "note"),
    [
        ("name,memory,runtime\nmm,100,5\nsum,100,5", [100, 100], "line 3: 'sum 100 5' is kept"),
        ("name,memory,runtime\na,3,1\nb,4,2\ntotal,7,100", [3, 4, 7], "line 4: 'total.* is kept"),
        ("memory,runtime\n1,1\n2,2\n3,3", [1, 2, 3], "line 4: '3 3' is kept"),
        (ITEMS + "Yhteensä,12000,16.75", [*EXPECTED[0], 12000], "line 5: 'Yhteensä.* is kept"),
        *(
            (f"{ITEMS}{label},12000,16.8", EXPECTED[0], "line 5: .*16.8' is left out as a total")
            for label in ("All", "Total (3 items)", "Sum", "Gesamt", "合计", "")
        ),
        (ITEMS + "Total,,16.75", EXPECTED[0], "line 5: 'Total.* is left out as a total"),
        (ITEMS + "#old,900,50", EXPECTED[0], "line 5: '#old 900 50' is left out"),
        ("embed,900,50\n" + ITEMS, EXPECTED[0], "line 1: 'embed,900,50' is left out"),
    ],
)
def test_a_row_that_is_left_out_or_doubtful_is_named(content, memory, note, read, capsys):
    assert read(content).knapsack.memory == memory
    assert re.fullmatch(f"haversack: .*items.csv: {note}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize("name", [*FAILED, "#12", "sum", "all"])
def test_a_row_with_an_odd_name_is_an_item_and_needs_no_note(name, read, capsys):
    assert read(ITEMS.replace("head", f"\n,,\n{name}")).knapsack.names[2] == name
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "memory"),
    [
        ("memory,runtime\n1.234,1", [1.234]),
        ("memory;runtime\n1,234;1", [1.234]),
        ("memory;runtime\n1,234;0.5", [1234]),
        ('memory,runtime\n"1,234","0,5"', [1.234]),
        ("Memory (bytes);runtime\n1.024;0,5", [1024]),
        ("Memory (KiB),runtime\n1.024,1", [1.024]),
        ('memory,runtime\n"12,34,567",1', [1234567]),
        ("memory,runtime\n9007199254740993.0,1", [9007199254740993]),
        ("layer,memory,runtime\na,5,1\nb,1,1\nTOTAL,6,2", [5, 1]),
        ("name,memory,runtime\nmm,5,1\nsum,1,1", [5, 1]),
        ("name,memory,runtime\nmm,60,5\nadd,40,2\nsum,100,90", [60, 40, 100]),
        ("name,memory,runtime\n#1,5,1\n#2,6,1", [5, 6]),
        ("memory,runtime\n#5,1\n6,1", [6]),
        ('{"memory": [1024.0], "runtime": [1e30]}', [1024]),
    ],
)
def test_numbers_mean_what_the_rest_of_the_file_implies(content, memory, read):
    assert repr(read(content).knapsack.memory) == repr(memory)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n \n", "the file is empty"),
        ("3,4\n5,6", "no header line names the columns memory and runtime"),
        ("title\nmemory,runtime\n", "line 2: no item follows"),
        ("memory,Memory (MB),runtime\n1,1,1", "line 1: two columns are called memory"),
        ("memory,runtime\n\n1,\n", "line 3: runtime is empty"),
        ("memory,runtime\n-1,1", "line 2: memory '-1' is negative"),
        ("memory,runtime\n1,NaN", "line 2: runtime 'NaN' is not a number"),
        ("memory,runtime\n1,1e999", "line 2: runtime '1e999' is too large"),
        ("memory,runtime\n1,5,2,5", "line 2: the row has 4 cells"),
        ("memory;runtime\n1.234;1", "line 2: memory '1.234' may be thousands"),
        ('memory,runtime\n"1,234",1', "line 2: memory '1,234' may be thousands"),
        ("memory;runtime\n1,5;1\n2.5;1", "line 3: memory '2.5' has another decimal mark"),
        ("name,memory,runtime\na,1,1\nSubtotal,1,1\nb,1,1", "line 3: only the last row"),
        ("Memory (bytes),runtime\n1.024,1", "line 2: memory '1.024' may be thousands"),
        ("Memory (bytes),runtime\n1.024,0.5", "line 2: memory '1.024' may be thousands"),
        ("Memory (bytes),runtime\n3.000,1", "line 2: memory '3.000' may be thousands"),
        ("memory,runtime\n1.024 B,1", "line 2: memory '1.024' may be thousands"),
        *((f"memory,runtime\n1,1\n{cell},5", "line 3: memory '#.*not a number") for cell in FAILED),
        ('memory,runtime\n# one,"two\n1,1\n2,2', "line 2: a quote opens here"),
        ("memory,runtime\n1 MB,1\n2,1", "line 3: memory '2' has no unit"),
        ('memory,runtime,name\n1,1,"a\n2,2,b\n', "line 2: a quote opens here"),
        ('name,memory,runtime\n"a\nb",1,1\nc,x,1', "line 4: memory 'x'"),
        pytest.param("memory,runtime\n1," + "9" * 200_000, "line 2: field larger", id="long cell"),
        (b"PK\x03\x04\x14\x00", "save a sheet as CSV"),
        (gzip.compress(b"", mtime=0), "unpack an archive"),
        (ITEMS.encode("utf-16-le"), "in UTF-8"),
        ('{"memory": [1],\n"runtime": [1,]}', "line 2, column 1[45]: this is not valid JSON"),
        ('{"memory": [1], "memory": [2], "runtime": [1]}', "'memory' appears twice"),
        ('{"memory": [1, "2"], "runtime": [1, 1]}', r"got `str` - at `\$.memory\[1\]`"),
        ('{"memory": [true], "runtime": [1]}', "got `bool`"),
        ('{"memory": [1, 2], "runtime": [1]}', "memory has 2 items, but runtime has 1"),
        ('{"memory": [1], "runtime": [1], "names": [1]}', r"Expected `str`.*names\[0\]"),
        ('{"memory": [1], "runtime": [1], "names": ["a", "b"]}', "names must be a list of 1 "),
        ('{"memory": [1]}', "missing required field `runtime`"),
        ('[{"memory": 1, "runtime": 1}]', "an object with the lists"),
        pytest.param("[" * 100_000, "cannot be read", id="deep JSON"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(content, cause, read):
    with pytest.raises(InvalidProblem, match=f"items.csv: .*{cause}"):
        read(content)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda d: d.update(version=2), "version 2 recording.*upgrade"),
        (lambda d: d.update(knapsack=None, graph=None), "neither"),
        (lambda d: d["graph"]["names"].pop(), "names must be a list"),
        (lambda d: d["graph"]["saved"].append(10**6), "saved must be a list of indices"),
        (lambda d: d["graph"]["readers"].reverse(), "out of order"),
        (lambda d: d["graph"].pop("unplanned_peak_bytes"), "unplanned_peak_bytes"),
    ],
)
def test_a_damaged_recording_is_refused(damage, cause, read):
    document = json.loads(UNDER_BUDGET.read_text())
    damage(document)
    with pytest.raises(InvalidProblem, match=cause):
        read(json.dumps(document))


def test_a_step_with_a_fraction_for_a_count_is_refused(write):
    file = write('{"format": "haversack-step", "version": 1.0}', "step-0.json")
    with pytest.raises(InvalidProblem, match=r"got `float` - at `\$.version`"):
        steps.load(file)


def test_a_table_past_the_limit_is_refused_before_its_rows_are_read(read, monkeypatch):
    monkeypatch.setattr(spreadsheet, "MAX_ITEMS", 3)
    assert read(ITEMS + "Total,12000,16.75").knapsack.memory == EXPECTED[0]
    with pytest.raises(LimitExceeded, match="limit of 3 items"):
        read(ITEMS + "more,1,1,cells,than,columns")


def test_a_list_past_the_limit_is_refused(read):
    with pytest.raises(LimitExceeded, match="2000000"):
        read('{"runtime": [], "memory": [' + "1," * 2_000_000 + "1]}")


def test_a_file_past_the_limit_is_refused_before_it_is_opened(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as huge:
        huge.truncate(files.MAX_FILE_BYTES + 1)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", None)
        with pytest.raises(LimitExceeded, match=r"256\.0 MiB"):
            files.read(huge.name, None)


@pytest.mark.parametrize(
    ("table", "text", "budget"),
    [
        ("memory,runtime\n1001,1", "300", 300),
        ("memory,runtime\n1001,1", "1e3", 1000),
        ("memory,runtime\n1001,1", "30 %", 300),
        ("memory,runtime\n1001,1", "1.5KiB", 1536),
        ("memory,runtime\n8,1", "7.5", 7.5),
        ("memory,runtime\n0.5,1", "0.3", 0.3),
        ("memory,runtime\n0.5,1", "50%", 0.25),
        ("memory (MiB),runtime\n100,1", "2GiB", 2048),
        ("memory_GB,runtime\n0.5,1", "250MB", 0.25),
    ],
)
def test_a_budget_is_read_in_the_units_of_the_file(table, text, budget, read):
    assert read(table).budget(text) == budget


@pytest.mark.parametrize(
    ("table", "text", "hint"),
    [
        ("memory,runtime\n1001,1", "0.3", "did you mean 30%"),
        ("memory (bytes),runtime\n1001,1", "1.5", "did you mean 1.5GiB"),
        ("memory,runtime\n0.5,1", "2GiB", "not in bytes"),
        ("memory,runtime\n1,1", "101%", "more than all"),
        ("memory,runtime\n1,1", "-1", "not a budget"),
        ("memory,runtime\n1,1", "nan", "not a budget"),
    ],
)
def test_a_doubtful_budget_is_refused_with_a_hint(table, text, hint, read):
    with pytest.raises(ValueError, match=hint):
        read(table).budget(text)
