"""Scores checkpoints on held-out data and in rollouts, into a folder that ``report`` reads."""

import os
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from lightning_vla_eval.analysis import score_records
from lightning_vla_eval.analysis.score_records import HeldOutScores, add_scores, read_scores
from lightning_vla_eval.evaluation import RolloutRunner
from lightning_vla_eval.evaluation.team import Team
from lightning_vla_eval.report.clips import episode_gif, save_clip
from lightning_vla_eval.sim import Evaluation, RecordFile, read_records, records
from lightning_vla_eval.sim.worker import SimulatorError
from lightning_vla_eval.study.checkpoints import Checkpoint
from lightning_vla_eval.study.journal import FOLDER_NAME, Journal
from lightning_vla_eval.study.loading import Loader
from lightning_vla_eval.study.plan import Plan

_Key = tuple[str, str | None, int]


@dataclass(frozen=True)
class Scored:
    """One checkpoint's results.

    Attributes:
        scores: the held-out scores under the callback's keys. Empty without held-out data.
        reused: how many of the episodes an earlier call had played.
    """

    checkpoint: Checkpoint
    scores: dict[str, float]
    evaluation: Evaluation | None
    reused: int


def evaluate_checkpoints(
    plan: Plan, output: str | os.PathLike[str], on_result: Callable[[Scored], object] = lambda _: None
) -> list[Scored]:
    """Carry out a plan. What ``output`` holds of it already is not done again.

    Raises:
        ValueError: before any work, where ``output`` holds results that these would replace.
    """
    folder, results = Path(output), []
    journals = open_journals(plan, folder)
    with RolloutRunner(plan.rollouts, plan.team) if plan.rollouts else nullcontext() as runner:
        recorder = Recorder(folder, runner, plan.team)
        for journal in journals:
            results.append(recorder.score(journal))
            on_result(results[-1])
    return results


def open_journals(plan: Plan, folder: Path) -> list[Journal]:
    """One for each checkpoint. Whatever stands against the work is raised here."""
    plan.check_same_everywhere()
    plan.team.lead(lambda: check_output(folder))
    return [Journal(folder, plan, checkpoint) for checkpoint in plan.configs]


def check_output(folder: Path) -> None:
    """A training run's records have the same runs and steps, and would be replaced."""
    has_records = any((folder / name).exists() for name in (records.FILE_NAME, score_records.FILE_NAME))
    if has_records and not (folder / FOLDER_NAME).is_dir():
        raise ValueError(
            f"{folder} holds records that were made elsewhere. Give another --output, such as {folder}/test."
        )
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--output must be a folder, but {folder} is a file.")


class Recorder:
    """Fills in what a folder lacks. Weights are loaded only where there is work for them. Rank 0 writes."""

    def __init__(self, folder: Path, runner: RolloutRunner | None, team: Team) -> None:
        self._folder, self._runner, self._team = folder, runner, team
        self._loader, self._file = Loader(), RecordFile(folder)
        self._scores, self._stored = team.lead(self._read)

    def score(self, journal: Journal) -> Scored:
        key = journal.checkpoint.run, journal.plan.name, journal.checkpoint.step
        scores = {} if journal.plan.max_examples == 0 else self._held_out(journal, key)
        if not scores and not self._runner:
            raise ValueError("There is nothing to evaluate: neither held-out data nor rollouts.")
        evaluation, reused = self._rollouts(journal, key, self._runner) if self._runner else (None, 0)
        return Scored(journal.checkpoint, scores, evaluation, reused)

    def _read(self) -> tuple[dict[_Key, dict[str, float]], dict[_Key, Evaluation]]:
        scores = read_scores(self._folder) if (self._folder / score_records.FILE_NAME).exists() else []
        evaluations = read_records(self._folder) if self._file.path.exists() else []
        return {record.key: record.scores for record in scores}, {each.key: each for each in evaluations}

    def _held_out(self, journal: Journal, key: _Key) -> dict[str, float]:
        checkpoint = journal.checkpoint
        if journal.is_begun and key in self._scores:
            return self._scores[key]
        scores = self._loader.load(journal.plan, checkpoint).evaluate(with_rollouts=False, step=checkpoint.step).scores

        def store() -> None:
            journal.begin()
            add_scores(self._folder, HeldOutScores(*key, checkpoint.training_seed, scores))

        if scores:
            self._team.lead(store)
        return scores

    def _rollouts(self, journal: Journal, key: _Key, runner: RolloutRunner) -> tuple[Evaluation, int]:
        checkpoint, jobs = journal.checkpoint, runner.rollouts.jobs()
        missing = journal.missing(jobs)
        if not missing and key in self._stored and self._stored[key].episodes == journal.episodes(jobs):
            return self._stored[key], len(jobs)
        # One episode at least, since the protocol is known only once the policy has acted.
        result = journal.play(missing or jobs[-1:], self._loader, runner)
        evaluation = Evaluation(*key, checkpoint.training_seed, result.protocol, journal.episodes(jobs))

        def store() -> None:
            self._file.add(evaluation)
            try:
                for episode, film in runner.film(result):
                    save_clip(self._folder, evaluation, episode, episode_gif(episode, film.frames, film.frame_seconds))
            except SimulatorError as error:
                warnings.warn(f"The failures of {checkpoint.path} could not be filmed: {error}", stacklevel=2)

        self._team.lead(store)
        return evaluation, len(jobs) - len(result.episodes)
