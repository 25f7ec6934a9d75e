"""Where along a graded condition success has fallen by a given amount."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.gaps import Contrast


@dataclass(frozen=True)
class CriticalValue:
    """The first fall on one side of the reference.

    Attributes:
        value: where the mean gap first reaches the drop, by linear interpolation.
        nearest, farthest: its 95% interval: where each end of the gaps' intervals does.
        limit: the last value that was played on this side. Whatever lies beyond it is None.
    """

    value: float | None
    nearest: float | None
    farthest: float | None
    limit: float


def critical_values(reference: float, gaps: Mapping[float, Contrast], drop: float = 0.2) -> list[CriticalValue]:
    """One for the values below the reference's, if there are any, and one for those above it.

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
    if not 0 < drop < 1:
        raise InputError(f"drop must lie between 0 and 1, such as 0.2 for 20 points, got {drop!r}.")


def _first_fall(reference: float, curve: Sequence[tuple[float, float]], drop: float) -> float | None:
    before, gap_before = reference, 0.0
    for value, gap in curve:
        if gap <= -drop + 1e-12:  # a mean of exactly 20 points may round to just under it
            return before + (value - before) * min(1.0, (gap_before + drop) / (gap_before - gap))
        before, gap_before = value, gap
    return None
