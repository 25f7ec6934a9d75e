"""One model's results by condition and training seed, from episode records or from counts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lightning_vla_eval.analysis.intervals import wilson_interval
from lightning_vla_eval.sim import AXES, IN_DISTRIBUTION, Episode

#: A training seed, or the name that stands in for one.
Seed = int | str


class Pairs(NamedTuple):
    """The episodes that ran without error on two sides; those that only the baseline won; and only the other side."""

    pairs: int
    lost: int
    gained: int

    @property
    def gap(self) -> float | None:
        return (self.gained - self.lost) / self.pairs if self.pairs else None


@dataclass(frozen=True)
class Tally:
    """One seed under one condition. Episodes whose simulator broke count in ``errors`` and nowhere else.

    Attributes:
        played: the episodes by task and number, or None where only their counts are known.
    """

    condition: str
    axis: str
    seed: Seed
    successes: int
    episodes: int
    errors: int = 0
    timeouts: int | None = None
    played: Mapping[tuple[str, int], Episode] | None = None

    @property
    def rate(self) -> float | None:
        return self.successes / self.episodes if self.episodes else None

    def interval(self) -> tuple[float | None, float | None]:
        """The rate's 95% Wilson bounds."""
        return wilson_interval(self.successes, self.episodes) if self.episodes else (None, None)

    def against(self, baseline: "Tally") -> Pairs:
        theirs = baseline.played or {}
        changes = Counter(
            (episode.outcome == "success") - (theirs[key].outcome == "success")
            for key, episode in (self.played or {}).items()
            if key in theirs
        )
        return Pairs(changes.total(), changes[-1], changes[1])


#: For each condition, the reference first, its tallies in the order of the seeds.
Results = dict[str, list[Tally]]


def row_order(condition: str, axis: str) -> tuple[bool, int, str, str]:
    """A sort key for tables: the reference, then by axis, then by name."""
    return condition != IN_DISTRIBUTION.name, AXES.index(axis) if axis in AXES else len(AXES), axis, condition


def tally_episodes(episodes: Iterable[Episode], seed: Seed) -> list[Tally]:
    """A tally for each condition of one evaluation."""
    groups: dict[tuple[str, str], list[Episode]] = defaultdict(list)
    for episode in episodes:
        groups[episode.condition, episode.axis].append(episode)
    tallies = []
    for condition, axis in sorted(groups, key=lambda names: row_order(*names)):
        group = groups[condition, axis]
        ends = Counter(episode.outcome for episode in group)
        played = {(episode.task, episode.episode): episode for episode in group if episode.outcome != "error"}
        if len({episode.order for episode in group}) != len(group):
            raise ValueError(f"An episode of {condition} stands twice: these are several evaluations, not one.")
        tallies.append(
            Tally(condition, axis, seed, ends["success"], len(played), ends["error"], ends["timeout"], played)
        )
    return tallies


def gather(tallies: Iterable[Tally], reference: str) -> Results:
    """Arrange tallies in a table, and refuse one that has holes."""
    found: dict[str, dict[Seed, Tally]] = defaultdict(dict)
    for tally in tallies:
        if found[tally.condition].setdefault(tally.seed, tally) is not tally:
            raise ValueError(
                f"Seed {tally.seed} stands twice under {tally.condition}. Results of different models, steps or "
                "protocols are never pooled: give each its own report, or compare two with --against."
            )
    if reference not in found:
        raise ValueError(
            f"There is no reference condition {reference!r} to measure gaps from. "
            f"Name one with --reference: {listed(found)}."
        )
    seeds = in_order(found[reference])
    for condition, by_seed in found.items():
        if by_seed.keys() != set(seeds):
            raise ValueError(
                f"The seeds do not match: {condition} has {listed(in_order(by_seed))}, but {reference} has "
                f"{listed(seeds)}. A gap needs the same seeds on both sides, so add or remove the odd ones."
            )
    return {name: [found[name][seed] for seed in seeds] for name in dict.fromkeys([reference, *found])}


def seeds_of(results: Results) -> list[Seed]:
    return [tally.seed for tally in next(iter(results.values()), [])]


def in_order(seeds: Iterable[Seed]) -> list[Seed]:
    return sorted(seeds, key=lambda seed: (isinstance(seed, str), seed))


def mean_of(values: Iterable[float | None]) -> float | None:
    """The mean over seeds. It is unknown where one seed's value is: no seed drops out unseen."""
    values = list(values)
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if len(known) == len(values) else None


def listed(values: Iterable[object], most: int = 12) -> str:
    """Values for a message, cut short where there are many."""
    names = [str(value) for value in values]
    return ", ".join(names if len(names) <= most else [*names[: most - 2], "...", names[-1]])
