"""Repeated scenes give the intervals and tests of the distinct ones."""

from dataclasses import astuple, replace

import numpy as np
import pytest
from scipy.stats import binomtest

from lightning_vla_eval.analysis import SuccessCounts, factored_rows, wilson_interval
from lightning_vla_eval.analysis.cautions import episode_cautions
from lightning_vla_eval.analysis.gaps import contrasts
from lightning_vla_eval.analysis.success import by_condition, count_successes
from lightning_vla_eval.analysis.summary import breakdown, summarise
from lightning_vla_eval.report.factored_table import markdown_table
from lightning_vla_eval.report.tables import result_tables
from tests.analysis.records import build_report, episodes, write


def repeated(played, times):
    return [replace(each, episode=each.episode + 1000 * turn) for turn in range(times) for each in played]


def table(seeds):
    rows = [row for seed, played in enumerate(seeds) for row in count_successes(played, seed)]
    return by_condition(rows, "in_distribution")


def figures(seeds):
    reference, dim = summarise(table(seeds))
    rows = [*reference.seeds, *dim.seeds, *breakdown(reference.seeds, "task")[0].seeds]
    by_seed, *overall = astuple(dim.contrast)
    return [
        *(x for row in rows for x in (row.rate, row.low, row.high)),
        *overall,
        *(x for seed in by_seed for x in seed),
    ]


@pytest.mark.parametrize("seed", range(12))
def test_playing_each_scene_many_times_changes_no_figure(seed):
    rng = np.random.default_rng(seed)
    scenes, times = [1, 2, 5, 30][seed % 4], int(rng.integers(2, 21))

    def draw(rate):
        return "".join(rng.choice(["1", "0"], scenes, p=[rate, 1 - rate]))

    seeds = [episodes({"in_distribution": draw(0.8), "dim": draw(0.3)}) for _ in range(1 + seed % 3)]
    assert figures([repeated(played, times) for played in seeds]) == pytest.approx(figures(seeds))
    assert episode_cautions(seeds[0]) == []
    (caution,) = episode_cautions(repeated(seeds[0], times))
    assert f"the {scenes * times} episodes of in_distribution start from {scenes} distinct" in caution


def test_distinct_scenes_have_the_plain_wilson_interval_to_the_last_bit():
    for successes, trials in [(0, 1), (1, 1), (3, 7), (0, 50), (49, 50), (500, 500), (123, 2000)]:
        (row,) = factored_rows(episodes({"in_distribution": "1" * successes + "0" * (trials - successes)}))
        expected = tuple(binomtest(successes, trials).proportion_ci(method="wilson"))
        assert (row.low, row.high) == wilson_interval(successes, trials) == pytest.approx(expected, abs=1e-15)


@pytest.mark.parametrize(
    "differ", [lambda n: {"scene": ""}, lambda n: {"instruction": f"push {n}"}, lambda n: {"task": f"push {n}"}]
)
def test_another_task_or_instruction_or_no_fingerprint_is_another_scene(differ):
    same = repeated(episodes({"in_distribution": "1"}), 10)
    assert factored_rows(same)[0].effective_trials == 1
    assert factored_rows([replace(each, **differ(each.episode)) for each in same])[0].effective_trials == 10


def test_a_condition_that_pins_the_start_limits_its_gap():
    played = episodes({"in_distribution": "1" * 40, "dim": "0" * 40})
    pinned = [replace(each, scene="one") if each.condition == "dim" else each for each in played]
    reference, dim = summarise(table([pinned]))
    assert (dim.contrast.low, dim.contrast.high, dim.contrast.seeds[0].p) == (-1, 1, 1)
    (against_counts,) = contrasts([(dim.seeds, [replace(reference.seeds[0], played=None)])])
    assert against_counts.high > 0


@pytest.mark.parametrize("times", [1, 3])
def test_captions_say_where_scenes_repeat_and_a_seed_s_name_heads_its_column(times):
    write("run", repeated(episodes({"in_distribution": "1110", "dim": "1000"}), times), seed=None, run="run 1")
    rates, _, tests = result_tables(build_report(["run"]))
    assert ["repeat" in each.caption for each in (rates, tests)] == [times > 1] * 2
    assert rates.header[-1] == "run 1"


def test_a_gap_that_rounds_to_zero_has_no_minus_sign():
    assert "-0.00" not in markdown_table([SuccessCounts("dim", "lighting", 0, 999, 1000, gap=-0.001)])
    write("run", {"in_distribution": "1" * 3000, "dim": "0" + "1" * 2999})
    assert result_tables(build_report(["run"]))[1].rows[0][2:] == ["0.000", "0.00 to 0.00", "0.00"]
