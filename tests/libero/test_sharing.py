"""Episodes that take turns on one loaded task."""

from contextlib import ExitStack, closing
from itertools import islice

import numpy as np
import pytest

from benchmarks.libero_stock import wandering_actions
from lightning_vla_eval.suites.libero import Libero
from lightning_vla_eval.suites.libero.demonstrator import demonstrate
from lightning_vla_eval.suites.libero.readings import robot_state, true_state
from tests.libero.scenes import start, tasks

CONDITIONS = ("recoloured", "arm_moved", "camera_moved", "dim_light", "objects_moved")


def readings(env):
    return {**env.observe(), "progress": env.progress(), "qpos": env.world.data.qpos.copy()}


def story(env, task, condition, episode, stove=None):
    """An episode's readings. It pauses between any two calls, where another episode may take its turn."""
    yield start(env, task, condition, episode)
    if stove is not None:
        env.world.env.sim.data.set_joint_qpos(env.world.env.fixtures_dict["flat_stove_1"].joints[0], stove)
    for chunk in np.roll(wandering_actions(120), 20 * episode, axis=0)[:6].reshape(2, 3, 7):
        yield readings(env)
        for action in chunk:
            yield env.step(action)
    yield readings(env)


def grasp(env, episode):
    """The demonstrator's episode, which reads the contacts."""
    yield start(env, "libero_object_1", episode=episode)
    for _ in range(90):
        yield (truth := true_state(env.world))
        yield env.step(demonstrate(robot_state(env.world), truth))


def in_turns(suite, stories):
    with ExitStack() as stack:
        envs = [stack.enter_context(closing(suite.make_env())) for _ in stories]
        turns = list(zip(*(tell(env) for tell, env in zip(stories, envs, strict=True)), strict=True))
        return [list(told) for told in zip(*turns, strict=True)], len({id(env.world) for env in envs})


def test_interleaved_episodes_of_different_conditions_equal_those_played_alone(suite, env):
    stories = [
        lambda env, n=n, condition=condition: story(env, "libero_goal_7", condition, n, stove=n % 2)
        for n, condition in enumerate(CONDITIONS)
    ]
    alone = [list(tell(env)) for tell in stories]
    together, worlds = in_turns(suite, stories)
    np.testing.assert_equal(together, alone)
    assert worlds == 1


def test_an_interleaved_grasp_keeps_its_contacts():
    suite, stories = Libero(cameras=()), [lambda env, n=n: grasp(env, n) for n in range(2)]
    with closing(suite.make_env()) as env:
        alone = [list(tell(env)) for tell in stories]
    assert any(truth[9] for truth in alone[0][1::2])
    np.testing.assert_equal(in_turns(suite, stories)[0], alone)


def test_an_episode_outlasts_the_unloading_of_its_task():
    suite = Libero("libero_10", cameras=(), loaded_tasks=1, true_state=True)
    stories = [lambda env, n=n: islice(story(env, f"libero_10_{n}", "arm_moved", 1), 7) for n in (2, 8)]
    with closing(suite.make_env()) as env:
        alone = [list(tell(env)) for tell in stories]
    np.testing.assert_equal(in_turns(suite, stories)[0], alone)


def test_the_task_that_is_unloaded_is_not_one_that_is_being_played():
    suite = Libero("libero_10", cameras=(), loaded_tasks=2)
    with closing(suite.make_env()) as first, closing(suite.make_env()) as second:
        start(first, "libero_10_2")
        start(second, "libero_10_5")
        playing = second.world
        start(first, "libero_10_8")
        assert second.world is playing


@pytest.mark.parametrize("task", tasks("libero_goal_7"))
def test_without_cameras_the_model_has_no_looks_and_the_same_physics(env, task):
    with closing(Libero("all", cameras=(), true_state=True).make_env()) as blind:
        assert start(blind, task) == start(env, task)
        for action in wandering_actions(60):
            assert blind.step(action) == env.step(action)
        np.testing.assert_array_equal(blind.world.data.qpos, env.world.data.qpos)
        np.testing.assert_array_equal(true_state(blind.world), true_state(env.world))
        assert blind.world.model.nbuffer < env.world.model.nbuffer / 20
