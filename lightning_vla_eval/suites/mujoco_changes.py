"""Changes to any MuJoCo model, made in place. Only those to mass and friction touch the physics."""

import copy
import math
from collections.abc import Collection, Sequence

import mujoco
import numpy as np

# A geom of this colour shows its material's instead.
_UNSET_RGBA = (0.5, 0.5, 0.5, 1.0)
_BLOW_UPS = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC", "CTRL")]


class Appearance:
    """A snapshot of a model's cameras, lights and colours, so that one episode's condition does not reach the next.

    Args:
        model: the model that :meth:`restore` writes to.

    Example:
        >>> xml = '<light diffuse="1 1 1"/>'
        >>> model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{xml}</worldbody></mujoco>")
        >>> appearance = Appearance(model)
        >>> scale_lights(model, 0.5)
        >>> appearance.restore()
        >>> model.light_diffuse.tolist()
        [[1.0, 1.0, 1.0]]
    """

    def __init__(self, model: mujoco.MjModel) -> None:
        cameras = *_camera_places(model), model.cam_quat, model.cam_mat0, model.cam_mode
        arrays = *cameras, model.geom_rgba, *_light_colours(model)
        self._saved = [(array, array.copy()) for array in arrays]

    def restore(self) -> None:
        """Put the saved values back into the model."""
        for array, values in self._saved:
            array[:] = values


def move_camera(model: mujoco.MjModel, camera: str | int, shift: Sequence[float], turn: float) -> None:
    """Shift and turn a camera, in the frame of the body that it is attached to.

    A fixed camera that aims at a fixed body stops aiming at it. One that aims at a moving body keeps its aim.

    Args:
        model: changed in place.
        camera: its name or id.
        shift: x, y and z, in metres.
        turn: about the z axis, in degrees.

    Example:
        >>> xml = '<camera name="top" pos="0 0 1"/>'
        >>> model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{xml}</worldbody></mujoco>")
        >>> move_camera(model, "top", shift=(0.25, 0, 0), turn=5)
        >>> model.camera("top").pos.tolist()
        [0.25, 0.0, 1.0]
    """
    lens, half = model.camera(camera), math.radians(turn) / 2
    _fix_aim(model, lens.id)
    for places in _camera_places(model):
        places[lens.id] += shift
    rotation, matrix = np.array([math.cos(half), 0, 0, math.sin(half)]), np.empty(9)
    mujoco.mju_mulQuat(lens.quat, rotation, lens.quat.copy())
    mujoco.mju_quat2Mat(matrix, rotation)
    model.cam_mat0[lens.id] = (matrix.reshape(3, 3) @ model.cam_mat0[lens.id].reshape(3, 3)).ravel()


def scale_lights(model: mujoco.MjModel, factor: float | Sequence[float]) -> None:
    """Multiply the ambient, diffuse and specular colours of every light, the headlight included.

    Args:
        model: changed in place.
        factor: one number, or one for each of red, green and blue.

    Example:
        >>> xml = '<light diffuse="1 1 1"/>'
        >>> model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{xml}</worldbody></mujoco>")
        >>> scale_lights(model, (1.0, 0.5, 0.25))
        >>> model.light_diffuse.tolist()
        [[1.0, 0.5, 0.25]]
    """
    for colours in _light_colours(model):
        colours *= np.asarray(factor, dtype=colours.dtype)


def tint_bodies(model: mujoco.MjModel, bodies: Collection[int], tint: Sequence[float]) -> None:
    """Multiply the colours of these bodies and their descendants. Textures keep their pattern.

    Args:
        model: changed in place.
        bodies: their ids.
        tint: the factors for red, green and blue.

    Example:
        >>> xml = '<body name="ball"><geom size="0.1" rgba="1 1 1 1"/></body>'
        >>> model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{xml}</worldbody></mujoco>")
        >>> tint_bodies(model, [model.body("ball").id], (1.0, 0.5, 0.0))
        >>> shown_rgba(model, geom=0).tolist()
        [1.0, 0.5, 0.0, 1.0]
    """
    for geom in np.flatnonzero(np.isin(model.geom_bodyid, with_children(model, bodies))).tolist():
        # Set on the geom, as other bodies may share the material.
        model.geom_rgba[geom] = shown_rgba(model, geom) * (*tint, 1.0)


def shown_rgba(model: mujoco.MjModel, geom: int) -> np.ndarray:
    """The colour that a geom is drawn in: its own, or else its material's.

    Args:
        model: the geom's model.
        geom: its id.

    Returns:
        Red, green, blue and alpha, each from 0 to 1, as a view into the model.

    Example:
        >>> xml = '<geom size="0.1" rgba="1 0 0 1"/>'
        >>> model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{xml}</worldbody></mujoco>")
        >>> shown_rgba(model, 0).tolist()
        [1.0, 0.0, 0.0, 1.0]
    """
    material = model.geom_matid[geom]
    has_own = material < 0 or (model.geom_rgba[geom] != _UNSET_RGBA).any()
    return model.geom_rgba[geom] if has_own else model.mat_rgba[material]


