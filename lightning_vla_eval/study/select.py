"""Races checkpoints on the selection split, and confirms the winner on the test split."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lightning_vla_eval._checks import check_count
from lightning_vla_eval.analysis import ConditionRow, factored_rows, selection_score
from lightning_vla_eval.analysis.selection import race
from lightning_vla_eval.evaluation import RolloutRunner
from lightning_vla_eval.sim import IN_DISTRIBUTION
from lightning_vla_eval.study.checkpoints import Checkpoint
from lightning_vla_eval.study.evaluate import evaluate_checkpoints, open_journals
from lightning_vla_eval.study.journal import Journal
from lightning_vla_eval.study.loading import Loader
from lightning_vla_eval.study.plan import Plan

FILE_NAME = "selection.json"


@dataclass(frozen=True)
class Entrant:
    """How a checkpoint did in the race. The winner's rate here is too high: these episodes chose it."""

    checkpoint: Checkpoint
    successes: int
    episodes: int


@dataclass(frozen=True)
class Selection:
    """``entrants`` has the winner first, and ``confirmation`` its results on the test split, the reference first."""

    entrants: list[Entrant]
    confirmation: list[ConditionRow]

    @property
    def winner(self) -> Checkpoint:
        return self.entrants[0].checkpoint


def select_checkpoint(plan: Plan, output: str | os.PathLike[str], budget: int = 50) -> Selection:
    """Find the checkpoint that succeeds most often in distribution. What ``output`` holds already is reused.

    Args:
        plan: its rollouts are the confirmation.
        budget: the race's episodes for each task, as a mean over the checkpoints.
    """
    check_count("budget", budget)
    folder, plan = Path(output), replace(plan, max_examples=0).playing(split="test")
    open_journals(plan, folder)  # a refusal should come before the race
    entrants = _race(plan, folder / "race", budget)
    winner = entrants[0].checkpoint
    (confirmed,) = evaluate_checkpoints(replace(plan, configs={winner: plan.configs[winner]}), folder)
    selection = Selection(entrants, factored_rows(confirmed.evaluation.episodes if confirmed.evaluation else ()))
    summary = {"winner": winner.path.resolve(), **asdict(selection)}
    plan.team.lead(lambda: (folder / FILE_NAME).write_text(json.dumps(summary, indent=2, default=str) + "\n"))
    return selection


def _race(plan: Plan, folder: Path, budget: int) -> list[Entrant]:
    candidates, held = list(plan.configs), plan.required_rollouts().suite.split_size("selection")
    # Nobody plays more than half of what all play together.
    most = max(1, min(budget * len(candidates) // 2, budget * len(candidates) if held is None else held))
    plan = plan.playing(split="selection", conditions=[IN_DISTRIBUTION.name], episodes=most)
    journals, loader = [Journal(folder, plan, checkpoint) for checkpoint in candidates], Loader()
    jobs = plan.required_rollouts().jobs()

    def first(scenes: int) -> list:
        return [job for job in jobs if job.scene.episode < scenes]

    with RolloutRunner(plan.required_rollouts(), plan.team) as runner:

        def score(candidate: int, scenes: int) -> float:
            if missing := journals[candidate].missing(first(scenes)):
                journals[candidate].play(missing, loader, runner)
            return selection_score(journals[candidate].episodes(first(scenes)))

        standings = race(score, len(candidates), budget, most)
    played = [(candidates[each.candidate], journals[each.candidate].episodes(first(each.scenes))) for each in standings]
    return [Entrant(who, sum(each.outcome == "success" for each in its), len(its)) for who, its in played]
