"""A result belongs to the bytes, the code and the simulator that made it."""

import importlib
import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from lightning_vla_eval import SamplerPolicy, read_records
from lightning_vla_eval.cli.main import main
from lightning_vla_eval.study import evaluate_checkpoints, make_plan, select_checkpoint
from tests.analysis.records import build_report
from tests.slider import SliderEnvironment
from tests.study.runs import Watched, load_counter, save_counter, write_config
from tests.toys import CHUNK, constant_policy


def plan_for(load, suite=None):
    Path("weights.bin").touch()
    return make_plan(["weights.bin"], load=load, suite=suite or Watched()).playing(workers=0, conditions=[])


def evaluated(plan, output="out"):
    (scored,) = evaluate_checkpoints(plan, output)
    assert scored.evaluation == evaluate_checkpoints(plan, f"fresh/{len([*Path().glob('fresh/*')])}")[0].evaluation
    return scored


def by_state(speed_of):
    return SamplerPolicy(lambda seen: speed_of(seen["observation.state"])[:, None, None].expand(-1, *CHUNK))


def test_a_policy_that_changes_late_in_an_episode_and_in_no_source_file_is_played_anew():
    def load(_):
        late = float(Path("speed.txt").read_text())
        return by_state(lambda state: torch.where(state[:, 2] < 4, 0.0, late))

    Path("speed.txt").write_text("0")
    assert [evaluated(plan_for(load)).reused for _ in range(2)] == [0, 6]
    Path("speed.txt").write_text("1")
    assert evaluated(plan_for(load)).outdated == "the policy acts otherwise now"
    assert build_report(["out"]).conditions[0].mean > 0 and len(read_records("out", replaced=True)) == 2
    Path("speed.txt").write_text("0")
    assert evaluated(plan_for(load)).reused == 6 and build_report(["out"]).conditions[0].mean == 0


def test_a_simulator_with_another_test_of_success_is_played_anew(monkeypatch):
    plan, step = plan_for(lambda _: constant_policy(0.2)), SliderEnvironment.step
    evaluated(plan)
    monkeypatch.setattr(
        SliderEnvironment, "step", lambda env, action: step(env, action) or (env.steps > 8 and "success") or None
    )
    assert evaluated(plan).outdated == "the simulator behaves otherwise now"


def test_an_imported_file_that_changes_only_an_untraced_episode_voids_the_results(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "imported_head", raising=False)
    Path("imported_head.py").write_text("LUCKY = -1\n")
    head = importlib.import_module("imported_head")
    plan = plan_for(lambda _: by_state(lambda state: (state[:, 1] == head.LUCKY).float()))
    evaluated(plan)
    Path("imported_head.py").write_text("LUCKY = 5\n")
    importlib.reload(head)
    assert evaluated(plan).outdated.endswith("imported_head.py has been edited")


def test_an_edit_that_is_undone_brings_back_the_earlier_result():
    plan = plan_for(lambda _: constant_policy(float(Path("speed.txt").read_text())))
    for speed, episodes in (("1", 6), ("0", 3), ("1", 6)):
        Path("speed.txt").write_text(speed)
        evaluate_checkpoints(plan.playing(episodes=episodes), "out")
    assert build_report(["out"]).conditions[0].mean == 1


class ImportsLate(Watched):
    def make_env(self):
        importlib.import_module("imported_in_a_worker")
        return super().make_env()


