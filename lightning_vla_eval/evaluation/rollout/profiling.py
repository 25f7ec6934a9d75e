"""Where the time goes when one policy drives one simulator, one after the other."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch

from lightning_vla_eval._arguments import InputError, check_count
from lightning_vla_eval.evaluation.inference import InferenceContext
from lightning_vla_eval.evaluation.rollout.actor import Actor
from lightning_vla_eval.evaluation.rollout.scheduler import RunningEpisode
from lightning_vla_eval.evaluation.rollout.settings import Rollouts
from lightning_vla_eval.policy import Policy, SamplerPolicy
from lightning_vla_eval.records.types import NON_FINITE
from lightning_vla_eval.sim.simulator import Observed, Simulator, play_episode


@dataclass(frozen=True)
class Timing:
    """How often a part was called, and the seconds that all the calls took."""

    calls: int
    seconds: float

    @property
    def each(self) -> float:
        return self.seconds / self.calls


@dataclass(frozen=True)
class Profile:
    """Wall-clock times of a warm simulator. ``loading`` is the seconds that warming it took.

    Attributes:
        execute: the control steps for each call of the policy.
        control_rate: the control steps in a simulated second.
    """

    observation: Timing
    step: Timing
    policy: Timing
    reset: Timing
    loading: float
    execute: int
    control_rate: float

    @property
    def loop_seconds(self) -> float:
        return self.observation.seconds + self.step.seconds + self.policy.seconds

    @property
    def hertz(self) -> float:
        """Control steps a second, between resets."""
        return self.step.calls / self.loop_seconds


def profile_loop(
    rollouts: Rollouts, policy: Policy | None = None, steps: int = 200, context: InferenceContext | None = None
) -> Profile:
    """Play at least ``steps`` control steps of the first task's reference condition, in this process.

    Without a policy the actions are zero, and the policy's time is that of making its batch.
    """
    check_count("steps", steps)
    jobs = replace(rollouts.with_default_split("validation"), conditions=[]).jobs()[: rollouts.episode_count]
    begun = time.perf_counter()
    simulator, times = Simulator(rollouts.suite), defaultdict[str, list[float]](list)
    with closing(simulator.env) as env:
        space = simulator.action_space
        if policy is None:
            chunk = torch.zeros(1, rollouts.execute or rollouts.suite.default_execute, len(space.low))
            policy = SamplerPolicy(lambda observation: chunk)
        context = context or InferenceContext.of(policy)
        actor = Actor(policy, rollouts, context)
        act = _timed(actor.act, times, "act")
        for name in ("reset", "observe", "step"):
            setattr(env, name, _timed(getattr(env, name), times, name))

        def next_actions(episode: RunningEpisode, least: int, observed: Observed) -> np.ndarray | None:
            episode.observed = observed
            return act([episode], space)[0] if len(times["step"]) < least else None

        def play_for(least: int) -> None:
            for job in cycle(jobs):
                done = play_episode(
                    simulator.handle, job, partial(next_actions, RunningEpisode(job), least), actor.history
                )
                if done and done.detail == NON_FINITE:
                    raise InputError("The policy gives non-finite actions, so there is no loop to time.")
                if len(times["step"]) >= least:
                    return

        with context.evaluating(policy):
            play_for(1)
            loading = time.perf_counter() - begun
            times.clear()
            play_for(steps)
    observe, step, acted, reset = (Timing(len(times[n]), sum(times[n])) for n in ("observe", "step", "act", "reset"))
    return Profile(observe, step, acted, reset, loading, actor.execute, env.control_rate)


def _timed(function: Callable[..., Any], times: dict[str, list[float]], name: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        times[name].append(time.perf_counter() - start)
        return result

    return call
