"""Wrappers that change how actions reach the robot. They need no MuJoCo."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from lightning_vla_eval._arguments import InputError


class Delayed(gymnasium.Wrapper):
    """Runs each action ``steps`` late. The first repeats meanwhile, since no action means "wait" in every env."""

    def __init__(self, env: gymnasium.Env, steps: int) -> None:
        super().__init__(env)
        self._pending: deque[np.ndarray] = deque(maxlen=steps + 1)

    def reset(self, **arguments: Any) -> Any:
        self._pending.clear()
        return self.env.reset(**arguments)

    def step(self, action: np.ndarray) -> Any:
        self._pending.append(action)
        return self.env.step(self._pending[0].copy())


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
