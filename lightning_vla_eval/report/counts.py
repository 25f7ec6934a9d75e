"""Sorts a table's results by model, condition and training seed, and refuses what may not be pooled."""

import re
import warnings
from pathlib import Path

import pandas as pd

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import UNKNOWN_SEED, Seed, SuccessCounts, listed, name_key
from lightning_vla_eval.records import AXES, REFERENCE
from lightning_vla_eval.report.json_counts import read_json_counts
from lightning_vla_eval.report.sheet import MODEL_COLUMNS, Warn, read_tables, refusal
from lightning_vla_eval.report.sheet_rows import LABELS, result_rows

_CELL = ["condition", "seed", "task", "start"]
_READ = (*LABELS, *_CELL, "axis", "trial", "successes", "episodes")
#: Further columns that may not vary within a model, since its rows would then be of different evaluations.
_NEVER_POOLED = ("step", "split", "protocol")
#: Further columns that show other weights, where they vary.
_OF_WEIGHTS = (
    "step|epoch|iteration|dataset|lr|learning_rate|batch_size|architecture|backbone|agent|algorithm|variant|config|"
    "weights|exp|experiment|((exp|experiment|run|model|policy)_)?version|(exp|experiment|run|model|policy)_(name|id|type|variant)"
)
#: With those, the columns that may describe a condition or a seed, but as often show different evaluations.
_SUSPECT = f"{_OF_WEIGHTS}|suite|task_group|benchmark|env|environment|simulator|robot|max_steps|run|setup|setting"


def read_counts(path: Path, warn: Warn = warnings.warn) -> dict[str, list[SuccessCounts]]:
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
            models = read_json_counts(path, note)
        else:
            models = _models(*result_rows(read_tables(path), note), note)
        if not any(models.values()):
            raise InputError("there are no rows of counts.")
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return models


def _models(table: pd.DataFrame, are_trials: bool, warn: Warn) -> dict[str, list[SuccessCounts]]:
    labels = [name for name in (*LABELS, "seed") if name in table]
    if are_trials and "seed" in table and "start" not in table and table.groupby(labels).size().median() <= 2:
        table = table.rename(columns={"seed": "start"})  # a seed for each trial is its scene's
    table = table.reindex(columns=[*dict.fromkeys([*table, *LABELS, *_CELL, "axis"])], fill_value="")
    for column in labels:
        if (is_blank := table[column] == "").any() and not is_blank.all():
            raise refusal(table[is_blank].iloc[0], f"the {column} is empty.")
    table = table.assign(condition=table["condition"].replace("", REFERENCE), seed=table["seed"].map(_seed))
    found, groups = {}, table.groupby(_model_names(table, are_trials), sort=False)
    if (
        are_trials
        and len(groups) == 1
        and (others := [name for name in table if name not in _READ and _has_few_values(table[name])])
    ):
        warn(f"the trials are read as one checkpoint's. If {' or '.join(others)} tells some apart, name it checkpoint.")
    for name, rows in groups:
        whose = f"for {name}, " if len(groups) > 1 else ""
        try:
            found[name] = _one_model(rows, are_trials, lambda remark, whose=whose: warn(whose + remark))  # type: ignore[misc]
        except InputError as error:
            raise InputError(f"{whose}{error}") from None
    return found


def _seed(cell: str) -> Seed:
    number = re.fullmatch(r"(?:seed[ _]?)?([+-]?\d+)(?:[.,]0+)?(?:E\+00)?", cell, re.IGNORECASE)
    return int(number[1]) if number else cell or UNKNOWN_SEED


def _model_names(table: pd.DataFrame, are_trials: bool) -> pd.Series:
    """Each row's model, named by the columns that tell the models apart."""
    columns = []
    for names in (table[name] for name in MODEL_COLUMNS if (table[name] != "").any()):
        # Names such as act/seed_0.ckpt and act/seed_1.ckpt are of one model.
        masked = names.combine(table["seed"], lambda name, seed: re.sub(_named_seed(seed), r"\1*", name))
        columns.append(masked if masked.nunique() < names.nunique() else names)
    settings = [
        f"{name} " + cells.mask(cells == "").ffill().fillna("")
        for name, cells in table.items()
        if (table["seed"] == UNKNOWN_SEED).all()
        and (_names_weights(table, name, columns) if are_trials else name == "step")
    ]
    shown = [names for names in (*columns, *settings) if names.nunique() > 1] or columns[:1]
    return pd.Series([" / ".join(parts) for parts in zip(*shown, strict=True)] or "", table.index)


def _names_weights(table: pd.DataFrame, column: str, models: list[pd.Series]) -> bool:
    """Whether a further column of single trials tells checkpoints apart."""
    cells, key = table[column], name_key(column)
    if key not in ("step", "steps"):
        return bool(re.fullmatch(_OF_WEIGHTS, key)) or (key == "run" and not models and not cells.str.isdecimal().any())
    if key == "step" and (not models or cells.groupby(models).nunique().max() == 1):
        return True
    # Or else it may be each trial's length, which has many values, or one for all the time-outs.
    lost, won = ({*cells[table["successes"] == outcome]} for outcome in (0, 1))
    return _has_few_values(cells) and not (len(lost) == 1 and lost.isdisjoint(won))


