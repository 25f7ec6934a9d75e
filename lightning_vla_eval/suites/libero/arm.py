"""robosuite's control step, bit for bit, without its two redundant forward passes and its bookkeeping."""

from typing import Any

import mujoco
import numpy as np

PHYSICS_STEPS = 25
#: The attributes of an arm and of its controller.
ArmMemory = tuple[dict[str, Any], dict[str, Any]]


class Arm:
    """Drives a robosuite robot until its next reset, which makes a new controller.

    The torques come from robosuite's own functions, on arrays in its memory layouts. Any other arithmetic differs in
    the last bit, which contacts amplify until the episode ends differently.

    Attributes:
        seen_qpos: the ``qpos`` that stock LIBERO's observations show: that at the start of the last but one physics
            step.
        seen_fingers: the finger positions that they show: those at the end of that step.
        posed_qpos: the ``qpos`` that MuJoCo's poses and contacts follow from: that at the start of the last step.
    """

    def __init__(self, robot: Any, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        from robosuite.utils import control_utils

        self._model, self._data, self._controller, self._maths = model, data, robot.controller, control_utils
        self.site, self.joints = robot.eef_site_id, _span(robot._ref_joint_pos_indexes)
        dofs, finger_motors = _span(robot._ref_joint_vel_indexes), _span(robot._ref_joint_gripper_actuator_indexes)
        low, high = model.actuator_ctrlrange[finger_motors].T
        self._finger_range = 0.5 * (high + low), 0.5 * (high - low)
        self._grip, self._grip_speed = np.zeros(2), robot.gripper.speed * np.array([-1.0, 1.0])
        self._torque_limits = robot.torque_limits
        # Views are kept, as each look-up on MjData builds a new one.
        self._motors, self._finger_motors = (
            data.ctrl[_span(robot._ref_joint_actuator_indexes)],
            data.ctrl[finger_motors],
        )
        self._qpos, self._qvel, self._inertia = data.qpos, data.qvel, data.qM
        self._angles, self._speeds, self._bias = data.qpos[self.joints], data.qvel[dofs], data.qfrc_bias[dofs]
        self._fingers = data.qpos[_span(robot._ref_gripper_joint_pos_indexes)]
        self._position, self._rotation = data.site_xpos[self.site], data.site_xmat[self.site].reshape(3, 3)
        jacobian, self._all_mass = np.zeros((6, model.nv)), np.zeros((model.nv, model.nv))
        self._linear, self._angular = jacobian[:3], jacobian[3:]
        self._blocks = self._all_mass[dofs, dofs], jacobian[:, dofs], jacobian[:3, dofs], jacobian[3:, dofs]
        self.seen_qpos, self.seen_fingers = self._qpos.copy(), self._fingers.copy()
        self.posed_qpos = self._qpos.copy()

    def memory(self) -> ArmMemory:
        """A copy of all that the arm and its controller carry from one step to the next."""
        own = {name: getattr(self, name) for name in ("_grip", "seen_qpos", "seen_fingers", "posed_qpos")}
        controller = {name: value for name, value in vars(self._controller).items() if name != "sim"}
        return _copied(own), _copied(controller)

    def recall(self, memory: ArmMemory) -> None:
        """Go on from a ``memory`` of this task, which is used up."""
        vars(self).update(memory[0])
        vars(self._controller).update(memory[1])

    def step(self, action: np.ndarray) -> None:
        """One control step of ``OSC_POSE``: three values of translation, three of rotation, and the gripper's."""
        for index, grip in enumerate(self._grips(action[6])):
            mujoco.mj_step1(self._model, self._data)
            torques = self._torques() if index else self._aim(action[:6])
            np.minimum(np.maximum(torques, self._torque_limits[0]), self._torque_limits[1], out=self._motors)
            self._finger_motors[:] = grip
            if index == PHYSICS_STEPS - 2:
                self.seen_qpos[:] = self._qpos
            elif index == PHYSICS_STEPS - 1:
                self.seen_fingers[:], self.posed_qpos[:] = self._fingers, self._qpos
            mujoco.mj_step2(self._model, self._data)

    def hold_here(self) -> None:
        """Make the present pose the controller's goal, so that it does not undo joints that were set directly."""
        self._controller.update(force=True)
        self._controller.reset_goal()

    def _aim(self, motion: np.ndarray) -> np.ndarray:
        """Set the controller's goal, and give the first torques."""
        controller = self._controller
        if not controller.new_update:
            # Stock LIBERO takes an episode's first physics step on what the controller sensed during the reset.
            controller.set_goal(motion)
            return controller.run_controller()
        controller.ee_pos, controller.ee_ori_mat, controller.new_update = self._position, self._rotation, False
        controller.set_goal(motion)
        controller.new_update = True
        return self._torques()

    def _torques(self) -> np.ndarray:
        """Operational-space control with position and rotation uncoupled, as LIBERO configures it."""
        controller, maths = self._controller, self._maths
        mujoco.mj_jacSite(self._model, self._data, self._linear, self._angular, self.site)
        mujoco.mj_fullM(self._model, self._all_mass, self._inertia)
        mass, jacobian, linear, angular = (block.copy(order="F") for block in self._blocks)
        _, translating, turning, nullspace = maths.opspace_matrices(mass, jacobian, linear, angular)
        errors = controller.goal_pos - self._position, maths.orientation_error(controller.goal_ori, self._rotation)
        speeds = self._linear.dot(self._qvel), self._angular.dot(self._qvel)
        wanted = np.concatenate(errors) * controller.kp - np.concatenate(speeds) * controller.kd
        wrench = np.concatenate((translating.dot(wanted[:3]), turning.dot(wanted[3:])))
        posture = maths.nullspace_torques(mass, nullspace, controller.initial_joint, self._angles, self._speeds)
        return jacobian.T.dot(wrench) + self._bias + posture

    def _grips(self, command: float) -> np.ndarray:
        """The finger motors' targets in each physics step. Only the command's sign counts: they move at one speed."""
        changes = np.tile(self._grip_speed * np.sign(command), (PHYSICS_STEPS, 1))
        changes[0] += self._grip
        grips = changes.cumsum(axis=0).clip(-1.0, 1.0)
        self._grip, (middle, reach) = grips[-1], self._finger_range
        return middle + reach * grips


def _copied(values: dict[str, Any]) -> dict[str, Any]:
    # The layout is kept, as the last bits of a product depend on it.
    return {name: value.copy("K") if isinstance(value, np.ndarray) else value for name, value in values.items()}


def _span(indices: list[int]) -> slice:
    """Consecutive indices as a slice: the Panda's joints and motors are numbered without gaps."""
    return slice(indices[0], indices[-1] + 1)
