"""Finds demonstrated actions in another convention than the suite's.

An environment's bounds are weak evidence: some declare [-1, 1] and take joint angles, and some are far wider than any
sensible action. So only what no such environment explains is reported.
"""

import math

import numpy as np

from lightning_vla_eval.evaluation.held_out.actions import ActionStats
from lightning_vla_eval.sim.simulator import ActionSpace

#: In widths of the range. It leaves room for a whole turn in radians, either way, beyond a declared [-1, 1].
_MARGIN = 3
#: Normalised or standardised values stay below the first, and a range of pixels, ticks or percent reaches the second.
_NORMALISED, _WIDE = 6, 50


def convention_mismatch(stats: ActionStats, space: ActionSpace, is_whole: bool) -> str | None:
    """Name the first dimension whose demonstrations the suite cannot mean, and the likely cause.

    Args:
        is_whole: whether ``stats`` cover the whole subset. That a value never turns up tells nothing in one batch.
    """
    keep_to_bounds = bool(np.all((stats.low >= space.low - 0.01) & (stats.high <= space.high + 0.01)))
    for dimension, (count, mean, variance, low, high) in enumerate(zip(*stats, strict=True)):
        least, most = float(space.low[dimension]), float(space.high[dimension])
        if not count or not 0 < most - least < math.inf:
            continue
        # By the bulk of the values, since one glitch makes no convention.
        deviation, margin = math.sqrt(variance), _MARGIN * (most - least)
        is_far = max(low, mean - deviation) < least - margin or min(high, mean + deviation) > most + margin
        is_small = least >= 0 and most >= _WIDE and max(-low, high) < _NORMALISED
        # Only values that are all 0 or 1 reach this variance.
        is_switch = (low, high) == (0, 1) and math.isclose(variance, mean * (1 - mean))
        if is_far:
            cause = "Are they in another unit, such as degrees for radians, or a gripper's 0 to 100?"
        elif is_small and (low < least - 0.1 or (is_whole and 0.5 < high <= 1)):
            cause = "Are they normalised?"
        elif is_whole and is_switch and (least, most) == (-1, 1) and keep_to_bounds:
            cause = "It is only ever 0 or 1. Is it a gripper that the suite drives with -1 and 1?"
        else:
            continue
        return (
            f"The demonstrated actions seem to follow another convention than the suite's: dimension {dimension} is in "
            f"[{low:.3g}, {high:.3g}] in the held-out data, and the suite takes [{least:.3g}, {most:.3g}]. {cause} A "
            "policy's actions reach the suite as they are, so convert the demonstrations, or the environment's actions."
        )
    return None
