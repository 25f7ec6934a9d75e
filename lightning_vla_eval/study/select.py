"""Finds the best checkpoint by successive halving on the selection split, and confirms it on the test split."""

import json
import os
import warnings
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import check_count
from lightning_vla_eval.analysis import SuccessCounts, factored_rows, selection_score
from lightning_vla_eval.analysis.selection import successive_halving
from lightning_vla_eval.records import REFERENCE, Episode
from lightning_vla_eval.records.files import FORMAT_VERSION
from lightning_vla_eval.records.lines import write_keeping
from lightning_vla_eval.study.checkpoints import Checkpoint, UnusableCheckpoint, ends_the_command, pass_over
from lightning_vla_eval.study.episode_cache import EpisodeCache
from lightning_vla_eval.study.evaluate import CheckpointScorer, Scored, check_start
from lightning_vla_eval.study.plan import Plan

FILE_NAME = "selection.json"
_OF_A_CHECKPOINT = ("path", "digest", "run", "step", "training_seed")
_OF_A_ROW = ("condition", "axis", "successes", "trials", "errors", "rate", "low", "high", "gap")


@dataclass(frozen=True)
class Entrant:
    """How a checkpoint did on the selection split. The winner's rate here is too high: these episodes chose it."""

    checkpoint: Checkpoint
    successes: int
    episodes: int


@dataclass(frozen=True)
class Selection:
    """What :func:`select_checkpoint` returns.

    Attributes:
        entrants: every checkpoint, the winner first.
        confirmation: the winner's factored table on the test split, the reference first.
        mismatch: says how the winner's scores differ from what training logged for it, if they do.
        scored: all of the winner's results.
        reused: how many of the episodes that chose had been played by an earlier call.
    """

    entrants: list[Entrant]
    confirmation: list[SuccessCounts]
    mismatch: str | None = None
    scored: Scored | None = field(default=None, compare=False, repr=False)
    reused: int = field(default=0, compare=False)

    @property
    def undecided(self) -> str | None:
        """Says so where the episodes give no ground for a choice. The winner is then merely the first in the list."""
        if len(self.entrants) == 1 or any(each.successes for each in self.entrants):
            return None
        episodes = sum(each.episodes for each in self.entrants)
        return f"Nothing separates the checkpoints: none succeeded in any of the {episodes} episodes."

    @property
    def winner(self) -> Checkpoint:
        """The best checkpoint."""
        return self.entrants[0].checkpoint


def select_checkpoint(plan: Plan, output: str | os.PathLike[str], budget: int = 50) -> Selection:
    """Find the checkpoint that succeeds most often in distribution, with few rollouts.

    All play the same scenes, the worse half is dropped, and so on. The winner is then evaluated on fresh scenes.

    Args:
        plan: from :func:`make_plan`. Its rollouts and its held-out pass are the winner's.
        output: the folder for the records and ``selection.json``. Its episodes are reused where they still hold.
        budget: the episodes that choose, for each task, as a mean over the checkpoints.

    Returns:
        The ranking, and the winner's table.

    Example:
        >>> select_checkpoint(make_plan(["lightning_logs/version_0"]), "best").winner.path  # doctest: +SKIP
    """
    check_count("budget", budget)
    folder, plan = Path(output), plan.playing(split="test")
    check_start(plan, folder)
    plan.required_rollouts()
    with closing(CheckpointScorer(plan, folder)) as scorer:
        selection = _select(plan, folder / "race", budget, scorer)
    summary = {
        "format_version": FORMAT_VERSION,
        "winner": None if selection.undecided else selection.winner.path.resolve(),
        "entrants": [
            vars(each) | {"checkpoint": _fields(each.checkpoint, _OF_A_CHECKPOINT)} for each in selection.entrants
        ],
        "confirmation": [_fields(row, _OF_A_ROW) for row in selection.confirmation],
    }
    text = json.dumps(summary, indent=2, default=str) + "\n"
    plan.team.on_rank_zero(lambda: write_keeping(folder / FILE_NAME, text.encode()))
    if selection.undecided and not plan.team.rank:
        warnings.warn(selection.undecided, stacklevel=2)
    return selection


def _select(plan: Plan, folder: Path, budget: int, scorer: CheckpointScorer) -> Selection:
    """Rank and confirm. Where a checkpoint turns out to be unusable, the others go on without it."""
    held, count = plan.required_rollouts().suite.split_size("selection"), len(plan.configs)
    # The last two play the same scenes, so neither can take more than half of the whole budget.
    most = max(1, min(budget * count // 2, budget * count if held is None else held))
    race = replace(plan, max_examples=0).playing(split="selection", conditions=[REFERENCE], episodes=most)
    caches, jobs = [EpisodeCache(folder, race, each) for each in plan.configs], race.required_rollouts().jobs()
    current = caches[0]

    def played(candidate: int, scenes: int) -> list[Episode]:
        nonlocal current
        current = caches[candidate]
        return scorer.play(race, current, [job for job in jobs if job.scene.episode < scenes])

    while True:
        try:
            standings = successive_halving(lambda *which: _score(played(*which)), len(caches), budget, most)
            ends = [(caches[each.candidate], played(each.candidate, each.scenes)) for each in standings]
            current = ends[0][0]
            confirmed = scorer.score(plan, current.checkpoint, chosen_on=ends[0][1])
            break
        except UnusableCheckpoint as error:
            if len(caches) == 1 or ends_the_command(error, current.checkpoint, plan.team.size):
                raise
            pass_over(error)
            caches.remove(current)
    entrants = [Entrant(cache.checkpoint, *_counts(episodes)) for cache, episodes in ends]
    reused = sum(episode.order in cache.taken_up for cache, episodes in ends for episode in episodes)
    return Selection(entrants, factored_rows(confirmed.result.episodes), confirmed.mismatch, confirmed, reused)


def _score(episodes: list[Episode]) -> float:
    """An early round may hold only scenes that were solved at reset."""
    return selection_score(episodes) if _counts(episodes)[1] else 0.0


def _counts(episodes: list[Episode]) -> tuple[int, int]:
    outcomes = [each.outcome for each in episodes]
    return outcomes.count("success"), len(outcomes) - outcomes.count("solved_at_reset")


def _fields(value: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}
