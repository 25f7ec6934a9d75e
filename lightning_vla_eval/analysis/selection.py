"""Finds the best of many candidates with few episodes, by successive halving."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from lightning_vla_eval._arguments import check_count


@dataclass(frozen=True)
class Standing:
    """A candidate's score on the scenes that it played before it was dropped, or won."""

    candidate: int
    scenes: int
    score: float


def successive_halving(
    score: Callable[[int, int], float], candidates: int, scenes_each: int, most_scenes: int | None = None
) -> list[Standing]:
    """Let all play the same scenes, drop the worse half, and repeat. Returns the winner first.

    Args:
        score: ``score(candidate, scenes)`` on the first ``scenes`` scenes; higher is better. A tie goes to the later
            candidate. Only scenes that are new to the candidate count as spent.
        candidates: how many there are.
        scenes_each: the budget, as a mean over the candidates. It is never exceeded.
        most_scenes: how many scenes exist.

    Example:
        >>> standings = successive_halving(lambda candidate, _: -abs(candidate - 1), 4, 10)
        >>> [(entry.candidate, entry.scenes) for entry in standings]
        [(1, 15), (2, 15), (0, 5), (3, 5)]
    """
    check_count("candidates", candidates)
    check_count("scenes_each", scenes_each)
    if candidates == 1:
        return [Standing(0, 0, math.nan)]
    alive, scenes, budget = list(range(candidates)), 0, candidates * scenes_each
    dropped: list[Standing] = []
    for rounds_left in range(math.ceil(math.log2(candidates)), 0, -1):
        more = max(budget // (rounds_left * len(alive)), 0 if scenes else 1)
        more = more if most_scenes is None else min(more, most_scenes - scenes)
        scenes, budget = scenes + more, budget - more * len(alive)
        table = [Standing(candidate, scenes, score(candidate, scenes)) for candidate in alive]
        table.sort(key=lambda entry: (entry.score, entry.candidate), reverse=True)
        kept = math.ceil(len(alive) / 2)
        alive, dropped = sorted(entry.candidate for entry in table[:kept]), table[kept:] + dropped
    return [table[0], *dropped]
