"""Held-out scores as tables of text: the ranking, where the error lies, and how well each score predicts success."""

from collections.abc import Sequence

from lightning_vla_eval.analysis.curves import Curves
from lightning_vla_eval.analysis.ranking import ROBUST, Excess, Ranking
from lightning_vla_eval.analysis.success import listed
from lightning_vla_eval.records import HeldOutDetail
from lightning_vla_eval.report.tables import METRIC_NAMES, Table, number, span

_MOST_RANKED_ROWS = 12


def held_out_tables(curves: Curves) -> list[Table]:
    """Those that one run's records allow."""
    tables, (step, detail) = [], shown_detail(curves)
    if curves.ranking:
        steps = {each.index: f"step {each.step}" for each in curves.ranking.standings}
        tables.append(ranking_table(curves.ranking, [name for _, name in sorted(steps.items())], curves.label))
    tables += [error_table(detail, f"{curves.label}, step {step}")] if detail.by_dimension else []
    return tables + ([agreement_table(curves)] if curves.agreements else [])


def shown_detail(curves: Curves) -> tuple[int, HeldOutDetail]:
    """The best step, and the details of its pass."""
    step = curves.ranking.standings[0].step if curves.ranking else curves.steps[-1]
    return step, curves.details[curves.steps.index(step)]


def ranking_table(ranking: Ranking, names: Sequence[str], label: str = "") -> Table:
    """The best checkpoints and the last, with the shortlist as the verdict. ``names`` are by their ``index``."""
    standings, last = ranking.standings, max(ranking.standings, key=lambda each: each.step)
    rows = [
        [f"{place}. {names[each.index]}", "yes" * (each.is_shortlisted and bool(ranking.episodes))]
        + [_excess(score, place == 1) for score in each.scores.values()]
        for place, each in enumerate(standings, start=1)
        if place <= _MOST_RANKED_ROWS or each is last
    ]
    caption = "Lower is better, and the robust action error ranks. Beside each score is its excess over the first row's"
    caption += (
        f", with a paired interval, clustered by episode ({ranking.episodes}), that holds for all the rows at once at "
        "95%. A held-out score is not a success rate."
        if ranking.episodes
        else "."
    )
    caption += f" {len(standings) - len(rows)} more rows are in the JSON." if len(rows) < len(standings) else ""
    header = ["checkpoint", "shortlist", *(METRIC_NAMES[name] for name in standings[0].scores)]
    title = f"Checkpoints by held-out score{label and ': '}{label}"
    return Table(title, header, rows, 1, caption, _shortlist(ranking, names))


def _excess(score: Excess, is_best: bool) -> str:
    text = number(score.value, "#.4g")
    if is_best or score.excess is None:
        return text
    excess, low, high = (
        number(share and 100 * share, "+.1f" if abs(share or 0) < 0.0095 else "+.0f")
        for share in (score.excess, score.low, score.high)
    )
    return f"{text} {excess}%" + ("" if score.low is None else f" ({low} to {high})")


def _shortlist(ranking: Ranking, names: Sequence[str]) -> str:
    if not ranking.shortlist:
        return "No checkpoint has a finite score."
    best, *others = (names[each.index] for each in ranking.shortlist)
    if len(ranking.standings) == 1:
        return ""
    lead = f"The lowest {METRIC_NAMES[ROBUST]} is that of {best}"
    if not ranking.episodes:
        return (
            f"{lead}. Whether that lead is real is unknown: an interval needs held-out data that names two episodes or "
            "more, in episode_index or Example(episode=...)."
        )
    if not others:
        return f"{lead}, and the data separates it from every other."
    return f"{lead}. The data cannot separate it from {listed(others)}: trials on the robot can."


def error_table(detail: HeldOutDetail, label: str) -> Table:
    """Each part's lowest and highest error, with what the first frames show as the verdict."""
    phases = [f"{20 * at}% to {20 * at + 20}%" for at in range(len(detail.by_phase))]
    rows = []
    for part, errors, names in (
        ("action dimension", detail.by_dimension, range(len(detail.by_dimension))),
        ("step of the chunk", detail.by_step, range(len(detail.by_step))),
        ("phase of the episode", detail.by_phase, phases),
    ):
        if known := sorted((error, name) for error, name in zip(errors, names, strict=True) if error is not None):
            rows.append(
                [part, *(cell for error, name in (known[-1], known[0]) for cell in (str(name), f"{error:#.3g}"))]
            )
    caption = "The samples' mean absolute error, in the scores' scale. The page draws every part."
    if not detail.by_phase:
        caption += (
            " Phases and whole episodes need episode_index and frame_index in the batch, or Example(episode=..., "
            "frame=...), five examples of an episode, and no two episodes of one number."
        )
    header = ["by", "highest", "its error", "lowest", "its error"]
    return Table(f"Where the error lies: {label}", header, rows, 1, caption, _starts(detail))


def _starts(detail: HeldOutDetail) -> str:
    if not detail.first_frames:
        return ""
    episodes = f"{detail.moving} of {detail.first_frames} episodes"
    text = f"The demonstrated actions clearly change within the first chunk in {episodes}."
    if detail.start_rate is not None:
        text += f" There the policy starts to move in {detail.start_rate:.0%} of its samples."
        text += " It may never leave its rest pose on the robot." if detail.start_rate < 0.5 else ""
    if detail.moving < detail.first_frames / 2:
        text += " If the robot stands still in the others, trim those frames: they teach a policy to wait."
    return text


def agreement_table(curves: Curves) -> Table:
    """How well each held-out metric ranks one run's checkpoints by their success."""
    steps, successes = list(curves.success), list(curves.success.values())
    trials = [counts.trials for counts in successes]
    rates = [counts.successes / counts.trials for counts in successes]
    rows = [
        [
            METRIC_NAMES[metric],
            number(found.rank_correlation, "+.2f"),
            f"{found.rank_violation:.3f}",
            str(steps[found.pick]),
            f"{rates[found.pick]:.3f}",
            f"{found.success_lost:.3f}",
        ]
        for metric, found in curves.agreements.items()
    ]
    rows.append(["take the last", "", "", str(steps[-1]), f"{rates[-1]:.3f}", f"{max(rates) - rates[-1]:.3f}"])
    return Table(
        f"Which curve to trust: {curves.label}",
        ["metric", "rank correlation", "rank violation", "picks step", "success", "lost"],
        rows,
        1,
        f"Against {successes[0].condition} success at {len(steps)} steps, of {span(trials)} "
        "episodes each. Full agreement is a correlation of +1 and a mean maximum rank violation of 0. Lost: the best "
        f"success ({max(rates):.3f}) minus the pick's. The best of many noisy rates is too high, and so is that loss.",
    )
