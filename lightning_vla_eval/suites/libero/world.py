"""One loaded task: LIBERO's model, samplers and goal, stepped without its observables."""

from dataclasses import dataclass

import mujoco
import numpy as np

from lightning_vla_eval.sim import Scene, fingerprint
from lightning_vla_eval.suites.libero.arm import Arm, ArmMemory
from lightning_vla_eval.suites.libero.compiling import compiling
from lightning_vla_eval.suites.libero.install import import_environments
from lightning_vla_eval.suites.libero.protocols import LiberoProtocol
from lightning_vla_eval.suites.libero.starts import StartStates, numpy_rng_state
from lightning_vla_eval.suites.libero.tasks import LiberoTask
from lightning_vla_eval.suites.mujoco_changes import has_blown_up

_DRAWS = 20
_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
#: What an episode may change in the model: its fixtures' places, the stove's flame, and its condition's looks.
_VARYING = (
    *("body_pos", "body_quat", "site_rgba", "geom_rgba"),
    *("cam_pos", "cam_pos0", "cam_poscom0", "cam_quat", "cam_mat0", "cam_mode"),
    *("light_ambient", "light_diffuse", "light_specular"),
)


@dataclass
class Snapshot:
    """All that an episode needs to go on, bit for bit, in any ``World`` of its task."""

    physics: np.ndarray
    arrays: list[np.ndarray]
    arm: ArmMemory


class World:
    """One loaded task, in the state of one episode. Unless it is ``visible``, it cannot be rendered.

    Attributes:
        env: LIBERO's environment.
        model, data: MuJoCo's.
        goals: the task file's predicates, each a relation and the names that it relates.
        arm: the robot's controller.
    """

    def __init__(self, task: LiberoTask, protocol: LiberoProtocol, backend: str, visible: bool = True) -> None:
        self.task, self._protocol = task, protocol
        build = import_environments(backend).ControlEnv
        with numpy_rng_state(np.random.RandomState(0)), compiling(visible):
            self.env = build(str(task.bddl_file), use_camera_obs=False, has_offscreen_renderer=False).env
        self.env.visualize(dict.fromkeys(self.env._visualizations, False))  # hides the markers, as a reset does
        self.model, self.data = self.env.sim.model._model, self.env.sim.data._data
        self.model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_SENSOR)  # nothing reads the wrist's force
        self.goals: list[list[str]] = self.env.parsed_problem["goal_state"]
        self._starts = StartStates(self.env, task, protocol.fixture_seed)
        self._seen = mujoco.MjData(self.model)
        self.arm = Arm(self.env.robots[0], self.model, self.data)
        light = self.model.vis.headlight
        self._arrays = [getattr(self.model, name) for name in _VARYING]
        self._arrays += [light.ambient, light.diffuse, light.specular, self.data.warning.number]
        self._as_built = [array.copy() for array in self._arrays]

    def snapshot(self) -> Snapshot:
        """A copy of the present episode's state."""
        physics = np.empty(mujoco.mj_stateSize(self.model, _STATE))
        mujoco.mj_getState(self.model, self.data, physics, _STATE)
        return Snapshot(physics, [array.copy() for array in self._arrays], self.arm.memory())

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to an episode's state. A snapshot serves once."""
        self._set_arrays(snapshot.arrays)
        self.arm.recall(snapshot.arm)
        # The goals read poses and contacts, which lag the state by a physics step.
        self.data.qpos[:] = self.arm.posed_qpos
        mujoco.mj_fwdPosition(self.model, self.data)
        mujoco.mj_setState(self.model, self.data, snapshot.physics, _STATE)

    def _set_arrays(self, values: list[np.ndarray]) -> None:
        for array, value in zip(self._arrays, values, strict=True):
            array[:] = value

    def reset(self, scene: Scene) -> None:
        """Go to the scene's start, and let the objects come to rest."""
        self._set_arrays(self._as_built)
        if scene.split == "test":
            self._starts.set_official(scene)
            self._settle()
            return
        rng = scene.rng()
        for _ in range(_DRAWS):
            self._starts.set_random(rng)
            self._settle()
            if not self.is_unstable() and not self.is_solved():
                return
        raise RuntimeError(f"Each of {_DRAWS} starts drawn for {scene} was unstable or already solved.")

    def _settle(self) -> None:
        self.arm = Arm(self.env.robots[0], self.model, self.data)
        for _ in range(self._protocol.settling_steps):
            self.step(np.array([0, 0, 0, 0, 0, 0, self._protocol.settling_grip]))

    def step(self, action: np.ndarray) -> None:
        """Run one control step of 7 values."""
        # It lights the stove. Stock LIBERO does so after a step's frames are drawn, so that they show it a step late.
        self.env._post_process()
        self.arm.step(action)

    def forward(self) -> None:
        """Bring the poses and contacts up to date with ``qpos``."""
        mujoco.mj_forward(self.model, self.data)
        self.arm.posed_qpos[:] = self.data.qpos

    def seen(self) -> mujoco.MjData:
        """An ``MjData`` with the poses that an observation shows, which lag ``data`` as in stock LIBERO."""
        self._seen.qpos[:] = self.arm.seen_qpos
        for update in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            update(self.model, self._seen)
        return self._seen

    def goals_met(self) -> list[bool]:
        """Whether each of ``goals`` holds."""
        return [bool(self.env._eval_predicate(goal)) for goal in self.goals]

    def is_solved(self) -> bool:
        """Whether all the goals hold."""
        return all(self.env._eval_predicate(goal) for goal in self.goals)

    def is_unstable(self) -> bool:
        """Whether the physics has blown up in this episode."""
        return has_blown_up(self.data)

    def position(self, name: str) -> np.ndarray:
        """The position of an object, fixture or region of the task file, in metres."""
        return np.array(self.env.object_states_dict[name].get_geom_state()["pos"])

    def fingerprint(self) -> str:
        """A hash of the present state: ``qpos``, and where the fixtures stand."""
        return fingerprint(self.data.qpos, self.model.body_pos[self._starts.fixtures])
