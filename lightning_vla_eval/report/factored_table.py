"""The factored table of one evaluation, for a terminal or as Markdown."""

from collections.abc import Sequence

from rich.table import Table

from lightning_vla_eval.analysis import SuccessCounts
from lightning_vla_eval.records import REFERENCE
from lightning_vla_eval.report.text_formats import markdown_grid, terminal_grid


def terminal_table(rows: Sequence[SuccessCounts], title: str | None = None) -> Table:
    """The factored table of one evaluation, for a terminal.

    Args:
        rows: from :func:`~lightning_vla_eval.analysis.factored_rows`.
        title: is shown above the table.

    Returns:
        A table for ``rich.print``. It has a column of errors only where there were any.

    Example:
        >>> rows = [SuccessCounts("in_distribution", "none", seed=0, successes=9, trials=10)]
        >>> [str(column.header) for column in terminal_table(rows).columns]
        ['condition', 'axis', 'successes', 'rate', '95% interval', 'gap']
    """
    return terminal_grid(_grid(rows), 2, title)


def markdown_table(rows: Sequence[SuccessCounts]) -> str:
    """The rows of :func:`~lightning_vla_eval.analysis.factored_rows` as Markdown."""
    return markdown_grid(_grid(rows), 2)


def _grid(rows: Sequence[SuccessCounts]) -> list[list[str]]:
    """One evaluation's table, with its header. It has a column of errors only where there were any."""
    lines = [["condition", "axis", "successes", "rate", "95% interval", "gap", "errors"]]
    for row in rows:
        rate, interval = ("-", "-") if row.rate is None else (f"{row.rate:.2f}", f"{row.low:.2f} to {row.high:.2f}")
        # Adding 0 turns a gap that rounds to -0 into 0.
        gap = "" if row.condition == REFERENCE else "-" if row.gap is None else f"{round(row.gap, 2) + 0.0:+.2f}"
        lines.append([row.condition, row.axis, f"{row.successes}/{row.trials}", rate, interval, gap, str(row.errors)])
    return lines if any(row.errors for row in rows) else [cells[:-1] for cells in lines]
