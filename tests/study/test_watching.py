import json
import os
import random
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_vla_eval import VLAEvalCallback, read_records
from lightning_vla_eval.cli.main import main
from lightning_vla_eval.policy.checkpoints import ORIGIN, load_checkpoint
from lightning_vla_eval.records import Origin, read_scores
from lightning_vla_eval.report.writer import RunWriter
from lightning_vla_eval.study import make_plan, watch_run
from lightning_vla_eval.study.checkpoint_queue import CheckpointQueue
from lightning_vla_eval.study.watch_state import WatchState
from tests.analysis.records import build_report
from tests.slider import Slider
from tests.study.runs import Watched, callback, fit, save_counter, write_config
from tests.toys import Counter, constant_policy, loader, make_trainer, running, slider, wait_for

RUN = Path("run")


@pytest.fixture(autouse=True)
def _a_run_with_its_config(_in_scratch_folder):
    RUN.mkdir()
    write_config(file=RUN / "config.yaml")


def save(step, count, name=None, **contents):
    return Path(save_counter(RUN / "checkpoints" / (name or f"step={step}.ckpt"), count, step, **contents))


def watch(*options, run=RUN):
    main(["watch", str(run), "--patience", "0", *options])


def watching(**options):
    return watch_run(RUN, lambda copy: make_plan([copy], RUN / "config.yaml").as_in_training(), poll=0.01, **options)


def curve(tag, run=RUN):
    return [(point.step, point.value) for point in EventAccumulator(str(run)).Reload().Scalars(tag)]


def best_count():
    return load_checkpoint(RUN / "watch/best.ckpt")["state_dict"]["count"].item()


def test_curves_stand_at_each_checkpoints_step_in_order_and_the_best_outlives_its_file(capsys):
    files = [save(step, count) for step, count in ((1000, 0), (30, 20), (200, 3))]
    save(1000, 0, "last.ckpt", epoch=7)
    watch("--backlog", "2")
    for file in files:
        file.unlink()

    evaluations = read_records(RUN / "watch")
    assert [(each.step, each.protocol["split"], len(each.episodes)) for each in evaluations] == [
        (step, "validation", 12) for step in (30, 200, 1000)
    ]
    assert len({each.run for each in evaluations}) == 1
    steps, rates = zip(*curve("rollout/success"), strict=True)
    assert steps == (30, 200, 1000) and (rates[0], rates[2]) == (1, 0)
    assert "failure/slow" in EventAccumulator(str(RUN)).Reload().Tags()["images"]
    assert best_count() == 20 and not list((RUN / "watch/waiting").iterdir())
    assert capsys.readouterr().out.endswith("by rollout/score, from step 30: run/watch/best.ckpt\n")


def test_the_numbers_are_the_callbacks_own_and_stay_off_the_curves_that_training_drew(tmp_path):
    run = fit(tmp_path)
    watch("--monitor", "val/energy_score", run=run)

    assert read_records(run / "watch") == read_records(run)
    assert read_scores(run / "watch") == read_scores(run)
    tags = EventAccumulator(str(run)).Reload().Tags()["scalars"]
    assert "watch/val/energy_score" in tags and all(tag.startswith("watch/") for tag in tags)
    lowest = min(curve("watch/val/energy_score", run), key=lambda point: point[1])[0]
    assert load_checkpoint(run / "watch/best.ckpt")["global_step"] == lowest
    assert len(make_plan([run]).configs) == 2


def test_a_half_written_checkpoint_waits_until_it_is_whole():
    whole = (file := save(1, 20)).read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    save(2, 0)
    results = watching()
    assert next(results).scored.checkpoint.step == 2
    file.write_bytes(whole)
    assert next(results).is_best and best_count() == 20
    results.close()


def test_a_file_that_stays_broken_is_named_and_passed_over():
    save(2, 20)
    (file := save(1, 0)).write_bytes(b"PK")
    os.utime(file, (0, 0))
    with pytest.warns(UserWarning, match=r"step=1\.ckpt is damaged"):
        watch()
    assert [each.step for each in read_records(RUN / "watch")] == [2]


def test_checkpoints_that_come_and_go_during_an_evaluation_are_not_missed():
    save(1, 0)
    results = watching(patience=0)
    next(results)
    for step in (2, 3, 4):
        file = save(step, step, "latest.ckpt")
        wait_for(lambda step=step: len(list((RUN / "watch/waiting").glob("*.ckpt"))) == step - 1)
    file.unlink()
    assert [each.scored.checkpoint.step for each in results] == [2, 3, 4]


def test_a_file_that_is_written_over_while_it_is_copied_is_copied_again(monkeypatch):
    file, copies = save(1, 1), []

    def copy_during_a_write(stream, copy, _):
        copy.write(stream.read())
        copies.append(len(copies) or os.utime(file, (1, 1)))

    monkeypatch.setattr("shutil.copyfileobj", copy_during_a_write)
    with CheckpointQueue(RUN, Path("waiting"), (), backlog=8, poll=60) as queue:
        assert queue.next() is None and queue.next().read_bytes() == file.read_bytes()


