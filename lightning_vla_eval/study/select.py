"""Finds the best checkpoint by successive halving on the selection split, and confirms it on the test split."""

import json
import os
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import check_count
from lightning_vla_eval.analysis import SuccessCounts, factored_rows, selection_score
from lightning_vla_eval.analysis.selection import successive_halving
from lightning_vla_eval.records import REFERENCE, Episode
from lightning_vla_eval.study.checkpoints import Checkpoint
from lightning_vla_eval.study.episode_cache import EpisodeCache
from lightning_vla_eval.study.evaluate import CheckpointScorer, open_caches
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
    """

    entrants: list[Entrant]
    confirmation: list[SuccessCounts]
    mismatch: str | None = None

    @property
    def winner(self) -> Checkpoint:
        """The best checkpoint."""
        return self.entrants[0].checkpoint


def select_checkpoint(plan: Plan, output: str | os.PathLike[str], budget: int = 50) -> Selection:
    """Find the checkpoint that succeeds most often in distribution, with few rollouts.

    All play the same scenes, the worse half is dropped, and so on. The winner is then evaluated on fresh scenes.

    Args:
        plan: from :func:`make_plan`. Its rollouts and its held-out pass are the winner's.
        output: the folder for the records and ``selection.json``. What it holds already is reused.
        budget: the episodes that choose, for each task, as a mean over the checkpoints.

    Returns:
        The ranking, and the winner's table.

    Example:
        >>> select_checkpoint(make_plan(["lightning_logs/version_0"]), "best").winner.path  # doctest: +SKIP
    """
    check_count("budget", budget)
    folder, plan = Path(output), plan.playing(split="test")
    without_data = replace(plan, max_examples=0)
    # Opened now, as a refusal should come first. With the default subset, the folder is that of the rollouts alone.
    caches = {cache.checkpoint: cache for cache in open_caches(plan if plan.max_examples else without_data, folder)}
    with closing(CheckpointScorer(plan, folder)) as scorer:
        entrants = _rank(without_data, folder / "race", budget, scorer)
        confirmed = scorer.score(plan, caches[entrants[0].checkpoint])
    selection = Selection(entrants, factored_rows(confirmed.result.episodes), confirmed.mismatch)
    summary = {
        "winner": selection.winner.path.resolve(),
        "entrants": [vars(each) | {"checkpoint": _fields(each.checkpoint, _OF_A_CHECKPOINT)} for each in entrants],
        "confirmation": [_fields(row, _OF_A_ROW) for row in selection.confirmation],
    }
    plan.team.on_rank_zero(lambda: (folder / FILE_NAME).write_text(json.dumps(summary, indent=2, default=str) + "\n"))
    return selection


def _rank(plan: Plan, folder: Path, budget: int, scorer: CheckpointScorer) -> list[Entrant]:
    candidates, held = list(plan.configs), plan.required_rollouts().suite.split_size("selection")
    # The last two play the same scenes, so neither can take more than half of the whole budget.
    most = max(1, min(budget * len(candidates) // 2, budget * len(candidates) if held is None else held))
    plan = plan.playing(split="selection", conditions=[REFERENCE], episodes=most)
    caches, jobs = [EpisodeCache(folder, plan, each) for each in candidates], plan.required_rollouts().jobs()

    def played(candidate: int, scenes: int) -> list[Episode]:
        return scorer.play(plan, caches[candidate], [job for job in jobs if job.scene.episode < scenes])

    standings = successive_halving(lambda *which: selection_score(played(*which)), len(candidates), budget, most)
    ends = [(candidates[each.candidate], played(each.candidate, each.scenes)) for each in standings]
    return [Entrant(who, sum(each.outcome == "success" for each in its), len(its)) for who, its in ends]


def _fields(value: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}
