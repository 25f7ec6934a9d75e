"""Keeps the rows of a table that hold results, and gives each its successes and episodes."""

import re

import pandas as pd

from lightning_vla_eval.analysis.success import name_key
from lightning_vla_eval.records import REFERENCE
from lightning_vla_eval.report.sheet import MODEL_COLUMNS, SUCCESS_COLUMNS, Warn, refusal, without
from lightning_vla_eval.report.sheet_layouts import NO_RESULT, in_long_form, outcomes
from lightning_vla_eval.report.sheet_numbers import read_tallies

LABELS = (*MODEL_COLUMNS, "condition", "task")
_SUMMARY_WORD = "(total|subtotal|sum|overall|mean|average|avg)s?"
_SUMMARY = re.compile(
    rf"(grand )?{_SUMMARY_WORD}( ({_SUMMARY_WORD}|success|rate|std|of|over|across|all|\d+|conditions|tasks|seeds))*"
    r"|.* (total|subtotal|overall)|all (conditions|tasks|seeds)|success rate"
)
_STATISTICS = ("std", "sd", "stdev", "std dev", "stderr", "se", "sem", "median", "min", "max")


def result_rows(tables: dict[str, pd.DataFrame], warn: Warn) -> tuple[pd.DataFrame, bool]:
    """One table with whole numbers under ``successes`` and ``episodes``, and whether each row is a single trial."""
    parts, kind = in_long_form(tables, warn)
    table = pd.concat(_trials(part, warn) if kind == "trials" else _counts(_filled_down(part), warn) for part in parts)
    table = table.fillna("")
    for column in {*LABELS, "start"} & {*table}:  # one spelling for each name
        keys = table[column].map(name_key)
        table[column] = table[column].groupby(keys).transform("first").mask(keys == REFERENCE, REFERENCE)
    return table, kind == "trials"


def _filled_down(table: pd.DataFrame) -> pd.DataFrame:
    """Repeat each name in the blanks below it, which is how merged cells are saved."""
    names = table[[name for name in (*LABELS, "start") if name in table]]
    is_comment = names.map(lambda cell: cell.startswith("# "))
    return table.assign(**names.mask((names == "") | is_comment).ffill().fillna("").mask(is_comment, names))


def _trials(table: pd.DataFrame, warn: Warn) -> pd.DataFrame:
    column = next(name for name in ("success", "successes", "outcome") if name in table)
    table = without(table, _is_below_the_trials(table, column), "a total or an unused row", warn)
    table = _without_totals(_filled_down(table), warn)
    if "trial" in table:  # a sum between the trials has no number
        is_unread = (outcomes(table[column]) < 0) & (table[column] != "")
        table = without(table, is_unread & ~table["trial"].str.contains(r"\d"), "a total", warn)
    ends, is_open = outcomes(table[column]), table[column].str.fullmatch(NO_RESULT, case=False)
    for _, row in table[(ends < 0) & ~is_open][:1].iterrows():
        raise refusal(
            row,
            f"{column} is {row[column][:40]!r}. Expected 1 or 0, yes or no, TRUE or FALSE for one trial. A partial "
            "score needs a column of its own, and counts need a column named trials.",
        )
    for _, own in ends.groupby([" ".join(cells) for cells in table.filter(MODEL_COLUMNS).to_numpy()]):
        # Blanks between the successes of a checkpoint that never fails are likely to be its failures.
        is_between = (own == 1)[::-1].cummax()[::-1] | (
            (own == 1).any() and not (ends == 0).any() and len(own) < len(ends)
        )
        is_blank = table.loc[own.index, column].str.fullmatch(r"\W*") & (own < 0) & is_between
        if is_blank.any() and not (own == 0).any():
            raise refusal(
                table.loc[is_blank.idxmax()],
                f"{column} is empty, and no trial is marked as a failure. Write 0 for each, or void for one that does "
                "not count.",
            )
    table = without(table, is_open, "a trial without a result", warn)
    return table.drop(columns=[column, "episodes"], errors="ignore").assign(successes=ends[~is_open], episodes=1)


def _is_below_the_trials(table: pd.DataFrame, column: str) -> pd.Series:
    """The last rows, where they lack a name or a number that all above them have: sums, or boxes not yet ticked."""
    found, is_bare = pd.Series(False, table.index), (table.drop(columns=column) == "").all(axis=1)
    for name, cells in table.filter([*MODEL_COLUMNS, "step", "trial", "start"]).items():
        is_blank = cells == ""
        is_last = is_blank[::-1].cummin()[::-1]
        if is_last.equals(is_blank) and (written := cells[~is_blank]).size > 2:
            # One name above blanks is a merged cell, and a trial whose number was forgotten still names its checkpoint.
            found |= is_last & (written.duplicated().any() if name in (*MODEL_COLUMNS, "step") else is_bare)
    return found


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
        if (
            column in MODEL_COLUMNS and "episodes" not in table
        ):  # averaged weights have many trials, and a total one row
            found &= words.map(words.value_counts()) < 3
        if not found.all():  # where every row has the word, as in a task column of "all", there are no others to sum
            is_total |= found & (is_first | (column in names))
        is_first &= cells == ""
    if "episodes" in table and "trial" not in table:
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
