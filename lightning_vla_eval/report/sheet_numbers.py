"""Reads a sheet's successes, which may be written as counts, percentages or fractions."""

import re
from collections.abc import Sequence
from decimal import Decimal

import pandas as pd

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.report.sheet import SUCCESS_COLUMNS, Warn, refusal

#: Successes and episodes.
Tally = tuple[int, int]


def read_tallies(table: pd.DataFrame, warn: Warn) -> list[Tally]:
    """Each row's successes and episodes, under the one reading of the success column that fits every row."""
    rows = [row for _, row in table.iterrows()]
    column, *others = (name for name in SUCCESS_COLUMNS if name in table)
    # Beside another column, a bare "rate" may as well be a control rate or a learning rate.
    checks = [name for name in others if name != "rate"]
    readings: dict[int | None, list[Tally]] = {}
    causes = []
    for unit in _units(rows, column):
        try:
            readings[unit] = [_tally(row, column, unit, checks) for row in rows]
        except InputError as error:
            causes.append(str(error))
    if not readings:
        raise InputError(" Read the other way: ".join(dict.fromkeys(causes)))
    (unit, tallies), *rivals = readings.items()
    for _, rival in rivals:
        for row, (successes, count), (other, _) in zip(rows, tallies, rival, strict=True):
            if successes != other:
                raise refusal(
                    row,
                    f"a success of {row[column]} may be {successes} or {other} of the {count} episodes. Name the "
                    "column successes if it holds counts, or else success_rate, and give percentages their % sign.",
                )
    if unit is not None:
        kind = "percentages" if unit == 100 else "fractions"
        warn(f"{column} is read as {kind}, and each as the nearest whole number of episodes.")
    return tallies


def _units(rows: Sequence[pd.Series], column: str) -> list[int | None]:
    """What a column may hold where every episode succeeds: 100, 1, or None for the count of episodes."""
    if column == "successes":
        return [None]
    bare = {rate: row for row in rows if "%" not in row[column] and (rate := _number(row[column]))}
    if not any("%" in row[column] for row in rows):
        whole = 100 if max(bare, default=0) > 1 else 1
        readings: dict[str, list[int | None]] = {"success": [None, whole], "success_percent": [100, whole]}
        return readings.get(column, [whole])
    if column != "success_percent" and (row := next(iter(bare.values()), None)) is not None:
        raise refusal(row, f"{column} is {row[column]}, but has a % sign in other rows. Write them all alike.")
    return [100]


def _tally(row: pd.Series, column: str, unit: int | None, checks: Sequence[str]) -> Tally:
    episodes = _count(row, "episodes")
    successes = _count(row, column) if unit is None else _from_rate(row, column, unit, episodes)
    if not episodes or successes > episodes:
        raise refusal(row, f"there are {successes} successes in {episodes} episodes, which gives no rate.")
    for name in checks:
        rate, wholes = _number(row[name]), (100,) if "%" in row[name] else (1, 100)
        if rate is not None and all(_digits_off(rate, whole, successes, episodes) >= 1 for whole in wholes):
            raise refusal(
                row,
                f"{name} is {row[name]}, but {successes} of {episodes} is {successes / episodes:.1%}. "
                "Correct one, or rename a column that means something else.",
            )
    return successes, episodes


def _from_rate(row: pd.Series, column: str, whole: int, episodes: int) -> int:
    rate = _number(row[column])
    if rate is None or rate > whole:
        raise refusal(row, f"{column} must be a percentage or a fraction, got {row[column][:40]!r}.")
    successes = round(rate / whole * episodes)
    if episodes and _digits_off(rate, whole, successes, episodes) > 0.5:
        raise refusal(
            row,
            f"no whole number of {episodes} episodes gives {rate}{'%' if whole == 100 else ''}. "
            "If that is a mean over seeds or tasks, give each its own row.",
        )
    return successes


def _digits_off(rate: Decimal, whole: int, successes: int, episodes: int) -> Decimal:
    """How far a written rate lies from a count's, in units of its last digit. A fraction has at least one decimal."""
    # Programs print all the digits of a float, of which only the first few are sure.
    digit = max(Decimal(10) ** int(rate.as_tuple().exponent), Decimal(whole) / 10**6)
    return abs(Decimal(successes * whole) / episodes - rate) / min(digit, Decimal(whole) / 10)


def _number(cell: str) -> Decimal | None:
    found = re.fullmatch(r"(\d{1,9}|\d{0,9}[.,]\d{1,30})([eE][+-]?\d\d?)? ?%?", cell)
    return Decimal(found[1].replace(",", ".") + (found[2] or "")) if found else None


def _count(row: pd.Series, column: str) -> int:
    cell = row[column]
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
        raise refusal(row, f"{column} is {cell!r}, which may be {cell[:-4]} or {cell[:-4]}000. Write the digits alone.")
    if whole := re.fullmatch(r"\+?(\d{1,9})(?:[.,]0*)?", cell):
        return int(whole[1])
    if re.fullmatch(r"[1-9]\d{0,2}(?:[,. '\u2019]\d{3}){1,2}", cell):
        return int(re.sub(r"\D", "", cell))
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?[0-8]", cell) and float(cell).is_integer():
        return int(float(cell))
    remedy = " A column of rates is named success_rate." if column == "successes" and _number(cell) else ""
    raise refusal(row, f"{column} must be a whole number of episodes, below a billion, got {cell[:40]!r}.{remedy}")
