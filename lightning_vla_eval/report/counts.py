"""Reads a table of success counts, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import Seed, SuccessCounts, listed
from lightning_vla_eval.records import AXES, REFERENCE

MOST_BYTES, MOST_ROWS = 2_000_000, 10_000
_COLUMNS = ("condition", "axis", "seed", "successes", "episodes")
_OTHER_HEADINGS = {"conditions": "condition", "training_seed": "seed", "success": "successes", "trials": "episodes"}
#: Further columns that may not vary, since the rows would then be of different evaluations.
_NEVER_POOLED = ("step", "split", "protocol")
_TOTALS = ("total", "totals", "grand_total", "subtotal", "sum")
_SUMMARIES = (*_TOTALS, "mean", "average", "overall", "all")
_SEPARATORS = ",;\t| "
_LINES_ABOVE_HEADER = 100

_Row = tuple[int, list[str]]


def read_counts(path: Path, warn: Callable[[str], object] = warnings.warn) -> list[SuccessCounts]:
    """The rows of a table of ``condition,axis,seed,successes,episodes``. ``warn`` is told of each that is skipped."""
    if path.stat().st_size > MOST_BYTES:
        raise InputError(
            f"{path} is over {MOST_BYTES:,} bytes: too large for a table of counts. Records end in .jsonl."
        )
    text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None or "\0" in str(text):
        raise InputError(f"{path} is not a text file. Save the table as CSV UTF-8.")
    try:
        found = _parse_rows(*_table(str(text)), lambda remark: warn(f"{path}, {remark}"))
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    if not found:
        raise InputError(f"{path} has a header, but no rows of counts.")
    return found


def name_key(name: str) -> str:
    """A name in a normal form: ``In Distribution`` is ``in_distribution``, but ``x-1`` is not ``x_1``."""
    return re.sub(r"[\s_]+|-(?=[^\W\d])", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def _rows(text: str, separator: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [_clean(cell) for cell in cells]


def _clean(cell: str) -> str:
    # A leading apostrophe is how a spreadsheet marks text.
    return re.sub(r"^'(?=[=+\-@\d])", "", " ".join(re.sub("[\u200b\ufeff]", "", cell).split()))


def _headings(cells: Sequence[str]) -> list[str]:
    keys = [name_key(cell.strip("#*: ")) for cell in cells]
    return [key if _OTHER_HEADINGS.get(key) in keys else _OTHER_HEADINGS.get(key, key) for key in keys]


def _table(text: str) -> tuple[list[str], Iterator[_Row]]:
    """The headings and the rows below them, under whichever separator reveals the header."""
    missing = list(_COLUMNS)
    for separator in _SEPARATORS:
        rows = _rows(text, separator)
        for line, cells in rows:
            headings = _headings(cells)
            missing = min(missing, [name for name in _COLUMNS if name not in headings], key=len)
            if not missing:
                if twice := [name for name in _COLUMNS if headings.count(name) > 1]:
                    raise InputError(f"line {line} has two columns named {twice[0]}. Remove or rename one.")
                return headings, rows
            if line > _LINES_ABOVE_HEADER:
                break
    raise InputError(f"expected a header with the columns {', '.join(_COLUMNS)}, but found no {', '.join(missing)}.")


def _parse_rows(headings: list[str], rows: Iterator[_Row], warn: Callable[[str], object]) -> list[SuccessCounts]:
    found: dict[tuple[str, Seed], SuccessCounts] = {}
    spellings = {name_key(REFERENCE): REFERENCE}
    axes: dict[str, str] = {}
    constants: dict[str, str] = {}
    condition = ""
    for line, cells in rows:
        row = dict(zip(headings, [*cells, *[""] * len(headings)], strict=False))
        if not "".join(cells).strip("-:= ") or set(_COLUMNS) <= set(_headings(cells)):
            continue
        if _is_remark(cells, row):
            warn(f"line {line}, is left out as a remark or a total: {_shown(cells)}")
            continue
        try:
            if any(cells[len(headings) :]):
                raise InputError(f"there are more cells than headings: {_shown(cells)}. Quote a cell with a separator.")
            if len(found) == MOST_ROWS:
                raise InputError(f"a table may have at most {MOST_ROWS:,} rows.")
            for name in _NEVER_POOLED:
                if row.get(name) and constants.setdefault(name, row[name]) != row[name]:
                    raise InputError(f"{name} is {row[name]}, but {constants[name]} above. They are never pooled.")
            # Merged cells are saved as one value, with blanks below it.
            above = axes.get(condition, "")
            condition = spellings.setdefault(name_key(row["condition"]), row["condition"]) or condition
            axis = axes.setdefault(condition, row["axis"] or above or AXES[0])
            if row["axis"] and name_key(row["axis"]) != name_key(axis):
                raise InputError(f"{condition} has the axis {row['axis']!r}, but {axis!r} above.")
            counts = _parse_row(condition, axis, row)
            if found.setdefault((condition, counts.seed), counts) is not counts:
                raise InputError(f"seed {counts.seed} stands twice under {condition}. Rows are never pooled: keep one.")
        except ValueError as error:
            raise InputError(f"in line {line}, {error}") from None
    return list(found.values())


def _is_remark(cells: Sequence[str], row: dict[str, str]) -> bool:
    first = next(filter(None, cells))
    if name_key(row["seed"]) in _SUMMARIES:
        return True
    if name_key(first.rstrip(":")) in (_TOTALS if row["seed"] else _SUMMARIES):
        return True
    has_numbers = any(re.match(r"\d", row[name]) for name in ("seed", "successes", "episodes"))
    return not has_numbers or (first.startswith("#") and first != row["condition"])


def _shown(cells: Sequence[str]) -> str:
    return listed(cell[:60] for cell in cells if cell)


def _parse_row(condition: str, axis: str, row: dict[str, str]) -> SuccessCounts:
    if not condition or not row["seed"]:
        raise InputError(f"the {'seed' if condition else 'condition'} is empty.")
    successes, episodes = _count("successes", row["successes"]), _count("episodes", row["episodes"])
    if not episodes or successes > episodes:
        raise InputError(f"there are {successes} successes in {episodes} episodes, which gives no rate.")
    number = re.fullmatch(r"(?:seed[ _]?)?([+-]?\d+)(?:[.,]0+)?(?:E\+00)?", row["seed"], re.IGNORECASE)
    return SuccessCounts(condition, axis, int(number[1]) if number else row["seed"], successes, episodes)


def _count(column: str, cell: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
        raise InputError(f"{column} is {cell!r}, which may be {cell[:-4]} or {cell[:-4]}000. Write the digits alone.")
    if whole := re.fullmatch(r"\+?(\d{1,9})(?:[.,]0*)?", cell):
        return int(whole[1])
    if re.fullmatch(r"[1-9]\d{0,2}(?:[,. '\u2019]\d{3}){1,2}", cell):
        return int(re.sub(r"\D", "", cell))
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?[0-8]", cell) and float(cell).is_integer():
        return int(float(cell))
    raise InputError(f"{column} must be a whole number of episodes, below a billion, got {cell[:40]!r}.")
