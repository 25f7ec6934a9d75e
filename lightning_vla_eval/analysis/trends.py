"""Finds trends in a run's held-out curves that make one of them mislead."""

import re
from collections.abc import Sequence

import numpy as np
from scipy.stats import kendalltau

from lightning_vla_eval.records import HeldOutScores

_ENERGY, _ROBUST = "val/energy_score", "val/robust_action_error"
#: The way that each curve goes in a contraction.
_DIRECTIONS = {_ENERGY: 1, "val/action_mse": -1, "val/sample_spread": -1}
_LEAST_POINTS = 5
_LEAST_CHANGE = 0.02
_LEAST_CHANGE_IN_JITTERS = 3.5
_TREND_LEVEL = 0.01


def parting(monitor: str, history: Sequence[HeldOutScores]) -> str | None:
    """A warning where the monitored key is an energy score, and the robust action error disagrees with it.

    That is where, at the last two passes, the energy score is 2% above its lowest value and the robust action error 2%
    below what it was then.
    """
    if not (parts := re.fullmatch(r"(.*?)(val/energy_score(?:_executed)?(/.*)?)", monitor)):
        return None
    history, keys = sorted(history, key=lambda record: record.step), (parts[2], _ROBUST + (parts[3] or ""))
    values = np.array([[record.scores.get(key, np.nan) for key in keys] for record in history])
    usable = np.min(values, axis=1) > 0
    if not usable[-1]:
        return None
    start = int(np.where(usable, values[:, 0], np.inf).argmin())
    energy, robust = (values[-2:] / values[start] - 1).T
    if not (energy.min() >= _LEAST_CHANGE and robust.max() <= -_LEAST_CHANGE):
        return None
    return (
        f"This run keeps its checkpoint by {monitor}, which has risen {energy[-1]:.0%} since step "
        f"{history[start].step}, while the robust action error has fallen {-robust[-1]:.0%}. The policy is narrowing "
        "on to demonstrated actions: its distribution gets worse, but it tends to succeed more often. To choose "
        f"a checkpoint for the robot, monitor {parts[1]}{keys[1]}, and keep the later ones."
    )


def contraction(history: Sequence[HeldOutScores]) -> str | None:
    """A warning where a policy's samples are collapsing towards their mean, or else None.

    That is where action MSE is still falling while the energy score rises and the spread shrinks. ``history`` is one
    run's. Since the lowest energy score, over five passes or more, each of the three curves must show a steady trend
    that is large beside its own jitter.
    """
    ordered = sorted(history, key=lambda record: record.step)
    # With several validation loaders, each key ends in its loader's name.
    endings = {key.removeprefix(_ENERGY) for record in ordered for key in record.scores if key.startswith(_ENERGY)}
    return next(filter(None, (_in_loader(ordered, ending) for ending in sorted(endings))), None)


def _in_loader(history: Sequence[HeldOutScores], ending: str) -> str | None:
    """The warning of :func:`contraction` for the loader whose keys end in ``ending``."""
    values = np.array([[record.scores.get(key + ending, np.nan) for key in _DIRECTIONS] for record in history])
    usable = np.isfinite(values).all(axis=1)
    steps, values = np.array([record.step for record in history])[usable], values[usable]
    if len(steps) < _LEAST_POINTS or not usable[-1]:
        return None
    start = int(values[:, 0].argmin())
    if len(steps) - start < _LEAST_POINTS or (values[start] <= 0).any():
        return None
    relative = values / values[start]
    if not all(_rises(sign * curve, start) for sign, curve in zip(_DIRECTIONS.values(), relative.T, strict=True)):
        return None
    energy, mse, spread = abs(relative[-1] - 1)
    return (
        f"Contraction{' in ' + ending[1:] if ending else ''}: from step {steps[start]} to step {steps[-1]} action MSE "
        f"fell {mse:.0%} while the energy score rose {energy:.0%} and the sample spread shrank {spread:.0%}, so the "
        "policy is narrowing, and a lower MSE need not mean a better one."
    )


def _rises(curve: np.ndarray, start: int) -> bool:
    """Whether a curve rises from index ``start`` on, significantly and by more than its jitter."""
    since = curve[start:]
    # Second differences cancel a trend. For Gaussian noise, their median size is 1.65 standard deviations.
    jitter = np.median(abs(np.diff(curve, 2))) / 1.65
    # Medians at both ends, since the start was picked for being extreme.
    if np.median(since[-3:]) - np.median(since[:3]) < max(_LEAST_CHANGE, _LEAST_CHANGE_IN_JITTERS * jitter):
        return False
    # A stricter level for a longer run, which is tested more often and has more possible starts.
    level = _TREND_LEVEL * (_LEAST_POINTS / len(curve)) ** 2
    is_steady = kendalltau(range(len(since)), since, alternative="greater").pvalue < level
    return bool(is_steady and since[-1] >= np.median(since))
