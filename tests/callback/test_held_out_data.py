"""Reading held-out data leaves training alone, and frozen weights give flat curves."""

import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule, seed_everything
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, get_worker_info

from lightning_vla_eval import Evaluator, VLAEvalCallback
from tests.toys import Demos, Flow, FlowWithLoop, History, loader, make_trainer, scores, seeded

pytestmark = pytest.mark.filterwarnings("ignore:Found . module")
MODULE_RNG = np.random.default_rng(0)


class Frozen(Flow):
    def training_step(self, batch, batch_idx):
        return torch.rand(5).sum() * self.head.bias.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


class FrozenWithLoop(Frozen):
    def validation_step(self, batch, batch_idx):
        pass


class Augmented(Demos):
    def __init__(self, draw, size=24):
        super().__init__(size, seed=1)
        self.transforms = {"state": [draw]}

    def __getitem__(self, index):
        item = super().__getitem__(index)
        return item | {"observation.state": item["observation.state"] + float(self.transforms["state"][0]())}


def from_torch():
    generator = torch.Generator().manual_seed(0)
    return lambda: torch.rand(1, generator=generator)


def from_the_module():
    MODULE_RNG.bit_generator.state = np.random.PCG64(0).state
    return lambda: MODULE_RNG.random()


RNGS = {
    "the global one": lambda: lambda: torch.rand(1),
    "NumPy's Generator": lambda: np.random.default_rng(0).random,
    "NumPy's RandomState": lambda: np.random.RandomState(0).rand,
    "Python's": lambda: random.Random(0).random,
    "torch's, in a closure": from_torch,
    "one of the module": from_the_module,
}


def curve(data, kind=Frozen, **options):
    history = History()
    make_trainer(VLAEvalCallback(**options), history, max_epochs=3).fit(seeded(kind), loader(), data)
    return [metrics["val/energy_score"] for metrics in history.metrics.values()]


@pytest.mark.parametrize("rng", RNGS)
def test_a_dataset_s_own_rng_is_left_as_training_had_it_and_gives_a_flat_curve(rng):
    def weights(with_callback):
        seed_everything(0)
        data, module = Augmented(RNGS[rng]()), Flow()
        callback = VLAEvalCallback(dataloader=DataLoader(Subset(data, range(16, 24)), 4))
        make_trainer(*[callback] * with_callback).fit(module, DataLoader(Subset(data, range(16)), 4))
        return module.state_dict().values()

    assert all(map(torch.equal, weights(False), weights(True)))
    assert len(set(curve(DataLoader(Augmented(RNGS[rng]()), 4), FrozenWithLoop))) == 1


def test_persistent_workers_give_a_flat_curve_even_when_they_seed_by_the_clock():
    options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": lambda _: torch.seed()}
    assert len(set(curve(DataLoader(Augmented(lambda: torch.rand(1)), 4, **options)))) == 1


class Shuffling(IterableDataset):
    """Comes in an order that no seed can repeat."""

    def __iter__(self):
        data = Demos(40, seed=1)
        return (data[index] for index in np.random.default_rng().permutation(40))


@pytest.mark.parametrize("max_examples", [None, 9])
def test_a_stream_that_shuffles_itself_gives_a_flat_curve(max_examples, recwarn):
    first, *later = curve(DataLoader(Shuffling(), 4), max_examples=max_examples)
    assert later == pytest.approx([first] * 2, rel=1e-6) and not any("differs" in str(each.message) for each in recwarn)


@pytest.mark.parametrize(
    ("data", "limit"), [(Shuffling(), 2), (Augmented(lambda: np.random.default_rng().random()), 1.0)]
)
def test_data_that_cannot_repeat_is_named_once(data, limit):
    trainer = make_trainer(VLAEvalCallback(), max_epochs=3, limit_val_batches=limit)
    with pytest.warns(UserWarning, match="differs from one pass to the next") as caught:
        trainer.fit(seeded(Frozen), loader(), DataLoader(data, 4))
    assert sum("differs" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("kind", [Frozen, FrozenWithLoop])
@pytest.mark.parametrize(("every", "seeds"), [(0, [1, 1, 1]), (1, [1, 2, 3]), (2, [1, 1, 3])])
def test_reloaded_data_is_scored_in_the_first_scale_when_lightning_reloads_it(kind, every, seeds):
    class Reloaded(LightningDataModule):
        def train_dataloader(self):
            return loader()

        def val_dataloader(self):
            return loader(seed=1 + self.trainer.current_epoch)

    history = History()
    make_trainer(VLAEvalCallback(), history, max_epochs=3, reload_dataloaders_every_n_epochs=every).fit(
        seeded(kind), Reloaded()
    )
    (first := Evaluator(dataloader=loader(seed=1))).evaluate(seeded().configure_eval_policy())
    in_first_scale = VLAEvalCallback(action_scale=first.scales[""])
    alone = [make_trainer(in_first_scale).validate(seeded(), loader(seed=seed), verbose=False)[0] for seed in seeds]
    assert list(map(scores, history.metrics.values())) == list(map(scores, alone))


class OpensOnFirstUse(Demos):
    def __getitem__(self, index):
        if get_worker_info() is None:
            Path("opened in the training process").touch()
        return super().__getitem__(index)


@pytest.mark.parametrize("kind", [Flow, FlowWithLoop])
@pytest.mark.parametrize("held_out_workers", [0, 1])
def test_a_dataset_that_training_reads_in_workers_is_never_read_in_the_training_process(kind, held_out_workers):
    callback = VLAEvalCallback(dataloader=DataLoader(OpensOnFirstUse(8, seed=1), 4, num_workers=held_out_workers))
    training = DataLoader(ConcatDataset([OpensOnFirstUse(8)]), 4, num_workers=1)
    trainer = make_trainer(callback, max_epochs=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The held-out set shares")
        trainer.fit(seeded(kind), training, loader(seed=2))
    assert "val/energy_score" in trainer.callback_metrics and not Path("opened in the training process").exists()