def test_a_file_that_only_workers_import_voids_the_results(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    plan = plan_for(lambda _: constant_policy(1), ImportsLate()).playing(workers=1)
    for source in ("GOAL = 1\n", "GOAL = 10\n"):
        Path("imported_in_a_worker.py").write_text(source)
        (scored,) = evaluate_checkpoints(plan, "out")
    assert scored.outdated.endswith("imported_in_a_worker.py has been edited")


def test_other_arguments_that_change_only_an_untraced_episode_void_the_results():
    def load(_, lucky):
        return by_state(lambda state: (state[:, 1] == lucky).float())

    assert [evaluated(plan_for(partial(load, lucky=lucky))).reused for lucky in (-1, 5, 5)] == [0, 0, 6]


def test_a_policy_with_noise_of_its_own_resumes():
    plan = plan_for(lambda _: by_state(lambda state: torch.rand(len(state)))).playing(episodes=20)
    Watched.patience = 18
    with pytest.raises(KeyboardInterrupt):
        evaluate_checkpoints(plan, "out")
    Watched.patience = None
    assert 0 < evaluate_checkpoints(plan, "out")[0].reused < 20


def test_a_checkpoint_that_is_overwritten_meanwhile_is_scored_under_its_own_step():
    plan = make_plan([save_counter("run/latest.ckpt", 0, step=1)], write_config())
    save_counter("run/latest.ckpt", 20, step=2)
    with pytest.warns(UserWarning, match="overwritten since it held step 1"):
        (scored,) = evaluate_checkpoints(plan, "out")
    assert (scored.evaluation.step, scored.result.metrics["rollout/success"]) == (2, 1)


def test_a_checkpoint_that_is_overwritten_while_it_is_loaded_gets_no_other_steps_score():
    def load(path):
        if torch.load(path, weights_only=True)["global_step"] == 1:
            save_counter(path, 20, step=2)
        return load_counter(path)

    with pytest.warns(UserWarning, match="overwritten"):
        evaluate_checkpoints(make_plan([save_counter("a.ckpt", 0, step=1)], write_config(), load=load), "out")
    assert [each.step for each in read_records("out")] == [2]


def test_select_goes_on_without_a_checkpoint_that_has_changed():
    paths = [save_counter(f"run/step={step}.ckpt", count, step) for step, count in enumerate((20, 9, 0))]
    plan = make_plan(paths, write_config())
    Path(paths[0]).unlink()
    with pytest.warns(UserWarning, match="has been deleted"):
        assert select_checkpoint(plan, "out", budget=4).winner.step == 1


def test_each_command_prints_what_was_asked_for_and_loses_nothing(capsys):
    early, late = save_counter("run/step=1.ckpt", 0, 1), save_counter("run/step=2.ckpt", 20, 2)
    write_config(file="run/config.yaml")
    main(["evaluate", late, "--output", "out"])
    main(["evaluate", late, "--output", "out", "--episodes", "1"])
    assert build_report(["out"]).conditions[0].seeds[0].trials == 6
    capsys.readouterr()
    main(["evaluate", early, "--output", "out"])
    assert "out; step 1;" in capsys.readouterr().out
    assert [len(each.episodes) for each in read_records("out")] == [18, 3, 18]


def test_a_second_selection_is_the_one_reported_and_the_first_is_kept():
    paths = [save_counter(f"run/step={step}.ckpt", count, step) for step, count in enumerate((1, 15, 20))]
    for count in (3, 2):
        select_checkpoint(make_plan(paths[:count], write_config()), "out", budget=4)
    winners = [json.loads(Path("out", name).read_text())["winner"] for name in ("selection.1.json", "selection.json")]
    assert [Path(each).name for each in winners] == ["step=2.ckpt", "step=1.ckpt"]
    assert [*build_report(["out"]).source.steps.values()] == [1]


def test_where_nothing_succeeds_no_winner_is_named(capsys):
    paths = [save_counter(f"run/step={step}.ckpt", -step, step) for step in (1, 2)]
    with pytest.warns(UserWarning, match="Nothing separates"):
        main(["select", *paths, "--config", write_config(), "--budget", "4", "--output", "out"])
    printed = capsys.readouterr().out
    assert "Nothing separates" in printed and "Best checkpoint" not in printed
    assert json.loads(Path("out/selection.json").read_text())["winner"] is None


@pytest.mark.filterwarnings("ignore:Scenes repeat")
def test_test_scenes_that_chose_the_winner_are_named(capsys, monkeypatch):
    reset = SliderEnvironment.reset

    def from_two_starts(env, scene, condition):
        return reset(env, type(scene)(0, "test", scene.task, scene.episode % 2), condition)

    monkeypatch.setattr(SliderEnvironment, "reset", from_two_starts)
    paths = [save_counter(f"run/step={step}.ckpt", 10 * step, step) for step in (1, 2)]
    main(["select", *paths, "--config", write_config(), "--budget", "4", "--output", "out"])
    printed = capsys.readouterr().out
    assert "2 of the 2 test scenes were also played" in printed and "the rate to report" not in printed
    main(["report", "out", "--output", "table.csv"])
    first, again = build_report(["out"]), build_report(["table.csv"])
    assert any("test scenes were also played" in note for note in first.notes)
    assert again.conditions[0].seeds[0].low == first.conditions[0].seeds[0].low < 0.4
