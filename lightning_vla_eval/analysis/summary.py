"""The factored table over several training seeds: by condition, by suite or task, and against a baseline."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.gaps import Contrast, SeedContrast, contrasts
from lightning_vla_eval.analysis.success import Results, SuccessCounts, count_successes, listed, mean_of, seeds_of
from lightning_vla_eval.records import Episode


@dataclass(frozen=True)
class ConditionSummary:
    """One condition's row of the table, over all training seeds.

    Attributes:
        mean: the mean of the seeds' success rates.
        contrast: the condition minus the reference.
        timeout_share: of all the seeds' failures, those that ran out of steps.
    """

    condition: str
    axis: str
    mean: float | None
    seeds: list[SuccessCounts]
    contrast: Contrast
    timeout_share: float | None


def summarise(results: Results) -> list[ConditionSummary]:
    """A row for each condition, the reference first."""
    reference, *others = results.values()
    itself = Contrast([SeedContrast(0.0) for _ in reference], 0.0)
    gaps = [itself, *contrasts([(seeds, reference) for seeds in others])]
    return [
        ConditionSummary(condition, seeds[0].axis, _mean_rate(seeds), seeds, contrast, _timeout_share(seeds))
        for (condition, seeds), contrast in zip(results.items(), gaps, strict=True)
    ]


def _mean_rate(seeds: Sequence[SuccessCounts]) -> float | None:
    return mean_of(counts.rate for counts in seeds)


def _timeout_share(seeds: Sequence[SuccessCounts]) -> float | None:
    failures = sum(counts.trials - counts.successes for counts in seeds)
    timeouts = [counts.timeouts for counts in seeds if counts.timeouts is not None]
    return sum(timeouts) / failures if timeouts and failures else None


@dataclass(frozen=True)
class Part:
    """The success rates of one suite or task. ``instruction`` is given where all its episodes had the same."""

    name: str
    tasks: int
    instruction: str | None
    mean: float | None
    seeds: list[SuccessCounts]


def breakdown(seeds: Sequence[SuccessCounts], by: Literal["suite", "task"]) -> list[Part]:
    """Split one condition's success rates by suite or by task. It needs episode records, and is empty without."""
    groups: dict[str, list[list[Episode]]] = defaultdict(lambda: [[] for _ in seeds])
    for index, counts in enumerate(seeds):
        for episode in (counts.played or {}).values():
            groups[getattr(episode, by)][index].append(episode)
    parts = []
    for name, by_seed in groups.items():
        rates = [
            count_successes(its, row.seed)[0] if its else SuccessCounts(row.condition, row.axis, row.seed, 0, 0)
            for row, its in zip(seeds, by_seed, strict=True)
        ]
        instruction, *others = {episode.instruction for its in by_seed for episode in its}
        tasks = len({episode.task for its in by_seed for episode in its})
        parts.append(Part(name, tasks, None if others else instruction, _mean_rate(rates), rates))
    return parts


@dataclass(frozen=True)
class ComparedCondition:
    """One condition's mean success rate in a run and in its baseline. ``contrast`` is the run minus the baseline."""

    condition: str
    axis: str
    mean: float | None
    baseline_mean: float | None
    contrast: Contrast


def compare(results: Results, baseline: Results) -> list[ComparedCondition]:
    """Compare a run with a baseline on matched seeds and scenes, with a row for each condition that both ran."""
    seeds, baseline_seeds = seeds_of(results), seeds_of(baseline)
    # A run that recorded no seed goes by a name of its own, which nothing can match.
    is_unseeded_pair = len(seeds) == len(baseline_seeds) == 1 and isinstance(seeds[0], str)
    if seeds != baseline_seeds and not is_unseeded_pair:
        raise InputError(
            f"The seeds do not match: the run has {listed(seeds)}, but the baseline has {listed(baseline_seeds)}. "
            "A comparison needs the same training seeds on both sides."
        )
    sides = {name: (seeds, baseline[name]) for name, seeds in results.items() if name in baseline}
    if not sides:
        raise InputError(f"The runs share no condition: one has {listed(results)}, the other {listed(baseline)}.")
    for side, other in sides.values():
        for counts, its_baseline in zip(side, other, strict=True):
            _check_scenes(counts, its_baseline)
    return [
        ComparedCondition(name, side[0].axis, _mean_rate(side), _mean_rate(other), contrast)
        for (name, (side, other)), contrast in zip(sides.items(), contrasts(list(sides.values())), strict=True)
    ]


def _check_scenes(counts: SuccessCounts, baseline: SuccessCounts) -> None:
    if not counts.played or not baseline.played:
        return
    shared = [key for key in counts.played if key in baseline.played]
    if not shared:
        raise InputError(f"The runs share no episode of {counts.condition}: they played different tasks.")
    for task, number in shared:
        if counts.played[task, number].scene != baseline.played[task, number].scene:
            raise InputError(
                f"The runs' episodes are not matched: episode {number} of {task} under {counts.condition} started "
                "from different scenes. Evaluate both with the same suite, split, seed and library versions."
            )
