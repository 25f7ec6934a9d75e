import math
from dataclasses import replace

import numpy as np
import pytest

from lightning_vla_eval.analysis.ranking import rank_checkpoints
from lightning_vla_eval.analysis.trends import parting
from lightning_vla_eval.records import HeldOutDetail, HeldOutScores, RecordWriter
from lightning_vla_eval.report.held_out_tables import ranking_table
from tests.analysis.records import build_report

ROBUST = "robust_action_error"


def record(step, by_episode, counts=None, examples="same"):
    counts = [10] * len(by_episode) if counts is None else [*counts]
    detail = HeldOutDetail(examples, counts, {ROBUST: [*by_episode]})
    scores = {f"val/{ROBUST}": float(np.average(by_episode, weights=counts))}
    return HeldOutScores("run", None, step, 0, scores, by_loader={"": detail})


def test_pairing_separates_what_the_episodes_own_spread_would_hide():
    hardness = np.geomspace(0.1, 10, 8)
    wobble = 1 + 0.01 * np.array([1, -1] * 4)
    ranking = rank_checkpoints([record(1, 1.1 * hardness), record(2, hardness), record(3, hardness * wobble[::-1])])
    assert [each.step for each in ranking.standings] == [2, 3, 1] and len(ranking.shortlist) == 2
    excess = ranking.standings[2].scores[ROBUST]
    assert (excess.low, excess.high) == pytest.approx((0.1, 0.1))


@pytest.mark.parametrize(("episodes", "checkpoints"), [(3, 2), (5, 10), (20, 30)])
def test_the_shortlist_holds_the_truly_best_19_times_in_20_where_all_are_equal(episodes, checkpoints):
    rng, misses = np.random.default_rng(0), 0
    for _ in range(200):
        hardness, counts = rng.lognormal(0, 0.5, episodes), rng.integers(20, 100, episodes)
        records = [record(at, hardness * rng.lognormal(0, 0.1, episodes), counts) for at in range(checkpoints)]
        misses += all(each.step for each in rank_checkpoints(records).shortlist)
    assert misses <= 13


def test_a_diverged_checkpoint_is_last_and_a_tie_goes_to_the_later():
    ranking = rank_checkpoints([record(1, [1, 2]), record(2, [1, 2]), record(3, [math.nan, 1])])
    assert [(each.step, each.is_shortlisted) for each in ranking.standings] == [(2, True), (1, True), (3, False)]
    assert "No checkpoint has a finite" in ranking_table(rank_checkpoints([record(3, [math.nan, 1])]), "a").verdict


def test_other_examples_or_unnamed_episodes_give_no_interval():
    other = rank_checkpoints([record(1, [1, 1.1]), record(2, [3, 3.3], examples="other")])
    assert other.standings[1].scores[ROBUST].low is None and len(other.shortlist) == 2
    bare = rank_checkpoints([HeldOutScores("run", None, step, 0, {f"val/{ROBUST}": step}) for step in (1, 2)])
    assert "Whether that lead is real is unknown" in ranking_table(bare, "ab").verdict


@pytest.mark.parametrize(
    ("energy", "robust", "parts"),
    [
        ([2, 1, 1.1, 1.2], [2, 1, 0.9, 0.8], True),
        ([2, 1, 1.1], [2, 1, 0.9], False),  # one pass may be noise
        ([2, 1, 1.1, 1.2], [2, 1, 1.1, 1.2], False),
        ([2, 1, 0.9, 0.8], [2, 1, 0.9, 0.8], False),
        ([2, 1, 1.01, 1.01], [2, 1, 0.9, 0.8], False),
        ([2, 1, 1.1, 1.2, math.nan], [2, 1, 0.9, 0.8, math.nan], False),
    ],
)
def test_the_curves_part_only_where_they_go_opposite_ways(energy, robust, parts):
    pairs = enumerate(zip(energy, robust, strict=True))
    history = [HeldOutScores("run", None, at, 0, {"val/energy_score": a, f"val/{ROBUST}": b}) for at, (a, b) in pairs]
    assert ("monitor ema/val/robust_action_error," in (parting("ema/val/energy_score", history) or "")) == parts
    assert parting("val/energy_score/other", history) is parting("val/action_mse", history) is None


def test_steps_on_other_held_out_data_are_named_and_not_ranked():
    for step, examples in ((1, "old"), (2, "new"), (3, "new")):
        RecordWriter("run").add(record(step, [9 / step, 10 / step], examples=examples))
    report = build_report(["run"])
    assert [each.step for each in report.curves[0].ranking.standings] == [3, 2] and "Steps 1 are not" in report.notes[
        -1
    ]


def test_files_without_a_step_do_not_stand_in_for_each_other():
    for size in (1, 2):
        RecordWriter("run").add(replace(record(0, [size, size]), checkpoint=f"digest {size}"))
    report = build_report(["run"])
    assert not report.curves and "give no step" in report.notes[-1]
