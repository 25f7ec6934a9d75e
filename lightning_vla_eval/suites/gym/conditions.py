"""What a condition of a Gymnasium env is, and the ones that fit most scenes."""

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
    """A change to an env, along one axis. The env is built for it, so a wrapper may change the env for good.

    Attributes:
        kwargs: are passed to ``make_env``.
        wrapper: ``wrapper(env) -> env``.
        options: are passed to ``env.reset``.
        reword: ``reword(instruction) -> instruction``.
        needs_images: refuse the condition where the policy gets no image, as its gap could only be 0.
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
    """Shift a camera by metres and turn it by degrees about the vertical; by default each that is not on a robot."""
    _check_numbers("shift", shift, 3, least=-math.inf)
    _check_number("turn", turn, least=-math.inf)
    wrapper = partial(_wrap, "scene_changes.move_camera", camera=camera, shift=tuple(shift), turn=turn)
    return GymCondition(name, "camera", wrapper=wrapper, needs_images=True)


def lighting(factor: float | Sequence[float] = 0.5, *, name: str = "lighting") -> GymCondition:
    """Multiply every light by one factor, or by one for each of red, green and blue."""
    _check_numbers("factor", [factor] * 3 if isinstance(factor, Real) else factor, 3)
    wrapper = partial(_wrap, "scene_changes.scale_lights", factor=factor)
    return GymCondition(name, "lighting", wrapper=wrapper, needs_images=True)


def recoloured(
    tint: Sequence[float] = (0.45, 1.0, 0.7), *, bodies: str | Sequence[str] | None = None, name: str = "recoloured"
) -> GymCondition:
    """Multiply the red, green and blue of bodies and their children; by default those with a free joint."""
    _check_numbers("tint", tint, 3)
    wrapper = partial(_wrap, "scene_changes.tint", bodies=_listed(bodies), tint=tuple(tint))
    return GymCondition(name, "object", wrapper=wrapper, needs_images=True)


def mass(factor: float = 2.0, *, bodies: str | Sequence[str] | None = None, name: str = "mass") -> GymCondition:
    """Multiply the mass and inertia of bodies and their children; by default those with a free joint."""
    _check_number("factor", factor, least=1e-6)
    wrapper = partial(_wrap, "scene_changes.scale_mass", bodies=_listed(bodies), factor=factor)
    return GymCondition(name, "dynamics", wrapper=wrapper)


def friction(factor: float = 0.5, *, name: str = "friction") -> GymCondition:
    """Multiply the friction of every contact."""
    _check_number("factor", factor)
    return GymCondition(name, "dynamics", wrapper=partial(_wrap, "scene_changes.scale_friction", factor=factor))


def actuator_speed(
    factor: float = 0.75,
    *,
    actions: Literal["relative", "absolute"],
    dimensions: Sequence[int] | None = None,
    name: str = "actuator_speed",
) -> GymCondition:
    """Slow the robot down.

    Args:
        actions: ``"relative"`` ones (steps, velocities, forces) are multiplied by ``factor``. An ``"absolute"`` target
            moves by that share of the way from the last one.
        dimensions: those to slow; by default all. Leave out a gripper's.
    """
    _check_number("factor", factor, most=1.0)
    check_choice("kind of actions", actions, ("relative", "absolute"))
    wrapper = partial(_wrap, "action_changes.Slowed", factor=factor, actions=actions, dimensions=dimensions)
    return GymCondition(name, "embodiment", wrapper=wrapper)


def action_delay(steps: int = 2, *, name: str = "action_delay") -> GymCondition:
    """Run each action this many control steps late. Until the second is due, the first repeats."""
    check_count("steps", steps)
    return GymCondition(name, "embodiment", wrapper=partial(_wrap, "action_changes.Delayed", steps=steps))


def reworded(wording: str | Mapping[str, str] | Callable[[str], str], *, name: str = "reworded") -> GymCondition:
    """Give another instruction: a whole sentence, whole words or phrases to swap, or a function of the original.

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
