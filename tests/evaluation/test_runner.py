import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from lightning_vla_eval import Condition, RolloutRunner, Rollouts, SamplerPolicy, run_rollouts
from lightning_vla_eval.analysis import factored_rows
from lightning_vla_eval.evaluation.rollout.scheduler import share
from lightning_vla_eval.sim import SPLITS
from tests.slider import Slider
from tests.toys import CHUNK, constant_policy, noisy_policy, seeded, slider


def noted(policy, **options):
    suite = Slider()
    suite.notes = []
    return run_rollouts(policy, slider(suite, **options)), suite.notes


@pytest.mark.parametrize("seed", range(6))
def test_any_workers_batch_size_and_order_give_the_same_episodes(seed):
    rng = random.Random(seed)
    expected = run_rollouts(noisy_policy(), slider(Slider(tasks="abc")))
    suite = Slider(tasks=rng.sample("abc", 3))
    suite.conditions, suite.envs_per_worker = rng.sample(suite.conditions, 3), rng.choice([None, 1, 2])
    assert run_rollouts(noisy_policy(), slider(suite, workers=seed % 4, max_batch=rng.randint(1, 30))) == expected
    assert [episode.order for episode in expected] == sorted({episode.order for episode in expected})
    assert len(expected) == 54 and len({episode.scene for episode in expected}) == 18
    assert {episode.outcome for episode in expected} == {"success", "timeout"}


def test_a_perfect_and_an_idle_policy_meet_the_same_scenes():
    perfect, idle = (run_rollouts(constant_policy(speed), slider()) for speed in (1, 0))
    assert [e.scene for e in perfect] == [e.scene for e in idle]
    assert {(e.outcome, e.steps) for e in idle} == {("timeout", 12)} and perfect[0].outcome == "success"


def test_an_episode_alone_equals_it_after_others():
    alone = run_rollouts(noisy_policy(), slider(episodes=1, first_episode=3))
    assert alone == [e for e in run_rollouts(noisy_policy(), slider(max_batch=1)) if e.episode == 3]


def test_splits_and_seeds_share_no_scene_and_the_default_is_the_test_split():
    def scenes(**options):
        return {episode.scene for episode in run_rollouts(constant_policy(1), slider(**options))}

    assert len(set().union(*(scenes(split=split, seed=seed) for split in SPLITS for seed in (0, 1)))) == 36
    assert scenes() == scenes(split="test")


def test_a_condition_that_changes_nothing_has_a_gap_of_exactly_zero():
    rows = {row.condition: row for row in factored_rows(run_rollouts(noisy_policy(), slider(episodes=40)))}
    assert 0 < rows["same"].rate < 1 and rows["same"].gap == 0 and rows["slow"].gap < 0


def test_a_sampler_with_noise_of_its_own_repeats_and_leaves_the_generator_alone():
    policy = SamplerPolicy(lambda o: 0.4 + torch.randn(len(o["task"]), *CHUNK) + np.random.rand() / 9)
    first = run_rollouts(policy, slider(workers=2))
    state = torch.manual_seed(99).get_state()
    assert run_rollouts(policy, slider(workers=2)) == first
    assert torch.equal(torch.get_rng_state(), state)


def test_each_episode_runs_its_own_actions_and_no_leftovers():
    def echo(observation):
        _, episode, step = observation["observation.state"].T
        return (1000 * (episode + 1) + step)[:, None, None] + torch.arange(8.0)[:, None]

    with pytest.warns(UserWarning, match=r"far outside.*\[-1, 1\], and came in \[1e\+03") as caught:
        episodes, notes = noted(SamplerPolicy(echo), execute=8, episodes=20)
    assert len(caught) == 1 and min(episode.steps for episode in episodes) == 3
    # Without the one episode that is played again with its actions clipped.
    actions = [note[1:] for note in notes if note[0] == "step" and note[3] != 1]
    assert len(actions) == sum(episode.steps for episode in episodes)
    assert all(action == 1000 * (episode + 1) + step for (_, episode), step, action in actions)


def test_noise_differs_by_episode_and_chunk_and_not_by_condition():
    _, notes = noted(SamplerPolicy(lambda o, noise: noise / 100, noise_shape=CHUNK))
    assert set(Counter(note[3] for note in notes if note[0] == "step").values()) == {3}


@pytest.mark.parametrize(("history", "steps"), [(1, {0, 4, 8}), (2, {0, 3, 4, 7, 8, 11})])
def test_only_the_frames_that_the_policy_needs_are_drawn(history, steps):
    policy = SamplerPolicy(lambda o: torch.zeros(len(o["task"]), *CHUNK), history=history)
    _, notes = noted(policy, execute=4)
    assert {note[2] for note in notes if note[0] == "observe"} == steps