@pytest.mark.parametrize("seed", range(4))
def test_a_watcher_that_is_stopped_anywhere_ends_as_one_that_never_was(seed, monkeypatch):
    rng = random.Random(seed)
    counts = rng.sample(range(1, 21), 5)
    for step, count in enumerate(counts):
        save(step, count)
    expected = [each.scored.evaluation.episodes for each in watching(patience=0, output="whole")]

    def unreliable(function):
        def call(*arguments, **options):
            for stop in (rng.random() < 0.2, function(*arguments, **options), rng.random() < 0.2):
                if stop is True:
                    raise KeyboardInterrupt

        return call

    monkeypatch.setattr(RunWriter, "add_curves", unreliable(RunWriter.add_curves))
    monkeypatch.setattr(WatchState, "write", unreliable(WatchState.write))
    stops = 0
    while True:
        Watched.patience = len(Watched.started) + rng.randint(8, 40)
        try:
            list(watching(patience=0))
            break
        except KeyboardInterrupt:
            stops += 1
    assert stops and [each.episodes for each in read_records(RUN / "watch")] == expected
    assert best_count() == load_checkpoint("whole/best.ckpt")["state_dict"]["count"].item() >= sorted(counts)[-2]


def test_other_weights_at_a_known_step_begin_a_branch_that_the_report_follows():
    save(5, 0), save(9, 1)
    watch()
    save(5, 20)
    watch()
    assert [each.step for each in read_records(RUN / "watch")] == [5, 9, 5] and best_count() == 20
    report = build_report([RUN])
    assert (report.source.steps, report.conditions[0].mean) == ({"run 1": 5}, 1) and "rolled back" in report.notes[0]


def test_a_rerun_in_the_same_folder_gets_a_best_of_its_own_and_the_earlier_one_is_kept():
    for count in (20, 3):
        save(5, count, **{ORIGIN: Origin.new(0, {}).as_dict()})
        watch()
    assert best_count() == 3 and load_checkpoint(RUN / "watch/best.1.ckpt")["state_dict"]["count"] == 20


@pytest.mark.parametrize("step", [{}, {"global_step": 0}, {"global_step": 9}])
def test_a_pretrained_encoder_in_the_folder_is_passed_over(step):
    torch.save({"state_dict": {"encoder.weight": torch.zeros(3)}} | step, RUN / "encoder.ckpt")
    save(5, 20)
    with pytest.warns(UserWarning, match=r"run/encoder\.ckpt does not fit"):
        watch()
    with pytest.warns(UserWarning, match=r"run/encoder\.ckpt does not fit"):
        main(["evaluate", str(RUN), "--output", "out"])
    assert best_count() == 20 and [each.step for each in read_records("out")] == [5]


def test_with_several_optimizers_the_curves_stand_on_the_axis_of_training():
    class Twice(Counter):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [super(Twice, self).configure_optimizers() for _ in range(2)]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.step()

    make_trainer(ModelCheckpoint(RUN / "checkpoints", save_top_k=-1)).fit(Twice(), loader(12))
    watch()
    assert [step for step, _ in curve("rollout/score")] == [3, 6]
    assert [each.step for each in read_records(RUN / "watch")] == [6, 12]


def test_a_broken_simulator_lifts_no_checkpoint_to_the_top():
    def plan_for(copy):
        suite = Slider("raise", victims=[("in_distribution", 0)], armed=Path("armed").resolve())
        return make_plan([copy], RUN / "config.yaml", suite=suite).playing(conditions=[])

    save(1, 20)
    Path("armed").touch()
    with pytest.warns(UserWarning, match="simulator broke"):
        (watched,) = watch_run(RUN, plan_for, monitor="rollout/success", patience=0)
    assert curve("rollout/success") == [(1, 1.0)] and watched.value == 5 / 6


def test_a_fault_in_the_set_up_loses_no_checkpoint():
    file = save(1, 20)
    with pytest.raises(SystemExit, match="does not fit the config's model"):
        watch("--config", write_config("tests.toys.Flow"))
    file.unlink()
    watch()
    assert best_count() == 20


def test_a_stray_file_stops_nothing_and_a_loading_error_loses_nothing():
    torch.save({"weights": 1}, RUN / "pretrained.ckpt")
    save(1, 20)
    with pytest.warns(UserWarning, match=r"run/pretrained\.ckpt is no Lightning checkpoint"):
        watch()
    assert best_count() == 20

    Path("other/checkpoint-300").mkdir(parents=True)
    (file := Path("other/checkpoint-300/model.ckpt")).write_text("1.0")
    os.utime(file, (0, 0))

    def watch_with(load):
        return list(
            watch_run(
                "other", lambda copy: make_plan([copy], load=load, suite=Watched()).playing(workers=0), patience=0
            )
        )

    with pytest.raises(ZeroDivisionError):
        watch_with(lambda path: 1 / 0)
    file.unlink()
    (watched,) = watch_with(lambda path: constant_policy(float(path.read_text())))
    assert (watched.scored.checkpoint.step, watched.scored.checkpoint.path) == (300, file)


