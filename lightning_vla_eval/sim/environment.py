"""One simulator, as the runner drives it."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lightning_vla_eval.sim.condition import Condition
from lightning_vla_eval.sim.scene import Scene

Observation = dict[str, np.ndarray]
IMAGE_PREFIX = "observation.images."


@dataclass(frozen=True)
class Start:
    """What a reset gives: the policy's prompt, a fingerprint of the start state, and the budget in control steps."""

    instruction: str
    scene: str
    max_steps: int


def fingerprint(*state: np.ndarray) -> str:
    """A short hash of a start state, for ``Start.scene``."""
    # Rounded, so that the last bits of another machine's arithmetic do not rename a scene; adding 0 drops -0.
    values = np.concatenate([np.ravel(part) for part in state]).astype(np.float64).round(9) + 0.0
    return hashlib.blake2b(values.tobytes(), digest_size=8).hexdigest()


class Environment(ABC):
    """Plays one episode at a time. Stepping and observing are apart, so that no frame is drawn unread."""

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
