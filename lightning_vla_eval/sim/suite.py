"""The interface of a simulated benchmark: its tasks, conditions, scenes and environment."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from lightning_vla_eval._arguments import check_count, check_name
from lightning_vla_eval.records import REFERENCE

Observation = dict[str, np.ndarray]
IMAGE_PREFIX = "observation.images."
#: In a scene's fingerprint, it stands before a hash of frames, which a change of camera alters in the same scene.
IMAGE_MARK = "+image:"
SPLITS = ("validation", "selection", "test")


@dataclass(frozen=True)
class Condition:
    """One change to the reference set-up, along one axis. Subclass it to carry the change's values.

    Args:
        name: part of the logged keys, so it may hold letters, digits, spaces and ``. _ -`` only.
        axis: the kind of change, such as ``"language"``, ``"object"``, ``"camera"`` or ``"embodiment"``.
        policy_latency: control steps that are added to the rollouts' ``latency``. The environment need not read it.

    Example:
        >>> Condition("dim", axis="lighting")
        Condition(name='dim', axis='lighting')
    """

    name: str
    axis: str
    policy_latency: int = field(default=0, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        check_name("A condition's name", self.name)
        check_count("A latency in control steps", self.policy_latency, minimum=0)


IN_DISTRIBUTION = Condition(REFERENCE, "none")


@dataclass(frozen=True)
class Scene:
    """The identity of one start state. It holds no condition, so that every condition meets the same scenes.

    Args:
        seed: the rollouts' seed.
        split: ``"validation"``, ``"selection"`` or ``"test"``.
        task: the task's name.
        episode: the episode's number.

    Example:
        >>> scene = Scene(0, "test", "push", 7)
        >>> scene.rng().random() == scene.rng().random() != scene.rng("lighting").random()
        True
    """

    seed: int
    split: str
    task: str
    episode: int

    def rng(self, purpose: str = "layout") -> np.random.Generator:
        """A fresh generator for this scene alone. Each ``purpose`` is an independent stream.

        Give a condition's own draws their own purpose: they then leave the rest of the scene as it was.
        """
        identity = f"{self.seed}\0{self.split}\0{self.task}\0{self.episode}\0{purpose}"
        return np.random.default_rng(int.from_bytes(hashlib.blake2b(identity.encode(), digest_size=16).digest(), "big"))


@dataclass(frozen=True)
class Start:
    """What :meth:`Environment.reset` returns.

    Args:
        instruction: the policy's prompt.
        scene: a :func:`fingerprint` of all that varies between starts, the goal included. Episodes of a task with the
            same fingerprint and instruction count as one scene in intervals and tests. Empty means unknown.
        max_steps: the episode's budget in control steps.
        solved: whether the task is done already, in which case the episode counts in no rate. With None, a scene that
            looks solved after its first step is tried again with other actions.

    Example:
        >>> Start("push the red puck", fingerprint(np.zeros(2)), max_steps=100).max_steps
        100
    """

    instruction: str
    scene: str
    max_steps: int
    solved: bool | None = None


def fingerprint(*state: np.ndarray) -> str:
    """A short hash of a start state, for ``Start.scene``.

    Args:
        state: arrays of any shape, such as ``data.qpos``.

    Returns:
        Sixteen hexadecimal digits.

    Example:
        >>> fingerprint(np.array([0.1, 0.2])) == fingerprint(np.array([0.1]), np.array([0.2 + 1e-12]))
        True
    """
    # Rounded, so that the last bits of another machine's arithmetic do not rename a scene; adding 0 drops -0.
    values = np.concatenate([np.ravel(part) for part in state]).astype(np.float64).round(9) + 0.0
    return hashlib.blake2b(values.tobytes(), digest_size=8).hexdigest()


class Environment(ABC):
    """One simulator, which plays one episode at a time. Subclass it for a scene of your own.

    Stepping and observing are separate methods, so that no frame is drawn that the policy does not read.

    Example:
        >>> class Line(Environment):
        ...     action_low, action_high = -np.ones(1), np.ones(1)
        ...
        ...     def reset(self, scene, condition):
        ...         self.x = scene.rng().uniform(0, 1, 1)
        ...         return Start("go right", fingerprint(self.x), max_steps=20)
        ...
        ...     def step(self, action):
        ...         self.x = self.x + action.clip(-1, 1)
        ...         return "success" if self.x[0] > 1 else None
        ...
        ...     def observe(self):
        ...         return {"observation.state": self.x.copy()}
    """

    #: The bounds of one action, each of shape ``(A,)``.
    action_low: np.ndarray
    action_high: np.ndarray
    #: Control steps a second: the speed at which clips play.
    control_rate: float = 10.0

    @abstractmethod
    def reset(self, scene: Scene, condition: Condition) -> Start:
        """Set up an episode from its arguments alone, whatever ran before. Draw from ``scene.rng()``."""

    @abstractmethod
    def step(self, action: np.ndarray) -> Literal["success", "failure"] | None:
        """Run one finite, unclipped action. Return how the episode ended, or None where it goes on.

        Unstable physics is a ``"failure"``. Raise only where the simulator itself is broken.
        """

    @abstractmethod
    def observe(self) -> Observation:
        """New arrays for the present step, without changing what happens next.

        ``observation.images.<camera>`` is ``(H, W, 3)`` uint8, and ``observation.state`` is ``(D,)``.
        """

    def progress(self) -> float:
        """How near the task is to done, from 0 to 1. It breaks ties between checkpoints."""
        return 0.0

    def frame(self) -> np.ndarray | None:
        """An ``(H, W, 3)`` uint8 picture for a clip: by default the first camera's, or None without one."""
        return next((value for key, value in self.observe().items() if key.startswith(IMAGE_PREFIX)), None)

    def close(self) -> None:  # noqa: B027 (optional)
        """Free what the simulator holds."""


