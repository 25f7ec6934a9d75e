"""Seed-matched gaps between two success rates, with 95% intervals and exact paired tests.

With several training seeds an interval is about new seeds and new scenes; with one, about new scenes alone.
docs/statistics.md gives the formulas and their coverage.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri, stdtrit
from scipy.stats import binom

from lightning_vla_eval.analysis.success import Pairs, SuccessCounts, effective_scenes, mean_of, scene_of

#: The significance level and the power of the paired tests.
LEVEL = 0.05
POWER = 0.8
_QUANTILE = 0.975
#: The weight of an interval's skew part. It was set by simulation: benchmarks/report_coverage.py checks it.
_SKEW_WEIGHT = 0.8

_Sides = tuple[Sequence[SuccessCounts], Sequence[SuccessCounts]]


@dataclass(frozen=True)
class SeedContrast:
    """One training seed's gap between two sides, and its paired test, which needs episode records.

    Attributes:
        gap: the side's success rate minus the baseline's.
        pairs: the distinct scenes of the episodes that count on both sides.
        lost, gained: those of them on which the baseline succeeded more often, and the other side.
        p, p_holm: the exact McNemar test, and the same after Holm's correction over this seed's conditions.
    """

    gap: float | None = None
    pairs: int | None = None
    lost: int | None = None
    gained: int | None = None
    p: float | None = None
    p_holm: float | None = None


@dataclass(frozen=True)
class Contrast:
    """The mean of the seeds' gaps with its 95% interval, and the smallest gap that one seed's test could detect."""

    seeds: list[SeedContrast]
    gap: float | None = None
    low: float | None = None
    high: float | None = None
    detectable: float | None = None


def contrasts(sides: Sequence[_Sides]) -> list[Contrast]:
    """For each ``(side, baseline)``, the side's rates minus the baseline's. Holm's correction runs over them all."""
    found = [
        _contrast_of_counts(*pair) if _lacks_records(pair) else _contrast_of_episodes(*pair, tests=len(sides))
        for pair in sides
    ]
    by_seed = [_with_holm(family) for family in zip(*(contrast.seeds for contrast in found), strict=True)]
    return [replace(contrast, seeds=[family[index] for family in by_seed]) for index, contrast in enumerate(found)]


def matched_interval(wins: np.ndarray, worth: float = 1.0) -> tuple[float, float]:
    """The 95% interval of the first side's success rate minus the second's, from matched episodes.

    Args:
        wins: ``(2, seeds, episodes)``: 1, 0, or NaN where there is no result. Each seed needs one whole pair.
        worth: the effective scenes for each episode, which is below 1 where scenes repeat.
    """
    changes = wins[0] - wins[1]
    is_pair = ~np.isnan(changes)
    shared = changes[:, is_pair.all(axis=0)]
    seeds, episodes = shared.shape
    scenes = round(episodes * worth, 9)
    if scenes < 2:
        return -1.0, 1.0
    by_scene = shared.mean(axis=0)
    variance = by_scene.var(ddof=1) / episodes
    if seeds > 1:
        # What varies with both seed and scene is in the spread of the seeds' gaps already.
        residuals = shared - by_scene - shared.mean(axis=1, keepdims=True) + shared.mean()
        mean_square = (residuals**2).sum() / ((seeds - 1) * (episodes - 1))
        variance = max(0, variance - mean_square / (seeds * episodes))
    variance *= (episodes - 1) / (scenes - 1)
    # Near a rate of 1 no pair may differ, and every variance is then 0. Two pseudo-pairs keep it above 0.
    scene_part = stdtrit(scenes - 1, _QUANTILE) * np.sqrt(variance + 2 / scenes**2)
    pairs = np.broadcast_to(is_pair.sum(axis=1), (2, seeds))
    return _interval(worth * wins.sum(axis=2, where=is_pair), worth * pairs, scene_part)


def counted_interval(successes: np.ndarray, episodes: np.ndarray) -> tuple[float, float]:
    """The 95% interval of the first side's success rate minus the second's, from counts of shape ``(2, seeds)``.

    Counts cannot tell how much of their noise the seeds share through their scenes, so all of it is taken as shared.
    """
    shrunk = (successes + 1) / (episodes + 2)  # Agresti and Caffo's, which keeps a rate of 0 or 1 uncertain
    variance = (shrunk * (1 - shrunk) / episodes).sum(axis=0).mean()
    return _interval(successes, episodes, ndtri(_QUANTILE) * np.sqrt(variance))


def mcnemar(lost: int, gained: int) -> float:
    """The p value of the exact two-sided McNemar test, from the pairs that ended differently.

    Example:
        >>> mcnemar(6, 0)
        0.03125
    """
    return min(1.0, 2 * float(binom.cdf(min(lost, gained), lost + gained, 0.5)))


def holm(p_values: Sequence[float]) -> list[float]:
    """These p values after Holm's correction for multiple tests.

    Example:
        >>> holm([0.04, 0.01, 0.03])
        [0.06, 0.03, 0.06]
    """
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return [min(1.0, float(value)) for value in corrected]


