"""Finds the best checkpoint: by successive halving where there is a simulator, and else by held-out scores."""

import json
import os
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import InputError, check_count
from lightning_vla_eval.analysis import SuccessCounts, factored_rows, selection_score
from lightning_vla_eval.analysis.ranking import Ranking, rank_checkpoints
from lightning_vla_eval.analysis.selection import successive_halving
from lightning_vla_eval.records import REFERENCE, Episode
from lightning_vla_eval.records.files import FORMAT_VERSION
from lightning_vla_eval.records.lines import write_keeping
from lightning_vla_eval.records.types import differences
from lightning_vla_eval.study.checkpoints import Checkpoint, UnusableCheckpoint, ends_the_command, pass_over
from lightning_vla_eval.study.episode_cache import EpisodeCache
from lightning_vla_eval.study.evaluate import CheckpointScorer, Scored, check_start, evaluate_checkpoints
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
        rankings: without a simulator, each held-out loader's, of which the first chooses. A standing's ``index`` is
            into ``entrants``, which have played no episodes, and there is no confirmation.
    """

    entrants: list[Entrant]
    confirmation: list[SuccessCounts]
    mismatch: str | None = None
    scored: Scored | None = field(default=None, compare=False, repr=False)
    reused: int = field(default=0, compare=False)
    rankings: dict[str, Ranking] = field(default_factory=dict, compare=False, repr=False)

    @property
    def undecided(self) -> str | None:
        """Says so where the episodes give no ground for a choice. The winner is then merely the first in the list."""
        if self.rankings:
            return None if self.shortlist else "Nothing separates the checkpoints: none has a finite held-out score."
        if len(self.entrants) == 1 or any(each.successes for each in self.entrants):
            return None
        episodes = sum(each.episodes for each in self.entrants)
        return f"Nothing separates the checkpoints: none succeeded in any of the {episodes} episodes."

    @property
    def shortlist(self) -> list[Checkpoint]:
        """Without a simulator, the winner and the checkpoints that the held-out data cannot separate from it."""
        first = next(iter(self.rankings.values()), Ranking([], 0))
        return [self.entrants[each.index].checkpoint for each in first.shortlist]

    @property
    def winner(self) -> Checkpoint:
        """The best checkpoint."""
        return self.entrants[0].checkpoint


def select_checkpoint(
    plan: Plan, output: str | os.PathLike[str], budget: int = 50, on_result: Callable[[Scored], object] = lambda _: None
) -> Selection:
    """Find the checkpoint that succeeds most often in distribution, with few rollouts.

    All play the same scenes, the worse half is dropped, and so on. The winner is then evaluated on fresh scenes.
    A plan without rollouts ranks the checkpoints by their robust action error on the held-out data instead.

    Args:
        plan: from :func:`make_plan`. Its rollouts and its held-out pass are the winner's.
        output: the folder for the records and ``selection.json``. Its episodes are reused where they still hold.
        budget: the episodes that choose, for each task, as a mean over the checkpoints.
        on_result: without rollouts, is given each checkpoint's results once they are stored.

    Returns:
        The ranking, and the winner's table.

    Example:
        >>> select_checkpoint(make_plan(["lightning_logs/version_0"]), "best").winner.path  # doctest: +SKIP
    """
    check_count("budget", budget)
    folder, plan = Path(output), plan.playing(split="test") if plan.rollouts else plan
    if plan.rollouts:
        check_start(plan, folder)
        with closing(CheckpointScorer(plan, folder)) as scorer:
            selection = _select(plan, folder / "race", budget, scorer)
    else:
        selection = _rank(plan, folder, on_result)
    summary: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "winner": None if selection.undecided else selection.winner.path.resolve(),
        "entrants": [
            vars(each) | {"checkpoint": _fields(each.checkpoint, _OF_A_CHECKPOINT)} for each in selection.entrants
        ],
        "confirmation": [_fields(row, _OF_A_ROW) for row in selection.confirmation],
    }
    if selection.rankings:
        summary["shortlist"] = [each.path.resolve() for each in selection.shortlist]
        summary["rankings"] = {loader: asdict(ranking) for loader, ranking in selection.rankings.items()}
    text = json.dumps(summary, indent=2, default=str) + "\n"
    plan.team.on_rank_zero(lambda: write_keeping(folder / FILE_NAME, text.encode()))
    if selection.undecided and not plan.team.rank:
        warnings.warn(selection.undecided, stacklevel=2)
    return selection


def _rank(plan: Plan, folder: Path, on_result: Callable[[Scored], object]) -> Selection:
    """Score every checkpoint on the held-out data, and rank them."""
    if plan.max_examples == 0:
        raise InputError("With no simulator and --max_examples 0, there is nothing to choose by.")
    scored = evaluate_checkpoints(plan, folder, on_result)
    for other in scored[1:]:
        _check_same_examples(scored[0], other)

    def rank(loader: str) -> Ranking:
        records = [each.result.records(each.checkpoint.origin, each.checkpoint.step)[0] for each in scored]
        return rank_checkpoints([*filter(None, records)], loader)

    loaders = [*scored[0].result.details]
    scored = [scored[each.index] for each in rank(loaders[0]).standings]
    entrants = [Entrant(each.checkpoint, 0, 0) for each in scored]
    return Selection(entrants, [], scored[0].mismatch, scored[0], rankings={name: rank(name) for name in loaders})


def _check_same_examples(one: Scored, other: Scored) -> None:
    examples = [{name: detail.examples for name, detail in each.result.details.items()} for each in (one, other)]
    unlike = differences(one.result.held_out_protocol, other.result.held_out_protocol)
    if unlike or examples[0] != examples[1]:
        cause = "they hold out other data" if examples[0] != examples[1] else "; ".join(unlike.values())[:300]
        raise InputError(
            f"The scores of {one.checkpoint.path} and {other.checkpoint.path} cannot be compared: {cause}. Select "
            "within each run, or give both one --config whose held-out data neither was trained on, with action_scale "
            "as numbers."
        )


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
