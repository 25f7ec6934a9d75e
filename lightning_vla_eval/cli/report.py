"""``lightning-vla-eval report``: print a report, and write it in the formats that were asked for."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.records.lines import write_keeping
from lightning_vla_eval.report.choice import Choice
from lightning_vla_eval.report.content import Report, build_reports
from lightning_vla_eval.report.data_formats import as_csv, as_json
from lightning_vla_eval.report.escaping import printable
from lightning_vla_eval.report.overview import overview
from lightning_vla_eval.report.text_formats import as_latex, as_markdown, console, print_reports


def _as_html(*reports: Report) -> str:
    from lightning_vla_eval.report.page import as_html  # matplotlib takes half a second to load

    return as_html(*reports)


#: Each format's file suffix and writer.
_FORMATS: dict[str, tuple[str, Callable[..., str]]] = {
    "html": (".html", _as_html),
    "markdown": (".md", as_markdown),
    "latex": (".tex", as_latex),
    "csv": (".csv", as_csv),
    "json": (".json", as_json),
}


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
    model: str | None = None,
    against_model: str | None = None,
    against_run: str | None = None,
    ignore: list[str] | None = None,
) -> None:
    """Print each model's factored table over its training seeds, its ranked checkpoints, and a verdict on real trials.

    Args:
        paths: run folders, episodes.jsonl files, or tables of trials or counts (CSV, xlsx, eval_info.json), with
            spaces between them.
        json: print JSON alone; a bare --json will do.
        format: what to print.
        output: also write this .html, .md, .tex, .csv or .json file; or all five, into this folder.
        against: the paths of a baseline to compare with, on matched seeds and episodes.
        step: by default the one that select chose, or else the latest that every seed has; "last" takes each
            seed's own latest.
        against_step: the baseline's step, where it differs.
        split: by default test where every seed has it, and else validation.
        name: the callback's name, where several left records.
        run: the id of a run or of a branch, in place of the latest.
        reference: the condition that gaps are measured from.
        model: show this one alone: its number, or settings from its name, as in lr=0.001.
        against_model: the model to compare it with.
        against_run: the run or branch to compare it with.
        ignore: settings in which the seeds of one model may differ.
    """
    if json and format not in ("terminal", "json"):
        raise InputError(f"--json and --format {format} both name what to print. Write one of them with --output.")
    if not against and (against_step, against_model, against_run) != (None, None, None):
        against = paths
    inputs = [Path(path).expanduser() for path in (*paths, *(against or ()))]
    files = _plan_files(Path(output).expanduser(), inputs) if output else {}
    choice = Choice(step, split, name, run, model, ignore or ())
    baseline = replace(
        choice, step=step if against_step is None else against_step, run=against_run, model=against_model
    )
    if against is paths and against_model is None and against_run is None:  # another step of the same
        baseline = replace(baseline, run=run, model=model)
    reports = build_reports(paths, against or (), choice, baseline, reference)
    written = [line for file, kind in files.items() for line in _write(file, kind, render(reports, kind))]
    if json or format != "terminal":
        sys.stdout.write(render(reports, "json" if json else format))
    else:
        print_reports(reports, console())
    for line in [*(_beside_csv(reports) if format == "csv" else ()), *written]:
        print(printable(line), file=sys.stderr)


def _beside_csv(reports: Sequence[Report]) -> list[str]:
    """The verdicts and notes, for which a CSV has no room."""
    top = overview(reports)
    verdicts = [table.verdict for table in top.tables if table.verdict]
    return [*dict.fromkeys([*verdicts, *top.notes, *(note for each in top.sections for note in each.notes)])]


def render(reports: Sequence[Report], format: str) -> str:
    """The reports as text in one of the formats ``html``, ``markdown``, ``latex``, ``csv`` and ``json``."""
    return _FORMATS[format][1](*reports)


def _plan_files(output: Path, inputs: Iterable[Path]) -> dict[Path, str]:
    """The format of each file to write: one, by its suffix, or all of them in a folder."""
    by_suffix = {suffix: name for name, (suffix, _) in _FORMATS.items()}
    if output.is_dir() or not output.suffix:
        files = {output / f"report{suffix}": name for suffix, name in by_suffix.items()}
    elif output.suffix.lower() in by_suffix:
        files = {output: by_suffix[output.suffix.lower()]}
    else:
        raise InputError(f"--output must be a folder, or a file that ends in {', '.join(by_suffix)}, got {output}.")
    for path in inputs:
        if any(path.exists() and file.exists() and file.samefile(path) for file in files):
            raise InputError(f"--output would overwrite {path}, which the report is made from.")
    return files


def _write(file: Path, format: str, text: str) -> list[str]:
    """Write one file, and say what was done."""
    # Without a byte order mark, Excel misreads names that are not ASCII.
    earlier = write_keeping(file, text.encode("utf-8-sig" if format == "csv" and not text.isascii() else "utf-8"))
    return [f"Wrote {file}", *([f"What it held before is now {earlier}"] if earlier else [])]
