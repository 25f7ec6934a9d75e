import re
import runpy
from importlib import import_module
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from lightning_vla_eval import SamplerPolicy, check_suite, read_records
from lightning_vla_eval.suites import GymSuite
from lightning_vla_eval.suites.gym import action_delay, actuator_speed
from tests.gym_envs.sled import play
from tests.toys import run_python

ROOT = Path(__file__).parents[2]
PUSHT = "gym_pusht:gym_pusht/PushT-v0"


@pytest.fixture
def pusht(monkeypatch):
    """Imports a module of the example."""
    monkeypatch.syspath_prepend(ROOT / "examples" / "pusht")
    return import_module


def write_demonstrations(episodes=20, steps=12):
    """The pusher wanders about, in the real simulator."""
    env, rng, states, actions = gymnasium.make(PUSHT), np.random.default_rng(0), [], []
    for episode in range(episodes):
        state, _ = env.reset(seed=episode)
        for _ in range(steps):
            states.append(state)
            actions.append(state[:2] + rng.normal(0, 10, 2))
            state, *_ = env.step(actions[-1])
    np.savez("tiny.npz", state=states, action=actions, episode_ends=steps * np.arange(1, episodes + 1))
    return "tiny.npz"


def test_the_maze_example_passes_its_checks_and_slows_down_only_where_the_motion_changes():
    example = runpy.run_path(str(ROOT / "examples" / "gym_maze.py"))
    report = check_suite(example["suite"], episodes=3, steps=15)
    assert report, report
    episodes = play(example["suite"], SamplerPolicy(example["steer"]), episodes=1, conditions=["lighting", "mass"])
    assert {episode.outcome for episode in episodes} == {"success"}
    steps = {episode.condition: episode.steps for episode in episodes}
    assert steps["in_distribution"] == steps["lighting"] < steps["mass"]


def test_pusht_with_pixels_passes_its_checks_under_the_conditions_that_need_no_mujoco():
    conditions = [action_delay(), actuator_speed(actions="absolute")]
    report = check_suite(GymSuite(lambda: gymnasium.make(PUSHT, obs_type="pixels_agent_pos"), conditions), 2, 10)
    assert report, report
    assert report.changes == {condition.name: ["states", "images"] for condition in conditions}


def test_the_pusht_comparison_trains_three_heads_and_fills_its_table():
    arguments = "--steps", "1", "--episodes", "2", "--workers", "0", "--output", "out"
    output = run_python(str(ROOT / "examples" / "pusht" / "compare.py"), write_demonstrations(), *arguments)
    rows = {
        row[0]: row[1:]
        for row in re.findall(r"^\| (.+?) \| \d\S+ \| (\S+) \| (\S+) ± \S+ \| \S+ \| (\S+)", output, re.M)
    }
    assert list(rows) == ["Regression", "Tokens", *(f"Flow, steps={steps}" for steps in (1, 2, 5, 10))]
    assert [float(spread) > 0 for *_, spread in rows.values()] == [False] + [True] * 5
    assert all(float(mse) > 0 and float(energy) > 0 for mse, energy, _ in rows.values())
    records = Path("out/flow/lightning_logs/version_0/episodes.jsonl")
    assert {(episode.suite, episode.steps) for episode in read_records(records)[-1].episodes} == {("pusht", 300)}


def test_examples_never_reach_into_another_episode(pusht):
    demonstrations = pusht("demonstrations").Demonstrations(write_demonstrations(episodes=2))
    raw = {key: torch.tensor(value).float() for key, value in np.load("tiny.npz").items()}
    assert torch.equal(demonstrations[12]["observation.state"], raw["state"][[12, 12]])
    assert torch.equal(demonstrations[9]["action"], raw["action"][[9, 10] + [11] * 6])
    assert demonstrations[9]["action_is_pad"].tolist() == [False] * 3 + [True] * 5
    assert [int(demonstrations[index]["episode_index"]) for index in (11, 12)] == [0, 1]


def test_actions_come_back_from_the_models_space(pusht):
    maps, batch = pusht("features"), pusht("demonstrations").Demonstrations(write_demonstrations(episodes=2))[:]
    context = maps.encode(batch)
    torch.testing.assert_close(maps.from_model(maps.to_model(batch["action"], context), context), batch["action"])


def test_the_token_head_draws_each_value_given_the_earlier_ones(pusht):
    torch.manual_seed(0)
    head, context = pusht("heads").Tokens(1, (2, 1)), torch.zeros(200, 1)
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    for _ in range(150):  # both values are -1, or both are +1
        optimizer.zero_grad()
        head.loss(context, torch.randn(200, 1, 1).sign().expand(-1, 2, 1)).backward()
        optimizer.step()
    first, second = head.sample(context, torch.randn(200, 2, 1)).squeeze(2).T
    assert (first == second).float().mean() > 0.95 and abs(first.mean()) < 0.3