def test_two_runs_in_one_folder_keep_their_own_records():
    for run, count in (("a", 0), ("b", 20)):
        save(1, count, f"{run}.ckpt", callbacks={"ours": {"run": run, "training_seed": count}})
    watch()
    ends = {each.run: each.episodes[0].outcome for each in read_records(RUN / "watch")}
    assert ends == {"a": "timeout", "b": "success"}


def test_the_best_is_one_of_its_runs_checkpoints_whether_or_not_its_file_is_left():
    best, _ = save(5, 20), save(6, 0)
    watch()
    before = [(each.run, each.step) for each in make_plan([RUN]).configs]
    best.unlink()
    assert [(each.run, each.step) for each in make_plan([RUN]).configs] == before and len(before) == 2


def test_a_checkpoint_that_goes_while_the_backlog_is_full_is_named():
    save(1, 1)
    file = save(2, 2)
    with (
        pytest.warns(UserWarning, match=r"step=2\.ckpt was deleted"),
        CheckpointQueue(RUN, Path("waiting"), (), 1, 60) as queue,
    ):
        queue.remove(queue.next())
        file.unlink()
        assert queue.next() is None


def test_a_watchers_smaller_evaluations_do_not_hide_those_of_training(tmp_path):
    run = fit(tmp_path)
    watch("--episodes", "1", "--conditions", "in_distribution", run=run)
    assert [len(build_report([folder]).conditions) for folder in (run, run / "watch")] == [3, 1]


def several_runs():
    for version in "01":
        Path(RUN, version).mkdir()
        Path(RUN, version, "events.out.tfevents.1").touch()


def sharded():
    Path(RUN, "a.ckpt").mkdir()
    Path(RUN, "a.ckpt/.metadata").touch()
    Path(RUN, "checkpoints/step=1.ckpt").unlink()


@pytest.mark.parametrize(
    ("prepare", "options", "message"),
    [
        (list, ["--monitor", "rollout/sucess"], "Expected one of: rollout/success,"),
        (list, ["--output", "run"], "a folder of its own"),
        (list, ["--checkpoints", "nowhere"], "no folder nowhere"),
        (list, ["--config", "nowhere.yaml"], "no config file"),
        (list, ["--episodes", "0"], "nothing to evaluate"),
        (lambda: (RUN / "config.yaml").unlink(), [], "no config.yaml in run"),
        (lambda: (watch(), save(2, 1)), ["--episodes", "2"], "watched in another way.*episodes is 2 against 4"),
        (watch, ["--monitor", "rollout/success"], "another way.*monitor is 'rollout/success' against 'rollout/score'"),
        (
            lambda: (watch(), save(2, 1)),
            ["--load", "tests.study.runs.load_counter", "--suite", "tests.study.runs.Watched"],
            "another way.*load is",
        ),
        (several_runs, [], "holds several runs"),
        (sharded, [], "sharded checkpoint.*save_distributed_checkpoint=False"),
    ],
)
def test_mistakes_are_named(prepare, options, message):
    save(1, 20)
    prepare()
    with pytest.raises(SystemExit, match=message):
        watch(*options)


def test_another_process_follows_a_trainer_that_keeps_only_its_latest_checkpoint():
    class Waiting(Counter):
        def on_train_epoch_start(self):
            self.log("epoch_seen", float(self.current_epoch))
            wait_for(lambda: len(json.loads((run / "watch/watch.json").read_text())["weights"]) == self.current_epoch)

        def training_step(self, batch, batch_idx):
            return self.count * (-1 if self.current_epoch < 2 else 2)  # it gets worse

    run, config = Path("logs/version_0"), write_config(callbacks=[callback()])
    with running("-m", "lightning_vla_eval", "watch", run, "--config", config) as watcher:
        assert "not there yet" in watcher.stdout.readline()
        logger = TensorBoardLogger("logs", name="")
        logger.log_metrics({"started": 1.0})
        wait_for((run / "watch/watch.json").exists)
        with pytest.raises(SystemExit, match="Another watcher"):
            watch(run=run)
        make_trainer(ModelCheckpoint(), logger=logger, max_epochs=3).fit(Waiting(), loader(16))
        wait_for(lambda: len(json.loads((run / "watch/watch.json").read_text())["weights"]) == 3)
        watcher.send_signal(signal.SIGINT)
        assert "by rollout/score, from step 8" in watcher.communicate()[0] and watcher.returncode == 0

    assert [step for step, _ in curve("rollout/score", run)] == [4, 8, 12] and curve("epoch_seen", run)
    assert [file.name for file in (run / "checkpoints").iterdir()] == ["epoch=2-step=12.ckpt"]
    module, evaluator = Counter(), VLAEvalCallback(rollouts=slider(episodes=4))
    module.load_state_dict(torch.load(run / "watch/best.ckpt", weights_only=True)["state_dict"])
    make_trainer(evaluator).validate(module, verbose=False)
    assert evaluator.last_evaluation.episodes == read_records(run / "watch")[1].episodes
