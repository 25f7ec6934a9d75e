"""Writes a report in the formats that were asked for."""

from collections.abc import Callable, Iterable
from pathlib import Path

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.report.content import Report
from lightning_vla_eval.report.data_formats import as_csv, as_json
from lightning_vla_eval.report.text_formats import as_latex, as_markdown


def _as_html(report: Report) -> str:
    from lightning_vla_eval.report.page import as_html  # matplotlib takes half a second to load

    return as_html(report)


#: Each format's file suffix and writer.
FORMATS: dict[str, tuple[str, Callable[[Report], str]]] = {
    "html": (".html", _as_html),
    "markdown": (".md", as_markdown),
    "latex": (".tex", as_latex),
    "csv": (".csv", as_csv),
    "json": (".json", as_json),
}


def render(report: Report, format: str) -> str:
    return FORMATS[format][1](report)


def plan_files(output: Path, inputs: Iterable[Path]) -> dict[Path, str]:
    """The format of each file to write: one, by its suffix, or all of them in a folder."""
    by_suffix = {suffix: name for name, (suffix, _) in FORMATS.items()}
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


def write_files(report: Report, files: dict[Path, str]) -> None:
    for file, name in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        # Without the mark, Excel misreads names that are not ASCII.
        text = render(report, name)
        file.write_text(text, encoding="utf-8-sig" if name == "csv" and not text.isascii() else "utf-8")
