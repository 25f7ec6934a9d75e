"""The module stays as it was found, and a Lightning that has changed gives an error."""

import copy
import io
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector
from lightning_utilities.core import overrides

from lightning_vla_eval import SamplerPolicy, VLAEvalCallback, read_records
from lightning_vla_eval.policy.checkpoints import load_checkpoint
from tests.callback.test_own_score import ZEROS, CounterWithLoop
from tests.callback.test_real_data import frames, idle
from tests.toys import CHUNK, Counter, Flow, FlowWithLoop, History, held_out, loader, make_trainer, seeded, slider

pytestmark = pytest.mark.filterwarnings("ignore:All 8 samples", "ignore:You're resuming", "ignore:Found . module")
HOOKS = [name for name in vars(Callback) if name.startswith("on_") or name in ("setup", "teardown")]
EVERY_STEP = {"val_check_interval": 1, "check_val_every_n_epoch": None}


@pytest.mark.parametrize("stage", ["fit", "validate"])
@pytest.mark.parametrize(("kind", "data"), [(Flow, None), (FlowWithLoop, None), (FlowWithLoop, held_out())])
def test_the_module_has_nothing_of_ours_and_can_be_pickled_at_every_hook(kind, data, stage):
    module, seen = seeded(kind), set()
    module.callback = VLAEvalCallback(dataloader=held_out(), rollouts=slider())  # as configure_callbacks may keep it
    attributes, originals = {*vars(module), "_hparams"}, (overrides.is_overridden, call._call_lightning_module_hook)

    def look(name):
        def hook(*_, **__):
            seen.add(name)
            assert set(vars(module)) == attributes, name
            torch.save(module, io.BytesIO())
            copy.deepcopy(module)

        return hook

    first, last = (type(name, (Callback,), {hook: look(hook) for hook in HOOKS})() for name in ("First", "Last"))
    trainer = make_trainer(first, module.callback, last, max_steps=2)
    order = list(trainer.callbacks)
    trainer.fit(module, loader(), data) if stage == "fit" else trainer.validate(module, data, verbose=False)
    assert {"setup", "on_validation_start", "on_validation_end"} <= seen and trainer.callbacks == order
    assert (overrides.is_overridden, call._call_lightning_module_hook) == originals


def logging_our_key(hook):
    def log(self, *_):
        self.log("val/action_mse", 123.0, batch_size=1)

    return type("Logs", (FlowWithLoop,), {hook: log})()


@pytest.mark.parametrize(
    "hook", ["validation_step", "on_validation_epoch_end", "on_train_epoch_end", "on_train_batch_end"]
)
def test_a_key_that_both_log_is_refused_without_a_sanity_check_before_a_monitor_reads_it(hook):
    best = ModelCheckpoint(monitor="val/action_mse")
    with pytest.raises(ValueError, match="The module logs val/action_mse, and so does"):
        make_trainer(VLAEvalCallback(), best, num_sanity_val_steps=0).fit(logging_our_key(hook), loader(), held_out())
    assert not best.best_model_path


@pytest.mark.parametrize("key", ["val/mean_score", "val/score", "rollout/success_rate", "val/velocity_loss"])
@pytest.mark.parametrize("hook", ["validation_step", "on_validation_epoch_end"])
def test_a_run_that_monitors_a_key_of_the_module_s_own_resumes(key, hook):
    kind = type("Logs", (Counter,), {hook: lambda self, *_: self.log(key, -self.count.detach(), batch_size=1)})

    def train(epochs, resume=None):
        best = ModelCheckpoint("saved", monitor=key)
        trainer = make_trainer(VLAEvalCallback(rollouts=slider()), best, max_epochs=epochs)
        trainer.fit(kind(), loader(), held_out(), ckpt_path=resume)
        return best.best_model_path

    assert train(2, train(1)).endswith("step=6.ckpt")


class StopsAtEpochEnd(Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 1


@pytest.mark.parametrize("kind", [Counter, CounterWithLoop])
@pytest.mark.parametrize("schedule", [{}, EVERY_STEP, {"val_check_interval": 2}])
@pytest.mark.parametrize("stopper", [lambda: EarlyStopping("val/energy_score", patience=1), StopsAtEpochEnd])
def test_after_an_early_stop_the_last_weights_are_played_and_saved(kind, schedule, stopper):
    best = ModelCheckpoint(monitor="rollout/score", mode="max")
    callback = VLAEvalCallback(dataloader=ZEROS, rollouts=slider(every_n_validations=50))
    trainer = make_trainer(callback, stopper(), best, max_epochs=9, **schedule)
    trainer.fit(module := kind(), loader(), held_out())
    (played,) = read_records(".")
    assert played.step == trainer.global_step == module.count < 9
    assert load_checkpoint(best.best_model_path)["state_dict"]["count"] == module.count


def with_plateau(**settings):
    class Plateau(Counter):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, settings.pop("mode", "max"))
            return {
                "optimizer": optimizer,
                "lr_scheduler": {"scheduler": scheduler, "monitor": "rollout/score"} | settings,
            }

    return Plateau()


