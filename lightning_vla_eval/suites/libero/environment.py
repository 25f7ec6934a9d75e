"""LIBERO's simulator."""

from typing import Literal, cast
from weakref import WeakValueDictionary

import numpy as np

from lightning_vla_eval.sim import Condition, Environment, Observation, Scene, Start
from lightning_vla_eval.sim.suite import IMAGE_PREFIX
from lightning_vla_eval.suites.gl import Display
from lightning_vla_eval.suites.libero import changes
from lightning_vla_eval.suites.libero.cameras import Cameras
from lightning_vla_eval.suites.libero.conditions import CAMERAS, LiberoCondition, reword
from lightning_vla_eval.suites.libero.install import import_environments
from lightning_vla_eval.suites.libero.protocols import ORIENTATIONS
from lightning_vla_eval.suites.libero.readings import Progress, robot_state, true_state
from lightning_vla_eval.suites.libero.stage import LiberoSettings, Stage, Take
from lightning_vla_eval.suites.libero.world import World

#: By the ``id`` of the suite, which its stage keeps alive. A suite cannot hold its own, as it is pickled.
_STAGES: WeakValueDictionary[int, Stage] = WeakValueDictionary()


class LiberoEnvironment(Environment):
    """LIBERO's simulator for one episode at a time. Those of one suite in one process share their loaded tasks."""

    action_low = -np.ones(7)
    action_high = np.ones(7)
    control_rate = 20.0

    def __init__(self, suite: LiberoSettings, display: Display) -> None:
        self._suite, self._stage = suite, _STAGES.setdefault(id(suite), Stage(suite, display))
        self._take = Take("")
        import_environments(display.backend)  # here, where a download of the assets is not taken for a hang

    @property
    def world(self) -> World:
        """The present episode's task, in that episode's state until another environment is used."""
        return self._stage.enter(self._take).world

    @property
    def cameras(self) -> Cameras | None:
        """The renderer of the present episode's task, or None where the suite has no cameras."""
        return self._stage.enter(self._take).cameras

    def reset(self, scene: Scene, condition: Condition) -> Start:
        self._condition = condition = cast(LiberoCondition, condition)
        self._stage.forget(self._take)
        self._take = Take(scene.task)
        world = self.world
        world.reset(scene)
        changes.apply(condition, world, scene)
        self._progress, self._steps_left = Progress(world), self._suite.settings.max_steps[world.task.suite]
        sentence = reword(world.task.instruction, condition.wording)
        return Start(sentence, world.fingerprint(), self._steps_left, world.is_solved())

    def step(self, action: np.ndarray) -> Literal["success", "failure"] | None:
        command = action.astype(np.float64).clip(-1, 1)  # as robosuite's controller does, but before the arm is slowed
        command[:6] *= self._condition.arm_speed
        world = self.world
        world.step(command)
        self._steps_left -= 1
        outcome: Literal["success", "failure"] | None = (
            "failure" if world.is_unstable() else "success" if world.is_solved() else None
        )
        self._take.is_over = outcome is not None or self._steps_left <= 0
        return outcome

    def observe(self) -> Observation:
        observation = {
            IMAGE_PREFIX + name: frame for name, frame in self._frames(self._suite.settings.orientation).items()
        }
        observation["observation.state"] = robot_state(self.world)
        if self._suite.true_state:
            observation["observation.environment_state"] = true_state(self.world)
        return observation

    def progress(self) -> float:
        return self._progress.now(self.world)

    def frame(self) -> np.ndarray | None:
        """The cameras side by side, the right way up."""
        frames = list(self._frames("upright").values())
        return np.hstack(frames) if frames else None

    def close(self) -> None:
        self._stage.forget(self._take)
        self._stage.close_if_empty()

    def _frames(self, orientation: str) -> dict[str, np.ndarray]:
        if (cameras := self.cameras) is None:
            return {}
        seen, (down, across) = self.world.seen(), ORIENTATIONS[orientation]
        size = self._suite.settings.image_size
        return {
            name: np.zeros((size, size, 3), dtype=np.uint8)
            if name == self._condition.blocked
            else cameras.render(seen, CAMERAS[name], self._take.frames)[::down, ::across].copy()
            for name in self._suite.cameras
        }
