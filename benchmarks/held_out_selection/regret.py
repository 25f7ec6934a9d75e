"""Prints the tables of docs/selection.md from the stored results, and draws its picture.

python benchmarks/held_out_selection/regret.py [development]
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from lightning_vla_eval.report.figures import COLOURS
from runs import CHECKPOINTS, HALVES, RESULTS, RUNS

OURS, LAST = "val/robust_action_error", "taking the last"
PICTURE = Path(__file__).parents[2] / "docs" / "images" / "selection.png"
KINDS = {"diverging": "diverge late", "averaging": "average their modes"}
DRAWN = {
    OURS: "robust action error",
    "val/energy_score": "energy score",
    "coverage-reliability balance": "coverage-reliability balance",
    "geometric mean": "geometric mean of the error",
    "val/action_mse": "action MSE",
    LAST: LAST,
}


def regrets(outcomes: np.ndarray) -> np.ndarray:
    """Each checkpoint's regret in points. One half of the scenes names the best, and the other measures both.

    It is the mean over 1,000 random halvings, and can be below 0.
    """
    rng, scenes, total = np.random.default_rng(0), outcomes.shape[1], 0
    for _ in range(1000):
        naming, measuring = (outcomes[:, half].mean(axis=1) for half in np.split(rng.permutation(scenes), 2))
        total = total + measuring[naming == naming.max()].mean() - measuring
    return total / 10


def by_criterion(half: str) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each criterion's regret in each run, or NaN where it has no value; and the shortlists' sizes."""
    results, rows, sizes = np.load(RESULTS), [], []
    for run in (run for run in RUNS if run.half == half):
        scores, lost = results[f"{run.name}/scores"], regrets(results[f"{run.name}/outcomes"])
        names = [name for name in scores.dtype.names if name != "shortlist"]
        row = {name: np.nan if np.isnan(scores[name]).all() else lost[np.nanargmin(scores[name])] for name in names}
        rows.append(row | {LAST: lost[-1], "a checkpoint at random": lost.mean()})
        rows[-1]["the best of the shortlist"] = best_of(results[f"{run.name}/outcomes"], scores["shortlist"])
        sizes.append(scores["shortlist"].sum())
        print(f"{run.name:52} ours {row[OURS]:5.1f}, the last {lost[-1]:5.1f}", file=sys.stderr)
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}, np.array(sizes)


def best_of(outcomes: np.ndarray, shortlist: np.ndarray) -> float:
    """The regret where the naming half's trials choose within the shortlist."""
    return (regrets(outcomes)[shortlist] - regrets(outcomes[shortlist])).mean()


def interval(values: np.ndarray) -> np.ndarray:
    """A 95% percentile bootstrap interval of the mean over runs."""
    return np.quantile(np.random.default_rng(0).choice(values, (10_000, len(values))).mean(axis=1), [0.025, 0.975])


def print_table(found: dict[str, np.ndarray]) -> None:
    print("| Picked by | Mean regret | Worst | Minus ours |\n|:--|--:|--:|--:|")
    for name in sorted(found, key=lambda name: np.nanmean(found[name])):
        kept = ~np.isnan(found[name])
        own, lead = found[name][kept], (found[name] - found[OURS])[kept]
        cells = [f"{each.mean():.1f} ({' to '.join(map('{:.1f}'.format, interval(each)))})" for each in (own, lead)]
        runs = "" if kept.all() else f", in {kept.sum()} runs"
        print(f"| {name}{runs} | {cells[0]} | {own.max():.0f} | {cells[1] * (name != OURS)} |")


def print_by_kind(found: dict[str, np.ndarray], half: str) -> None:
    """The mean regret apart for the runs that go wrong late, and the others."""
    kinds = np.array(
        [KINDS.get(run.schedule, f"{run.demonstrations} demonstrations") for run in RUNS if run.half == half]
    )
    print("\n| Runs |", " | ".join(DRAWN.values()), "|\n|:--|" + "--:|" * len(DRAWN))
    for kind in dict.fromkeys(sorted(kinds)):
        print(
            f"| {(kinds == kind).sum()}: {kind} |",
            " | ".join(f"{found[name][kinds == kind].mean():.1f}" for name in DRAWN),
            "|",
        )
    steady = ~np.isin(kinds, [*KINDS.values()])
    for name in DRAWN:
        lead = (found[name] - found[OURS])[steady]
        print(f"Where nothing goes wrong late, {name} minus ours: {lead.mean():.1f}", interval(lead).round(1))


def draw(found: dict[str, np.ndarray]) -> None:
    figure = Figure(figsize=(8, 2.9), dpi=110, layout="constrained")
    plot, names = figure.subplots(), sorted(DRAWN, key=lambda name: -found[name].mean())
    for place, name in enumerate(names):
        lost, jitter = found[name], np.linspace(-0.22, 0.22, len(found[name]))
        plot.barh(place, lost.mean(), 0.7, color=COLOURS[1 if name == OURS else 0], alpha=0.6)
        plot.plot(lost, place + jitter, ".", color="black", markersize=4)
        plot.text(1.01, place, f"{lost.mean():.1f}", transform=plot.get_yaxis_transform(), va="center", weight="bold")
    plot.set_yticks(range(len(names)), [DRAWN[name] for name in names])
    plot.set_xlabel("points of success lost against the run's best checkpoint (bar: mean; dot: one run)")
    plot.set_title(f"Choosing one of {CHECKPOINTS} checkpoints, in {len(found[OURS])} unseen runs", loc="left")
    plot.spines[["top", "right"]].set_visible(False)
    figure.savefig(PICTURE)


if __name__ == "__main__":
    for half in sys.argv[1:] or HALVES:
        found, sizes = by_criterion(half)
        print(f"\nThe {half} half. A shortlist holds {sizes.mean():.1f} checkpoints on average.\n")
        print_table(found)
        print_by_kind(found, half)
        if half == "test":
            draw(found)
