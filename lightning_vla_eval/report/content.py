"""The content of a report, whatever its format: results, comparisons and notes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.curves import LEAST_CHECKPOINTS, Curves, run_curves, runs_without_steps
from lightning_vla_eval.analysis.success import Seed, listed, seeds_of
from lightning_vla_eval.analysis.summary import ComparedCondition, ConditionSummary, Part, breakdown, compare, summarise
from lightning_vla_eval.records import REFERENCE
from lightning_vla_eval.records.types import differences
from lightning_vla_eval.report.choice import Choice
from lightning_vla_eval.report.findings import findings
from lightning_vla_eval.report.loading import Contents, Source, read_sources

SINGLE_SEED = (
    "Single seed: the intervals cover new scenes for these weights only. Another training seed may differ by more, so "
    "train three or more before you publish."
)
#: The settings that decide which scenes are played.
_SCENES = ("suite", "split", "seed")


@dataclass(frozen=True)
class Published:
    """A paper's success rates for one model, from 0 to 1, by suite. Each is over all 10 tasks' test split."""

    model: str
    rates: Mapping[str, float]
    source: str
    url: str
    setting: str


def _from_openvla(model: str, *rates: float) -> Published:
    return Published(
        model,
        dict(zip(("libero_spatial", "libero_object", "libero_goal", "libero_10"), rates, strict=True)),
        "Kim et al. 2024, OpenVLA, Appendix E, Table 12",
        "https://arxiv.org/abs/2406.09246",
        "one policy for each suite, on the scene camera alone; 3 seeds of 500 episodes",
    )


#: LIBERO success rates from papers, to show beside a run's own. None was measured with this package.
PUBLISHED = (
    _from_openvla("Diffusion Policy, from scratch", 0.783, 0.925, 0.683, 0.505),
    _from_openvla("Octo, fine-tuned", 0.789, 0.857, 0.846, 0.511),
    _from_openvla("OpenVLA, fine-tuned", 0.847, 0.884, 0.792, 0.537),
)


@dataclass(frozen=True)
class Report:
    """One model's results, and its comparison with a baseline where there is one."""

    source: Source
    conditions: list[ConditionSummary]
    suites: list[Part]
    tasks: list[Part]
    curves: list[Curves]
    baseline: Source | None
    comparison: list[ComparedCondition]
    notes: list[str] = field(default_factory=list)

    @property
    def seeds(self) -> list[Seed]:
        """The training seeds, in the order of the tables' columns."""
        return seeds_of(self.source.results)

    @property
    def published(self) -> list[Published]:
        """The published rates for the suites that were played. Empty unless the reference is ``in_distribution``."""
        suites = {part.name for part in self.suites if self.conditions[0].condition == REFERENCE}
        return [row for row in PUBLISHED if suites & row.rates.keys()]


def build_reports(
    paths: Sequence[str | Path | Contents],
    against: Sequence[str | Path] = (),
    choice: Choice | None = None,
    baseline_choice: Choice | None = None,
    reference: str = REFERENCE,
) -> list[Report]:
    """Read the results under ``paths``, and work out everything that they allow for each model.

    Raises:
        ValueError: where a file is malformed, or the results may not stand in one table.
    """
    choice = choice or Choice()
    sources, baseline = read_sources(paths, against, choice, baseline_choice or choice, reference)
    return [_report(source, baseline, reference) for source in sources]


def _report(source: Source, baseline: Source | None, reference: str) -> Report:
    model, reference_rows = source.model, next(iter(source.results.values()), [])
    evaluations, tasks = [stored.evaluation for stored in model.runs.evaluations], breakdown(reference_rows, "task")
    report = Report(
        source,
        summarise(source.results) if source.results else [],
        breakdown(reference_rows, "suite"),
        tasks if len(tasks) > 1 else [],
        run_curves(model.runs.scores, evaluations, next(iter(source.results), reference), model.seeds),
        baseline,
        _compared(source, baseline) if baseline else [],
    )
    notes = [*findings(source), *source.notes, *_cautions(report), *_comparison_cautions(report)]
    report.notes.extend(dict.fromkeys(notes))
    return report


def _compared(source: Source, baseline: Source) -> list[ComparedCondition]:
    for side in (source, baseline):
        if not side.results:
            raise InputError(f"{side.label} holds no rollouts to compare.")
    unlike = _differences(source, baseline)
    if of_scenes := [unlike[key] for key in _SCENES if key in unlike]:
        raise InputError(f"The runs played different scenes, so no episodes match: {'; '.join(of_scenes)}.")
    return compare(source.results, baseline.results)


def _differences(source: Source, baseline: Source) -> dict[str, str]:
    return differences(source.protocol, baseline.protocol) if source.protocol and baseline.protocol else {}


def _cautions(report: Report) -> list[str]:
    source, notes = report.source, []
    if len(report.seeds) == 1:
        notes.append(SINGLE_SEED)
    if len(set(source.steps.values())) > 1:
        notes.append("Each seed stands at a step of its own: its selected checkpoint's, or its latest.")
    if source.protocol and source.protocol.get("split") != "test":
        notes.append(
            f"These are {source.protocol.get('split')} scenes. If they chose the checkpoint, its rates are too high: "
            "publish the test split."
        )
    if errors := sum(seed.errors for row in report.conditions for seed in row.seeds):
        notes.append(f"The simulator broke in {errors} episodes. They count in no rate and no gap.")
    if source.refusal:
        notes.append(f"This model has no table. {source.refusal}")
    elif not source.results and report.curves and not any(curves.ranking for curves in report.curves):
        notes.append("There are no rollouts here, and no robust action error to rank by. `select` computes it.")
    elif (
        source.results and any(len(c.steps) > 1 for c in report.curves) and not any(c.agreements for c in report.curves)
    ):
        notes.append(f"Ranking the held-out metrics needs {LEAST_CHECKPOINTS} steps that have rollouts too.")
    for curves in report.curves:
        ranked = {each.step for each in curves.ranking.standings} if curves.ranking else {*curves.steps}
        if unranked := [step for step in curves.steps if step not in ranked]:
            notes.append(
                f"({curves.label}) Steps {listed(unranked)} are not ranked, as they have no robust action error on the "
                "latest held-out data. `select --config` scores any checkpoints on the same data."
            )
    if runs_without_steps(source.model.runs.scores):
        notes.append(
            "Several checkpoints give no step, so their held-out scores are not shown. `select` ranks them by file. "
            "For a page, put the step in each name, as in step=4000.pt."
        )
    notes += [f"({curves.label}) {curves.contraction}" for curves in report.curves if curves.contraction]
    return notes


def _comparison_cautions(report: Report) -> list[str]:
    if report.baseline is None:
        return []
    notes = [
        f"Baseline: {note}"
        for note in (*findings(report.baseline), *report.baseline.notes)
        if note not in report.source.notes
    ]
    if unlike := _differences(report.source, report.baseline):
        notes.append(f"The run and the baseline differ in protocol too: {'; '.join(unlike.values())}.")
    if alone := sorted(report.source.results.keys() ^ report.baseline.results.keys()):
        notes.append(f"Not compared, since only one side ran them: {listed(alone)}.")
    if errors := sum(row.errors for rows in report.baseline.results.values() for row in rows):
        notes.append(f"The simulator broke in {errors} of the baseline's episodes. They count in no difference.")
    return notes
