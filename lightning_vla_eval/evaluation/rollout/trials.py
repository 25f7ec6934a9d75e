"""Plays scenes with fixed actions and no policy, to check that an evaluation is a fair test."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from lightning_vla_eval.evaluation.checks.actions import actions_out_of_range, other_conventions
from lightning_vla_eval.evaluation.inference import isolate_rng
from lightning_vla_eval.evaluation.rollout.scheduler import Finished, RunningEpisode, Scheduler
from lightning_vla_eval.sim.pool import WorkerPool
from lightning_vla_eval.sim.simulator import ActionSpace, Done, Job
from lightning_vla_eval.sim.solved import zero_action
from lightning_vla_eval.sim.worker import SimulatorError

_WATCHED_EPISODES, _LONGEST_HOLD = 256, 50
_IDLE = (
    "Most episodes succeed after exactly {steps} steps, and zero actions succeed there too: the scenes seem to be "
    "already solved at reset, so the rate says nothing of the policy. Draw starts away from the goal."
)


@dataclass
class Trials:
    """Plays on a runner's workers between its evaluations, with at most ``simulators`` episodes at a time."""

    pool: WorkerPool
    simulators: int

    def solved(self, jobs: Sequence[Job]) -> list[Finished]:
        """The jobs that a step of doing nothing shows to be solved at reset."""
        ends = self._play(jobs, lambda space: zero_action(space.low, space.high)[None])
        return [(running, end) for running, end in ends if _has_ended(end, "solved_at_reset")]

    def wins_idle(self, jobs: Sequence[Job], steps: int) -> bool:
        """Whether this many zero actions succeed in all these jobs."""
        ends = self._play(jobs, lambda space: np.stack([zero_action(space.low, space.high)] * steps))
        return sum(_has_ended(end, "success") for _, end in ends) == len(jobs)

    def wins_clipped(self, job: Job, actions: np.ndarray) -> bool:
        """Whether these ``(steps, A)`` actions succeed once they are clipped to the declared range."""
        ends = self._play([job], lambda space: actions.clip(space.low, space.high))
        return any(_has_ended(end, "success") for _, end in ends)

    def _play(self, jobs: Sequence[Job], actions: Callable[[ActionSpace], np.ndarray]) -> list[Finished]:
        """Run the same actions from the start of each job, and give the episodes that end within them."""

        def act(episodes: list[RunningEpisode]) -> np.ndarray:
            return np.stack([actions(cast(ActionSpace, self.pool.action_space))] * len(episodes))

        with self.pool.in_use(), isolate_rng():
            return list(Scheduler(self.pool, act, 1, self.simulators).play(jobs, max_chunks=1))


@dataclass
class ActionLog:
    """The chunks of actions that the first episodes of an evaluation have run, and which of those succeeded."""

    chunks: dict[Job, list[np.ndarray]] = field(default_factory=dict)
    won: list[Job] = field(default_factory=list)
    won_at: dict[int, list[Job]] = field(default_factory=dict)

    def follow(self, episodes: Iterable[RunningEpisode]) -> None:
        """Follow those of these episodes that are about to take their first chunk."""
        if len(self.chunks) < _WATCHED_EPISODES:
            self.chunks.update((each.job, each.chunks) for each in episodes if not each.chunks)

    def note_end(self, running: RunningEpisode, end: Done | SimulatorError) -> None:
        """Take note of how an episode ended."""
        if _has_ended(end, "success") and self.chunks.get(running.job) is running.chunks:
            self.won.append(running.job)
            self.won_at.setdefault(cast(Done, end).steps, []).append(running.job)

    def conventions(self, trials: Trials, is_whole: bool) -> dict[str, str]:
        """By kind, the signs of actions in another convention, or of no effect. Most show only in whole episodes."""
        space, episodes = cast(ActionSpace, trials.pool.action_space), list(self.chunks.values())
        if episodes and (found := actions_out_of_range(np.concatenate([chunks[0] for chunks in episodes]), space)):
            # A success that needs those values shows an environment that takes more than it declares.
            is_meant = self.won and not trials.wins_clipped(self.won[0], np.concatenate(self.chunks[self.won[0]]))
            return {} if is_meant else {"range": found}
        # A goal that must be held shows no solved start at the first step, but then all succeed at the same one.
        steps, jobs = max(self.won_at.items(), key=lambda pair: len(pair[1]), default=(0, []))
        if 1 < steps <= _LONGEST_HOLD and len(jobs) >= max(4, len(episodes) / 2) and trials.wins_idle(jobs[:4], steps):
            return {"idle": _IDLE.format(steps=steps)}
        # A policy that mostly succeeds has the right convention, whatever its actions look like.
        is_failing = is_whole and 2 * len(self.won) < len(episodes)
        return other_conventions(list(map(np.concatenate, episodes)), space) if is_failing else {}


def _has_ended(end: Done | SimulatorError, outcome: str) -> bool:
    return isinstance(end, Done) and end.outcome == outcome
