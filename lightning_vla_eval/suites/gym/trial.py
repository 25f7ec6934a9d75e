"""Tries a suite out before any episode counts: a fault found later would pass for a broken simulator."""

from contextlib import closing

import numpy as np

from lightning_vla_eval.sim import Scene
from lightning_vla_eval.sim.environment import IMAGE_PREFIX
from lightning_vla_eval.sim.messages import ActionSpace
from lightning_vla_eval.suites.gym.conditions import GymCondition
from lightning_vla_eval.suites.gym.environment import GymEnvironment
from lightning_vla_eval.suites.gym.setup import GymSetup


def try_out(suite: GymSetup) -> ActionSpace:
    """The reference's actions, provided that each condition can be built, has its shapes and reports on success."""
    reference = None
    for condition in suite.conditions:
        try:
            with closing(GymEnvironment(suite)) as env:
                shapes = _try_condition(suite, env, condition)
        except Exception as error:
            if reference is None:
                raise
            raise ValueError(f"The condition {condition.name!r} cannot run. {type(error).__name__}: {error}") from error
        if reference is None:
            reference, actions = shapes, ActionSpace(env.action_low, env.action_high)
        if shapes != reference:
            raise ValueError(
                f"Conditions share a batch, so they need the same shapes: the reference has {reference}, "
                f"but {condition.name!r} has {shapes}."
            )
    return actions


def _try_condition(suite: GymSetup, env: GymEnvironment, condition: GymCondition) -> dict[str, tuple[int, ...]]:
    start = env.reset(Scene(0, "validation", suite.tasks[0].name, 0), condition)
    shapes = {key: value.shape for key, value in env.observe().items()}
    if condition.needs_images and not any(key.startswith(IMAGE_PREFIX) for key in shapes):
        raise ValueError(
            f"It changes only what cameras see, and the policy gets no image, only {list(shapes)}. "
            "Pass GymSuite(render='<camera name>') to give it env.render()."
        )
    keys: set[str] = set()
    # To the end if need be, as some envs report only at the last step.
    for _ in range(start.max_steps):
        outcome = env.step(np.zeros(len(env.action_low)))
        if env.verdict is not None or env.last_step is None:  # the latter blew up, and shows nothing either way
            return shapes | {"action": env.action_low.shape}
        keys.update(env.last_step.info)
        if outcome:
            break
    silence = (
        f"info never held {suite.success!r} (it held {sorted(keys) or 'nothing'})"
        if isinstance(suite.success, str)
        else "success(step) gave only None"
    )
    raise ValueError(
        f"The env does not report success, so every episode would score 0: in a whole episode, {silence}. Pass "
        "GymSuite(success='<key of info>'), or a function that gives True or False, as in "
        "success=lambda step: step.info.get('solved', False)."
    )
