import itertools

import numpy as np
import pytest
from scipy.stats import binomtest

from benchmarks.report_coverage import Study, coverage
from lightning_vla_eval.analysis.curves import agreement
from lightning_vla_eval.analysis.gaps import counted_interval, detectable_gap, matched_interval, mcnemar
from lightning_vla_eval.analysis.summary import compare, summarise
from tests.analysis.records import USUAL, results


@pytest.mark.parametrize(
    "study",
    [
        Study(3, 100, (0.8, 0.5), seed_spread=0.0, scene_spread=2.0),
        Study(3, 100, (0.5, 0.5), seed_spread=0.3, scene_spread=2.0),
        Study(3, 100, (0.99, 0.9), seed_spread=0.6, scene_spread=0.0),
        Study(3, 100, (0.999, 0.99), seed_spread=0.0, scene_spread=2.0),
        Study(1, 100, (0.95, 0.2), seed_spread=0.0, scene_spread=0.0),
    ],
)
def test_gap_intervals_cover_without_being_vacuous(study):
    found = coverage(study, repeats=600)
    assert min(found["records"], found["counts"]) >= 0.93
    assert max(found["records half-width"], found["counts half-width"]) < 0.35


def test_the_simulation_has_the_rates_that_it_claims():
    outcomes = Study(3, 20, (0.95, 0.6), 0.6, 2.0).outcomes(2000, np.random.default_rng(0))
    assert outcomes.mean(axis=(0, 2, 3)) == pytest.approx([0.95, 0.6], abs=0.01)


def test_an_interval_holds_its_gap_and_flips_with_the_sides():
    generator = np.random.default_rng(0)
    for _ in range(100):
        seeds, count = generator.integers(1, 5), generator.integers(1, 40)
        wins = (generator.random((2, seeds, count)) < generator.choice([0, 0.3, 0.9, 1], (2, 1, 1))).astype(float)
        sizes = np.full((2, seeds), count)
        for interval in (matched_interval, lambda each, sizes=sizes: counted_interval(each.sum(axis=2), sizes)):
            low, high = interval(wins)
            assert -1 <= low <= (wins[0] - wins[1]).mean() <= high <= 1
            assert low < high
            assert interval(wins[::-1]) == pytest.approx((-high, -low))


def test_matching_episodes_tightens_the_interval():
    wins = np.broadcast_to(np.arange(100) < np.array([45, 50])[:, None, None], (2, 3, 100)).astype(float)
    assert np.ptp(matched_interval(wins)) < np.ptp(counted_interval(wins.sum(axis=2), np.full((2, 3), 100))) / 2


def test_mcnemar_is_the_exact_binomial_test():
    for lost, gained in itertools.product((0, 1, 7, 30), (1, 7, 12)):
        assert mcnemar(lost, gained) == pytest.approx(binomtest(lost, lost + gained).pvalue)
    assert mcnemar(0, 0) == 1


@pytest.mark.parametrize(("count", "tests", "flips"), [(100, 10, 0.0), (100, 1, 0.05), (400, 10, 0.1)])
def test_the_detectable_gap_is_found_four_times_in_five(count, tests, flips):
    gap = detectable_gap(count, tests, flips)
    draws = np.random.default_rng(0).multinomial(count, [flips + gap, flips, 1 - 2 * flips - gap], 1500)
    assert np.mean([mcnemar(lost, gained) < 0.05 / tests for lost, gained, _ in draws]) == pytest.approx(0.8, abs=0.03)


def test_five_episodes_can_detect_nothing():
    assert detectable_gap(5) is None


def test_each_seed_is_tested_apart_and_corrected_for_the_conditions():
    first = {"in_distribution": "1" * 10, "a": "0" * 8 + "11", "b": "t" * 3 + "0" + "1" * 6}
    second = {"in_distribution": "0" + "1" * 9, "a": "1" * 10, "b": "0" + "1" * 9}
    _, a, b = summarise(results(first, second))
    assert [(seed.lost, seed.gained, seed.gap) for seed in a.contrast.seeds] == [(8, 0, -0.8), (0, 1, 0.1)]
    assert a.contrast.gap == pytest.approx(-0.35)
    assert [row.contrast.seeds[0].p_holm for row in (a, b)] == pytest.approx([2 * 2 / 2**8, 2 / 2**4])
    assert b.timeout_share == 3 / 5


def test_a_seed_with_errors_alone_does_not_drop_out_of_the_mean_unseen():
    _, dim = summarise(results(USUAL, USUAL | {"dim": "eeee"}))
    assert (dim.mean, dim.contrast.gap, dim.seeds[0].rate, dim.seeds[1].errors) == (None, None, 0.25, 4)


def test_a_comparison_pairs_the_episodes_that_both_runs_played():
    [row] = compare(results({"in_distribution": "110e"}), results({"in_distribution": "001111", "dim": "000000"}))
    [seed] = row.contrast.seeds
    assert (seed.pairs, seed.gained, seed.lost, seed.gap) == (3, 2, 1, 1 / 3)


@pytest.mark.parametrize(
    ("baseline", "cause"),
    [
        (results(USUAL, USUAL), "seeds do not match"),
        (results(USUAL, scene="other"), "different scenes"),
        (results(USUAL, task="pull"), "different tasks"),
    ],
)
def test_a_comparison_refuses_what_is_not_matched(baseline, cause):
    with pytest.raises(ValueError, match=cause):
        compare(results(USUAL), baseline)


def test_a_metric_that_mirrors_success_agrees_fully_and_its_opposite_not_at_all():
    success = np.random.default_rng(0).random(12)
    faithful, perverse = agreement(-success, success), agreement(success, success)
    assert (faithful.rank_correlation, faithful.rank_violation, faithful.success_lost) == pytest.approx((1, 0, 0))
    assert (perverse.rank_correlation, perverse.success_lost) == pytest.approx((-1, np.ptp(success)))
    assert perverse.rank_violation == pytest.approx(np.maximum(success - success.min(), success.max() - success).mean())


def test_a_diverged_checkpoint_ranks_last_and_constant_success_has_no_correlation():
    assert agreement([np.nan, 2, 1], [0, 0.5, 1]).rank_correlation == pytest.approx(1)
    assert agreement([3, 2, 1], [1, 1, 1]).rank_correlation is None
