"""Training is the same with the callback as without."""

import pickle
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_vla_eval import SamplerPolicy, VLAEvalCallback
from tests.toys import CHUNK, Flow, FlowWithLoop, held_out, loader, make_trainer, slider

pytestmark = pytest.mark.filterwarnings(
    "ignore:You passed in a `val_dataloader`",
    "ignore:Found . module",
    "ignore:The held-out set shares",
    "ignore:Your `val_dataloader`",
)


class Snapshots(Callback):
    def __init__(self):
        self.taken = []

    def on_train_batch_start(self, trainer, module, *_):
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        devices = [state.tolist() for state in torch.cuda.get_rng_state_all()]
        modes = [part.training for part in module.modules()]
        self.taken.append((generators, devices, modes, torch.get_num_threads(), torch.is_grad_enabled()))

    on_train_end = on_train_batch_start


def restless(module):
    """Draws from every generator, when it is built and when it samples, and changes its batch."""
    torch.rand(1)

    def encode(observation):
        context = module.encode(observation)
        observation.pop("observation.state").zero_()
        return context

    return SamplerPolicy(
        lambda c: c[:, :4, None] + torch.randn(len(c), *CHUNK).to(c) + random.random() + np.random.rand(), encode=encode
    )


@pytest.fixture
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_two_threads")
@pytest.mark.parametrize(
    ("kind", "data", "options"),
    [
        (Flow, "the callback's", {"logger": "tensorboard"}),
        (Flow, "the Trainer's", {"accumulate_grad_batches": 2}),
        (Flow, "the training loader", {}),
        (FlowWithLoop, "the Trainer's", {"workers": 2}),
        (FlowWithLoop, "the Trainer's", {"num_sanity_val_steps": 0}),
        (FlowWithLoop, "stored batches", {}),
    ],
)
def test_weights_generators_modes_and_threads_are_equal_bit_for_bit(kind, data, options):
    def train(with_callback):
        seed_everything(3)
        module, snapshots, settings = kind(), Snapshots(), dict(options)
        generator = torch.Generator().manual_seed(0) if data == "the training loader" else None
        training = loader(shuffle=True, generator=generator)
        stored = torch.utils.data.DataLoader(list(held_out()), None)
        val = {"the Trainer's": held_out(shuffle=True), "the training loader": training, "stored batches": stored}.get(
            data
        )
        callback = VLAEvalCallback(
            restless, dataloader=None if val else held_out(), rollouts=slider(workers=settings.pop("workers", 0))
        )
        settings["logger"] = "logger" in settings and TensorBoardLogger(".")
        schedule = {
            "max_steps": 5,
            "val_check_interval": 2,
            "check_val_every_n_epoch": None,
            "accelerator": "auto",
            "devices": 1,
        }
        trainer = make_trainer(snapshots, *[callback] * with_callback, **schedule, **settings)
        trainer.fit(module, training, val)
        assert ("val/energy_score" in trainer.callback_metrics) == with_callback
        return module.state_dict(), snapshots.taken, [batch["observation.state"].tolist() for batch in stored]

    (plain, *before), (evaluated, *after) = train(False), train(True)
    assert all(torch.equal(plain[name], evaluated[name]) for name in plain)
    assert before == after


@pytest.mark.parametrize("fails", [False, True])
def test_the_trainer_is_put_back_as_it_was(fails):
    class Data(LightningDataModule):
        def train_dataloader(self):
            return loader()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            if fails and self.trainer.global_step == 4:
                raise RuntimeError("out of memory")
            return batch

    module, best = Flow(), ModelCheckpoint(monitor="a/rollout/score", mode="max")
    ours = [VLAEvalCallback(rollouts=slider(), name=name) for name in "ab"]
    trainer = make_trainer(*ours, best, limit_val_batches=0.5)
    try:
        trainer.fit(module, Data())
    except RuntimeError:
        assert fails
    assert best.best_model_path and not trainer.enable_validation
    assert (trainer.limit_val_batches, trainer.num_sanity_val_steps) == (0.5, 2)
    for owner in (module, best, trainer.strategy):
        assert (
            not {
                "validation_step",
                "on_validation_epoch_start",
                "on_train_start",
                "on_validation_end",
                "save_checkpoint",
            }
            & vars(owner).keys()
        )
    assert pickle.loads(pickle.dumps(ours[0])).name == "a"
