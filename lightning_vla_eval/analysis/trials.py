"""Compares checkpoints by their trials on a robot, and held-out scores with those trials."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations

import numpy as np

from lightning_vla_eval.analysis.curves import Agreement, Curves, agreement
from lightning_vla_eval.analysis.sequential import Difference, Groups, sequential_difference
from lightning_vla_eval.analysis.success import SuccessCounts, name_key

_NUMBER = r"(\d{1,3}(?:[, ]\d{3})+|\d+(?:\.\d+(?=k))?)(k?)(?!\d)"
#: What differs between the names of one run's files, besides the step.
_WITHIN_A_RUN = (
    r"(?i)epoch[ =_-]?\d+|\w*(loss|error|score|mse|success)=[\d.]+|best|latest|last|final|\.(ckpt|pth?)|[\W_]"
)


@dataclass(frozen=True)
class Pairing:
    """One checkpoint against another.

    Attributes:
        starts: how many starts both have tried. With 0, the trials are compared without pairing.
        lost, gained: at how many of those it did worse than the other, and better.
    """

    difference: Difference
    starts: int
    lost: int
    gained: int


@dataclass(frozen=True)
class Trials:
    """The trials of several checkpoints.

    Attributes:
        totals: each checkpoint's counts over all its conditions, from the leader down.
        pairings: for each ordered pair that shares a condition and a task.
    """

    totals: dict[str, SuccessCounts]
    pairings: dict[tuple[str, str], Pairing]

    @property
    def leader(self) -> str:
        """The checkpoint whose intervals against the others have the highest lower ends, so not a lucky newcomer."""
        return next(iter(self.totals))


@dataclass(frozen=True)
class Tracking:
    """How well one run's held-out scores rank the checkpoints that were tried.

    Attributes:
        steps: those checkpoints' steps, by name, in the order of the steps.
        settled: how many pairs of them the trials separate.
        in_order: for each score, how many of those pairs it ranks as the trials do.
    """

    curves: Curves
    steps: dict[str, int]
    agreements: dict[str, Agreement]
    settled: int
    in_order: dict[str, int]


def compare_trials(rows: Mapping[str, Sequence[SuccessCounts]]) -> Trials:
    """Compare each checkpoint with each other, within the conditions, tasks and starts that both have tried."""
    groups = {name: [_groups(its, with_starts) for with_starts in (True, False)] for name, its in rows.items()}
    totals = {
        name: SuccessCounts("", "", 0, sum(row.successes for row in its), sum(row.trials for row in its))
        for name, its in rows.items()
    }
    pairings, count = {}, len(rows) * (len(rows) - 1) // 2
    for one, other in permutations(rows, 2):
        (mine, unpaired), (theirs, others_unpaired) = groups[one], groups[other]
        paired = sequential_difference(mine, theirs, count)
        # Starts that are drawn anew for each trial would leave little to compare.
        if paired and 2 * min(paired.trials) >= min(totals[one].trials, totals[other].trials):
            changes = [mine[key][0] * theirs[key][1] - theirs[key][0] * mine[key][1] for key in mine if key in theirs]
            signs = Counter(np.sign(changes).tolist())
            pairings[one, other] = Pairing(paired, len(changes), signs[-1], signs[1])
        elif difference := sequential_difference(unpaired, others_unpaired, count):
            pairings[one, other] = Pairing(difference, 0, 0, 0)

    def merit(name: str) -> tuple[float, ...]:
        found = [pairings[name, other].difference for other in rows if (name, other) in pairings]
        lows = [each.low for each in found] + [-1] * (len(rows) - 1 - len(found))
        return round(sum(lows), 9), round(sum(each.gap for each in found), 9), totals[name].low or 0

    return Trials({name: totals[name] for name in sorted(rows, key=merit, reverse=True)}, pairings)


def _groups(rows: Sequence[SuccessCounts], with_starts: bool) -> Groups:
    groups: dict = defaultdict(lambda: (0, 0))
    for row in rows:
        for (task, start), (successes, trials) in (row.by_start or {("", ""): (row.successes, row.trials)}).items():
            if start or not with_starts:
                key = name_key(row.condition), name_key(task), name_key(start) * with_starts
                groups[key] = groups[key][0] + successes, groups[key][1] + trials
    return dict(groups)


def steps_named(names: Sequence[str], steps: Sequence[int]) -> dict[str, int]:
    """The step that each checkpoint's name gives, where that is one of ``steps`` and nothing speaks against it.

    Example:
        >>> steps_named(["epoch=1-step=200.ckpt", "act_4k", "act_006000", "last.ckpt"], [200, 4000, 6000])
        {'epoch=1-step=200.ckpt': 200, 'act_4k': 4000, 'act_006000': 6000}
    """
    found, runs = {}, set()
    for name in names:
        marked = [*re.finditer(rf"(?i)steps?[ =_-]?{_NUMBER}", name)]
        bare = [*re.finditer(rf"(?i)(?<![\d.,]){_NUMBER}(?=$|/|\.[a-z]|[ _-]?steps?)", name)]
        for number in (marked or ([] if re.search(r"(?i)ep(och)?[ =_-]?\d", name) else bare))[-1:]:
            if (step := round(float(re.sub("[, ]", "", number[1])) * (1000 if number[2] else 1))) in steps:
                # The rest of the name stands for the run: a folder, or a prefix such as act_.
                found[name] = step
                runs.add(re.sub(_WITHIN_A_RUN, "", name[: number.start()] + name[number.end() :]))
    return found if len(runs - {""}) < 2 and len({*found.values()}) == len(found) else {}


def track(trials: Trials, curves: Curves) -> Tracking | None:
    """Join the trials with a run's held-out scores by step. None where fewer than two checkpoints match."""
    tried = [name for name in trials.totals if name == trials.leader or (name, trials.leader) in trials.pairings]
    steps = dict(sorted(steps_named(tried, curves.steps).items(), key=lambda pair: pair[1]))
    if len(steps) < 2:
        return None
    # Differences from the leader, unlike rates, allow for checkpoints that met other starts.
    gaps = [0 if name == trials.leader else trials.pairings[name, trials.leader].difference.gap for name in steps]
    settled = [
        (one, other) if pairing.difference.gap > 0 else (other, one)
        for one, other in combinations(steps, 2)
        if (pairing := trials.pairings.get((one, other))) and pairing.difference.is_settled
    ]
    agreements, in_order = {}, {}
    for metric in curves.comparable:
        values = {
            name: np.nan_to_num(curves.scores[metric][curves.steps.index(step)], nan=np.inf)
            for name, step in steps.items()
        }
        agreements[metric] = agreement([*values.values()], gaps)
        in_order[metric] = sum(bool(values[better] < values[worse]) for better, worse in settled)
    return Tracking(curves, steps, agreements, len(settled), in_order)
