"""What the evaluator says of the held-out data and the samples, and when it says nothing."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from lightning_vla_eval import Evaluator, Example, SamplerPolicy
from lightning_vla_eval.evaluation.checks.demonstrations import convention_mismatch
from lightning_vla_eval.evaluation.held_out.actions import ActionCollector, join_stats
from lightning_vla_eval.sim.simulator import ActionSpace
from tests.toys import CHUNK, Demos, Stream, noisy_policy, slider


@pytest.mark.parametrize("call", ["check", "evaluate"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("in_samples", "message"), [(True, "policy gave non-finite .* 2 of 5"), (False, "actions of 2 of 5 .* not masked")]
)
def test_non_finite_values_that_count_are_named_once(call, value, in_samples, message):
    sound, mask = torch.arange(20.0).view(5, *CHUNK), torch.ones(5, 4, dtype=torch.bool)
    spoilt, mask[2, 3] = sound.clone(), False
    spoilt[:3, 3] = value
    evaluator = Evaluator(dataloader=[Example(spoilt, sound, mask) if in_samples else Example(sound, spoilt, mask)])
    with pytest.warns(UserWarning, match=message) as caught:
        for _ in range(2):
            getattr(evaluator, call)(SamplerPolicy(lambda chunk, noise: chunk + noise, noise_shape=CHUNK))
    assert len(caught) == 1 and np.isfinite(evaluator.scales.get("", 1)).all()


RNG = np.random.default_rng(0)
ARM, SWITCH = RNG.uniform(-0.9, 0.9, (200, 2)), RNG.integers(0, 2, (200, 1))


def mismatch(columns, low, high, is_whole=True):
    collector, actions = ActionCollector(), np.hstack(columns)
    collector.add(torch.tensor(actions, dtype=torch.float32), None, None)
    space = ActionSpace(*(np.broadcast_to(np.array(bound, float), actions.shape[1:]) for bound in (low, high)))
    return convention_mismatch(join_stats(collector.parts())[actions.shape[1]], space, is_whole)


@pytest.mark.parametrize(
    ("columns", "low", "high", "dimension", "cause", "in_one_batch"),
    [
        ([np.degrees(ARM)], -math.pi, math.pi, 0, "degrees", True),
        ([ARM, 100 * SWITCH], -1, 1, 2, "0 to 100", True),
        ([ARM, 2 * SWITCH - 1], [-1, -1, 0], [1, 1, 0.04], 2, "another unit", True),
        ([ARM, SWITCH], -1, 1, 2, "0 or 1", False),
        ([ARM], 0, 512, 0, "normalised", True),
        ([RNG.normal(size=(200, 2))], 0, 512, 0, "normalised", True),
        ([ARM, SWITCH], [-1, -1, 0], [1, 1, 255], 2, "normalised", False),
    ],
)
def test_another_convention_is_named(columns, low, high, dimension, cause, in_one_batch):
    found = mismatch(columns, low, high)
    assert f"dimension {dimension} " in found and cause in found
    assert mismatch(columns, low, high, is_whole=False) == (found if in_one_batch else None)


@pytest.mark.parametrize(
    ("columns", "low", "high"),
    [
        pytest.param([ARM, 2 * SWITCH - 1], -1, 1, id="libero"),
        pytest.param([1.5 * ARM, SWITCH], -1, 1, id="aloha"),
        pytest.param([2 * math.pi + 0.1 * ARM], -1, 1, id="a whole turn"),
        pytest.param([ARM, RNG.integers(0, 3, (200, 1)) / 2], -1, 1, id="a throttle"),
        pytest.param([ARM, np.ones((200, 1)), np.zeros((200, 1))], -1, 1, id="constants"),
        pytest.param([np.vstack([ARM[1:], [50, 0]])], -1, 1, id="a glitch"),
        pytest.param([ARM / 100], -100, 100, id="small deltas"),
        pytest.param([256 + 200 * ARM], 0, 512, id="pixels"),
        pytest.param([500 * ARM, SWITCH], -math.inf, math.inf, id="unbounded"),
        pytest.param([ARM, SWITCH], -3.4e38, 3.4e38, id="the widest float32"),
        pytest.param([ARM, np.full((200, 1), math.nan)], -1, 1, id="masked"),
    ],
)
def test_what_an_environment_may_well_take_passes(columns, low, high):
    assert mismatch(columns, low, high) is None


@pytest.mark.parametrize("call", ["check", "evaluate"])
def test_demonstrations_are_compared_with_the_suite_s_range_once(call):
    data = Demos()
    data.actions *= 100
    with (
        Evaluator(dataloader=DataLoader(data, 4), rollouts=slider(episodes=1, conditions=[])) as evaluator,
        pytest.warns(UserWarning, match=r"another convention .* the suite takes \[-1, 1\]") as caught,
    ):
        for _ in range(2):
            getattr(evaluator, call)(noisy_policy())
    assert len(caught) == 1 and list(evaluator.findings) == ["demonstrations"]


def test_demonstrations_of_another_size_are_not_compared():
    data = [({"task": ["a"] * 3}, 100 * torch.arange(24.0).view(3, 4, 2))]
    policy = SamplerPolicy(lambda x, noise: noise[..., : 1 if "observation.state" in x else 2], noise_shape=(4, 2))
    with Evaluator(dataloader=data, rollouts=slider(episodes=1, conditions=[])) as evaluator:
        evaluator.evaluate(policy)
    assert evaluator.findings == {}


def recording(seed, steps=4, episodes=6, keyboard=False):
    """Frames whose chunks overlap. All episodes of all recordings leave one home pose in the same way."""
    actions = torch.rand(episodes, 14, 1, generator=torch.Generator().manual_seed(seed))
    actions[:, :3, 0] = torch.tensor([0.0, 0.1, 0.2])
    return [
        {
            "image": torch.zeros(1),
            "action": (each.round() if keyboard else each)[t : t + steps],
            "episode_index": number,
        }
        for number, each in enumerate(actions)
        for t in range(10)
    ]


def is_called_a_leak(training, held_out, knows_training=True):
    training, steps = DataLoader(training, 5), len(next(iter(held_out))["action"])
    evaluator = Evaluator(dataloader=DataLoader(held_out, 8), training_dataloader=training if knows_training else None)
    for batch in training:
        evaluator.training_episodes.add(batch)
    evaluator.evaluate(SamplerPolicy(lambda _, noise: noise, noise_shape=(steps, 1)))
    return "leak" in evaluator.findings


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("knows_training", [True, False])
def test_two_datasets_that_number_their_episodes_from_0_are_no_leak(seed, knows_training):
    options = {"steps": 1 + seed, "keyboard": seed == 2}
    training, held_out = recording(seed, **options), recording(seed + 10, episodes=3 + 3 * (seed % 2), **options)
    assert not is_called_a_leak(training, held_out, knows_training)


class OnDisk(list):
    repo_id, root = "lab/demos", "data"


@pytest.mark.filterwarnings("ignore:.*also turn up in training")
def test_frames_of_one_episode_on_both_sides_are_a_leak():
    # Chunks of one step cannot overlap, so there only the datasets tell.
    single, chunks, even, odd = recording(0, steps=1), recording(0), range(0, 60, 2), range(1, 60, 2)
    augmented = [frame | {"image": torch.ones(1)} for frame in deepcopy(single)]
    assert is_called_a_leak(Subset(single, even), Subset(single, odd))
    assert is_called_a_leak(Stream(single, even), Stream(single, odd))
    assert is_called_a_leak(Subset(augmented, even), Subset(single, odd))
    assert is_called_a_leak(OnDisk(single[:35]), OnDisk(single[35:]))
    assert is_called_a_leak(chunks[::2], chunks[1::2], knows_training=False)
