"""Scenes that start solved count nowhere, and actions in another convention are named."""

import warnings
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch

from lightning_vla_eval import Evaluator, RolloutRunner, Rollouts, SamplerPolicy, VLAEvalCallback, run_rollouts
from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis import selection_score
from lightning_vla_eval.evaluation.checks.actions import other_conventions
from lightning_vla_eval.sim.simulator import ActionSpace
from lightning_vla_eval.suites import GymSuite
from tests.gym_envs.sled import play, pull, sled
from tests.slider import Slider, SliderEnvironment
from tests.toys import constant_policy, loader, make_trainer, seeded, slider

pytestmark = pytest.mark.filterwarnings("error::UserWarning:lightning_vla_eval")


@pytest.fixture(autouse=True)
def _without_gl(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")


class PastTheGoal(Slider):
    """The episodes ``solved`` start just past the goal, so that a step back leaves it."""

    def __init__(self, solved, says=False):
        super().__init__()
        self.solved, self.says = solved, says

    def make_env(self):
        return PastTheGoalEnvironment(self)


class PastTheGoalEnvironment(SliderEnvironment):
    def reset(self, scene, condition):
        start = super().reset(scene, condition)
        if self.key in self.suite.solved:
            self.data.qpos[0] = 1.01
        return replace(start, solved=self.key in self.suite.solved) if self.suite.says else start


def solved_in(episodes):
    return {(each.condition, each.episode) for each in episodes if each.outcome == "solved_at_reset"}


def back_then_forward(observation):
    """Leaves the goal and comes back to it, except in episode 0."""
    _, episode, step = observation["observation.state"].T
    return torch.where((step == 0) & (episode > 0), -1.0, 1.0)[:, None, None].expand(-1, 2, 1)


EVERY = {(condition.name, number) for condition in Slider.conditions for number in range(6)}
REFERENCE = {key for key in EVERY if key[0] == "in_distribution"}


@pytest.mark.parametrize("seed", range(6))
def test_every_figure_is_that_of_the_fair_scenes_whatever_the_policy_does(seed):
    rng = np.random.default_rng(seed)
    solved = {key for key in sorted(EVERY) if key[1] < 5 and rng.random() < 0.4} | {("slow", 0)}
    policy = [constant_policy(0), constant_policy(0.4), SamplerPolicy(back_then_forward)][seed % 3]
    sound = Evaluator(rollouts=slider()).evaluate(policy)
    fair = replace(sound, episodes=[each for each in sound.episodes if (each.condition, each.episode) not in solved])
    evaluator = Evaluator(rollouts=slider(PastTheGoal(solved, says=seed > 2)))
    with pytest.warns(UserWarning, match=f"{len(solved)} of 18 episodes were already solved at reset"):
        result = evaluator.evaluate(policy)
    assert solved_in(result.episodes) == solved
    assert replace(result, seconds={}).monitor_values == replace(fair, seconds={}).metrics
    assert selection_score(result.episodes) == selection_score(fair.episodes)
    assert evaluator.evaluate(policy).episodes == result.episodes  # and with no second warning


def test_a_condition_without_a_fair_scene_has_no_rate():
    suite = PastTheGoal({key for key in EVERY if key[0] == "slow"})
    with pytest.warns(UserWarning, match="already solved.*under slow"):
        metrics = Evaluator(rollouts=slider(suite)).evaluate(constant_policy(1)).metrics
    assert metrics["rollout/success_mean"] == 1 and "rollout/success/slow" not in metrics


def test_without_a_fair_scene_a_run_is_refused_and_training_at_its_start():
    with pytest.raises(InputError, match="already solved"):
        run_rollouts(constant_policy(0), slider(PastTheGoal(REFERENCE)))
    leaving = VLAEvalCallback(lambda _: constant_policy(-1), rollouts=slider(PastTheGoal(REFERENCE)))
    trainer = make_trainer(leaving)
    with pytest.raises(InputError, match="already solved"):
        trainer.fit(seeded(), loader())
    assert trainer.global_step == 0


@pytest.mark.filterwarnings("ignore:1 of 1 episodes")
def test_a_part_of_the_jobs_is_refused_only_where_no_other_is_fair():
    with RolloutRunner(slider(PastTheGoal(REFERENCE - {("in_distribution", 5)}))) as runner:
        first = runner.rollouts.jobs()[:1]
        assert solved_in(runner.run(constant_policy(0), jobs=first).episodes) == {("in_distribution", 0)}
    with RolloutRunner(slider(PastTheGoal(REFERENCE))) as runner, pytest.raises(InputError, match="already solved"):
        runner.run(constant_policy(0), jobs=first)


@pytest.mark.parametrize("success_at", ["any", "last"])
def test_a_gymnasium_env_that_starts_solved_is_refused(success_at):
    with pytest.raises(InputError, match="already solved"):
        play(GymSuite(lambda: sled(goal=-1), success_at=success_at), pull(0.0))


def test_a_pole_that_starts_upright_must_still_be_balanced():
    def balance(observation):
        return (observation["observation.state"] @ torch.tensor([0.5, 10.0, 0.6, 1.0])).clamp(-3, 3)[:, None, None]

    def pole():
        return gymnasium.make("InvertedPendulum-v5", max_episode_steps=60)

    suite = GymSuite(pole, success=lambda step: not step.terminated, success_at="last", reuse_env=True)
    assert {(each.outcome, each.steps) for each in play(suite, SamplerPolicy(balance))} == {("success", 60)}


class Joints(gymnasium.Env):
    """Goes at once to the angles that it is given. It observes them and then the goal, which is within ``goals``."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)

    def __init__(self, goals, box=(-1, 1), on_goal=False, says=False):
        self.goals, self.on_goal, self.says = goals, on_goal, says
        self.action_space = gymnasium.spaces.Box(*box, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(*self.goals, 2)
        return np.r_[self.goal + (0 if self.on_goal else 0.5), self.goal], {"is_success": self.says}

    def step(self, action):
        return np.r_[action, self.goal], 0.0, False, False, {"is_success": abs(action - self.goal).max() < 0.1}


def joints(*arguments, **options):
    return Rollouts(GymSuite(lambda: Joints(*arguments, **options), max_steps=8), episodes=20, workers=0)


def to_goal(convert=lambda goal: goal):
    return SamplerPolicy(lambda observation: convert(observation["observation.state"][:, None, 2:]))


@pytest.mark.parametrize("goals", [(1.3, 2.8), (-0.05, 0.05), (30, 90)])
def test_a_first_action_may_win_beyond_the_box_or_at_zero_with_no_warning(goals):
    evaluator = Evaluator(rollouts=joints(goals))
    evaluator.check(to_goal())
    assert [(each.outcome, each.steps) for each in evaluator.evaluate(to_goal()).episodes] == [("success", 1)] * 20


@pytest.mark.parametrize(
    ("rollouts", "policy"),
    [
        (joints((0.4, 0.9), on_goal=True), to_goal()),
        (joints((0.0, 0.0), on_goal=True), to_goal(lambda goal: goal + 0.05)),
        (joints((0.4, 0.9), on_goal=True, says=True), to_goal(torch.neg)),
    ],
)
def test_absolute_targets_that_start_on_the_goal_are_refused(rollouts, policy):
    with pytest.raises(InputError, match="already solved"):
        run_rollouts(policy, rollouts)


def test_non_finite_actions_are_named_at_the_start_and_only_once():
    evaluator = Evaluator(rollouts=slider())
    with pytest.warns(UserWarning, match="non-finite actions"):
        evaluator.check(constant_policy(np.nan))
    assert evaluator.evaluate(constant_policy(np.nan)).metrics["rollout/success"] == 0


def test_one_scene_played_many_times_is_named_and_has_the_interval_of_one():
    rollouts = joints((0.5, 0.5))
    with pytest.warns(UserWarning, match="20 episodes of in_distribution start from 1 distinct scene"):
        metrics = Evaluator(rollouts=rollouts).evaluate(to_goal()).metrics
    assert metrics["rollout/success_low/in_distribution"] == pytest.approx(0.2065, abs=1e-4)


@pytest.mark.parametrize("box", [(0, 512), (-180, 180), (-3.07, -0.07)])
def test_normalised_actions_are_named_until_the_findings_are_cleared(box):
    policy = to_goal(lambda goal: 2 * (goal - box[0]) / (box[1] - box[0]) - 1)
    with RolloutRunner(joints(box, box)) as runner, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runner.run(policy), runner.run(policy)
        assert [str(each.message) for each in caught] == [runner.findings["normalised actions"]]
        runner.findings.clear()
        runner.run(policy)
    assert len(caught) == 2


@pytest.mark.parametrize("scale", [0.0, 0.05, 0.3, 1.0])
def test_an_untrained_policy_is_no_other_convention(scale):
    policy = SamplerPolicy(lambda _, noise: scale * noise, noise_shape=(4, 2))
    with RolloutRunner(joints((100, 400), (0, 512))) as runner:
        runner.run(policy)
    assert runner.findings == {}


@pytest.mark.parametrize("seed", range(10))
def test_a_gripper_is_named_only_where_it_switches_between_zero_and_one(seed):
    rng, space = np.random.default_rng(seed), ActionSpace(-np.ones(7), np.ones(7))
    arms = rng.normal(0, 0.05, (5, 100, 6)).cumsum(axis=1)
    closed = np.arange(100) > rng.integers(20, 80, (5, 1))

    def kinds(gripper):
        return list(other_conventions(list(np.dstack([arms, gripper + rng.normal(0, 0.03, (5, 100))])), space))

    assert kinds(closed) == kinds(1 - closed) == ["gripper"]
    assert kinds(2 * closed - 1) == kinds(0 * closed) == kinds(rng.random((5, 100))) == []


def test_a_goal_that_must_be_held_and_is_held_from_the_start_is_named(monkeypatch):
    step = SliderEnvironment.step
    monkeypatch.setattr(
        SliderEnvironment,
        "step",
        lambda env, action: step(env, action) if env.steps > 1 else step(env, action) and None,
    )
    monkeypatch.setattr(SliderEnvironment, "progress", lambda env: 0.0)
    suite = PastTheGoal({("in_distribution", number) for number in range(6)})
    with pytest.warns(UserWarning) as caught:
        run_rollouts(constant_policy(0.5), slider(suite, conditions=[]))
    assert any("after exactly 3 steps, and zero actions succeed" in str(each.message) for each in caught)
