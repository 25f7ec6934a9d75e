"""``lightning-vla-eval report``."""

import sys
from pathlib import Path
from typing import Literal

from rich.console import Console

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.report.choice import Choice
from lightning_vla_eval.report.content import build_report
from lightning_vla_eval.report.escaping import printable
from lightning_vla_eval.report.output import plan_files, render, write_files
from lightning_vla_eval.report.text_formats import print_report


def report(
    paths: list[str],
    json: bool = False,
    format: Literal["terminal", "markdown", "latex", "csv", "json", "html"] = "terminal",
    output: str | None = None,
    against: list[str] | None = None,
    step: int | Literal["last"] | None = None,
    against_step: int | Literal["last"] | None = None,
    split: str | None = None,
    name: str | None = None,
    run: str | None = None,
    reference: str = "in_distribution",
) -> None:
    """Print the factored table of one model's training seeds, with its gaps, tests and held-out curves.

    Args:
        paths: run folders, episodes.jsonl files or tables of counts, with spaces between them.
        json: print JSON alone; a bare --json will do.
        format: what to print.
        output: also write this .html, .md, .tex, .csv or .json file; or all five, into this folder.
        against: the paths of a baseline to compare with, on matched seeds and episodes.
        step: by default the latest that every seed has; "last" takes each seed's own latest.
        against_step: the baseline's step, where it differs.
        split: by default test where every seed has it, and else validation.
        name: the callback's name, where several left records.
        run: the run's id, where several runs have the same seed.
        reference: the condition that gaps are measured from.
    """
    if json and format not in ("terminal", "json"):
        raise InputError(f"--json and --format {format} both name what to print. Write one of them with --output.")
    if against_step is not None and not against:
        against = paths
    inputs = [Path(path).expanduser() for path in (*paths, *(against or ()))]
    files = plan_files(Path(output).expanduser(), inputs) if output else {}
    baseline = Choice(step if against_step is None else against_step, split, name)
    content = build_report(paths, against or (), Choice(step, split, name, run), baseline, reference)
    write_files(content, files)
    if json or format != "terminal":
        sys.stdout.write(render(content, "json" if json else format))
    else:
        # A pipe has no width to fit.
        print_report(content, Console(width=None if sys.stdout.isatty() else 120))
    for line in [*(content.notes if format == "csv" else ()), *(f"Wrote {file}" for file in files)]:
        print(printable(line), file=sys.stderr)
