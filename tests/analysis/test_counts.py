import pytest

from lightning_vla_eval.report.counts import MOST_BYTES, MOST_ROWS, read_counts

HEADER = "condition,axis,seed,successes,episodes\n"
CLEAN = (
    HEADER + "in_distribution,none,0,95,100\nin_distribution,none,1,92,100\ncafé,light,0,7,100\ncafé,light,1,0,100\n"
)
EXPECTED = [
    ("in_distribution", "none", 0, 95, 100),
    ("in_distribution", "none", 1, 92, 100),
    ("café", "light", 0, 7, 100),
    ("café", "light", 1, 0, 100),
]
LINES = CLEAN.splitlines()
SAVED_AS = {
    "clean": CLEAN,
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(";100", ";100,0"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "markdown": "\n".join(f"| {line.replace(',', ' | ')} |" for line in (LINES[0], ":--,--,--,--,--:", *LINES[1:])),
    "title and empty rows": "Results, March,,,\n,,,,\n" + CLEAN.replace("\n", "\r\n,,,,\r\n\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "capitals": CLEAN.replace(HEADER, HEADER.title()).replace("in_distribution", "In Distribution"),
    "other order and columns": "\n".join(",".join(["x", *reversed(line.split(",")), ""]) for line in LINES),
    "quotes and padding": "\n".join(", ".join(f'" {cell}"' for cell in line.split(",")) for line in LINES),
    "floats": CLEAN.replace(",100", ",1e2").replace(",1,", ",1.0,").replace("95", "95.00"),
    "merged cells": CLEAN.replace("in_distribution,none,1", ",,1").replace("café,light,1", ",,1"),
    "two files joined": "\n".join([*LINES[:3], LINES[0], *LINES[3:]]),
}


def read(tmp_path, content, encoding="utf-8"):
    (tmp_path / "counts.csv").write_bytes(content.encode(encoding))
    return [(t.condition, t.axis, t.seed, t.successes, t.trials) for t in read_counts(tmp_path / "counts.csv")]


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    assert read(tmp_path, SAVED_AS[form]) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_encodings_of_spreadsheets_are_read(tmp_path, encoding):
    assert read(tmp_path, CLEAN, encoding) == EXPECTED


@pytest.mark.parametrize("footer", ["Total,,,194,400", "Total,,2,194,400", "café,light,mean,3.5,100", "Source: us"])
def test_totals_and_remarks_are_left_out_aloud(tmp_path, footer):
    with pytest.warns(UserWarning, match="line 6"):
        assert read(tmp_path, CLEAN + footer) == EXPECTED


@pytest.mark.parametrize("cell", ['"1,200"', "1.200", "1 200", "1'200", "1\N{NO-BREAK SPACE}200"])
def test_thousands_may_be_grouped(tmp_path, cell):
    assert read(tmp_path, f"{HEADER}a,b,0,5,{cell}")[0][-1] == 1200


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "expected a header"),
        (HEADER, "no rows"),
        (CLEAN.replace("episodes", "n"), "found no episodes"),
        (CLEAN.replace("95", "0.95"), "line 2, successes must be a whole number.*0.95"),
        (CLEAN.replace("95", "95%"), "line 2, successes must be a whole number"),
        (CLEAN.replace("95", "-1"), "line 2, successes must be a whole number"),
        (CLEAN.replace("95", ""), "line 2, successes must be a whole number"),
        (CLEAN.replace("95", "101"), "101 successes in 100"),
        (CLEAN.replace("95,100", "0,0"), "0 successes in 0"),
        (CLEAN.replace("95,100", "1,1.000"), "may be 1 or 1000"),
        (CLEAN.replace("95,100", "1,1,000"), "more cells than headings"),
        (CLEAN.replace("none,1", "none,0"), "line 3, seed 0 stands twice"),
        (CLEAN.replace("light,1", "camera,1"), "line 5, café has the axis 'camera'"),
        (HEADER.replace("\n", ",step\n") + "a,b,0,1,2,500\na,b,1,1,2,900", "step is 900, but 500"),
        ("PK\x03\x04\x14\0\0\0\x08\0", "Save the table as CSV"),
        pytest.param("x" * (MOST_BYTES + 1), "too large", id="too many bytes"),
        pytest.param(HEADER + "".join(f"a,b,{i},1,2\n" for i in range(MOST_ROWS + 1)), "at most", id="too many rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)
