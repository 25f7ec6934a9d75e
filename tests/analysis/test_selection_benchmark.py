from importlib import import_module

import numpy as np
import pytest

from tests.toys import ROOT


@pytest.fixture
def regret(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks" / "held_out_selection")
    return import_module("regret")


def test_the_best_of_equal_checkpoints_does_not_read_too_high(regret):
    outcomes = np.random.default_rng(0).random((20, 10, 200)) < 0.5
    naive = 100 * np.mean(outcomes.mean(axis=2).max(axis=1) - outcomes.mean(axis=(1, 2)))
    assert naive > 4 and abs(np.mean([regret.regrets(run).mean() for run in outcomes])) < 1


def test_the_docs_give_the_stored_results(regret):
    lost = regret.by_criterion("test")[0][regret.OURS]
    headline = f"lost **{lost.mean():.1f} points** of success on average, and {lost.max():.1f} at worst"
    assert headline in (ROOT / "docs" / "selection.md").read_text()
