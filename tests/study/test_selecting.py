import json
from pathlib import Path

import pytest

from lightning_vla_eval import read_records
from lightning_vla_eval.study import make_plan, select_checkpoint
from tests.study.runs import Watched, save_counter, write_config

COUNTS = (0, 2, 5, 19, 9, 4)


class Small(Watched):
    def split_size(self, split):
        return 3 if split == "selection" else 6


@pytest.fixture
def plan():
    for step, count in enumerate(COUNTS):
        save_counter(f"run/step={step}.ckpt", count, step)
    return make_plan(["run"], write_config()).playing(conditions=[])


def raced_scenes():
    lines = [line for file in Path("out/race/progress").iterdir() for line in file.read_text().splitlines()[1:]]
    return [(record["episode"], record["scene"]) for record in map(json.loads, lines)]


def test_the_best_wins_within_the_budget_and_is_confirmed_on_other_scenes(plan):
    selection = select_checkpoint(plan, "out", budget=8)
    (confirmed,) = read_records("out")

    assert selection.winner.step == confirmed.step == 3
    assert len(raced_scenes()) == sum(each.episodes for each in selection.entrants) <= 8 * len(COUNTS)
    assert selection.entrants[-1].episodes < selection.entrants[0].episodes
    assert len(set(raced_scenes())) == selection.entrants[0].episodes  # all met the same scenes
    assert {scene for _, scene in raced_scenes()}.isdisjoint(episode.scene for episode in confirmed.episodes)
    assert (confirmed.protocol["split"], selection.confirmation[0].trials) == ("test", 6)
    assert json.loads(Path("out/selection.json").read_text())["winner"].endswith("run/step=3.ckpt")


def test_a_stopped_race_goes_on_to_the_same_result(plan):
    whole = select_checkpoint(plan, "whole", budget=8)
    Watched.started.clear()
    Watched.patience = 25
    with pytest.raises(KeyboardInterrupt):
        select_checkpoint(plan, "out", budget=8)
    kept, Watched.patience = len(raced_scenes()), None
    Watched.started.clear()

    assert select_checkpoint(plan, "out", budget=8) == whole
    traced = 3 * (len(COUNTS) + 1)
    assert kept > 0 and len(Watched.started) == sum(each.episodes for each in whole.entrants) - kept + 6 + traced


def test_a_small_split_caps_the_race(plan):
    selection = select_checkpoint(plan.playing(suite=Small()), "out", budget=50)
    assert {each.episodes for each in selection.entrants} == {3}
    assert selection.winner.step == 3


def test_one_checkpoint_is_only_confirmed():
    selection = select_checkpoint(make_plan([save_counter("a.ckpt", 19)], write_config()), "out")
    assert (selection.entrants[0].episodes, selection.confirmation[0].rate) == (0, 1.0)