def test_history_holds_consecutive_steps_with_the_first_repeated():
    seen = []
    policy = SamplerPolicy(lambda o: seen.append(o) or torch.zeros(1, *CHUNK), history=3)
    policy.repeats = False  # or the check for state would call it too
    run_rollouts(policy, slider(episodes=1, conditions=[], execute=2))
    assert [o["observation.state"][0, :, 2].tolist() for o in seen[:3]] == [[0, 0, 0], [0, 1, 2], [2, 3, 4]]
    image = seen[0]["observation.images.side"]
    assert (image.shape, image.dtype, image.max(), seen[0]["task"]) == ((1, 3, 3, 4, 8), torch.float32, 1, ["slide a"])


def test_batches_are_full_and_prepared():
    sizes = []
    policy = SamplerPolicy(lambda state: sizes.append(len(state)) or torch.zeros(len(state), *CHUNK))
    run_rollouts(policy, slider(episodes=8, prepare=lambda observation: observation["observation.state"]))
    assert set(sizes) == {4}


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_action_is_a_failure(value):
    with pytest.warns(UserWarning, match="non-finite actions .* in 18 episodes"):
        episodes = run_rollouts(constant_policy(value), slider())
    assert {(e.outcome, e.steps, e.detail) for e in episodes} == {("failure", 0, "non-finite action")}


def test_a_network_plays_in_eval_mode_and_gets_its_modes_back():
    module = seeded()
    before = [part.training for part in module.modules()]
    in_training = run_rollouts(module.configure_eval_policy(), slider())
    assert [part.training for part in module.modules()] == before
    assert run_rollouts(module.eval().configure_eval_policy(), slider()) == in_training


def test_defaults_are_recorded_as_they_ran():
    with RolloutRunner(slider()) as runner:
        long, short = (runner.run(constant_policy(1, steps)).protocol for steps in (50, 1))
    assert (long["execute"], short["execute"]) == (2, 1)
    assert {"split": "test", "episodes": 6, "max_batch": 4, "seed": 0, "workers": 0}.items() <= long.items()


def test_each_condition_s_first_failure_is_filmed():
    with RolloutRunner(slider(workers=2)) as runner:
        result = runner.run(constant_policy(0.3))
        films = list(runner.film(result))
    assert len(films) == 3
    for episode, film in films:
        assert episode == next(
            e for e in result.episodes if e.condition == episode.condition and e.outcome != "success"
        )
        assert len(film.frames) == 13 and not np.array_equal(film.frames[0], film.frames[-1])


@pytest.mark.parametrize("size", [2, 3, 7])
def test_ranks_get_even_parts_of_each_condition_and_of_alternating_scenes(size):
    jobs = slider(episodes=210).jobs()
    shares = [share(jobs, rank, size) for rank in range(size)]
    assert Counter(job for part in shares for job in part) == Counter(jobs)
    for part in shares:
        assert set(Counter(job.condition for job in part).values()) == {210 // size}
        assert 0.35 < np.mean([job.scene.episode % 2 for job in part]) < 0.65


class FewScenes(Slider):
    def split_size(self, split):
        return 5


def without_reference():
    suite = Slider()
    suite.conditions = suite.conditions[1:]
    return suite


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: slider(conditions=["slo"]), "'slo'. Expected one of: in_distribution, same, slow"),
        (lambda: slider(split="val"), "Expected one of: validation, selection, test"),
        (lambda: slider(episodes=0), "episodes must be a whole number of at least 1, got 0"),
        (lambda: slider(episodes=10**9), "at most 1,000,000 episodes"),
        (lambda: slider(timeout=-1), "timeout"),
        (lambda: Rollouts(Slider), "instance of Suite"),
        (lambda: slider(without_reference()), "needs a reference condition"),
        (lambda: Condition("a/b", "object"), "may hold letters"),
        (lambda: run_rollouts(constant_policy(1), slider(FewScenes())), "test split of slider holds 5 scenes.*6 are"),
        (lambda: run_rollouts(constant_policy(1), replace(slider(), execute=5)), "execute=5.*hold 4"),
        (lambda: run_rollouts(SamplerPolicy(lambda o: torch.ones(4, 8, 7)), slider()), r"\(H, 1\).*gave \(8, 7\)"),
        (lambda: run_rollouts(seeded(), slider()), "Expected a Policy.*lacks sample_chunks"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
