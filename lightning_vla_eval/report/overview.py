"""What stands above the models in a report: the trials' verdict, and the list of models."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_vla_eval.analysis.success import listed, sorted_seeds
from lightning_vla_eval.records import REFERENCE
from lightning_vla_eval.report.content import SINGLE_SEED, Report
from lightning_vla_eval.report.tables import Table
from lightning_vla_eval.report.trials import trial_report, trial_tables


class Overview(NamedTuple):
    """The tables and notes at the top of a report, and the models that get a section below them."""

    tables: list[Table]
    notes: list[str]
    sections: list[Report]


def overview(reports: Sequence[Report]) -> Overview:
    """A checkpoint that was tried under one condition needs no section, as the trials' table says it all."""
    if (found := trial_report(reports)) is None:
        return Overview(_models(reports), [], [*reports])
    brief = [each for each in reports if each.source.is_counted and len(each.conditions) == 1]
    sections = [each for each in reports if not any(each is other for other in brief)]
    notes = dict.fromkeys(note for each in brief for note in each.notes if note != SINGLE_SEED)
    return Overview([*trial_tables(found), *_models(sections)], [*found.notes, *notes], sections)


def _models(reports: Sequence[Report]) -> list[Table]:
    """A table with a row for each model, or none for a single model."""
    rows, references = [], [report.conditions[0].condition for report in reports if report.conditions]
    reference = REFERENCE if REFERENCE in references else next(iter(references), REFERENCE)
    for number, report in enumerate(reports, start=1):
        source, mean = report.source, next((row.mean for row in report.conditions if row.condition == reference), None)
        seeds = listed(report.seeds or sorted_seeds({*source.model.seeds.values()}), 6)
        played = [listed(dict.fromkeys(source.steps.values()), 4), (source.protocol or {}).get("split", "")]
        rows.append([f"{number}: {source.model.name}", seeds, *played, "n/a" if mean is None else f"{mean:.3f}"])
    caption = (
        f"Each model's mean success under {reference}; its intervals follow. Models are never pooled. Compare "
        "two with --model 2 --against_model 1, or let seeds differ in a setting with --ignore NAME."
    )
    return [Table("Models", ["model", "seeds", "step", "split", "success"], rows, 1, caption)] if len(rows) > 1 else []
