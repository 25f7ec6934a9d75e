"""Latency, temporal ensembling, and policies with state."""

import json
import logging
import random
from collections import deque
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_vla_eval import (
    Evaluator,
    PerEpisode,
    RolloutRunner,
    SamplerPolicy,
    VLAEvalCallback,
    run_rollouts,
    share_weights,
)
from lightning_vla_eval.cli.main import main
from lightning_vla_eval.sim.execution import ChunkExecutor
from tests.slider import Slider
from tests.study.runs import save_counter, write_config
from tests.toys import held_out, loader, make_trainer, noisy_policy, seeded, slider


def by_definition(chunks, execute, latency, ensemble):
    actions = []
    for step in range(execute * len(chunks)):
        arrived = [at for at in range(len(chunks)) if at == 0 or at * execute + latency <= step]
        values = [chunks[at][step - at * execute] for at in arrived if step - at * execute < len(chunks[at])]
        weights = np.exp(-(ensemble or 0) * np.arange(len(values)))
        if not values:
            actions.append(chunks[arrived[-1]][-1])
        else:
            actions.append(values[-1] if ensemble is None else weights @ values / weights.sum())
    return actions


def test_any_latency_and_ensemble_give_the_definition():
    for rng in map(random.Random, range(200)):
        length, latency, ensemble = rng.randint(1, 8), rng.randint(0, 10), rng.choice([None, 0, 0.01, 2, -0.5])
        execute, chunks = rng.randint(1, length), np.random.default_rng(0).normal(size=(12, length, 2))
        executor = ChunkExecutor(latency, ensemble)
        actions = np.concatenate([executor.advance(chunk, execute) for chunk in chunks])
        np.testing.assert_allclose(actions, by_definition(chunks, execute, latency, ensemble))


def clock():
    """Each action is its observation's step in hundredths, and its place in the chunk in thousandths."""
    return SamplerPolicy(lambda x: (x["observation.state"][:, 2:] / 100 + torch.arange(4) / 1000)[..., None])


def actions_by_condition(policy, **options):
    suite = Slider(max_steps=6)
    suite.notes = []
    with RolloutRunner(slider(suite, **{"episodes": 3, "conditions": []} | options)) as runner:
        protocol = runner.run(policy).protocol
    ran = {}
    for kind, (condition, episode), *rest in suite.notes:
        if kind == "step" and episode == 1:
            ran.setdefault(condition, []).append(round(1000 * rest[1], 1))
    return ran, protocol


def test_the_robot_goes_on_with_its_last_chunk_and_a_condition_adds_to_the_latency():
    ran, protocol = actions_by_condition(clock(), latency=1, conditions=["latency_2"])
    assert ran == {"in_distribution": [0, 1, 2, 21, 22, 41], "latency_2": [0, 1, 2, 3, 3, 23]}
    assert protocol["latency"] == 1 and "latency" not in actions_by_condition(clock())[1]


def test_ensembling_asks_at_every_step_and_may_come_from_the_policy():
    policy = clock()
    ran, protocol = actions_by_condition(policy, ensemble=0.0)
    assert ran["in_distribution"][:4] == [0, 5.5, 11, 16.5] and (protocol["execute"], protocol["ensemble"]) == (1, 0)
    policy.ensemble = 0.0
    assert actions_by_condition(policy) == (ran, protocol)


class Queued(nn.Linear):
    """Plans four actions that spell out its episode, and hands them out one at a time."""

    history = 1

    def __init__(self, has_reset=True, ramp=0.001):
        super().__init__(1, 1)
        self.queue, self.ramp = deque(), ramp
        if has_reset:
            self.reset = self.forget

    def forget(self):
        self.queue.clear()

    def encode(self, observation):
        return observation["observation.state"]

    def sample_chunks(self, state, num_samples, noise=None):
        assert not self.training
        if not self.queue:
            self.queue.extend(state[:, 1] / 100 + self.ramp * step for step in range(4))
        return self.queue.popleft().view(-1, 1, 1, 1)


def test_each_episode_gets_its_own_queue_and_the_same_weights():
    model, made = Queued(), []
    ran, _ = actions_by_condition(PerEpisode(lambda: made.append(share_weights(model)) or made[-1]), episodes=8)
    assert ran == {"in_distribution": [10, 11, 12, 13, 10, 11]}
    assert all(each.weight is model.weight for each in made) and model.training and not model.queue


