"""What ``evaluate``, ``select`` and ``watch`` say."""

import re
from collections.abc import Callable

from rich.table import Table

from lightning_vla_eval.analysis import factored_rows
from lightning_vla_eval.analysis.sweep import CriticalValue
from lightning_vla_eval.evaluation.team import Team
from lightning_vla_eval.report.escaping import printable
from lightning_vla_eval.report.grids import terminal_grid
from lightning_vla_eval.study.evaluate import Scored
from lightning_vla_eval.study.select import Selection
from lightning_vla_eval.study.watch import Watched

_SHOWN_SCORES = re.compile(r"val/(energy_score|velocity_loss|action_mse)(/loader_\d+)?")


def speaker(team: Team) -> Callable[[str], None]:
    """Prints a line at once, on rank 0 alone."""
    return lambda line: None if team.rank else print(printable(line), flush=True)


def scored_line(result: Scored) -> str:
    parts = [f"{key} {score:.4g}" for key, score in result.scores.items() if _SHOWN_SCORES.fullmatch(key)]
    if result.evaluation:
        reference = factored_rows(result.evaluation.episodes)[0]
        parts.insert(0, f"{reference.successes}/{reference.trials} in distribution")
    earlier = f" ({result.reused} episodes were played earlier)" if result.reused else ""
    return printable(f"{result.checkpoint.path}: {', '.join(parts)}{earlier}")


def watched_line(watched: Watched) -> str:
    best = f". The best so far, with {watched.monitor} {watched.value:.4g}" if watched.is_best else ""
    return f"Step {watched.scored.checkpoint.step}, {scored_line(watched.scored)}{printable(best)}"


def critical_line(field: str, drop: float, critical: CriticalValue) -> str:
    value, nearest, farthest = (
        f"beyond {critical.limit:g}" if each is None else f"{each:.3g}"
        for each in (critical.value, critical.nearest, critical.farthest)
    )
    interval = f"from {nearest} to {farthest}" if critical.nearest is not None else "all beyond it"
    fall = "has not fallen" if critical.value is None else "falls"
    where = f"{critical.limit:g}" if critical.value is None else value
    return f"Success {fall} by {100 * drop:g} points at {field} = {where} (95% interval: {interval})."


def race_table(selection: Selection) -> Table:
    rows = [
        [str(each.checkpoint.path), str(each.checkpoint.step), f"{each.successes}/{each.episodes}"]
        for each in selection.entrants
    ]
    spent = sum(each.episodes for each in selection.entrants)
    return terminal_grid([["checkpoint", "step", "successes"], *rows], 1, f"The race: {spent} episodes")
