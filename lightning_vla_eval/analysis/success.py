"""Success rates of one model, by condition and training seed, from episodes or from counts."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from scipy.special import ndtri

from lightning_vla_eval._arguments import InputError, check_count
from lightning_vla_eval.records import AXES, REFERENCE, Episode

#: A training seed, or the name that stands in for one.
Seed = int | str
#: Stands in for the training seed of counts that give none.
UNKNOWN_SEED = "run 1"
#: For each condition, the reference first, its rows in the order of the seeds.
Results = dict[str, list["SuccessCounts"]]
NO_FAIR_SCENE = (
    f"Every scene of {REFERENCE} is already solved at reset, before the policy acts, so there is no success rate to "
    "measure. Draw starts away from the goal, or tighten the test of success."
)


def wilson_interval(successes: int, trials: int, confidence: float = 0.95) -> tuple[float, float]:
    """The Wilson score interval for a success rate, without continuity correction.

    With ``k`` successes in ``n`` trials and the normal quantile ``z``, its ends are
    ``(k + z^2 / 2 -+ z sqrt(k (n - k) / n + z^2 / 4)) / (n + z^2)``.

    Args:
        successes: from 0 to ``trials``.
        trials: at least 1.
        confidence: the interval's coverage.

    Returns:
        The lower and the upper end.

    Example:
        >>> [round(bound, 4) for bound in wilson_interval(98, 100)]
        [0.93, 0.9945]
    """
    check_count("successes", successes, minimum=0)
    check_count("trials", trials)
    if successes > trials:
        raise InputError(f"successes must not exceed trials, got {successes} of {trials}.")
    if not 0 < confidence < 1:
        raise InputError(f"confidence must lie between 0 and 1, such as 0.95, got {confidence!r}.")
    return _wilson(int(successes) / int(trials), int(trials), confidence)


def _wilson(rate: float, trials: float, confidence: float = 0.95) -> tuple[float, float]:
    """The Wilson interval, for a number of trials that need not be whole."""
    z = float(ndtri(0.5 + 0.5 * confidence))
    divisor = 2 * (trials + z**2)
    centre, reach = (2 * trials * rate + z**2) / divisor, z / divisor * math.sqrt(4 * trials * rate * (1 - rate) + z**2)
    return 0.0 if rate == 0 else centre - reach, 1.0 if rate == 1 else centre + reach


def scene_of(episode: Episode) -> Hashable:
    """What the episodes of one condition share where they repeat a scene. Without a fingerprint, none does."""
    return episode.task, episode.scene or episode.episode, episode.instruction


def effective_scenes(scenes: Iterable[Hashable]) -> float:
    """How many independent episodes these are worth, if a scene decides its outcome: Kish's ``(sum m)^2 / sum m^2``.

    Here ``m`` is how often each scene stands. It is the number of distinct scenes where all stand equally often.

    Example:
        >>> effective_scenes("abc"), effective_scenes("ababab"), effective_scenes("aaab")
        (3.0, 2.0, 1.6)
    """
    repeats = Counter(scenes).values()
    return sum(repeats) ** 2 / max(1, sum(count**2 for count in repeats))


class Pairs(NamedTuple):
    """Counts of matched episodes, for one side against a baseline.

    Attributes:
        pairs: the episodes that count on both sides.
        lost: those in which only the baseline succeeded.
        gained: those in which only the other side succeeded.
    """

    pairs: int
    lost: int
    gained: int

    @property
    def gap(self) -> float | None:
        """The side's success rate minus the baseline's, ``(gained - lost) / pairs``."""
        return (self.gained - self.lost) / self.pairs if self.pairs else None

    @classmethod
    def of(cls, changes: Iterable[int]) -> "Pairs":
        """Count pairs by the sign of each one's change."""
        signs = Counter((change > 0) - (change < 0) for change in changes)
        return cls(signs.total(), signs[-1], signs[1])


@dataclass(frozen=True)
class SuccessCounts:
    """One row of a success table: one training seed under one condition.

    Episodes whose simulator broke count in ``errors`` and nowhere else, and those solved at reset count nowhere. What
    they leave undefined is None. Where scenes repeat, the interval is that of ``effective_trials``.

    Attributes:
        condition, axis: the condition's name, and the kind of change that it makes.
        seed: the training seed.
        successes: how many of the ``trials`` succeeded.
        errors: the further episodes whose simulator broke.
        timeouts: how many ran out of steps, where that is known.
        played: the trials by task and number, or None where only their counts are known.
        gap: the rate minus the reference's, over the episodes that count under both.
            :func:`factored_rows` fills it in.
        worth: the ``effective_trials`` of counts that a report has exported.
        by_start: for a table's counts, the successes and trials of each task and start, either of which may be empty.

    Example:
        >>> row = SuccessCounts("dim", "lighting", seed=0, successes=98, trials=100)
        >>> row.rate, round(row.low, 3), round(row.high, 3)
        (0.98, 0.93, 0.994)
    """

    condition: str
    axis: str
    seed: Seed
    successes: int
    trials: int
    errors: int = 0
    timeouts: int | None = field(default=None, compare=False)
    played: Mapping[tuple[str, int], Episode] | None = field(default=None, compare=False, repr=False)
    gap: float | None = None
    worth: float | None = field(default=None, compare=False, repr=False)
    by_start: Mapping[tuple[str, str], tuple[int, int]] = field(default_factory=dict, compare=False, repr=False)

    @property
    def rate(self) -> float | None:
        """The share of the trials that succeeded."""
        return self.successes / self.trials if self.trials else None

    @property
    def low(self) -> float | None:
        """The lower end of the rate's 95% Wilson interval."""
        return self._interval[0]

    @property
    def high(self) -> float | None:
        """The upper end of the rate's 95% Wilson interval."""
        return self._interval[1]

    @cached_property
    def effective_trials(self) -> float:
        """How many independent trials these are worth: all of them, unless scenes repeat."""
        return effective_scenes(map(scene_of, self.played.values())) if self.played else self.worth or self.trials

    @property
    def has_repeats(self) -> bool:
        """Whether any two of the trials started from the same scene."""
        return self.effective_trials < self.trials

    @cached_property
    def _interval(self) -> tuple[float, float] | tuple[None, None]:
        return (None, None) if self.rate is None else _wilson(self.rate, self.effective_trials)

    def against(self, baseline: "SuccessCounts") -> Pairs:
        """Pair these episodes with a baseline's on the same scenes."""
        return Pairs.of(self.changes(baseline).values())

    def changes(self, baseline: "SuccessCounts") -> dict[tuple[str, int], int]:
        """For each episode that counts on both sides: 1 where only this one succeeded, -1 where only the baseline."""
        theirs = baseline.played or {}
        return {
            key: (episode.outcome == "success") - (theirs[key].outcome == "success")
            for key, episode in (self.played or {}).items()
            if key in theirs
        }


