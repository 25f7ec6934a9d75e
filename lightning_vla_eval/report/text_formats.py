"""Tables and reports as text: for a terminal, as Markdown and as LaTeX."""

import re
import sys
from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from lightning_vla_eval.report.content import Report
from lightning_vla_eval.report.escaping import escape_latex, escape_markdown, printable
from lightning_vla_eval.report.held_out_tables import held_out_tables
from lightning_vla_eval.report.overview import overview
from lightning_vla_eval.report.tables import Table, heading, result_tables

#: Rows of text, the first being the header. The leading columns hold names, and the rest figures.
Grid = Sequence[Sequence[str]]
_WIDEST_NAME = 26


def console() -> Console:
    """A console on standard output. A pipe has no width to fit."""
    return Console(width=None if sys.stdout.isatty() else 120)


def print_tables(tables: Sequence[Table], console: Console) -> None:
    """Print tables with their titles and captions, fitted to the console's width."""
    for table in tables:
        console.print(Text(f"\n{printable(table.title)}", "bold"))
        for index, (grid, text_columns) in enumerate(_fitted(table, console.width)):
            console.line(min(index, 1))
            console.print(terminal_grid(grid, text_columns))
        console.print(Text(printable(table.caption), "dim"))
        if table.verdict:
            console.print(Text(printable(table.verdict), "bold"), soft_wrap=True)


def print_reports(reports: Sequence[Report], console: Console) -> None:
    """Print the reports' tables and notes, fitted to the console's width."""

    def print_notes(notes: Sequence[str]) -> None:
        for note in notes:
            console.print(Text.assemble(("\nNote: ", "bold yellow"), printable(note)), soft_wrap=True)

    top = overview(reports)
    print_tables(top.tables, console)
    print_notes(top.notes)
    for report in top.sections:
        if top.tables:
            console.line()
            console.rule()
        for line in heading(report):
            console.print(Text(printable(line)), soft_wrap=True)
        print_tables(_all_tables(report), console)
        print_notes(report.notes)


def as_markdown(*reports: Report) -> str:
    """The reports' notes and tables as Markdown."""

    def blocks_of(tables: Sequence[Table]) -> Iterator[str]:
        for table in tables:
            grid = markdown_grid([table.header, *table.rows], table.text_columns)
            yield from (f"## {escape_markdown(table.title)}", grid, escape_markdown(table.caption))
            yield from [f"**{escape_markdown(table.verdict)}**"] if table.verdict else []

    def quoted(notes: Sequence[str]) -> list[str]:
        return [f"> **Note:** {escape_markdown(note)}" for note in notes]

    top = overview(reports)
    blocks = ["# Evaluation report", *blocks_of(top.tables), *quoted(top.notes)]
    for report in top.sections:
        blocks += [f"# {escape_markdown(report.source.model.name or 'The run')}"] if len(reports) > 1 else []
        blocks += [f"- {escape_markdown(line)}" for line in heading(report)]
        blocks += [*quoted(report.notes), *blocks_of(_all_tables(report))]
    return "\n\n".join(blocks) + "\n"


def as_latex(*reports: Report) -> str:
    """The reports' tables as LaTeX, for ``booktabs``. Their notes become comments."""

    def lines_of(tables: Sequence[Table], before: str = "", after: str = "") -> Iterator[str]:
        for table in tables:
            caption = escape_latex(f"{before}{table.title}. {table.caption} {table.verdict}".rstrip() + after)
            grid = latex_grid([table.header, *table.rows], table.text_columns)
            yield from (
                "",
                r"\begin{table*}",
                r"\centering\footnotesize",
                rf"\caption{{{caption}}}",
                grid,
                r"\end{table*}",
            )

    top = overview(reports)
    lines = [r"% Needs \usepackage{booktabs}.", *(f"% Note: {escape_latex(note)}" for note in top.notes)]
    lines += lines_of(top.tables)
    for report in top.sections:
        lines += [f"% {escape_latex(line)}" for line in (*heading(report), *(f"Note: {note}" for note in report.notes))]
        name = report.source.model.name
        lines += lines_of(_all_tables(report), name and f"{name}. ", " Single seed." if len(report.seeds) == 1 else "")
    return "\n".join(lines) + "\n"


def _all_tables(report: Report) -> list[Table]:
    return [*result_tables(report), *(table for curves in report.curves for table in held_out_tables(curves))]


def _fitted(table: Table, width: int) -> Iterator[tuple[Grid, int]]:
    """Split a table by columns into parts that fit ``width``. A split table keeps only its first column of names."""
    columns = list(zip(table.header, *table.rows, strict=True))
    widths = [max(map(cell_len, column)) + 2 for column in columns]
    names = table.text_columns if sum(widths) <= width + 2 else 1
    parts: list[list[int]] = [[]]
    room = width + 2 - (sum(widths[:names]) if names > 1 else min(widths[0], _WIDEST_NAME))
    for index in range(table.text_columns, len(columns)):
        if parts[-1] and sum(widths[each] for each in (*parts[-1], index)) > room:
            parts.append([])
        parts[-1].append(index)
    for part in parts:
        yield list(zip(*(columns[index] for index in (*range(names), *part)), strict=True)), names


def terminal_grid(grid: Grid, text_columns: int, title: str | None = None) -> RichTable:
    """A grid as a ``rich`` table, with the first ``text_columns`` columns aligned left and the rest right."""
    header, *body = [[Text(printable(cell)) for cell in cells] for cells in grid]
    heading = Text(printable(title)) if title else None
    table = RichTable(title=heading, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=bool(title))
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < text_columns else "right", overflow="fold")
    for cells in body:
        table.add_row(*cells)
    return table


def markdown_grid(grid: Grid, text_columns: int) -> str:
    """A grid as a Markdown table, with the first ``text_columns`` columns aligned left and the rest right."""
    header = [escape_markdown(cell) for cell in grid[0]]
    rule = [":--" if index < text_columns else "--:" for index in range(len(header))]
    body = [[*map(escape_markdown, cells[:text_columns]), *cells[text_columns:]] for cells in grid[1:]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *body))


def latex_grid(grid: Grid, text_columns: int) -> str:
    """A grid as a ``tabular``, with the first ``text_columns`` columns aligned left and the rest right."""
    header = [escape_latex(cell) for cell in grid[0]]
    body = [
        [*map(escape_latex, cells[:text_columns]), *map(_latex_numbers, cells[text_columns:])] for cells in grid[1:]
    ]
    first, *rest = (" & ".join(cells) + r" \\" for cells in (header, *body))
    columns = "l" * text_columns + "r" * (len(header) - text_columns)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", first, r"\midrule", *rest, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}"])


def _latex_numbers(cell: str) -> str:
    """Escape a cell of numbers, with an en dash for a range and signs in math mode."""
    return re.sub(r"(?<![\d-])[-+](?=\d)", r"$\g<0>$", re.sub(r"(?<=\d)-(?=\d)", "--", escape_latex(cell)))