@dataclass(frozen=True)
class Task:
    """One task of a suite.

    Args:
        name: it also seeds the task's scenes.
        suite: the task's group, in a suite that holds several.

    Example:
        >>> Task("open_the_drawer", suite="kitchen").name
        'open_the_drawer'
    """

    name: str
    suite: str | None = None


class Suite(ABC):
    """A benchmark: its tasks, its conditions and its defaults. Subclass it for a scene of your own.

    It is pickled to the worker processes, so it must hold no simulator: build that in :meth:`make_env`.

    Example:
        >>> class Lines(Suite):
        ...     name, conditions = "lines", (IN_DISTRIBUTION, Condition("slow", "embodiment"))
        ...
        ...     def make_env(self):
        ...         return Line()  # an Environment
    """

    #: Recorded with each episode.
    name: str = "custom"
    #: Must hold one named ``in_distribution``: the reference.
    conditions: Sequence[Condition] = (IN_DISTRIBUTION,)
    tasks: Sequence[Task] = (Task("default"),)

    # What `None` means in `Rollouts`. They are recorded with the results, and must not depend on the machine.
    default_episodes: int = 50
    default_execute: int = 4
    default_max_batch: int = 16
    #: Seconds. This one may depend on the machine.
    default_timeout: float = 120.0

    #: The most environments that one process may hold at a time, or None for any number.
    envs_per_worker: int | None = None

    @abstractmethod
    def make_env(self) -> Environment:
        """Build one simulator that can play any of the tasks under any of the conditions."""

    def split_size(self, split: str) -> int | None:
        """How many scenes each task has in ``split``, or None where they are drawn without end."""
        return None

    def tasks_per_worker(self) -> int | None:
        """The most tasks that one process may play at a time, or None where a task costs little to load and to keep.

        With a limit, ranks and workers keep to their own tasks, so batches depend on the number of workers.
        """
        return None

    def default_workers(self, cores: int) -> int:
        """How many worker processes to start where ``cores`` are free. A heavy suite also minds the memory."""
        return min(cores, 16)

    def worker_environment(self, worker: int) -> dict[str, str]:
        """Environment variables for the process with this number, such as its GL backend."""
        return {}

    def protocol(self) -> dict[str, Any]:
        """The suite's own settings that change results, as JSON values. They are recorded with each episode."""
        return {}
