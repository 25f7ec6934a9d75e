"""Reads a table of success counts as people keep it: by model, condition and training seed."""

import csv
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import Seed, SuccessCounts, listed
from lightning_vla_eval.records import AXES, REFERENCE
from lightning_vla_eval.report.json_counts import read_json_counts
from lightning_vla_eval.report.sheet import MODEL_COLUMNS, SUCCESS_COLUMNS, Row, name_key, read_sheet
from lightning_vla_eval.report.sheet_numbers import Tally, read_tallies

#: Stands in for the training seed of counts that give none.
UNKNOWN_SEED = "run 1"
_LABELS = (*MODEL_COLUMNS, "condition", "task")
#: Further columns that may not vary within a model, since its rows would then be of different evaluations.
_NEVER_POOLED = ("step", "split", "protocol")
#: Further columns that may describe a condition or a seed, but as often show different evaluations.
_SUSPECT = re.compile(
    "(global|train|training|checkpoint)_steps?|epoch|iteration|suite|task_group|benchmark|dataset|env|environment|"
    "simulator|robot|lr|learning_rate|batch_size|architecture|backbone|agent|algorithm|variant|config|ckpt|max_steps|"
    "exp|experiment|run|(exp|experiment|run|model)_(name|id|type|variant)|setup|setting"
)
_SUMMARY_WORD = "(total|subtotal|sum|overall|mean|average|avg)s?"
_SUMMARY = re.compile(
    rf"(grand )?{_SUMMARY_WORD}( ({_SUMMARY_WORD}|success|rate|std|of|over|across|all|\d+|conditions|tasks|seeds))*"
    r"|.* (total|subtotal|overall)|all (conditions|tasks|seeds)"
)
_STATISTICS = ("std", "sd", "stdev", "std dev", "stderr", "se", "sem", "median", "min", "max")

_Warn = Callable[[str], object]


def read_counts(path: Path, warn: _Warn = warnings.warn) -> dict[str, list[SuccessCounts]]:
    """Each model's counts in a sheet or a JSON file. docs/counts.md gives the columns.

    Args:
        warn: told of what is left out, summed or converted.

    Returns:
        The rows by model, in the file's order. The model's name is ``""`` where the file gives none.
    """

    def note(remark: str) -> None:
        warn(f"{path}: {remark}")

    try:
        if path.suffix.lower() == ".json":
            models = read_json_counts(path, UNKNOWN_SEED, note)
        else:
            models = _models(_without_totals(_filled_down(read_sheet(path, note)), note), note)
        if not any(models.values()):
            raise InputError("there are no rows of counts.")
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    return models


def _filled_down(rows: list[Row]) -> list[Row]:
    """Give each name one spelling, and repeat it in the blanks below, which is how merged cells are saved."""
    for column in _LABELS:
        spellings, above = {name_key(REFERENCE): REFERENCE}, ""
        for row in rows:
            if column in row.cells:
                above = row.cells[column] = spellings.setdefault(name_key(row[column]), row[column]) or above
    return rows


def _without_totals(rows: list[Row], warn: _Warn) -> list[Row]:
    """Leave out the rows that sum or average others."""
    # Where every row has the word, as in a task column of "all", there are no others to sum.
    mixed = {column for row in rows for column in row.cells if not _is_summary(row, column)}
    kept, sums = (
        [],
        _sums([row for row in rows if not any(_is_summary(row, name) for name in mixed & {"seed", *_LABELS})]),
    )
    for row in rows:
        first = next(column for column, cell in row.cells.items() if cell)
        if (
            any(_is_summary(row, column) for column in mixed & {first, "seed", *_LABELS})
            or row.line in sums
            or _is_sum(row, rows)
        ):
            warn(f"line {row.line} is left out as a total: {row}")
        else:
            kept.append(row)
    return kept


