"""Mistakes surface before the first step."""

import warnings

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch.utils.data import DataLoader, Subset, random_split

from lightning_vla_eval import Example, Rollouts, SamplerPolicy, VLAEvalCallback
from lightning_vla_eval.callback.training import check_trainer
from lightning_vla_eval.evaluation.checks.conventions import observation_mismatches
from lightning_vla_eval.minivla import MiniVLA, TabletopData
from lightning_vla_eval.sim.worker import SimulatorError
from lightning_vla_eval.suites import Tabletop
from tests.slider import Slider
from tests.toys import CHUNK, Demos, Flow, FlowWithLoop, held_out, loader, make_trainer, seeded, slider


def shaped(*shape, scale=1.0):
    return lambda _: SamplerPolicy(lambda o, noise: scale * noise, noise_shape=shape)


@pytest.mark.parametrize(("kind", "sanity_steps"), [(Flow, 2), (FlowWithLoop, 2), (FlowWithLoop, 0)])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": shaped(8, 1)}, r"demonstrated shape \(4, 1\), but the policy gave \(8, 1\)"),
        ({"policy": shaped(4, 3), "max_examples": 0, "rollouts": slider()}, r"size 1.*gave \(4, 3\)"),
        ({"policy": lambda module: module}, "Expected a Policy"),
        ({"unpack": lambda batch: (batch, batch["action"])}, "must return an Example.*got tuple"),
        ({"unpack": lambda b: Example(b, b["action"], b["action_is_pad"].T[:3])}, r"\(4, 4, 1\).*got \(3, 4\)"),
        ({"rollouts": slider(Slider("raise", "build"))}, "the renderer fell over"),
        ({"max_examples": 0}, "nothing to evaluate"),
    ],
)
def test_a_mistake_is_named_before_the_first_step(kind, sanity_steps, options, message):
    trainer = make_trainer(VLAEvalCallback(**options), num_sanity_val_steps=sanity_steps, check_val_every_n_epoch=2)
    with pytest.raises((TypeError, ValueError, SimulatorError), match=message):
        trainer.fit(kind(), loader(), held_out())
    assert trainer.global_step == 0


def test_a_key_that_rollouts_lack_is_named_beside_those_they_have():
    callback = VLAEvalCallback(
        dataloader=held_out(), rollouts=slider(prepare=lambda o: {"state": o["observation.state"]})
    )
    with (
        pytest.raises(KeyError),
        pytest.warns(UserWarning, match="'observation.state', which rollouts lack: they have 'state'"),
    ):
        make_trainer(callback).fit(Flow(), loader())


def reports(callback, training=None, val=None, module=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(callback, max_steps=3, val_check_interval=1).fit(module or seeded(), training or loader(), val)
    return [str(warning.message) for warning in caught if "lightning_vla_eval" in warning.filename]


def test_identical_samples_are_reported_once():
    (report,) = reports(VLAEvalCallback(shaped(*CHUNK, scale=0.0)), val=held_out())
    assert "All 8 samples of each observation are identical" in report


def test_actions_far_out_of_range_are_reported_once():
    (report,) = reports(VLAEvalCallback(shaped(*CHUNK, scale=500.0), rollouts=slider()))
    assert "far outside the environment's range" in report


def test_observations_in_another_range_are_reported_once():
    rollouts = slider(prepare=lambda o: {"observation.state": 1000 * o["observation.state"]})
    (report,) = reports(VLAEvalCallback(shaped(*CHUNK), rollouts=rollouts), val=held_out())
    assert "'observation.state' has values in" in report


DEMOS = Demos(16)
HALVES = random_split(DEMOS, [8, 8], torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("training", "val", "overlaps"),
    [
        (DEMOS, DEMOS, True),
        (DEMOS, Demos(16), True),
        (DEMOS, Subset(DEMOS, [0, 1]), True),
        (DEMOS, Demos(16, seed=1), False),
        (*HALVES, False),
    ],
)
def test_a_held_out_set_that_is_training_data_is_reported_once(training, val, overlaps):
    found = reports(VLAEvalCallback(), DataLoader(training, 4, shuffle=True), DataLoader(val, 4))
    assert ["shares examples with the training set" in report for report in found] == [True] * overlaps


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (None, None),
        (lambda image: 255 * image, "has values in"),
        (lambda image: image.permute(0, 2, 3, 1), "has shape"),
    ],
)
def test_minivla_s_own_set_up_gets_no_report_and_a_changed_image_does(change, found):
    def prepare(observation):
        return observation | {"observation.images.top": change(observation["observation.images.top"])}

    data, policy = TabletopData(demonstrations=12, held_out=3), shaped(8, 2) if change else None
    callback = VLAEvalCallback(
        policy, rollouts=Rollouts(Tabletop(), episodes=2, conditions=[], workers=0, prepare=change and prepare)
    )
    listed = reports(callback, data.train_dataloader(), data.val_dataloader(), seeded(MiniVLA))
    assert [found in report for report in listed] == [True] * bool(change)


def test_image_conventions_are_told_apart_and_padded_tokens_are_not_reported():
    image = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    for theirs, found in ((2 * image - 1, "has values in [-"), ((255 * image).byte(), "is torch.uint8")):
        (report,) = observation_mismatches({"image": theirs}, {"image": image})
        assert found in report
    tokens = {"ids": torch.ones(4, 9).long(), "frame_index": torch.arange(4)}
    assert observation_mismatches(tokens, {"ids": torch.ones(2, 7).long()}) == []


@pytest.mark.parametrize(
    ("callbacks", "options", "message"),
    [
        ([VLAEvalCallback(), VLAEvalCallback(num_samples=4)], {}, "name of its own|more than one stateful"),
        ([VLAEvalCallback()], {"limit_val_batches": 0}, "would never run"),
    ],
)
def test_a_trainer_that_cannot_work_is_refused(callbacks, options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        make_trainer(*callbacks, **options).fit(Flow(), loader(), held_out())


def test_a_strategy_that_cannot_work_is_refused():
    # A Trainer takes DeepSpeed only with a GPU.
    trainer = make_trainer(strategy=DDPStrategy())
    check_trainer(trainer, [None])
    trainer._accelerator_connector.strategy = object.__new__(DeepSpeedStrategy)
    with pytest.raises(ValueError, match="does not run under DeepSpeedStrategy"):
        check_trainer(trainer, [None])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_samples": 1}, "at least 2, got 1"),
        ({"policy": Flow().configure_eval_policy()}, "function from the module to a Policy, got FlowPolicy"),
        ({"rollouts": Slider()}, r"Rollouts\(suite"),
        ({"name": "a/b"}, "may hold letters"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        VLAEvalCallback(**options)
