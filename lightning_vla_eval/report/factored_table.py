"""The factored table of one evaluation, for a terminal or as Markdown."""

from collections.abc import Sequence

from rich.table import Table

from lightning_vla_eval.analysis import SuccessCounts
from lightning_vla_eval.report.tables import factored_grid
from lightning_vla_eval.report.text_formats import markdown_grid, terminal_grid


def terminal_table(rows: Sequence[SuccessCounts], title: str | None = None) -> Table:
    """The rows of :func:`~lightning_vla_eval.analysis.factored_rows` as a table that ``rich`` prints."""
    return terminal_grid(factored_grid(rows), 2, title)


def markdown_table(rows: Sequence[SuccessCounts]) -> str:
    """The rows of :func:`~lightning_vla_eval.analysis.factored_rows` as Markdown."""
    return markdown_grid(factored_grid(rows), 2)
