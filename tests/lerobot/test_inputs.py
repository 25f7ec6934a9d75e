"""What LeRobotPolicy takes, and what it refuses."""

import pytest
import torch
from lerobot.processor.image_augmentation_processor import ImageAugmentationProcessorStep, ImageTransformsConfig
from torch import nn

from lightning_vla_eval.policy import LeRobotPolicy
from tests.lerobot.models import SIDE, STATE, WRIST, as_in_training, raw_batch


@pytest.fixture(scope="module")
def smolvla(build):
    return build("smolvla")


@pytest.fixture(scope="module")
def diffusion(build):
    return build("diffusion")


@torch.no_grad()
def draw(policy, batch):
    noise = torch.randn(4, 1, *policy.noise_shape, generator=torch.Generator().manual_seed(0))
    return policy.sample_chunks(policy.encode(batch), 1, noise)


def without(batch, name):
    return {key: value for key, value in batch.items() if not key.startswith(name)}


def test_a_datasets_bytes_and_a_rollouts_floats_give_the_same_chunks_and_stay_as_they_were(smolvla):
    ours, batch = LeRobotPolicy(*smolvla), raw_batch(smolvla[0].config)
    rollout = {key: batch[key][:, 0] / 255 for key in (SIDE, WRIST)} | {STATE: batch[STATE][:, 0]}
    assert torch.equal(draw(ours, batch), draw(ours, rollout | {"task": tuple(batch["task"])}))
    fresh = raw_batch(smolvla[0].config)
    assert batch.pop("task") == fresh.pop("task")
    torch.testing.assert_close(batch, fresh, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["smolvla", "diffusion"])
def test_a_preprocessed_batch_is_refused(name, request):
    policy, pre, post = request.getfixturevalue(name)
    with pytest.raises(ValueError, match="would be normalised twice"):
        LeRobotPolicy(policy, pre, post).encode(as_in_training(pre, raw_batch(policy.config)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda images: images.float(), r"floats in \[0, 1\], got values in \[0, 254\]"),
        (lambda images: images / 127.5 - 1, r"got values in \[-1, 0.99"),
        (lambda images: images.movedim(-3, -1), r"channels first.*got \(4, 2, 40, 40, 3\)"),
        (lambda images: images[:, 0], r"the steps \[-1, 0\], got \(4, 3, 40, 40\).*delta_timestamps"),
    ],
)
def test_images_in_another_form_are_refused(diffusion, change, message):
    batch = raw_batch(diffusion[0].config)
    with pytest.raises(ValueError, match=f"{SIDE}.*{message}"):
        LeRobotPolicy(*diffusion).encode(batch | {SIDE: change(batch[SIDE])})


def test_a_missing_camera_is_named_unless_it_is_declared_absent(smolvla):
    policy, pre, post = smolvla
    batch, noise = without(raw_batch(policy.config), WRIST), torch.randn(4, 4, 32)
    with pytest.raises(ValueError, match=f"reads the camera '{WRIST}', but the batch has .*'{SIDE}'"):
        LeRobotPolicy(*smolvla).encode(batch)
    with pytest.raises(ValueError, match=f"Unknown camera 'wrist'.*{WRIST}"):
        LeRobotPolicy(*smolvla, absent_cameras=["wrist"])
    ours = LeRobotPolicy(*smolvla, absent_cameras=[WRIST])
    own = post(policy.predict_action_chunk(as_in_training(pre, batch), noise=noise))
    torch.testing.assert_close(ours.sample_chunks(ours.encode(batch), 1, noise[:, None])[:, 0], own)


def test_only_a_policy_that_reads_instructions_needs_them(smolvla, diffusion):
    with pytest.raises(ValueError, match="reads its instructions from 'task'"):
        LeRobotPolicy(*smolvla).encode(without(raw_batch(smolvla[0].config), "task"))
    assert draw(LeRobotPolicy(*diffusion), without(raw_batch(diffusion[0].config), "task")).shape == (4, 1, 4, 3)


def test_the_preprocessors_rename_map_is_followed(smolvla, monkeypatch):
    batch, hand = raw_batch(smolvla[0].config), "observation.images.hand"
    plain = draw(LeRobotPolicy(*smolvla), batch)
    monkeypatch.setattr(smolvla[1].steps[0], "rename_map", {hand: WRIST})
    assert torch.equal(draw(LeRobotPolicy(*smolvla), without(batch, WRIST) | {hand: batch[WRIST]}), plain)
    with pytest.raises(ValueError, match=f"reads the camera '{hand}'"):
        LeRobotPolicy(*smolvla).encode(without(batch, WRIST))


def test_an_augmenting_step_is_left_out(smolvla, monkeypatch):
    policy, pre, _ = smolvla
    batch = raw_batch(policy.config)
    plain, unchanged = draw(LeRobotPolicy(*smolvla), batch), as_in_training(pre, batch)[SIDE]
    augment = ImageAugmentationProcessorStep(ImageTransformsConfig(enable=True), [SIDE], seed=0)
    monkeypatch.setattr(pre, "steps", [augment, *pre.steps])
    assert not torch.equal(as_in_training(pre, batch)[SIDE], unchanged)
    assert torch.equal(draw(LeRobotPolicy(*smolvla), batch), plain)


def test_the_processors_follow_the_policy_to_its_device(smolvla, monkeypatch):
    batch = raw_batch(smolvla[0].config)
    plain = draw(LeRobotPolicy(*smolvla), batch)
    (mover,) = (step for step in smolvla[1].steps if hasattr(step, "tensor_device"))
    monkeypatch.setattr(mover, "tensor_device", torch.device("meta"))
    monkeypatch.setattr(mover, "device", "meta")
    assert torch.equal(draw(LeRobotPolicy(*smolvla), batch), plain)


def test_future_observations_are_withheld(build):
    policy, pre, post = build("tdmpc")
    batch = raw_batch(policy.config)
    assert batch[STATE].shape == (4, 5, 3)
    assert torch.equal(LeRobotPolicy(policy, pre, post).read_inputs(batch)[STATE], batch[STATE][:, 0])


def test_a_wrapper_is_seen_through_and_wrong_arguments_are_named(smolvla):
    policy, pre, post = smolvla
    assert LeRobotPolicy(nn.Sequential(policy), pre, post).networks() == [policy]
    with pytest.raises(TypeError, match="Expected one LeRobot policy, got a Linear"):
        LeRobotPolicy(nn.Linear(1, 1), pre, post)
    with pytest.raises(TypeError, match=r"Expected the postprocessor .* got NoneType"):
        LeRobotPolicy(policy, pre, None)
    with pytest.raises(ValueError, match="in that order"):
        LeRobotPolicy(policy, post, pre)
    ours = LeRobotPolicy(*smolvla)
    with pytest.raises(ValueError, match=r"Expected noise of shape \(4, 2, ...\), got \(4, 3, 4, 32\)"):
        ours.sample_chunks(ours.encode(raw_batch(policy.config)), 2, torch.zeros(4, 3, 4, 32))
