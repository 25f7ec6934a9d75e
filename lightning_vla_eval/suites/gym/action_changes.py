"""Wrappers that change how actions reach the robot. They need no MuJoCo."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.sim.execution import ChunkExecutor


class Delayed(gymnasium.Wrapper):
    """Runs each action ``steps`` late, as a chunk of one step under that latency."""

    def __init__(self, env: gymnasium.Env, steps: int) -> None:
        super().__init__(env)
        self._steps, self._executor = steps, ChunkExecutor(steps)

    def reset(self, **arguments: Any) -> Any:
        self._executor = ChunkExecutor(self._steps)
        return self.env.reset(**arguments)

    def step(self, action: np.ndarray) -> Any:
        return self.env.step(self._executor.advance(np.asarray(action)[None], steps=1)[0])


class Slowed(gymnasium.Wrapper):
    """Scales a relative action, or moves an absolute target only part of the way from the last."""

    def __init__(self, env: gymnasium.Env, factor: float, actions: str, dimensions: Sequence[int] | None) -> None:
        super().__init__(env)
        self._factors = np.ones(env.action_space.shape or ())
        size = self._factors.size
        if dimensions is not None and not all(dimension in range(size) for dimension in dimensions):
            raise InputError(f"dimensions must be numbers from 0 to {size - 1}, got {list(dimensions)}.")
        self._factors.flat[slice(None) if dimensions is None else list(dimensions)] = factor
        self._is_absolute = actions == "absolute"
        self._target: np.ndarray | None = None

    def reset(self, **arguments: Any) -> Any:
        self._target = None
        return self.env.reset(**arguments)

    def step(self, action: np.ndarray) -> Any:
        if not self._is_absolute:
            return self.env.step((self._factors * action).astype(action.dtype))
        self._target = action if self._target is None else self._target + self._factors * (action - self._target)
        return self.env.step(self._target.astype(action.dtype))
