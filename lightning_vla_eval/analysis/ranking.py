"""Ranks checkpoints by their held-out scores, with paired intervals, and says which the data cannot separate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from lightning_vla_eval.records import HeldOutDetail, HeldOutScores

#: The score that ranks.
ROBUST = "robust_action_error"
_COMPARED = (ROBUST, "energy_score", "action_mse", "velocity_loss")


@dataclass(frozen=True)
class Excess:
    """A score, and by what share it exceeds the best checkpoint's, with an interval. What is unknown is None."""

    value: float | None
    excess: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Standing:
    """One checkpoint's place in a ranking.

    Attributes:
        index: among the records that were ranked.
        scores: by name, such as ``"energy_score"``.
        is_shortlisted: whether the data leaves it possible that its robust action error is the lowest.
    """

    index: int
    step: int
    scores: dict[str, Excess]
    is_shortlisted: bool


@dataclass(frozen=True)
class Ranking:
    """Checkpoints from the best to the worst, on one loader.

    Attributes:
        episodes: how many the intervals rest on. Without intervals it is 0, and every finite score is shortlisted.
    """

    standings: list[Standing]
    episodes: int

    @property
    def shortlist(self) -> list[Standing]:
        """Those that the data cannot separate from the best, which comes first. Empty where all have diverged."""
        return [each for each in self.standings if each.is_shortlisted]


def score_key(name: str, loader: str) -> str:
    """The key of one of the main scores, for the loader of this name."""
    return f"val/{name}/{loader}" if loader else f"val/{name}"


def rank_checkpoints(records: Sequence[HeldOutScores], loader: str = "") -> Ranking:
    """Rank passes over the same examples by their robust action error. A tie goes to the later, and NaN comes last.

    The intervals are clustered by episode, and hold for all the checkpoints at once, at 95%.
    """
    values = {
        name: np.array([record.scores.get(score_key(name, loader), math.nan) for record in records])
        for name in _COMPARED
    }
    order = sorted(
        range(len(records)), key=lambda at: (np.nan_to_num(values[ROBUST][at], nan=np.inf), -records[at].step)
    )
    details = [record.by_loader.get(loader, HeldOutDetail()) for record in records]
    best, standings = order[0], []
    for at in order:
        scores = {
            name: _excess(name, column[at], column[best], details[at], details[best], len(records))
            for name, column in values.items()
            if np.isfinite(column).any() or name == ROBUST
        }
        own = scores[ROBUST]
        is_worse = (own.low or 0) > 0 or (values[ROBUST][best] == 0 and bool(own.value))
        standings.append(Standing(at, records[at].step, scores, own.value is not None and not is_worse))
    return Ranking(standings, len(details[best].counts) if ROBUST in details[best].by_episode else 0)


def _excess(name: str, value: float, best: float, own: HeldOutDetail, theirs: HeldOutDetail, count: int) -> Excess:
    if not (0 < value < math.inf and 0 < best < math.inf):
        return Excess(float(value) if math.isfinite(value) else None)
    ratio = float(value / best)
    if own.examples != theirs.examples or name not in own.by_episode.keys() & theirs.by_episode.keys():
        return Excess(float(value), ratio - 1)
    # Each side is relative to its own mean, so that an episode which is hard for both cancels.
    changes = np.array(own.by_episode[name], float) / value - np.array(theirs.by_episode[name], float) / best
    error, episodes = standard_error(changes * own.counts, np.array(own.counts)), len(own.counts)
    # The best was picked from all, so each of the others gets a share of the 5%.
    reach = min(float(stdtrit(episodes - 1, 1 - 0.025 / max(count - 1, 1))) * error, 50)
    return Excess(float(value), ratio - 1, ratio * math.exp(-reach) - 1, ratio * math.exp(reach) - 1)


def standard_error(totals: np.ndarray, counts: np.ndarray) -> float:
    """Of a mean over examples, where each episode is one cluster: its frames are far from independent."""
    number, residuals = np.count_nonzero(counts), totals - counts * totals.sum() / counts.sum()
    return float(np.sqrt(number / (number - 1) * np.square(residuals).sum()) / counts.sum())
