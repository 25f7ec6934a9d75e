"""Runs episodes on one environment, by the rules that every suite shares, in answer to commands."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.records import Outcome
from lightning_vla_eval.records.types import NON_FINITE
from lightning_vla_eval.sim.solved import looks_solved, starts_solved
from lightning_vla_eval.sim.sources import source_files
from lightning_vla_eval.sim.suite import Environment, Observation, Scene, Start, Suite


@dataclass(frozen=True)
class Job:
    """One episode to play: a scene, under the condition with this name."""

    scene: Scene
    condition: str

    @property
    def order(self) -> tuple[str, str, int]:
        """The ``order`` of the episode that this job gives."""
        return self.condition, self.scene.task, self.scene.episode


@dataclass
class Reset:
    """Reset to a job. With ``history`` T > 1, each observation holds the last T control steps."""

    job: Job
    history: int


@dataclass
class Step:
    """Run these ``(steps, A)`` actions, or as many as the episode lasts."""

    actions: np.ndarray


@dataclass
class Replay:
    """Play a finished episode's actions again, and film it."""

    job: Job
    actions: np.ndarray


@dataclass
class Observed:
    """The episode goes on, and its next chunk is due."""

    observation: Observation
    start: Start


@dataclass
class Done:
    """The episode has ended. The fields are those of ``Episode``."""

    outcome: Outcome
    steps: int
    progress: float
    detail: str = ""


@dataclass
class Video:
    """A replay's ``(H, W, 3)`` frames, the seconds between them, and how it ended."""

    frames: list[np.ndarray]
    frame_seconds: float
    done: Done | None


@dataclass
class ActionSpace:
    """The bounds of one action, each of shape ``(A,)``."""

    low: np.ndarray
    high: np.ndarray


@dataclass
class Sources:
    """Asks for the user's source files that the simulator's process has imported, and answers with them."""

    files: dict[str, Path] = field(default_factory=dict)


Command = Reset | Step | Replay | Sources
Reply = Observed | Done | Video | Sources


MAX_CLIP_FRAMES = 40


class Simulator:
    """Holds one environment, with the step count and observation history of its present episode."""

    def __init__(self, suite: Suite) -> None:
        self.env: Environment = suite.make_env()
        self._conditions = {condition.name: condition for condition in suite.conditions}
        self._history: deque[Observation] = deque()
        self._steps, self._start = 0, Start("", "", 0)

    @property
    def action_space(self) -> ActionSpace:
        low, high = (np.asarray(bound, dtype=np.float64) for bound in (self.env.action_low, self.env.action_high))
        if low.ndim != 1 or low.shape != high.shape:
            raise InputError(f"action_low and action_high must both have shape (A,), got {low.shape} and {high.shape}.")
        return ActionSpace(low, high)

    def close(self) -> None:
        """Close the environment."""
        self.env.close()

    def handle(self, command: Command) -> Reply:
        """Carry out one command."""
        match command:
            case Step(actions):
                return self._act(actions)
            case Reset(job, history):
                self._reset(job)
                self._history = deque([self._observe()] * history, maxlen=history)
                return Observed(self._recent(), self._start)
            case Replay(job, actions):
                return self._film(job, actions)
            case Sources():
                return Sources(source_files())

    def _reset(self, job: Job) -> Start:
        self._job, self._steps, self._start = job, 0, self.env.reset(job.scene, self._conditions[job.condition])
        return self._start

    def _act(self, actions: np.ndarray) -> Observed | Done:
        first_seen = len(actions) - len(self._history)
        for index, action in enumerate(actions):
            if done := self._step(action) if self._steps else self._first_step(action):
                return done
            if index >= first_seen:
                self._history.append(self._observe())
        return Observed(self._recent(), self._start)

    def _first_step(self, action: np.ndarray) -> Done | None:
        """A step that also ends an episode whose scene starts solved."""
        if self._start.solved:
            return Done("solved_at_reset", 0, 0.0)
        done = self._step(action.copy())  # the environment may write to it
        if self._start.solved is not None or not looks_solved(self.env, done.outcome if done else None):
            return done
        reset = partial(self._reset, self._job)
        if starts_solved(self.env, reset, action):
            return Done("solved_at_reset", 0, 0.0)
        reset()
        return self._step(action)

    def _step(self, action: np.ndarray) -> Done | None:
        # MuJoCo takes a NaN control without complaint, so it is stopped here.
        if not all(map(math.isfinite, action.tolist())):
            return Done("failure", self._steps, 0.0, NON_FINITE)
        outcome = self.env.step(action)
        self._steps += 1
        if outcome is None:
            return Done("timeout", self._steps, self._progress()) if self._steps >= self._start.max_steps else None
        if not isinstance(outcome, str) or outcome not in ("success", "failure"):
            raise TypeError(f"Environment.step must return 'success', 'failure' or None, got {outcome!r}.")
        return Done(outcome, self._steps, 1.0 if outcome == "success" else self._progress())

    def _progress(self) -> float:
        progress = float(self.env.progress())
        return min(max(progress, 0.0), 1.0) if math.isfinite(progress) else 0.0

    def _observe(self) -> Observation:
        # Copied, as a simulator may hand out views of a state that its next step overwrites.
        return {key: np.array(value) for key, value in self.env.observe().items()}

    def _recent(self) -> Observation:
        if len(self._history) == 1:
            return self._history[0]
        return {key: np.stack([step[key] for step in self._history]) for key in self._history[0]}

    def _film(self, job: Job, actions: np.ndarray) -> Video:
        self._reset(job)
        stride = math.ceil(len(actions) / MAX_CLIP_FRAMES)
        frames, done = [np.array(self.env.frame())], None
        if frames[0].ndim != 3:
            return Video([], 0.0, None)
        for action in actions:
            done = self._step(action)
            if done or self._steps % stride == 0:
                frames.append(np.array(self.env.frame()))
            if done:
                break
        return Video(frames, stride / self.env.control_rate, done)


def play_episode(
    handle: Callable[[Command], Reply], job: Job, act: Callable[[Observed], np.ndarray | None], history: int = 1
) -> Done | None:
    """Play one episode from its reset, with the simulator and the policy taking turns.

    Args:
        handle: a simulator's.
        act: gives the next ``(steps, A)`` actions, or None to leave the episode there.

    Returns:
        How the episode ended, or None where it was left.
    """
    reply = handle(Reset(job, history))
    while isinstance(reply, Observed) and (actions := act(reply)) is not None:
        reply = handle(Step(actions))
    return reply if isinstance(reply, Done) else None
