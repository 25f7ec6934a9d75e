"""Scores checkpoints on held-out data and in rollouts, into a folder that ``report`` reads."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.evaluation import Evaluator, Result, RolloutRunner
from lightning_vla_eval.records import REFERENCE, Episode, Evaluation, read_records, read_scores
from lightning_vla_eval.records.files import EPISODES_FILE, SCORES_FILE
from lightning_vla_eval.records.types import comparable, differences
from lightning_vla_eval.report.writer import RunWriter
from lightning_vla_eval.sim.simulator import Job
from lightning_vla_eval.study.checkpoints import Checkpoint
from lightning_vla_eval.study.episode_cache import FOLDER_NAME, EpisodeCache
from lightning_vla_eval.study.loading import CheckpointLoader
from lightning_vla_eval.study.plan import Plan
from lightning_vla_eval.study.reproduction import ReproductionWarning, TrainingLogs, unlike_episodes, unlike_scores

#: How many of training's episodes are played again, where nothing else can be compared with its logs.
_REPLAYED_EPISODES = 10


@dataclass(frozen=True)
class Scored:
    """One checkpoint's results.

    Attributes:
        scores: the held-out scores under the callback's keys. Empty without held-out data.
        evaluation: the episodes. None without rollouts.
        reused: how many of the episodes an earlier call had played.
        mismatch: says how these differ from what training logged for the same step, if they do.
        result: all of it as an :class:`Evaluator` gives it, with the keys' values and modes.
    """

    checkpoint: Checkpoint
    scores: dict[str, float]
    evaluation: Evaluation | None
    reused: int
    mismatch: str | None = None
    result: Result = field(default_factory=Result, compare=False, repr=False)


def evaluate_checkpoints(
    plan: Plan, output: str | os.PathLike[str], on_result: Callable[[Scored], object] = lambda _: None
) -> list[Scored]:
    """Score each checkpoint of a plan. It warns of one whose scores are not those that training logged.

    Args:
        plan: from :func:`make_plan`.
        output: the folder for the records. What it holds of this plan already is not done again.
        on_result: is given each checkpoint's results once they are stored.

    Returns:
        Each checkpoint's results, in the plan's order.

    Raises:
        ValueError: before any work, where ``output`` holds results that these would replace.

    Example:
        >>> for each in evaluate_checkpoints(make_plan(["lightning_logs/version_0"]), "results"):  # doctest: +SKIP
        ...     print(each.checkpoint.step, each.scores["val/energy_score"])
    """
    caches, results = open_caches(plan, Path(output)), []
    with closing(CheckpointScorer(plan, Path(output))) as scorer:
        for cache in caches:
            results.append(scorer.score(plan, cache))
            on_result(results[-1])
    return results


def open_caches(plan: Plan, folder: Path) -> list[EpisodeCache]:
    """One for each checkpoint. Whatever stands against the work is raised here."""
    plan.check_same_everywhere()
    plan.team.on_rank_zero(lambda: check_output(folder))
    return [EpisodeCache(folder, plan, checkpoint) for checkpoint in plan.configs]


def check_output(folder: Path) -> None:
    """Refuse a training run's folder: its records have the same runs and steps, and would be replaced."""
    if any((folder / name).exists() for name in (EPISODES_FILE, SCORES_FILE)) and not (folder / FOLDER_NAME).is_dir():
        raise InputError(
            f"{folder} holds records that were made elsewhere. Give another --output, such as {folder}/test."
        )
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output must be a folder, but {folder} is a file.")


