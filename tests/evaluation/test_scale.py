"""The scale of each action dimension in the held-out scores."""

import json
import math

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_vla_eval import Evaluator, Example, SamplerPolicy
from lightning_vla_eval.evaluation.held_out import passes
from tests.toys import Demos, held_out, noisy_policy, seeded, slider

pytestmark = pytest.mark.filterwarnings("error")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def off_by(errors):
    """A policy that sees the demonstrated chunk, and misses each dimension by noise of this size."""
    errors = torch.as_tensor(errors)
    return SamplerPolicy(lambda chunk, noise: chunk.nan_to_num() + errors * noise, noise_shape=(4, len(errors)))


def shown(actions, batch_size=50):
    return DataLoader(TensorDataset(actions, actions), batch_size)


def energy(actions, errors, **options):
    return Evaluator(dataloader=shown(actions), **options).evaluate(off_by(errors)).scores["val/energy_score"]


def test_a_gripper_in_percent_does_not_drown_the_arm():
    actions = torch.cat([0.5 * normal(128, 4, 6), 100.0 * (normal(128, 4, 1) > 0)], dim=2)
    good_arm, random_arm = [0.01] * 6 + [4], [0.5] * 6 + [0.5]
    assert energy(actions, good_arm) < energy(actions, random_arm) / 10
    assert energy(actions, good_arm, action_scale=None) > energy(actions, random_arm, action_scale=None)


@pytest.mark.parametrize("seed", range(5))
def test_no_score_changes_with_a_dimension_s_unit_or_zero(seed):
    actions, errors = normal(60, 4, 5, seed=seed), normal(5, seed=seed + 10).abs()
    units = 10 ** (1.5 * normal(5, seed=seed + 20)).clamp(-3, 3)
    moved = (actions + 10 * normal(5, seed=seed + 30)) * units
    plain, other = (
        Evaluator(dataloader=data, executed=2, action_groups={"arm": [0, 3]}).evaluate(policy).scores
        for data, policy in ((shown(actions), off_by(errors)), (shown(moved, 7 + seed), off_by(errors * units)))
    )
    assert other == pytest.approx(plain, rel=1e-4)


JITTER = normal(256, 4, seed=1)


@pytest.mark.parametrize(
    ("last", "error", "scale"),
    [
        (0 * JITTER, 0.02, 1),
        (0.3 + 0 * JITTER, 0.02, 1),
        (0.3 + 3e-8 * JITTER, 0.02, 1),
        (1e-9 * JITTER, 0.02, 1),
        (2e-6 * JITTER, 0.02, 1),
        (1.57 + 5e-4 * JITTER, 0.02, 1.57),
        (100 + 0 * JITTER, 2, 100),
        (torch.where(JITTER.max() == JITTER, 1.0, -1.0), 0.02, 0.1),
    ],
)
def test_a_dimension_that_is_as_good_as_constant_counts_but_drowns_no_other(last, error, scale):
    actions = torch.cat([0.5 * normal(256, 4, 2), last[..., None]], dim=2)
    evaluator = Evaluator(dataloader=shown(actions))
    score = evaluator.evaluate(off_by([0.1, 0.1, error])).scores["val/energy_score"]
    assert evaluator.scales[""][2] == pytest.approx(scale, rel=1e-3)
    assert 1 < score / energy(actions, [0.1, 0.1, 0]) < 1.3


def test_a_motion_in_a_small_unit_counts_and_jitter_that_drowns_the_rest_is_named():
    actions = torch.cat([4e-4 * normal(256, 4, 3), normal(256, 4, 1, seed=1).sign()], dim=2)
    assert energy(actions, [4e-4] * 3 + [0.05]) > 5 * energy(actions, [2e-5] * 3 + [0.05])
    with pytest.warns(UserWarning, match="dimension 2 hardly varies"):
        energy(torch.cat([0.5 * normal(256, 4, 2), 1e-3 * JITTER[..., None]], dim=2), [0.02] * 3)


def test_masked_values_have_no_part_in_the_scale():
    actions, mask = normal(40, 4, 3), normal(40, 4, 3, seed=1) > 0
    mask[..., 2] = False
    spoilt = actions.where(mask, torch.tensor([math.nan, 1e6, math.inf]))
    evaluator = Evaluator(dataloader=[Example(actions, spoilt, mask)])
    assert math.isfinite(evaluator.evaluate(off_by([1.0] * 3)).scores["val/energy_score"])
    deviations = [actions[..., each][mask[..., each]].std(correction=0).item() for each in (0, 1)]
    assert evaluator.scales[""] == pytest.approx([*deviations, max(1, *deviations)])


