"""One loaded task: LIBERO's model, samplers and goal, stepped without its observables."""

import mujoco
import numpy as np

from lightning_vla_eval.sim import Scene, fingerprint
from lightning_vla_eval.suites.libero.arm import Arm
from lightning_vla_eval.suites.libero.install import import_environments
from lightning_vla_eval.suites.libero.protocols import LiberoProtocol
from lightning_vla_eval.suites.libero.starts import Starts, global_generator
from lightning_vla_eval.suites.libero.tasks import LiberoTask
from lightning_vla_eval.suites.mujoco_changes import has_blown_up

_DRAWS = 20


class World:
    """``env`` is LIBERO's environment, and ``model`` and ``data`` are MuJoCo's. ``arm`` is there after ``reset``."""

    arm: Arm

    def __init__(self, task: LiberoTask, protocol: LiberoProtocol, backend: str) -> None:
        self.task, self._protocol = task, protocol
        build = import_environments(backend).ControlEnv
        with global_generator(np.random.RandomState(0)):
            self.env = build(str(task.bddl_file), use_camera_obs=False, has_offscreen_renderer=False).env
        self.env.visualize(dict.fromkeys(self.env._visualizations, False))  # hides the markers, as a reset does
        self.model, self.data = self.env.sim.model._model, self.env.sim.data._data
        self.model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_SENSOR)  # nothing reads the wrist's force
        self.goals: list[list[str]] = self.env.parsed_problem["goal_state"]
        self._starts = Starts(self.env, task, protocol.fixture_seed)
        self._seen = mujoco.MjData(self.model)

    def reset(self, scene: Scene) -> None:
        """Go to the scene's start, and let the objects come to rest."""
        if scene.split == "test":
            self._starts.official(scene)
            self._settle()
            return
        rng = scene.rng()
        for _ in range(_DRAWS):
            self._starts.drawn(rng)
            self._settle()
            if not self.is_unstable() and not self.is_solved():
                return
        raise RuntimeError(f"Each of {_DRAWS} starts drawn for {scene} was unstable or already solved.")

    def _settle(self) -> None:
        self.arm = Arm(self.env.robots[0], self.model, self.data)
        for _ in range(self._protocol.settling_steps):
            self.step(np.array([0, 0, 0, 0, 0, 0, self._protocol.settling_grip]))

    def step(self, action: np.ndarray) -> None:
        # It lights the stove. Stock LIBERO does so after a step's frames are drawn, so that they show it a step late.
        self.env._post_process()
        self.arm.step(action)

    def seen(self) -> mujoco.MjData:
        """The poses that an observation shows."""
        self._seen.qpos[:] = self.arm.seen_qpos
        for update in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            update(self.model, self._seen)
        return self._seen

    def goals_met(self) -> list[bool]:
        return [bool(self.env._eval_predicate(goal)) for goal in self.goals]

    def is_solved(self) -> bool:
        return all(self.env._eval_predicate(goal) for goal in self.goals)

    def is_unstable(self) -> bool:
        return has_blown_up(self.data)

    def position(self, name: str) -> np.ndarray:
        """Of an object, fixture or region of the task file."""
        return np.array(self.env.object_states_dict[name].get_geom_state()["pos"])

    def fingerprint(self) -> str:
        return fingerprint(self.data.qpos, self.model.body_pos[self._starts.fixtures])
