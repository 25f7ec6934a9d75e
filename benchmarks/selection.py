"""How much success `select` loses, beside an even split of the episodes and beside taking the last checkpoint.

    python benchmarks/selection.py                       # replays the stored outcomes of real runs
    python benchmarks/selection.py --store RUN TRUTH ...  # first stores them anew; see study.sh

A replay draws the scenes in a new order, without replacement. Regret is the best checkpoint's success minus the
pick's, both on test episodes that no replay sees.
"""

import argparse
from pathlib import Path

import numpy as np

from lightning_vla_eval.analysis import selection_score
from lightning_vla_eval.analysis.selection import successive_halving
from lightning_vla_eval.records import read_records

STORE = Path(__file__).with_name("selection_outcomes.npz")
TARGET = 2.0
BUDGETS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 25, 32, 40, 50, 64, 80, 100, 128, 160, 200, 256, 320, 400)


def store(folders: list[Path]) -> None:
    """For each pair of a run's folder and its ground truth's: each episode's score, and its success, by checkpoint."""
    tables = {}
    for run, truth in zip(folders[::2], folders[1::2], strict=True):
        pools = {(each.run, each.step): each.episodes for each in read_records(run)}
        tested = sorted(read_records(truth), key=lambda each: each.step)
        scores = [[selection_score([one]) for one in pools[each.run, each.step]] for each in tested]
        tables[f"{truth.name}/scores"] = np.float32(scores)
        tables[f"{truth.name}/truth"] = np.array([[e.outcome == "success" for e in each.episodes] for each in tested])
    np.savez_compressed(STORE, **tables)


def running_scores(scores: np.ndarray) -> np.ndarray:
    """``selection_score`` on the first 1, 2, ... scenes."""
    wins, played = np.floor(scores), np.arange(1, scores.shape[1] + 1)
    return (wins.cumsum(axis=1) + (scores - wins).cumsum(axis=1) / played) / played


def regrets(scores: np.ndarray, lost: np.ndarray, replays: int) -> dict[int, np.ndarray]:
    """For each budget, the mean regret of successive halving and of the even split."""
    rng, (count, scenes) = np.random.default_rng(0), scores.shape
    totals = {budget: np.zeros(2) for budget in BUDGETS if budget <= scenes}
    for _ in range(replays):
        running = running_scores(scores[:, rng.permutation(scenes)])
        for budget, total in totals.items():
            raced = successive_halving(
                lambda candidate, first, table=running: table[candidate, first - 1], count, budget, scenes
            )
            # The even split ranks by the same score, with the same rule for ties.
            even = count - 1 - running[::-1, budget - 1].argmax()
            total += lost[[raced[0].candidate, even]]
    return {budget: total / replays for budget, total in totals.items()}


def needed(budgets: list[int], regret: np.ndarray) -> float:
    """The budget from which on the regret stays within the target, interpolated. NaN where it never does."""
    over = np.flatnonzero(regret > TARGET)
    if not len(over):
        return budgets[0]
    last = over[-1]
    if last + 1 == len(budgets):
        return np.nan
    return float(np.interp(TARGET, regret[[last + 1, last]], [budgets[last + 1], budgets[last]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--replays", type=int, default=1000)
    options = parser.parse_args()
    if options.store:
        store(options.store)
    tables = np.load(STORE)
    for name in dict.fromkeys(key.partition("/")[0] for key in tables):
        scores, truth = tables[f"{name}/scores"].astype(float), 100 * tables[f"{name}/truth"].mean(axis=1)
        by_budget = regrets(scores, truth.max() - truth, options.replays)
        raced, even = (len(truth) * needed(list(by_budget), each) for each in np.transpose(list(by_budget.values())))
        print(f"\n{name}: {scores.shape[1]} stored scenes; true success (%)", *truth.round(1))
        print(f"Regret of the last checkpoint: {truth.max() - truth[-1]:.1f} points")
        print(f"Episodes for {TARGET:g} points: halving {raced:.0f}, even split {even:.0f}, ratio {raced / even:.2f}")
        print("episodes halving  even")
        for budget, (one, other) in by_budget.items():
            print(f"{budget * len(truth):8d} {one:6.2f} {other:6.2f}")


if __name__ == "__main__":
    main()
