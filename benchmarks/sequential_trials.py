"""Simulates the report's verdict on real trials, looked at after every trial: how often it errs, and what it costs.

    python benchmarks/sequential_trials.py

The fixed design is the usual two-sided test at 5%, with the number of trials that gives 80% power.
"""

from itertools import combinations, product

import numpy as np
from scipy.stats import norm

from lightning_vla_eval.analysis.sequential import boundary, score_terms

STUDIES, TRIALS = 4000, 500
#: How many starts the trials cycle through, and whether the sheet records them. Starts differ in difficulty.
DESIGNS = {
    "a new start for each pair": (TRIALS, True),
    "5 starts in turn": (5, True),
    "shared starts, not recorded": (TRIALS, False),
    "no shared starts": (0, False),
    "no shared starts, 3 trials to 1": (0, False),
}
rng = np.random.default_rng(0)


def outcomes(rates: list[float], starts: int) -> np.ndarray:
    """``(policies, STUDIES, TRIALS)``. Where starts are shared, they explain half of the latent variance."""
    luck = rng.standard_normal((len(rates), STUDIES, TRIALS))
    if starts:
        luck = (luck + rng.standard_normal((STUDIES, starts))[:, np.arange(TRIALS) % starts]) / 2**0.5
    return luck < norm.ppf(rates)[:, None, None]


def running_sums(one: np.ndarray, other: np.ndarray, design: str) -> np.ndarray:
    """The excess, its variance and the weight after each trial of either policy."""
    starts, is_recorded = DESIGNS[design]
    if is_recorded and starts == TRIALS:
        return score_terms(one, 1, other, 1).cumsum(axis=2)
    groups = starts if is_recorded else 1
    # The first policy's trial comes first, and gets a look of its own.
    looks = np.arange(2 * groups, 2 * TRIALS + 1)
    done = (looks + 1) // 2, np.maximum(looks // 6, 1) if design.endswith("to 1") else looks // 2
    total = 0
    for group in range(groups):
        is_in = np.arange(TRIALS) % groups == group
        (a, n), (b, m) = (
            ((side & is_in).cumsum(axis=1)[:, count - 1], is_in.cumsum()[count - 1])
            for side, count in zip((one, other), done, strict=True)
        )
        total = total + score_terms(a, n, b, m)
    return total


def error_rates() -> None:
    print("| Trials | any verdict between equals | the same, looking with a fixed test | interval ever misses |")
    for design, (starts, _) in DESIGNS.items():
        wrong, naive, missed = [], [], []
        for rate in (0.02, 0.1, 0.3, 0.5, 0.8, 0.95):
            excess, variance, _ = running_sums(*outcomes([rate, rate], starts), design)
            wrong.append((abs(excess) > boundary(variance)).any(axis=1).mean())
            naive.append((abs(excess) > 1.96 * variance**0.5).any(axis=1).mean())
        # With 5 starts, the true difference is that on those starts, which varies between studies.
        for rates in ([0.6, 0.5], [0.9, 0.5], [0.98, 0.8], [0.5, 0.02]) if starts != 5 else ():
            excess, variance, weight = running_sums(*outcomes(rates, starts), design)
            missed.append((abs(excess - weight * (rates[0] - rates[1])) > boundary(variance)).any(axis=1).mean())
        print(f"| {design} | {max(wrong):.1%} | {max(naive):.0%} | {f'{max(missed):.1%}' if missed else ''} |")
    for count in (3, 5):
        played, pairs = outcomes([0.5] * count, TRIALS), list(combinations(range(count), 2))
        sums = [running_sums(played[i], played[j], "a new start for each pair") for i, j in pairs]
        wrong = np.any([(abs(excess) > boundary(variance, len(pairs))).any(axis=1) for excess, variance, _ in sums], 0)
        print(f"| {count} checkpoints, a new start for each round | {wrong.mean():.1%} | | |")


def costs() -> None:
    print("\n| Starts | true rates | median trials of each | mean | fixed, planned for 20 points | for the true gap |")
    for design, better in product(("a new start for each pair", "no shared starts"), (0.7, 0.8, 0.9)):

        def fixed(rate: float, design: str = design) -> int:
            excess, variance, _ = running_sums(*outcomes([rate, 0.5], DESIGNS[design][0]), design)
            power = (excess > 1.96 * variance**0.5).mean(axis=0)
            return round((np.argmax(power >= 0.8) + 1) * TRIALS / len(power))

        excess, variance, _ = running_sums(*outcomes([better, 0.5], DESIGNS[design][0]), design)
        is_settled = excess > boundary(variance)
        is_settled[:, -1] = True
        needed = (is_settled.argmax(axis=1) + 1) * TRIALS / is_settled.shape[1]
        cells = (
            design,
            f"{better} and 0.5",
            f"{np.median(needed):.0f}",
            f"{needed.mean():.0f}",
            fixed(0.7),
            fixed(better),
        )
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    error_rates()
    costs()
