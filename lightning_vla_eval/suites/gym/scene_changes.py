"""Changes to the MuJoCo model inside an env, made once, after the env is built."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import mujoco
import numpy as np

from lightning_vla_eval._arguments import InputError, check_choice
from lightning_vla_eval.suites import mujoco_changes as changes
from lightning_vla_eval.suites.gym.instance import gymnasium_renderer, mujoco_data


class _Changed(gymnasium.Wrapper):
    """Holds the model to change, and refuses an env that would drop the change with the model."""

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
    changed = _Changed(env)
    model, renderer = changed.model, gymnasium_renderer(env)
    names = [name for number in range(model.ncam) if (name := model.camera(number).name)]
    if camera is not None:
        check_choice("camera", camera, names)
        changes.move_camera(model, camera, shift, turn)
        return changed
    in_the_room = [number for number in range(model.ncam) if model.body_weldid[model.cam_bodyid[number]] == 0]
    if not in_the_room and renderer is None:
        raise InputError(f"No camera is fixed to the world. Name the one to move: the model has {names}.")
    for number in in_the_room:
        changes.move_camera(model, number, shift, turn)
    if renderer is not None:
        _move_free_camera(renderer, shift, turn)
    return changed


def _move_free_camera(renderer: Any, shift: Sequence[float], turn: float) -> None:
    """It is no part of the model: Gymnasium makes and aims it at the first frame."""
    draw = renderer.render

    def draw_first(*arguments: Any, **options: Any) -> Any:
        del renderer.render
        draw(*arguments, **options)
        renderer.viewer.cam.lookat += shift
        renderer.viewer.cam.azimuth += turn
        return draw(*arguments, **options)

    renderer.render = draw_first


def scale_lights(env: gymnasium.Env, factor: float | Sequence[float]) -> gymnasium.Env:
    changed = _Changed(env)
    changes.scale_lights(changed.model, factor)
    return changed


def tint(env: gymnasium.Env, bodies: Sequence[str] | None, tint: Sequence[float]) -> gymnasium.Env:
    changed = _Changed(env)
    model, numbers = changed.model, _body_numbers(changed.model, bodies)
    changes.tint_bodies(model, numbers, tint)
    # Some envs draw a site over the body, and only that is seen.
    model.site_rgba[np.isin(model.site_bodyid, changes.with_children(model, numbers)), :3] *= tint
    return changed


def scale_mass(env: gymnasium.Env, bodies: Sequence[str] | None, factor: float) -> gymnasium.Env:
    changed = _Changed(env)
    changes.scale_mass(changed.model, _body_numbers(changed.model, bodies), factor)
    return changed


def scale_friction(env: gymnasium.Env, factor: float) -> gymnasium.Env:
    changed = _Changed(env)
    changes.scale_friction(changed.model, factor)
    return changed


def _body_numbers(model: mujoco.MjModel, bodies: Sequence[str] | None) -> list[int]:
    """Those named, or else the loose objects: the bodies with a free joint."""
    names = [name for number in range(model.nbody) if (name := model.body(number).name)]
    if bodies is None:
        if loose := model.jnt_bodyid[model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)].tolist():
            return loose
        raise InputError(f"No body has a free joint, so name those to change with `bodies`. The model has {names}.")
    for name in bodies:
        check_choice("body", name, names)
    return [model.body(name).id for name in bodies]
