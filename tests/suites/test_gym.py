import json
import os
import random
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit, TransformObservation

from lightning_vla_eval import check_suite
from lightning_vla_eval.sim.worker import SimulatorError
from lightning_vla_eval.suites import GymCondition, GymSuite, gl
from lightning_vla_eval.suites.gym import mass
from lightning_vla_eval.suites.gym.observations import convert
from tests.gym_envs.sled import Edited, Sled, begin, play, pull, sled
from tests.toys import run_python

IMAGE, VECTOR = np.zeros((6, 8, 3), np.uint8), np.zeros(2)


@pytest.fixture(autouse=True)
def _without_gl(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")


def edited(edit, **options):
    return GymSuite(lambda: Edited(sled(), edit), **options)


def ends(episodes):
    return {(episode.outcome, episode.steps) for episode in episodes}


def test_a_pull_succeeds_and_idling_runs_into_the_envs_time_limit():
    won = play(GymSuite(sled))
    assert {(episode.condition, episode.outcome) for episode in won} == {("in_distribution", "success")}
    assert len({episode.scene for episode in won}) == 3
    assert ends(play(GymSuite(sled), pull(0.0))) == {("timeout", 20)}
    assert ends(play(GymSuite(Sled, max_steps=7), pull(0.0))) == {("timeout", 7)}


def test_a_worker_plays_a_lambda_on_an_id_that_only_this_process_registered(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Sled-v0", "tests.gym_envs.sled:Sled", max_episode_steps=20)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    suite = GymSuite(lambda: gymnasium.make("Sled-v0"), [mass()])
    assert play(suite, workers=1) == play(suite)


@pytest.mark.parametrize("chance", ["own", "unseeded", "numpy", "python"])
def test_an_episode_is_the_same_alone_and_among_others_whichever_generator_the_env_uses(chance):
    suite = GymSuite(lambda: sled(chance=chance, wind=0.5, forgets=True), progress=lambda step: step.reward)
    among_others = play(suite, pull(0.4), episodes=6)
    assert len({episode.scene for episode in among_others}) == 6
    assert play(suite, pull(0.4), episodes=1, first_episode=5) == among_others[5:]


def test_rollouts_in_this_process_leave_its_generators_as_they_were():
    before = random.getstate(), np.random.get_state()[1].tolist()
    play(GymSuite(lambda: sled(draws="sketch"), render="front"))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_reuse_builds_an_env_for_each_condition_and_not_for_each_episode():
    built = []
    suite = GymSuite(lambda: built.append(1) or sled(), [mass()], reuse_env=True, envs_per_worker=1)
    assert play(suite) == play(GymSuite(sled, [mass()]))
    assert len(built) == 2 + 2  # the trial's, and the episodes'


def test_success_counts_at_any_step_or_only_at_the_last_and_the_choice_is_recorded():
    def done_at(*numbers):
        return lambda step, number: step._replace(info={"is_success": float(number in numbers)})

    assert ends(play(edited(done_at(3)))) == {("success", 3)}
    assert ends(play(edited(done_at(3), success_at="last"))) == {("timeout", 20)}
    assert ends(play(edited(done_at(3, 20), success_at="last"))) == {("success", 20)}
    assert GymSuite(sled, success_at="last").protocol()["success_at"] == "last"


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
@pytest.mark.parametrize("success_at", ["any", "last"])
def test_an_env_that_ends_early_and_reports_only_then_gets_its_verdict(flag, success_at):
    def ending(verdict):
        return lambda step, n: step._replace(**{flag: n == 5}, info={"is_success": verdict} if n == 5 else {})

    assert ends(play(edited(ending(True), success_at=success_at))) == {("success", 5)}
    assert ends(play(edited(ending(False), success_at=success_at))) == {("failure", 5)}


def test_success_and_progress_may_be_functions_of_the_step():
    suite = GymSuite(sled, success=lambda step: step.observation[0] < -0.1, progress=lambda step: step.reward)
    assert {episode.outcome for episode in play(suite, pull(-1.0))} == {"success"}
    assert all(0 < episode.progress < 1 / 3 for episode in play(suite, pull(0.0)))


def test_a_blow_up_is_a_failure_though_it_lands_on_the_goal_and_spares_the_next_episode():
    class Kicked(gymnasium.Wrapper):
        def step(self, action):
            self.unwrapped.data.qvel[0] = 1e30 * max(float(action[0]), 0.0)
            return self.env.step(action)

    # MuJoCo puts the sled back at 0, which here counts as done.
    suite = GymSuite(lambda: Kicked(sled(goal=-1, forgets=True)), reuse_env=True)
    assert ends(play(suite)) == {("failure", 1)}
    env = begin(suite)
    assert env.step(np.ones(1)) == "failure" and env.progress() == 0
    env.instance.reset(seed=0)
    assert env.step(np.zeros(1)) == "success"


def test_a_nan_in_the_observation_is_a_failure():
    suite = edited(lambda step, _: step._replace(observation=VECTOR * np.nan, info={"is_success": True}))
    assert ends(play(suite)) == {("failure", 1)}


def test_frames_are_drawn_only_when_the_policy_reads_them():
    envs, seen = [], []
    suite = GymSuite(lambda: envs.append(sled(draws="sketch")) or envs[-1], render="front", instruction="pull")
    policy = pull(0.0, seen)
    policy.repeats = False  # or the check for state would call it too
    play(suite, policy, episodes=1, execute=4)
    assert envs[-1].unwrapped.frames == len(seen) + 1 == 6  # the last is drawn to close the env
    assert seen[0]["observation.images.front"].shape == (1, 3, 4, 4)
    assert seen[0]["observation.state"].shape == (1, 2) and seen[0]["task"] == ["pull"]


class Strict(gymnasium.ActionWrapper):
    def action(self, action):
        assert self.action_space.contains(action)
        return action


@pytest.mark.parametrize(("make_env", "arrives"), [(sled, 2.5), (lambda: Strict(sled()), 1.0)])
def test_actions_are_clipped_only_for_an_env_that_raises_on_others(make_env, arrives):
    env = begin(GymSuite(make_env))
    env.step(np.array([2.5]))
    assert env.instance.env.unwrapped.actions == [arrives]


class Marked(gymnasium.Wrapper):
    """Always starts at 0, and puts one of ``choices`` goals in the model or in the image alone."""

    def __init__(self, where, choices, brightness=1):
        super().__init__(sled(draws="sketch"))
        self.where, self.choices, self.brightness = where, choices, brightness

    def reset(self, *, seed=None, options=None):
        first = self.env.reset(seed=seed, options={"x": 0.0})
        self.goal = self.np_random.integers(self.choices)
        self.unwrapped.model.site_pos[0, 1] = 1e-6 * self.goal * (self.where == "model")
        return first

    def render(self):
        return np.resize(np.array([self.goal * (self.where == "image") * self.brightness]).view(np.uint8), (4, 4, 3))


@pytest.mark.filterwarnings("ignore:Scenes repeat")
@pytest.mark.parametrize(
    ("where", "choices", "scenes"),
    [("model", 10**5, 20), ("model", 3, 3), ("image", 10**5, 20), ("image", 3, 3), ("", 3, 1)],
)
def test_fingerprints_tell_apart_just_the_scenes_that_differ(where, choices, scenes):
    brighter = GymCondition("brighter", "lighting", kwargs={"brightness": 2})
    suite = GymSuite(partial(Marked, where, choices), [brighter], render="front", reuse_env=True)
    assert len({episode.scene for episode in play(suite, episodes=20, conditions=[])}) == scenes
    assert "start" not in check_suite(suite, steps=1).changes["brighter"]


def test_a_fingerprint_that_tells_scenes_apart_is_that_of_stored_results():
    assert play(GymSuite(sled), episodes=1)[0].scene == "5e6a963e4be37e15"


@pytest.mark.parametrize(
    ("observation", "shapes"),
    [
        (VECTOR, {"state": (2,)}),
        (IMAGE, {"images.image": (6, 8, 3)}),
        (IMAGE.transpose(2, 0, 1), {"images.image": (6, 8, 3)}),
        ({"pixels": IMAGE, "agent_pos": VECTOR}, {"images.image": (6, 8, 3), "state": (2,)}),
        ({"wrist": IMAGE, "arm": {"open": True}, "task": "go"}, {"images.wrist": (6, 8, 3), "arm.open": (1,)}),
        ({"observation": VECTOR, "desired_goal": VECTOR}, {"state": (2,), "desired_goal": (2,)}),
        ({"observation.images.top": IMAGE, "observation.state": VECTOR}, {"images.top": (6, 8, 3), "state": (2,)}),
    ],
)
def test_observations_get_lerobots_keys(observation, shapes):
    assert {key.removeprefix("observation."): value.shape for key, value in convert(observation).items()} == shapes


def test_the_instruction_comes_from_the_suite_the_observation_or_the_env():
    def described():
        env = sled()
        env.unwrapped.task_description = "from the env"
        return env

    def speaking():
        return TransformObservation(described(), lambda x: {"state": x, "mission": "from the observation"}, None)

    by_function = GymSuite(speaking, instruction=lambda observation, info: observation["mission"].upper())
    found = [play(suite, episodes=1)[0].instruction for suite in (GymSuite(described), GymSuite(speaking), by_function)]
    assert found == ["from the env", "from the observation", "FROM THE OBSERVATION"]


def discrete():
    env = sled()
    env.action_space = gymnasium.spaces.Discrete(2)
    return env


def with_condition(**change):
    return GymSuite(sled, [GymCondition("odd", "object", **change)])


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        (GymSuite(sled, success="solved"), r"does not report success.*never held 'solved' \(it held \['is_success'\]"),
        (GymSuite(sled, success=lambda step: step.info.get("solved")), "does not report success.*only None"),
        (GymSuite(sled, success=lambda step: step.reward), "to be True, False, 1 or 0, got"),
        (GymSuite(Sled), r"no time limit.*max_steps="),
        (GymSuite(lambda: TimeLimit(sled(), 90), max_steps=50), "max_steps is 50, but .* after 20"),
        (GymSuite(discrete), r"must be a Box, got Discrete\(2\)"),
        (GymSuite(sled, render="front"), "render_mode='rgb_array', got None"),
        (GymSuite(lambda: None), "must return one gymnasium.Env, got NoneType"),
        (with_condition(kwargs={"size": 2}), "'odd' cannot run.*unexpected keyword argument 'size'"),
        (with_condition(wrapper=lambda env: TransformObservation(env, lambda x: x[:1], None)), r"'odd' has .*\(1,\)"),
        (with_condition(wrapper=lambda env: Edited(env, lambda s, _: s._replace(info={}))), "'odd'.*not report"),
    ],
)
def test_an_env_that_cannot_be_scored_is_refused_before_the_policy_is_asked(suite, message):
    seen = []
    with pytest.raises(SimulatorError, match=message):
        play(suite, pull(seen=seen))
    assert not seen


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"make_env": "Sled-v0"}, "make_env must be a function"),
        ({"conditions": [mass]}, "Each condition must be a GymCondition"),
        ({"success_at": "first"}, "Expected one of: any, last"),
        ({"render": True}, "render must be a camera name"),
        ({"max_steps": 0}, "max_steps must be a whole number"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GymSuite(**{"make_env": sled} | arguments)


def test_the_protocol_tells_conditions_apart_by_their_values_and_holds_no_address():
    def protocol(factor):
        return json.dumps(GymSuite(sled, [mass(factor), GymCondition("x", "y", kwargs={"a": object()})]).protocol())

    assert protocol(2.0) == protocol(2.0) != protocol(3.0)
    assert "0x" not in protocol(2.0)


def test_an_env_that_draws_nothing_runs_where_nothing_can_render(monkeypatch):
    def nothing():
        raise RuntimeError("Nothing can render here")

    monkeypatch.delenv("MUJOCO_GL")
    monkeypatch.setattr(gl, "choose_display", nothing)
    assert GymSuite(sled).worker_environment(0) == {}
    assert len(play(GymSuite(sled))) == 3 and "MUJOCO_GL" not in os.environ


def test_a_suite_is_described_without_loading_torch_gymnasium_or_mujoco():
    source = """
import sys
from lightning_vla_eval import check_suite
from lightning_vla_eval.suites import GymSuite
from lightning_vla_eval.suites.gym import mass
GymSuite(print, [mass()]).protocol()
assert not {"torch", "gymnasium", "mujoco"} & sys.modules.keys()
"""
    run_python("-c", source)
