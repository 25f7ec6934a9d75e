"""The table that lists a report's models, where it has several."""

from collections.abc import Sequence

from lightning_vla_eval.analysis.success import listed, sorted_seeds
from lightning_vla_eval.records import REFERENCE
from lightning_vla_eval.report.content import Report
from lightning_vla_eval.report.tables import Table


def overview(reports: Sequence[Report]) -> list[Table]:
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
