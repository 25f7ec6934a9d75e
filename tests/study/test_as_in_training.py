"""Saved checkpoints are scored as training scored them, or the command says that they are not."""

import os
import re
import shutil
import signal
import warnings
import weakref
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Callback, LightningDataModule

from lightning_vla_eval import SamplerPolicy, read_records
from lightning_vla_eval.cli.main import main
from lightning_vla_eval.records import REFERENCE, Episode, read_scores
from lightning_vla_eval.study import evaluate_checkpoints, make_plan
from lightning_vla_eval.study.reproduction import unlike_episodes
from tests.study.runs import Watched, callback, load_counter, save_counter, write_config
from tests.toys import CHUNK, Counter, FlowMixin, loader

pytestmark = pytest.mark.filterwarnings(
    "ignore:All 8 samples",
    "ignore:LightningCLI's args",
    "ignore:You're resuming",
    "ignore:The dirpath",
    "ignore:Found . module",
)
HERE = "tests.study.test_as_in_training"


class Data(LightningDataModule):
    setups = 0

    def __init__(self, seed: int = 1):
        super().__init__()
        self.seed = seed

    def setup(self, stage):
        Data.setups += 1

    def train_dataloader(self):
        return loader(16)

    def val_dataloader(self):
        return loader(seed=self.seed)


class StagedData(Data):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"action": batch["action"] * (2 if self.trainer.validating else 1)}


class Scaled(Counter):
    """Its policy plays ``speed()``."""

    def speed(self):
        return 0.05 * self.count

    def configure_eval_policy(self):
        return SamplerPolicy(lambda batch: self.speed().expand(len(batch["observation.state"]), *CHUNK))


class Caches(Scaled):
    cache = {}  # noqa: RUF012 (shared by all instances, so that only the hook can clear it)

    def speed(self):
        return self.cache.setdefault("speed", super().speed())

    def validation_step(self, batch, batch_idx):
        pass

    def on_validation_epoch_end(self):
        self.cache.clear()


class KeepsState(Scaled):
    """What its start hook does is undone only by an end hook that needs a validation step's outputs."""

    def on_validation_start(self):
        self.outputs, self.factor = [], getattr(self, "factor", 1) * 2

    def validation_step(self, batch, batch_idx):
        self.outputs.append(self.count)

    def on_validation_epoch_end(self):
        self.log("val_loss", torch.stack(self.outputs).mean())
        self.factor //= 2

    def speed(self):
        return self.factor * super().speed()


class Normalises(Scaled):
    scale = offset = 0.0

    def on_fit_start(self):
        self.logger.log_hyperparams({"started": True})
        self.scale = self.trainer.datamodule.train_dataloader().dataset.actions.std().item()
        self.count.data.fill_(1)

    def on_train_start(self):
        self.offset = 0.1

    def speed(self):
        return super().speed() / self.scale + self.offset


class Toggles(Scaled):
    factor = 0.0

    def train(self, mode=True):
        self.factor = float(not mode)
        return super().train(mode)

    def speed(self):
        return self.factor * super().speed()


class Anneals(Scaled):
    def speed(self):
        return super().speed() * (self.global_step + self.current_epoch) / 10


class FollowsTheSchedule(Scaled):
    def setup(self, stage):
        self.total = self.trainer.estimated_stepping_batches * self.trainer.max_epochs

    def speed(self):
        return super().speed() * 10 / self.total


class ReadsTheLoader(Scaled):
    scale = 0.0

    def on_train_start(self):
        self.log("parameters", 1.0)
        self.scale = self.trainer.train_dataloader.dataset.actions.std().item()

    def speed(self):
        return super().speed() * self.scale


class HalvesItsData(Scaled):
    def setup(self, stage):
        self.trainer.datamodule.held.dataset.actions /= 2


class HeldData(Data):
    def __init__(self):
        super().__init__()
        self.held = loader(seed=1)

    def val_dataloader(self):
        return self.held


