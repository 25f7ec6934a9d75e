"""Prints the tables of docs/study.md, from the folder that study.sh filled.

python benchmarks/study.py runs/study
"""

import sys
from pathlib import Path

from lightning_vla_eval.report.content import Report, build_reports
from lightning_vla_eval.report.text_formats import markdown_grid

ENCODERS = ("keypoint", "patch", "oracle")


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


def main(folder: Path) -> None:
    print(factored({"keypoint": build_reports([folder / "sweep"])[0]}), end="\n\n")
    print(factored({name: build_reports([folder / "table" / name])[0] for name in ENCODERS}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
