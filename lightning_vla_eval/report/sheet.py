"""Finds the table in a CSV file or a workbook, however a person or a spreadsheet saved it."""

import io
import re
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pandas as pd
from charset_normalizer import from_bytes

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import listed, name_key

MOST_BYTES, MOST_ROWS, MOST_COLUMNS = 2_000_000, 10_000, 200
MODEL_COLUMNS = ("model", "policy", "method", "checkpoint")
#: The columns that may give a row's successes, the surest first.
SUCCESS_COLUMNS = ("successes", "success", "success_percent", "success_rate", "rate")
#: Each column that is read, with a pattern of its other headings, or several of which the surest is first.
_COLUMNS: dict[str, Sequence[str]] = {name: f"{name}_(name|id)" for name in (*MODEL_COLUMNS, "task")} | {
    "checkpoint": "(checkpoint|ckpt)(_(name|id|path|file|step))?",
    "condition": "conditions",
    "axis": "axes",
    "seed": "training_seed",
    "step": "(global|train|training)_steps?",
    "episodes": "trials|rollouts|attempts|(n|num)_(episodes|trials|rollouts)",
    "trial": r"(trial|episode|attempt|rollout)(_?(#|no\.?|number|id|index|ix))?",
    "start": (
        r"(start|starting|init|initial)_(pos|position|pose|state|id|location|condition|config)",
        r"(object|cube|block)_(pos|position|pose|location)|(env|scene|eval|episode)_seed",
        "position|scene(_id)?|layout|placement|location",
    ),
    "successes": "(n|num)_success(es)?|success_count",
    "success": r"(is_|task_)?(success|succeeded|successful|passed|pass)(\?|/fail(ure)?)?"
    r"(_?\((?!%|pct|percent|rate).*\))?",
    "outcome": "result",
    "success_percent": r"(success(_rate)?|sr|rate)_?[(\[]?(%|pct|percent)[)\]]?|(%_?|pc_|pct_|percent_)success",
    "success_rate": "sr",
    "rate": "rates",
}
_SEPARATORS = ",;\t| "
_LINES_ABOVE_HEADER = 100
#: A workbook is compressed, and its markup takes many times the room of its cells.
_MOST_UNPACKED_BYTES = 20 * MOST_BYTES

Warn = Callable[[str], object]


def read_tables(path: Path) -> dict[str, pd.DataFrame]:
    """The table of each visible worksheet that has a header, by its name, or a text file's under ``""``.

    Cells are text, and ``""`` where empty. A row's label says where it stands, such as ``"line 5"``.
    """
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"over {MOST_BYTES:,} bytes is too large for a table of counts. Records end in .jsonl.")
    grids = _read_workbook(path) if path.suffix.lower() in (".xlsx", ".xlsm") else {"": _read_text(path)}
    tables = {name: _table(grid, f" of {name}" * (len(grids) > 1)) for name, grid in grids.items() if _header(grid)[0]}
    if not tables:
        raise InputError("expected a header with columns such as checkpoint and success, or successes and episodes.")
    if sum(map(len, tables.values())) > MOST_ROWS:
        raise InputError(f"a table may have at most {MOST_ROWS:,} rows.")
    return tables


def refusal(row: pd.Series, cause: str) -> InputError:
    """The error to raise for a fault in this row."""
    return InputError(f"in {row.name}, {cause}")


def without(table: pd.DataFrame, rows: pd.Series, kind: str, warn: Warn) -> pd.DataFrame:
    """Leave out the rows that are marked True, and say so."""
    if rows.sum() > 5:
        warn(f"{rows.sum()} rows are left out, each as {kind}: {listed(table.index[rows], 6)}.")
    else:
        for place, row in table[rows].iterrows():
            warn(f"{place} is left out as {kind}: {_quoted(row)}")
    return table[~rows]


def _quoted(row: pd.Series) -> str:
    return listed(cell[:60] for cell in row if cell)


def _read_workbook(path: Path) -> dict[str, pd.DataFrame]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MOST_UNPACKED_BYTES:
                raise InputError("this workbook is too large. Save the table alone as CSV.")
        with pd.ExcelFile(path, engine="openpyxl") as file:
            shown = [sheet.title for sheet in file.book.worksheets if sheet.sheet_state == "visible"]
            return pd.read_excel(file, shown, header=None, dtype=str, na_filter=False, nrows=2**16)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise InputError(f"this is no whole Excel workbook ({error}). Save the table as xlsx or as CSV.") from None


