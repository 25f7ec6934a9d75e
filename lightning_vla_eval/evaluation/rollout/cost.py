"""Estimates what one evaluation will cost, from the few chunks of the start-up check."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lightning_vla_eval.evaluation.rollout.scheduler import RunningEpisode
from lightning_vla_eval.evaluation.rollout.settings import Rollouts
from lightning_vla_eval.sim.simulator import Job

Act = Callable[[list[RunningEpisode]], np.ndarray]


@dataclass(frozen=True)
class Cost:
    """One evaluation's size, and the seconds that its policy and its simulators need if no episode ends early."""

    rollouts: Rollouts
    max_steps: int
    policy: float
    simulators: float

    def __str__(self) -> str:
        rollouts, parts = self.rollouts, (self.policy, self.simulators)
        seconds = sum(parts) if rollouts.workers == 0 else max(parts)  # workers simulate while the policy works
        sizes = len(rollouts.suite.tasks), len(rollouts.condition_names), rollouts.episode_count
        unit, size = ("h", 3600) if seconds > 7200 else ("min", 60) if seconds > 120 else ("s", 1)
        slower = "policy" if self.policy > self.simulators else "simulators"
        return (
            f"Each evaluation plays {math.prod(sizes):,} episodes of {rollouts.suite.name} (tasks x conditions x "
            f"episodes: {' x '.join(map(str, sizes))}). If all run for {self.max_steps} steps, that takes roughly "
            f"{math.ceil(seconds / size)} {unit}, mostly in the {slower}, plus any loading."
        )


class TimedAct:
    """Wraps a scheduler's ``act``, and notes how long the simulators take between two of an episode's chunks."""

    def __init__(self, act: Act) -> None:
        self._act, self._in_policy, self._gap = act, 0.0, math.inf
        self._left: dict[RunningEpisode, float] = {}

    def __call__(self, episodes: list[RunningEpisode]) -> np.ndarray:
        start = time.perf_counter()
        now = start - self._in_policy  # a clock that stands still while the policy works
        self._gap = min([self._gap, *(now - self._left[each] for each in episodes if each in self._left)])
        self._left |= dict.fromkeys(episodes, now)
        actions = self._act(episodes)
        self._in_policy += time.perf_counter() - start
        return actions

    def cost(self, rollouts: Rollouts, jobs: list[Job], batch: int, workers: int) -> Cost | None:
        """Time the policy on a full batch, and scale both sides to these jobs. None where no episode went on."""
        if math.isinf(self._gap):
            return None
        last, seconds = next(reversed(self._left)), []
        for _ in range(2):  # the first call of a new size may compile
            copies = [RunningEpisode(last.job) for _ in range(batch)]
            for each in copies:
                each.observed, each.chunks = last.observed, last.chunks
            start = time.perf_counter()
            execute = self._act(copies).shape[1]
            seconds.append(time.perf_counter() - start)
        chunks = len(jobs) * math.ceil(last.observed.start.max_steps / execute)
        each_chunk = self._gap / math.ceil(len(self._left) / workers)
        return Cost(
            rollouts, last.observed.start.max_steps, min(seconds) * chunks / batch, each_chunk * chunks / workers
        )