class CheckpointScorer:
    """Fills in the results that a folder lacks, and loads weights only where there is work for them. Close it."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        def read() -> tuple[dict, dict]:
            scores = read_scores(folder) if (folder / SCORES_FILE).exists() else []
            evaluations = read_records(folder) if (folder / EPISODES_FILE).exists() else []
            return {each.key: each.scores for each in scores}, {each.key: each for each in evaluations}

        self._scores, self._evaluations = plan.team.on_rank_zero(read)
        self._runner = RolloutRunner(plan.rollouts, plan.team) if plan.rollouts else None
        self._loader, self._logs, self.writer = CheckpointLoader(self._runner), TrainingLogs(), RunWriter(folder)

    def close(self) -> None:
        """End the workers."""
        self.writer.close()
        if self._runner:
            self._runner.close()

    def score(self, plan: Plan, cache: EpisodeCache, origin: Path | None = None) -> Scored:
        """Give the cache's checkpoint all its results. ``origin`` is where it was saved, if this is a copy."""
        checkpoint, jobs = cache.checkpoint, plan.rollouts.jobs() if plan.rollouts else []
        self.writer.run, self.writer.training_seed = checkpoint.run, checkpoint.training_seed
        result, stored = self._stored(plan, cache, jobs)
        # Without a whole record, one episode at least is played: the protocol is known only once the policy has acted.
        missing = [] if stored else cache.missing(jobs) or jobs[-1:]
        if missing or not (result.scores or (jobs and plan.max_examples == 0)):
            result = self._loader.run(plan, checkpoint, partial(self._complete, plan, cache, result, missing))
        saved = replace(checkpoint, path=origin or checkpoint.path)
        if mismatch := self._compare_with_logs(plan, checkpoint, saved, result):
            mismatch = f"{saved.path} does not reproduce step {saved.step} of its run: {mismatch}"
            plan.team.on_rank_zero(lambda: warnings.warn(mismatch, ReproductionWarning, stacklevel=2))
        evaluation = stored or result.records(checkpoint.run, checkpoint.step, checkpoint.training_seed)[1]
        return Scored(saved, result.scores, evaluation, len(jobs) - len(missing), mismatch, result)

    def _stored(self, plan: Plan, cache: EpisodeCache, jobs: Sequence[Job]) -> tuple[Result, Evaluation | None]:
        """What the folder holds of this evaluation, and the record of its rollouts if that is whole."""
        key = cache.checkpoint.run, plan.name, cache.checkpoint.step
        result = plan.configs[cache.checkpoint].summary.empty_result
        scores = self._scores.get(key, {}) if cache.is_begun and plan.max_examples != 0 else {}
        result = replace(result, scores=scores, suite=plan.rollouts.suite if plan.rollouts else None)
        stored = self._evaluations.get(key)
        if stored is None or cache.missing(jobs) or stored.episodes != cache.episodes(jobs):
            return result, None
        return replace(result, episodes=stored.episodes, protocol=stored.protocol), stored

    def _complete(
        self,
        plan: Plan,
        cache: EpisodeCache,
        result: Result,
        missing: list[Job],
        evaluator: Evaluator,
        policy: Any,
        context: Any,
    ) -> Result:
        """Add what the result lacks, and store each part as soon as it is there."""

        def store(part: Result) -> None:
            cache.append()
            self.writer.store(part, cache.checkpoint.step)

        if not result.scores and (held_out := evaluator.evaluate(policy, rollouts=False, context=context)).scores:
            result = replace(result, scores=held_out.scores, sampled_chunks=held_out.sampled_chunks)
            plan.team.on_rank_zero(partial(store, held_out))
        if missing:
            options: dict = {"context": context, "jobs": missing, "on_episode": cache.append}
            played = evaluator.evaluate(policy, held_out=False, videos=True, **options)
            cache.update(played.episodes)
            played = replace(played, episodes=cache.episodes(plan.required_rollouts().jobs()))
            result = replace(result, episodes=played.episodes, protocol=played.protocol)
            plan.team.on_rank_zero(partial(store, played))
        return result

    def play(self, plan: Plan, cache: EpisodeCache, jobs: Sequence[Job]) -> list[Episode]:
        """These episodes of the cache's checkpoint, of any split. Only those that the cache lacks are played."""

        def play_missing(evaluator: Evaluator, policy: Any, context: Any) -> Result:
            return evaluator.evaluate(policy, held_out=False, context=context, jobs=missing, on_episode=cache.append)

        if missing := cache.missing(jobs):
            cache.update(self._loader.run(plan, cache.checkpoint, play_missing).episodes)
        return cache.episodes(jobs)

    def _compare_with_logs(self, plan: Plan, checkpoint: Checkpoint, saved: Checkpoint, result: Result) -> str | None:
        config = plan.configs[checkpoint]
        scores, logged = plan.team.on_rank_zero(lambda: self._logs.find(saved, plan.name, config.file))
        if plan.max_examples is not None:  # another subset has other scores
            scores = {}
        if mismatch := unlike_scores(scores, result.scores, config.trainer.get("precision")):
            return mismatch
        if logged is None or not result.episodes:
            return None
        unlike = differences(comparable(logged.protocol), comparable(result.protocol))
        if not unlike:
            return unlike_episodes(logged.episodes, result.episodes)
        if unlike.keys() != {"split"} or (scores and result.scores):
            return None
        count = min(logged.protocol["episodes"], -(-_REPLAYED_EPISODES // len(plan.required_rollouts().suite.tasks)))
        first = min(episode.episode for episode in logged.episodes)
        again = plan.playing(
            split=logged.protocol["split"], conditions=[REFERENCE], episodes=count, first_episode=first
        )
        cache = EpisodeCache(self.writer.folder / "reproduction", again, checkpoint, overwrite=True)
        return unlike_episodes(
            logged.episodes, self.play(plan, cache, again.required_rollouts().jobs()[:_REPLAYED_EPISODES])
        )
