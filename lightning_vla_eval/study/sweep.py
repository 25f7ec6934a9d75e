"""Turns any numeric field of a suite's conditions into a graded condition."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.summary import ConditionSummary
from lightning_vla_eval.analysis.sweep import CriticalValue, critical_values
from lightning_vla_eval.sim import IN_DISTRIBUTION, Condition, Suite


@dataclass(frozen=True)
class Sweep:
    """The reference condition, with ``field`` set to each of ``values`` in turn. The field's name is the axis."""

    field: str
    values: Sequence[float]

    def __post_init__(self) -> None:
        if not self.values or not all(map(math.isfinite, self.values)):
            raise InputError(f"A sweep needs finite values for {self.field}, got {list(self.values)}.")

    @classmethod
    def parse(cls, text: str) -> "Sweep":
        """Read a sweep from the command line.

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
        """Where success has fallen by ``drop``, from the table of the swept suite's results."""
        gaps = {row.condition: row.contrast for row in rows}
        curve = {value: gaps[condition.name] for value, condition in self._conditions(suite).items()}
        return critical_values(getattr(_reference(suite), self.field), curve, drop)

    def _conditions(self, suite: Suite) -> dict[float, Condition]:
        reference = _reference(suite)
        settings = {entry.name: getattr(reference, entry.name) for entry in fields(reference)}
        numeric = [name for name, value in settings.items() if type(value) in (int, float)]
        if self.field not in numeric:
            raise InputError(
                f"The conditions of {suite.name} have no numeric field {self.field!r}. "
                f"They have: {', '.join(numeric) or 'none'}."
            )
        usual = settings[self.field]
        # A count stays a whole number.
        values = [int(value) if type(usual) is int and value == int(value) else value for value in self.values]
        if set(values) == {usual}:
            raise InputError(f"{self.field} is {usual} in the reference already. Give other values.")
        return {value: self._condition(reference, value) for value in sorted(set(values) - {usual})}

    def _condition(self, reference: Condition, value: float) -> Condition:
        name = f"{self.field}_{np.format_float_positional(value, trim='-')}"
        changes: dict = {"name": name, "axis": self.field, self.field: value}
        return replace(reference, **changes)


def _reference(suite: Suite) -> Condition:
    return next(condition for condition in suite.conditions if condition.name == IN_DISTRIBUTION.name)
