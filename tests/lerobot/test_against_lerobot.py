"""Given the same noise, our samples and losses are the policy's own."""

from unittest.mock import patch

import pytest
import torch
from scipy.stats import ks_2samp
from torch.testing import assert_close

from lightning_vla_eval.metrics.functional import velocity_loss
from lightning_vla_eval.policy import LeRobotPolicy
from lightning_vla_eval.policy.batches import take_rows
from tests.lerobot.models import FLOWS, SIDE, STATE, WRIST, as_in_training, observation_of, raw_batch

RELATIVE = {"use_relative_actions": True, "action_feature_names": ["x", "y", "gripper"]}
MEMORY = {"use_visual_memory": True, "use_proprioceptive_memory": True, "memory_frames": 3, "memory_stride": 2}
FLOW_CASES = {
    "smolvla": ("smolvla", {}),
    "smolvla with an empty camera": ("smolvla", {"empty_cameras": 1, "attention_mode": "self_attn"}),
    "smolvla for aloha": ("smolvla", {"adapt_to_pi_aloha": True, "state": 14, "action": 14}),
    "pi0": ("pi0", {}),
    "pi0, relative": ("pi0", RELATIVE),
    "pi05, relative": ("pi05", RELATIVE),
    "pi05 with memory": ("pi05", MEMORY),
}
DIFFUSION_CASES = {
    "diffusion": ("diffusion", {"noise_scheduler_type": "DDIM"}),
    "diffusion without history": ("diffusion", {"noise_scheduler_type": "DDIM", "n_obs_steps": 1}),
}
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def cases(table):
    return pytest.mark.parametrize(("name", "options"), table.values(), ids=table)


def batch_for(policy):
    batch = raw_batch(policy.config)
    if getattr(policy.config, "adapt_to_pi_aloha", False):
        batch[STATE] = batch[STATE][:, 0]  # LeRobot's conversion takes no time dimension
    return batch


@cases(FLOW_CASES | DIFFUSION_CASES)
def test_samples_are_the_policys_own(build, name, options):
    policy, pre, post = build(name, **options)
    ours, seen = LeRobotPolicy(policy, pre, post, max_rows=12), observation_of(batch_for(policy))
    noise = torch.randn(4, 4, *ours.noise_shape)
    samples = ours.sample_chunks(ours.encode(seen), 4, noise)
    own = [post(policy.predict_action_chunk(as_in_training(pre, seen), noise=draw)) for draw in noise.unbind(1)]
    assert_close(samples, torch.stack(own, dim=1), **CLOSE)
    other = observation_of(raw_batch(policy.config, seed=1))
    for changed in (SIDE, STATE):
        assert not torch.equal(samples, ours.sample_chunks(ours.encode(seen | {changed: other[changed]}), 4, noise))


def test_ddpm_takes_each_steps_noise_so_a_row_does_not_depend_on_its_neighbours(build):
    policy, pre, post = build("diffusion")
    ours, seen = LeRobotPolicy(policy, pre, post), observation_of(raw_batch(policy.config))
    torch.manual_seed(1)
    own = post(policy.predict_action_chunk(as_in_training(pre, seen)))
    torch.manual_seed(1)  # the same draws, in the order in which LeRobot and its scheduler make them
    noise = torch.stack([torch.randn(4, 1, *ours.noise_shape[1:]) for _ in range(ours.noise_shape[0])], dim=2)
    state = torch.get_rng_state()
    assert_close(ours.sample_chunks(ours.encode(seen), 1, noise)[:, 0], own, **CLOSE)
    assert torch.equal(state, torch.get_rng_state())
    assert_close(ours.sample_chunks(ours.encode(take_rows(seen, [2])), 1, noise[[2]])[:, 0], own[[2]], **CLOSE)


@cases(FLOW_CASES)
def test_the_velocity_loss_is_the_policys_own(build, name, options):
    policy, pre, post = build(name, **options)
    ours, batch = LeRobotPolicy(policy, pre, post), batch_for(policy)
    noise, quantile = torch.randn(4, *ours.noise_shape), torch.rand(4)
    context = ours.encode(observation_of(batch))
    ours.sample_chunks(context, 1)  # which must leave the cache as it was
    mask = ~batch["action_is_pad"][..., None].expand_as(batch["action"])
    loss = velocity_loss(*ours.velocities(context, batch["action"].where(mask, torch.nan), noise, quantile, mask))
    time = 0.001 + 0.999 * quantile ** (1 / 1.5)
    with patch.multiple(policy.model, sample_noise=lambda *_: noise, sample_time=lambda *_: time):
        own, _ = policy.forward(as_in_training(pre, batch), reduction="none")
    assert_close(loss.float(), own.mean(), **CLOSE)


@pytest.mark.parametrize(("name", "options"), [("smolvla", {}), ("pi0", {"time_sampling_beta_beta": 3.0})])
def test_the_loss_is_taken_at_the_times_of_training(build, name, options):
    policy, pre, post = build(name, **options)
    ours, batch, rows = LeRobotPolicy(policy, pre, post), raw_batch(policy.config, rows=300), 300
    with patch.object(policy.model, "denoise_step", wraps=policy.model.denoise_step) as step:
        noise, quantile = torch.randn(rows, *ours.noise_shape), (torch.arange(rows) + 0.5) / rows
        ours.velocities(ours.encode(batch), batch["action"], noise, quantile)
    assert ks_2samp(step.call_args.kwargs["timestep"], policy.model.sample_time(20_000, "cpu")).statistic < 0.02


