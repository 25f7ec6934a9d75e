"""Finds a policy whose answer depends on earlier calls. In a batch of episodes, it would mix up their actions."""

from collections.abc import Callable

import numpy as np

from lightning_vla_eval._arguments import InputError

#: The calls before which the question is repeated. They fall on different places in a queue of any usual length.
_ASKED_BEFORE = (0, 1, 2, 5, 12, 37)
#: Stands for the time after the last call, when it is asked once more.
AT_END = -1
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


class StateCheck:
    """Asks a policy the same question now and then during an evaluation, and refuses it where the answer changes.

    Args:
        start: gives a function that asks it as a new episode would, with the same randomness each time.
    """

    def __init__(self, start: Callable[[], Callable[[], np.ndarray]], is_per_episode: bool) -> None:
        # All are started now, since starting one may clear the state that they share.
        first, self._asks = start(), {call: start() for call in (*_ASKED_BEFORE, AT_END)}
        self._answer, self._message = _flat(first()), _SHARED if is_per_episode else _PLAIN

    def before_call(self, call: int, latest: np.ndarray | None) -> None:
        """Ask again if it is due. ``latest`` is a chunk for another observation, which shows how answers differ."""
        if call not in self._asks:
            return
        answer, again = self._answer, _flat(self._asks.pop(call)())
        usual = 0 if latest is None else abs(answer - _flat(latest[None])).max(axis=1)
        # Kernels that do not repeat change the last digits, or a few tokens.
        tolerance = 0.1 * usual + (0.05 if latest is None else 1e-3) * abs(answer).max(axis=1)
        if (abs(answer - again).max(axis=1) > tolerance).mean() >= 0.5:
            raise InputError(self._message)


def _flat(chunks: np.ndarray) -> np.ndarray:
    return np.nan_to_num(chunks).reshape(len(chunks), -1)
