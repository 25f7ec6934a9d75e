"""What the callback logs, stores and shows."""

import csv
import io
import math
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch.utils.data import DataLoader, TensorDataset

from lightning_vla_eval import SamplerPolicy, Task, VLAEvalCallback, read_records, run_rollouts
from lightning_vla_eval.analysis import wilson_interval
from lightning_vla_eval.records import read_scores
from tests.slider import Slider
from tests.toys import (
    IS_OLD_LIGHTNING,
    Counter,
    Flow,
    FlowWithLoop,
    History,
    constant_policy,
    held_out,
    loader,
    make_trainer,
    noisy_policy,
    scores,
    seeded,
    slider,
)

needs_working_rich_bar = pytest.mark.skipif(IS_OLD_LIGHTNING, reason="its rich bar fails with the newest rich")
HELD_OUT_KEYS = {
    f"val/{name}" for name in ("energy_score", "action_mse", "velocity_loss", "reverse_kl", "sample_spread", "seconds")
} | {
    "val/robust_action_error",
    "val_by_dimension/action_error/0",
    *(f"val_by_step/action_error/from_0{step}" for step in range(4)),
}
ROLLOUT_KEYS = {
    f"rollout/{name}" for name in ("success", "score", "success_mean", "success_worst", "errors", "seconds")
} | {
    f"rollout/{kind}/{condition}"
    for kind in ("success", "success_low", "success_high", "gap")
    for condition in ("in_distribution", "same", "slow")
}


def fitted(*callbacks, module=None, val=None, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(module or seeded(), loader(), val)
    return trainer


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({"rollouts": slider()}, HELD_OUT_KEYS | ROLLOUT_KEYS | {"val/energy_score_executed"}),
        ({}, HELD_OUT_KEYS),
        ({"rollouts": slider(), "max_examples": 0}, ROLLOUT_KEYS),
    ],
)
def test_both_parts_and_either_alone_log_their_keys(options, keys):
    assert fitted(VLAEvalCallback(**options), val=held_out()).callback_metrics.keys() == keys


def test_the_held_out_scores_are_the_same_from_any_source_of_the_data():
    of_trainer, own = (
        fitted(VLAEvalCallback(), val=held_out(), limit_val_batches=1),
        fitted(VLAEvalCallback(dataloader=held_out())),
    )
    assert scores(of_trainer.callback_metrics) == scores(own.callback_metrics)
    with_loop = FlowWithLoop()
    with_loop.load_state_dict(own.lightning_module.state_dict())
    for module in (with_loop, own.lightning_module):
        (validated,) = make_trainer(VLAEvalCallback()).validate(module, held_out(), verbose=False)
        assert scores(own.callback_metrics).items() <= scores(validated).items()


def test_unchanged_weights_give_flat_curves():
    class Still(Flow):
        def training_step(self, batch, batch_idx):
            torch.rand(5)

    history = History()
    with pytest.warns(UserWarning, match="returned `None`"):
        fitted(VLAEvalCallback(dataloader=held_out(), rollouts=slider()), history, module=seeded(Still))
    first, second = map(scores, history.metrics.values())
    assert first == second


def test_rollout_keys_follow_from_the_recorded_episodes_of_the_validation_split():
    metrics = fitted(
        VLAEvalCallback(lambda _: noisy_policy(), rollouts=slider(episodes=20)), module=seeded(seed=41)
    ).callback_metrics
    first, last = read_records(".")
    assert (first.step, last.step, last.training_seed, last.protocol["split"]) == (3, 6, 41, "validation")
    assert last.episodes == run_rollouts(noisy_policy(), slider(episodes=20, split="validation"))
    wins = {
        name: sum(e.outcome == "success" for e in last.episodes if e.condition == name)
        for name in ("in_distribution", "slow")
    }
    reference, slow = (count / 20 for count in wins.values())
    low, high = wilson_interval(wins["slow"], 20)
    expected = {
        "success": reference,
        "success/slow": slow,
        "success_low/slow": low,
        "success_high/slow": high,
        "gap/slow": slow - reference,
        "success_worst": slow,
        "success_mean": (2 * reference + slow) / 3,
        "errors": 0,
    }
    assert slow < reference
    assert {key: metrics[f"rollout/{key}"].item() for key in expected} == pytest.approx(expected)


def test_the_score_breaks_ties_at_zero_and_at_one_by_less_than_an_episode():
    def logged(speed):
        callback = VLAEvalCallback(lambda _: constant_policy(speed), rollouts=slider(Slider(max_steps=30)))
        (metrics,) = make_trainer(callback).validate(Flow(), verbose=False)
        return metrics["rollout/success"], metrics["rollout/score"]

    rates, ranks = zip(*map(logged, (0.0, 0.02, 0.5, 1.0)), strict=True)
    assert rates == (0, 0, 1, 1) and list(ranks) == sorted(set(ranks))
    assert all(0 <= rank - rate < 1 / 6 for rate, rank in zip(rates, ranks, strict=True))


def test_several_tasks_and_suites_get_keys_of_their_own():
    suite = Slider()
    suite.tasks = [Task("a", "one"), Task("b", "one"), Task("c", "two")]
    callback = VLAEvalCallback(lambda _: noisy_policy(), rollouts=slider(suite))
    metrics = scores(
        fitted(callback, ModelCheckpoint(monitor="rollout/success_by_suite/two", mode="max")).callback_metrics
    )
    wins = [
        e.task for e in callback.last_evaluation.episodes if (e.condition, e.outcome) == ("in_distribution", "success")
    ]
    assert [metrics[f"rollout/success_by_task/{task}"] for task in "abc"] == pytest.approx(
        [wins.count(task) / 6 for task in "abc"]
    )
    assert metrics["rollout/success_by_suite/one"] == pytest.approx((wins.count("a") + wins.count("b")) / 12)