def _has_few_values(cells: pd.Series) -> bool:
    return 1 < cells.nunique() <= len(cells) / 3 and (cells != "").all()


def _named_seed(seed: Seed) -> str:
    return rf"(?i)(seed[ _=-]?){re.escape(str(seed))}(?!\d)"


def _one_model(rows: pd.DataFrame, are_trials: bool, warn: Warn) -> list[SuccessCounts]:
    _check_further_columns(rows, are_trials, warn)
    _check_repeats(rows, are_trials, warn)
    _check_tasks(rows, warn)
    # A blank axis repeats the one above.
    axes = rows["axis"].mask(rows["axis"] == "").ffill().fillna(AXES[0]).groupby(rows["condition"]).transform("first")
    for place, row in rows[(rows["axis"] != "") & (rows["axis"].map(name_key) != axes.map(name_key))][:1].iterrows():
        raise refusal(row, f"{row['condition']} has the axis {row['axis']!r}, but {axes[place]!r} above.")
    # The report's own CSV says how many independent episodes a row's are worth.
    worth = rows.get("effective_episodes", rows["episodes"]).astype(str).str.replace(",", ".")
    rows = rows.assign(axis=axes, worth=pd.to_numeric(worth).fillna(rows["episodes"]).clip(upper=rows["episodes"]))
    counts = []
    for (condition, axis, seed), its in rows.groupby(["condition", "axis", "seed"], sort=False):
        sums = its.groupby(["task", "start"])[["successes", "episodes"]].sum()
        by_start = dict(zip(sums.index, map(tuple, sums.to_numpy().tolist()), strict=True))
        (successes, episodes), worth = sums.sum().tolist(), float(its["worth"].sum())
        counts.append(
            SuccessCounts(condition, axis, _seed(str(seed)), successes, episodes, worth=worth, by_start=by_start)
        )
    return counts


def _check_further_columns(rows: pd.DataFrame, are_trials: bool, warn: Warn) -> None:
    for name, cells in rows.items():
        column, values = name_key(name), cells[cells != ""].drop_duplicates()
        if len(values) > 1 and column in _NEVER_POOLED and not (are_trials and column == "step"):
            raise refusal(
                rows.loc[values.index[1]],
                f"{column} is {values.iloc[1]}, but {values.iloc[0]} above. They are never pooled: keep one, or name "
                "the column model to show each apart.",
            )
        if len(values) > 1 and re.fullmatch(_SUSPECT, column):
            warn(
                f"{column} varies ({listed(sorted(values))}), but the rows are read as one model's, evaluated in one "
                "way. If they are not, name the column model."
            )


def _check_repeats(rows: pd.DataFrame, are_trials: bool, warn: Warn) -> None:
    """Counts are never pooled, and a trial that was pasted twice must not count twice."""
    if not are_trials and len(rows) > 2 and [*rows["episodes"]] == [*range(1, len(rows) + 1)]:
        raise InputError("the episodes count up from 1. If each row is one trial, name that column trial.")
    if are_trials:
        rows = rows[rows["trial"] != ""] if "trial" in rows else rows[:0].assign(trial="")
    identity = [*_CELL, "trial"] if are_trials else _CELL
    for _, row in rows[rows.duplicated(identity)][:1].iterrows():
        earlier = rows[(rows[identity] == row[identity]).all(axis=1)].iloc[0]
        unlike = [name for name in rows if name not in ("episodes", "successes") and row[name] != earlier[name]]
        what = f"{row['condition']} stands twice"
        if are_trials:
            what = f"trial {row['trial']} stands twice"
        elif row["seed"] != UNKNOWN_SEED:
            what = f"seed {row['seed']} stands twice under {row['condition']}"
        if are_trials and unlike:
            warn(f"{what}, in {earlier.name} and {row.name}. They differ in {listed(unlike)}, and both count.")
        elif are_trials:
            raise refusal(row, f"{what}, as in {earlier.name}. Remove one, or give it a number of its own.")
        elif unlike:
            raise refusal(
                row,
                f"{what}, and differs from {earlier.name} in {listed(unlike)}. Rows are never pooled: keep one, or "
                "name the column that tells them apart condition, seed, task or model.",
            )
        else:
            raise refusal(row, f"{what}. Rows are never pooled: keep one, or tell them apart by a seed, task or model.")


def _check_tasks(rows: pd.DataFrame, warn: Warn) -> None:
    """Sums over tasks can be compared only where they are over the same tasks."""
    if len(tasks := rows["task"].unique()) < 2:
        return
    shares = set()
    for (condition, seed), its in rows.groupby(["condition", "seed"], sort=False):
        episodes = its.groupby("task")["episodes"].sum()
        if missing := [task for task in tasks if task not in episodes]:
            where = condition if seed == UNKNOWN_SEED else f"seed {seed} under {condition}"
            raise InputError(
                f"the task varies, and {where} lacks {listed(missing)}. Rates over different tasks cannot be compared: "
                "give each the same tasks, or rename a task column that only describes the rows."
            )
        shares.add(tuple(episodes / episodes.sum()))
    warn(f"the counts are summed over {len(tasks)} tasks: {listed(tasks)}.")
    if len(shares) > 1:
        warn("the tasks' shares of the episodes differ between conditions or seeds, which alone can make a gap.")
