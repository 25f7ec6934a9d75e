"""A report's rollouts as tables of text, which the terminal, Markdown, LaTeX and HTML all show."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lightning_vla_eval.analysis import SuccessCounts
from lightning_vla_eval.analysis.gaps import Contrast, SeedContrast
from lightning_vla_eval.analysis.success import listed
from lightning_vla_eval.analysis.summary import ConditionSummary, Part
from lightning_vla_eval.report.content import Report
from lightning_vla_eval.report.loading import Source

METRIC_NAMES = {
    "robust_action_error": "robust action error",
    "energy_score": "energy score",
    "velocity_loss": "velocity loss",
    "action_mse": "action MSE",
    "reverse_kl": "reverse KL",
}
_UNKNOWN = "n/a"
_TESTS = (
    "Each seed apart: the episodes lost/gained, and the exact McNemar p value after Holm's correction over the "
    "conditions ({count}). Detectable: the smallest true gap that one seed's episodes would show 4 times in 5."
)
_REPEATS = " Scenes repeat, and the intervals are only as narrow as the distinct scenes allow."
_REPEATS_IN_TESTS = " A scene that repeats counts once, as lost or gained by the balance of its episodes."


@dataclass(frozen=True)
class Table:
    """A table of text. The first ``text_columns`` columns hold names, the rest numbers. ``verdict`` sums it up."""

    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int
    caption: str
    verdict: str = ""


def heading(report: Report) -> list[str]:
    """What was measured, in a line for the run and one for its baseline."""
    lines = [_origin(report.source)]
    return [*lines, f"Baseline: {_origin(report.baseline)}"] if report.baseline else lines


def result_tables(report: Report) -> list[Table]:
    """The tables of rollouts that have any rows: rates, gaps, tests, suites, tasks and the baseline's."""
    if not report.conditions:
        return []
    seeds = [seed if isinstance(seed, str) else f"seed {seed}" for seed in report.seeds]
    found = [_rates(report, seeds), _gaps(report, seeds), *([_tests(report, seeds)] if report.source.chosen else [])]
    if len(report.suites) > 1:
        found.append(_parts("suite", report.suites, seeds))
    found += [_published(report), _parts("task", report.tasks, seeds), *_comparison(report, seeds)]
    return [table for table in found if table.rows]


def _origin(source: Source) -> str:
    facts = [source.label]
    if protocol := source.protocol:
        steps = list(source.steps.values())
        facts += [f"step {steps[0]}" if len(set(steps)) == 1 else f"steps {listed(steps)}"]
        facts += [f"{protocol.get('suite')}, {protocol.get('split')} split"]
    return "; ".join(facts)


def _rates(report: Report, seeds: list[str]) -> Table:
    sizes = [seed.trials for row in report.conditions for seed in row.seeds]
    rows = [[row.condition, row.axis, number(row.mean, ".3f"), *map(rate_cell, row.seeds)] for row in report.conditions]
    caption = f"Each training seed's success rate in {span(sizes)} episodes, with its 95% Wilson interval."
    caption += _REPEATS * _has_repeats(report.conditions)
    return Table("Success", ["condition", "axis", "mean", *seeds], rows, 2, caption)


def _gaps(report: Report, seeds: list[str]) -> Table:
    reference, *others = report.conditions
    rows = [[row.condition, row.axis, *_contrast(row.contrast)] for row in others]
    return Table(
        f"Gap from {reference.condition}",
        ["condition", "axis", "mean", "95% interval", *seeds],
        rows,
        2,
        f"Each seed's rate minus its own reference rate. {_scope(report, has_records=bool(report.source.chosen))}",
    )


def _tests(report: Report, seeds: list[str]) -> Table:
    reference, *others = report.conditions
    rows = [[reference.condition, *[""] * (len(seeds) + 1), number(reference.timeout_share, ".0%")]]
    rows += [[row.condition, *_paired(row.contrast), number(row.timeout_share, ".0%")] for row in others]
    share = "Time-outs: the share of failures that ran out of steps."
    if not others:
        return Table("Time-outs", ["condition", "time-outs"], [[rows[0][0], rows[0][-1]]], 1, share)
    caption = f"{_tests_caption(report, len(others))} {share}"
    return Table("Paired tests and failures", ["condition", *seeds, "detectable", "time-outs"], rows, 1, caption)


