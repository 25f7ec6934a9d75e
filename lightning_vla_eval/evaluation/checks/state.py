"""Finds a policy whose answer depends on earlier calls. In a batch of episodes, it would mix up their actions."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from lightning_vla_eval._arguments import InputError

T = TypeVar("T")
_PLAIN = (
    "The policy's answer to an observation depends on its earlier calls, as with an action queue, a recurrent state or "
    "LeRobot's select_action. Episodes share its calls, so each would get the others' actions. Give each episode a "
    "policy of its own with PerEpisode(make), or return a whole chunk without keeping state. If it only draws noise "
    "that cannot be seeded, set its attribute repeats = False."
)
_SHARED = (
    "The policies that PerEpisode's make() returns share their state: a call of one changes another's answer. Build "
    "the queue or the state inside make(), as with share_weights(model). If they only draw noise that cannot be "
    "seeded, set their attribute repeats = False."
)


def refuse_shared_state(start: Callable[[], Callable[[T], np.ndarray]], one: T, other: T, is_per_episode: bool) -> None:
    """Raise where the answer to one input changes once another episode has been given the other.

    Args:
        start: gives what a new episode calls, which has the same randomness each time.
    """
    alone = start()(one)
    neighbour, own = start(), start()
    others, again = neighbour(other), own(one)
    start()
    # Kernels that do not repeat change the last digits, or a few tokens.
    alone, others, again = (np.nan_to_num(each).reshape(len(each), -1) for each in (alone, others, again))
    tolerance = 0.1 * abs(alone - others).max(axis=1) + 1e-3 * abs(alone).max(axis=1)
    if (abs(alone - again).max(axis=1) > tolerance).mean() >= 0.5:
        raise InputError(_SHARED if is_per_episode else _PLAIN)