def detectable_gap(episodes: int, tests: int = 1, flips: float = 0.0) -> float | None:
    """The smallest true gap that one seed's corrected test finds 4 times in 5, or None where no gap would do.

    Args:
        episodes: the number of pairs.
        tests: how many conditions share the 5% level.
        flips: the share of pairs that end differently in each direction, apart from the gap.
    """

    def shortfall(gap: float) -> float:
        differing = min(1.0, 2 * flips + gap)
        counts = np.arange(binom.ppf(1e-9, episodes, differing), binom.ppf(1 - 1e-9, episodes, differing) + 1)
        most_against = binom.ppf(LEVEL / tests / 2, counts, 0.5) - 1
        found = binom.cdf(most_against, counts, flips / differing)
        return float(binom.pmf(counts, episodes, differing) @ found) - POWER

    least, most = 1 / episodes / 2, 1 - 2 * flips
    return float(brentq(shortfall, least, most, xtol=1e-5)) if most > least and shortfall(most) > 0 else None


def _lacks_records(sides: _Sides) -> bool:
    return any(row.played is None for side in sides for row in side)


def _with_holm(family: Sequence[SeedContrast]) -> list[SeedContrast]:
    corrected = holm([1.0 if seed.p is None else seed.p for seed in family])
    return [seed if seed.p is None else replace(seed, p_holm=p) for seed, p in zip(family, corrected, strict=True)]


def _contrast_of_counts(side: Sequence[SuccessCounts], baseline: Sequence[SuccessCounts]) -> Contrast:
    seeds = [
        SeedContrast(None if one.rate is None or other.rate is None else one.rate - other.rate)
        for one, other in zip(side, baseline, strict=True)
    ]
    gap = mean_of(seed.gap for seed in seeds)
    if gap is None:
        return Contrast(seeds)
    counts = np.array(
        [[(row.successes, row.trials, row.effective_trials) for row in each] for each in (side, baseline)]
    )
    successes, trials, effective = np.moveaxis(counts, -1, 0)
    return Contrast(seeds, gap, *counted_interval(successes * (effective / trials), effective))


def _contrast_of_episodes(side: Sequence[SuccessCounts], baseline: Sequence[SuccessCounts], tests: int) -> Contrast:
    gaps, found, worths = zip(*map(_by_scene, side, baseline), strict=True)
    seeds = [
        SeedContrast(gap, pairs, lost, gained, mcnemar(lost, gained)) if pairs else SeedContrast(pairs=0)
        for gap, (pairs, lost, gained) in zip(gaps, found, strict=True)
    ]
    gap = mean_of(seed.gap for seed in seeds)
    if gap is None:
        return Contrast(seeds)
    flips = float(np.mean([min(each.lost, each.gained) / each.pairs for each in found]))
    keys = list(dict.fromkeys(key for row in baseline for key in row.played or ()))
    interval = matched_interval(np.stack([_wins(side, keys), _wins(baseline, keys)]), min(worths))
    return Contrast(seeds, gap, *interval, detectable_gap(min(each.pairs for each in found), tests, flips))


def _by_scene(side: SuccessCounts, baseline: SuccessCounts) -> tuple[float | None, Pairs, float]:
    """One seed's gap, its pairs with each scene counted once, and the effective scenes for each episode."""
    changes = side.changes(baseline)
    # A condition may pin a start that the reference draws, or the reverse. The side with fewer scenes limits the gap.
    scenes = min(
        ([scene_of((row.played or {})[key]) for key in changes] for row in (baseline, side)), key=effective_scenes
    )
    totals: Counter[Hashable] = Counter()
    for scene, change in zip(scenes, changes.values(), strict=True):
        totals[scene] += change
    return Pairs.of(changes.values()).gap, Pairs.of(totals.values()), effective_scenes(scenes) / max(1, len(scenes))


def _wins(rows: Sequence[SuccessCounts], keys: Sequence[tuple[str, int]]) -> np.ndarray:
    """``(seeds, episodes)``: 1 for a success, 0 for a failure, and NaN where there is no result."""
    seeds = [row.played or {} for row in rows]
    return np.array(
        [[seed[key].outcome == "success" if key in seed else np.nan for key in keys] for seed in seeds], float
    )


def _interval(successes: np.ndarray, episodes: np.ndarray, scene_part: float) -> tuple[float, float]:
    """Combine the scenes' part of the half width with the seeds' part and the skew part."""
    gaps = successes[0] / episodes[0] - successes[1] / episodes[1]
    seeds, gap = len(gaps), gaps.mean()
    half_width, skews = scene_part, np.zeros(2)
    if seeds > 1:
        half_width = np.hypot(scene_part, stdtrit(seeds - 1, _QUANTILE) * gaps.std(ddof=1) / np.sqrt(seeds))
        # Near a rate of 1, most seeds are good and a rare one is much worse, which a few seeds tend to miss.
        # So the end that such a seed would move is widened; and likewise near 0.
        rates = (successes.sum(axis=1) + 1) / (episodes.sum(axis=1) + 2)
        skews = _SKEW_WEIGHT * np.sqrt(rates * (1 - rates) / seeds) * (1 - 2 * rates) ** 3 * [1, -1]
    # A gap near -1 or 1 has too small a variance, so the end nearer 0 starts from a shrunken gap.
    shrunk = gap * episodes.min() / (episodes.min() + 2)
    low = min(gap, shrunk) - np.hypot(half_width, skews[skews < 0].sum())
    high = max(gap, shrunk) + np.hypot(half_width, skews[skews > 0].sum())
    return max(-1.0, float(low)), min(1.0, float(high))
