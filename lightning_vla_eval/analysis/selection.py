"""Ranks candidates by their episodes, and finds the best of many with few episodes, by successive halving."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lightning_vla_eval._arguments import InputError, check_count
from lightning_vla_eval.analysis.success import NO_FAIR_SCENE
from lightning_vla_eval.records import REFERENCE, Episode


@dataclass(frozen=True)
class CandidateScore:
    """A candidate's index, how many scenes it played in all, and its score on them."""

    candidate: int
    scenes: int
    score: float


def selection_score(episodes: Iterable[Episode]) -> float:
    """The reference condition's success rate, plus at most half an episode's worth for progress and speed.

    It is ``(successes + q / 2) / n``, where ``q`` is the episodes' mean quality: from 0 to 1/2 by progress for a
    failure, and from 1/2 to 1 by speed for a success. An error has quality 0, so that a broken simulator never helps.
    Episodes that were solved at reset are left out.

    Args:
        episodes: those of one evaluation. Only the reference condition's count.

    Returns:
        The value of ``rollout/score``. Higher is better, and it can pass 1.

    Example:
        >>> selection_score([Episode("toy", "in_distribution", "none", "push", 0, "", "success", 50, "", 100)])
        1.375
    """
    reference = [episode for episode in episodes if episode.condition == REFERENCE]
    if not reference:
        raise InputError(f"There is no {REFERENCE} episode to score.")
    reference = [episode for episode in reference if episode.outcome != "solved_at_reset"]
    if not reference:
        raise InputError(NO_FAIR_SCENE)
    successes = sum(episode.outcome == "success" for episode in reference)
    tie_break = sum(map(_quality, reference)) / len(reference)
    return (successes + tie_break / 2) / len(reference)


def _quality(episode: Episode) -> float:
    """An episode's tie-break for :func:`selection_score`, from 0 to 1."""
    if episode.outcome == "success":
        return 1 - episode.steps / max(episode.max_steps, episode.steps, 1) / 2
    return 0.0 if episode.outcome == "error" else episode.progress / 2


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