def factored_rows(episodes: Iterable[Episode]) -> list[SuccessCounts]:
    """The factored table of one evaluation.

    Args:
        episodes: those of one evaluation, in any order.

    Returns:
        A row for each condition, the reference first, with its ``rate``, ``low``, ``high`` and matched ``gap``.

    Example:
        >>> ends = [("in_distribution", "none", "success"), ("dim", "lighting", "timeout")]
        >>> episodes = [Episode("toy", name, axis, "push", 0, "push it", end, 9, "") for name, axis, end in ends]
        >>> [(row.condition, row.rate, row.gap) for row in factored_rows(episodes)]
        [('in_distribution', 1.0, 0.0), ('dim', 0.0, -1.0)]
    """
    rows = count_successes(episodes, seed=0)
    has_reference = rows and rows[0].condition == REFERENCE
    return [replace(row, gap=row.against(rows[0]).gap) for row in rows] if has_reference else rows


def count_successes(episodes: Iterable[Episode], seed: Seed) -> list[SuccessCounts]:
    """A row for each condition of one evaluation."""
    groups: dict[tuple[str, str], list[Episode]] = defaultdict(list)
    for episode in episodes:
        groups[episode.condition, episode.axis].append(episode)
    rows = []
    for condition, axis in sorted(groups, key=lambda names: _row_order(*names)):
        group = groups[condition, axis]
        ends = Counter(episode.outcome for episode in group)
        played = {(e.task, e.episode): e for e in group if e.is_trial}
        if len({episode.order for episode in group}) != len(group):
            raise InputError(f"An episode of {condition} stands twice: these are several evaluations, not one.")
        rows.append(
            SuccessCounts(condition, axis, seed, ends["success"], len(played), ends["error"], ends["timeout"], played)
        )
    return rows


def _row_order(condition: str, axis: str) -> tuple[bool, int, str, str]:
    """A sort key for tables: the reference, then by axis, then by name."""
    return condition != REFERENCE, AXES.index(axis) if axis in AXES else len(AXES), axis, condition


def by_condition(rows: Iterable[SuccessCounts], reference: str) -> Results:
    """Arrange rows in a table, and refuse one that has holes."""
    found: dict[str, dict[Seed, SuccessCounts]] = defaultdict(dict)
    for row in rows:
        if found[row.condition].setdefault(row.seed, row) is not row:
            raise InputError(
                f"Seed {row.seed} stands twice under {row.condition}. Results of different models, steps or "
                "protocols are never pooled: give each its own report, or compare two with --against."
            )
    if reference not in found:
        raise InputError(
            f"There is no reference condition {reference!r} to measure gaps from. "
            f"Name one with --reference: {listed(found)}."
        )
    seeds = sorted_seeds(found[reference])
    for condition, by_seed in found.items():
        if by_seed.keys() != set(seeds):
            raise InputError(
                f"The seeds do not match: {condition} has {listed(sorted_seeds(by_seed))}, but {reference} has "
                f"{listed(seeds)}. A gap needs the same seeds on both sides, so add or remove the odd ones."
            )
    return {name: [found[name][seed] for seed in seeds] for name in dict.fromkeys([reference, *found])}


def seeds_of(results: Results) -> list[Seed]:
    """The training seeds of a table, in order."""
    return [row.seed for row in next(iter(results.values()), [])]


def sorted_seeds(seeds: Iterable[Seed]) -> list[Seed]:
    """Seeds in order: the numbers first, then the names."""
    return sorted(seeds, key=lambda seed: (isinstance(seed, str), seed))


def mean_of(values: Iterable[float | None]) -> float | None:
    """The mean over seeds, or None if any seed's value is None, so that no seed is left out silently."""
    values = list(values)
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if len(known) == len(values) else None


def name_key(name: str) -> str:
    """A name in a normal form: ``In Distribution`` is ``in_distribution``, but ``x-1`` is not ``x_1``."""
    return re.sub(r"[\s_]+|-(?=[^\W\d])", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def listed(values: Iterable[object], most: int = 12) -> str:
    """Values for a message, cut short where there are many."""
    names = [str(value) for value in values]
    return ", ".join(names if len(names) <= most else [*names[: most - 2], "...", names[-1]])