def _sums(rows: Sequence[Row]) -> set[int]:
    """The lines of the last tasks or named seeds whose counts are exactly those of the ones above them together."""
    found = set()
    for column in ("task", "seed"):
        groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
        for row in rows:
            groups[tuple(row[name] for name in ("seed", *_LABELS) if name != column)].append(row)
        for *above, last in groups.values():
            cells = [(row["successes"] or row["success"], row["episodes"]) for row in (*above, last)]
            if len(above) > 1 and not last[column].isdecimal() and all(map(str.isdecimal, chain(*cells))):
                *parts, whole = ([*map(int, pair)] for pair in cells)
                found |= {last.line} if whole == [*map(sum, zip(*parts, strict=True))] else set()
    return found


def _is_summary(row: Row, column: str) -> bool:
    # A setting, as in loss=total, is one word.
    words = " ".join(re.findall(r"(?:[^\W_]|=)+", re.sub(r"\(.*", "", row[column].casefold())))
    if words == "all":  # a condition may make all changes at once, and a model may be trained on all tasks
        return column in ("seed", "task") or row.cells.get("seed") == ""
    if column == "task" and re.fullmatch(r"(average|avg|mean) sr|\w+ (average|avg|mean)", words):
        return True
    return bool(_SUMMARY.fullmatch(words)) or (column == "seed" and words in _STATISTICS)


def _is_sum(row: Row, rows: Sequence[Row]) -> bool:
    """Whether a condition with a name such as "all" has the episodes of two or more others together."""
    if name_key(row["condition"]) not in ("all", "combined", "pooled"):
        return False
    alike = ("seed", "task", *MODEL_COLUMNS)
    others = [each["episodes"] for each in rows if each is not row and all(each[name] == row[name] for name in alike)]
    return len(others) > 1 and row["episodes"] == str(sum(int(count) for count in others if count.isdecimal()))


def _models(rows: Sequence[Row], warn: _Warn) -> dict[str, list[SuccessCounts]]:
    if not rows:
        return {}
    for column in (*_LABELS, "seed"):
        blank = next((row for row in rows if row.cells.get(column) == ""), None)
        if blank and (column == "condition" or any(row[column] for row in rows)):
            raise blank.refusal(f"the {column} is empty.")
    models: dict[str, list[tuple[Row, Tally]]] = defaultdict(list)
    for name, row, tally in zip(_model_names(rows), rows, read_tallies(rows, warn), strict=True):
        models[name].append((row, tally))
    found = {}
    for name, tallied in models.items():
        remarks: list[str] = []
        whose = f"for {name}, " if len(models) > 1 else ""
        try:
            found[name] = _one_model(tallied, remarks.append)
        except InputError as error:
            raise InputError(f"{whose}{error}") from None
        for remark in remarks:
            warn(whose + remark)
    return found


def _model_names(rows: Sequence[Row]) -> list[str]:
    """Each row's model, named by the columns that tell the models apart."""
    columns = [[row[name] for row in rows] for name in MODEL_COLUMNS if rows[0][name]]
    for names in columns:
        # Names such as act/seed_0.ckpt and act/seed_1.ckpt are of one model.
        masked = [
            re.sub(rf"(?i)(seed[ _=-]?){re.escape(str(_seed(row)))}(?!\d)", r"\1*", name)
            for name, row in zip(names, rows, strict=True)
        ]
        if len(set(masked)) < len(set(names)):
            names[:] = masked
    shown = [names for names in columns if len(set(names)) > 1] or columns[:1]
    return [" / ".join(names[index] for names in shown) for index in range(len(rows))]


def _one_model(tallied: Sequence[tuple[Row, Tally]], warn: _Warn) -> list[SuccessCounts]:
    rows = [row for row, _ in tallied]
    _check_further_columns(rows, warn)
    axes = _axes(rows)
    found: dict[tuple[str, Seed], dict[str, Tally]] = defaultdict(dict)
    seen: dict[tuple[str, Seed, str], Row] = {}
    for row, tally in tallied:
        key = _condition(row), _seed(row)
        if (earlier := seen.setdefault((*key, row["task"]), row)) is not row:
            raise _repeated(row, earlier)
        found[key][row["task"]] = tally
    _check_tasks(found, warn)
    counts = []
    for (condition, seed), tasks in found.items():
        successes, episodes = map(sum, zip(*tasks.values(), strict=True))
        worth = sum(_worth(seen[condition, seed, task], tally[1]) for task, tally in tasks.items())
        counts.append(SuccessCounts(condition, axes[condition], seed, successes, episodes, worth=worth))
    return counts