def _parts(kind: str, parts: Sequence[Part], seeds: list[str]) -> Table:
    rows = [[part.name, number(part.mean, ".3f"), *map(rate_cell, part.seeds)] for part in parts]
    sizes = [seed.trials for part in parts for seed in part.seeds] or [0]
    caption = f"The reference condition, in {span(sizes)} episodes for each seed, with 95% Wilson intervals."
    caption += _REPEATS * _has_repeats(parts)
    return Table(f"Success by {kind}", [kind, "mean", *seeds], rows, 1, caption)


def _published(report: Report) -> Table:
    suites = [part for part in report.suites if any(part.name in row.rates for row in report.published)]
    rows = [["this run (measured)", *(number(part.mean, ".3f") for part in suites)]] if suites else []
    rows += [
        [f"{row.model} (published)", *(number(row.rates.get(part.name), ".3f") for part in suites)]
        for row in report.published
    ]
    sources = dict.fromkeys(f"{row.source}, {row.url} ({row.setting})" for row in report.published)
    caption = (
        f"The published rows were not measured here. They are from {'; '.join(sources)}, over all of each suite's "
        f"tasks. This run played {span([part.tasks for part in suites] or [0])} of each suite's tasks, perhaps with "
        "other cameras and settings, so the rows are not a matched comparison."
    )
    return Table("Beside published results", ["model", *(part.name for part in suites)], rows, 1, caption)


def _comparison(report: Report, seeds: list[str]) -> list[Table]:
    if report.baseline is None:
        return []
    has_records = bool(report.source.chosen and report.baseline.chosen)
    rows = [
        [row.condition, *_contrast(row.contrast), number(row.mean, ".3f"), number(row.baseline_mean, ".3f")]
        for row in report.comparison
    ]
    header = ["condition", "mean", "95% interval", *seeds, "run", "baseline"]
    caption = f"The differences, seed by seed, and last the two mean rates. {_scope(report, has_records)}"
    tests = [[row.condition, *_paired(row.contrast)] for row in report.comparison if has_records]
    return [
        Table("Run minus baseline", header, rows, 1, caption),
        Table(
            "Paired tests against the baseline",
            ["condition", *seeds, "detectable"],
            tests,
            1,
            _tests_caption(report, len(rows)),
        ),
    ]


def _has_repeats(rows: Iterable[ConditionSummary | Part]) -> bool:
    return any(seed.has_repeats for row in rows for seed in row.seeds)


def _tests_caption(report: Report, count: int) -> str:
    return _TESTS.format(count=count) + _REPEATS_IN_TESTS * _has_repeats(report.conditions)


def _scope(report: Report, has_records: bool) -> str:
    """A sentence on what the intervals cover."""
    about = "new training seeds and new scenes" if len(report.seeds) > 1 else "new scenes only: there is a single seed"
    basis = "Episodes are matched" if has_records else "Counts do not tell which episodes match, which widens it"
    return f"The interval is about {about}. {basis}."


def _contrast(contrast: Contrast) -> list[str]:
    ends = contrast.low, contrast.high
    interval = _UNKNOWN if contrast.low is None else " to ".join(number(end, "+.2f") for end in ends)
    return [number(contrast.gap, "+.3f"), interval, *(number(seed.gap, "+.2f") for seed in contrast.seeds)]


def _paired(contrast: Contrast) -> list[str]:
    detectable = (
        "none" if contrast.detectable is None else f"{contrast.detectable:.{2 + (contrast.detectable < 0.05)}f}"
    )
    return [*map(_test, contrast.seeds), detectable]


def _test(seed: SeedContrast) -> str:
    if seed.p_holm is None:
        return _UNKNOWN
    return f"{seed.lost}/{seed.gained} " + ("p<0.001" if seed.p_holm < 0.001 else f"p={seed.p_holm:.3f}")


def rate_cell(seed: SuccessCounts) -> str:
    """A success rate with its Wilson interval."""
    digits = ".2f" if seed.trials <= 100 else ".3f"
    return _UNKNOWN if seed.rate is None else f"{seed.rate:{digits}} ({seed.low:{digits}}-{seed.high:{digits}})"


def number(value: float | None, style: str) -> str:
    """A number in a format such as ``".2f"``."""
    if value is None:
        return _UNKNOWN
    # What rounds to zero has no sign.
    text = format(value, style)
    return text if text.strip("+-0.%") else text.lstrip("+-")


def span(values: Sequence[int]) -> str:
    """The range of these counts, or the one count where all are equal."""
    return f"{min(values):,}" if min(values) == max(values) else f"{min(values):,} to {max(values):,}"
