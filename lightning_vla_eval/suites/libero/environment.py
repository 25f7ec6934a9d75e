"""LIBERO's simulator."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, cast

import numpy as np

from lightning_vla_eval.sim import Condition, Environment, Observation, Scene, Start
from lightning_vla_eval.sim.suite import IMAGE_PREFIX
from lightning_vla_eval.suites.gl import Display
from lightning_vla_eval.suites.libero import changes
from lightning_vla_eval.suites.libero.cameras import Cameras
from lightning_vla_eval.suites.libero.conditions import CAMERAS, LiberoCondition, reword
from lightning_vla_eval.suites.libero.install import import_environments
from lightning_vla_eval.suites.libero.protocols import ORIENTATIONS, LiberoProtocol
from lightning_vla_eval.suites.libero.readings import Progress, robot_state, true_state
from lightning_vla_eval.suites.libero.tasks import LiberoTask
from lightning_vla_eval.suites.libero.world import World
from lightning_vla_eval.suites.mujoco_changes import Appearance


class LiberoSettings(Protocol):
    """The attributes of a ``Libero`` suite that its simulators read. ``Libero`` documents them."""

    tasks: Sequence[LiberoTask]
    settings: LiberoProtocol
    cameras: list[str]
    loaded_tasks: int
    true_state: bool


@dataclass
class _Loaded:
    """A task that is in memory, with its original appearance and its GL context."""

    world: World
    appearance: Appearance
    cameras: Cameras | None

    def close(self) -> None:
        if self.cameras:
            self.cameras.close()
        self.world.env.close()


class LiberoEnvironment(Environment):
    """LIBERO's simulator. It plays any of a suite's tasks, and keeps up to ``loaded_tasks`` of them in memory."""

    action_low = -np.ones(7)
    action_high = np.ones(7)
    control_rate = 20.0

    def __init__(self, suite: LiberoSettings, display: Display) -> None:
        self._suite, self._display = suite, display
        self._tasks = {task.name: task for task in suite.tasks}
        self._loaded: dict[str, _Loaded] = {}
        self._playing = ""
        import_environments(display.backend)  # here, where a download of the assets is not taken for a hang

    @property
    def world(self) -> World:
        """The task of the present episode."""
        return self._loaded[self._playing].world

    @property
    def cameras(self) -> Cameras | None:
        """The renderer of the present episode's task, or None where the suite has no cameras."""
        return self._loaded[self._playing].cameras

    def reset(self, scene: Scene, condition: Condition) -> Start:
        self._condition = condition = cast(LiberoCondition, condition)
        if scene.task not in self._loaded:
            self._load(scene.task)
        self._playing = scene.task
        self._loaded[scene.task].appearance.restore()
        world = self.world
        world.reset(scene)
        changes.apply(condition, world, scene)
        if self.cameras:
            self.cameras.invalidate()
        self._progress = Progress(world)
        sentence = reword(world.task.instruction, condition.wording)
        return Start(sentence, world.fingerprint(), self._suite.settings.max_steps[world.task.suite], world.is_solved())

    def step(self, action: np.ndarray) -> Literal["success", "failure"] | None:
        command = action.astype(np.float64).clip(-1, 1)  # as robosuite's controller does, but before the arm is slowed
        command[:6] *= self._condition.arm_speed
        world = self.world
        world.step(command)
        if world.is_unstable():
            return "failure"
        return "success" if world.is_solved() else None

    def observe(self) -> Observation:
        observation = {
            IMAGE_PREFIX + name: frame for name, frame in self._frames(self._suite.settings.orientation).items()
        }
        observation["observation.state"] = robot_state(self.world)
        if self._suite.true_state:
            observation["observation.environment_state"] = true_state(self.world)
        return observation

    def progress(self) -> float:
        return self._progress.now()

    def frame(self) -> np.ndarray | None:
        """The cameras side by side, the right way up."""
        frames = list(self._frames("upright").values())
        return np.hstack(frames) if frames else None

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].close()

    def _frames(self, orientation: str) -> dict[str, np.ndarray]:
        if (cameras := self.cameras) is None:
            return {}
        seen, (down, across) = self.world.seen(), ORIENTATIONS[orientation]
        size = self._suite.settings.image_size
        return {
            name: np.zeros((size, size, 3), dtype=np.uint8)
            if name == self._condition.blocked
            else cameras.render(seen, CAMERAS[name])[::down, ::across].copy()
            for name in self._suite.cameras
        }

    def _load(self, name: str) -> None:
        if len(self._loaded) >= self._suite.loaded_tasks:
            # The newest goes: evaluations run through the tasks in the same order, so the oldest is due soonest.
            self._loaded.popitem()[1].close()
            vars(self).pop("_progress", None)
            gc.collect()
        world = World(self._tasks[name], self._suite.settings, self._display.backend)
        size = self._suite.settings.image_size
        cameras = Cameras(world.model, size, self._display) if self._suite.cameras else None
        self._loaded[name] = _Loaded(world, Appearance(world.model), cameras)
