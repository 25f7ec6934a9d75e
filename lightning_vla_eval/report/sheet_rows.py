"""Keeps the rows of a table that hold results, and gives each its successes and episodes."""

import re

import pandas as pd

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import listed, name_key
from lightning_vla_eval.records import REFERENCE
from lightning_vla_eval.report.sheet import MODEL_COLUMNS, SUCCESS_COLUMNS, Warn, refusal, without
from lightning_vla_eval.report.sheet_numbers import read_tallies

LABELS = (*MODEL_COLUMNS, "condition", "task")
_OUTCOMES = {
    1: r"1([.,]0*)?|100%|y|yes|t|true|wahr|vrai|verdadero|s|success(ful)?|succeeded|pass(ed)?|ok|[✓✔✅]",
    0: r"0([.,]0*)?%?|n|no|f|false|falsch|faux|falso|fail(ed|ure)?|unsuccessful|time[ -]?out|[✗✘❌]",
}
_NO_RESULT = r"|[-–—?]+|#?n/?a|void|invalid|skip(ped)?|not run|todo|tbd"  # noqa: RUF001
_SUMMARY_WORD = "(total|subtotal|sum|overall|mean|average|avg)s?"
_SUMMARY = re.compile(
    rf"(grand )?{_SUMMARY_WORD}( ({_SUMMARY_WORD}|success|rate|std|of|over|across|all|\d+|conditions|tasks|seeds))*"
    r"|.* (total|subtotal|overall)|all (conditions|tasks|seeds)|success rate"
)
_STATISTICS = ("std", "sd", "stdev", "std dev", "stderr", "se", "sem", "median", "min", "max")


def result_rows(tables: dict[str, pd.DataFrame], warn: Warn) -> tuple[pd.DataFrame, bool]:
    """One table with whole numbers under ``successes`` and ``episodes``, and whether each row is a single trial."""
    shaped = {name: _in_long_form(table, warn) for name, table in tables.items()}
    kinds = {name: _kind(table) for name, table in shaped.items()}
    # Beside the trials, a worksheet of counts would be their summary.
    kind = next((each for each in ("trials", "counts") if each in kinds.values()), None)
    if kind is None:
        raise InputError("expected a header with a column such as success or successes, but found no successes.")
    if others := [name for name in kinds if kinds[name] != kind]:
        warn(f"the {kind} are read, and not the worksheet {listed(others)}.")
    read = {
        name: (_trials if kind == "trials" else _counts)(_filled_down(table), warn)
        for name, table in shaped.items()
        if kinds[name] == kind
    }
    if len(read) > 1 and (unnamed := [name for name in read if not {*MODEL_COLUMNS, "step"} & {*read[name]}]):
        warn(f"each worksheet is read as a checkpoint of its name: {listed(unnamed)}.")
        read |= {name: read[name].assign(checkpoint=name) for name in unnamed}
    table = pd.concat(read.values()).fillna("")
    for column in {*LABELS, "start"} & {*table}:  # one spelling for each name
        keys = table[column].map(name_key)
        table[column] = table[column].groupby(keys).transform("first").mask(keys == REFERENCE, REFERENCE)
    return table, kind == "trials"


def _kind(table: pd.DataFrame) -> str | None:
    if {*SUCCESS_COLUMNS} & {*table} and "episodes" in table:
        return "counts"
    return "trials" if {*SUCCESS_COLUMNS, "outcome"} & {*table} else None


def _outcomes(cells: pd.Series) -> pd.Series:
    """1 for a success, 0 for a failure, and -1 for any other cell."""
    won, lost = (cells.str.fullmatch(_OUTCOMES[value], case=False).astype(int) for value in (1, 0))
    return 2 * won + lost - 1


def _in_long_form(table: pd.DataFrame, warn: Warn) -> pd.DataFrame:
    """Split cells such as ``7/10`` into two columns, and give each trial a row where each checkpoint has a column."""
    if {"episodes", "trial"}.isdisjoint(table):
        for column in (name for name in ("successes", "success", "outcome") if name in table):
            parts = table[column].str.extract(r"^(\d+) ?(?:/|of|out of) ?(\d+)(?: \(.*%\))?$")
            if parts[0].notna().any() and (_outcomes(table[column]) < 0).all():
                return table.drop(columns=column).assign(
                    successes=parts[0].fillna(table[column]), episodes=parts[1].fillna("")
                )
    if _kind(table) or {*MODEL_COLUMNS} & {*table} or {"trial", "start"}.isdisjoint(table):
        return table
    shared = [name for name in ("trial", "start", "condition", "task") if name in table]
    filled = {name: cells[cells != ""] for name, cells in table.drop(columns=shared).items()}
    names = [name for name, cells in filled.items() if (_outcomes(cells) >= 0).mean() > 0.5]
    if not names:
        return table
    warn(f"each of the columns {listed(names)} is read as one checkpoint's trials.")
    return pd.concat(
        table[shared].assign(checkpoint=name, success=table[name]).rename(index=f"{{}}, column {at + 1}".format)
        for at, name in enumerate(table)
        if name in names
    )