def _read_text(path: Path) -> pd.DataFrame:
    """A text file's cells, under the separator that shows the most known headings."""
    text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None or "\0" in str(text):
        raise InputError("this is not a text file. Save the table as CSV UTF-8, or as xlsx.")
    lines = [*filter(None, io.StringIO(str(text), newline=None))] or ["\n"]
    if len(lines) > 10 * MOST_ROWS:
        raise InputError(f"a table may have at most {MOST_ROWS:,} rows.")

    def split(separator: str, rows: int | None = None) -> pd.DataFrame:
        width = min(max(line.count(separator) for line in lines[:rows]) + 1, MOST_COLUMNS)
        # Only the Python engine tells a missing cell from an empty one.
        options = {"engine": "python", "dtype": object, "na_filter": False, "skip_blank_lines": False}
        return pd.read_csv(
            io.StringIO("".join(lines)), sep=separator, names=range(width), nrows=rows, skipinitialspace=True, **options
        )

    known = dict.fromkeys(_SEPARATORS, 0)
    for separator in _SEPARATORS:
        with suppress(pd.errors.ParserError, pd.errors.EmptyDataError):
            known[separator] = _header(split(separator, _LINES_ABOVE_HEADER + 1))[0]
    return split(max(known, key=known.__getitem__))


def _header(grid: pd.DataFrame) -> tuple[int, int, int]:
    """Of the line with the most known headings, since a title may name a few: their number, its width, its place."""
    found = [
        (len(_COLUMNS.keys() & set(_headings(cells))), sum(map(bool, cells)), place)
        for place, cells in enumerate(grid[: _LINES_ABOVE_HEADER + 1].fillna("").to_numpy())
    ]
    return max(found, key=lambda each: each[:2], default=(0, 0, 0))


def _headings(cells: Iterable[str]) -> list[str]:
    """The cells as names of columns. Another heading stands for a column only where its own name is absent."""
    keys = [name_key(cell.strip("#*: \ufeff")) for cell in cells]
    for name, others in _COLUMNS.items():
        for pattern in [others] if isinstance(others, str) else others:
            if name not in keys and (other := next((key for key in keys if re.fullmatch(pattern, key)), None)):
                keys[keys.index(other)] = name
    return keys


def _table(grid: pd.DataFrame, where: str) -> pd.DataFrame:
    """The rows below the header. Joined files may repeat it, and order their columns differently."""
    if grid.shape[1] > MOST_COLUMNS or not isinstance(grid.index, pd.RangeIndex):
        raise InputError(f"a table may have at most {MOST_COLUMNS} columns.")
    grid, top = grid.set_axis([f"line {place + 1}{where}" for place in range(len(grid))]), _header(grid)[2]
    width, whole = grid.iloc[top].count(), grid.fillna("").map(_clean)
    grid = whole[top:]
    for _, row in grid[(grid.iloc[:, width:] != "").any(axis=1)].iterrows():
        if any(map(str.isdecimal, row)) and not row.iloc[0].startswith("#"):  # or else it is a remark
            raise refusal(row, f"there are more cells than headings: {_quoted(row)}. Quote a cell with a separator.")
    # What stands beyond an empty column is another table, such as a summary.
    ends = [at for at in range(width) if not any(grid.iloc[:, at]) and _has_results(grid.iloc[0, :at])]
    grid = grid.iloc[:, : min(ends, default=None)]
    grid = grid[[bool("".join(cells).strip("-:= ")) for cells in grid.to_numpy()]]
    rows = grid.to_numpy()
    known = _COLUMNS.keys() & set(_headings(rows[0]))
    starts = [place for place, cells in enumerate(rows) if not any(map(str.isdecimal, cells)) or not place]
    starts = [place for place in starts if known <= set(_headings(rows[place]))]
    blocks = [_block(grid[start:end]) for start, end in pairwise([*starts, len(grid)])]
    above = [*whole[:top].to_numpy()[::-1], ()]
    titles = [[*filter(None, cells)] for cells in (next(filter(any, above), ()), *rows[[at - 1 for at in starts[1:]]])]
    if len(blocks) > 1 and known.isdisjoint((*MODEL_COLUMNS, "step")) and all(len(title) == 1 for title in titles):
        # Tables that stand under each other, each below its title.
        blocks = [block[: None if block is blocks[-1] else -1] for block in blocks]
        blocks = [block.assign(checkpoint=title) for block, (title,) in zip(blocks, titles, strict=True)]
    return pd.concat(blocks).fillna("")


def _has_results(header: Iterable[str]) -> bool:
    headings = {*_headings(header)}
    return bool({"success", "outcome"} & headings or ({*SUCCESS_COLUMNS} & headings and "episodes" in headings))


def _block(grid: pd.DataFrame) -> pd.DataFrame:
    headings = _headings(header := grid.iloc[0])
    if twice := [name for name in _COLUMNS if headings.count(name) > 1]:
        raise InputError(f"{header.name} has two columns named {twice[0]}. Remove or rename one.")
    # Numbered, so that cells under no heading, or under the same one, are all kept.
    names = [
        (name if name in _COLUMNS else cell) if name and name not in headings[:at] else f"column {at + 1}"
        for at, (name, cell) in enumerate(zip(headings, header, strict=True))
    ]
    return grid[1:].set_axis(names, axis=1)


def _clean(cell: str) -> str:
    # A leading apostrophe is how a spreadsheet marks text, and asterisks are Markdown's bold.
    cell = " ".join(re.sub("[\u200b\ufeff\ufe0f]", "", cell).split())
    return re.sub(r"^\*\*(.+)\*\*$", r"\1", re.sub(r"^'(?=[=+\-@\d])", "", cell))