def counting():
    calls = count()
    return SamplerPolicy(lambda x: torch.full((len(x["task"]), 4, 1), 0.1 * (next(calls) < 10)))


@pytest.mark.parametrize("make", [Queued, lambda: Queued(False), lambda: Queued(False, ramp=0), counting])
@pytest.mark.parametrize("options", [{"max_batch": 1}, {"max_batch": 3}])
def test_a_policy_with_state_is_refused_with_the_way_to_wrap_it(make, options):
    with pytest.raises(ValueError, match=r"depends on its earlier calls.*PerEpisode\(make\)"):
        run_rollouts(make(), slider(**options))


def test_a_short_evaluation_in_one_batch_refuses_state_unless_it_changed_no_action():
    options = {"episodes": 4, "conditions": ["slow"]}
    for policy in (Queued(), Queued(False), counting()):
        with pytest.raises(ValueError, match="depends on its earlier calls"):
            run_rollouts(policy, slider(**options))
    alone = PerEpisode(lambda: Queued(False, ramp=0))
    assert run_rollouts(Queued(False, ramp=0), slider(**options)) == run_rollouts(alone, slider(**options))


def test_a_copy_takes_a_hidden_state_that_training_left():
    model = nn.Linear(1, 1)
    model.states = deque([model(torch.ones(1))])
    assert share_weights(model).states[0] == model.states[0]


def test_only_a_number_is_a_policys_ensemble():
    policy = clock()
    policy.ensemble = False
    assert actions_by_condition(policy) == actions_by_condition(clock())


def test_a_runner_checks_each_new_policy():
    with RolloutRunner(slider()) as runner, pytest.raises(ValueError, match="earlier calls"):
        for policy in (noisy_policy(), counting()):
            runner.run(policy)


def test_policies_that_share_their_state_are_refused():
    model = Queued()
    with pytest.raises(ValueError, match="share their state"):
        run_rollouts(PerEpisode(lambda: model), slider())


def test_noise_from_a_generator_of_its_own_is_no_state():
    generator = np.random.default_rng(0)
    assert run_rollouts(SamplerPolicy(lambda x: generator.random((len(x["task"]), 4, 1))), slider())
    unseedable = SamplerPolicy(lambda x: np.random.default_rng().random((len(x["task"]), 4, 1)))
    unseedable.repeats = False
    assert run_rollouts(unseedable, slider())


def test_a_stateless_policy_plays_the_same_per_episode_and_has_no_held_out_scores():
    assert run_rollouts(PerEpisode(noisy_policy), slider()) == run_rollouts(noisy_policy(), slider())
    with pytest.raises(ValueError, match="max_examples=0"):
        Evaluator(dataloader=held_out()).evaluate(PerEpisode(noisy_policy))


def needs_fresh_chunks(path):
    """It moves only in a chunk's first two steps, which latency skips."""
    return SamplerPolicy(lambda x: torch.tensor([1.0, 1, 0, 0]).expand(len(x["task"]), 4)[..., None])


def test_a_sweep_gives_the_critical_latency_in_steps_and_milliseconds(capsys):
    load = "tests.evaluation.test_execution.needs_fresh_chunks"
    options = ["--load", load, "--config", write_config(), "--episodes", "20", "--output", "out"]
    main(["evaluate", save_counter("a.ckpt", 1), "--sweep", "latency=1,2", *options])
    summary = json.loads(Path("out/sweep.json").read_text())
    steps = summary["critical"][0]["value"]
    assert 0 < steps < 2 and summary["step_ms"] == 100 and summary["policy_ms"] > 0
    assert f"critical latency is {steps:.3g} steps, or {100 * steps:.0f} ms at 10 Hz" in capsys.readouterr().out


def test_the_start_up_check_says_what_an_evaluation_costs(caplog):
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        make_trainer(VLAEvalCallback(rollouts=slider(Slider(tasks="ab"), episodes=2))).fit(seeded(), loader())
    logger.removeHandler(caplog.handler)
    assert (
        "plays 12 episodes of slider (tasks x conditions x episodes: 2 x 3 x 2). If all run for 12 steps" in caplog.text
    )
