import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import ndtr

from lightning_vla_eval.analysis.gaps import Contrast, matched_interval
from lightning_vla_eval.study.sweep import CriticalValue, critical_values


def gap(mean, half_width=0.1):
    return Contrast([], mean, mean - half_width, mean + half_width)


def test_each_side_of_the_reference_has_its_own_first_fall():
    gaps = {0.5: gap(-0.4), 2.0: gap(-0.1), 3.0: gap(-0.5), 4.0: gap(0.0), 5.0: gap(-0.9), 2.5: Contrast([])}
    below, above = (list(vars(each).values()) for each in critical_values(1.0, gaps))
    assert below == pytest.approx([0.75, 0.8, 2 / 3, 0.5])
    assert above == pytest.approx([2.25, 2.0, 2.5, 5.0])


def test_a_fall_that_was_not_reached_is_not_extrapolated():
    assert critical_values(0.0, {1.0: gap(-0.05)}) == [CriticalValue(None, None, None, 1.0)]


def test_a_fall_of_exactly_the_drop_counts():
    assert critical_values(0.0, {1.0: gap(0.8 - 1.0)})[0].value == pytest.approx(1.0)


def test_a_drop_in_percent_is_refused():
    with pytest.raises(ValueError, match=r"0\.2 for 20 points"):
        critical_values(0.0, {1.0: gap(-0.5)}, drop=20)


@pytest.mark.parametrize(("seeds", "seed_spread"), [(1, 0.0), (3, 0.0), (3, 0.1), (3, 0.3)])
def test_the_interval_covers_the_true_critical_value(seeds, seed_spread):
    rng, values, covered = np.random.default_rng(0), np.arange(1, 8) / 2, []
    # Success is a normal margin above 0; scene and episode noise add up to a variance of 1.
    truth = brentq(lambda x: ndtr((2 - x) / np.hypot(1, seed_spread)) - ndtr(2 / np.hypot(1, seed_spread)) + 0.2, 0, 4)
    for _ in range(300):
        shared = 2 + seed_spread * rng.standard_normal((seeds, 1)) + 0.6 * rng.standard_normal(100)
        reference, *others = ((shared - x + 0.8 * rng.standard_normal((seeds, 100)) > 0) * 1.0 for x in (0, *values))
        gaps = [
            Contrast([], (wins - reference).mean(), *matched_interval(np.stack([wins, reference]))) for wins in others
        ]
        (found,) = critical_values(0.0, dict(zip(values, gaps, strict=True)))
        covered.append(found.nearest <= truth <= (found.farthest or np.inf))
    assert np.mean(covered) >= 0.93
