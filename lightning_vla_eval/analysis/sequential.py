"""Compares two policies' trials by a test that stays valid when it is looked at after every trial."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

#: Successes and trials, for each group of trials that are alike.
Groups = Mapping[Hashable, tuple[int, int]]
ERROR_RATE = 0.05
#: Beyond this many further trials of each policy, a number would be of no use.
MOST_FURTHER_TRIALS = 1000
#: The inverse of the prior's variance over the log odds ratio. It makes the bound tightest at 50 to 100 trials of each.
_PRECISION = 0.5


@dataclass(frozen=True)
class Difference:
    """One policy's success rate minus another's, within the groups that both have tried.

    Attributes:
        trials: how many of each policy's trials lie in those groups.
        low, high: a confidence sequence: an interval that holds at every look at once.
        further: about how many more trials of each would settle it if the rates stay as they are. It is 0 where it is
            settled, and None past ``MOST_FURTHER_TRIALS``.
    """

    trials: tuple[int, int]
    gap: float
    low: float
    high: float
    further: int | None

    @property
    def is_settled(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.further == 0


def score_terms(wins: ArrayLike, trials: ArrayLike, other_wins: ArrayLike, other_trials: ArrayLike) -> np.ndarray:
    """For each group, the terms of the Cochran-Mantel-Haenszel statistic.

    They are the first policy's successes beyond its share, their variance, and the weight.
    """
    a, n, b, m = np.broadcast_arrays(*(np.asarray(each, float) for each in (wins, trials, other_wins, other_trials)))
    weight, pooled = n * m / (n + m), (a + b) / (n + m)
    if_equal = weight * pooled * (1 - pooled) * (n + m) / (n + m - 1)
    # Where the sides differ in size and in rate, the pooled rate understates the noise of the smaller side.
    apart = weight**2 * sum((won + 1) * (size - won + 1) / (size + 2) ** 2 / size for won, size in ((a, n), (b, m)))
    return np.stack([a - n * pooled, np.where(n == m, if_equal, np.maximum(if_equal, apart)), weight])


def boundary(variance: ArrayLike, comparisons: int = 1) -> np.ndarray:
    """Robbins's normal mixture boundary: a sum of this variance, and of mean 0, seldom passes it at any time."""
    widened = np.asarray(variance) + _PRECISION
    return np.sqrt(widened * np.log(widened / _PRECISION * (comparisons / ERROR_RATE) ** 2))


def sequential_difference(one: Groups, other: Groups, comparisons: int = 1) -> Difference | None:
    """Compare two policies within each group that both have tried, such as a start. None where there is none.

    Args:
        comparisons: how many pairs of policies share the 5% chance of any wrong verdict.

    Example:
        >>> sequential_difference({"": (19, 20)}, {"": (8, 20)}).is_settled
        True
        >>> sequential_difference({"": (15, 20)}, {"": (10, 20)}).further
        53
    """
    counts = np.array([(*one[key], *other[key]) for key in one if key in other]).reshape(-1, 4)
    if not len(counts := counts[(counts[:, 1] > 0) & (counts[:, 3] > 0)]):
        return None
    excess, variance, weight = score_terms(*counts.T).sum(axis=1).tolist()
    gap, reach = excess / weight, float(boundary(variance, comparisons)) / weight
    growth = 1 + np.arange(MOST_FURTHER_TRIALS + 1) / 2 / weight  # a further trial of each adds 1/2 to the weight
    (enough,) = np.nonzero(abs(excess) * growth > boundary(variance * growth, comparisons))
    trials = int(counts[:, 1].sum()), int(counts[:, 3].sum())
    return Difference(trials, gap, max(-1, gap - reach), min(1, gap + reach), int(enough[0]) if len(enough) else None)
