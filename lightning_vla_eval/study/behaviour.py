"""Tests whether a policy and a simulator still do what they did when episodes were stored."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lightning_vla_eval.evaluation import Rollouts
from lightning_vla_eval.records import Episode
from lightning_vla_eval.sim import Scene
from lightning_vla_eval.sim.simulator import Job

#: Episodes, each with the policy's chunks of actions in it.
Trace = list[tuple[Episode, np.ndarray]]
#: ``RolloutRunner.trace`` for one policy.
Tracer = Callable[[Sequence[Job], Mapping[Job, np.ndarray]], Trace]
_LEAST_TRACED = 3
#: How far an action may differ, as a share of the largest in its dimension. Other threads round differently.
_TOLERANCE = 1e-4


def jobs_to_trace(rollouts: Rollouts) -> list[Job]:
    """An episode of each condition and of each task, and three at least."""
    names, tasks = rollouts.condition_names, rollouts.suite.tasks
    count, numbers = max(len(names), len(tasks), _LEAST_TRACED), rollouts.episode_count
    scenes = [
        Scene(
            rollouts.seed,
            str(rollouts.split),
            tasks[i * len(tasks) // count].name,
            rollouts.first_episode + i % numbers,
        )
        for i in range(count)
    ]
    return list(dict.fromkeys(Job(scene, names[i % len(names)]) for i, scene in enumerate(scenes)))


def job_of(episode: Episode, rollouts: Rollouts) -> Job:
    """The job that plays an episode again."""
    return Job(Scene(rollouts.seed, str(rollouts.split), episode.task, episode.episode), episode.condition)


def unlike_trace(stored: Trace, rollouts: Rollouts, trace: Tracer, repeats: bool = True) -> str | None:
    """Run the stored actions again, and say so where the policy would act otherwise or an episode ends otherwise.

    Only a policy that ``repeats`` is held to its actions.
    """
    follow = {job_of(episode, rollouts): chunks for episode, chunks in stored}
    for (before, chunks), (now, again) in zip(stored, trace(list(follow), follow), strict=True):
        if "error" in (before.outcome, now.outcome):
            continue
        shared = min(len(chunks), len(again))
        if repeats and shared and not _are_close(chunks[:shared], again[:shared]):
            return "the policy acts otherwise now"
        if not ends_alike(before, now):
            return "the simulator behaves otherwise now"
    return None


def ends_alike(one: Episode, other: Episode) -> bool:
    """Whether two episodes are the same, but for the last digits of their progress."""
    mine, theirs = (vars(each) | {"progress": 0} for each in (one, other))
    return mine == theirs and math.isclose(one.progress, other.progress, abs_tol=_TOLERANCE)


def _are_close(one: np.ndarray, other: np.ndarray) -> bool:
    sizes = np.nan_to_num(abs(one), posinf=0).max(axis=(0, 1))
    return one.shape == other.shape and bool(np.isclose(one, other, 0, _TOLERANCE * sizes, equal_nan=True).all())
