"""A condition of a Gymnasium env, and functions that make the conditions that fit most scenes."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from importlib import import_module
from numbers import Real
from typing import Any, Literal

from lightning_vla_eval._arguments import InputError, check_choice, check_count
from lightning_vla_eval.sim import Condition


@dataclass(frozen=True)
class GymCondition(Condition):
    """One change to a Gymnasium env, along one axis.

    The env is built anew for each condition, so a wrapper need not undo what it changes.

    Args:
        name: part of the logged keys. A condition named ``in_distribution`` replaces the reference.
        axis: the kind of change, such as ``"language"``, ``"object"`` or ``"camera"``.
        kwargs: are passed to ``make_env``.
        wrapper: ``wrapper(env) -> env``.
        options: are passed to ``env.reset``.
        reword: ``reword(instruction) -> instruction``.
        needs_images: refuse the condition where the policy gets no image, as its gap could only be 0.

    Example:
        >>> GymCondition("big_cube", "object", kwargs={"cube_size": 0.06}).kwargs
        {'cube_size': 0.06}
    """

    _: KW_ONLY
    kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    wrapper: Callable[[Any], Any] | None = None
    options: Mapping[str, Any] | None = field(default=None, hash=False)
    reword: Callable[[str], str] | None = None
    needs_images: bool = False


def camera_moved(
    shift: Sequence[float] = (0.03, 0.03, 0.02),
    turn: float = 5.0,
    *,
    camera: str | None = None,
    name: str = "camera_moved",
) -> GymCondition:
    """A condition that shifts and turns cameras of a MuJoCo env, in the frame of each camera's body.

    Args:
        shift: x, y and z, in metres.
        turn: about the vertical, in degrees.
        camera: the name of the one to move; by default each that is fixed to the world, and Gymnasium's free camera.
        name: the condition's name in logged keys and tables.

    Returns:
        A condition on the ``camera`` axis. The policy must get an image.

    Example:
        >>> condition = camera_moved((0.0, 0.0, 0.1), turn=0, name="camera_raised")
        >>> condition.name, condition.axis
        ('camera_raised', 'camera')
    """
    _check_numbers("shift", shift, 3, least=-math.inf)
    _check_number("turn", turn, least=-math.inf)
    wrapper = partial(_wrap, "scene_changes.move_camera", camera=camera, shift=tuple(shift), turn=turn)
    return GymCondition(name, "camera", wrapper=wrapper, needs_images=True)


def lighting(factor: float | Sequence[float] = 0.5, *, name: str = "lighting") -> GymCondition:
    """A condition that multiplies every light of a MuJoCo env, the headlight included.

    Args:
        factor: one number, or one for each of red, green and blue.
        name: the condition's name in logged keys and tables.

    Returns:
        A condition on the ``lighting`` axis. The policy must get an image.

    Example:
        >>> condition = lighting((1.0, 0.8, 0.6), name="warm_light")
        >>> condition.name, condition.axis
        ('warm_light', 'lighting')
    """
    _check_numbers("factor", [factor] * 3 if isinstance(factor, Real) else factor, 3)
    wrapper = partial(_wrap, "scene_changes.scale_lights", factor=factor)
    return GymCondition(name, "lighting", wrapper=wrapper, needs_images=True)


def recoloured(
    tint: Sequence[float] = (0.45, 1.0, 0.7), *, bodies: str | Sequence[str] | None = None, name: str = "recoloured"
) -> GymCondition:
    """A condition that multiplies the colours of bodies and their descendants in a MuJoCo env.

    Args:
        tint: the factors for red, green and blue.
        bodies: the name of one or several; by default those with a free joint.
        name: the condition's name in logged keys and tables.

    Returns:
        A condition on the ``object`` axis. The policy must get an image.

    Example:
        >>> condition = recoloured((1.0, 0.3, 0.3), bodies="cube", name="red_cube")
        >>> condition.name, condition.axis
        ('red_cube', 'object')
    """
    _check_numbers("tint", tint, 3)
    wrapper = partial(_wrap, "scene_changes.tint", bodies=_listed(bodies), tint=tuple(tint))
    return GymCondition(name, "object", wrapper=wrapper, needs_images=True)


def mass(factor: float = 2.0, *, bodies: str | Sequence[str] | None = None, name: str = "mass") -> GymCondition:
    """A condition that multiplies the mass and inertia of bodies and their descendants in a MuJoCo env.

    Args:
        factor: above 0.
        bodies: the name of one or several; by default those with a free joint.
        name: the condition's name in logged keys and tables.

    Returns:
        A condition on the ``dynamics`` axis.

    Example:
        >>> [mass(factor, bodies="cube", name=f"mass_x{factor}").name for factor in (2, 4)]
        ['mass_x2', 'mass_x4']
    """
    _check_number("factor", factor, least=1e-6)
    wrapper = partial(_wrap, "scene_changes.scale_mass", bodies=_listed(bodies), factor=factor)
    return GymCondition(name, "dynamics", wrapper=wrapper)


def friction(factor: float = 0.5, *, name: str = "friction") -> GymCondition:
    """A condition that multiplies the friction of every contact in a MuJoCo env.

    Args:
        factor: 0 or more.
        name: the condition's name in logged keys and tables.

    Returns:
        A condition on the ``dynamics`` axis.

    Example:
        >>> condition = friction(0.1, name="ice")
        >>> condition.name, condition.axis
        ('ice', 'dynamics')
    """
    _check_number("factor", factor)
    return GymCondition(name, "dynamics", wrapper=partial(_wrap, "scene_changes.scale_friction", factor=factor))


def actuator_speed(
    factor: float = 0.75,
    *,
    actions: Literal["relative", "absolute"],
    dimensions: Sequence[int] | None = None,
    name: str = "actuator_speed",
) -> GymCondition:
    """A condition that slows the robot down, in any simulator.

    A relative action ``a`` runs as ``factor * a``. An absolute one runs as ``last + factor * (a - last)``, where
    ``last`` is the target that ran in the step before.

    Args:
        factor: from 0 to 1.
        actions: ``"relative"`` for steps, velocities and forces, or ``"absolute"`` for target positions.
        dimensions: the indices of those to slow; by default all. Leave out a gripper's.
        name: the condition's name in logged keys and tables.

    Returns:
        A condition on the ``embodiment`` axis.

    Example:
        >>> condition = actuator_speed(0.5, actions="relative", dimensions=[0, 1, 2], name="half_speed")
        >>> condition.name, condition.axis
        ('half_speed', 'embodiment')
    """
    _check_number("factor", factor, most=1.0)
    check_choice("kind of actions", actions, ("relative", "absolute"))
    wrapper = partial(_wrap, "action_changes.Slowed", factor=factor, actions=actions, dimensions=dimensions)
    return GymCondition(name, "embodiment", wrapper=wrapper)


def action_delay(steps: int = 2, *, name: str = "action_delay") -> GymCondition:
    """A condition that runs each action late, in any simulator.

    Control step ``t`` runs the action of step ``max(t - steps, 0)``, so the first action repeats at the start.

    Args:
        steps: the delay, in control steps.
        name: the condition's name in logged keys and tables.

    Returns:
        A condition on the ``embodiment`` axis.

    Example:
        >>> [action_delay(steps, name=f"delay_{steps}").name for steps in (1, 3)]
        ['delay_1', 'delay_3']
    """
    check_count("steps", steps)
    return GymCondition(name, "embodiment", wrapper=partial(_wrap, "action_changes.Delayed", steps=steps))


def reworded(wording: str | Mapping[str, str] | Callable[[str], str], *, name: str = "reworded") -> GymCondition:
    """A condition that changes the instruction, in any simulator.

    Args:
        wording: a whole sentence, a dict of whole words or phrases to swap, or a function of the original.
        name: the condition's name in logged keys and tables.

    Returns:
        A condition on the ``language`` axis.

    Example:
        >>> reworded({"red": "crimson", "red cube": "ruby block"}).reword("put the red cube on the red, tiered shelf")
        'put the ruby block on the crimson, tiered shelf'
    """
    if not wording or not (isinstance(wording, str | Mapping) or callable(wording)):
        raise TypeError(f"wording must be a sentence, a dict of words to swap or a function, got {wording!r}.")
    return GymCondition(name, "language", reword=wording if callable(wording) else partial(_reword, wording))


def _reword(wording: str | Mapping[str, str], instruction: str) -> str:
    if isinstance(wording, str):
        return wording
    phrases = "|".join(map(re.escape, sorted(wording, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{phrases})(?!\w)", lambda found: wording[found[0]], instruction)


def _wrap(path: str, env: Any, **values: Any) -> Any:
    """Apply the wrapper at ``path``, such as ``"scene_changes.tint"``, to an env.

    ``GymSuite.protocol`` records this function's name and ``path``, so renaming either makes old results incomparable.
    """
    # Imported here, so that only the processes that simulate load Gymnasium and MuJoCo.
    module, name = path.split(".")
    return getattr(import_module(f"{__package__}.{module}"), name)(env, **values)


def _listed(bodies: str | Sequence[str] | None) -> list[str] | None:
    if bodies is not None and not bodies:
        raise InputError(f"bodies must name at least one body, got {bodies!r}.")
    return None if bodies is None else [bodies] if isinstance(bodies, str) else list(bodies)


def _check_number(name: str, value: Any, least: float = 0.0, most: float = math.inf) -> None:
    if not isinstance(value, Real) or not math.isfinite(value) or not least <= float(value) <= most:
        raise InputError(f"{name} must be a finite number from {least:g} to {most:g}, got {value!r}.")


def _check_numbers(name: str, values: Any, count: int, least: float = 0.0) -> None:
    if not hasattr(values, "__len__") or len(values) != count:
        raise InputError(f"{name} must hold {count} numbers, got {values!r}.")
    for value in values:
        _check_number(f"Each value of {name}", value, least)
