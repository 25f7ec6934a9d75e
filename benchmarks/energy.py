"""The energy score, as a function and as a class, beside the torch.cdist form and scoringrules with numba."""

import itertools
import math
from statistics import geometric_mean

import scoringrules
import torch
from timing import fastest

from lightning_vla_eval import EnergyScore
from lightning_vla_eval.metrics.functional import energy_score

BATCH = 64


def with_cdist(samples, target):
    draws = samples.shape[1]
    pairs = torch.cdist(samples, samples).sum(dim=(1, 2)) / (2 * draws * (draws - 1))
    return (torch.cdist(samples, target[:, None]).mean(dim=(1, 2)) - pairs).mean()


def with_numba(samples, target):
    return scoringrules.es_ensemble(target.numpy(), samples.numpy(), estimator="fair", backend="numba").mean()


def measure(draws, size):
    samples, target, metric = torch.randn(BATCH, draws, size), torch.randn(BATCH, size), EnergyScore("euclidean")
    cases = {
        "function": lambda: energy_score(samples, target, distance="euclidean"),
        "class": lambda: metric.update(samples, target),
        "cdist": lambda: with_cdist(samples, target),
    }
    # numba takes many seconds on the largest shapes, and its time is linear in the batch.
    rows = max(1, min(BATCH, 10**8 // (draws * draws * size)))
    cases["numba"] = lambda: with_numba(samples[:rows], target[:rows])
    assert math.isclose(cases["function"](), cases["cdist"](), rel_tol=1e-3)
    assert math.isclose(with_cdist(samples[:rows], target[:rows]), cases["numba"](), rel_tol=1e-3)
    seconds = fastest(cases, rounds=3)
    return seconds | {"numba": seconds["numba"] * BATCH / rows}


def main():
    torch.manual_seed(0)
    ratios = {pair: [] for pair in itertools.product(("cdist", "numba"), ("function", "class"))}
    print(f"{'S':>4} {'D':>5} {'ms':>8}", *(f"{theirs}/{ours}".rjust(15) for theirs, ours in ratios))
    for draws, size in itertools.product((4, 8, 16, 64, 256), (14, 112, 350, 1600)):
        seconds = measure(draws, size)
        for theirs, ours in ratios:
            ratios[theirs, ours].append(seconds[theirs] / seconds[ours])
        print(
            f"{draws:4} {size:5} {1e3 * seconds['function']:8.2f}", *(f"{each[-1]:15.2f}" for each in ratios.values())
        )
    for name, summary in (("geometric mean", geometric_mean), ("worst", min)):
        print(f"{name:19}", *(f"{summary(each):15.2f}" for each in ratios.values()))


if __name__ == "__main__":
    main()
