"""Puts a loaded task in a start state, as a freshly built one would be."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mujoco
import numpy as np

from lightning_vla_eval.sim import Scene
from lightning_vla_eval.suites.libero.tasks import LiberoTask

# robosuite's default, in radians. The official init states have it, though LIBERO's own resets do not.
_JOINT_NOISE = 0.02
_PLACEMENT_TRIES = 20


@contextmanager
def numpy_rng_state(state: np.random.RandomState) -> Iterator[None]:
    """Make NumPy's global RNG, which LIBERO draws from, draw from ``state`` and advance it; then restore it."""
    before = np.random.get_state()
    np.random.set_state(state.get_state())
    try:
        yield
    finally:
        state.set_state(np.random.get_state())
        np.random.set_state(before)


class StartStates:
    """The start states of one task. ``env`` is LIBERO's, and must not have been changed since it was built."""

    def __init__(self, env: Any, task: LiberoTask, fixture_seed: int | None) -> None:
        self._env, self._model, self._data = env, env.sim.model._model, env.sim.data._data
        self._official = task.init_states()
        self._samplers = list(env.object_property_initializers)
        self.fixtures = [env.obj_body_id[name] for name in env.fixtures_dict]
        # Building has placed the fixtures once, but the sampler expects them where their files put them.
        unplaced = [fixture.get_obj() for fixture in env.fixtures_dict.values()]
        self._unplaced = [
            (_numbers(body.get("pos", "0 0 0")), _numbers(body.get("quat", "1 0 0 0"))) for body in unplaced
        ]
        self._stream = None if fixture_seed is None else np.random.RandomState(fixture_seed)
        self._stream_before: list[Any] = []

    def set_official(self, scene: Scene) -> None:
        """Go to the scene's official init state, as LIBERO's ``reset()`` and ``set_init_state()`` do."""
        if self._stream is None or not self.fixtures:
            self._reset(_random_state(scene.rng()))
        else:
            self._reset_in_sequence(self._stream, scene.episode)
        self._env.sim.set_state_from_flattened(self._official[scene.episode])

    def set_random(self, rng: np.random.Generator) -> None:
        """Go to a new start, drawn as the official ones were."""
        self._reset(_random_state(rng))
        self._data.qpos[self._env.robots[0]._ref_joint_pos_indexes] += rng.normal(0, _JOINT_NOISE, 7)

    def _reset_in_sequence(self, stream: np.random.RandomState, episode: int) -> None:
        """Draw what a stock loop draws for this episode, after its resets for all the earlier ones."""
        # Stock LIBERO adds its samplers to the list again with each model: the first, and each reset's.
        for earlier in range(len(self._stream_before), episode + 1):
            self._stream_before.append(stream.get_state())
            self._reset(stream, builds=earlier + 2)
        replay = np.random.RandomState(0)
        replay.set_state(self._stream_before[episode])
        self._reset(replay, builds=episode + 2)

    def _reset(self, state: np.random.RandomState, builds: int = 1) -> None:
        """Run LIBERO's reset on ``state``, with its samplers listed as they are after ``builds`` builds."""
        from robosuite.utils.errors import RandomizationError

        self._env.object_property_initializers = self._samplers * builds
        for attempt in range(1, _PLACEMENT_TRIES + 1):
            for body, (position, rotation) in zip(self.fixtures, self._unplaced, strict=True):
                self._model.body_pos[body], self._model.body_quat[body] = position, rotation
            mujoco.mj_resetData(self._model, self._data)
            try:
                with numpy_rng_state(state):
                    self._env._reset_internal()
                return
            except RandomizationError:
                if attempt == _PLACEMENT_TRIES:
                    raise


def _random_state(rng: np.random.Generator) -> np.random.RandomState:
    return np.random.RandomState(rng.integers(2**32, size=4))


def _numbers(text: str) -> np.ndarray:
    return np.array(text.split(), dtype=float)