class Older(FlowMixin, pytorch_lightning.LightningModule):
    pass


class OlderData(pytorch_lightning.LightningDataModule):
    seed, train_dataloader, val_dataloader = 1, Data.train_dataloader, Data.val_dataloader


class Boosts(Callback):
    """Changes the policy from outside, in a way that no checkpoint holds."""

    def on_fit_start(self, trainer, module):
        module.speed = lambda: module.count


def train(model, data="Data", *more, epochs=2, resume=(), options=None, **arguments):
    saver = {"class_path": "ModelCheckpoint", "init_args": {"save_top_k": -1}}
    trainer = {"max_epochs": epochs, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer["logger"] = {"class_path": "CSVLogger", "init_args": {"save_dir": ".", "name": "logs"}}
    sections = {
        "data": {"class_path": f"{HERE}.{data}", "init_args": arguments},
        "seed_everything": 0,
        "trainer": trainer,
    }
    config = write_config(f"{HERE}.{model}", [callback(**options or {}), saver, *more], "given.yaml", **sections)
    main(["fit", "--config", config, *resume])


def assert_evaluated_as_logged(**options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(does not reproduce|outside of training)")
        results = evaluate_checkpoints(make_plan(["logs"], accelerator="cpu", **options).as_in_training(), "out")
    runs = sorted(Path("logs").iterdir())
    assert [each.scores for each in results] == [each.scores for run in runs for each in read_scores(run)]
    assert [each.evaluation for each in results] == [each for run in runs for each in read_records(run)]
    assert len({each.scores["val/energy_score"] for each in results}) == len(results) > 1


@pytest.mark.parametrize(
    ("model", "data"),
    [
        *((model, "Data") for model in ("Caches", "KeepsState", "Normalises", "Toggles", "Anneals")),
        *((model, "Data") for model in ("FollowsTheSchedule", "ReadsTheLoader")),
        ("HalvesItsData", "HeldData"),
        ("Scaled", "StagedData"),
        ("Older", "OlderData"),
    ],
)
def test_each_checkpoint_gets_the_numbers_that_training_logged(model, data):
    train(model, data)
    before = Data.setups
    assert_evaluated_as_logged()
    assert Data.setups - before == 2 * (data != "OlderData")  # once for each checkpoint


def test_the_start_of_fit_does_not_overwrite_the_weights_that_a_loading_function_gives():
    def load(path):
        (module := Normalises()).load_state_dict(torch.load(path, weights_only=True)["state_dict"])
        module.scale, module.offset = loader(16).dataset.actions.std().item(), 0.1
        return module

    train("Normalises")
    assert_evaluated_as_logged(config="given.yaml", load=load)


def test_a_checkpoint_that_a_requeue_has_left_in_the_working_folder_is_not_loaded(monkeypatch):
    train("Scaled")
    shutil.copy(min(Path("logs").rglob("*.ckpt")), "hpc_ckpt_1.ckpt")
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "evaluate", "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)
    assert_evaluated_as_logged(config="given.yaml", load=load_counter)


def test_one_model_is_in_memory_at_a_time(monkeypatch):
    alive, counts, build = weakref.WeakSet(), [], Counter.configure_eval_policy
    monkeypatch.setattr(
        Counter, "configure_eval_policy", lambda self: alive.add(self) or counts.append(len(alive)) or build(self)
    )
    paths = [save_counter(f"run/step={step}.ckpt", step, step) for step in (1, 2, 3)]
    evaluate_checkpoints(make_plan(paths, write_config()), "out")
    assert counts == [1, 1, 1]


@pytest.mark.parametrize(
    ("lost", "gained", "same", "is_said"),
    [(1, 0, 0, False), (4, 0, 0, True), (5, 3, 32, False), (4, 0, 36, False), (12, 1, 87, True), (0, 9, 91, True)],
)
def test_outcomes_that_rounding_could_have_turned_are_no_mismatch(lost, gained, same, is_said):
    def episodes(*successes):
        outcomes = ["success" if won else "failure" for won in successes]
        return [Episode("toy", REFERENCE, "none", "push", i, "", each, 1, "", 9) for i, each in enumerate(outcomes)]

    logged = episodes(*[True] * lost, *[False] * gained, *[True] * same)
    played = episodes(*[False] * lost, *[True] * gained, *[True] * same)
    assert bool(unlike_episodes(logged, played)) == is_said


def test_a_run_that_was_resumed_with_other_data_is_scored_on_each_part_s_own():
    train("Scaled", epochs=1)
    train("Scaled", seed=2, resume=["--ckpt_path", str(next(Path("logs").rglob("*.ckpt")))])
    assert_evaluated_as_logged()


@pytest.mark.parametrize(
    ("options", "evidence"),
    [
        ({}, "val/robust_action_error = "),
        ({"max_examples": 0}, r"\d+ successes in \d+ episodes, but the same ones give 0"),
    ],
)
@pytest.mark.parametrize(
    "command", [["evaluate"], ["evaluate", "--split", "validation"], ["select"], ["watch", "--patience", "0"]]
)
def test_a_score_that_cannot_be_reproduced_is_said_before_any_table(command, options, evidence, capsys):
    train("Scaled", "Data", f"{HERE}.Boosts", epochs=1, options=options)
    checkpoint = next(Path("logs").rglob("*.ckpt"))
    contents = torch.load(checkpoint, weights_only=True)
    contents["state_dict"]["count"] *= 0
    torch.save(contents, checkpoint)
    for _ in range(1 + (command[0] != "watch")):  # also where all is reused
        main([command[0], "logs/version_0", *command[1:]])
        said = " ".join(capsys.readouterr().out.partition("─")[0].split())
        assert re.search(f"does not reproduce step 4 of its run: training logged {evidence}", said)


def test_a_checkpoint_that_was_moved_away_from_its_records_is_still_compared():
    train("Scaled", "Data", f"{HERE}.Boosts", epochs=1)
    shutil.move(next(Path("logs").rglob("*.ckpt")), "moved.ckpt")
    shutil.rmtree("logs")
    with pytest.warns(UserWarning, match="does not reproduce"):
        (result,) = evaluate_checkpoints(make_plan(["moved.ckpt"], "given.yaml"), "out")
    assert "val/robust_action_error" in result.mismatch


def magnified(observation):
    return {"observation.state": 1000 * observation["observation.state"]}


@pytest.mark.parametrize("command", [["evaluate"], ["select"], ["watch", "--patience", "0"]])
@pytest.mark.parametrize("message", ["Rollout observations differ", "shares examples with the training set"])
def test_the_commands_make_the_callback_s_checks(command, message):
    class_path = {"class_path": "tests.study.runs.Watched"}
    rollouts = {"suite": class_path, "workers": 0, "prepare": f"{HERE}.magnified"}
    Path("run").mkdir()
    write_config(callbacks=[callback(rollouts=rollouts)], file="run/config.yaml", data={"class_path": f"{HERE}.Leaks"})
    for step in (1, 2):
        save_counter(f"run/step={step}.ckpt", step, step)
    with pytest.warns(UserWarning, match=message) as caught:
        main([command[0], "run", *command[1:]])
    assert sum(message in str(each.message) for each in caught) == 1


class Leaks(Data):
    val_dataloader = Data.train_dataloader


def test_signals_reach_the_process_s_own_handlers_during_an_evaluation_and_after_it(monkeypatch):
    handlers = []
    monkeypatch.setattr(Watched, "maybe_break", lambda *_: handlers.append(signal.getsignal(signal.SIGTERM)))
    monkeypatch.setattr(Counter, "on_validation_end", lambda _: os.kill(os.getpid(), signal.SIGINT), raising=False)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            evaluate_checkpoints(make_plan([save_counter("a.ckpt", 8)], write_config()), "out")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert set(handlers) == {signal.getsignal(signal.SIGTERM)}
