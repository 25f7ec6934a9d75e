import numpy as np
import pytest

from lightning_vla_eval.analysis.selection import successive_halving


@pytest.mark.parametrize("seed", range(30))
def test_the_budget_holds_and_without_noise_the_best_wins(seed):
    rng = np.random.default_rng(seed)
    count, each, most = (int(rng.integers(2, high)) for high in (40, 30, 60))
    rates = rng.random(count)
    standings = successive_halving(lambda candidate, _: rates[candidate], count, each - 1, most)

    assert standings[0].candidate == rates.argmax()
    assert sorted(entry.candidate for entry in standings) == list(range(count))
    scenes = [entry.scenes for entry in standings]
    assert scenes == sorted(scenes, reverse=True) and min(scenes) >= 1 and max(scenes) <= most
    assert sum(scenes) <= count * (each - 1)


def test_a_tie_goes_to_the_later_candidate():
    assert successive_halving(lambda *_: 1.0, 7, 10)[0].candidate == 6


def test_racing_loses_less_than_an_even_split_of_the_same_episodes():
    rng, regrets = np.random.default_rng(0), []
    for _ in range(300):
        rates = rng.permutation(np.linspace(0.9, 0.4, 16))
        totals = (rng.random((16, 200)) < rates[:, None]).cumsum(axis=1)
        winner = successive_halving(lambda candidate, scenes, totals=totals: totals[candidate, scenes - 1], 16, 25)[
            0
        ].candidate
        regrets.append(0.9 - rates[[winner, totals[:, 24].argmax()]])
    raced, even = np.mean(regrets, axis=0)
    assert raced < 0.8 * even


def test_a_budget_of_nothing_is_refused():
    with pytest.raises(ValueError, match="at least 1"):
        successive_halving(lambda *_: 0.0, 4, 0)
