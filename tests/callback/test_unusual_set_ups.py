"""Modules, loaders and Trainers that do something unusual, and are within their rights."""

import copy
import itertools
import multiprocessing
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset

from lightning_vla_eval import Example, FlowPolicy, SamplerPolicy, VLAEvalCallback, read_records
from tests.slider import Slider
from tests.toys import (
    IS_OLD_LIGHTNING,
    Counter,
    Demos,
    Flow,
    FlowWithLoop,
    held_out,
    loader,
    make_trainer,
    scores,
    seeded,
    slider,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:All 8 samples", "ignore:You're resuming", "ignore:You defined a `validation_step`"
)


class AccumulatesByHand(Flow):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class MergesInEval(Flow):
    def train(self, mode=True):
        self.head.weight.data += 0.1 if mode else -0.1
        return super().train(mode)


class AggregatesOutputs(FlowWithLoop):
    def on_validation_epoch_end(self):
        torch.stack([])


class Draws(Callback):
    def on_validation_start(self, trainer, module):
        torch.rand(1)


@pytest.mark.parametrize("kind", [AccumulatesByHand, MergesInEval, AggregatesOutputs])
def test_a_dummy_loop_leaves_training_as_it_was(kind):
    def weights(*callbacks):
        module = seeded(kind)
        make_trainer(*callbacks, Draws(), val_check_interval=2).fit(module, loader())
        return module.state_dict().values()

    assert all(map(torch.equal, weights(), weights(VLAEvalCallback(dataloader=held_out(), rollouts=slider()))))


def test_a_dummy_loop_leaves_a_monitor_of_a_training_key_as_it_was():
    class Logs(Counter):
        def training_step(self, batch, batch_idx):
            self.log("train_loss", -self.count.detach(), on_step=False, on_epoch=True, batch_size=1)
            return -self.count

    def saved(folder, *callbacks):
        best = ModelCheckpoint(folder, monitor="train_loss", save_top_k=-1)
        make_trainer(*callbacks, best, val_check_interval=2).fit(Logs(), loader(16))
        return {Path(path).name: score.item() for path, score in best.best_k_models.items()}

    assert saved("with", VLAEvalCallback(rollouts=slider())) == saved("without")


@pytest.mark.parametrize(
    "schedule",
    [{"check_val_every_n_epoch": 2}, *({"val_check_interval": n, "check_val_every_n_epoch": None} for n in (4, 5))],
)
@pytest.mark.parametrize("epochs", [3, 4])
def test_a_resume_from_the_added_last_validation_trains_no_extra_step(schedule, epochs):
    def train(epochs, resume=None):
        best = ModelCheckpoint("saved", monitor="rollout/score", mode="max", save_top_k=-1)
        trainer = make_trainer(VLAEvalCallback(rollouts=slider()), best, max_epochs=epochs, **schedule)
        trainer.fit(Counter(), loader(16), ckpt_path=resume)
        return trainer.global_step

    assert (train(3), train(epochs, "saved/epoch=2-step=12.ckpt")) == (12, 4 * epochs)


@pytest.mark.skipif(IS_OLD_LIGHTNING, reason="needs Lightning 2.6")
def test_validation_by_the_clock_is_monitored_and_a_stale_file_name_is_refused():
    best = ModelCheckpoint(monitor="val/energy_score")
    make_trainer(VLAEvalCallback(), best, val_check_interval="00:00:10:00").fit(seeded(), loader(), held_out())
    assert best.best_model_path.endswith("step=6.ckpt")
    on_exception = ModelCheckpoint(filename="{val/energy_score}", save_on_exception=True)
    with pytest.raises(ValueError, match="Remove save_on_exception"):
        make_trainer(VLAEvalCallback(), on_exception).fit(seeded(), loader(), held_out())


@pytest.mark.filterwarnings("ignore:Total length of")
@pytest.mark.parametrize("data", [[], DataLoader([])])
def test_empty_validation_data_is_refused(data):
    with pytest.raises(ValueError, match="would never run"):
        make_trainer(VLAEvalCallback(rollouts=slider())).fit(FlowWithLoop(), loader(), data)


def logging(key, in_sanity_check=True):
    class Logs(Flow):
        def validation_step(self, batch, batch_idx):
            if in_sanity_check or not self.trainer.sanity_checking:
                self.log(key, 1.0, batch_size=1)

    return Logs()


@pytest.mark.parametrize("key", ["rollout/return", "val/action_loss"])
def test_a_key_that_the_module_logs_only_later_is_accepted(key):
    best = ModelCheckpoint(monitor=key)
    make_trainer(VLAEvalCallback(rollouts=slider()), best).fit(
        logging(key, in_sanity_check=False), loader(), held_out()
    )
    assert best.best_model_score == 1


