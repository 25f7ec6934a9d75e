"""Finds the header and the rows of a table of counts, however a person or a spreadsheet saved it."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import listed

MOST_BYTES, MOST_ROWS = 2_000_000, 10_000
MODEL_COLUMNS = ("model", "policy", "method", "checkpoint")
#: The columns that may give a row's successes, the surest first.
SUCCESS_COLUMNS = ("successes", "success", "success_percent", "success_rate", "rate")
#: Each column that is read, with a pattern of its other headings.
_COLUMNS = {
    "condition": "conditions",
    "axis": "axes",
    "seed": "training_seed",
    "task": "task_(name|id)",
    "episodes": "trials|rollouts|attempts|(n|num)_(episodes|trials|rollouts)",
    "successes": "(n|num)_success(es)?|success_count",
    "success": "succeeded",
    "success_percent": r"(success(_rate)?|sr|rate)_?[(\[]?(%|pct|percent)[)\]]?|(%_?|pc_|pct_|percent_)success",
    "success_rate": "sr",
    "rate": "rates",
} | {name: f"{name}_name" for name in MODEL_COLUMNS}
_NEEDED = {
    "condition": ("condition", "task", *MODEL_COLUMNS),
    "successes": SUCCESS_COLUMNS,
    "episodes": ("episodes",),
}
_SEPARATORS = ",;\t| "
_LINES_ABOVE_HEADER = 100


@dataclass
class Row:
    """A row of a sheet: its line in the file, and its cells by heading. A column that it lacks reads as blank."""

    line: int
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def __str__(self) -> str:
        return listed(cell[:60] for cell in self.cells.values() if cell)

    def refusal(self, cause: str) -> InputError:
        """The error to raise for a fault in this row."""
        return InputError(f"in line {self.line}, {cause}")


def read_sheet(path: Path, warn: Callable[[str], object]) -> list[Row]:
    """The rows below the header that hold numbers. ``warn`` is told of each remark among them."""
    text = _text(path)
    separator, header_line, headings = _header(text)
    known = _COLUMNS.keys() & set(headings)
    rows: list[Row] = []
    labels: dict[str, str] = {}
    for line, cells in _lines(text, separator):
        if line <= header_line or not "".join(cells).strip("-:= "):
            continue
        if known <= set(_headings(cells)):
            headings = _headings(cells)  # joined files may order their columns differently
            continue
        # Numbered, so that cells under no heading, or under the same one, are all kept.
        names = [*headings, *[""] * (len(cells) - len(headings))]
        names = [name if name and name not in names[:at] else f"column {at + 1}" for at, name in enumerate(names)]
        row = Row(line, dict(zip(names, [*cells, *[""] * len(names)], strict=False)))
        if _is_remark(row):
            warn(f"line {line} is left out as a remark: {row}")
            # It may be the top of merged cells, such as a model's heading or a condition that was not run.
            labels |= {name: row[name] for name in _NEEDED["condition"] if row[name] and not row[name].startswith("#")}
        elif any(cells[len(headings) :]):
            raise row.refusal(f"there are more cells than headings: {row}. Quote a cell with a separator.")
        elif len(rows) == MOST_ROWS:
            raise InputError(f"a table may have at most {MOST_ROWS:,} rows.")
        else:
            row.cells |= {name: label for name, label in labels.items() if not row[name]}
            rows.append(row)
            labels = {}
    return rows


def name_key(name: str) -> str:
    """A name in a normal form: ``In Distribution`` is ``in_distribution``, but ``x-1`` is not ``x_1``."""
    return re.sub(r"[\s_]+|-(?=[^\W\d])", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def _text(path: Path) -> str:
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"over {MOST_BYTES:,} bytes is too large for a table of counts. Records end in .jsonl.")
    text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None or "\0" in str(text):
        raise InputError("this is not a text file. Save the table as CSV UTF-8.")
    return str(text)


def _lines(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [_clean(cell) for cell in cells]


def _clean(cell: str) -> str:
    # A leading apostrophe is how a spreadsheet marks text, and asterisks are Markdown's bold.
    cell = " ".join(re.sub("[\u200b\ufeff]", "", cell).split())
    return re.sub(r"^\*\*(.+)\*\*$", r"\1", re.sub(r"^'(?=[=+\-@\d])", "", cell))


def _headings(cells: Sequence[str]) -> list[str]:
    """The cells as names of columns. Another heading stands for a column only where its own name is absent."""
    keys = [name_key(cell.strip("#*: ")) for cell in cells]
    for name, others in _COLUMNS.items():
        if name not in keys and (other := next((key for key in keys if re.fullmatch(others, key)), None)):
            keys[keys.index(other)] = name
    return keys


def _header(text: str) -> tuple[str, int, list[str]]:
    """The separator, line and headings that show the most columns, since a title may name a few too."""
    candidates = [
        (separator, line, _headings(cells))
        for separator in _SEPARATORS
        for line, cells in islice(_lines(text, separator), _LINES_ABOVE_HEADER + 1)
    ]
    separator, line, headings = max(
        candidates, key=lambda found: len(_COLUMNS.keys() & set(found[2])), default=(",", 0, [])
    )
    if missing := [name for name, any_of in _NEEDED.items() if not set(any_of) & set(headings)]:
        raise InputError(f"expected a header with the columns {listed(_NEEDED)}, but found no {listed(missing)}.")
    if twice := [name for name in _COLUMNS if headings.count(name) > 1]:
        raise InputError(f"line {line} has two columns named {twice[0]}. Remove or rename one.")
    return separator, line, headings


def _is_remark(row: Row) -> bool:
    first = next(filter(None, row.cells.values()))
    has_numbers = any(re.match(r"[+.]?\d", row[name]) for name in ("seed", "episodes", *SUCCESS_COLUMNS))
    return not has_numbers or (first.startswith("#") and first != row["condition"])
