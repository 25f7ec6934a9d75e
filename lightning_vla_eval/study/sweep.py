"""Sweeps one numeric field of a suite's conditions, and finds the value at which success has fallen too far."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.gaps import Contrast
from lightning_vla_eval.analysis.summary import ConditionSummary
from lightning_vla_eval.sim import IN_DISTRIBUTION, Condition, Suite


@dataclass(frozen=True)
class CriticalValue:
    """The value of a swept field at which success has first fallen by a given drop, on one side of the reference.

    Attributes:
        value: where the mean gap first reaches the drop, by linear interpolation.
        nearest, farthest: its 95% interval: where the lower and the upper ends of the gaps' intervals reach the drop.
        limit: the last value that was played on this side. Each of the other three is None if it lies beyond.
    """

    value: float | None
    nearest: float | None
    farthest: float | None
    limit: float


@dataclass(frozen=True)
class Sweep:
    """A series of conditions: a suite's reference, with one numeric field set to each of several values.

    Each is named ``<field>_<value>``, and its axis is the field's name.

    Args:
        field: a numeric field of the suite's conditions, such as the tabletop's ``camera_jitter``; or on any
            suite ``latency``, in control steps.
        values: finite, and in the field's units. The reference's own value is skipped.

    Example:
        >>> from lightning_vla_eval.suites import Tabletop
        >>> [condition.name for condition in Sweep("pusher_speed", [0.1, 0.3]).on(Tabletop()).conditions]
        ['in_distribution', 'pusher_speed_0.1', 'pusher_speed_0.3']
    """

    field: str
    values: Sequence[float]

    def __post_init__(self) -> None:
        if not self.values or not all(map(math.isfinite, self.values)):
            raise InputError(f"A sweep needs finite values for {self.field}, got {list(self.values)}.")

    @classmethod
    def parse(cls, text: str) -> "Sweep":
        """Read a sweep in the command line's form, ``FIELD=VALUE,VALUE``.

        Example:
            >>> Sweep.parse("camera_jitter=0.01,0.02")
            Sweep(field='camera_jitter', values=[0.01, 0.02])
        """
        field, _, values = text.partition("=")
        try:
            return cls(field.strip(), [float(value) for value in values.split(",")])
        except ValueError:
            raise InputError(f"Expected a field and numbers, as in camera_jitter=0.01,0.02, got {text!r}.") from None

    def on(self, suite: Suite) -> Suite:
        """A copy of the suite whose conditions are its reference and this sweep."""
        swept = copy.copy(suite)
        swept.conditions = [_reference(suite), *self._conditions(suite).values()]
        return swept

    def critical(self, suite: Suite, rows: Sequence[ConditionSummary], drop: float = 0.2) -> list[CriticalValue]:
        """Find the values at which the success rate has fallen by ``drop``.

        Args:
            suite: the suite that was swept.
            rows: the table of its results, with a row for each of the sweep's conditions.
            drop: the fall that counts as critical, between 0 and 1.

        Returns:
            A critical value for each side of the reference that was played, the lower first.
        """
        gaps = {row.condition: row.contrast for row in rows}
        curve = {value: gaps[condition.name] for value, condition in self._conditions(suite).items()}
        return critical_values(getattr(_reference(suite), self._attribute(suite)), curve, drop)

    def is_latency(self, suite: Suite) -> bool:
        """Whether it sweeps the policy's latency, as ``latency`` does unless the conditions have such a field."""
        return self.field == "latency" and not hasattr(_reference(suite), "latency")

    def _attribute(self, suite: Suite) -> str:
        return "policy_latency" if self.is_latency(suite) else self.field

    def _conditions(self, suite: Suite) -> dict[float, Condition]:
        reference = _reference(suite)
        settings = {entry.name: getattr(reference, entry.name) for entry in fields(reference)}
        numeric = [name for name, value in settings.items() if type(value) in (int, float)]
        if (attribute := self._attribute(suite)) not in numeric:
            raise InputError(
                f"The conditions of {suite.name} have no numeric field {self.field!r}. "
                f"They have: {', '.join(name.replace('policy_latency', 'latency') for name in numeric)}."
            )
        usual = settings[attribute]
        # A count stays a whole number.
        values = [int(value) if type(usual) is int and value == int(value) else value for value in self.values]
        if set(values) == {usual}:
            raise InputError(f"{self.field} is {usual} in the reference already. Give other values.")
        return {value: self._condition(reference, attribute, value) for value in sorted(set(values) - {usual})}

    def _condition(self, reference: Condition, attribute: str, value: float) -> Condition:
        name = f"{self.field}_{np.format_float_positional(value, trim='-')}"
        changes: dict = {"name": name, "axis": self.field, attribute: value}
        return replace(reference, **changes)


def critical_values(reference: float, gaps: Mapping[float, Contrast], drop: float = 0.2) -> list[CriticalValue]:
    """The critical value below the reference's value and the one above it, for each side that has gaps.

    Args:
        reference: the swept quantity in the reference condition.
        gaps: at each other value, the seed-matched gap from the reference. One that is unknown is passed over.
        drop: the fall in the success rate that counts as critical.

    Example:
        >>> gaps = {1.0: Contrast([], -0.1, -0.2, 0.0), 2.0: Contrast([], -0.3, -0.45, -0.15)}
        >>> critical_values(0.0, gaps)
        [CriticalValue(value=1.5, nearest=1.0, farthest=None, limit=2.0)]
    """
    check_drop(drop)
    known = sorted((value for value in gaps if gaps[value].gap is not None), key=lambda value: abs(value - reference))
    found = []
    for side in ([value for value in known if value < reference], [value for value in known if value > reference]):
        if side:
            curves = ([(value, getattr(gaps[value], end)) for value in side] for end in ("gap", "low", "high"))
            value, nearest, farthest = (_first_fall(reference, curve, drop) for curve in curves)
            found.append(CriticalValue(value, nearest, farthest, side[-1]))
    return found


def check_drop(drop: float) -> None:
    """Refuse a drop in the success rate that does not lie between 0 and 1."""
    if not 0 < drop < 1:
        raise InputError(f"drop must lie between 0 and 1, such as 0.2 for 20 points, got {drop!r}.")


def _first_fall(reference: float, curve: Sequence[tuple[float, float]], drop: float) -> float | None:
    """Where the line through the curve's ``(value, gap)`` points first reaches ``-drop``, or None."""
    before, gap_before = reference, 0.0
    for value, gap in curve:
        if gap <= -drop + 1e-12:  # a mean of exactly 20 points may round to just under it
            return before + (value - before) * min(1.0, (gap_before + drop) / (gap_before - gap))
        before, gap_before = value, gap
    return None


def _reference(suite: Suite) -> Condition:
    return next(condition for condition in suite.conditions if condition.name == IN_DISTRIBUTION.name)
