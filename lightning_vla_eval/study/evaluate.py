"""Scores checkpoints on held-out data and in rollouts, into a folder that ``report`` reads."""

import os
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.evaluation import Evaluator, Result, RolloutRunner
from lightning_vla_eval.evaluation.checks.samples import are_tied
from lightning_vla_eval.records import REFERENCE, Episode, Evaluation, HeldOutScores, read_records, read_scores
from lightning_vla_eval.records.files import EPISODES_FILE, SCORES_FILE
from lightning_vla_eval.records.types import comparable, differences
from lightning_vla_eval.report.writer import RunWriter
from lightning_vla_eval.sim.simulator import Job
from lightning_vla_eval.study.checkpoints import (
    ChangedCheckpoint,
    Checkpoint,
    UnusableCheckpoint,
    ends_the_command,
    pass_over,
)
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
        outdated: why the episodes of an earlier call were not reused, if there were any.
    """

    checkpoint: Checkpoint
    scores: dict[str, float]
    evaluation: Evaluation | None
    reused: int
    mismatch: str | None = None
    result: Result = field(default_factory=Result, compare=False, repr=False)
    outdated: str | None = field(default=None, compare=False)


def evaluate_checkpoints(
    plan: Plan, output: str | os.PathLike[str], on_result: Callable[[Scored], object] = lambda _: None
) -> list[Scored]:
    """Score each checkpoint of a plan. It warns of one whose scores are not those that training logged.

    Args:
        plan: from :func:`make_plan`.
        output: the folder for the records. What it holds stays, and its episodes are reused where they still hold.
        on_result: is given each checkpoint's results once they are stored.

    Returns:
        Each checkpoint's results, in the plan's order. A file that has been overwritten meanwhile is scored as what it
        is now. One that is gone, or that was found in a folder and does not fit the model, costs a warning.

    Example:
        >>> for each in evaluate_checkpoints(make_plan(["lightning_logs/version_0"]), "results"):  # doctest: +SKIP
        ...     print(each.checkpoint.step, each.scores["val/energy_score"])
    """
    check_start(plan, Path(output))
    results, unusable = [], []
    with closing(CheckpointScorer(plan, Path(output))) as scorer:
        for checkpoint in plan.configs:
            try:
                results.append(_score_as_it_is(scorer, plan, checkpoint))
            except UnusableCheckpoint as error:
                if ends_the_command(error, checkpoint, plan.team.size):
                    raise
                unusable.append(error)
            else:
                on_result(results[-1])
    if unusable and not results:
        raise unusable[0]
    for cause in unusable:
        pass_over(cause)
    return results


def _score_as_it_is(scorer: "CheckpointScorer", plan: Plan, checkpoint: Checkpoint, tries: int = 3) -> Scored:
    try:
        return scorer.score(plan, checkpoint)
    except ChangedCheckpoint as error:
        if tries == 1 or plan.team.size > 1:
            raise
        plan = plan.reread(checkpoint)
        (now,) = plan.configs
        warnings.warn(f"{error} It is scored as what it holds now, step {now.step}.", stacklevel=2)
    return _score_as_it_is(scorer, plan, now, tries - 1)


def check_start(plan: Plan, folder: Path) -> None:
    """Raise whatever stands against the work."""
    plan.check_same_everywhere()
    plan.team.on_rank_zero(lambda: check_output(folder))


def check_output(folder: Path) -> None:
    """Refuse a training run's folder: its records are what the commands' results are checked against."""
    if any((folder / name).exists() for name in (EPISODES_FILE, SCORES_FILE)) and not (folder / FOLDER_NAME).is_dir():
        raise InputError(
            f"{folder} holds records that were made elsewhere. Give another --output, such as {folder}/test."
        )
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output must be a folder, but {folder} is a file.")


class CheckpointScorer:
    """Scores one checkpoint at a time with the same workers, and adds the records to a folder. Close it."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._runner = RolloutRunner(plan.rollouts, plan.team) if plan.rollouts else None
        self._loader, self._logs, self.writer = CheckpointLoader(self._runner), TrainingLogs(), RunWriter(folder)
        self._latest: tuple[Checkpoint, dict[str, float]] | None = None
        stored: list[Any] = []
        for name, read in ((SCORES_FILE, read_scores), (EPISODES_FILE, read_records)):
            stored += plan.team.on_rank_zero(partial(read, folder) if (folder / name).exists() else list)
        self._stored = {_slot(record): record for record in stored}

    def close(self) -> None:
        """End the workers."""
        self.writer.close()
        if self._runner:
            self._runner.close()

    def score(
        self,
        plan: Plan,
        checkpoint: Checkpoint,
        saved_at: Path | None = None,
        chosen_on: Collection[Episode] | None = None,
    ) -> Scored:
        """Give a checkpoint all its results, and store them.

        Args:
            saved_at: where it was saved, if this is a copy.
            chosen_on: the episodes by which ``select`` chose it.
        """
        saved = replace(checkpoint, path=saved_at or checkpoint.path)
        jobs = plan.rollouts.jobs() if plan.rollouts else []
        cache = EpisodeCache(self.writer.folder, plan, checkpoint)
        result, reused, found = self._loader.run(plan, checkpoint, partial(self._evaluate, cache, jobs))
        cautions = [*checkpoint.logged.get("cautions", ()), *result.cautions, *found.values()]
        cautions += self._same_as_latest(saved, result)
        if mismatch := self._compare_with_logs(plan, checkpoint, saved, result):
            mismatch = f"{saved.path} does not reproduce step {saved.step} of its run: {mismatch}"
            plan.team.on_rank_zero(lambda: warnings.warn(mismatch, ReproductionWarning, stacklevel=2))
        result = replace(result, cautions=list(dict.fromkeys([*cautions, *filter(None, [mismatch])])))
        scores, evaluation = result.records(
            checkpoint.origin, checkpoint.step, checkpoint=checkpoint.digest, cautions=result.cautions
        )
        if evaluation and evaluation.protocol["split"] == "test":
            before = plan.team.on_rank_zero(lambda: self._logs.scenes(saved, plan.configs[checkpoint].file))
            before |= {(episode.task, episode.scene) for episode in chosen_on or ()}
            seen = {each.scene for each in evaluation.episodes if each.scene and (each.task, each.scene) in before}
            evaluation = replace(evaluation, seen=sorted(seen), selected=chosen_on is not None)
        plan.team.on_rank_zero(partial(self._store, scores, evaluation, result))
        return Scored(saved, result.scores, evaluation, reused, mismatch, result, cache.outdated)

    def play(self, plan: Plan, cache: EpisodeCache, jobs: Sequence[Job]) -> list[Episode]:
        """These episodes of the cache's checkpoint, of any split. Only those that the cache lacks are played."""
        if cache.missing(jobs):
            self._loader.run(plan, cache.checkpoint, partial(self._play, cache, jobs, False))
        return cache.episodes(jobs)

    def _evaluate(
        self, cache: EpisodeCache, jobs: Sequence[Job], evaluator: Evaluator, policy: Any, context: Any
    ) -> tuple[Result, int, dict[str, str]]:
        """The result, how many episodes were reused, and the cautions, to which the loader may yet add."""
        # Held-out scores are never reused: only the whole pass could show that the data is still the same.
        held_out = evaluator.evaluate(policy, rollouts=False, context=context)
        if not jobs:
            return held_out, 0, evaluator.cautions
        played, reused = self._play(cache, jobs, True, evaluator, policy, context)
        of_held_out: dict = {
            name: getattr(held_out, name) for name in ("scores", "sampled_chunks", "details", "held_out_protocol")
        }
        return replace(played, **of_held_out, seconds={}), reused, evaluator.cautions

    def _play(
        self, cache: EpisodeCache, jobs: Sequence[Job], videos: bool, evaluator: Evaluator, policy: Any, context: Any
    ) -> tuple[Result, int]:
        """The result of all these jobs, and how many of them had been played before."""
        runner = cast(RolloutRunner, self._runner)
        cache.open(partial(runner.trace, policy, context), runner.source_files)
        missing = cache.missing(jobs)
        played = evaluator.evaluate(
            policy, held_out=False, videos=videos, context=context, jobs=missing, on_episode=cache.append
        )
        cache.update(played.episodes)
        protocol = played.protocol | {"execute": cache.execute or played.protocol["execute"]}
        return replace(played, episodes=cache.episodes(jobs), protocol=protocol), len(jobs) - len(missing)

    def _store(self, scores: HeldOutScores | None, evaluation: Evaluation | None, result: Result) -> None:
        """Add the records, unless they are the folder's latest of their checkpoint already."""

        def if_new(record: Any) -> Any:
            earlier = self._stored.get(_slot(record)) if record else None
            is_known = (
                earlier
                and (earlier, earlier.protocol) == (record, record.protocol)
                and {*record.cautions} <= {*earlier.cautions}
            )
            if record is None or (is_known and not getattr(record, "selected", False)):
                return None
            self._stored[_slot(record)] = record
            return record

        (self.writer.folder / FOLDER_NAME).mkdir(parents=True, exist_ok=True)  # it marks the folder as a command's
        self.writer.store(if_new(scores), if_new(evaluation), result.videos)

    def _same_as_latest(self, checkpoint: Checkpoint, result: Result) -> list[str]:
        """A caution where a run's checkpoints of two steps score exactly alike."""
        (earlier, scores), self._latest = self._latest or (checkpoint, {}), (checkpoint, result.scores)
        if not are_tied(scores, result.scores) or earlier.run != checkpoint.run or earlier.step == checkpoint.step:
            return []
        caution = (
            f"Steps {earlier.step} and {checkpoint.step} have exactly the same held-out scores, so the policy does not "
            "follow training. It may be built on a copy that is never updated, or on an average that has not started."
        )
        warnings.warn(caution, stacklevel=2)
        return [caution]

    def _compare_with_logs(self, plan: Plan, checkpoint: Checkpoint, saved: Checkpoint, result: Result) -> str | None:
        config = plan.configs[checkpoint]
        scores, protocol, logged = plan.team.on_rank_zero(lambda: self._logs.find(saved, plan.name, config.file))
        scales = [
            [*filter(None, each.get("action_scale", {}).values())] for each in (protocol, result.held_out_protocol)
        ]
        if plan.max_examples is not None or scales[0] != scales[1]:  # another subset or scale has other scores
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
        jobs = again.required_rollouts().jobs()[:_REPLAYED_EPISODES]

        def replay(evaluator: Evaluator, policy: Any, context: Any) -> Result:
            return evaluator.evaluate(policy, held_out=False, context=context, jobs=jobs)

        try:
            return unlike_episodes(logged.episodes, self._loader.run(plan, checkpoint, replay).episodes)
        except ChangedCheckpoint:
            return None


def _slot(record: Evaluation | HeldOutScores) -> object:
    """A checkpoint's held-out scores have one, and its episodes one for each split."""
    return record.key, record.checkpoint, record.protocol.get("split")
