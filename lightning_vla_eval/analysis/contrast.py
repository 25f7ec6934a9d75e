"""Seed-matched differences: of a condition from the reference, or of one run from another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_vla_eval.analysis.gaps import counted_interval, matched_interval
from lightning_vla_eval.analysis.paired import detectable_gap, holm, mcnemar
from lightning_vla_eval.analysis.results import Tally, mean_of

_Sides = tuple[Sequence[Tally], Sequence[Tally]]


@dataclass(frozen=True)
class SeedContrast:
    """One seed's gap. The rest needs episode records.

    Attributes:
        pairs: the episodes that ran without error on both sides.
        lost, gained: those of them that only the baseline won, and only the other side.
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
    """Each first side minus its second, seed by seed. Together they are one family of tests."""
    found = [_counted(*pair) if _lacks_records(pair) else _matched(*pair, tests=len(sides)) for pair in sides]
    by_seed = [_corrected(family) for family in zip(*(contrast.seeds for contrast in found), strict=True)]
    return [replace(contrast, seeds=[family[index] for family in by_seed]) for index, contrast in enumerate(found)]


def _lacks_records(sides: _Sides) -> bool:
    return any(tally.played is None for side in sides for tally in side)


def _corrected(family: Sequence[SeedContrast]) -> list[SeedContrast]:
    corrected = holm([1.0 if seed.p is None else seed.p for seed in family])
    return [seed if seed.p is None else replace(seed, p_holm=p) for seed, p in zip(family, corrected, strict=True)]


def _counted(side: Sequence[Tally], baseline: Sequence[Tally]) -> Contrast:
    seeds = [
        SeedContrast(None if one.rate is None or other.rate is None else one.rate - other.rate)
        for one, other in zip(side, baseline, strict=True)
    ]
    gap = mean_of(seed.gap for seed in seeds)
    if gap is None:
        return Contrast(seeds)
    counts = np.array([[(tally.successes, tally.episodes) for tally in each] for each in (side, baseline)])
    return Contrast(seeds, gap, *counted_interval(counts[..., 0], counts[..., 1]))


def _matched(side: Sequence[Tally], baseline: Sequence[Tally], tests: int) -> Contrast:
    found = [one.against(other) for one, other in zip(side, baseline, strict=True)]
    seeds = [
        SeedContrast(each.gap, *each, p=mcnemar(each.lost, each.gained)) if each.pairs else SeedContrast(pairs=0)
        for each in found
    ]
    gap = mean_of(seed.gap for seed in seeds)
    if gap is None:
        return Contrast(seeds)
    flips = float(np.mean([min(each.lost, each.gained) / each.pairs for each in found]))
    keys = list(dict.fromkeys(key for tally in baseline for key in tally.played or ()))
    interval = matched_interval(np.stack([_wins(side, keys), _wins(baseline, keys)]))
    return Contrast(seeds, gap, *interval, detectable_gap(min(each.pairs for each in found), tests, flips))


def _wins(tallies: Sequence[Tally], keys: Sequence[tuple[str, int]]) -> np.ndarray:
    seeds = [tally.played or {} for tally in tallies]
    return np.array(
        [[seed[key].outcome == "success" if key in seed else np.nan for key in keys] for seed in seeds], float
    )