def scale_mass(model: mujoco.MjModel, bodies: Collection[int], factor: float) -> None:
    """Multiply the mass and inertia of these bodies and their descendants, and update what MuJoCo derives from them.

    Args:
        model: changed in place.
        bodies: their ids.
        factor: above 0.

    Example:
        >>> xml = '<body name="ball"><freejoint/><geom size="0.1" mass="1"/></body>'
        >>> model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{xml}</worldbody></mujoco>")
        >>> scale_mass(model, [model.body("ball").id], 2.0)
        >>> model.body("ball").mass.tolist()
        [2.0]
    """
    scaled, before = with_children(model, bodies), _mass_constants(model)
    model.body_mass[scaled] *= factor
    model.body_inertia[scaled] *= factor
    for name, after in _mass_constants(model).items():
        getattr(model, name)[:] *= np.divide(after, before[name], out=np.ones_like(after), where=before[name] != 0)


def scale_friction(model: mujoco.MjModel, factor: float) -> None:
    """Multiply the friction of every contact. One body's alone would not do: a contact takes the greater of two.

    Args:
        model: changed in place.
        factor: for sliding, torsional and rolling friction alike.

    Example:
        >>> xml = '<geom size="0.1" friction="1"/>'
        >>> model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{xml}</worldbody></mujoco>")
        >>> scale_friction(model, 0.5)
        >>> float(model.geom_friction[0, 0])
        0.5
    """
    model.geom_friction[:] *= factor
    model.pair_friction[:] *= factor


def has_blown_up(data: mujoco.MjData) -> bool:
    """Whether the simulation has become unstable. MuJoCo then only warns, and puts the bodies in their default pose.

    Args:
        data: the simulation's state.

    Returns:
        True if a position, velocity, acceleration or control has been NaN or huge since ``data`` was last reset.

    Example:
        >>> has_blown_up(mujoco.MjData(mujoco.MjModel.from_xml_string("<mujoco/>")))
        False
    """
    return bool(data.warning.number[_BLOW_UPS].any())


def with_children(model: mujoco.MjModel, bodies: Collection[int]) -> list[int]:
    """These bodies and all their descendants in the kinematic tree.

    Args:
        model: the bodies' model.
        bodies: their ids.

    Returns:
        Body ids, in no particular order.

    Example:
        >>> xml = '<body name="arm"><body name="hand"/></body><body name="cube"/>'
        >>> model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{xml}</worldbody></mujoco>")
        >>> sorted(model.body(body).name for body in with_children(model, [model.body("arm").id]))
        ['arm', 'hand']
    """
    family = set(bodies)
    for body, parent in enumerate(model.body_parentid):  # parents come first
        if parent in family:
            family.add(body)
    return list(family)


def _mass_constants(model: mujoco.MjModel) -> dict[str, np.ndarray]:
    """What MuJoCo derives from the masses. On a copy, as deriving also overwrites what an env has set by hand."""
    derived = copy.copy(model)
    mujoco.mj_setConst(derived, mujoco.MjData(derived))
    names = "body_subtreemass", "body_invweight0", "dof_invweight0", "dof_M0", "tendon_invweight0", "actuator_acc0"
    return {name: getattr(derived, name).copy() for name in names}


def _fix_aim(model: mujoco.MjModel, camera: int) -> None:
    """Stop a still camera from aiming at a still body: from overhead, the least shift would spin its picture."""
    bodies = [model.cam_bodyid[camera], model.cam_targetbodyid[camera]]
    if model.cam_mode[camera] < int(mujoco.mjtCamLight.mjCAMLIGHT_TARGETBODY) or model.body_weldid[bodies].any():
        return
    data = mujoco.MjData(model)
    for derive in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
        derive(model, data)
    aim = data.xmat[bodies[0]].reshape(3, 3).T @ data.cam_xmat[camera].reshape(3, 3)
    mujoco.mju_mat2Quat(model.cam_quat[camera], aim.ravel())
    model.cam_mode[camera] = int(mujoco.mjtCamLight.mjCAMLIGHT_FIXED)


def _camera_places(model: mujoco.MjModel) -> list[np.ndarray]:
    # A camera that tracks a body ignores cam_pos and cam_quat, for cam_pos0 or cam_poscom0, and cam_mat0.
    return [model.cam_pos, model.cam_pos0, model.cam_poscom0]


def _light_colours(model: mujoco.MjModel) -> list[np.ndarray]:
    head = model.vis.headlight
    return [model.light_ambient, model.light_diffuse, model.light_specular, head.ambient, head.diffuse, head.specular]