def _worth(row: Row, episodes: int) -> float:
    """How many independent episodes a row's are worth, which the report's own CSV gives."""
    return min(episodes, float(row["effective_episodes"].replace(",", ".") or episodes))


def _condition(row: Row) -> str:
    return row["condition"] or REFERENCE


def _seed(row: Row) -> Seed:
    number = re.fullmatch(r"(?:seed[ _]?)?([+-]?\d+)(?:[.,]0+)?(?:E\+00)?", row["seed"], re.IGNORECASE)
    return int(number[1]) if number else row["seed"] or UNKNOWN_SEED


def _axes(rows: Sequence[Row]) -> dict[str, str]:
    """Each condition's axis. A blank one repeats the one above."""
    axes: dict[str, str] = {}
    axis = AXES[0]
    for row in rows:
        axis = axes.setdefault(_condition(row), row["axis"] or axis)
        if row["axis"] and name_key(row["axis"]) != name_key(axis):
            raise row.refusal(f"{_condition(row)} has the axis {row['axis']!r}, but {axis!r} above.")
    return axes


def _check_further_columns(rows: Sequence[Row], warn: _Warn) -> None:
    for column in rows[0].cells:
        values = {row[column]: row for row in reversed(rows) if row[column]}
        if len(values) < 2:
            continue
        first, second, *_ = sorted(values.values(), key=lambda row: row.line)
        if column in _NEVER_POOLED:
            raise second.refusal(
                f"{column} is {second[column]}, but {first[column]} above. They are never pooled: keep one, or name "
                "the column model to show each apart."
            )
        if _SUSPECT.fullmatch(column):
            warn(
                f"{column} varies ({listed(sorted(values))}), but the rows are read as one model's, evaluated in one "
                "way. If they are not, name the column model."
            )


def _repeated(row: Row, earlier: Row) -> InputError:
    condition = _condition(row)
    what = f"seed {_seed(row)} stands twice under {condition}" if row["seed"] else f"{condition} stands twice"
    read = ("seed", "episodes", *SUCCESS_COLUMNS)
    unlike = [name for name in row.cells if name not in read and row[name] != earlier[name]]
    if not unlike:
        return row.refusal(f"{what}. Rows are never pooled: keep one, or tell them apart by a seed, task or model.")
    return row.refusal(
        f"{what}, and differs from line {earlier.line} in {listed(unlike)}. Rows are never pooled: keep one, or name "
        "the column that tells them apart condition, seed, task or model."
    )


def _check_tasks(found: dict[tuple[str, Seed], dict[str, Tally]], warn: _Warn) -> None:
    """Sums over tasks can be compared only where they are over the same tasks."""
    tasks = list(dict.fromkeys(task for its in found.values() for task in its))
    for (condition, seed), its in found.items():
        if missing := [task for task in tasks if task not in its]:
            where = condition if seed == UNKNOWN_SEED else f"seed {seed} under {condition}"
            raise InputError(
                f"the task varies, and {where} lacks {listed(missing)}. Rates over different tasks cannot be compared: "
                "give each the same tasks, or rename a task column that only describes the rows."
            )
    if len(tasks) > 1:
        warn(f"the counts are summed over {len(tasks)} tasks: {listed(tasks)}.")
        shares = {tuple(its[task][1] / its[tasks[0]][1] for task in tasks) for its in found.values()}
        if len(shares) > 1:
            warn("the tasks' shares of the episodes differ between conditions or seeds, which alone can make a gap.")