def _filled_down(table: pd.DataFrame) -> pd.DataFrame:
    """Repeat each name in the blanks below it, which is how merged cells are saved."""
    names = table[[name for name in (*LABELS, "start") if name in table]]
    is_comment = names.map(lambda cell: cell.startswith("# "))
    return table.assign(**names.mask((names == "") | is_comment).ffill().fillna("").mask(is_comment, names))


def _trials(table: pd.DataFrame, warn: Warn) -> pd.DataFrame:
    column = next(name for name in ("success", "successes", "outcome", *SUCCESS_COLUMNS) if name in table)
    if column not in ("success", "outcome") and ("rate" in column or "trial" not in table):
        raise InputError(f"expected the number of trials beside {column}, but found no episodes.")
    table = _without_totals(table, warn)
    if "trial" in table:  # a sum below the trials has no number
        is_unread = (_outcomes(table[column]) < 0) & (table[column] != "")
        table = without(table, is_unread & ~table["trial"].str.contains(r"\d"), "a total", warn)
    outcomes, is_open = _outcomes(table[column]), table[column].str.fullmatch(_NO_RESULT, case=False)
    for _, row in table[(outcomes < 0) & ~is_open][:1].iterrows():
        raise refusal(
            row,
            f"{column} is {row[column][:40]!r}. Expected 1 or 0, yes or no, TRUE or FALSE for one trial. A partial "
            "score needs a column of its own, and counts need a column named trials.",
        )
    if not (outcomes == 0).any() and (table[column] == "").any() and len(table[~is_open]):
        raise refusal(
            table[table[column] == ""].iloc[0],
            f"{column} is empty, and no trial is marked as a failure. Write 0 for each, or remove trials not yet run.",
        )
    table = without(table, is_open, "a trial without a result", warn)
    return table.drop(columns=column).assign(successes=outcomes[~is_open], episodes=1)


def _counts(table: pd.DataFrame, warn: Warn) -> pd.DataFrame:
    numbers = table[[name for name in ("seed", "episodes", *SUCCESS_COLUMNS) if name in table]]
    has_numbers = numbers.map(lambda cell: bool(re.match(r"[+.]?\d", cell))).any(axis=1)
    firsts = table.mask(table == "").bfill(axis=1).iloc[:, 0].astype(str)
    is_comment = firsts.str.startswith("#") & (firsts != table.get("condition", ""))
    table = _without_totals(without(table, ~has_numbers | is_comment, "a remark", warn), warn)
    tallies = pd.DataFrame(read_tallies(table, warn), table.index, ["successes", "episodes"])
    return table.drop(columns=[*SUCCESS_COLUMNS, "episodes"], errors="ignore").join(tallies)


def _without_totals(table: pd.DataFrame, warn: Warn) -> pd.DataFrame:
    """Leave out the rows that sum or average others."""
    names = [name for name in ("seed", "trial", "start", *LABELS) if name in table]
    lacks_seed = table["seed"] == "" if "seed" in table else False
    is_total, is_first = pd.Series(False, table.index), pd.Series(True, table.index)
    for column, cells in table.items():
        # A setting, as in loss=total, is one word.
        words = cells.str.casefold().str.replace(r"\(.*", "", regex=True).str.findall(r"(?:[^\W_]|=)+").map(" ".join)
        found = words.map(lambda each, column=column: _is_summary(each, column)).astype(bool)
        found |= (words == "all") & lacks_seed
        if not found.all():  # where every row has the word, as in a task column of "all", there are no others to sum
            is_total |= found & (is_first | (column in names))
        is_first &= cells == ""
    if "episodes" in table:
        is_total |= table.index.isin(_sums(table[~is_total], names))
    return without(table, is_total, "a total", warn)


def _is_summary(words: str, column: str) -> bool:
    if words == "all":  # a condition may make all changes at once, and a model may be trained on all tasks
        return column in ("seed", "task", "trial", "start")
    if column == "task" and re.fullmatch(r"(average|avg|mean) sr|\w+ (average|avg|mean)", words):
        return True
    return bool(_SUMMARY.fullmatch(words)) or (column == "seed" and words in _STATISTICS)


def _sums(table: pd.DataFrame, names: list[str]) -> list[str]:
    """The rows whose counts are those of the others together: a last task or named seed, or a condition such as all."""
    counted = [name for name in ("successes", "success") if name in table][:1]
    numbers, found = table[["episodes", *counted]].apply(pd.to_numeric, errors="coerce"), []
    for column in {"task", "seed", "condition"} & {*names} if len(table) > 2 else ():
        groups = numbers.groupby([" ".join(cells) for cells in table[names].drop(columns=column).to_numpy()])
        is_half = 2 * numbers == groups.transform("sum")
        if column == "condition":
            is_sum = is_half["episodes"] & table[column].map(name_key).isin(["all", "combined", "pooled"])
        else:
            is_last = groups.cumcount(ascending=False) == 0
            is_sum = is_half.all(axis=1) & bool(counted) & is_last & ~table[column].str.isdecimal()
        found += [*table.index[is_sum & (groups["episodes"].transform("size") > 2)]]
    return found