def test_several_callbacks_and_loaders_get_keys_of_their_own():
    named = VLAEvalCallback(dataloader=held_out(5), rollouts=slider(), name="b")
    best = ModelCheckpoint(monitor="b/rollout/score", mode="max")
    metrics = fitted(
        VLAEvalCallback(), named, best, val=[held_out(), held_out(5)], module=seeded(FlowWithLoop)
    ).callback_metrics
    assert metrics["val/energy_score/loader_1"] == metrics["b/val/energy_score"] != metrics["val/energy_score/loader_0"]
    assert {record.name for record in read_scores(".")} == {None, "b"} and best.best_model_path


def test_early_stopping_stops_on_a_held_out_key():
    data = DataLoader(
        TensorDataset(torch.zeros(4, 3), torch.full((4, 4, 1), 0.3)),
        4,
        collate_fn=lambda rows: (
            {"observation.state": torch.zeros(len(rows), 3)},
            torch.stack([row[1] for row in rows]),
        ),
    )
    best = ModelCheckpoint(monitor="val/energy_score")
    with pytest.warns(UserWarning, match="identical"):
        trainer = fitted(
            VLAEvalCallback(dataloader=data),
            EarlyStopping("val/energy_score", patience=2),
            best,
            module=Counter(),
            max_epochs=20,
        )
    assert trainer.global_step == 12 and best.best_model_path.endswith("step=6.ckpt")


def test_validate_records_a_checkpoint_s_step_and_seed_and_replaces_nothing():
    best = ModelCheckpoint()
    fitted(VLAEvalCallback(rollouts=slider()), best, module=seeded(seed=5))
    for _ in range(2):
        make_trainer(VLAEvalCallback(rollouts=slider())).validate(
            seeded(seed=9), ckpt_path=best.best_model_path, verbose=False
        )
    _, trained, *validated = read_records(".")
    assert [(each.step, each.training_seed, each.episodes) for each in validated] == [(6, 5, trained.episodes)] * 2


def test_tensorboard_gets_every_panel_and_a_csv_logger_every_key():
    board, table = TensorBoardLogger("board"), CSVLogger("table")
    fitted(VLAEvalCallback(dataloader=held_out(), rollouts=slider()), logger=[board, table])
    events = EventAccumulator(board.log_dir, {"images": 0, "tensors": 0}).Reload()
    for key in HELD_OUT_KEYS | ROLLOUT_KEYS:
        assert [event.step for event in events.Scalars(key)] == [2, 5]
    images = {
        tag: Image.open(io.BytesIO(events.Images(tag)[-1].encoded_image_string)) for tag in events.Tags()["images"]
    }
    assert images.keys() == {
        "val/sampled_chunks",
        "val/error_breakdown",
        "rollout/success_by_axis",
        "failure/in_distribution",
        "failure/same",
        "failure/slow",
    }
    assert images["failure/slow"].n_frames > 1 and len(list(Path(board.log_dir).glob("clips/*/*.gif"))) == 6
    assert b"| slow | embodiment |" in events.Tensors("rollout/table/text_summary")[-1].tensor_proto.string_val[0]
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    band = layout.category[0].chart[0].margin.series[0]
    assert (band.lower, band.value, band.upper) == tuple(f"rollout/success{end}/slow" for end in ("_low", "", "_high"))
    rows = list(csv.DictReader(Path(table.log_dir, "metrics.csv").read_text().splitlines()))
    assert len(rows) == 2 and all(
        math.isfinite(float(row[key])) for row in rows for key in HELD_OUT_KEYS | ROLLOUT_KEYS
    )
    assert len(read_records(board.log_dir)) == 2


@pytest.mark.parametrize("bar", [TQDMProgressBar, pytest.param(RichProgressBar, marks=needs_working_rich_bar)])
def test_long_work_shows_a_progress_bar(bar, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    calls = iter([0.0] * 20 + [1.1])
    slow = SamplerPolicy(lambda o: time.sleep(next(calls, 0.01)) or torch.ones(len(o["task"]), 4, 1))
    shown = bar(console_kwargs={"force_terminal": True}) if bar is RichProgressBar else bar()
    fitted(VLAEvalCallback(lambda _: slow, rollouts=slider(episodes=12)), shown, enable_progress_bar=True)
    assert "Rollouts" in "".join(capsys.readouterr())


def test_contraction_is_pointed_out_once():
    def narrowing(module):
        width = 1 - module.count / 40
        return SamplerPolicy(lambda observation, noise: width * noise, noise_shape=(1, 1))

    torch.manual_seed(0)
    data = DataLoader(TensorDataset(torch.zeros(500), torch.randn(500, 1, 1)), 500)
    with pytest.warns(UserWarning, match="Contraction") as caught:
        fitted(VLAEvalCallback(narrowing, dataloader=data), module=Counter(), max_epochs=13)
    assert sum("Contraction" in str(warning.message) for warning in caught) == 1


def test_the_keys_share_a_row_and_a_custom_step_with_the_module_s_own():
    class OwnAxis(FlowWithLoop):
        def on_validation_epoch_end(self):
            self.log("step", 1000.0 * (self.current_epoch + 1))

    logger = CSVLogger("logs")
    callbacks = VLAEvalCallback(), VLAEvalCallback(name="other")
    make_trainer(*callbacks, logger=logger).fit(seeded(OwnAxis), loader(), held_out())
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert [float(row["step"]) for row in rows] == [1000, 2000]
    assert all(row[key] for row in rows for key in ("val/action_mae", "val/energy_score", "other/val/energy_score"))
