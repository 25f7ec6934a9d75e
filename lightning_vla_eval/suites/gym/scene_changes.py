"""Changes to the MuJoCo model inside an env, made once, after the env is built."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import mujoco
import numpy as np

from lightning_vla_eval._arguments import InputError, check_choice
from lightning_vla_eval.suites import mujoco_changes as changes
from lightning_vla_eval.suites.gym.instance import gymnasium_renderer, mujoco_data


class _ModelWrapper(gymnasium.Wrapper):
    """Exposes an env's MuJoCo model, and refuses an env that loads a new one, which would undo a change."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        if (data := mujoco_data(env)) is None:
            raise TypeError(f"This condition changes a MuJoCo model, but {env.unwrapped} holds no MjData once built.")
        self.model = data.model

    def reset(self, **arguments: Any) -> Any:
        first = self.env.reset(**arguments)
        if mujoco_data(self.env).model is not self.model:
            raise TypeError(
                f"{self.env.unwrapped} loads a new MuJoCo model at each reset, which undoes this condition. "
                "Make the change inside the env, and switch it on with GymCondition(kwargs=...)."
            )
        return first


def move_camera(env: gymnasium.Env, camera: str | None, shift: Sequence[float], turn: float) -> gymnasium.Env:
    """Move the named camera; or else each that is fixed to the world, and Gymnasium's free camera."""
    changed = _ModelWrapper(env)
    model, renderer = changed.model, gymnasium_renderer(env)
    names = [name for number in range(model.ncam) if (name := model.camera(number).name)]
    if camera is not None:
        check_choice("camera", camera, names)
        changes.move_camera(model, camera, shift, turn)
        return changed
    world_cameras = [number for number in range(model.ncam) if model.body_weldid[model.cam_bodyid[number]] == 0]
    if not world_cameras and renderer is None:
        raise InputError(f"No camera is fixed to the world. Name the one to move: the model has {names}.")
    for number in world_cameras:
        changes.move_camera(model, number, shift, turn)
    if renderer is not None:
        _move_free_camera(renderer, shift, turn)
    return changed


def _move_free_camera(renderer: Any, shift: Sequence[float], turn: float) -> None:
    """Move the free camera at the first frame, when Gymnasium makes it: it is no part of the model."""
    draw = renderer.render

    def draw_first(*arguments: Any, **options: Any) -> Any:
        del renderer.render
        draw(*arguments, **options)
        renderer.viewer.cam.lookat += shift
        renderer.viewer.cam.azimuth += turn
        return draw(*arguments, **options)

    renderer.render = draw_first


def scale_lights(env: gymnasium.Env, factor: float | Sequence[float]) -> gymnasium.Env:
    """Multiply every light of the env's model."""
    changed = _ModelWrapper(env)
    changes.scale_lights(changed.model, factor)
    return changed


def tint(env: gymnasium.Env, bodies: Sequence[str] | None, tint: Sequence[float]) -> gymnasium.Env:
    """Multiply the colours of the named bodies, or else of those with a free joint, and of their sites."""
    changed = _ModelWrapper(env)
    model, numbers = changed.model, _body_numbers(changed.model, bodies)
    changes.tint_bodies(model, numbers, tint)
    # Some envs draw a site over the body, and only that is seen.
    model.site_rgba[np.isin(model.site_bodyid, changes.with_children(model, numbers)), :3] *= tint
    return changed


def scale_mass(env: gymnasium.Env, bodies: Sequence[str] | None, factor: float) -> gymnasium.Env:
    """Multiply the mass and inertia of the named bodies, or else of those with a free joint."""
    changed = _ModelWrapper(env)
    changes.scale_mass(changed.model, _body_numbers(changed.model, bodies), factor)
    return changed


def scale_friction(env: gymnasium.Env, factor: float) -> gymnasium.Env:
    """Multiply the friction of every contact of the env's model."""
    changed = _ModelWrapper(env)
    changes.scale_friction(changed.model, factor)
    return changed


def _body_numbers(model: mujoco.MjModel, bodies: Sequence[str] | None) -> list[int]:
    """The ids of the named bodies, or else of those with a free joint."""
    names = [name for number in range(model.nbody) if (name := model.body(number).name)]
    if bodies is None:
        if loose := model.jnt_bodyid[model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)].tolist():
            return loose
        raise InputError(f"No body has a free joint, so name those to change with `bodies`. The model has {names}.")
    for name in bodies:
        check_choice("body", name, names)
    return [model.body(name).id for name in bodies]
