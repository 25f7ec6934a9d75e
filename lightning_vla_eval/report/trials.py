"""What a report says of trials that were counted elsewhere: a verdict, and which held-out score tracks them."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_vla_eval.analysis.sequential import MOST_FURTHER_TRIALS
from lightning_vla_eval.analysis.success import listed
from lightning_vla_eval.analysis.trials import Pairing, Tracking, Trials, compare_trials, track
from lightning_vla_eval.report.content import Report
from lightning_vla_eval.report.tables import METRIC_NAMES, Table, number, rate_cell

_MOST_CHECKPOINTS = 50
#: From fewer trials, the number of further ones would be a wild guess.
_LEAST_TRIALS = 5


@dataclass(frozen=True)
class TrialReport:
    """The comparison of a report's tables of counts, and its join with the held-out scores."""

    trials: Trials
    trackings: list[Tracking]
    notes: list[str]


def trial_report(reports: Sequence[Report]) -> TrialReport | None:
    """None unless there are counts of two checkpoints or more. A model of several seeds is no checkpoint."""
    sides = [side for report in reports for side in (report.source, report.baseline) if side and side.is_counted]
    rows = [[row for seeds in side.results.values() for row in seeds] for side in sides]
    names = [side.model.name for side in sides]
    names = names if all(names) and len({*names}) == len(names) else [side.label for side in sides]
    if not 2 <= len({*names}) == len(names) <= _MOST_CHECKPOINTS or any(
        len({row.seed for row in its}) > 1 or any(row.has_repeats for row in its) for its in rows
    ):
        return None
    trials, all_curves = (
        compare_trials(dict(zip(names, rows, strict=True))),
        [c for each in reports for c in each.curves],
    )
    notes, trackings = [], []
    if len({curves.run for curves in all_curves}) > 1:
        notes.append("The trials are joined with no held-out scores, as there are several runs. Choose one with --run.")
    elif all_curves:
        trackings = [tracking for curves in all_curves if (tracking := track(trials, curves))]
        if unmatched := [name for name in trials.totals if not any(name in each.steps for each in trackings)]:
            notes.append(
                f"No held-out scores are joined with {listed(unmatched)}. A join needs two checkpoints of one run, "
                "each named by its own step, as in step=4000.ckpt, or with a column named step. The run has scores at "
                f"the steps {listed(all_curves[0].steps)}."
            )
    return TrialReport(trials, trackings, notes)


def trial_tables(report: TrialReport) -> list[Table]:
    """The trials, and then each join."""
    return [_trials_table(report.trials), *(_tracking_table(each, report.trials) for each in report.trackings)]


def verdict(trials: Trials) -> str:
    """In words: which checkpoint is better, or about how many more trials it would take to know."""
    leader, *others = trials.totals
    found = {name: trials.pairings[leader, name].difference for name in others if (leader, name) in trials.pairings}
    beaten = [name for name in others if _beats(trials, leader, name)]
    sentences = [f"{leader} is better than {listed(beaten, 50)}."] if beaten else []
    for name in others:
        theirs = [other for other in trials.totals if other not in beaten and _beats(trials, name, other)]
        sentences += [f"{name} is better than {listed(theirs, 50)}."] if theirs else []
    if still_open := [name for name, each in found.items() if not each.is_settled]:
        sentences.append(f"Between {leader} and {listed(still_open)} it is not settled.")
        if tried := [name for name in still_open if min(found[name].trials) >= _LEAST_TRIALS]:
            closest = found[name := min(tried, key=lambda name: abs(found[name].gap))]
            sentences.append(_outlook(closest.further, name))
        else:
            sentences.append(f"Give each at least {_LEAST_TRIALS} trials to see how many more it would take.")
    if apart := [name for name in others if name not in found]:
        sentences.append(f"{leader} shares no condition and task with {listed(apart)}, so they are not compared.")
    return " ".join(sentences)


def _outlook(further: int | None, rival: str) -> str:
    if not further:
        return f"It is so level with {rival} that {MOST_FURTHER_TRIALS:,} more trials of each might not separate them."
    trials = f"{_rounded(further)} more trial{'s' * (further > 1)}"
    return f"If the rates stay as they are, about {trials} of each would separate it from {rival}."


def _beats(trials: Trials, one: str, other: str) -> bool:
    pairing = trials.pairings.get((one, other))
    return bool(pairing and pairing.difference.is_settled and pairing.difference.gap > 0)


def _rounded(trials: int) -> int:
    return int(float(f"{trials:.2g}"))


def _trials_table(trials: Trials) -> Table:
    pairings = {name: trials.pairings.get((name, trials.leader)) for name in trials.totals}
    is_paired = any(each and each.starts for each in pairings.values())
    rows = [
        [name, f"{counts.successes}/{counts.trials}", rate_cell(counts), *_difference(pairings[name])[: 3 + is_paired]]
        for name, counts in trials.totals.items()
    ]
    caption = (
        "Each rate has its 95% Wilson interval. A difference is from the first row, within the conditions and tasks "
        "that both have tried. Its interval and the verdict stay valid however often you look, and are about these "
        "weights alone. "
    )
    caption += (
        "Trials are paired by their start, and so compare the checkpoints on those starts. The last column counts the "
        "starts at which a checkpoint did worse/better."
        if is_paired
        else "Trials are not paired. If checkpoints met the same starts, name those in a column start."
    )
    header = ["checkpoint", "successes", "rate", "difference", "interval", "more trials", "starts"]
    return Table("Trials", header[: 6 + is_paired], rows, 1, caption, verdict(trials))


def _difference(pairing: Pairing | None) -> list[str]:
    if pairing is None:
        return [""] * 4
    found = pairing.difference
    further = f"over {MOST_FURTHER_TRIALS:,}" if found.further is None else str(_rounded(found.further) or "settled")
    further = further if found.is_settled or min(found.trials) >= _LEAST_TRIALS else "unknown"
    starts = f"{pairing.lost}/{pairing.gained} of {pairing.starts}" if pairing.starts else "not paired"
    return [number(found.gap, "+.2f"), f"{number(found.low, '+.2f')} to {number(found.high, '+.2f')}", further, starts]


def _tracking_table(tracking: Tracking, trials: Trials) -> Table:
    steps, rates = [*tracking.steps.values()], [trials.totals[name].rate for name in tracking.steps]
    rows = [
        [
            METRIC_NAMES[metric],
            f"{tracking.in_order[metric]} of {tracking.settled}",
            number(found.rank_correlation, "+.2f"),
            str(steps[found.pick]),
            number(rates[found.pick], ".2f"),
            number(found.success_lost, ".2f"),
        ]
        for metric, found in tracking.agreements.items()
    ]
    names = [METRIC_NAMES[metric] for metric, count in tracking.in_order.items() if count == tracking.settled]
    if not tracking.settled:
        text = "The trials separate no two of these checkpoints yet, so they cannot say which score tracks your robot."
    elif not names:
        text = "No score ranks every pair that the trials separate as they do."
    else:
        text = (
            f"Every pair that the trials separate ({tracking.settled}) is ranked as on your robot by: {listed(names)}."
        )
    caption = (
        f"Joined by step: {listed((f'{name} is {step}' for name, step in tracking.steps.items()), 50)}. "
        "Pairs in order: of those that the trials separate. Lost: the best rate minus the pick's. With few "
        "trials, both it and the correlation are mostly noise."
    )
    header = ["score", "pairs in order", "rank correlation", "picks step", "its rate", "lost"]
    return Table(f"Which score tracks your robot: {tracking.curves.label}", header, rows, 1, caption, text)
