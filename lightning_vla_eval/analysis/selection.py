"""Finds the best of many candidates with few episodes, by successive halving."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from lightning_vla_eval._arguments import check_count


@dataclass(frozen=True)
class CandidateScore:
    """A candidate's index, how many scenes it played in all, and its score on them."""

    candidate: int
    scenes: int
    score: float


def successive_halving(
    score: Callable[[int, int], float], candidates: int, scenes_each: int, most_scenes: int | None = None
) -> list[CandidateScore]:
    """Successive halving: score all candidates on the same scenes, drop the worse half, and repeat on more scenes.

    Args:
        score: ``score(candidate, scenes)`` on the first ``scenes`` scenes; higher is better. A tie goes to the later
            candidate. Only scenes that are new to the candidate count as spent.
        candidates: how many there are.
        scenes_each: the budget, as a mean over the candidates. It is never exceeded.
        most_scenes: how many scenes exist.

    Returns:
        Every candidate, from the best to the worst.

    Example:
        >>> ranking = successive_halving(lambda candidate, _: -abs(candidate - 1), 4, 10)
        >>> [(entry.candidate, entry.scenes) for entry in ranking]
        [(1, 15), (2, 15), (0, 5), (3, 5)]
    """
    check_count("candidates", candidates)
    check_count("scenes_each", scenes_each)
    if candidates == 1:
        return [CandidateScore(0, 0, math.nan)]
    remaining, scenes, budget = list(range(candidates)), 0, candidates * scenes_each
    dropped: list[CandidateScore] = []
    for rounds_left in range(math.ceil(math.log2(candidates)), 0, -1):
        more = max(budget // (rounds_left * len(remaining)), 0 if scenes else 1)
        more = more if most_scenes is None else min(more, most_scenes - scenes)
        scenes, budget = scenes + more, budget - more * len(remaining)
        table = [CandidateScore(candidate, scenes, score(candidate, scenes)) for candidate in remaining]
        table.sort(key=lambda entry: (entry.score, entry.candidate), reverse=True)
        kept = math.ceil(len(remaining) / 2)
        remaining, dropped = sorted(entry.candidate for entry in table[:kept]), table[kept:] + dropped
    return [table[0], *dropped]
