"""Finds a policy's actions in another convention than the environment's."""

from collections.abc import Sequence

import numpy as np

from lightning_vla_eval.sim.simulator import ActionSpace

#: A trained head overshoots [-1, 1] a little.
_NORMALISED = 1.1
#: Ranges this wide are in pixels, degrees or the like. Wider ones stand for no limit.
_WIDE = (50, 1e4)
#: How near to 0 or 1 a gripper's command must be to count as that value.
_NEAR = 0.15


def actions_out_of_range(actions: np.ndarray, space: ActionSpace) -> str | None:
    """Say so where many values of some dimension lie over twice its whole range outside it, as in another unit."""
    margin = 2 * (space.high - space.low)
    is_far = np.isfinite(actions) & ((actions < space.low - margin) | (actions > space.high + margin))
    far = is_far.reshape(-1, len(margin)).mean(axis=0)
    if far.max() < 0.25:
        return None
    return (
        f"The policy's actions lie far outside the environment's range: {_ranges(actions, space, int(far.argmax()))}. "
        "Are they still in the model's space, or in another unit?"
    )


def other_conventions(episodes: Sequence[np.ndarray], space: ActionSpace) -> dict[str, str]:
    """By kind, the signs that these episodes' ``(steps, A)`` actions follow another convention within the range."""
    finite = [actions for actions in episodes if len(actions) > 1 and np.isfinite(actions).all()]
    if not finite:
        return {}
    actions, changes = np.concatenate(finite), np.concatenate([np.diff(each, axis=0) for each in finite])
    # An untrained policy's actions barely vary, or are noise, whose changes have twice the variance of its values.
    with np.errstate(over="ignore", invalid="ignore"):
        is_purposeful = (np.ptp(actions, axis=0) > 0.5) & (np.square(changes).mean(axis=0) < actions.var(axis=0))
    found = {
        "normalised actions": is_purposeful.mean() >= 0.5 and _normalised(actions, space),
        "gripper": is_purposeful[-1] and _gripper_from_zero(actions, space),
    }
    return {kind: text for kind, text in found.items() if text}


def _normalised(actions: np.ndarray, space: ActionSpace) -> str | None:
    if np.quantile(np.abs(actions), 0.99) > _NORMALISED:
        return None
    width = space.high - space.low
    # Steps or speeds within a narrow range about zero may just be saturated.
    is_off_centre = ~np.isclose(space.low, -space.high)
    outside = ((actions < space.low - 0.2) | (actions > space.high + 0.2)).mean(axis=0)
    is_unfit = (is_off_centre & (outside >= 0.25)) | ((width >= _WIDE[0]) & (width <= _WIDE[1]))
    if not is_unfit.any():
        return None
    return (
        "The policy's actions look normalised to [-1, 1], which is not the environment's range: "
        f"{_ranges(actions, space, int(is_unfit.argmax()))}. Map them back to the environment's units."
    )


def _gripper_from_zero(actions: np.ndarray, space: ActionSpace) -> str | None:
    """The gripper is taken to be the last of four or more dimensions, as in LIBERO, robosuite and Meta-World."""
    if len(space.low) < 4 or (space.low[-1], space.high[-1]) != (-1, 1):
        return None
    at_zero, at_one = (np.mean(np.abs(actions[:, -1] - value) < _NEAR) for value in (0, 1))
    if min(at_zero, at_one) < 0.02 or at_zero + at_one < 0.8 or np.mean(actions[:, -1] < -0.5) > 0.005:
        return None
    return (
        "The policy's gripper switches between 0 and 1, but the environment's range for it is [-1, 1]: "
        f"{_ranges(actions, space, len(space.low) - 1)}. Map it with 2 * g - 1, or with 1 - 2 * g where the data has "
        "open and closed the other way round."
    )


def _ranges(actions: np.ndarray, space: ActionSpace, dimension: int) -> str:
    values = actions[..., dimension]
    return (
        f"dimension {dimension} should be in [{space.low[dimension]:g}, {space.high[dimension]:g}], and came in "
        f"[{np.nanmin(values):.3g}, {np.nanmax(values):.3g}]"
    )
