"""Brings the ways in which people lay out their results into one: a row for each trial, or for each count."""

import re
from itertools import permutations

import pandas as pd

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import listed, name_key
from lightning_vla_eval.report.sheet import MODEL_COLUMNS, MOST_ROWS, SUCCESS_COLUMNS, Warn

_WON = r"1([.,]0*)?|y|yes|t|true|wahr|vrai|verdadero|s|success(ful)?|succeeded|pass(ed)?|ok|[✓✔✅]"
_LOST = r"0([.,]0*)?|n|no|f|false|falsch|faux|falso|fail(ed|ure)?|unsuccessful|time[ -]?out|[✗✘❌]"
NO_RESULT = r"|[-–—?]+|#?n/?a|void|invalid|skip(ped)?|not run|todo|tbd"  # noqa: RUF001
_COUNT = r"^(\d+) ?(?:/|of|out of) ?(\d+)(?: \(.*%\))?$"
#: Headings of columns that may hold yes and no, and are about a trial and not a checkpoint.
_ABOUT_A_TRIAL = re.compile(
    r"\?$|^column_\d|(^|_)(notes?|comments?|remarks?|interven\w+|reset|valid|ok|done|operator|human|collision|timeout|"
    r"video|recorded|score|reach\w*|grasp\w*|lift\w*|plac\w+|pick\w*|drop\w*|x|y|z)($|_)"
)


def outcomes(cells: pd.Series) -> pd.Series:
    """1 for a success, 0 for a failure, and -1 for any other cell."""
    won, lost = (cells.str.fullmatch(pattern, case=False).astype(int) for pattern in (_WON, _LOST))
    return 2 * won + lost - 1


def in_long_form(tables: dict[str, pd.DataFrame], warn: Warn) -> tuple[list[pd.DataFrame], str]:
    """Tables that all hold ``"trials"``, or all ``"counts"``, from a file's worksheets, and which of the two."""
    sheets = {name: [*map(_with_split_counts, _unpivoted(table, warn))] for name, table in tables.items()}
    kinds = {name: _kind(parts[0]) for name, parts in sheets.items()}
    # Beside the trials, a worksheet of counts would be their summary.
    if not (kind := next((each for each in ("trials", "counts") if each in kinds.values()), None)):
        lacking = "episodes" if any({*SUCCESS_COLUMNS} & {*table} for table in tables.values()) else "successes"
        raise InputError(f"expected a header with success, or with successes and episodes, but found no {lacking}.")
    if others := [name for name in kinds if kinds[name] != kind]:
        warn(f"the {kind} are read, and not the worksheet {listed(others)}.")
    sheets = {name: parts for name, parts in sheets.items() if kinds[name] == kind}
    if sum(len(part) for parts in sheets.values() for part in parts) > MOST_ROWS:
        raise InputError(f"a table may hold at most {MOST_ROWS:,} results.")
    return _of_worksheets(sheets, warn) if len(sheets) > 1 else next(iter(sheets.values())), kind


def _kind(table: pd.DataFrame) -> str | None:
    if {"success", "outcome"} & {*table} and ("trial" in table or "episodes" not in table):
        return "trials"
    if "episodes" in table:
        return "counts" if {*SUCCESS_COLUMNS} & {*table} else None
    return "trials" if {"successes", "trial"} <= {*table} else None


def _with_split_counts(table: pd.DataFrame) -> pd.DataFrame:
    """Split cells such as ``7/10`` into two columns."""
    for column in table.filter(["successes", "success", "outcome"]) if {"episodes", "trial"}.isdisjoint(table) else ():
        parts = table[column].str.extract(_COUNT)
        if parts[0].notna().any() and (outcomes(table[column]) < 0).all():
            counts = {"successes": parts[0].fillna(table[column]), "episodes": parts[1].fillna("")}
            return table.drop(columns=column).assign(**counts)
    return table


def _unpivoted(table: pd.DataFrame, warn: Warn) -> list[pd.DataFrame]:
    """A table for each column of results, where there is one for each checkpoint, or for each trial."""
    if {*SUCCESS_COLUMNS, "outcome"} & {*table}:
        return [table]
    shared = table.filter([*MODEL_COLUMNS, "step", "trial", "start", "condition", "task"])
    names = [
        name
        for name, cells in table.drop(columns=shared.columns).items()
        if not _ABOUT_A_TRIAL.search(name_key(name)) and _holds_results(cells)
    ]
    has_models = bool({*MODEL_COLUMNS, "step"} & {*table})
    names = [name for name in names if not has_models or re.fullmatch(r"(?i)(trial|t|#)?[ _]?\d+", name)]
    if len(names) < 2:
        return [table]
    role = "trial" if has_models else "checkpoint"
    warn(f"each of the columns {listed(names)} is read as one {role}.")
    parts = [
        shared.assign(success=table[name]).rename(index=f"{{}}, column {[*table].index(name) + 1}".format)
        for name in names
    ]
    parts = [part.assign(**{role: name}) for name, part in zip(names, parts, strict=True)]
    if has_models:
        return [pd.concat(parts)]
    # A sum below the trials has no number or start.
    is_sum = (shared == "").all(axis=1)[::-1].cummin()[::-1].to_numpy() & ((shared != "").any(axis=1).mean() > 0.7)
    if is_sum.any():
        warn(f"{listed(table.index[is_sum])} is left out as a total or an unused row.")
    return [part[~is_sum] for part in parts]


def _holds_results(cells: pd.Series) -> bool:
    filled = cells[~cells.str.fullmatch(NO_RESULT, case=False)]
    return bool(((outcomes(filled) >= 0) | filled.str.match(_COUNT)).mean() > 0.5)


def _of_worksheets(sheets: dict[str, list[pd.DataFrame]], warn: Warn) -> list[pd.DataFrame]:
    """A worksheet that names no checkpoint is one. Worksheets that share checkpoints are kept apart, as tasks are."""
    whole = {name: pd.concat(parts) for name, parts in sheets.items()}
    named = {name: table.filter([*MODEL_COLUMNS, "step"]) for name, table in whole.items()}
    for name, other in permutations(reversed(whole), 2):
        if {name, other} <= {*sheets} and named[name].size and _is_copy(whole[name], whole[other]):
            warn(f"the worksheet {name} is left out as a copy of {other}.")
            del sheets[name]
    if unnamed := [name for name in sheets if not named[name].size]:
        warn(f"each worksheet is read as a checkpoint of its name: {listed(unnamed)}.")
    models = [cells for name in sheets for cells in {*map(tuple, named[name].to_numpy())} if any(cells)]
    are_tasks = len({*models}) < len(models) and all(
        {"task", "condition", "seed"}.isdisjoint(each) for each in whole.values()
    )
    return [
        part.assign(**{"checkpoint": name} if name in unnamed else {}, **{"task": name} if are_tasks else {})
        for name, parts in sheets.items()
        for part in parts
    ]


def _is_copy(table: pd.DataFrame, other: pd.DataFrame) -> bool:
    """Whether the other begins with the same rows, and with more of them than chance would explain."""
    return len(table) >= 10 and table.to_numpy().tolist() == other[: len(table)].to_numpy().tolist()
