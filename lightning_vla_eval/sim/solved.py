"""Finds out by trial whether a scene starts solved, where its environment does not say."""

from collections.abc import Callable

import numpy as np

from lightning_vla_eval.sim.suite import Environment, Observation, Start

#: The robot stands still where it moves by less than this share of what a very different action moves it.
_STILL = 0.01
_STEPS_BACK = 3


def looks_solved(env: Environment, outcome: str | None) -> bool:
    """Whether the task is done after a step. Where only a later step is judged, the progress alone shows it."""
    return outcome == "success" or (outcome is None and env.progress() >= 1)


def zero_action(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The action nearest to zero within these bounds."""
    return np.zeros(len(low)).clip(low, high)


def starts_solved(env: Environment, reset: Callable[[], Start], action: np.ndarray) -> bool:
    """Whether doing nothing wins the scene that ``reset`` sets up. It leaves ``env`` in any state.

    Where actions are steps or forces, zero does nothing. Where they are targets, only the present pose does, and
    ``action``, the policy's first, may be that.
    """
    zero = zero_action(np.asarray(env.action_low), np.asarray(env.action_high))
    if _wins(env, reset, zero) and (not _zero_leads_back(env, reset, zero) or _stands_still(env, reset, zero)):
        return True
    return _wins(env, reset, action) and _stands_still(env, reset, action)


def _wins(env: Environment, reset: Callable[[], Start], action: np.ndarray) -> bool:
    """Whether the task is done from the first step until it is judged. A pole that falls when left alone is not."""
    for _ in range(reset().max_steps):
        outcome = env.step(action.copy())
        if outcome or not looks_solved(env, outcome):
            return outcome == "success"
    return False


def _zero_leads_back(env: Environment, reset: Callable[[], Start], zero: np.ndarray) -> bool:
    """Whether zero brings the robot to the goal from elsewhere, and so is a target that happens to be right."""
    for other in _far_from(env, zero):
        reset()
        if (outcome := env.step(other)) is None and not looks_solved(env, outcome):
            for _ in range(_STEPS_BACK):
                if looks_solved(env, outcome := env.step(zero.copy())):
                    return True
                if outcome:
                    break
    return False


def _stands_still(env: Environment, reset: Callable[[], Start], action: np.ndarray) -> bool:
    """Whether a winning action all but leaves the observation as it was, while others change it."""

    def change(tried: np.ndarray) -> list[float]:
        reset()
        before = _numbers(env.observe())
        env.step(tried.copy())
        return [np.abs(value - before[key]).max(initial=0) for key, value in _numbers(env.observe()).items()]

    others = _far_from(env, action)
    own, most = np.array(change(action)), np.max([change(other) for other in others], axis=0)
    if not most.any() or (own > _STILL * most).any():
        return False
    # That little may be just what the task asks for. If so, an action that is off by as little loses.
    share = (own[most > 0] / most[most > 0]).max()
    return all(_wins(env, reset, action + share * (other - action)) for other in others)


def _numbers(observation: Observation) -> Observation:
    return {key: np.nan_to_num(np.array(value, float), posinf=0, neginf=0) for key, value in observation.items()}


def _far_from(env: Environment, action: np.ndarray) -> list[np.ndarray]:
    """An action on either side of this one. The bounds alone will not do, as they may be huge or infinite."""
    reach = max(1.0, np.abs(action).max())
    return [(action + way).clip(env.action_low, env.action_high) for way in (-reach, reach)]
