"""The numbers that are read off a scene: the robot's state, the true state, and progress."""

import numpy as np

from lightning_vla_eval.suites.libero.world import World


def robot_state(world: World) -> np.ndarray:
    """``observation.state``: the hand's position, its rotation as an axis-angle vector, and the fingers' positions."""
    from robosuite.utils.transform_utils import convert_quat, quat2axisangle

    seen = world.seen()
    # The quaternion keeps its sign, as in the datasets: the hand points down, where the other sign is 2 pi away.
    rotation = quat2axisangle(convert_quat(seen.body(world.env.robots[0].robot_model.eef_name).xquat, to="xyzw"))
    return np.concatenate([seen.site_xpos[world.arm.site], rotation, world.arm.seen_fingers], dtype=np.float32)


def true_state(world: World) -> np.ndarray:
    """``observation.environment_state``: 10 values on the first goal that is not met.

    They are the middle of its object, the object's half extents along x, y and z, and where it should go, all in
    metres; then 1 if both fingers touch it. An articulated part counts as a point that should go where it is.
    """
    goal = next((goal for goal, met in zip(world.goals, world.goals_met(), strict=True) if not met), world.goals[-1])
    thing = world.env.objects_dict.get(goal[1])
    if thing is None:
        low = high = world.position(goal[1])
    else:
        low, high = _bounds(world, [world.model.geom(name).id for name in thing.contact_geoms])
    is_held = thing is not None and world.env._check_grasp(world.env.robots[0].gripper, thing)
    return np.concatenate([(low + high) / 2, (high - low) / 2, world.position(goal[-1]), [is_held]], dtype=np.float32)


def _bounds(world: World, geoms: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest corners of an axis-aligned box around these geoms."""
    rotations, boxes = world.data.geom_xmat[geoms].reshape(-1, 3, 3), world.model.geom_aabb[geoms, :, None]
    middles = world.data.geom_xpos[geoms] + (rotations @ boxes[:, :3])[..., 0]
    reaches = (np.abs(rotations) @ boxes[:, 3:])[..., 0]
    return (middles - reaches).min(axis=0), (middles + reaches).max(axis=0)


class Progress:
    """An episode's progress, from 0 to 1: the mean over the task's goals.

    A goal that is met counts 1. Any other counts ``0.3 a + 0.6 b``, where ``a`` is the share of the start distance
    that the hand has covered towards the goal's object, and ``b`` the share that the object has towards its place.
    """

    def __init__(self, world: World) -> None:
        self._at_start = self._distances(world)

    def now(self, world: World) -> float:
        """The progress at the present step, or 0 after the physics blew up."""
        if world.is_unstable():
            return 0.0
        covered = ((self._at_start - self._distances(world)) / (self._at_start + 1e-6)).clip(0, 1)
        return float(np.where(world.goals_met(), 1.0, covered @ (0.3, 0.6)).mean())

    @staticmethod
    def _distances(world: World) -> np.ndarray:
        hand = world.data.site_xpos[world.arm.site]
        ends = np.array([(hand, world.position(goal[1]), world.position(goal[-1])) for goal in world.goals])
        return np.linalg.norm(np.diff(ends, axis=1), axis=2)