def test_a_key_that_both_log_is_refused():
    with pytest.raises(ValueError, match="The module logs val/action_mse, and so does"):
        make_trainer(VLAEvalCallback()).fit(logging("val/action_mse"), loader(), held_out())


def test_targets_are_not_rounded_under_bf16_true():
    ticks = 2048 + torch.arange(-4.0, 4).reshape(2, 4, 1)
    callback = VLAEvalCallback(
        lambda _: SamplerPolicy(lambda _: ticks, fold=False), dataloader=[(torch.ones(2), ticks)]
    )
    assert make_trainer(callback, precision="bf16-true").validate(Counter(), verbose=False)[0]["val/action_mse"] == 0


def test_data_that_is_its_own_iterator_still_reaches_the_module_whole():
    class Cursor(IterableDataset):
        def __iter__(self):
            self.items = iter(Demos(12, seed=1))
            return self

        def __next__(self):
            return next(self.items)

    rows = []

    class Counts(Flow):
        def validation_step(self, batch, batch_idx):
            rows.append(len(batch["action"]))

    (metrics,) = make_trainer(VLAEvalCallback()).validate(Counts(), DataLoader(Cursor(), 4), verbose=False)
    assert rows == [4, 4, 4] and metrics["val/energy_score"] > 0


class Unsized:
    def __init__(self, keys):
        self.keys = keys

    def __iter__(self):
        return iter(self.keys())


class ByPair(Demos):
    def __getitem__(self, key):
        return super().__getitem__(4 * key[0] + key[1])


@pytest.mark.parametrize(
    "data",
    [
        DataLoader(Demos(), 4, sampler=Unsized(lambda: range(8))),
        DataLoader(Demos(), batch_sampler=Unsized(lambda: [[0, 1, 2, 3], [4, 5, 6, 7]])),
        DataLoader(Demos(), 4, sampler=Unsized(lambda: itertools.cycle(range(12)))),
        DataLoader(ByPair(), 4, sampler=list(itertools.product(range(2), range(4)))),
        [Example(batch, batch["action"], ~batch["action_is_pad"]) for batch in loader()],
        [batch | {"task": {"tokens": torch.ones(4, 9)}} for batch in loader()],
    ],
)
def test_unusual_loaders_give_the_plain_batches_scores(data):
    def validated(data):
        trainer = make_trainer(VLAEvalCallback(dataloader=data), limit_val_batches=2)
        return scores(trainer.validate(seeded(), verbose=False)[0])

    assert validated(data) == validated(list(loader())[:2])


def test_a_head_may_view_its_noise():
    def policy(_):
        return FlowPolicy(
            lambda c, x, t: x.view(-1).view_as(x), noise_shape=(4, 1), convention="noise_at_one", fold=False
        )

    assert (
        make_trainer(VLAEvalCallback(policy)).validate(Counter(), held_out(), verbose=False)[0]["val/sample_spread"] > 0
    )


@pytest.mark.parametrize("change", [0.0, 0.5])
def test_a_policy_on_a_copy_of_the_module_is_reported_only_where_its_weights_differ(change):
    def on_a_copy(module):
        twin = Flow()
        twin.load_state_dict(copy.deepcopy(module.state_dict()))
        twin.head.weight.data += change
        return twin.configure_eval_policy()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(VLAEvalCallback(on_a_copy), ModelCheckpoint()).fit(seeded(), loader(), held_out())
    assert any("does not hold the weights" in str(warning.message) for warning in caught) == bool(change)


def test_a_suite_may_start_processes_and_record_numpy_values():
    class Unusual(Slider):
        def make_env(self):
            child = multiprocessing.get_context("fork").Process(target=int)
            child.start()
            child.join()
            return super().make_env()

        def protocol(self):
            return {"gain": np.float32(0.5), "folder": Path("assets")}

    make_trainer(VLAEvalCallback(rollouts=slider(Unusual(), workers=1))).validate(seeded(), verbose=False)
    assert read_records(".")[0].protocol["settings"] == {"gain": 0.5, "folder": "assets"}


def test_a_condition_that_cannot_start_is_reported_before_the_first_step():
    suite = Slider("raise", "reset", [("slow", episode) for episode in range(6)])
    trainer = make_trainer(VLAEvalCallback(rollouts=slider(suite)))
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="broke at the start, under slow"):
        warnings.filterwarnings("error", "The simulator broke")
        trainer.fit(seeded(), loader())
    assert trainer.global_step == 0
