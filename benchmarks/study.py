"""Prints the tables of docs/study.md and draws its picture, from the folder that study.sh filled.

python benchmarks/study.py runs/study
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from lightning_vla_eval.report.content import Report, build_reports
from lightning_vla_eval.report.figures import COLOURS
from lightning_vla_eval.report.tables import METRIC_NAMES
from lightning_vla_eval.report.text_formats import markdown_grid

ENCODERS = ("keypoint", "patch", "oracle")
METRICS = ("energy_score", "velocity_loss", "action_mse")
PICTURE = Path(__file__).parent.parent / "docs" / "images" / "study_curves.png"


def factored(reports: dict[str, Report]) -> str:
    """Each seed's rate, and the mean gap with its interval."""
    grid = [["condition", *(heading for name in reports for heading in (name, "gap"))]]
    for rows in zip(*(report.conditions for report in reports.values()), strict=True):
        grid.append([rows[0].condition])
        for row in rows:
            gap = row.contrast
            grid[-1].append(" ".join(f"{seed.rate:.2f}" for seed in row.seeds))
            grid[-1].append("" if gap.low is None else f"{gap.gap:+.2f} ({gap.low:+.2f}, {gap.high:+.2f})")
    return markdown_grid(grid, 1)


def agreement(reports: dict[str, Report]) -> str:
    """Each seed's value in turn."""
    grid = [["demonstrations", "selected by", "rank correlation", "rank violation", "success lost"]]
    for name, report in reports.items():
        for metric in METRICS:
            found = [curves.agreements[metric] for curves in report.curves]
            columns = (("rank_correlation", "+.2f"), ("rank_violation", ".2f"), ("success_lost", ".3f"))
            cells = [" ".join(format(getattr(each, key), style) for each in found) for key, style in columns]
            grid.append([name, METRIC_NAMES[metric], *cells])
        rates = [[counts.rate for counts in curves.success.values()] for curves in report.curves]
        grid.append([name, "taking the last", "", "", " ".join(f"{max(each) - each[-1]:.3f}" for each in rates)])
    return markdown_grid(grid, 2)


def draw(reports: dict[str, Report]) -> None:
    figure = Figure(figsize=(11, 2.9), dpi=100, layout="constrained")
    for plot, metric in zip(figure.subplots(1, 4), ("success", *METRICS), strict=True):
        for colour, (name, report) in zip(COLOURS[1:], reports.items(), strict=False):
            for index, curves in enumerate(report.curves):
                values = curves.scores.get(metric) or [counts.rate for counts in curves.success.values()]
                plot.plot(curves.steps, values, color=colour, label=None if index else f"{name} demonstrations")
                best = np.argmax(values) if metric == "success" else curves.agreements[metric].pick
                plot.plot(curves.steps[best], values[best], "o", color=colour, markeredgecolor="black")
        plot.set(title=METRIC_NAMES.get(metric, metric), xlabel="step")
        plot.spines[["top", "right"]].set_visible(False)
    figure.axes[-1].legend(frameon=False)
    figure.savefig(PICTURE)


def main(folder: Path) -> None:
    by_data = {"1,000": build_reports([folder / "runs/many"])[0], "40": build_reports([folder / "runs/few"])[0]}
    draw(by_data)
    print(agreement(by_data), factored({"keypoint": build_reports([folder / "sweep"])[0]}), sep="\n\n", end="\n\n")
    print(factored({name: build_reports([folder / "table" / name])[0] for name in ENCODERS}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
