"""A module's validation hooks give the same scores, and training the same weights, with or without its own loop."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import SumMetric

from lightning_vla_eval import SamplerPolicy, VLAEvalCallback
from lightning_vla_eval.evaluation.inference import eval_mode
from tests.callback.test_own_score import ZEROS, CounterWithLoop
from tests.toys import CHUNK, Counter, History, held_out, loader, make_trainer, slider

pytestmark = pytest.mark.filterwarnings("ignore:All 8 samples", "ignore:Found . module", "ignore:The ``compute``")


class Plays(CounterWithLoop):
    def speed(self):
        return self.count

    def configure_eval_policy(self):
        return SamplerPolicy(lambda batch: self.speed().expand(len(batch["observation.state"]), *CHUNK))


class Caches(Plays):
    cache = None

    def speed(self):
        self.cache = self.count.item() if self.cache is None else self.cache
        return torch.tensor(self.cache)

    def on_validation_epoch_end(self):
        self.cache = None


class Prepares(Plays):
    def speed(self):
        return self.prepared

    def on_validation_start(self):
        self.prepared = self.count.detach().clone()

    def on_validation_end(self):
        del self.prepared


class PreparesWithTheMode(Plays):
    speed, on_validation_end = Prepares.speed, Prepares.on_validation_end

    def on_validation_model_eval(self):
        super().on_validation_model_eval()
        Prepares.on_validation_start(self)


class TurnedOff(Plays):
    validation_step = None


@pytest.mark.parametrize(("data", "sanity_steps"), [(held_out(), 2), (held_out(), 0), (None, 2)])
@pytest.mark.parametrize("kind", [Caches, Prepares, PreparesWithTheMode, TurnedOff])
def test_the_policy_runs_only_between_the_module_s_start_and_end_hooks(kind, data, sanity_steps):
    history, module = History(), kind()
    callback = VLAEvalCallback(dataloader=ZEROS, rollouts=slider())
    make_trainer(callback, history, num_sanity_val_steps=sanity_steps).fit(module, loader(), data)
    assert {step: each["val/action_mse"] for step, each in history.metrics.items()} == {3: 9, 6: 36}
    assert module.training


def test_a_key_that_the_policy_cannot_give_is_refused_where_the_start_up_check_is_left_out():
    trainer = make_trainer(VLAEvalCallback(dataloader=ZEROS), ModelCheckpoint(monitor="val/velocity_loss"))
    with pytest.raises(ValueError, match="'val/velocity_loss' is monitored, but is none of this run's keys"):
        trainer.fit(Prepares(), loader())


def test_what_an_end_hook_logs_of_a_validation_without_batches_reaches_no_scheduler():
    class Sums(CounterWithLoop):
        def on_validation_epoch_end(self):
            self.log("val_loss", SumMetric().compute())

        def configure_optimizers(self):
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer := super().configure_optimizers(), patience=0
            )
            return [optimizer], [{"scheduler": plateau, "monitor": "val_loss", "strict": False}]

    trainer = make_trainer(VLAEvalCallback(dataloader=ZEROS), max_epochs=4)
    with pytest.warns(RuntimeWarning, match="val_loss which is not available"):
        trainer.fit(module := Sums(), loader())
    assert module.count == 12


def test_under_ddp_a_module_s_own_eval_runs_once(tmp_path):
    class Halves(Counter):
        def train(self, mode=True):
            self.count.data *= 2 if mode else 0.5
            return super().train(mode)

    (module := Halves()).count.data.fill_(8)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        with eval_mode([module]), eval_mode([DistributedDataParallel(module)]):
            assert module.count == 4
    finally:
        torch.distributed.destroy_process_group()
    assert module.count == 8 and module.training


class Data(LightningDataModule):
    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return held_out()


def test_what_a_module_holds_of_the_trainer_can_be_pickled_and_is_left_unpatched():
    class Pickles(Callback):
        def on_validation_end(self, trainer, module):
            copies.append(pickle.loads(pickle.dumps(held)))

    held = SimpleNamespace(best=ModelCheckpoint(monitor="a/val/energy_score"), logger=CSVLogger("."))
    copies, callbacks = [], [VLAEvalCallback(name=name) for name in "ab"]
    make_trainer(*callbacks, held.best, Pickles(), logger=held.logger).fit(Counter(), datamodule=Data())
    for each in (held, *copies):
        assert each.best.on_validation_end.__func__ is ModelCheckpoint.on_validation_end
        assert each.logger.log_metrics.__func__ is CSVLogger.log_metrics
    assert len(copies) == 2


def test_a_barebones_trainer_gets_the_keys():
    trainer = Trainer(barebones=True, max_steps=3, accelerator="cpu", callbacks=[VLAEvalCallback(dataloader=ZEROS)])
    trainer.fit(Plays(), loader())
    assert trainer.callback_metrics["val/action_mse"] == 9