@pytest.mark.parametrize("name", FLOWS)
def test_the_backbone_runs_once_and_no_call_draws_more_than_max_rows(build, name):
    policy, pre, post = build(name)
    ours, batch, model = LeRobotPolicy(policy, pre, post, max_rows=12), raw_batch(policy.config), policy.model
    with (
        patch.object(model, "embed_prefix", wraps=model.embed_prefix) as backbone,
        patch.object(model, "denoise_step", wraps=model.denoise_step) as step,
    ):
        context = ours.encode(batch)
        assert ours.sample_chunks(context, 8).shape == (4, 8, 4, 3)
        ours.velocities(context, batch["action"], torch.randn(4, *ours.noise_shape), torch.rand(4))
    assert backbone.call_count == 1
    assert [len(call.kwargs["x_t"]) for call in step.call_args_list] == [12] * 6 + [8] * 3 + [4]


def test_weights_of_mixed_precision_give_the_policys_own_samples(build):
    policy, pre, post = build("pi05", dtype=torch.bfloat16)
    ours, seen = LeRobotPolicy(policy, pre, post), observation_of(raw_batch(policy.config))
    noise = torch.randn(4, *ours.noise_shape)
    own = post(policy.predict_action_chunk(as_in_training(pre, seen), noise=noise))
    assert_close(ours.sample_chunks(ours.encode(seen), 1, noise[:, None])[:, 0], own, atol=0.02, rtol=0)


def test_act_runs_once_for_all_samples(build):
    policy, pre, post = build("act")
    ours, seen = LeRobotPolicy(policy, pre, post), observation_of(raw_batch(policy.config))
    own = post(policy.predict_action_chunk(as_in_training(pre, seen)))
    with patch.object(policy.model, "forward", wraps=policy.model.forward) as network:
        assert_close(ours.sample_chunks(ours.encode(seen), 3), own[:, None].expand(-1, 3, -1, -1))
    assert network.call_count == 1
    assert not hasattr(ours, "velocities")


@pytest.mark.filterwarnings("ignore:To evaluate in the environment")
@pytest.mark.parametrize("name", ["diffusion", "vqbet", "multi_task_dit", "tdmpc"])
def test_a_history_gives_the_actions_that_select_action_would(build, name):
    # One seed gives DDPM other noise here, as that of all its steps is drawn at once.
    policy, pre, post = build(name, **({"noise_scheduler_type": "DDIM"} if name == "diffusion" else {}))
    ours, seen = LeRobotPolicy(policy, pre, post), observation_of(raw_batch(policy.config))
    for step in range(ours.history):
        now = {key: seen[key][:, step] for key in policy.config.input_features} | {"task": seen["task"]}
        policy.drop_queued_actions()
        torch.manual_seed(0)
        own = [post(policy.select_action(as_in_training(pre, now)))]
    own += [post(action) for action in policy._queues["action"]]
    torch.manual_seed(0)  # and the policy's queues are left full
    assert_close(ours.sample_chunks(ours.encode(seen), 1)[:, 0], torch.stack(own, dim=1), **CLOSE)
    assert ours.sample_chunks(ours.encode(seen), 2).std(dim=1).max() > 0


def test_a_rollouts_window_is_thinned_and_masked_as_pi05_does_it(build):
    policy, pre, post = build("pi05", **MEMORY)
    ours, noise = LeRobotPolicy(policy, pre, post), torch.randn(4, 4, 32)
    frames = [raw_batch(policy.config, seed=step) for step in range(6)]
    assert ours.history == 5
    for step, frame in enumerate(frames):
        now = {key: frame[key][:, 0] for key in (SIDE, WRIST, STATE)} | {"task": frame["task"]}
        own = post(policy.predict_action_chunk(as_in_training(pre, now), noise=noise))
        window = [frames[max(0, step - age)] for age in range(4, -1, -1)]
        seen = {key: torch.stack([each[key][:, 0] for each in window], dim=1) for key in (SIDE, WRIST, STATE)}
        assert_close(ours.sample_chunks(ours.encode(now | seen), 1, noise[:, None])[:, 0], own, **CLOSE)


def test_a_subclass_goes_through_its_own_sampler_which_may_return_a_dict(build):
    policy, pre, post = build("smolvla")

    class Still(type(policy)):
        def predict_action_chunk(self, batch):
            return {"action": batch[STATE].mul_(2)[:, None].expand(-1, 4, -1)}

    policy.__class__ = Still
    ours, batch = LeRobotPolicy(policy, pre, post), raw_batch(policy.config)
    own = post(2 * as_in_training(pre, batch)[STATE].expand(-1, 4, -1))
    assert_close(ours.sample_chunks(ours.encode(batch), 2), torch.stack([own, own], dim=1))


def test_relative_actions_start_from_their_own_batch_and_the_users_processors_are_untouched(build):
    policy, pre, post = build("pi0", **RELATIVE)
    ours, noise = LeRobotPolicy(policy, pre, post), torch.randn(4, 1, 4, 32)
    context = ours.encode(raw_batch(policy.config))
    first = ours.sample_chunks(context, 1, noise)
    as_in_training(pre, raw_batch(policy.config, seed=1))
    users = post(torch.zeros(4, 4, 3))
    ours.encode(raw_batch(policy.config, seed=2))
    assert torch.equal(ours.sample_chunks(context, 1, noise), first)
    assert torch.equal(post(torch.zeros(4, 4, 3)), users)
