"""One evaluation's success by condition."""

from collections.abc import Iterable
from dataclasses import dataclass

from lightning_vla_eval.analysis.results import tally_episodes
from lightning_vla_eval.sim import IN_DISTRIBUTION, Episode


@dataclass(frozen=True)
class ConditionRow:
    """Episodes whose simulator broke count in ``errors`` and nowhere else. What they leave undefined is None.

    Attributes:
        low, high: the rate's 95% Wilson bounds.
        gap: the rate minus the reference's, over the episodes that ran without error under both.
    """

    condition: str
    axis: str
    successes: int
    trials: int
    errors: int
    rate: float | None
    low: float | None
    high: float | None
    gap: float | None


def factored_rows(episodes: Iterable[Episode]) -> list[ConditionRow]:
    """A row for each condition of one evaluation."""
    tallies = tally_episodes(episodes, seed=0)
    reference = next((tally for tally in tallies if tally.condition == IN_DISTRIBUTION.name), None)
    return [
        ConditionRow(
            *(tally.condition, tally.axis, tally.successes, tally.episodes, tally.errors, tally.rate),
            *tally.interval(),
            gap=tally.against(reference).gap if reference else None,
        )
        for tally in tallies
    ]
