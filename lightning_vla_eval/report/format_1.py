"""Supplies what records of format 1 lack: their recipe, and the steps that a later resume has abandoned."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from lightning_vla_eval.records import Branch
from lightning_vla_eval.records.configs import CONFIG_FILE, class_and_arguments
from lightning_vla_eval.records.recipes import PARTIAL, as_recipe
from lightning_vla_eval.report.choice import Runs

_Files = Sequence[tuple[Path, Runs]]


class _PlainLoader(yaml.SafeLoader):
    """Reads an object in ``hparams.yaml`` as its text, and builds none."""


_PlainLoader.add_multi_constructor("", lambda _, tag, node: tag if isinstance(node.value, list) else node.value)


def migrated(files: _Files, notes: list[str]) -> list[tuple[Path, Runs]]:
    """These files' records, with ``version_10`` after ``version_9``. Those of format 2 stay as they are."""
    ordered = sorted(files, key=lambda entry: _natural_order(entry[0]))
    first_steps: dict[tuple[str, str], dict[Path, int]] = {}
    for file, runs in ordered:
        for record in runs.records if re.fullmatch(r"version_\d+", file.resolve().parent.name) else ():
            if not record.made:
                steps = first_steps.setdefault((str(file.resolve().parents[1]), record.run), {})
                steps[file.parent] = min(record.step, steps.get(file.parent, record.step))
    return [(file, _with_recipe(_not_abandoned(file, runs, first_steps, notes), file.parent)) for file, runs in ordered]


def _not_abandoned(
    file: Path, runs: Runs, first_steps: dict[tuple[str, str], dict[Path, int]], notes: list[str]
) -> Runs:
    """A run that goes on in a later ``version_N`` folder has left this one at that folder's first step."""
    for (_, run), steps in first_steps.items():
        folders = list(steps)
        for later in folders[folders.index(file.parent) + 1 :] if file.parent in steps else ():
            kept = runs.where(lambda record: record.run != run or record.step < steps[later] or bool(record.made))  # noqa: B023
            if len(kept.records) < len(runs.records):
                notes.append(
                    f"The run {run} goes on in {later} from step {steps[later]}, so the later steps of {file.parent} "
                    "are left out. To see them, give that folder alone."
                )
            runs = kept
    return runs


def _with_recipe(runs: Runs, folder: Path) -> Runs:
    if all(record.made for record in runs.records):
        return runs
    config = _read(folder / CONFIG_FILE)
    parts = {
        part: class_and_arguments(config[part]) for part in ("model", "data") if isinstance(config.get(part), dict)
    }
    if not (recipe := as_recipe(parts or {"model": _read(folder / "hparams.yaml")})):
        return runs

    def completed(record: Any) -> Any:
        return record if record.made else replace(record, branch=Branch(recipe=recipe | {PARTIAL: True}))

    evaluations = [replace(stored, evaluation=completed(stored.evaluation)) for stored in runs.evaluations]
    return Runs(evaluations, list(map(completed, runs.scores)))


def _read(file: Path) -> dict[str, Any]:
    with suppress(OSError, yaml.YAMLError):
        if isinstance(content := yaml.load(file.read_bytes(), _PlainLoader), dict):
            return content
    return {}


def _natural_order(file: Path) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(file.resolve())))]
