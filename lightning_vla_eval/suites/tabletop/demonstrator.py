"""A scripted policy on the true state: one smooth velocity field, with two ways round the puck."""

import cmath
import math
from collections.abc import Sequence

#: The room that the pusher leaves while it circles the puck, in metres.
_CLEARANCE = 0.025
#: How far a waypoint may lead a pusher that is on that circle, in radians.
_LEAD = 0.9
#: How far the habit moves the border between passing left and passing right, in radians.
_HABIT = 0.8


def demonstrate(true_state: Sequence[float], habit: float) -> tuple[float, float]:
    """The scripted action, which circles to the point behind the puck and pushes from there.

    Args:
        true_state: ``observation.environment_state``.
        habit: its sign picks the side on which to pass, where the pusher starts ahead of the puck.

    Returns:
        The pusher's velocity in x and y, of length at most 1.
    """
    pusher, puck, goal = (complex(true_state[index], true_state[index + 1]) for index in (0, 2, 4))
    touching = true_state[6]
    behind = (puck - goal) / abs(puck - goal)
    # In this frame the puck is at 0, and pushing goes towards negative real numbers.
    offset = (pusher - puck) / behind
    # Moving the angle's branch cut makes the habit decide for every start that is roughly ahead.
    cut = math.copysign(_HABIT, habit)
    angle = cmath.phase(offset * cmath.exp(-1j * cut)) + cut
    aligned = math.exp(-((angle / 0.5) ** 2))

    orbit = touching + _CLEARANCE
    lead = _LEAD + math.acos(min(1.0, orbit / abs(offset))) / 2
    waypoint = cmath.rect(orbit, angle - min(max(angle, -lead), lead))
    circling = (waypoint - offset) / 0.04
    pushing = complex(-1.0, -offset.imag / 0.02)
    velocity = ((1 - aligned) * circling / max(1.0, abs(circling)) + aligned * pushing) * behind
    velocity /= max(1.0, abs(velocity))
    return velocity.real, velocity.imag
