"""The factored table over several training seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_vla_eval.analysis.contrast import Contrast, SeedContrast, contrasts
from lightning_vla_eval.analysis.results import Results, Seed, Tally, mean_of


@dataclass(frozen=True)
class SeedRate:
    """One seed's success rate, between its 95% Wilson bounds."""

    seed: Seed
    successes: int
    episodes: int
    errors: int
    rate: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class ConditionSummary:
    """One row of the table.

    Attributes:
        contrast: the condition minus the reference.
        timeout_share: of all the seeds' failures, those that ran out of steps.
    """

    condition: str
    axis: str
    mean: float | None
    seeds: list[SeedRate]
    contrast: Contrast
    timeout_share: float | None


def summarise(results: Results) -> list[ConditionSummary]:
    """A row for each condition, the reference first."""
    reference, *others = results.values()
    itself = Contrast([SeedContrast(0.0) for _ in reference], 0.0)
    gaps = [itself, *contrasts([(tallies, reference) for tallies in others])]
    return [
        ConditionSummary(
            condition,
            tallies[0].axis,
            mean_of(tally.rate for tally in tallies),
            [seed_rate(tally) for tally in tallies],
            contrast,
            _timeout_share(tallies),
        )
        for (condition, tallies), contrast in zip(results.items(), gaps, strict=True)
    ]


def seed_rate(tally: Tally) -> SeedRate:
    return SeedRate(tally.seed, tally.successes, tally.episodes, tally.errors, tally.rate, *tally.interval())


def _timeout_share(tallies: Sequence[Tally]) -> float | None:
    failures = sum(tally.episodes - tally.successes for tally in tallies)
    timeouts = [tally.timeouts for tally in tallies if tally.timeouts is not None]
    return sum(timeouts) / failures if timeouts and failures else None