def test_a_plateau_scheduler_steps_on_fresh_rollouts_or_is_refused_before_the_first_step():
    def fit(**settings):
        trainer = make_trainer(VLAEvalCallback(rollouts=slider(every_n_validations=3)), max_epochs=6)
        try:
            trainer.fit(with_plateau(**settings), loader())
        except ValueError as error:
            return trainer.global_step, str(error)
        return trainer.lr_scheduler_configs[0].scheduler.last_epoch

    assert fit(frequency=3) == len(read_records(".")) == 2
    for settings, message in (({}, "frequency=3"), ({"frequency": 3, "mode": "min"}, "Pass mode='max'")):
        step, refusal = fit(**settings)
        assert step == 0 and message in refusal


@pytest.mark.parametrize("kind", [Flow, FlowWithLoop])
@pytest.mark.parametrize("change", ["no log", "a renamed attribute", "keys that go nowhere"])
def test_a_changed_lightning_gives_an_error_and_never_a_run_without_scores(monkeypatch, kind, change):
    trainer = make_trainer(VLAEvalCallback(), best := ModelCheckpoint(monitor="val/energy_score"))
    if change == "no log":
        monkeypatch.setattr(_CallbackConnector, "_attach_model_logging_functions", lambda self: None)
    elif change == "a renamed attribute":
        del best._train_time_interval
        monkeypatch.setattr(ModelCheckpoint, "state_key", "checkpoint")
    else:
        monkeypatch.setattr(LightningModule, "log", lambda self, *_, **__: None)
    with pytest.raises(RuntimeError, match="does not work with Lightning"):
        trainer.fit(kind(), loader(), held_out())
    assert trainer.global_step == (3 if change == "keys that go nowhere" else 0) and not best.best_model_path


def test_the_tasks_keys_share_a_row_with_the_others():
    logger = CSVLogger(".")
    make_trainer(VLAEvalCallback(idle), logger=logger).fit(
        Counter(), loader(), torch.utils.data.DataLoader(frames(), 7)
    )
    header, *rows = Path(logger.log_dir, "metrics.csv").read_text().splitlines()
    assert header.count("val_by_task/") == 2 and len(rows) == 2 and all(all(row.split(",")) for row in rows)
    assert "log_metrics" not in vars(logger)


class Toggles(Counter):
    """Its train() switches a flag of its own, one in a plain object, a weight's values and whether it is frozen."""

    def __init__(self):
        super().__init__()
        self.noise, self.settings, self.extra = 5.0, {"noise": 7.0}, torch.nn.Parameter(torch.tensor(0.1))

    def train(self, mode=True):
        self.noise, self.settings["noise"] = 5.0 * mode, 7.0 * mode
        self.extra.data = self.extra.data + (-1e6 if mode else 1e6)
        self.extra.requires_grad_(False)
        return super().train(mode)

    def configure_eval_policy(self):
        value = self.noise + self.settings["noise"] + self.extra.detach() / 1e6
        return SamplerPolicy(lambda observation: value.expand(len(observation["observation.state"]), *CHUNK))


def test_without_a_validation_step_the_module_is_scored_as_after_eval_and_then_is_exactly_as_before():
    history, module = History(), Toggles()
    make_trainer(VLAEvalCallback(dataloader=ZEROS), history).fit(module, loader())
    assert [metrics["val/energy_score"] for metrics in history.metrics.values()] == pytest.approx([1, 1])
    assert (module.noise, module.settings, module.extra.requires_grad) == (5, {"noise": 7}, True)
    assert module.extra == torch.tensor(0.1) and module.training


def swapping(restores_in, fails=False):
    class Swaps(CounterWithLoop):
        def on_validation_start(self):
            self.count.data /= 2

        def on_validation_epoch_end(self):
            if fails:
                torch.stack([])
            self.count.data *= 2 if restores_in == "on_validation_epoch_end" else 1

        def on_validation_end(self):
            self.count.data *= 2 if restores_in == "on_validation_end" else 1

    return Swaps()


@pytest.mark.parametrize(
    ("restores_in", "fails"),
    [("on_validation_epoch_end", False), ("on_validation_end", False), ("on_validation_end", True)],
)
def test_a_module_s_average_is_scored_where_only_the_callback_has_data(restores_in, fails):
    history, module = History(), swapping(restores_in, fails)
    with warnings.catch_warnings(record=True) as caught:
        make_trainer(VLAEvalCallback(dataloader=ZEROS), history).fit(module, loader())
    assert [metrics["val/energy_score"] for metrics in history.metrics.values()] == pytest.approx([0.075, 0.15])
    assert module.count == 6 and any("rest of that hook is skipped" in str(each.message) for each in caught) == fails


def test_training_never_goes_on_with_an_average_that_a_failed_hook_has_left_in_place():
    with pytest.raises(ValueError, match="left other weights in the module"):
        make_trainer(VLAEvalCallback(dataloader=ZEROS)).fit(swapping("on_validation_epoch_end", fails=True), loader())
