"""LeRobot's policies under a real Trainer, with rollouts in MuJoCo."""

import math

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule

from lightning_vla_eval import PerEpisode, SamplerPolicy, VLAEvalCallback, run_rollouts, share_weights
from lightning_vla_eval.policy import LeRobotPolicy
from tests.lerobot.models import IMAGE, NAMES, SIDE, STATE, as_in_training, raw_batch
from tests.slider import Slider, SliderEnvironment
from tests.toys import make_trainer, scores, slider

pytestmark = pytest.mark.filterwarnings("error:Rollout observations differ", "ignore:All 2 samples")


class NoisyCamera(SliderEnvironment):
    def observe(self):
        image = np.random.default_rng(self.steps).integers(0, 256, (*IMAGE[1:], 3), dtype=np.uint8)
        return super().observe() | {SIDE: image}


class SliderWithCamera(Slider):
    def make_env(self):
        return NoisyCamera(self)


class Module(LightningModule):
    def __init__(self, policy, pre, post):
        super().__init__()
        self.policy, self.pre, self.post = policy, pre, post

    def training_step(self, batch):
        return self.policy(as_in_training(self.pre, batch))[0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def configure_eval_policy(self):
        return LeRobotPolicy(self.policy, self.pre, self.post)


@pytest.fixture
def module_of(build):
    return lambda name, **options: Module(*build(name, cameras=[SIDE], action=1, **options))


def short_rollouts(**options):
    return slider(SliderWithCamera(max_steps=4), episodes=2, conditions=[], **options)


def validate(module, batch, rollouts=None, **options):
    callback = VLAEvalCallback(dataloader=[batch], num_samples=2, rollouts=rollouts, executed=2, action_scale=None)
    trainer = make_trainer(callback, **options)
    trainer.validate(module, verbose=False)
    return scores(trainer.callback_metrics)


@pytest.mark.parametrize("name", NAMES)
def test_a_rollout_does_not_change_the_next_held_out_score(module_of, name):
    module = module_of(name, **{"use_relative_actions": True} if name == "pi0" else {})
    batch = raw_batch(module.policy.config)
    before, during = validate(module, batch), validate(module, batch, short_rollouts())
    assert validate(module, batch) == before
    assert before.items() <= during.items()
    assert during["rollout/errors"] == 0
    assert 0 < before["val/action_mse"] < math.inf
    assert ("val/velocity_loss" in before) == (name in ("smolvla", "pi0", "pi05"))


def test_the_callback_leaves_training_as_it_was(module_of):
    weights = []
    for evaluates in (False, True):
        module = module_of("smolvla").train()
        batch = raw_batch(module.policy.config)
        callbacks = [VLAEvalCallback(dataloader=[batch], num_samples=2, rollouts=short_rollouts())] if evaluates else []
        make_trainer(*callbacks).fit(module, torch.utils.data.DataLoader([batch], batch_size=None))
        weights.append(module.state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_diffusions_targets_are_scored_from_now_on_and_padding_is_left_out(module_of, monkeypatch):
    module = module_of("diffusion")
    batch = raw_batch(module.policy.config)
    horizon = as_in_training(module.pre, batch)["action"]
    monkeypatch.setattr(
        module.policy.diffusion, "conditional_sample", lambda rows, **_: horizon.repeat_interleave(rows // 4, dim=0)
    )
    batch["action_is_pad"][:, 4] = True
    batch["action"][:, [0, 4, 5]] += 1  # the past, padding, and beyond the chunk
    assert validate(module, batch)["val/action_mse"] == pytest.approx(0, abs=1e-10)
    batch["action"][:, 1] += 1
    assert validate(module, batch)["val/action_mse"] == pytest.approx(1 / 3)
    with pytest.raises(ValueError, match=r"\(B, 8, A\), for the steps -1 to 6, got \(4, 4, 1\)"):
        validate(module, batch | {key: batch[key][:, :4] for key in ("action", "action_is_pad")})


def test_a_rollout_gives_diffusion_its_last_two_steps(module_of, monkeypatch):
    module, states = module_of("diffusion"), []
    condition = module.policy.diffusion._prepare_global_conditioning
    monkeypatch.setattr(
        module.policy.diffusion, "_prepare_global_conditioning", lambda x: states.append(x[STATE]) or condition(x)
    )
    make_trainer(VLAEvalCallback(rollouts=short_rollouts())).validate(module, verbose=False)
    steps = torch.tensor([[[0.0, 0, 0], [0, 0, 0]], [[0, 0, 1], [0, 0, 2]]])
    torch.testing.assert_close(torch.cat(states)[..., 2].unique(dim=0), module.pre({STATE: steps})[STATE][..., 2])


def test_a_true_difference_between_the_data_and_the_rollouts_is_still_reported(module_of):
    module = module_of("smolvla")
    batch = raw_batch(module.policy.config)
    with pytest.warns(UserWarning, match=f"'{STATE}' has values in"):
        validate(module, batch | {STATE: 1000 * batch[STATE]}, short_rollouts())


@pytest.mark.parametrize(("name", "precision"), [("pi05", "bf16-mixed"), ("act", "bf16-true")])
def test_half_precision_scores_about_the_same(module_of, name, precision):
    module = module_of(name)
    batch = raw_batch(module.policy.config)
    full, half = validate(module, batch), validate(module, batch, precision=precision)
    assert half != full
    assert half["val/energy_score"] == pytest.approx(full["val/energy_score"], rel=0.05)


def selecting(policy, pre, post):
    """LeRobot's own loop, with its queue and its ensembling."""
    policy.reset()
    return SamplerPolicy(lambda observation: post(policy.select_action(pre(dict(observation))))[:, None])


def actions_of(policy, **options):
    suite = SliderWithCamera(max_steps=7)
    suite.notes = []
    run_rollouts(policy, slider(suite, episodes=3, conditions=[], **options))
    return np.array([note[-1] for note in sorted(note for note in suite.notes if note[0] == "step")])


@pytest.mark.parametrize(
    ("settings", "execute"), [({}, 4), ({"temporal_ensemble_coeff": 0.5, "n_action_steps": 1}, None)]
)
def test_act_plays_as_its_own_select_action_does_for_each_episode(build, settings, execute):
    policy, *processors = build("act", cameras=[SIDE], action=1, **settings)
    own = actions_of(PerEpisode(lambda: selecting(share_weights(policy), *processors)))
    np.testing.assert_allclose(actions_of(LeRobotPolicy(policy, *processors), execute=execute), own, atol=1e-4)
    with pytest.raises(ValueError, match="PerEpisode"):
        run_rollouts(selecting(policy, *processors), slider(SliderWithCamera(), episodes=8, conditions=[]))
