"""One built env, isolated from the others in its process, with which it shares the global RNG and GL state."""

import gc
import os
import sys
import warnings
import weakref
from contextlib import AbstractContextManager, suppress
from copy import deepcopy
from types import FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from lightning_vla_eval._rng import isolate_globals, seed_globals
from lightning_vla_eval.suites.gl import choose_display, environment, is_headless, variables_if_available
from lightning_vla_eval.suites.gym.conditions import GymCondition
from lightning_vla_eval.suites.gym.settings import GymSettings, Step, register_missing

_SEARCH_DEPTH = 5


class Instance:
    """The user's env, built for one condition.

    Attributes:
        env: the env, inside the condition's wrapper.
        data: its ``MjData`` as of the last reset, or None for another simulator.
        draws: whether it has made an image, and so may hold a GL context.
    """

    def __init__(self, suite: GymSettings, condition: GymCondition) -> None:
        self.condition, self.draws = condition, False
        self.data: Any = None
        self._renderer: Any = None
        self._seed = 0
        with _display():
            self.env = _build(suite, condition)

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        """Reset the env, with ``seed`` for it and for the global RNG state. Returns ``(observation, info)``."""
        self._seed = seed
        self._activate()
        # For envs that ignore reset's seed, as Meta-World's do.
        self.env.unwrapped.np_random = np.random.default_rng(seed)
        options = None if self.condition.options is None else deepcopy(dict(self.condition.options))
        with _display():
            first = self.env.reset(seed=seed, options=options)
        if not isinstance(first, tuple) or len(first) != 2:
            raise TypeError(f"Expected reset to return (observation, info), got a {type(first).__name__}.")
        self.data, self._renderer = mujoco_data(self.env), gymnasium_renderer(self.env)
        if self.data is not None:
            self.data.warning.number[:] = 0
        return first

    def step(self, action: np.ndarray) -> Step:
        """Step the env, with the global RNG state seeded from the episode's seed and the step's number."""
        self._seed += 1
        self._activate()
        return Step._make(self.env.step(action))

    def render(self) -> np.ndarray:
        """``env.render()``, which must be an ``(H, W, 3)`` uint8 array."""
        self._activate()
        self.draws = True
        try:
            with _display():
                frame = self.env.render()
        except Exception:
            if self.data is not None and is_headless():
                choose_display()  # where nothing can render, it says what to install
            raise
        if not isinstance(frame, np.ndarray) or frame.dtype != np.uint8 or frame.shape[2:] != (3,):
            got = f"{frame.shape} {frame.dtype}" if isinstance(frame, np.ndarray) else type(frame).__name__
            raise TypeError(f"Expected env.render() to give an (H, W, 3) uint8 array, got {got}.")
        return frame

    @isolate_globals()
    def close(self) -> None:
        """Close the env with its own GL context current, as MuJoCo frees textures in whichever context is."""
        self._activate()
        holds_gl = self.draws and self.data is not None
        if viewer := getattr(self._renderer, "viewer", None):
            viewer.con.free()
        elif holds_gl:
            # Only by drawing does an unknown renderer make its context current.
            with suppress(Exception):
                self.render() if self.env.render_mode == "rgb_array" else self.env.reset()
        self.env.close()
        remains = weakref.ref(self.env.unwrapped)
        del self.env, self._renderer, viewer
        if holds_gl and remains():
            gc.collect()

    def _activate(self) -> None:
        """Seed the global RNG state and make the GL context current, as another env may have run in between."""
        seed_globals(self._seed)
        # Gymnasium's renderer assumes that its context is still current from its last frame.
        if viewer := getattr(self._renderer, "viewer", None):
            viewer.make_context_current()


def mujoco_data(env: Any) -> Any:
    """The ``MjData`` that the env simulates, or None."""
    return _find(env, "mujoco", "MjData")


def gymnasium_renderer(env: Any) -> Any:
    """The ``MujocoRenderer`` of an env that draws as Gymnasium's own do, or None."""
    return _find(env, "gymnasium.envs.mujoco.mujoco_rendering", "MujocoRenderer")


def _find(env: Any, module: str, name: str) -> Any:
    """The instance of the class ``module.name`` that the fewest attributes lead to, or None.

    It takes a search, as there is no convention: ``data``, ``point_env.data`` and ``_env._physics`` all occur.
    """
    if module not in sys.modules:
        return None
    kind, level = getattr(sys.modules[module], name), [env.unwrapped]
    seen: set[int] = set()
    for _ in range(_SEARCH_DEPTH):
        attributes = [item for holder in level for item in getattr(holder, "__dict__", {}).items()]
        # The usual name first, as an env may keep a second MjData for its kinematics.
        level = [value for _, value in sorted(attributes, key=lambda item: item[0] != "data") if id(value) not in seen]
        if found := [value for value in level if isinstance(value, kind)]:
            return found[0]
        seen.update(map(id, level))
        level = [value for value in level if not isinstance(value, type | ModuleType | FunctionType)]
    return None


def _build(suite: GymSettings, condition: GymCondition) -> gymnasium.Env:
    def make() -> Any:
        seed_globals(0)
        return suite.factory(**deepcopy(dict(condition.kwargs)))

    try:
        env = make()
    except gymnasium.error.UnregisteredEnv:
        with warnings.catch_warnings():
            # Loading an entry point may import the package that registers it.
            warnings.filterwarnings("ignore", ".*Overriding environment")
            register_missing(suite.registry)
            env = make()
    _check_env("make_env", env)
    if condition.wrapper is not None:
        env = condition.wrapper(env)
        _check_env("A condition's wrapper", env)
    return env


def _check_env(maker: str, env: object) -> None:
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"{maker} must return one gymnasium.Env, got {type(env).__name__}.")


def _display() -> AbstractContextManager[None]:
    """Set the display's environment variables for a while, unless they are set already, as in a worker."""
    return environment({} if os.environ.get("MUJOCO_GL") else variables_if_available())
