"""A report for programs and spreadsheets, with every digit. docs/report.md gives the fields."""

import csv
import io
import json
import math
from dataclasses import asdict
from typing import Any

from lightning_vla_eval.analysis import SuccessCounts
from lightning_vla_eval.analysis.curves import Curves
from lightning_vla_eval.analysis.gaps import Contrast
from lightning_vla_eval.analysis.summary import ComparedCondition, ConditionSummary, Part
from lightning_vla_eval.records.files import FORMAT_VERSION
from lightning_vla_eval.report.content import Report
from lightning_vla_eval.report.escaping import escape_cell
from lightning_vla_eval.report.loading import Source
from lightning_vla_eval.report.trials import TrialReport, trial_report, verdict

_OF_A_DETAIL = ("by_dimension", "by_step", "by_phase", "first_frames", "moving", "start_rate")
_IDENTITY = ("condition", "axis", "seed")


def as_json(*reports: Report) -> str:
    """One model's report as a JSON document, or several under ``models``, with null for what is unknown."""
    content = _document(reports[0]) if len(reports) == 1 else {"models": list(map(_document, reports))}
    content |= {"trials": _trials(found)} if (found := trial_report(reports)) else {}
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False) + "\n"


def _document(report: Report) -> dict[str, Any]:
    return {
        **_source(report.source),
        "single_seed": len(report.seeds) == 1,
        "notes": report.notes,
        "conditions": [_condition(row) for row in report.conditions],
        "suites": [_part(part) for part in report.suites],
        "tasks": [_part(part) for part in report.tasks],
        "published": [asdict(row) for row in report.published],
        "comparison": report.baseline
        and {"baseline": _source(report.baseline), "conditions": [_compared(row, report) for row in report.comparison]},
        "curves": [_curves(curves) for curves in report.curves],
    }


def as_csv(*reports: Report) -> str:
    """The reports as CSV, with a row for each model, condition and seed. ``report`` reads it back as counts."""
    rows = []
    for report in reports:
        compared = {row.condition: _flat(_compared(row, report)) for row in report.comparison}
        for summary in report.conditions:
            for index, row in enumerate(_flat(_condition(summary))):
                row |= {"seed_step": report.source.steps.get(row["seed"]), "seeds": len(report.seeds)}
                row |= {"model": report.source.model.name} if len(reports) > 1 else {}
                versus = compared[summary.condition][index] if summary.condition in compared else {}
                rows.append(row | {f"versus_{key}": value for key, value in versus.items() if key not in _IDENTITY})
    file = io.StringIO()
    columns = dict.fromkeys(
        [*["model"] * (len(reports) > 1), *_IDENTITY, "successes", "episodes", *(key for row in rows for key in row)]
    )
    writer = csv.DictWriter(file, list(columns), lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({key: escape_cell(value) if isinstance(value, str) else value for key, value in row.items()})
    return file.getvalue()


def _flat(condition: dict[str, Any]) -> list[dict[str, Any]]:
    shared = {f"mean_{key}" if key.startswith("gap") else key: value for key, value in condition.items()}
    return [seed | {key: value for key, value in shared.items() if key != "seeds"} for seed in condition["seeds"]]


def _source(source: Source) -> dict[str, Any]:
    evaluations = [
        {"seed": stored.seed, "file": str(stored.file)}
        | {name: getattr(stored.evaluation, name) for name in ("run", "name", "step", "checkpoint", "versions")}
        | {"branch": stored.evaluation.branch.id}
        for stored in source.chosen
    ]
    return {"source": source.label, "model": source.model.name, "protocol": source.protocol, "evaluations": evaluations}


def _counts(row: SuccessCounts) -> dict[str, Any]:
    counts = {"seed": row.seed, "successes": row.successes, "episodes": row.trials, "errors": row.errors}
    return counts | {"rate": row.rate, "low": row.low, "high": row.high, "effective_episodes": row.effective_trials}


def _part(part: Part) -> dict[str, Any]:
    return vars(part) | {"seeds": [_counts(seed) for seed in part.seeds]}


def _contrast(contrast: Contrast, seeds: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "gap": contrast.gap,
        "gap_low": contrast.low,
        "gap_high": contrast.high,
        "detectable_gap": contrast.detectable,
        "seeds": [seed | asdict(its) for seed, its in zip(seeds, contrast.seeds, strict=True)],
    }


def _condition(row: ConditionSummary) -> dict[str, Any]:
    own = {"condition": row.condition, "axis": row.axis, "mean": row.mean, "timeout_share": row.timeout_share}
    return own | _contrast(row.contrast, [_counts(seed) for seed in row.seeds])


def _compared(row: ComparedCondition, report: Report) -> dict[str, Any]:
    own = {"condition": row.condition, "axis": row.axis, "mean": row.mean, "baseline_mean": row.baseline_mean}
    return own | _contrast(row.contrast, [{"seed": seed} for seed in report.seeds])


def _curves(curves: Curves) -> dict[str, Any]:
    played = list(curves.success)
    return {
        "label": curves.label,
        "seed": curves.seed,
        "steps": curves.steps,
        "scores": {name: [x if math.isfinite(x) else None for x in values] for name, values in curves.scores.items()},
        "success": [curves.success[step].rate if step in curves.success else None for step in curves.steps],
        "agreement": {name: asdict(found) | {"pick": played[found.pick]} for name, found in curves.agreements.items()},
        "contraction": curves.contraction,
        "ranking": curves.ranking and [_without(asdict(each), "index") for each in curves.ranking.standings],
        "errors": [{name: getattr(detail, name) for name in _OF_A_DETAIL} for detail in curves.details],
    }


def _without(values: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != name}


def _trials(report: TrialReport) -> dict[str, Any]:
    trials = report.trials
    return {
        "verdict": verdict(trials),
        "checkpoints": [{"checkpoint": name} | _without(_counts(row), "seed") for name, row in trials.totals.items()],
        "differences": [
            {"checkpoint": one, "against": other, "settled": each.difference.is_settled}
            | asdict(each.difference)
            | _without(vars(each), "difference")
            for (one, other), each in trials.pairings.items()
        ],
        "tracking": [
            {
                "label": each.curves.label,
                "steps": each.steps,
                "settled_pairs": each.settled,
                "agreement": {
                    name: asdict(found) | {"pick": [*each.steps][found.pick], "pairs_in_order": each.in_order[name]}
                    for name, found in each.agreements.items()
                },
            }
            for each in report.trackings
        ],
        "notes": report.notes,
    }
