from pathlib import Path

import pytest
import torch

from lightning_vla_eval.study import make_plan
from lightning_vla_eval.study.checkpoints import find_checkpoints
from tests.study.runs import callback, save_counter, write_config


class Opens:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def recorded(run, seed, name=None):
    return {f"VLAEvalCallback{ {'name': name}!r}": {"run": run, "training_seed": seed}}


def test_two_runs_in_one_folder_stay_apart_and_a_copy_counts_once():
    save_counter("all/step=5.ckpt", 1, 5, callbacks=recorded("a", 1))
    save_counter("all/last.ckpt", 1, 5, callbacks=recorded("a", 1), epoch=2)
    save_counter("all/step=5-v1.ckpt", 2, 5, callbacks=recorded("b", 0))
    found = find_checkpoints(["all"], None, any_format=False)
    assert [(each.run, each.step, each.training_seed) for each in found] == [("b", 5, 0), ("a", 5, 1)]


def test_other_weights_for_one_run_and_step_are_another_checkpoint():
    paths = [save_counter(f"{count}.ckpt", count, callbacks=recorded("a", 0)) for count in (1, 2)]
    assert len(find_checkpoints(paths, None, any_format=False)) == 2


@pytest.mark.parametrize(
    ("one", "other", "is_one_run"),
    [
        ("r/epoch=0-step=10.ckpt", "r/epoch=11-step=200.ckpt", True),
        ("r/epoch=0-val_loss=0.31.ckpt", "r/last.ckpt", True),
        ("r/best.ckpt", "r/latest.ckpt", True),
        ("r/seed0.ckpt", "r/seed1.ckpt", False),
        ("r/0.ckpt", "r/1.ckpt", False),
        ("r/step=10.ckpt", "r/step=200-v1.ckpt", False),
        ("version_0/checkpoints/step=10.ckpt", "version_1/checkpoints/step=200.ckpt", False),
        ("0/checkpoints/last.ckpt", "1/checkpoints/last.ckpt", False),
    ],
)
def test_without_the_callbacks_record_a_run_is_told_by_its_path(one, other, is_one_run):
    first, second = find_checkpoints([save_counter(one, 1, 10), save_counter(other, 2, 200)], None, any_format=False)
    assert (first.run == second.run) == is_one_run


def test_no_code_in_a_checkpoint_runs():
    with pytest.raises(ValueError, match=r"cannot be read.*--load"):
        make_plan([save_counter("a.ckpt", 1, extra=Opens())], write_config())
    assert not Path("ran").exists()


def test_the_rest_of_a_config_is_never_built():
    others = [{"class_path": "not_installed.Logger"}, callback()]
    config = write_config(callbacks=others, trainer={"devices": 64, "strategy": "deepspeed"}, seed_everything=7)
    plan = make_plan([save_counter("checkpoints/a.ckpt", 1)])
    assert plan.rollouts.suite.name == "slider"
    assert [each.training_seed for each in plan.configs] == [7]
    assert [each.training_seed for each in make_plan(["checkpoints"], config).configs] == [None]


def test_a_callback_is_chosen_by_name():
    config = write_config(callbacks=[callback(name="a"), callback(name="b", rollouts=None)])
    path = save_counter("a.ckpt", 1, callbacks=recorded("first", 0, "a") | recorded("second", 0, "b"))
    plan = make_plan([path], config, name="b")
    assert (plan.name, plan.rollouts, next(iter(plan.configs)).run) == ("b", None, "second")
    with pytest.raises(ValueError, match=r"--name.*\['a', 'b'\]"):
        make_plan([path], config)


def test_runs_whose_configs_ask_for_different_rollouts_are_refused():
    for run, execute in (("a", 1), ("b", 2)):
        save_counter(f"{run}/last.ckpt", 1)
        rollouts = {"suite": "tests.study.runs.Watched", "execute": execute}
        write_config(callbacks=[callback(rollouts=rollouts)], file=f"{run}/config.yaml")
    with pytest.raises(ValueError, match=r"different rollouts: execute is \d against \d"):
        make_plan(["a", "b"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: [", "is not YAML"),
        ("- 1", "is no config"),
        ("model: {width: 3}", "model needs a class_path"),
        ("model: {class_path: no.Such}", r"no\.Such"),
        ("trainer: {}", "names no model"),
    ],
)
def test_a_bad_config_is_named(text, message):
    Path("bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        make_plan([save_counter("a.ckpt", 1)], "bad.yaml")


def test_bad_paths_are_named():
    Path("empty").mkdir()
    Path("torn.ckpt").write_bytes(Path(save_counter("a/b/c.ckpt", 1)).read_bytes()[:200])
    torch.save({"count": torch.zeros(())}, "bare.ckpt")
    expected = {
        "absent": "no checkpoint or folder",
        "empty": "holds no .ckpt",
        "torn.ckpt": "cannot be read",
        "bare.ckpt": "no state_dict",
        "a": "no config.yaml",
    }
    for path, message in expected.items():
        with pytest.raises(ValueError, match=message):
            make_plan([path])
