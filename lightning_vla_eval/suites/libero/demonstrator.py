"""A scripted policy for ``libero_object``, on the true state. It has no memory, so it recovers from any slip."""

import numpy as np
from scipy.spatial.transform import Rotation

# In metres. The tallest object reaches 0.15, as does the basket's rim.
_TRAVEL_HEIGHT = 0.24
_GRASP_DEPTH = 0.025
_CLEARANCE = 0.19
_OPEN, _CLOSE = -1.0, 1.0
#: The motion that an action of 1 asks for, in metres and in radians.
_REACH, _TURN = 0.05, 0.5


def demonstrate(state: np.ndarray, true_state: np.ndarray) -> np.ndarray:
    """The action that grasps the object from above, lifts it over the rest and drops it in the basket.

    Args:
        state: ``observation.state``.
        true_state: ``observation.environment_state``.

    Returns:
        The action's 7 values.
    """
    hand, opening = state[:3], state[6] - state[7]
    middle, half, basket, is_held = true_state[:3], true_state[3:6], true_state[6:9], true_state[9] > 0.5
    over_basket = np.linalg.norm(middle[:2] - basket[:2]) < 0.03
    if is_held:
        lift = _CLEARANCE - (middle[2] - half[2])
        move = np.append((basket - middle)[:2] * _ramp(lift, 0.14, 0.04), lift)
        if over_basket:
            move[2] = -0.03
        grip = _OPEN if over_basket and lift > 0.04 else _CLOSE
    elif over_basket:
        move, grip = np.zeros(3), _OPEN
    else:
        grasp = np.append(middle[:2], max(middle[2] + half[2] - _GRASP_DEPTH, middle[2]))
        aside = float(np.linalg.norm((grasp - hand)[:2]))
        is_there = aside < 0.015 and hand[2] - grasp[2] < 0.012
        descent = _ramp(aside, 0.06, 0.01) if is_there or opening > 0.06 else 0.5
        move = np.append(grasp[:2], descent * grasp[2] + (1 - descent) * _TRAVEL_HEIGHT) - hand
        grip = _CLOSE if is_there else _OPEN
    # The hand points down, and its fingers close along the object's narrow side.
    wanted = Rotation.from_euler("xz", [np.pi, 0.0 if half[1] < 1.2 * half[0] else np.pi / 2])
    turn = (wanted * Rotation.from_rotvec(state[3:6]).inv()).as_rotvec()
    return np.concatenate([move / max(_REACH, np.abs(move).max()), (turn / _TURN).clip(-0.4, 0.4), [grip]])


def _ramp(value: float, off: float, on: float) -> float:
    """0 where the value is at ``off`` or beyond, and 1 where it is at ``on`` or beyond."""
    return float(np.clip((value - off) / (on - off), 0, 1))
