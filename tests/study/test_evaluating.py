import csv
from dataclasses import replace
from pathlib import Path

import pytest
import pytorch_lightning
import torch

from lightning_vla_eval import read_records
from lightning_vla_eval.records import read_scores
from lightning_vla_eval.study import evaluate_checkpoints, make_plan
from tests.slider import Slider
from tests.study.runs import Watched, callback, fit, load_counter, load_speed, save_counter, write_config
from tests.toys import FlowMixin, held_out


def counter_plan(*paths, **changes):
    return make_plan(paths or [save_counter("run/step=1.ckpt", 8)], write_config()).playing(**changes)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true"])
def test_the_numbers_are_the_callbacks_own_with_every_hook_and_each_seeds_split(tmp_path, precision):
    runs = [fit(tmp_path, seed, precision=precision) for seed in (3, 4)]
    results = evaluate_checkpoints(make_plan(runs).playing(split="validation", episodes=4), "out")

    assert [(each.checkpoint.training_seed, each.checkpoint.step) for each in results] == [
        (3, 4),
        (3, 8),
        (4, 4),
        (4, 8),
    ]
    assert read_records("out") == [evaluation for run in runs for evaluation in read_records(run)]
    logged = [row for run in runs for row in csv.DictReader((run / "metrics.csv").read_text().splitlines())]
    for result, row in zip(results, logged, strict=True):
        assert {"val/energy_score", "val/velocity_loss", "val/action_mse"} <= result.scores.keys()
        assert result.scores == pytest.approx({key: float(row[key]) for key in result.scores}, rel=1e-6)
    assert sorted(str(record.scores) for record in read_scores("out")) == sorted(str(each.scores) for each in results)


def test_the_default_is_every_condition_on_the_test_split_whatever_training_played():
    rollouts = {"suite": "tests.study.runs.Watched", "workers": 0, "episodes": 2, "conditions": ["same"], "execute": 3}
    config = write_config(callbacks=[callback(rollouts=rollouts | {"split": "validation"})])
    (result,) = evaluate_checkpoints(make_plan([save_counter("a.ckpt", 8)], config), "out")

    assert [result.evaluation.protocol[key] for key in ("split", "episodes", "execute")] == ["test", 6, 3]
    assert len(result.evaluation.episodes) == 18
    assert list(Path("out/clips").rglob("slow-*.gif"))


def test_a_stopped_evaluation_goes_on_from_its_last_episode():
    plan = counter_plan(save_counter("run/step=1.ckpt", 8, 1), save_counter("run/step=2.ckpt", 20, 2), episodes=10)
    whole = evaluate_checkpoints(plan, "whole")
    Watched.patience = len(Watched.started) + 50
    with pytest.raises(KeyboardInterrupt):
        evaluate_checkpoints(plan, "out")
    assert len(read_records("out")) == 1
    with max(Path("out/progress").iterdir(), key=lambda file: file.stat().st_mtime_ns).open("a") as file:
        file.write('{"suite": "sli')
    Watched.patience = None
    resumed = evaluate_checkpoints(plan, "out")

    assert resumed[0].reused == 30 and 0 < resumed[1].reused < 30
    assert read_records("out") == [each.evaluation for each in whole]
    Watched.started.clear()
    assert [each.evaluation for each in evaluate_checkpoints(plan, "out")] == read_records("whole")
    assert len(Watched.started) == 2 * 3  # the traces


def test_more_episodes_play_only_the_new_ones():
    evaluate_checkpoints(counter_plan(episodes=3), "out")
    (more,) = evaluate_checkpoints(counter_plan(episodes=5), "out")
    (fresh,) = evaluate_checkpoints(counter_plan(episodes=5), "fresh")
    assert more.reused == 9
    assert read_records("out")[-1] == fresh.evaluation


def test_episodes_whose_simulator_broke_are_played_again():
    Path("armed").touch()
    plan = counter_plan(suite=Slider("raise", victims=[("slow", 1)], armed=Path("armed").resolve()))
    with pytest.warns(UserWarning, match="simulator broke"):
        evaluate_checkpoints(plan, "out")
    Path("armed").unlink()
    (again,) = evaluate_checkpoints(plan, "out")
    assert again.reused == 17
    assert all(episode.outcome != "error" for episode in read_records("out")[0].episodes)


@pytest.mark.parametrize(
    "other",
    [
        lambda: counter_plan(save_counter("run/step=1.ckpt", 9)),
        lambda: counter_plan(split="validation"),
        lambda: counter_plan(execute=1),
        lambda: counter_plan(conditions=["slow"]),
        lambda: counter_plan(suite=Watched(max_steps=5)),
        lambda: replace(counter_plan(), load=load_counter),
    ],
)
def test_results_of_other_weights_or_another_protocol_are_neither_reused_nor_lost(other):
    plan = counter_plan()
    (first,) = evaluate_checkpoints(plan, "out")
    (second,) = evaluate_checkpoints(other(), "out")
    assert second.reused == 0 and second.evaluation in read_records("out")
    assert read_records("out")[0] == first.evaluation
    assert other().default_folder("evaluate") != plan.default_folder("evaluate")
    assert plan.playing(workers=3, episodes=9).default_folder("evaluate") == plan.default_folder("evaluate")


def test_a_training_runs_records_are_never_replaced(tmp_path):
    run = fit(tmp_path)
    with pytest.raises(ValueError, match="made elsewhere"):
        evaluate_checkpoints(make_plan([run]), run)


def test_a_false_start_does_not_claim_the_folder():
    path = save_counter("a.ckpt", 8)
    with pytest.raises(ValueError, match=r"a\.ckpt does not fit the config's model"):
        evaluate_checkpoints(make_plan([path], write_config("tests.toys.Flow")), "out")
    assert evaluate_checkpoints(make_plan([path], write_config()), "out")[0].evaluation


def test_a_loading_function_may_give_a_policy_from_a_folder():
    folders = {"seed_7/000100/model": 0.0, "seed_7/000200/model": 1.0}
    for folder, speed in folders.items():
        Path(folder).mkdir(parents=True)
        Path(folder, "speed.txt").write_text(str(speed))
    plan = make_plan(folders, load=load_speed, suite=Watched()).playing(workers=0, conditions=[])
    still, fast = (each.evaluation for each in evaluate_checkpoints(plan, "out"))

    assert (still.step, fast.step, still.training_seed, still.run) == (100, 200, 7, fast.run)
    assert [{episode.outcome for episode in each.episodes} for each in (still, fast)] == [{"timeout"}, {"success"}]


def test_a_config_that_contradicts_the_checkpoint_is_pointed_out(tmp_path):
    run = fit(tmp_path)
    Path("other.yaml").write_text((run / "config.yaml").read_text().replace("gain: 2.0", "gain: 5e-1"))
    with pytest.warns(UserWarning, match=r"trained with gain=2\.0, but is scored with the config's 0\.5"):
        evaluate_checkpoints(replace(make_plan([run], "other.yaml"), rollouts=None), "out")


def test_a_loading_function_may_give_a_module_of_the_older_namespace():
    class Older(FlowMixin, pytorch_lightning.LightningModule):
        def val_dataloader(self):
            return held_out()

    plan = make_plan([save_counter("a.ckpt", 1)], load=lambda _: Older())
    assert evaluate_checkpoints(plan, "out")[0].scores["val/energy_score"] > 0


def test_the_global_generators_are_left_alone():
    plan, before = counter_plan(), torch.get_rng_state()
    evaluate_checkpoints(plan, "out")
    assert torch.equal(torch.get_rng_state(), before)