def test_the_scale_costs_no_second_load_unless_the_samples_are_too_many_to_hold(monkeypatch):
    loads, load = [], Demos.__getitem__
    monkeypatch.setattr(Demos, "__getitem__", lambda self, index: loads.append(index) or load(self, index))
    evaluator, policy = Evaluator(dataloader=held_out(10)), seeded().configure_eval_policy()
    first = evaluator.evaluate(policy).scores
    assert len(loads) == 10 and evaluator.evaluate(policy).scores == first

    monkeypatch.setattr(passes, "_MOST_WAITING_CHUNKS", 79)
    evaluator = Evaluator(dataloader=held_out(10))
    assert [evaluator.evaluate(policy).scores for _ in range(2)] == [first] * 2 and len(loads) == 20 + 30


def test_the_velocity_loss_stays_in_the_model_s_space():
    policy = seeded().configure_eval_policy()
    plain, halved = (Evaluator(dataloader=held_out(), action_scale=x).evaluate(policy).scores for x in (None, [2]))
    assert halved["val/velocity_loss"] == plain["val/velocity_loss"]
    assert halved["val/energy_score"] == pytest.approx(plain["val/energy_score"] / 2)


def test_other_data_keeps_the_first_scale_until_it_is_cleared_or_does_not_fit():
    actions, policy = normal(20, 4, 2), off_by([1.0, 1.0])
    evaluator = Evaluator(dataloader=shown(actions))
    evaluator.check(policy)
    assert evaluator.scales == {}
    first = evaluator.evaluate(policy).scores["val/action_mse"]
    evaluator.dataloader = shown(10 * actions)
    assert evaluator.evaluate(policy).scores["val/action_mse"] == pytest.approx(first)
    evaluator.scales.clear()
    assert evaluator.evaluate(policy).scores["val/action_mse"] == pytest.approx(first / 100, rel=1e-5)
    evaluator.dataloader = shown(actions[..., :1])
    evaluator.evaluate(off_by([1.0]))
    assert evaluator.scales == {"": pytest.approx([actions[..., 0].std(correction=0).item()])}


@pytest.mark.parametrize("given", [None, "std", [5.0]])
@pytest.mark.parametrize("kept", [None, [2.0]])
def test_an_assigned_scale_goes_before_the_argument_and_is_recorded(given, kept):
    evaluator = Evaluator(dataloader=held_out(), action_scale=given, num_samples=3, max_examples=7, seed=2)
    evaluator.scales = {"": kept}
    result = evaluator.evaluate(noisy_policy())
    alike = Evaluator(dataloader=held_out(), action_scale=kept, num_samples=3, max_examples=7, seed=2)
    assert result.scores == alike.evaluate(noisy_policy()).scores and alike.scales == {"": kept}
    protocol = {"action_scale": {"": kept}, "num_samples": 3, "max_examples": 7, "seed": 2}
    assert json.loads(json.dumps(result.held_out_protocol)) == protocol
    assert evaluator.action_scale == ((5.0,) if given == [5.0] else given)


def test_a_result_without_a_pass_has_no_held_out_protocol():
    evaluator = Evaluator(dataloader=held_out(), rollouts=slider(episodes=1, conditions=[]))
    assert evaluator.evaluate(noisy_policy(), held_out=False).held_out_protocol == {} == evaluator.scales


def test_a_trial_s_chunks_are_those_of_a_pass():
    evaluator, policy = Evaluator(dataloader={"a": held_out(), "b": held_out(5)}), seeded().configure_eval_policy()
    assert evaluator.trial_chunks == {}
    evaluator.check(policy)
    real = Evaluator(dataloader=evaluator.dataloader, action_scale=None).evaluate(policy).sampled_chunks
    assert list(real) == ["val/sampled_chunks/a", "val/sampled_chunks/b"]
    torch.testing.assert_close(evaluator.trial_chunks, real, rtol=0, atol=0, equal_nan=True)


def test_actions_of_two_sizes_in_one_loader_are_scored_in_their_own_units_only():
    batches = [(normal(3, 4, size),) * 2 for size in (2, 3)]
    policy = SamplerPolicy(lambda chunk, noise: chunk + noise.sign(), noise_shape=(4, 1))
    scores = Evaluator(dataloader=batches, action_scale=None).evaluate(policy).scores
    assert scores["val/action_mse"] == pytest.approx(1)
    with pytest.raises(ValueError, match=r"sizes \[2, 3\].*action_scale=None"):
        Evaluator(dataloader=batches).evaluate(policy)
